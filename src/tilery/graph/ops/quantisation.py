"""Linear quantisation, as ONNX defines it: the integer q stands for (q - zero_point) * scale.

The registered `quantize` and `dequantize` are elementwise. The public functions first shape the scales and zero points
to broadcast. A 4-bit integer is a *nibble*; operators take nibbles as 8-bit integers, and only storage pairs them.
"""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from tilery.graph.builder import Value, apply, constant, isolated
from tilery.graph.operator import Operator, register
from tilery.graph.ops import checks
from tilery.graph.ops.composition import (
    along,
    axis_of,
    composite,
    dtype_of,
    named,
    shape_of,
    typed,
    with_shape,
)
from tilery.graph.ops.functions import literal
from tilery.graph.scalars import as_number
from tilery.graph.sizes import size_of
from tilery.ir import build, visit
from tilery.ir.build import bitcast, cast, select
from tilery.ir.compute.definition import Axis, Compute, axes_over
from tilery.ir.expressions import Buffer, Expr
from tilery.support.dtypes import FLOAT32, INT32, DType, as_dtype, integer_like, promote
from tilery.support.errors import GraphError, brief

_QUANTISED = ("int8", "uint8", "int16", "uint16")


def _elements(*inputs: Buffer) -> tuple[Any, list[Expr]]:
    """The axes of the broadcast shape, and each input's element there."""
    axes = axes_over(checks.broadcast([each.shape for each in inputs], inputs))
    return axes, [each[checks.broadcast_indices(axes, each.shape)] for each in inputs]


def _width(bits: Any, dtype: DType) -> int:
    if bits not in (None, dtype.bits) and (bits != 4 or dtype.size != 1):
        raise GraphError(f"bits must be the dtype's own, or 4 for int8 and uint8; got {brief(bits)} for {dtype}")
    return dtype.bits if bits is None else int(bits)


@register("quantize")
def _quantize(dtype: Any, bits: Any = None, inverse: Any = False, block_size: Any = None) -> Operator:
    """With `inverse` it is given 1 / scale, which saves a division and may break a near tie the other way.

    `block_size` only shapes its loops: they run over whole blocks of the last axis, where a scale is one broadcast.
    """
    block = None if block_size is None else checks.integer(block_size, "block_size", 1)
    result = as_dtype(checks.option(as_dtype(dtype).name, "dtype", _QUANTISED))
    width, multiplies = _width(bits, result), checks.flag(inverse, "inverse")
    lowest = -(1 << width - 1) if result.kind == "signed" else 0

    def define(*inputs: Buffer) -> Compute:
        if len(inputs) not in (2, 3) or not inputs[1].dtype.is_float:
            raise GraphError("takes a tensor, a float scale, and perhaps a zero point")
        axes, (x, scale, *zeros) = _elements(*inputs)
        wide = (promote(x.dtype, scale.dtype) if x.dtype.is_float else scale.dtype).arithmetic
        zero = cast(zeros[0], wide) if zeros else build.const(0, wide)
        steps = cast(x, wide) * cast(scale, wide) if multiplies else cast(x, wide) / cast(scale, wide)
        low, high = lowest - zero, lowest + (1 << width) - 1 - zero
        steps = select(steps > low, steps, low)
        # Adding this power of two and a half rounds to nearest even, and leaves the integer in the low bits.
        rounded = select(steps < high, steps, high) + 1.5 * 2**wide.fraction_bits
        whole = bitcast(rounded, integer_like(wide, signed=True))
        compute = Compute.of(axes, cast(whole + cast(zeros[0], whole.dtype) if zeros else whole, result))
        return compute if block is None else _in_blocks(compute, block)

    attrs = {"dtype": result.name, "bits": width, "inverse": multiplies, "block_size": block}
    return Operator("quantize", attrs, define)


