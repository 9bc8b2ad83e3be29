"""Group normalisation, as one kernel for the statistics and an elementwise rest that fuses with what follows.

The sums are of each element's distance from the group's first, in float64. That takes one pass over memory, and does
not cancel where the mean is large.
"""

import math
from functools import partial
from typing import Any

from tilery import tile
from tilery.graph.builder import Value, apply
from tilery.graph.operator import Operator, register
from tilery.graph.ops import checks
from tilery.graph.ops.composition import along, shape_of, widened
from tilery.graph.sizes import size_of
from tilery.graph.types import TensorType
from tilery.ir.hints import estimate
from tilery.schedule.defaults.sketch import even_block
from tilery.support.errors import GraphError
from tilery.tile import ConstExpr
from tilery.tile.launching.operators import TileOperator
from tilery.tile.launching.placeholders import formula_of

_TILE_ELEMENTS = 1024
_BLOCK_CHANNELS = 64
"""In a channels-last tensor, a block takes whole groups that have about this many channels together."""


@tile.jit
def _statistics(pivot: Any, total: Any, squares: Any, count: Any, epsilon: Any, dtype: Any) -> Any:
    """The mean in that dtype, what rounding took from it, and the reciprocal of the standard deviation."""
    offset = total / count
    mean = (pivot + offset).to(dtype)
    variance = tile.maximum(squares / count - offset * offset, 0.0)
    return mean, (pivot - mean.to(tile.float64) + offset).to(dtype), tile.rsqrt(variance + epsilon).to(dtype)


@tile.jit
def _passes(x: Any) -> Any:
    """float64 has no digits to spare, so a first pass moves its pivot to the mean."""
    return tile.static_range(2 if x.dtype == tile.float64 else 1)


