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
def _channels_first(x_ptr: Any, out_ptr: Any, members: int, pixels: int, epsilon: float, size: ConstExpr[int]) -> None:
    """A block has one group of one image, which is contiguous, and reads `size` elements at a time."""
    group, length = tile.block_idx(), members * pixels
    x = tile.global_tensor(x_ptr, [tile.block_num(), length])[group]
    out = tile.global_tensor(out_ptr, [3, tile.block_num(), members])
    pivot = tile.copy_in(x, [0], [1]).to(tile.float64)
    total, squares = tile.zeros([1], tile.float64), tile.zeros([1], tile.float64)
    for column in range(0, length, size):
        gaps = tile.copy_in(x, [column], [size]).to(tile.float64) - pivot
        if length - column < size:
            gaps = tile.where(tile.arange(size) < length - column, gaps, 0)
        total += gaps.sum()
        squares += (gaps * gaps).sum()
    results = _statistics(pivot, total, squares, length, epsilon, out.dtype)
    for place in tile.static_range(3):
        for member in range(0, members, 16):
            tile.copy_out(results[place].broadcast_to(16), out[place][group], [member])


@tile.jit(portable=False)
def _channels_last(
    x_ptr: Any, out_ptr: Any, batch: int, channels: ConstExpr[int], members: ConstExpr[int], pixels: int,
    epsilon: float, groups: ConstExpr[int], height: ConstExpr[int],
) -> None:  # fmt: skip
    """A block has several `groups` of one image, and sums each channel down the pixels, `height` at a time."""
    width = groups * members
    image, start = tile.block_idx() // (channels // width), tile.block_idx() % (channels // width) * width
    x = tile.global_tensor(x_ptr, [batch, pixels, channels])[image]
    out = tile.global_tensor(out_ptr, [3, batch * channels])
    pivot = tile.copy_in(x, [0, start], [1, width]).to(tile.float64).reshape(groups, members)[:, :1]
    pivots = pivot.broadcast_to(groups, members).reshape(width)
    total, squares = tile.zeros([width], tile.float64), tile.zeros([width], tile.float64)
    for row in range(0, pixels, height):
        gaps = tile.copy_in(x, [row, start], [height, width]).to(tile.float64) - pivots
        gaps = tile.where(tile.arange(height).reshape(height, 1) < pixels - row, gaps, 0)
        total += gaps.sum(0)
        squares += (gaps * gaps).sum(0)
    by_group = [each.reshape(groups, members).sum(1, keep_dims=True) for each in (total, squares)]
    results = _statistics(pivot, by_group[0], by_group[1], members * pixels, epsilon, out.dtype)
    for place in tile.static_range(3):
        tile.copy_out(
            results[place].broadcast_to(groups, members).reshape(width), out[place], [image * channels + start]
        )


def _launch(groups: int, epsilon: float, is_channels_last: bool, x: Any, out: Any) -> None:
    batch, channels = x.shape[0], x.shape[-1 if is_channels_last else 1]
    pixels, members = math.prod(x.shape[1:-1] if is_channels_last else x.shape[2:]), channels // groups
    if not is_channels_last:
        size = even_block(max(1, estimate(formula_of(members * pixels))), _TILE_ELEMENTS, 64)
        _channels_first[batch * groups](x, out, members, pixels, epsilon, size)
        return
    divisors = [each for each in range(1, groups + 1) if groups % each == 0]
    together = min(divisors, key=lambda each: abs(math.log(each * members / _BLOCK_CHANNELS)))
    height = max(1, min(16, 2 * _TILE_ELEMENTS // (together * members)))
    _channels_last[batch * (groups // together)](x, out, batch, channels, members, pixels, epsilon, together, height)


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
    return TileOperator(
        "group_statistics", attrs, output_type, [partial(_launch, count, addend, is_last)], is_built_in=True
    )


def group_normalised(x: Value, groups: int, epsilon: float) -> tuple[Value, Value, Value]:
    """For a channels-first x: its groups at mean 0 and variance 1, and each channel's mean and 1 / deviation."""
    statistics = apply("group_statistics", [x], {"groups": groups, "epsilon": epsilon})
    mean, rest, scale = (along(statistics[place], 1, len(shape_of(x))) for place in range(3))
    return (widened(x) - mean - rest) * scale, mean, scale
