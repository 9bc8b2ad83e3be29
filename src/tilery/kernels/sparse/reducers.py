"""What the sparse kernels share: rows, and the start, step and end of a reduction.

A state is (values, positions); the positions of the extremes are None unless they are wanted.
"""

from typing import Any

from tilery import tile
from tilery.dtypes import INT64, DType

MAX_CHUNK = 256
"""The most features that are reduced at once, so that they stay in registers."""
_TOP_EXPONENTS = {"float16": 15, "bfloat16": 127, "float32": 127, "float64": 1023}


def accumulator_dtype(dtype: DType, reduce: str) -> DType:
    return INT64 if reduce.startswith("mean") and dtype.size < 8 and not dtype.is_float else dtype.arithmetic


def identity(dtype: DType, reduce: str) -> int | float:
    return {"max": dtype.lowest, "min": dtype.highest, "mul": 1}.get(reduce, 0)


def chunk_of(width: int) -> int:
    return min(width, tile.ceildiv(width, 16 * tile.ceildiv(width, MAX_CHUNK)) * 16)


@tile.jit
def row_of(ptr: Any, number: Any, width: Any) -> Any:
    return tile.global_tensor(ptr + number * width, [width])


@tile.jit
def entry(tensor: Any, position: Any) -> Any:
    """Of pointers or indices, with 64 bits whatever their dtype."""
    return int(tile.copy_in(tensor, [position]))


@tile.jit
def combine(state: Any, values: Any, position: Any, reduce: Any) -> Any:
    """The first of equal extremes stays, and so does the first NaN."""
    best, place = state
    if reduce == "mul":
        return best * values, None
    if reduce not in ("max", "min"):
        return best + values, None
    if place is None:
        return tile.maximum(best, values) if reduce == "max" else tile.minimum(best, values), None
    stays = (values <= best if reduce == "max" else values >= best) | (best != best)
    return tile.where(stays, best, values), tile.where(stays, place, position)


@tile.jit
def finish(values: Any, count: Any, reduce: Any, empty: Any, dtype: Any) -> Any:
    """`empty` is what the extreme of nothing is: "zero", the "lowest" finite value, or the "identity"."""
    if reduce in ("max", "min") and empty != "identity":
        lowest = -(2 - dtype.epsilon) * 2.0 ** _TOP_EXPONENTS[dtype.name] if dtype.is_float else dtype.lowest
        return tile.where(count == 0, lowest if empty == "lowest" else 0, values)
    if reduce not in ("mean", "mean_floor"):
        return values
    divisor = max(count, 1)
    if dtype.is_float:
        return values / divisor
    return values // divisor + ((values < 0) & (values % divisor != 0) & (reduce == "mean"))  # that one truncates
