"""Makes *words* of bytes: int32 values that each hold four neighbours along a summed axis, for the IR's `dot4`."""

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
from tilery.ir.compute.definition import Compute, axes_over
from tilery.ir.expressions import Buffer, Expr
from tilery.ir.statements import Function
from tilery.support.dtypes import INT8, INT32, UINT8
from tilery.support.errors import GraphError
from tilery.support.keywords import formerly

WORD_BYTES = 4


@register("rows_as_words")
class _RowsAsWords(LoopOperator):
    """A view: the same memory, with each four bytes along the last axis read as one word."""

    aliased_operand = 0

    def __init__(self) -> None:
        super().__init__("rows_as_words", {}, self._define)

    @staticmethod
    def _define(x: Buffer) -> Compute:
        if x.dtype not in (INT8, UINT8) or not x.shape or checks.differ(x.shape[-1] % WORD_BYTES, 0):
            raise GraphError(f"takes rows of a multiple of 4 bytes, got {x.dtype}{list(x.shape)}")
        return only_a_type([*x.shape[:-1], x.shape[-1] // WORD_BYTES], INT32)

    @formerly(inputs="tensors")
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [Tensor(Tensor(inputs[0]).numpy().copy(order="C").view(INT32.numpy))]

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


def rows_as_words(x: Value) -> Value:
    return apply("rows_as_words", [x], {})


def columns_as_words(x: Value) -> Value:
    return apply("columns_as_words", [x], {})
