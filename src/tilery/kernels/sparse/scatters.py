"""Scatter reductions and gathers of rows, by an index in any order.

A scatter follows the owner-computes rule: each block owns some of the result's rows, scans all the edges, and takes
its own in order. So it needs no atomics.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilery import tile
from tilery.arrays.memory import dense, new_result
from tilery.ir.expressions import ceil_div
from tilery.kernels.sparse.arrays import as_batches, check_range, element_type
from tilery.kernels.sparse.reducers import (
    AHEAD,
    EXTREMES,
    accumulator_dtype,
    chunk_of,
    combine,
    entry,
    fill,
    finish,
    identity,
    load_row,
    prefetch_indexed,
    prefetch_row,
    prefetch_stream,
    store_row,
    table_of,
)
from tilery.support import config
from tilery.support.dtypes import INT32, INT64, LONG_SUM, Array, DType
from tilery.support.errors import KernelError
from tilery.support.target import CACHE_LINE, host
from tilery.tile import ConstExpr
from tilery.tile.launching.warm import WarmLaunch

QUEUE = 2048
"""How many edges a block scans for its own at a time."""
_ELEMENTWISE_TILE = 4096
_BLOCK_ELEMENTS = 1 << 15
MIN_PARALLEL_ELEMENTS = 1 << 18


class _ScatterTables(NamedTuple):
    """One batch of a scatter's operands and results. The last two may be None."""

    src: Any
    totals: Any
    arg: Any
    counts: Any


@tile.jit
def _accumulate(edge: Any, row: Any, tables: Any, chunk: Any, reduce: Any) -> None:
    """Combines one edge into its row, in memory."""
    src, totals, arg, counts = tables
    seen = 0 if counts is None else entry(counts, row)
    if counts is not None:
        tile.copy_out(seen + 1, counts, [row])
    for column in range(0, src.shape[1], chunk):
        values = load_row(src, edge, column, chunk).to(totals.dtype)
        before = None if arg is None else tile.where(seen == 0, edge, load_row(arg, row, column, chunk))
        best, place = combine((load_row(totals, row, column, chunk), before), values, edge, reduce)
        if arg is not None:
            store_row(place, arg, row, column)
        store_row(best, totals, row, column)


@tile.jit
def _accumulate_own(index: Any, tables: Any, queue: Any, owner: Any, owners: Any, chunk: Any, reduce: Any) -> None:
    """Compacts the block's own edges into a queue first, since a branch on each would be mispredicted half the time."""
    for first in range(0, index.shape[0], QUEUE):
        count = 0
        for place in range(min(QUEUE, index.shape[0] - first)):
            tile.copy_out(place, queue, [count])
            count += (entry(index, first + place) >> 3) & (owners - 1) == owner
        for place in range(count):
            edge, later = first + entry(queue, place), first + entry(queue, min(place + AHEAD, count - 1))
            prefetch_row(tables.src, later, 0, chunk)
            prefetch_row(tables.totals, entry(index, later), 0, chunk)
            _accumulate(edge, entry(index, edge), tables, chunk, reduce)


@tile.jit
def scatter_kernel(
    src: Any,
    indices: Any,
    totals: Any,
    arg: Any,
    counts: Any,
    queues: Any,
    rows: int,
    edges: int,
    index_stride: int,
    owners: int,
    exceeds_cache: bool,
    is_filled: bool,
    width: ConstExpr[int],
    chunk: ConstExpr[int],
    reduce: ConstExpr[str],
    start: ConstExpr[float],
) -> None:
    """`owners` is a power of two. They own rows in groups of eight, so that no two share a cache line of counts.

    If there are several, `totals` must be filled with `start` already.
    """
    batch, owner = tile.block_idx() // owners, tile.block_idx() % owners
    index = tile.global_tensor(indices + batch * index_stride, [edges])
    tables = _ScatterTables(
        table_of(src, batch, edges, width),
        table_of(totals, batch, rows, width),
        table_of(arg, batch, rows, width),
        None if counts is None else tile.global_tensor(counts + batch * rows, [rows]),
    )
    if not is_filled:
        fill(totals + batch * rows * width, rows * width, start)
    if queues is not None and owners > 1:
        queue = tile.global_tensor(queues + tile.block_idx() * QUEUE, [QUEUE])
        _accumulate_own(index, tables, queue, owner, owners, chunk, reduce)
    elif exceeds_cache:
        for edge in range(edges):
            prefetch_stream(tables.src, edge, 0, chunk)
            prefetch_indexed(tables.totals, index, edge, 0, chunk)
            _accumulate(edge, entry(index, edge), tables, chunk, reduce)
    else:
        for edge in range(edges):
            if width > 1:
                prefetch_stream(tables.src, edge, 0, chunk)
            _accumulate(edge, entry(index, edge), tables, chunk, reduce)


