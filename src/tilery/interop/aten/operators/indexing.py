"""Gathers and scatters. Only subscripts may count from the end, so elsewhere a negative index has to fail."""

from typing import Any

import tilery.op as O
from tilery.graph.ops.composition import dtype_of, shape_of, widened, with_shape
from tilery.graph.ops.slicing import narrow
from tilery.interop.aten.metadata import inverse
from tilery.interop.aten.table import Call, converted, operator, position, require, scaled, with_axes
from tilery.rewrites.engine import operands
from tilery.rewrites.layout import transposed
from tilery.support.dtypes import BOOL, INT64

_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


def _from_start(indices: Any) -> Any:
    indices = converted(indices, INT64)
    return O.where(indices < 0, INT64.highest, indices)


@operator("embedding")
def _embedding(call: Call, table: Any, indices: Any, *_: Any) -> Any:
    return O.take(table, _from_start(indices), 0)


@operator("embedding_dense_backward")
def _embedding_gradient(call: Call, gradient: Any, indices: Any, rows: Any, padding: Any, by_frequency: bool) -> Any:
    gradient = widened(gradient)
    if by_frequency:
        counts = O.take_gradient(O.full(shape_of(indices), 1, gradient.dtype), indices, rows)
        gradient = gradient / O.expand_dims(O.take(counts, indices, 0), -1)
    if padding != -1:
        gradient = O.where(O.expand_dims(indices == converted(padding, INT64), -1), 0, gradient)
    return O.take_gradient(gradient, indices, rows)


@operator("index_select")
def _index_select(call: Call, x: Any, axis: int, indices: Any) -> Any:
    return O.take(with_axes(x), _from_start(with_axes(indices)), axis)


def _whole_slices(x: Any, axis: int, indices: Any) -> Any:
    """The vector that the indices repeat over all of x's other axes, if they do. Whole rows then move at once."""
    others = [(*shape_of(each)[:axis], *shape_of(each)[axis + 1 :]) for each in (x, indices)]
    for source in operands(indices, "broadcast_to") if others[0] == others[1] else ():
        sizes = (*[1] * len(shape_of(x)), *shape_of(source))[-len(shape_of(x)) :]
        if sizes == tuple(size if place == axis else 1 for place, size in enumerate(shape_of(indices))):
            return _from_start(with_shape(source, [sizes[axis]]))
    return None


@operator("gather")
def _gather(call: Call, x: Any, axis: int, indices: Any, *, sparse_grad: bool) -> Any:
    x, axis, indices = with_axes(x), position(axis, x), with_axes(indices)
    if 0 in call.shape:
        return O.full(call.shape, 0, call.dtype)
    rows = _whole_slices(x, axis, indices)
    return O.gather_elements(x, _from_start(indices), axis) if rows is None else O.take(x, rows, axis)


def _scatter_rows(x: Any, axis: int, rows: Any, updates: Any, reduction: str | None) -> Any:
    order = (axis, *(each for each in range(len(shape_of(x))) if each != axis))
    result = O.scatter_nd(transposed(x, order), O.expand_dims(rows, -1), transposed(updates, order), reduction)
    return transposed(result, inverse(order))


def _scattered(x: Any, axis: int, indices: Any, updates: Any, reduction: str | None) -> Any:
    """The updates may be a number, or be larger than the indices."""
    x, axis, indices = with_axes(x), position(axis, x), with_axes(indices)
    if 0 in shape_of(indices):
        return x
    updates = converted(updates, dtype_of(x))
    updates = updates if shape_of(updates) else O.broadcast_to(updates, shape_of(indices))
    for place, size in enumerate(shape_of(indices)):
        updates = updates if shape_of(updates)[place] == size else narrow(updates, place, 0, size)
    if (rows := _whole_slices(x, axis, indices)) is not None:
        return _scatter_rows(x, axis, rows, updates, reduction)
    return O.scatter_elements(x, _from_start(indices), updates, axis, reduction)


