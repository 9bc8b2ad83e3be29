"""Sums over a small graph's edges in the order in which they come, where sorting them would cost more than it saves.

One thread adds each message into its row in memory. A row's terms are in the same order as after a stable sort.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from tilery import tile
from tilery.arrays.memory import new_result
from tilery.kernels.sparse.arrays import as_batches, check_range, element_type
from tilery.kernels.sparse.reducers import (
    accumulator_dtype,
    chunk_of,
    count_up,
    entry,
    fill,
    load_row,
    row_at,
    store_row,
    table_of,
    vector_of,
)
from tilery.kernels.sparse.scatters import MIN_PARALLEL_ELEMENTS
from tilery.support.dtypes import LONG_SUM, Array, DType
from tilery.support.errors import KernelError
from tilery.tile import ConstExpr
from tilery.tile.launching.warm import WarmLaunch


@tile.jit
def _spread(
    ptr: Any,
    row_ids: Any,
    indices: Any,
    src: Any,
    weights: Any,
    out: Any,
    rows: int,
    edges: int,
    sources: int,
    width: ConstExpr[int],
    chunk: ConstExpr[int],
) -> None:
    fill(out, sources * width, 0)
    ptr, row_ids, indices = vector_of(ptr, rows + 1), vector_of(row_ids, rows), vector_of(indices, edges)
    src, weights, out = table_of(src, 0, rows, width), vector_of(weights, edges), table_of(out, 0, sources, width)
    for row in range(rows):
        for column in range(0, width, chunk):
            values = load_row(src, row_at(row_ids, row), column, chunk)
            for edge in range(entry(ptr, row), entry(ptr, row + 1)):
                source, term = entry(indices, edge), values
                if weights is not None:
                    term = values * tile.copy_in(weights, [edge])
                store_row(load_row(out, source, column, chunk) + term, out, source, column)


@lru_cache(1024)
def _spread_plan(dtypes: tuple[Any, ...], width: int) -> WarmLaunch:
    return WarmLaunch(_spread, width, chunk_of(width))


def is_small(dtype: DType, edges: int, rows: int, width: int) -> bool:
    """Whether these kernels suit a result of so many rows. They accumulate in its dtype."""
    is_exact_enough = accumulator_dtype(dtype, "sum", edges > LONG_SUM * rows) is dtype
    return is_exact_enough and max(edges, rows) * width < MIN_PARALLEL_ELEMENTS


def spread_rows(ptr: Any, row_ids: Any, indices: Any, src: Any, weights: Any, sources: int) -> Array:
    """Adds each row of `src`, perhaps times an edge's weight, to the sources of its edges, which have been checked.

    That is the product with the transposed graph, without the sort that transposes it.
    """
    rows, *features = src.shape
    out = new_result((sources, *features), element_type(src.dtype))
    dtypes = src.dtype, ptr.dtype, indices.dtype, row_ids is None, weights is None
    spread = _spread_plan(dtypes, math.prod(features))
    spread(ptr, row_ids, indices, src, weights, out, rows, indices.shape[0], sources, 1, result=out)
    return out


@tile.jit
def _pass_messages(
    edge_index: Any,
    x: Any,
    out: Any,
    degrees: Any,
    edges: int,
    senders: int,
    receivers: int,
    width: ConstExpr[int],
    chunk: ConstExpr[int],
    sending_end: ConstExpr[int],
    divided_end: ConstExpr[int],
) -> None:
    fill(out, receivers * width, 0)
    ends = [vector_of(edge_index + end * edges, edges) for end in (0, 1)]
    x, out = table_of(x, 0, senders, width), table_of(out, 0, receivers, width)
    if divided_end >= 0:
        nodes = senders if divided_end == sending_end else receivers
        fill(degrees, nodes, 0)
        degrees = vector_of(degrees, nodes)
        for edge in range(edges):
            count_up(degrees, entry(ends[divided_end], edge))
    for edge in range(edges):
        sender, receiver = entry(ends[sending_end], edge), entry(ends[1 - sending_end], edge)
        for column in range(0, width, chunk):
            message = load_row(x, sender, column, chunk)
            if divided_end == sending_end:
                message = message / entry(degrees, sender)
            store_row(load_row(out, receiver, column, chunk) + message, out, receiver, column)
    if divided_end == 1 - sending_end:
        for row in range(receivers):
            for column in range(0, width, chunk):
                store_row(load_row(out, row, column, chunk) / max(entry(degrees, row), 1), out, row, column)


@lru_cache(1024)
def _passing_plan(dtypes: tuple[Any, Any], width: int, ends: tuple[int, int]) -> tuple[DType, WarmLaunch]:
    return element_type(dtypes[0]), WarmLaunch(_pass_messages, width, chunk_of(width), *ends)


def pass_messages(edge_index: Any, x: Any, receivers: int, ends: tuple[int, int]) -> Array:
    """Sums the rows of `x`, which is [sender, feature], along the edges. The result must not be empty.

    `ends` is the row of `edge_index` that has the senders, and the row whose nodes' degrees divide the messages, or -1.
    """
    (senders, width), edges = x.shape, edge_index.shape[1]
    dtype, launch = _passing_plan((x.dtype, edge_index.dtype), width, ends)
    out, degrees = new_result((receivers, width), dtype), np.empty(max(senders, receivers), np.int32)
    try:
        launch(edge_index, x, out, degrees, edges, senders, receivers, 1)
    except KernelError:
        check_range("edge_index", as_batches(edge_index[ends[0]]), senders)
        check_range("edge_index", as_batches(edge_index[1 - ends[0]]), receivers)
        raise
    return out