@tile.jit
def finish_kernel(
    totals: Any,
    counts: Any,
    arg: Any,
    rows: int,
    edges: int,
    per_block: int,
    width: ConstExpr[int],
    chunk: ConstExpr[int],
    reduce: ConstExpr[str],
    empty: ConstExpr[str],
) -> None:
    """Divides the means, and gives the empty rows their values."""
    totals, arg = table_of(totals, 0, rows, width), table_of(arg, 0, rows, width)
    counts = tile.global_tensor(counts, [rows])
    for row in range(tile.block_idx() * per_block, min(rows, (tile.block_idx() + 1) * per_block)):
        count = entry(counts, row)
        if count == 0 or reduce not in EXTREMES:
            for column in range(0, width, chunk):
                values = load_row(totals, row, column, chunk)
                store_row(finish(values, count, reduce, empty, totals.dtype), totals, row, column)
                if arg is not None:
                    store_row(tile.full([chunk], edges, INT64), arg, row, column)


@tile.jit
def gather_kernel(
    src: Any,
    indices: Any,
    out: Any,
    rows: int,
    edges: int,
    index_stride: int,
    per_block: int,
    limit: int,
    width: ConstExpr[int],
    chunk: ConstExpr[int],
) -> None:
    parts = tile.ceildiv(edges, per_block)
    batch, first = tile.block_idx() // parts, tile.block_idx() % parts * per_block
    index = tile.global_tensor(indices + batch * index_stride, [edges])
    table, result = tile.global_tensor(src + batch * rows * width, [rows * width]), table_of(out, batch, edges, width)
    for edge in range(first, min(edges, first + per_block)):
        row = entry(index, edge)
        tile.device_assert((row >= 0) & (row < limit))
        for column in range(0, width, chunk):
            store_row(tile.copy_in(table, [row * width + column], [chunk]), result, edge, column)


@tile.jit
def _elementwise(first: Any, second: Any, out: Any, size: int) -> None:
    """The sum, or with no second operand, a conversion."""
    at, shape = [tile.block_idx() * _ELEMENTWISE_TILE], [_ELEMENTWISE_TILE]
    values = tile.copy_in(tile.global_tensor(first, [size]), at, shape)
    if second is not None:
        values = values + tile.copy_in(tile.global_tensor(second, [size]), at, shape)
    tile.copy_out(values, tile.global_tensor(out, [size]), at)