@operator("scatter")
def _scatter(call: Call, x: Any, axis: int, indices: Any, updates: Any, *, reduce: str | None = None) -> Any:
    return _scattered(x, axis, indices, updates, "mul" if reduce == "multiply" else reduce)


operator("scatter_add")(lambda call, *given: _scattered(*given, "add"))  # type: ignore[call-arg]


@operator("scatter_reduce.two")
def _scatter_reduce(
    call: Call, x: Any, axis: int, indices: Any, updates: Any, reduce: str, *, include_self: bool
) -> Any:
    dtype = call.dtype
    if not include_self:
        start = {"prod": 1, "amax": dtype.lowest, "amin": dtype.highest}.get(reduce, 0)
        x = _scattered(x, axis, indices, start, None)
    result = _scattered(x, axis, indices, updates, _REDUCTIONS[reduce])
    if reduce != "mean":
        return result
    counts = _scattered(O.full(shape_of(x), int(include_self), INT64), axis, indices, 1, "add")
    return O.div(widened(result), converted(O.maximum(counts, 1), dtype.arithmetic))


@operator("index_add")
def _index_add(call: Call, x: Any, axis: int, indices: Any, updates: Any, *, alpha: Any) -> Any:
    updates = converted(scaled(widened(updates), alpha, call.dtype), call.dtype)
    return _scatter_rows(with_axes(x), position(axis, x), _from_start(with_axes(indices)), with_axes(updates), "add")


class _Subscript:
    """A list of index tensors and Nones, as coordinates into x with the indexed axes in front."""

    def __init__(self, x: Any, items: list[Any]) -> None:
        axes = [axis for axis, item in enumerate(items) if item is not None]
        indices = [items[axis] for axis in axes]
        require(bool(axes) and all(dtype_of(each).kind == "signed" for each in indices), "a mask as a subscript")
        self.order = (*axes, *(axis for axis in range(len(shape_of(x))) if axis not in axes))
        self.table = transposed(x, self.order)
        shape = shape_of(sum(indices[1:], indices[0]))
        self.coordinates = O.stack([O.broadcast_to(converted(each, INT64), shape) for each in indices], -1)
        self.shape = (*shape, *shape_of(self.table)[len(axes) :])
        before, rank = axes[0] * (axes[-1] - axes[0] < len(axes)), len(shape)
        self.result_order = (*range(rank, rank + before), *range(rank), *range(rank + before, len(self.shape)))
        """Neighbouring indices put their axes in their own place, and others in front."""


@operator("index.Tensor", "_unsafe_index")
def _index(call: Call, x: Any, items: list[Any]) -> Any:
    subscript, given = _Subscript(x, items), [(axis, item) for axis, item in enumerate(items) if item is not None]
    if len(given) == 1:
        return O.take(x, given[0][1], given[0][0])
    return transposed(O.gather_nd(subscript.table, subscript.coordinates), subscript.result_order)


@operator("index_put", "_unsafe_index_put")
def _index_put(call: Call, x: Any, items: list[Any], values: Any, accumulates: bool) -> Any:
    values = converted(values, call.dtype)
    if len(items) == 1 and dtype_of(items[0]) is BOOL and not shape_of(values):
        mask = with_shape(items[0], [*shape_of(items[0]), *[1] * (len(shape_of(x)) - len(shape_of(items[0])))])
        return O.where(mask, x + values if accumulates else values, x)
    subscript = _Subscript(x, items)
    shape = [subscript.shape[axis] for axis in subscript.result_order]
    values = with_shape(values, shape_of(values)[max(0, len(shape_of(values)) - len(shape)) :])
    updates = transposed(O.broadcast_to(values, shape), inverse(subscript.result_order))
    result = O.scatter_nd(subscript.table, subscript.coordinates, updates, "add" if accumulates else None)
    return transposed(result, inverse(subscript.order))
