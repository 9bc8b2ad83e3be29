"""The sparse primitives, other than segment reductions, as parallel steps for a GPU. Each thread takes edges, so hubs
cost no balance. A scatter of floats adds atomically, and so in an order that differs from run to run.
"""

from collections.abc import Sequence
from typing import Any

from tilery import tile
from tilery.graph.parallel_steps import Fill, Launches, ParallelStep, Put, Require, Rule, RunningTotal, view
from tilery.ir import build
from tilery.ir.compute.definition import Axis, Compute, Reducer, axes_over
from tilery.ir.expressions import FALSE, TRUE, Buffer, Expr, Size, is_open, static
from tilery.kernels.sparse.gpu_segments import finished
from tilery.kernels.sparse.reducers import EXTREMES, identity
from tilery.support.dtypes import INDEX, INT32, INT64, UINT8, DType, integer_like
from tilery.support.errors import KernelBoundsError
from tilery.support.events import ERRORS
from tilery.tile import ConstExpr
from tilery.tile.gpu.layout import padded

_TILE = 512
_DIGIT_BITS, _RUN = 8, 256
"""A radix sort's digit, and how many edges rank themselves against each other."""
_RADIX = 1 << _DIGIT_BITS


def _entry(index: Buffer, batch: Expr, position: Expr) -> Expr:
    """An index of one batch serves all."""
    return build.cast(index[0 if index.shape[0] == 1 else batch, position], INDEX)


def in_range(name: str, index: Buffer, limit: Size, *, must_ascend: bool = False, excused: Any = None) -> Require:
    """With the messages of `check_range`. `excused` takes a position, and says where any value will do."""
    batch, position = axes = axes_over(index.shape)
    value, before = (
        _entry(index, batch, position),
        build.cast(build.load(index, [batch, position - 1], position > 0), INDEX),
    )
    place = f"{name} has {{0}} at position {{1}}" + " of batch {2}" * (index.shape[0] != 1) + ", which is "
    count, is_excused = build.index(limit), FALSE if excused is None else excused(position)

    def rule(condition: Expr, problem: str, last: Expr) -> Rule:
        return Rule(condition, (ERRORS.index(KernelBoundsError), place + problem, ""), (value, position, batch, last))

    rules = [
        rule((count > 0) | is_excused, "out of range: there is no row that it could name", count),
        rule(build.within([value], [limit]) | is_excused, "out of range: it must be from 0 to {3}", count - 1),
        *[rule(before <= value, "less than the {3} before it", before)] * must_ascend,
    ]
    return Require(axes, [each for each in rules if each.condition is not TRUE])


def sources_in_range(indices: Buffer, ptr: Buffer, sources: Size) -> Require:
    """If there is no source at all, an edge that no row covers need not name one."""
    first, last = (build.cast(ptr[0, row], INDEX) for row in (0, ptr.shape[1] - 1))
    is_empty = build.index(sources) < 1
    return in_range(
        "indices",
        view(indices, 1, indices.elements),
        sources,
        excused=lambda at: is_empty & ((at < first) | (at >= last)),
    )


def gather_rows(src: Buffer, index: Buffer, out: Buffer, pads: bool) -> list[ParallelStep]:
    def element(batch: Expr, edge: Expr, feature: Expr) -> Expr:
        row = _entry(index, batch, edge)
        return build.load(src, [batch, row, feature], row < src.shape[1] if pads else TRUE)

    return [in_range("index", index, src.shape[1] + int(pads)), Fill.of(out, element)]


