"""Makes *words*, which each hold neighbours along a summed axis.

An int32 holds four bytes, for the IR's `dot4`. A float32 holds two bfloat16 numbers, for `dot2`.
"""

from collections.abc import Sequence
from functools import reduce

from tilery.codegen.triton.targets import GpuTarget
from tilery.graph.builder import Value, apply
from tilery.graph.opaque import LoopOperator, LoweringContext, OpaqueBody, only_a_type
from tilery.graph.operator import Operator, register
from tilery.graph.ops import checks
from tilery.graph.ops.padding import padded_read
from tilery.graph.parallel_steps import ParallelStep
from tilery.graph.types import Tensor
from tilery.ir import build
from tilery.ir.compute.definition import Compute, axes_over, bfloat16_pair
from tilery.ir.expressions import Buffer, Expr
from tilery.ir.statements import Function
from tilery.support.dtypes import BFLOAT16, FLOAT32, INT8, INT32, UINT8, as_dtype
from tilery.support.errors import GraphError
from tilery.support.keywords import formerly

WORD_BYTES = 4
_WORD_DTYPES = {INT8: INT32, UINT8: INT32, BFLOAT16: FLOAT32}


@register("rows_as_words")
class _RowsAsWords(LoopOperator):
    """A view: the same memory, with each four bytes along the last axis read as one word."""

    aliased_operand = 0

    def __init__(self) -> None:
        super().__init__("rows_as_words", {}, self._define)

    @staticmethod
    def _define(x: Buffer) -> Compute:
        if x.dtype not in _WORD_DTYPES or not x.shape or checks.differ(x.shape[-1] * x.dtype.size % WORD_BYTES, 0):
            raise GraphError(f"takes rows of a multiple of 4 bytes, got {x.dtype}{list(x.shape)}")
        return only_a_type([*x.shape[:-1], x.shape[-1] // (WORD_BYTES // x.dtype.size)], _WORD_DTYPES[x.dtype])

    @formerly(inputs="tensors")
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        rows = Tensor(inputs[0]).numpy().copy(order="C")
        return [Tensor(rows.view(_WORD_DTYPES[as_dtype(rows.dtype)].numpy))]

    def parallel_steps(
        self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], target: GpuTarget
    ) -> list[ParallelStep]:
        return []

    def body(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], context: LoweringContext) -> OpaqueBody:
        return OpaqueBody(Function(self.name, (), ()), ["a view, which runs no code"])


@register("columns_as_words")
def _columns_as_words() -> Operator:
    """Interleaves each four rows of a matrix of bytes. The last rows are padded with zeros."""

    def define(x: Buffer) -> Compute:
        if x.dtype is not INT8 or len(x.shape) < 2:
            raise GraphError(f"takes matrices of int8, got {x.dtype}{list(x.shape)}")
        *batch, row, column = axes = axes_over([*x.shape[:-2], build.ceildiv(x.shape[-2], WORD_BYTES), x.shape[-1]])
        parts = [padded_read(x, [*batch, WORD_BYTES * row + each, column], build.const(0, INT8)) for each in range(4)]
        shifted = [(build.cast(part, INT32) & 0xFF) << 8 * place for place, part in enumerate(parts)]
        return Compute.of(axes, reduce(Expr.__or__, shifted))

    operator = Operator("columns_as_words", {}, define)
    operator.is_fusion_barrier = True
    return operator


@register("columns_as_pairs")
def _columns_as_pairs() -> Operator:
    """Interleaves each two rows of a matrix of bfloat16. An odd last row is paired with zeros."""

    def define(x: Buffer) -> Compute:
        if x.dtype is not BFLOAT16 or len(x.shape) < 2:
            raise GraphError(f"takes matrices of bfloat16, got {x.dtype}{list(x.shape)}")
        *batch, row, column = axes = axes_over([*x.shape[:-2], build.ceildiv(x.shape[-2], 2), x.shape[-1]])
        halves = [padded_read(x, [*batch, 2 * row + each, column], build.const(0, BFLOAT16)) for each in (0, 1)]
        return Compute.of(axes, bfloat16_pair(*halves))

    return Operator("columns_as_pairs", {}, define)


def rows_as_words(x: Value) -> Value:
    return apply("rows_as_words", [x], {})


def columns_as_words(x: Value) -> Value:
    return apply("columns_as_words", [x], {})
