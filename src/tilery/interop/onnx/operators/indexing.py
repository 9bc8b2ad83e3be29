"""Operators that read or write what indices name. An index out of range is an error, also when the model runs."""

import math
from collections.abc import Callable
from functools import reduce
from operator import and_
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


def _overwritten(x: Any, writers: Any, update: Callable[..., Any]) -> Any:
    """`writers` has the number of the last update to each element or slice of x, or -1."""
    rank = len(shape(writers))
    return O.compute(shape(x), lambda *i: O.where(writers[i[:rank]] < 0, x[i], update(writers[i[:rank]], i)))


@operator("ScatterND")
def _scatter_nd(x: Any, indices: Any, updates: Any, *, name: str) -> Any:
    columns = _coordinates(indices, shape(x), name)
    depth, count = len(columns), math.prod(shape(indices)[:-1])
    if count == 0:
        return x
    if indices.array is not None:
        table = np.full(shape(x)[:depth], -1)
        table[tuple(column.array.ravel() for column in columns)] = np.arange(count)
        writers = O.constant(table)
    else:
        flat, u = [reshaped(column, [count]) for column in columns], O.reduce_axis(count, "update")

        def last_writer(*i: Any) -> Any:
            return O.max(O.where(reduce(and_, [each[u] == at for each, at in zip(flat, i, strict=True)]), u, -1), u)

        writers = O.compute(shape(x)[:depth], last_writer)
    slices = reshaped(updates, [count, *shape(x)[depth:]])
    return _overwritten(x, writers, lambda writer, i: slices[writer, *i[depth:]])


@operator("ScatterElements")
def _scatter_elements(x: Any, indices: Any, updates: Any, *, axis: int, name: str) -> Any:
    places = _checked(indices, shape(x)[axis := position(axis, len(shape(x)))], name)
    if 0 in shape(indices):
        return x
    short = {each: (0, size - shape(indices)[each]) for each, size in enumerate(shape(x)) if each != axis}
    places, updates = O.pad(places, short, -1), O.pad(updates, short)
    u = O.reduce_axis(shape(indices)[axis], "update")
    writers = O.compute(shape(x), lambda *i: O.max(O.where(places[replaced(i, axis, u)] == i[axis], u, -1), u))
    return _overwritten(x, writers, lambda writer, i: updates[replaced(i, axis, writer)])


@operator("OneHot")
def _one_hot(indices: Any, depth: Any, values: Any, *, axis: int) -> Any:
    (size,), rank = integers(depth), len(shape(indices)) + 1
    axis = position(axis, rank)
    places = reshaped(cast(indices, INT64), [*shape(indices)[:axis], 1, *shape(indices)[axis:]])
    is_hot = O.where(places < 0, places + size, places) == along(np.arange(size), axis, rank)
    return O.where(is_hot, sliced(values, {0: range(1, 2)}), sliced(values, {0: range(1)}))
