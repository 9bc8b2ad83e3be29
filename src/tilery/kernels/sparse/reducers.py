"""What the sparse kernels share: access to rows, prefetching, and the start, step and end of a reduction.

A table is a global tensor of [row, feature], and a chunk is the part of a row that is handled at once. A reduction's
state is (values, positions), where the positions are an argmax or argmin, or None if that is not wanted.
"""

from functools import cache
from typing import Any

from tilery import tile
from tilery.support.dtypes import FLOAT64, INT64, DType
from tilery.support.target import CACHE_LINE

MAX_CHUNK = 256
"""The most features that are reduced at once, so that they stay in registers."""
AHEAD = 16
"""The prefetch distance, in edges."""
EXTREMES = ("max", "min")
_FILLED_RUN = 64
_STREAM_BYTES = 2048
"""The prefetch distance for rows that are read in order."""
_TOP_EXPONENTS = {"float16": 15, "bfloat16": 127, "float32": 127, "float64": 1023}


def accumulator_dtype(dtype: DType, reduce: str, is_long: bool) -> DType:
    """Long float sums use float64: edges are added one after another, so float32's rounding errors would grow."""
    if is_long and dtype.is_float and reduce in ("sum", "mean", "mean_floor"):
        return FLOAT64
    return INT64 if reduce.startswith("mean") and dtype.size < 8 and not dtype.is_float else dtype.arithmetic


@cache
def identity(dtype: DType, reduce: str) -> int | float:
    return {"max": dtype.lowest, "min": dtype.highest, "mul": 1}.get(reduce, 0)


@cache
def chunk_of(width: int, heads: int = 1) -> int:
    """The size that divides a row most evenly into chunks of up to `MAX_CHUNK`, in multiples of 16.

    If the row is divided among heads, a chunk is some whole heads or an equal part of one.
    """
    if 1 < heads < width:
        if (channels := width // heads) <= MAX_CHUNK:
            return channels * min(heads, MAX_CHUNK // channels)
        return max(size for size in range(1, MAX_CHUNK + 1) if channels % size == 0)
    return min(width, tile.ceildiv(width, 16 * tile.ceildiv(width, MAX_CHUNK)) * 16)


def stays(best: Any, values: Any, reduce: str) -> Any:
    """Where `best` remains the extreme: the first of equal values does, and the first NaN. For tiles and arrays."""
    return (values <= best if reduce == "max" else values >= best) | (best != best)


def integer_mean(totals: Any, counts: Any, reduce: str) -> Any:
    """A "mean" truncates, and a "mean_floor" floors. For tiles and for arrays."""
    return totals // counts + ((totals < 0) & (totals % counts != 0) & (reduce == "mean"))


@tile.jit
def table_of(ptr: Any, batch: Any, rows: Any, width: Any) -> Any:
    """The table of one batch, or None for an array that is absent."""
    return None if ptr is None else tile.global_tensor(ptr + batch * rows * width, [rows, width])


@tile.jit
def load_row(table: Any, row: Any, column: Any, chunk: Any) -> Any:
    return tile.copy_in(table[row], [column], [chunk])


@tile.jit
def load_heads(table: Any, row: Any, heads: Any) -> Any:
    """A whole row, as [head, channel]."""
    return load_row(table, row, 0, table.shape[1]).reshape(heads, -1)


@tile.jit
def store_row(values: Any, table: Any, row: Any, column: Any) -> None:
    tile.copy_out(values, table[row], [column])


@tile.jit
def prefetch_row(table: Any, row: Any, column: Any, chunk: Any) -> None:
    """Prefetches a chunk. It may not start on a cache line, so this includes the line that it may run into."""
    chunk = min(chunk, table.shape[1])
    size = chunk * table.dtype.size
    tile.prefetch(table, [row, column], [1, chunk + (size % CACHE_LINE > 4) * (CACHE_LINE // table.dtype.size - 1)])


@tile.jit
def prefetch_indexed(table: Any, index: Any, edge: Any, column: Any, chunk: Any) -> None:
    """Prefetches the row that `index` names `AHEAD` edges from now."""
    prefetch_row(table, entry(index, min(edge + AHEAD, index.shape[0] - 1)), column, chunk)


@tile.jit
def prefetch_stream(table: Any, row: Any, column: Any, chunk: Any) -> None:
    """Prefetches ahead of rows read in order: the hardware is slow to follow masked accesses, and stops at pages."""
    tile.prefetch(table, [row + tile.ceildiv(_STREAM_BYTES, table.shape[1] * table.dtype.size), column], [1, chunk])


@tile.jit
def entry(tensor: Any, position: Any) -> Any:
    """Loads one pointer or index, as 64 bits whatever its dtype."""
    return int(tile.copy_in(tensor, [position]))


@tile.jit
def merge_path_search(ptr: Any, rows: Any, goal: Any) -> Any:
    """Binary search for the first row before which the edges plus the rows number at least `goal`."""
    low, high, origin = 0, rows, entry(ptr, 0)
    while low < high:
        middle = (low + high) >> 1
        is_early = entry(ptr, middle) - origin + middle < goal
        low, high = tile.where(is_early, middle + 1, low), tile.where(is_early, high, middle)
    return low


@tile.jit
def row_at(row_ids: Any, position: Any) -> Any:
    """The row that is stored at a position. Without `row_ids` the rows are in their own order."""
    return position if row_ids is None else entry(row_ids, position)


@tile.jit
def vector_of(ptr: Any, size: Any) -> Any:
    """A global tensor of one axis, or None for an array that is absent."""
    return None if ptr is None else tile.global_tensor(ptr, [size])


@tile.jit
def fill(ptr: Any, size: Any, value: Any) -> None:
    values = tile.global_tensor(ptr, [size])
    for first in range(0, size, _FILLED_RUN):
        tile.copy_out(tile.full([_FILLED_RUN], value, values.dtype), values, [first])


@tile.jit
def count_up(counters: Any, position: Any) -> Any:
    """Adds 1, and returns the value before."""
    value = entry(counters, position)
    tile.copy_out(value + 1, counters, [position])
    return value


@tile.jit
def combine(state: Any, values: Any, position: Any, reduce: Any) -> Any:
    """The state after one more edge, whose number is `position`."""
    best, place = state
    if reduce == "mul":
        return best * values, None
    if reduce not in EXTREMES:
        return best + values, None
    if place is None:
        # With the operands in this order, the test for NaN is not on the loop-carried dependency chain.
        return tile.maximum(values, best) if reduce == "max" else tile.minimum(values, best), None
    kept = stays(best, values, reduce)
    return tile.where(kept, best, values), tile.where(kept, place, position)


@tile.jit
def finish(values: Any, count: Any, reduce: Any, empty: Any, dtype: Any) -> Any:
    """The result of `count` edges. `empty` is the extreme of none: "zero", the "lowest" finite value, or "identity"."""
    if reduce in EXTREMES and empty != "identity":
        lowest = -(2 - dtype.epsilon) * 2.0 ** _TOP_EXPONENTS[dtype.name] if dtype.is_float else dtype.lowest
        return tile.where(count == 0, lowest if empty == "lowest" else 0, values)
    if reduce not in ("mean", "mean_floor"):
        return values
    divisor = max(count, 1)
    return values / divisor if dtype.is_float else integer_mean(values, divisor, reduce)