def _in_blocks(compute: Compute, block: int) -> Compute:
    if not compute.axes or not isinstance(length := compute.shape[-1], int) or length % block:
        return compute
    outer, inner = Axis("block", length // block), Axis("entry", block)
    split = compute.rewritten(visit.substitution({compute.axes[-1]: outer * block + inner}))
    return replace(split, axes=(*compute.axes[:-1], outer, inner))


@register("dequantize")
def _dequantize() -> Operator:
    def define(*inputs: Buffer) -> Compute:
        if len(inputs) not in (2, 3) or not inputs[1].dtype.is_float:
            raise GraphError("takes a tensor, a float scale, and perhaps a zero point")
        checks.option(inputs[0].dtype.name, "the tensor's dtype", (*_QUANTISED, "int32"))
        axes, (q, scale, *zeros) = _elements(*inputs)
        steps, wide = cast(q, INT32) - cast(zeros[0], INT32) if zeros else cast(q, INT32), scale.dtype.arithmetic
        return Compute.of(axes, cast(cast(steps, wide) * cast(scale, wide), scale.dtype))

    return Operator("dequantize", {}, define)


@register("subtract_zero_point")
def _subtract_zero_point() -> Operator:
    """Gives int32. A product of two of these, of bytes, is an exact integer kernel."""

    def define(q: Buffer, zero: Buffer) -> Compute:
        if q.dtype is not zero.dtype or not q.dtype.is_integer:
            raise GraphError(f"the zero point must have the integers' dtype, got {zero.dtype} for {q.dtype}")
        axes, elements = _elements(q, zero)
        return Compute.of(axes, cast(elements[0], INT32) - cast(elements[1], INT32))

    return Operator("subtract_zero_point", {}, define)


@register("repeat_blocks")
def _repeat_blocks(axis: Any, block_size: Any, extents: Any) -> Operator:
    """Repeats each entry along an axis for a block of positions. The last block may be short."""
    place, block = checks.integer(axis, "axis"), checks.integer(block_size, "block_size", 1)
    (length,) = checks.extents(extents, 1)

    def define(x: Buffer) -> Compute:
        (own,) = checks.positions([place], x)
        if checks.differ(x.shape[own], (size_of(length) + block - 1) // block):
            raise GraphError(f"{length} entries in blocks of {block} do not fit the shape {checks.shape_text(x)}")
        axes = axes_over([*x.shape[:own], size_of(length), *x.shape[own + 1 :]])
        return Compute.of(axes, x[(*axes[:own], axes[own] // block, *axes[own + 1 :])])

    return Operator("repeat_blocks", {"axis": place, "block_size": block, "extents": (length,)}, define)


def _check_bytes(x: Buffer) -> None:
    if not x.shape or not x.dtype.is_integer or x.dtype.size != 1:
        raise GraphError(f"4-bit integers are held in a vector or more of int8 or uint8, got {x.dtype}{list(x.shape)}")


@register("unpack_nibbles")
def _unpack_nibbles() -> Operator:
    """Makes two entries of each byte, the low half first. They are signed if the bytes are."""

    def define(x: Buffer) -> Compute:
        _check_bytes(x)
        *others, last = axes = axes_over([*x.shape[:-1], 2 * x.shape[-1]])
        return Compute.of(axes, (x[(*others, last // 2)] << cast(4 - last % 2 * 4, x.dtype)) >> 4)

    return Operator("unpack_nibbles", {}, define)


@register("pack_nibbles")
def _pack_nibbles() -> Operator:
    def define(x: Buffer) -> Compute:
        _check_bytes(x)
        if checks.differ(x.shape[-1] % 2, 0):
            raise GraphError(f"two 4-bit integers share a byte, so the last axis must be even; got {x.shape[-1]}")
        *others, last = axes = axes_over([*x.shape[:-1], x.shape[-1] // 2])
        return Compute.of(axes, x[(*others, 2 * last)] & 15 | x[(*others, 2 * last + 1)] << 4)

    operator = Operator("pack_nibbles", {}, define)
    operator.is_fusion_barrier = True
    return operator


def unpack_nibbles(x: Value) -> Value:
    return apply("unpack_nibbles", [x], {}, None)


def _parameter(given: Any, dtype: DType) -> Value:
    """A scale or a zero point as a tensor. A Python number gets `dtype`."""
    if type(given) not in (int, float):
        return typed(given)
    literal(number := as_number(given), dtype)  # type: ignore[arg-type]
    return constant(dtype.numpy.type(number))


def spread(parameter: Value, what: str, x: Value, axis: Any, block_size: Any) -> Value:
    """Shapes scales or zero points, which are for the tensor, for each entry of an axis or for blocks, to broadcast."""
    own, shape = shape_of(parameter), shape_of(x)
    if block_size is None and all(size == 1 for size in own):
        return with_shape(parameter, ())
    place = axis_of(x, axis)
    block = None if block_size is None else checks.integer(block_size, "block_size", 1)
    count = shape[place] if block is None else (shape[place] + block - 1) // block
    expected = (count,) if block is None else (*shape[:place], count, *shape[place + 1 :])
    if len(own) != len(expected) or any(map(checks.differ, map(size_of, own), map(size_of, expected))):
        rule = "be one number, or have" if block is None else "have"
        each = "entry" if block is None else f"block of {block}"
        raise GraphError(
            f"the {what} must {rule} the shape {expected}, with one for each {each} along axis {place} of {shape}; "
            f"got the shape {own}"
        )
    if block is None:
        return along(parameter, place, len(shape))
    attrs = {"axis": place, "block_size": block, "extents": [shape[place]]}
    return apply("repeat_blocks", [parameter], attrs, None)


def is_zero(zero_point: Value | None) -> bool:
    """Whether it can be left out, which saves an integer product its correction."""
    return zero_point is None or (zero_point.array is not None and not zero_point.array.any())


def _parameters(x: Value, scale: Value, zero_point: Any, dtype: DType, axis: Any, block_size: Any) -> list[Value]:
    if not dtype_of(scale).is_float:
        raise GraphError(f"the scale must be a float, got {scale.dtype}")
    scales = spread(scale, "scale", x, axis, block_size)
    if zero_point is None:
        return [scales]
    zeros = _parameter(zero_point, dtype)
    if dtype_of(zeros) is not dtype:
        raise GraphError(f"the zero point must have the integers' dtype, {dtype}; got {zeros.dtype}")
    with isolated() if is_zero(zeros) else nullcontext():  # its shape is checked even if it is left out
        spread_zeros = spread(zeros, "zero point", x, axis, block_size if shape_of(zeros) else None)
    return [scales] if is_zero(zeros) else [scales, spread_zeros]


def quantize_unpacked(
    x: Any, scale: Any, zero_point: Any, dtype: Any, bits: int | None, axis: int, block_size: int | None
) -> Value:
    """As `quantize`, but a 4-bit result has a byte for each entry."""
    x = typed(x)
    scale = _parameter(scale, dtype_of(x).arithmetic if dtype_of(x).is_float else FLOAT32)
    dtype = as_dtype(getattr(zero_point, "dtype", "int8") if dtype is None else dtype)
    operands = [x, *_parameters(x, scale, zero_point, dtype, axis, block_size)]
    last_block = block_size if block_size is not None and axis_of(x, axis) == len(shape_of(x)) - 1 else None
    return apply("quantize", operands, {"dtype": dtype.name, "bits": bits, "block_size": last_block}, None)


@composite
def quantize(
    x: Any,
    scale: Any,
    zero_point: Any = None,
    *,
    dtype: Any = None,
    bits: int | None = None,
    axis: int = -1,
    block_size: int | None = None,
    name: str | None = None,
) -> Value:
    """round(x / scale) + zero_point, with ties to even, saturated. NaN gives the lowest integer.

    The dtype has 8 or 16 bits, and defaults to the zero point's or to int8. The scale and the zero point are each one
    number, or one for each entry of `axis`. With `block_size` they have the shape of x, but one entry for each block
    along that axis. With `bits=4` two neighbours along the last axis share a byte, the first in its low half.
    """
    result = quantize_unpacked(x, scale, zero_point, dtype, bits, axis, block_size)
    return named(apply("pack_nibbles", [result], {}, None) if bits == 4 else result, name)


@composite
def dequantize(
    q: Any,
    scale: Any,
    zero_point: Any = None,
    *,
    bits: int | None = None,
    axis: int = -1,
    block_size: int | None = None,
    name: str | None = None,
) -> Value:
    """(q - zero_point) * scale, in the scale's dtype. The arguments are those of `quantize`, whose result q is.

    Zero points take a whole byte each, also with `bits=4`. Constant weights stay narrow in memory.
    """
    q = typed(q)
    q = unpack_nibbles(q) if _width(bits, dtype_of(q)) == 4 else q
    operands = [q, *_parameters(q, _parameter(scale, FLOAT32), zero_point, dtype_of(q), axis, block_size)]
    return apply("dequantize", operands, {}, name)
