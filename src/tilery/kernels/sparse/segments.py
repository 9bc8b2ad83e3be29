"""Reduces each row's consecutive edges, as CSR pointers give them: segment reductions and, with a gather, SpMM.

The work is divided by merge-path partitioning (Merrill and Garland, 2016): each block gets an equal share of the rows
plus edges, so a hub node cannot stall one thread. A row that is longer than a share is reduced in pieces, and a second
kernel, the fix-up, joins those in order.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilery import tile
from tilery.arrays.memory import new_result
from tilery.ir import build
from tilery.ir.expressions import Size, ceil_div, plain
from tilery.kernels.sparse.arrays import as_batches, check_range, element_type
from tilery.kernels.sparse.reducers import (
    AHEAD,
    accumulator_dtype,
    chunk_of,
    combine,
    entry,
    finish,
    identity,
    load_row,
    merge_path_search,
    prefetch_indexed,
    prefetch_stream,
    row_at,
    store_row,
    table_of,
    vector_of,
)
from tilery.support.dtypes import FLOAT32, INT32, INT64, LONG_SUM, MAX_ELEMENTS, Array, DType
from tilery.support.errors import KernelError
from tilery.support.target import host
from tilery.tile import ConstExpr
from tilery.tile.launching.warm import WarmLaunch, unchecked

REDUCERS = ("sum", "mean", "max", "min")
_MIN_PARTS, _MAX_PARTS, _MIN_WORK = 4, 256, 1 << 16
"""The fewest and the most blocks into which a batch is divided, and the fewest elements that are worth a block."""
_LANES = max(8, host().lanes(FLOAT32))
"""With one feature, this many edges are loaded as a masked vector, so the length of a short row costs no branch."""
_ACCUMULATORS = 4
_FRESH_ELEMENTS = 1 << 23
"""From 32 MiB on, glibc maps new pages for each allocation."""


class _MessageOperands(NamedTuple):
    """What an edge's message, op(x[indices[edge]], rhs[edge]), is made of. It is calculated in the dtype `wide`."""

    op: str
    x: Any
    indices: Any
    rhs: Any
    wide: DType


class _RowReduction(NamedTuple):
    """How a row is reduced. `start` is the identity, and `positions` has the dtype of an arg, or is None."""

    edges: Any
    row_ids: Any
    skips_empty: Any
    chunk: int
    reduce: str
    empty: str
    start: float
    positions: Any


