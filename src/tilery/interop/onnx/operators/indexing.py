"""Operators that look up what indices name. An index out of range is an error, also when the model runs."""

from typing import Any

import numpy as np

import tilery.op as O
from tilery.dtypes import INT64
from tilery.errors import GraphError
from tilery.graph.node import ancestors
from tilery.graph.ops.indices import checked_indices
from tilery.interop.onnx.operators.shapes import sliced, taken
from tilery.interop.onnx.table import along, cast, integers, operator, position, replaced, reshaped, shape


def _checked(indices: Any, size: int, name: str) -> Any:
    if indices.array is None:
        inputs = [node.name for node in ancestors([indices]) if node.is_input]
        return checked_indices(indices, size, f"{inputs[0]}, as {name} reads it" if len(inputs) == 1 else name)
    for wrong in indices.array[(indices.array < -size) | (indices.array >= size)][:1]:
        raise GraphError(f"the index {wrong} is out of range for a size of {size}")
    return O.constant(np.asarray(indices.array % max(1, size), INT64.numpy))


@operator("Gather")
def _gather(x: Any, indices: Any, *, axis: int, name: str) -> Any:
    size = shape(x)[axis := position(axis, len(shape(x)))]
    places = _checked(indices, size, name)
    if places.array is None or not places.array.size:
        return taken(x, axis, places)
    if x.array is not None and x.array.size <= 64:
        return np.asarray(np.take(x.array, places.array, axis))
    run = range(first := int(places.array.flat[0]), first + places.array.size)
    if not np.array_equal(places.array.ravel(), run):
        return taken(x, axis, places)
    return reshaped(sliced(x, {axis: run}), replaced(shape(x), axis, *shape(places)))


@operator("GatherElements")
def _gather_elements(x: Any, indices: Any, *, axis: int, name: str) -> Any:
    places = _checked(indices, shape(x)[axis := position(axis, len(shape(x)))], name)
    return O.compute(shape(indices), lambda *i: x[replaced(i, axis, places[i])])


def _coordinates(indices: Any, sizes: tuple[int, ...], name: str) -> list[Any]:
    """One tensor for each entry of the last axis."""
    *outer, count = shape(indices)
    if indices.array is not None:
        columns = [O.constant(indices.array[..., place]) for place in range(count)]
    else:
        columns = [reshaped(sliced(indices, {len(outer): range(place, place + 1)}), outer) for place in range(count)]
    return [_checked(column, sizes[place], name) for place, column in enumerate(columns)]


@operator("GatherND")
def _gather_nd(x: Any, indices: Any, *, batch_dims: int = 0, name: str) -> Any:
    columns, rank = _coordinates(indices, shape(x)[batch_dims:], name), len(shape(indices)) - 1
    sizes = [*shape(indices)[:-1], *shape(x)[batch_dims + len(columns) :]]
    return O.compute(sizes, lambda *i: x[*i[:batch_dims], *(column[i[:rank]] for column in columns), *i[rank:]])


@operator("OneHot")
def _one_hot(indices: Any, depth: Any, values: Any, *, axis: int) -> Any:
    (size,), rank = integers(depth), len(shape(indices)) + 1
    axis = position(axis, rank)
    places = reshaped(cast(indices, INT64), [*shape(indices)[:axis], 1, *shape(indices)[axis:]])
    is_hot = O.where(places < 0, places + size, places) == along(np.arange(size), axis, rank)
    return O.where(is_hot, sliced(values, {0: range(1, 2)}), sliced(values, {0: range(1)}))