@tile.jit
def _one_group(
    x_ptr: Any, out_ptr: Any, groups: int, members: int, rows: int, length: int, epsilon: float, size: ConstExpr[int]
) -> None:
    """A block has one group of one image: `rows` contiguous runs of that length, read `size` elements at a time."""
    block = tile.block_idx()
    x = tile.global_tensor(x_ptr, [tile.block_num() // groups, rows, groups, length])[block // groups]
    out = tile.global_tensor(out_ptr, [3, tile.block_num(), members])
    pivot = tile.copy_in(x[0][block % groups], [0], [1]).to(tile.float64) if rows > 0 else tile.zeros([1], tile.float64)
    total, squares = tile.zeros([1], tile.float64), tile.zeros([1], tile.float64)
    for _ in _passes(x):
        pivot, total, squares = pivot + total / (rows * length), total * 0, squares * 0
        for row in range(rows):
            for column in range(0, length, size):
                gaps = tile.copy_in(x[row][block % groups], [column], [size]).to(tile.float64) - pivot
                if length - column < size:
                    gaps = tile.where(tile.arange(size) < length - column, gaps, 0)
                total += gaps.sum()
                squares += (gaps * gaps).sum()
    results = _statistics(pivot, total, squares, rows * length, epsilon, out.dtype)
    for place in tile.static_range(3):
        for member in range(0, members, 16):
            tile.copy_out(results[place].broadcast_to(16), out[place][block], [member])


@tile.jit(portable=False)
def _adjacent_groups(
    x_ptr: Any, out_ptr: Any, batch: int, channels: ConstExpr[int], members: ConstExpr[int], pixels: int,
    epsilon: float, groups: ConstExpr[int], height: ConstExpr[int],
) -> None:  # fmt: skip
    """A block has several `groups` of a channels-last image, and sums each channel down `height` pixels at a time."""
    width, count = groups * members, members * pixels
    image, start = tile.block_idx() // (channels // width), tile.block_idx() % (channels // width) * width
    x = tile.global_tensor(x_ptr, [batch, pixels, channels])[image]
    out = tile.global_tensor(out_ptr, [3, batch * channels])
    pivot = tile.copy_in(x, [0, start], [1, width]).to(tile.float64).reshape(groups, members)[:, :1]
    total = squares = tile.zeros([groups, 1], tile.float64)
    for _ in _passes(x):
        pivot += total / count
        pivots = pivot.broadcast_to(groups, members).reshape(width)
        sums, square_sums = tile.zeros([width], tile.float64), tile.zeros([width], tile.float64)
        for row in range(0, pixels, height):
            gaps = tile.copy_in(x, [row, start], [height, width]).to(tile.float64) - pivots
            gaps = tile.where(tile.arange(height).reshape(height, 1) < pixels - row, gaps, 0)
            sums += gaps.sum(0)
            square_sums += (gaps * gaps).sum(0)
        total, squares = [each.reshape(groups, members).sum(1, keep_dims=True) for each in (sums, square_sums)]
    results = _statistics(pivot, total, squares, count, epsilon, out.dtype)
    for place in tile.static_range(3):
        by_channel = results[place].broadcast_to(groups, members).reshape(width)
        tile.copy_out(by_channel, out[place], [image * channels + start])


def _launch_each_group(groups: int, epsilon: float, is_channels_last: bool, x: Any, out: Any) -> None:
    """It suits any device and layout, but reads a channels-last tensor slowly."""
    members = out.shape[-1] // groups
    rows, length = (math.prod(x.shape[1:-1]), members) if is_channels_last else (1, members * math.prod(x.shape[2:]))
    size = even_block(max(1, estimate(formula_of(length))), _TILE_ELEMENTS, 64)
    _one_group[x.shape[0] * groups](x, out, groups, members, rows, length, epsilon, size)


def _launch_adjacent_groups(groups: int, epsilon: float, x: Any, out: Any) -> None:
    batch, channels, pixels = x.shape[0], int(x.shape[-1]), math.prod(x.shape[1:-1])
    members, divisors = channels // groups, [each for each in range(1, groups + 1) if groups % each == 0]
    together = min(divisors, key=lambda each: abs(math.log(each * members / _BLOCK_CHANNELS)))
    height = max(1, min(16, 2 * _TILE_ELEMENTS // (together * members)))
    _adjacent_groups[batch * (groups // together)](x, out, batch, channels, members, pixels, epsilon, together, height)


@register("group_statistics")
def _group_statistics(groups: Any, epsilon: Any, channels_last: Any = False) -> Operator:
    """The three `_statistics` of each channel's group, as [3, batch, channels]."""
    count, addend = checks.integer(groups, "groups", 1), float(checks.number(epsilon, "epsilon"))
    is_last = checks.flag(channels_last, "channels_last")

    def output_type(x: TensorType) -> TensorType:
        if not x.shape or len(x.shape) < 2 or x.dtype not in ("float16", "bfloat16", "float32", "float64"):
            raise GraphError(f"takes floats with a batch and channels, got {x}")
        if checks.differ(size_of(channels := x.shape[-1 if is_last else 1]) % count, 0):
            raise GraphError(f"the number of groups must divide the {channels} channels, got {count}")
        return TensorType((3, x.shape[0], channels), "float64" if x.dtype == "float64" else "float32")

    attrs = {"groups": count, "epsilon": addend, "channels_last": is_last}
    choices = [
        *[partial(_launch_adjacent_groups, count, addend)] * is_last,
        partial(_launch_each_group, count, addend, is_last),
    ]
    return TileOperator("group_statistics", attrs, output_type, choices, is_built_in=True)


def group_normalised(x: Value, groups: int, epsilon: float) -> tuple[Value, Value, Value]:
    """For a channels-first x: its groups at mean 0 and variance 1, and each channel's mean and 1 / deviation."""
    statistics = apply("group_statistics", [x], {"groups": groups, "epsilon": epsilon})
    mean, rest, scale = (along(statistics[place], 1, len(shape_of(x))) for place in range(3))
    return (widened(x) - mean - rest) * scale, mean, scale