def edge_dots(x: Buffer, sources: Buffer, y: Buffer, targets: Buffer, out: Buffer) -> list[ParallelStep]:
    (edge, head), heads = axes_over(out.shape), static(out.shape[1])
    channel = Axis("channel", static(x.shape[1]) // max(1, heads), reduces=True)
    source, target = (build.cast(each[edge], INDEX) for each in (sources, targets))
    left, right = (
        build.cast(build.load(table, [row, head * channel.extent + channel], target < y.shape[0]), x.dtype.arithmetic)
        for table, row in ((x, source), (y, target))
    )
    checks = [
        in_range(
            "indices",
            view(sources, 1, sources.elements),
            x.shape[0],
            excused=lambda at: build.cast(targets[at], INDEX) >= y.shape[0],
        ),
        in_range("index", view(targets, 1, targets.elements), y.shape[0] + 1),
    ]
    dots = Compute.of([edge, head, channel], left * right, Reducer.SUM, lambda total: build.cast(total, out.dtype))
    return [*checks, Fill(out, dots)]


def _ordered_bits(bits: Expr) -> Expr:
    """Makes a float's bits compare as the float does. It is its own inverse."""
    return bits ^ ((bits >> (bits.dtype.bits - 1)) & bits.dtype.highest)


def _key_of(value: Expr, reduce: str) -> Expr:
    """An integer of 32 or 64 bits, for which a GPU has atomic extremes. NaN beats everything."""
    if not value.dtype.is_float:
        return build.cast(value, INT32) if value.dtype.size < 4 else value
    dtype = integer_like(value.dtype, signed=True)
    nan = dtype.highest if reduce == "max" else dtype.lowest
    return build.select(build.op("ne", value, value), nan, _ordered_bits(build.bitcast(value, dtype)))


def _value_of(key: Expr, dtype: DType) -> Expr:
    return build.bitcast(_ordered_bits(key), dtype) if dtype.is_float else build.cast(key, dtype)


@tile.jit(portable=False)
def _finish_rows(
    totals: Any, counts: Any, rows: int, width: ConstExpr[int], shape: ConstExpr[Any], options: ConstExpr[Any]
) -> None:
    table, corner = (
        tile.global_tensor(totals, [rows, width]),
        [tile.block_idx(1) * shape[0], tile.block_idx(0) * shape[1]],
    )
    own_counts = tile.copy_in(tile.global_tensor(counts, [rows]), corner[:1], shape[:1])[:, None]
    tile.copy_out(finished(tile.copy_in(table, corner, shape), own_counts, *options).to(totals.dtype), table, corner)


def scatter_rows(
    src: Buffer, index: Buffer, totals: Buffer, arg: Buffer | None, reduce: str, empty: str
) -> list[ParallelStep]:
    (batches, rows, width), wide = totals.shape, totals.dtype
    batch, edge, feature = axes = axes_over(src.shape)
    row, term, start = (
        batch * rows + _entry(index, batch, edge),
        build.cast(src[axes], wide),
        build.const(identity(wide, reduce), wide),
    )
    steps: list[ParallelStep] = [in_range("index", index, rows)]
    if reduce in EXTREMES:
        keys = Buffer("keys", _key_of(start, reduce).dtype, totals.shape)
        steps += [
            Fill.of(keys, lambda *_: _key_of(start, reduce)),
            Put(keys, axes, row * width + feature, _key_of(term, reduce), combine=reduce),
        ]
        steps.append(Fill.of(totals, lambda *at: _value_of(keys[at], wide)))
    else:
        steps += [
            Fill.of(totals, lambda *_: start),
            Put(totals, axes, row * width + feature, term, combine="mul" if reduce == "mul" else "add"),
        ]
    if arg is not None:
        is_extreme = build.op("eq", term, view(totals, totals.elements)[row * width + feature]) | build.op(
            "ne", term, term
        )
        steps.append(Fill.of(arg, lambda *_: build.cast(build.index(src.shape[1]), INT64)))
        steps.append(Put(arg, axes, row * width + feature, build.cast(edge, INT64), is_extreme, "min"))
    if reduce in ("sum", "mul") or width == 0:
        return steps
    counts, chunk = Buffer("counts", INT64, (batches * rows,)), min(padded(width), _TILE)

    def finish(counts: Any, totals: Any) -> None:
        shape, options = (_TILE // chunk, chunk), (reduce, empty, wide if reduce.startswith("mean") else src.dtype)
        grid = tile.ceildiv(static(width), chunk), tile.ceildiv(counts.size, shape[0])
        _finish_rows[grid](totals, counts, counts.size, static(width), shape, options)

    counting = Put(counts, axes[:2], row, build.const(1, INT64), combine="add")
    return [*steps, Fill.of(counts, lambda _: build.const(0, INT64)), counting, Launches(finish, [counts], [totals])]


@tile.jit(portable=False)
def _search(sorted_ptr: Any, out_ptr: Any, length: int, count: int, gives_rows: ConstExpr[bool]) -> None:
    """Binary search: for each number from 0, how many entries are less. With `gives_rows`, the row of that edge."""
    batch, first = tile.block_idx(1), tile.block_idx(0) * _TILE
    entries, out = (
        tile.global_tensor(sorted_ptr + batch * length, [length]),
        tile.global_tensor(out_ptr + batch * count, [count]),
    )
    goals = tile.arange(_TILE).to(INT64) + (first + int(gives_rows))
    found, remaining = tile.zeros([_TILE], INT64), length
    while remaining > 0:
        half = (remaining + 1) >> 1
        found = tile.where(tile.gather(entries, [0], 0, found + (half - 1)) < goals, found + half, found)
        remaining -= half
    tile.copy_out(tile.where(found == 0, length, found) - 1 if gives_rows else found, out, [first])


def _searching(entries: Buffer, out: Buffer, *, gives_rows: bool) -> Launches:
    def launch(entries: Any, out: Any) -> None:
        _search[tile.ceildiv(out.shape[1], _TILE), out.shape[0]](
            entries, out, entries.shape[1], out.shape[1], gives_rows
        )

    return Launches(launch, [entries], [out])


def expand_pointers(ptr: Buffer, index: Buffer) -> list[ParallelStep]:
    return [in_range("indptr", ptr, index.shape[1] + 1, must_ascend=True), _searching(ptr, index, gives_rows=True)]


def compress_indices(index: Buffer, ptr: Buffer) -> list[ParallelStep]:
    return [in_range("index", index, ptr.shape[1] - 1, must_ascend=True), _searching(index, ptr, gives_rows=False)]


def sort_edges(index: Buffer, ptr: Buffer, order: Buffer) -> list[ParallelStep]:
    """A stable LSD radix sort. The passes that the number of rows does not need are skipped."""
    (edges,), rows = index.shape, ptr.shape[0] - 1
    steps: list[ParallelStep] = [in_range("edge_index", view(index, 1, edges), rows)]
    steps.append(Fill.of(order, lambda edge: build.cast(edge, INT64)))
    bits = index.dtype.bits if is_open(rows) else static(rows).bit_length()
    for shift in range(0, min(bits, 40), _DIGIT_BITS):
        steps += _radix_pass(index, order, shift, build.index(rows) > 1 << shift)
    keys = Buffer("keys", index.dtype, (1, edges))
    steps.append(Fill.of(keys, lambda _, edge: index[build.cast(order[edge], INDEX)]))
    return [*steps, _searching(keys, view(ptr, 1, rows + 1), gives_rows=False)]


def _radix_pass(index: Buffer, order: Buffer, shift: int, when: Expr) -> Sequence[ParallelStep]:
    """An edge goes after all smaller digits, and after the equal ones of earlier runs and before it in its own."""
    (edges,), runs = order.shape, build.ceildiv(order.shape[0], _RUN)
    digits, before, places = (
        Buffer(name, dtype, (edges,)) for name, dtype in [("digits", UINT8), ("before", INT64), ("places", INT64)]
    )
    counts, ends, starts = (
        Buffer("counts", INT32, (_RADIX, runs)),
        Buffer("ends", INT64, (_RADIX, runs)),
        Buffer("starts", INT64, (_RADIX,)),
    )
    (edge,), (digit, run), other = axes_over([edges]), axes_over(counts.shape), Axis("other", _RUN, reduces=True)
    own, own_run = build.cast(digits[edge], INDEX), edge // _RUN
    is_earlier = other < edge % _RUN
    is_equal = is_earlier & build.op("eq", build.load(digits, [own_run * _RUN + other], is_earlier), digits[edge])

    def place(rank: Expr) -> Expr:
        return starts[own] + ends[own, own_run] + build.cast(rank - counts[own, own_run], INT64)

    below = build.load(ends, [digit - 1, runs - 1], (digit > 0) & (runs > 0))
    return [
        Fill.of(before, lambda at: order[at], when),
        Fill.of(
            digits, lambda at: build.cast(build.cast(index[build.cast(order[at], INDEX)], INT64) >> shift, UINT8), when
        ),
        Fill.of(counts, lambda *_: build.const(0, INT32), when),
        Put(counts, [edge], own * runs + own_run, build.const(1, INT32), combine="add", when=when),
        RunningTotal(
            ends, [digit], run, digit * runs + run, build.cast(counts[digit, run], INT64), Expr.__add__, when=when
        ),
        RunningTotal(starts, [], digit, digit, below, Expr.__add__, when=when),
        Fill(places, Compute.of([edge, other], build.cast(is_equal, INT32), Reducer.SUM, place), when=when),
        Put(order, [edge], build.cast(places[edge], INDEX), before[edge], when=when),
    ]