def owner_count(threads: int, batches: int) -> int:
    return 1 << max(1, threads // batches).bit_length() - 1


def rows_per_block(width: int) -> int:
    return max(1, _BLOCK_ELEMENTS // (width + 8))


def _sum_as(dtype: DType, first: Array, second: Array | None) -> Array:
    out = new_result(first.shape, dtype)
    if out.size:
        _elementwise[ceil_div(out.size, _ELEMENTWISE_TILE)](dense(first), dense(second), out, out.size)
    return out


def add(first: Array, second: Array) -> Array:
    return _sum_as(element_type(first.dtype), first, second)


@lru_cache(1024)
def _scatter_plan(dtypes: tuple[Any, Any], width: int, reduce: str, empty: str, with_arg: bool, is_long: bool) -> Any:
    """What does not depend on the index. `dtypes` are the values' and the index's."""
    dtype, chunk = element_type(dtypes[0]), chunk_of(width)
    wide = accumulator_dtype(dtype, reduce, is_long)
    # With narrower rows, scanning for its own edges would cost a thread more than reducing all of them.
    no_queues = np.empty(0, INT32.numpy) if width * wide.size >= CACHE_LINE else None
    start = identity(wide, reduce)
    launches = (
        WarmLaunch(scatter_kernel, width, chunk, reduce, start),
        WarmLaunch(finish_kernel, width, chunk, reduce, empty),
    )
    return dtype, wide, start, no_queues, host().l2_bytes, *launches


def scatter_sized(
    src: Any,
    index: Any,
    sizes: tuple[int, ...],
    reduce: str,
    empty: str,
    shape: tuple[int, ...],
    with_arg: bool = False,
) -> tuple[Array, Array | None]:
    """`scatter_rows` for a caller that has read the shapes. The operands may be plain torch tensors.

    `sizes` is the batches, the index's stride between them, rows, edges and width. The result has this `shape`, which
    must not be empty.
    """
    batches, stride, rows, edges, width = sizes
    dtype, wide, start, queues, cache_bytes, scatter, finish_rows = _scatter_plan(
        (src.dtype, index.dtype), width, reduce, empty, with_arg, edges > LONG_SUM * rows
    )
    is_large, owners = batches * max(edges, rows) * width >= MIN_PARALLEL_ELEMENTS, 1
    totals = new_result(shape, wide, zeroed=is_large and not start)
    arg = new_result(shape, INT64) if with_arg else None
    if is_large and start:
        totals.fill(start)
    counts = new_result((batches, rows), INT64, zeroed=True) if reduce not in ("sum", "mul") else None
    if queues is not None and batches * edges * width >= MIN_PARALLEL_ELEMENTS:
        owners = owner_count(config.thread_count(), batches)
        queues = np.empty(batches * owners * QUEUE * (owners > 1), queues.dtype)
    try:
        scatter(
            src, index, totals, arg, counts, queues,
            rows, edges, stride, owners, totals.nbytes > cache_bytes, is_large, batches * owners,
            result=totals if counts is None and not is_large else None,
        )  # fmt: skip
    except KernelError:
        check_range("index", as_batches(index), rows)
        raise
    if counts is not None:
        per_block = rows_per_block(width)
        finish_rows(totals, counts, arg, counts.size, edges, per_block, ceil_div(counts.size, per_block))
    return totals if wide is dtype else _sum_as(dtype, totals, None), arg


def scatter_rows(
    src: Array, index: Array, rows: int, reduce: str, empty: str, with_arg: bool
) -> tuple[Array, Array | None]:
    """Reduces each edge of `src` into the row that `index` names. Returns the result and, with `with_arg`, the arg.

    The arg is the edge that gave an extreme, or the number of edges for an empty row.
    """
    batches, edges, width = src.shape
    if not math.prod(shape := (batches, rows, width)):
        check_range("index", index, rows)
        return new_result(shape, element_type(src.dtype)), new_result(shape, INT64) if with_arg else None
    sizes = batches, edges * (len(index) > 1), rows, edges, width
    return scatter_sized(src, index, sizes, reduce, empty, shape, with_arg)


@lru_cache(1024)
def _gather_plan(dtypes: tuple[Any, Any], width: int) -> tuple[DType, int, WarmLaunch]:
    return element_type(dtypes[0]), rows_per_block(width), WarmLaunch(gather_kernel, width, chunk_of(width))


def gather_sized(src: Any, index: Any, sizes: tuple[int, ...], shape: tuple[int, ...], pads: bool = False) -> Array:
    """`gather_rows`, with arguments like those of `scatter_sized`."""
    batches, stride, rows, edges, width = sizes
    dtype, per_block, gather = _gather_plan((src.dtype, index.dtype), width)
    out = new_result(shape, dtype)
    try:
        blocks = batches * ceil_div(edges, per_block)
        gather(src, index, out, rows, edges, stride, per_block, rows + pads, blocks, result=out)
    except KernelError:
        check_range("index", as_batches(index), rows + pads)
        raise
    return out


def gather_rows(src: Array, index: Array, pads: bool) -> Array:
    """The rows that `index` names. With `pads`, an index of one past the last row gives zeros."""
    (batches, rows, width), edges = src.shape, index.shape[1]
    if not math.prod(shape := (batches, edges, width)):
        check_range("index", index, rows + pads)
        return new_result(shape, element_type(src.dtype))
    return gather_sized(src, index, (batches, edges * (len(index) > 1), rows, edges, width), shape, pads)