@tile.jit
def _edge_operand(rhs: Any, edge: Any, column: Any, chunk: Any, channels: Any) -> Any:
    """Each of the edge's values serves `channels` features: one, those of a head, or all."""
    if rhs.shape[1] == 1 or chunk <= channels:
        return tile.copy_in(rhs, [edge, 0 if rhs.shape[1] == 1 else column // channels])
    heads = load_row(rhs, edge, column // channels, chunk // channels)
    return heads if channels == 1 else heads[:, None].broadcast_to(chunk // channels, channels).ravel()


@tile.jit
def _message(edge: Any, column: Any, chunk: Any, operands: Any, prefetches: Any) -> Any:
    """One chunk of the value that an edge contributes to its row."""
    op, x, indices, rhs, wide = operands
    if op != "copy_rhs":
        source = entry(indices, edge)
        tile.device_assert(source.to(tile.uint64) < x.shape[0].to(tile.uint64))  # so a negative one fails too
        if prefetches:
            prefetch_indexed(x, indices, edge, column, chunk)
        left = load_row(x, source, column, chunk).to(wide)
        if op == "copy_lhs":
            return left
    if rhs.shape[1] > 1:
        prefetch_stream(rhs, edge, column, chunk)
    right = _edge_operand(rhs, edge, column, chunk, 1 if x is None else x.shape[1] // rhs.shape[1]).to(wide)
    if op == "copy_rhs":
        return right
    return (
        left + right if op == "add" else left - right if op == "sub" else left * right if op == "mul" else left / right
    )


@tile.jit
def _reduce_edges(state: Any, low: Any, high: Any, column: Any, operands: Any, prefetches: Any, reduce: Any) -> Any:
    for edge in range(low, high):
        state = combine(state, _message(edge, column, state[0].shape[0], operands, prefetches), edge, reduce)
    return state


@tile.jit
def _reduce_piece(state: Any, low: Any, high: Any, column: Any, operands: Any, reduce: Any) -> Any:
    """Reduces a piece of a long row. Narrow messages use several accumulators, to break the dependency chain."""
    chunk = state[0].shape[0]
    if state[1] is None and chunk <= 2 * _LANES:
        partials, rounds = [state] * _ACCUMULATORS, max(high - low, 0) // _ACCUMULATORS
        for turn in range(rounds):
            edge = low + turn * _ACCUMULATORS
            messages = [_message(edge + each, column, chunk, operands, chunk > 1) for each in range(_ACCUMULATORS)]
            partials = [combine(partials[each], messages[each], None, reduce) for each in range(_ACCUMULATORS)]
        for partial in partials:
            state = combine(state, partial[0], None, reduce)
        low += rounds * _ACCUMULATORS
    return _reduce_edges(state, low, high, column, operands, True, reduce)


@tile.jit
def _reduce_vectorised(values: Any, low: Any, high: Any, start: Any, reduce: Any, wide: Any) -> Any:
    """For a single feature: the vector runs along the edges, and its lanes are folded at the end."""
    lanes = tile.full([_LANES], start, wide)
    for edge in range(low, high, _LANES):
        tile.prefetch(values, [edge + AHEAD * _LANES])
        run = tile.copy_in(values, [edge], [_LANES], real_shape=[high - edge], pad_value=start)
        lanes, _ = combine((lanes, None), run.to(wide), None, reduce)
    fold = tile.reduce_max if reduce == "max" else tile.reduce_min if reduce == "min" else tile.reduce_sum
    return fold(lanes, 0, keep_dims=True), None


@tile.jit
def _store(state: Any, count: Any, tables: Any, row: Any, column: Any, edges: Any, reduce: Any, empty: Any) -> None:
    (values, positions), (out, arg) = state, tables
    store_row(finish(values, count, reduce, empty, out.dtype), out, row, column)
    if positions is not None:
        store_row(tile.where(count == 0, edges, positions), arg, row, column)


@tile.jit
def _initial_state(low: Any, chunk: Any, start: Any, wide: Any, positions: Any) -> Any:
    return tile.full([chunk], start, wide), None if positions is None else tile.full([chunk], low, positions.dtype)


@tile.jit
def _reduce_whole_rows(
    ptr: Any, first: Any, last: Any, results: Any, operands: Any, flat: Any, prefetches: Any, reduction: Any
) -> None:
    """The rows from `first` to `last` - 1. `flat` is the messages as one axis, if they have a single feature."""
    edges, row_ids, skips_empty, chunk, reduce, empty, start, positions = reduction
    width, wide = results[0].shape[1], operands.wide
    high = entry(ptr, first)
    tile.device_assert(high >= 0)
    is_void = skips_empty and row_ids is not None and high == entry(ptr, max(first, last))  # sorted, so checked
    for row in range(last if is_void else first, last):
        low, high = high, entry(ptr, row + 1)
        tile.device_assert((low <= high) & (high <= edges))
        if skips_empty and low == high:
            continue
        for column in range(0, width, chunk):
            state = _initial_state(low, chunk, start, wide, positions)
            if flat is None:
                state = _reduce_edges(state, low, high, column, operands, prefetches, reduce)
            elif low < high:
                state = _reduce_vectorised(flat, low, high, start, reduce, wide)
            if width > 1 and row_ids is None:
                prefetch_stream(results[0], row, column, chunk)
            elif row_ids is not None and prefetches:
                prefetch_indexed(results[0], row_ids, row, column, chunk)
            _store(state, high - low, results, row_at(row_ids, row), column, edges, reduce, empty)


@tile.jit
def _check_uncovered(ptr: Any, indices: Any, sources: Any) -> None:
    """The indices that no row covers are not used, but they too must name a source, if there is any."""
    for low, high in ((0, entry(ptr, 0)), (max(0, entry(ptr, ptr.shape[0] - 1)), indices.shape[0])):
        for edge in range(low, high):
            tile.device_assert((sources == 0) | ((entry(indices, edge) >= 0) & (entry(indices, edge) < sources)))


@tile.jit
def reduce_kernel(
    ptrs: Any,
    row_ids: Any,
    indices: Any,
    x: Any,
    rhs: Any,
    out: Any,
    arg: Any,
    piece_rows: Any,
    pieces: Any,
    piece_args: Any,
    rows: int,
    edges: int,
    sources: int,
    ptr_stride: int,
    parts: int,
    share: int,
    exceeds_cache: bool,
    width: ConstExpr[int],
    chunk: ConstExpr[int],
    rhs_width: ConstExpr[int],
    op: ConstExpr[str],
    reduce: ConstExpr[str],
    empty: ConstExpr[str],
    start: ConstExpr[float],
    skips_empty: ConstExpr[bool],
) -> None:
    """Each block reduces the rows that start in its share, and its pieces of up to two longer rows.

    The pieces go into the block's two slots: 0 for a row that an earlier block started, and 1 for one that it starts.
    `piece_rows` gets each slot's row, counted from 1.
    """
    block = tile.block_idx()
    batch, part = block // parts, block % parts
    ptr, wide = tile.global_tensor(ptrs + batch * ptr_stride, [rows + 1]), pieces.dtype
    indices = vector_of(indices, edges)
    operands = _MessageOperands(
        op, table_of(x, 0, sources, width), indices, table_of(rhs, batch, edges, rhs_width), wide
    )
    results = table_of(out, batch, rows, width), table_of(arg, batch, rows, width)
    is_flat = op == "copy_rhs" and width == 1 and arg is None
    flat = tile.global_tensor(rhs + batch * edges, [edges]) if is_flat else None
    tile.device_assert((entry(ptr, 0) >= 0) & (entry(ptr, 0) <= edges))
    if indices is not None and block == 0:
        _check_uncovered(ptr, indices, sources)
    first = 0 if part == 0 else merge_path_search(ptr, rows, part * share)
    last = rows if part == parts - 1 else merge_path_search(ptr, rows, (part + 1) * share)
    # Only the row before a block's own, and its last, can be longer than a share.
    whole = last - (last > first and entry(ptr, last) - entry(ptr, last - 1) > share)
    reduction = _RowReduction(edges, vector_of(row_ids, rows), skips_empty, chunk, reduce, empty, start, piece_args)
    if x is not None and exceeds_cache:  # loop unswitching: neither copy tests it
        _reduce_whole_rows(ptr, first, whole, results, operands, flat, True, reduction)
    else:
        _reduce_whole_rows(ptr, first, whole, results, operands, flat, False, reduction)
    continues_row = first > 0 and entry(ptr, first) - entry(ptr, first - 1) > share
    for slot in range(1 - continues_row, 1 + (whole < last)):
        row = whole if slot else first - 1
        low, high, share_start = entry(ptr, row), entry(ptr, row + 1), entry(ptr, 0) + part * share - row
        tile.device_assert((low >= 0) & (low <= high) & (high <= edges))
        low, high = max(low, share_start), min(high, share_start + share)
        tile.copy_out(batch * rows + row + 1, table_of(piece_rows, block, 2, 1), [slot, 0])
        for column in range(0, width, chunk):
            state = _initial_state(low, chunk, start, wide, piece_args)
            if is_flat:
                state = _reduce_vectorised(flat, low, high, start, reduce, wide)
            else:
                state = _reduce_piece(state, low, high, column, operands, reduce)
            own = table_of(pieces, block, 2, width), table_of(piece_args, block, 2, width)
            _store(state, 1, own, slot, column, edges, "sum", empty)


@tile.jit
def _load_piece(tables: Any, slot: Any, column: Any, chunk: Any) -> Any:
    values, positions = tables
    row = load_row(values, slot, column, chunk)
    return row, None if positions is None else load_row(positions, slot, column, chunk)


@tile.jit
def join_kernel(
    ptrs: Any,
    row_ids: Any,
    out: Any,
    arg: Any,
    piece_rows: Any,
    pieces: Any,
    piece_args: Any,
    rows: int,
    ptr_stride: int,
    slots: int,
    width: ConstExpr[int],
    chunk: ConstExpr[int],
    reduce: ConstExpr[str],
) -> None:
    """The fix-up. A long row starts in a block's second slot, and goes on in the first slots of later blocks."""
    owners, slot = tile.global_tensor(piece_rows, [slots]), 2 * tile.block_idx() + 1
    owner = entry(owners, slot)
    if owner:
        batch, row = (owner - 1) // rows, (owner - 1) % rows
        ptr = tile.global_tensor(ptrs + batch * ptr_stride, [rows + 1])
        tables = table_of(pieces, 0, slots, width), table_of(piece_args, 0, slots, width)
        results = table_of(out, batch, rows, width), table_of(arg, batch, rows, width)
        for column in range(0, width, chunk):
            state, following = _load_piece(tables, slot, column, chunk), slot + 1
            while following < slots and entry(owners, following) == owner:
                values, positions = _load_piece(tables, following, column, chunk)
                state, following = combine(state, values, positions, reduce), following + 2
            count = entry(ptr, row + 1) - entry(ptr, row)
            _store(state, count, results, row_at(vector_of(row_ids, rows), row), column, 0, reduce, "identity")


_reduce_given = unchecked(reduce_kernel, keeps_assertions=True)
"""Its assertions on pointers and sources imply the bounds checks, whose operands would be spilled in the edge loop."""
_reduce_sorted = unchecked(reduce_kernel)
"""For a graph with `row_ids`, which was checked when it was sorted, and whose arrays no user holds."""


def accumulator_chunk(width: int, heads: int) -> int:
    """Accumulators of whole vectors need no blending."""
    chunk = chunk_of(width, heads)
    return chunk if 1 < heads < width else min(1 << (chunk - 1).bit_length(), ceil_div(chunk, 16) * 16)


def cached_sources(width: int, dtype: DType) -> int:
    """The most rows of `x` that need no prefetching."""
    return 4 * host().l2_bytes // (width * dtype.size) if width > 1 else MAX_ELEMENTS


def _least_share(width: int) -> int:
    return max(_MIN_WORK // (width + 8), 16)


def open_partition(work: Size, width: int) -> tuple[Size, Size]:
    """The parts and their share of the rows plus edges, as `reduce_rows` has them, for a count that may be open."""
    least, total = _least_share(width), build.index(work)
    share = build.select(
        total <= _MIN_PARTS * least, _MIN_PARTS * least, build.op("max", build.ceildiv(total, _MAX_PARTS), least)
    )
    return build.larger(build.ceildiv(total, share), 1), plain(share)


class _Plan(NamedTuple):
    """What does not depend on the graph."""

    dtype: DType
    no_pieces: tuple[Array, Array, Array | None]
    """Empty arrays for the pieces' rows, values and args, which also give their dtypes."""
    least_share: int
    cached_sources: int
    reduce: WarmLaunch
    join: WarmLaunch


@lru_cache(1024)
def _plan(
    dtypes: tuple[Any, ...],
    width: int,
    heads: int,
    how: tuple[str, str, str],
    position: DType | None,
    is_long: bool,
    skips_empty: bool,
) -> _Plan:
    """`dtypes` starts with the values', and ends with whether `row_ids` is None. The others tell launches apart."""
    dtype, (_, reduce, _), chunk = element_type(dtypes[0]), how, accumulator_chunk(width, heads)
    wide = accumulator_dtype(dtype, reduce, is_long)
    return _Plan(
        dtype,
        (np.empty(0, np.int64), np.empty(0, wide.numpy), None if position is None else np.empty(0, position.numpy)),
        _least_share(width),
        cached_sources(width, dtype),
        WarmLaunch(
            _reduce_given if dtypes[-1] else _reduce_sorted,
            width,
            chunk,
            heads,
            *how,
            identity(wide, reduce),
            skips_empty,
        ),
        WarmLaunch(join_kernel, width, chunk, reduce),
    )


def reduce_rows(
    ptr: Any,
    row_ids: Array | None,
    indices: Any,
    x: Any,
    rhs: Any,
    sizes: tuple[int, int, int, int, int, int, int],
    how: tuple[str, str, str],
    shape: tuple[int, ...],
    with_arg: bool = False,
    is_mostly_empty: bool = False,
) -> tuple[Array, Array | None]:
    """`reduce_segments` for a caller that has read the shapes. The operands may be plain torch tensors.

    `sizes` is the batches, the pointers' stride between them, rows, edges, sources, width, and the width of `rhs`.
    `how` is the op, the reducer, and the value of an empty row. The result has this `shape`, which must not be empty.
    """
    batches, stride, rows, edges, sources, width, heads = sizes
    dtypes = (rhs if x is None else x).dtype, ptr.dtype, None if indices is None else indices.dtype, row_ids is None
    position = (INT32 if edges < INT32.highest else INT64) if with_arg else None
    # The system gives a large result as zeros, and pages that are never written cost nothing.
    is_zeroed = (is_mostly_empty or rows * width >= _FRESH_ELEMENTS) and how[2] == "zero" and not with_arg
    dtype, pieces, share, most_cached, reduce, join = _plan(
        dtypes, width, heads, how, position, edges > LONG_SUM * rows, is_zeroed
    )
    out, arg, parts = new_result(shape, dtype, zeroed=is_zeroed), new_result(shape, INT64) if with_arg else None, 1
    owners, values, args = pieces
    if edges + rows <= _MIN_PARTS * share:
        share *= _MIN_PARTS
    else:
        share = max(ceil_div(edges + rows, _MAX_PARTS), share)
        parts = ceil_div(edges + rows, share)
        owners = np.zeros(2 * parts * batches, np.int64)
        values = np.empty(owners.size * width, values.dtype)
        args = None if args is None else np.empty(values.size, args.dtype)
    try:
        reduce(
            ptr, row_ids, indices, x, rhs, out, arg, owners, values, args,
            rows, edges, sources, stride, parts, share, sources > most_cached, batches * parts,
            result=None if is_zeroed or with_arg else out, flags=owners if parts > 1 else None,
        )  # fmt: skip
    except KernelError:
        _check(ptr, indices, edges, sources)
        raise
    if parts > 1 and np.count_nonzero(owners):
        join(ptr, row_ids, out, arg, owners, values, args, rows, stride, owners.size, batches * parts)
    return out, arg


def _check(ptr: Any, indices: Any, edges: int, sources: int) -> None:
    check_range("indptr", as_batches(ptr), edges + 1, must_ascend=True)
    if indices is not None:
        check_range("indices", as_batches(indices), sources)


def reduce_segments(
    ptr: Array,
    indices: Array | None,
    x: Array | None,
    rhs: Array | None,
    op: str,
    reduce: str,
    empty: str,
    with_arg: bool,
) -> tuple[Array, Array | None]:
    """Reduces op(x[indices], rhs) over each row's edges. `x` is [source, feature].

    `rhs` may have fewer features, one for each head, where the heads divide those of `x` equally. The arg is the
    edge that gave an extreme, or the number of edges for an empty row.
    """
    values: Any = rhs if x is None else x
    batches, edges = (1, len(indices)) if indices is not None else values.shape[:2]
    rows, width, sources = ptr.shape[1] - 1, values.shape[-1], 0 if x is None else len(x)
    if not math.prod(shape := (batches, rows, width)):
        _check(ptr, indices if sources else None, edges, sources)
        return new_result(shape, element_type(values.dtype)), new_result(shape, INT64) if with_arg else None
    sizes = batches, (rows + 1) * (len(ptr) > 1), rows, edges, sources, width, 0 if rhs is None else rhs.shape[-1]
    return reduce_rows(ptr, None, indices, x, rhs, sizes, (op, reduce, empty), shape, with_arg)
