"""The matrix product of two operands that are both quantised in blocks along the summed axis.

Before:  dequantize(a, a_scales, block_size=32) @ dequantize(b, b_scales, b_zeros, block_size=32)
After:   sum over blocks of (dot product of the block's bytes - b_zero * sum of a's) * a_scale * b_scale

One term is a whole block, which is exact in int32 and is converted once. Here `b` is the unsigned side of the dot
products, since 4-bit weights are then ready after one mask: a word of them has a step's four in the low halves of its
bytes, and the next step's in the high halves.
"""

from functools import reduce
from typing import Any

from tilery.graph.builder import Value, apply
from tilery.graph.operator import Operator, register
from tilery.graph.ops import checks
from tilery.graph.ops.composition import dtype_of, shape_of, widened, with_dtype, with_shape
from tilery.graph.ops.movement import broadcast_to
from tilery.graph.ops.quantised_operands import QuantisedOperand, is_uniform_in_blocks
from tilery.graph.ops.words import WORD_BYTES, rows_as_words
from tilery.ir.build import cast, op
from tilery.ir.compute.definition import Axis, Compute, Reducer, axes_over
from tilery.ir.expressions import Buffer, Expr, static
from tilery.ir.semantics import LOW_NIBBLES
from tilery.support.dtypes import FLOAT32, INT8, INT32, UINT8
from tilery.support.errors import GraphError

_BLOCK = 32
"""The entries in one term. Scales may be for blocks of any multiple of it."""
_STEPS = _BLOCK // WORD_BYTES


@register("blocks_as_words")
def _blocks_as_words(bits: Any) -> Operator:
    """Turns [K, N] unsigned integers into [blocks, words of a block, N]."""
    if bits not in (4, 8):
        raise GraphError("bits must be 4 or 8")
    fields = 32 // bits

    def define(x: Buffer) -> Compute:
        if x.dtype is not UINT8 or len(x.shape) != 2 or checks.differ(x.shape[0] % _BLOCK, 0):
            raise GraphError(f"takes a matrix of uint8 with whole blocks of rows, got {x.dtype}{list(x.shape)}")
        block, word, column = axes = axes_over([x.shape[0] // _BLOCK, _BLOCK // fields, x.shape[1]])
        parts = [cast(x[_BLOCK * block + fields * word + field, column], INT32) for field in range(fields)]
        shifted = [part << 8 * (field % WORD_BYTES) + 4 * (field // WORD_BYTES) for field, part in enumerate(parts)]
        return Compute.of(axes, reduce(Expr.__or__, shifted))

    operator = Operator("blocks_as_words", {"bits": bits}, define)
    operator.is_fusion_barrier = True
    return operator


@register("block_matmul")
def _block_matmul() -> Operator:
    def define(a: Buffer, b: Buffer, a_scales: Buffer, b_scales: Buffer, sums: Buffer, *zeros: Buffer) -> Compute:
        """Without `zeros`, the sums of a's blocks have been multiplied by minus the one zero point."""
        rows, j, k = axes_over(a.shape[:-1]), Axis("column", b.shape[2]), Axis("block", b.shape[0], reduces=True)
        words = [b[k, word, j] for word in range(static(b.shape[1]))]
        if len(words) < _STEPS:
            words = [half & LOW_NIBBLES for word in words for half in (word, word >> 4)]
        total = sums[(*rows, k)] * -zeros[0][k, j] if zeros else sums[(*rows, k)]
        for step, word in enumerate(words):
            total = op("dot4", word, a[(*rows, _STEPS * k + step)], total)
        return Compute.of([*rows, j, k], cast(total, FLOAT32) * (a_scales[(*rows, k)] * b_scales[k, j]), Reducer.SUM)

    return Operator("block_matmul", {}, define)


def fits_blocks(a: QuantisedOperand, b: QuantisedOperand) -> bool:
    """Whether `a` is symmetric int8, `b` is one matrix, and both have one scale in each block of 32 terms."""
    shape = shape_of(b.integers)
    if a.scale is None or b.scale is None or a.zero is not None or dtype_of(a.integers) is not INT8 or len(shape) != 2:
        return False
    if not isinstance(shape[0], int) or shape[0] % _BLOCK or shape[0] == 0:
        return False
    parameters = [(a.scale, -1), (b.scale, -2), *([] if b.zero is None else [(b.zero, -2)])]
    is_single = all(dtype_of(scale).arithmetic is FLOAT32 for scale in (a.scale, b.scale))
    return is_single and all(is_uniform_in_blocks(each, axis, _BLOCK) for each, axis in parameters)


def block_product(a: QuantisedOperand, b: QuantisedOperand) -> Value:
    """For operands that `fits_blocks`. The result is float32."""
    assert a.scale is not None and b.scale is not None
    *rows, terms = shape_of(a.integers)
    middle = 1 << b.bits - 1 if dtype_of(b.integers) is INT8 else 0
    words = apply("blocks_as_words", [with_dtype(b.integers, UINT8) + middle], {"bits": b.bits})
    sums = apply("einsum", [with_shape(a.integers, [*rows, terms // _BLOCK, _BLOCK])], {"spec": "...k->..."})

    def for_blocks(parameter: Value, of: Value) -> Value:
        full: Any = broadcast_to(parameter, shape_of(of))
        return full[..., ::_BLOCK] if of is a.integers else full[::_BLOCK]  # type: ignore[no-any-return]

    scales = widened(for_blocks(a.scale, a.integers)), widened(for_blocks(b.scale, b.integers))
    if b.zero is None:
        corrections = [sums * -middle]
    else:
        corrections = [sums, with_dtype(for_blocks(b.zero, b.integers), INT32) + middle]
    return apply("block_matmul", [rows_as_words(a.integers), words, *scales, *corrections], {})
