"""Views, and other operators that only move elements."""

import math
from itertools import accumulate
from typing import Any

import tilery.op as O
from tilery.graph.builder import apply
from tilery.graph.ops.composition import shape_of, with_shape
from tilery.graph.ops.creation import iota
from tilery.graph.ops.slicing import narrow, with_slice
from tilery.graph.sizes import larger
from tilery.interop.aten.metadata import hint, inverse, is_dense, memory_order
from tilery.interop.aten.table import Call, converted, operands, operator, position, require, with_axes
from tilery.rewrites.layout import transposed

operator("alias", "detach", "clone", "lift_fresh_copy")(lambda call, x: x)
operator("view.default", "_unsafe_view", "squeeze", "unsqueeze")(lambda call, x, *_: with_shape(x, call.shape))
operator("permute")(lambda call, x, axes: transposed(x, tuple(position(axis, x) for axis in axes)))
operator("repeat")(lambda call, x, counts: O.tile(x, counts))
operator("flip")(lambda call, x, axes: O.flip(with_axes(x), axes) if axes else x)


@operator("expand")
def _expand(call: Call, x: Any, sizes: Any, *, implicit: bool) -> Any:
    return x if shape_of(x) == call.shape else O.broadcast_to(x, call.shape)


def _narrowed(x: Any, axis: int, start: Any, count: Any, step: int = 1) -> Any:
    is_whole = (start, count, step) == (0, shape_of(x)[axis], 1)
    return x if is_whole else narrow(x, axis, start, count, step)


@operator("slice.Tensor")
def _slice(call: Call, x: Any, axis: int, start: Any, end: Any, step: int) -> Any:
    return _narrowed(x, axis, start or 0, call.shape[axis], step)


@operator("select.int")
def _select(call: Call, x: Any, axis: int, index: Any) -> Any:
    return _narrowed(x, axis, index, 1)


@operator("split_with_sizes")
def _split(call: Call, x: Any, sizes: list[Any], axis: int) -> Any:
    starts = accumulate(sizes, initial=0)
    return [_narrowed(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@operator("slice_scatter")
def _slice_scatter(call: Call, x: Any, part: Any, axis: int, start: Any, end: Any, step: int) -> Any:
    part = converted(part, call.dtype)
    return part if shape_of(part) == shape_of(x) else with_slice(x, part, axis, start or 0, step)


@operator("select_scatter")
def _select_scatter(call: Call, x: Any, part: Any, axis: int, index: Any) -> Any:
    return _slice_scatter(call, x, O.expand_dims(part, position(axis, x)), axis, index, None, 1)


@operator("as_strided")
def _as_strided(call: Call, x: Any, shape: Any, strides: Any, offset: Any) -> Any:
    """It reads the memory of x, in the order that torch gives it."""
    base, order = call.fake_arguments[0], memory_order(call.fake)
    require(is_dense(base), "a strided view of a tensor with gaps")
    memory = transposed(x, memory_order(base))
    if not is_dense(call.fake) or math.prod(shape) != math.prod(shape_of(x)):
        return apply(
            "strided_view", [O.reshape(memory, -1)], {"shape": shape, "strides": strides, "offset": offset or 0}
        )
    return transposed(with_shape(memory, [shape[axis] for axis in order]), inverse(order))


@operator("as_strided_scatter")
def _as_strided_scatter(call: Call, x: Any, part: Any, shape: Any, strides: Any, offset: Any) -> Any:
    """Only a view that covers all of x, as in the gradient of a channels-last image's global average."""
    base, _, _, traced_strides = call.fake_arguments[:4]
    order = tuple(sorted(range(len(shape)), key=lambda axis: -hint(traced_strides[axis])))
    sizes, layout = [shape[axis] for axis in order], memory_order(base)
    fills = all(sizes[place] == 1 or strides[axis] == math.prod(sizes[place + 1 :]) for place, axis in enumerate(order))
    covers = fills and not offset and is_dense(base) and math.prod(shape) == math.prod(shape_of(x))
    require(covers, "a strided view of part of a tensor")
    return transposed(with_shape(transposed(part, order), [shape_of(x)[axis] for axis in layout]), inverse(layout))


@operator("cat")
def _cat(call: Call, tensors: list[Any], axis: int) -> Any:
    """An empty vector may stand among tensors of any rank."""
    parts = [converted(each, call.dtype) for each in tensors if shape_of(each) != (0,) and shape_of(each)[axis] != 0]
    if len(parts) < 2:
        return parts[0] if parts else O.full(call.shape, 0, call.dtype)
    return O.concatenate(parts, axis)


@operator("constant_pad_nd")
def _pad(call: Call, x: Any, margins: list[Any], value: Any) -> Any:
    """The margins start from the last axis, and a negative one cuts."""
    rank, pairs = len(shape_of(x)), zip(margins[::2], margins[1::2], strict=True)
    by_axis = {rank - 1 - number: pair for number, pair in enumerate(pairs)}
    x = O.pad(
        x,
        {axis: [larger(side, 0) for side in pair] for axis, pair in by_axis.items()},
        operands(call.dtype, x, value)[1],
    )
    for axis, (low, _) in by_axis.items():
        x = _narrowed(x, axis, larger(-low, 0), call.shape[axis])
    return x


@operator("unfold")
def _unfold(call: Call, x: Any, axis: int, size: int, step: int) -> Any:
    require(bool(shape_of(x)), "a tensor without axes")
    axis = position(axis, x)
    return _narrowed(O.sliding_window_view(x, size, axis), axis, 0, call.shape[axis], step)


def _diagonal_indices(x: Any, offset: int, first: int, second: int, length: Any) -> tuple[Any, Any]:
    """x with the two axes in front, and the coordinates of a diagonal in them."""
    rows, columns = iota(length) + max(-offset, 0), iota(length) + max(offset, 0)
    return O.moveaxis(x, (first, second), (0, 1)), O.stack([rows, columns], -1)


@operator("diagonal.default")
def _diagonal(call: Call, x: Any, offset: int, first: int, second: int) -> Any:
    return O.moveaxis(O.gather_nd(*_diagonal_indices(x, offset, first, second, call.shape[-1])), 0, -1)


@operator("diagonal_scatter")
def _diagonal_scatter(call: Call, x: Any, part: Any, offset: int, first: int, second: int) -> Any:
    updates = O.moveaxis(converted(part, call.dtype), -1, 0)
    updated = O.scatter_nd(*_diagonal_indices(x, offset, first, second, shape_of(part)[-1]), updates)
    return O.moveaxis(updated, (0, 1), (first, second))


operator("tril")(lambda call, x, diagonal: O.tril(x, diagonal))
operator("triu")(lambda call, x, diagonal: O.triu(x, diagonal))
