"""Sampling at coordinates that come from data: `grid_sample`, for any number of spatial axes.

A sample is a weighted sum of a few *taps*, which are neighbouring pixels. Their offsets and weights are tables that all
channels share. With few channels vector lanes take samples, and gather; with many they take the channels of a pixel.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from tilery.graph.builder import Value, apply
from tilery.graph.conditions import holds
from tilery.graph.operator import Operator, register
from tilery.graph.ops import checks, formulas
from tilery.graph.ops.checks import shape_text
from tilery.graph.ops.composition import composite, dtype_of, named, shape_of, typed, with_dtype
from tilery.graph.ops.movement import moveaxis, stored
from tilery.graph.ops.resizing import TAPS, cubic_kernel
from tilery.graph.sizes import size_of
from tilery.graph.types import as_shape
from tilery.ir import build
from tilery.ir.compute.definition import Compute, axes_over
from tilery.ir.expressions import Buffer, Expr, Size, product, static
from tilery.support.dtypes import BOOL, FLOAT32, FLOAT64, INDEX, INT32, promote
from tilery.support.errors import GraphError

MAX_TAPS = 256
MAX_SIDE = 1 << 23
"""Up to this, float32 holds each pixel's coordinate exactly."""
_PADDINGS = ("zeros", "border", "reflection")
_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}
_CUBIC_COEFFICIENT = -0.75
_FAR = 2.0**40
"""Coordinates are clamped to this, so that an infinite one is merely outside."""
_MIN_CHANNELS_IN_LANES = 4


def _reflected(index: Expr, size: Expr, align_corners: bool) -> Expr:
    """Mirrors a whole number about the centres of the first and the last pixel, or about their outer edges."""
    edge = 0.0 if align_corners else 0.5
    period = build.op("max", 2 * (size - 1 + 2 * edge), 1)
    distance = build.op("abs", index + edge)
    distance -= build.op("floor", distance / period) * period
    return build.op("min", distance, period - distance) - edge


def _pixel_count(sizes: Sequence[Size]) -> Size:
    """Offsets have 32 bits, which makes gathers twice as wide."""
    if not all(holds(size > 0) and holds(size <= MAX_SIDE) for size in sizes) or not holds(
        product(sizes) <= INT32.highest
    ):
        raise GraphError(
            f"an image must have from 1 to 2**31 - 1 pixels, and sides of at most 2**23; got {tuple(sizes)}"
        )
    return product(sizes)


def _check_tables(offsets: Buffer, weights: Buffer) -> None:
    is_alike = len(weights.shape) == len(offsets.shape) and not any(map(checks.differ, weights.shape, offsets.shape))
    if offsets.dtype is not INT32 or not is_alike or not 0 < static(offsets.shape[1]) <= MAX_TAPS:
        raise GraphError(
            f"takes int32 offsets with a weight for each, got {shape_text(offsets)} and {shape_text(weights)}"
        )


@register("grid_taps")
def _grid_taps(extents: Any, mode: Any, padding_mode: Any, align_corners: Any, part: Any) -> Operator:
    """The taps' "offsets" in an image of those `extents`, or their "weights", as [batch, taps, samples...].

    The grid is [batch, axes, samples...], with the last axis first. A tap that padding makes zero has the offset -1.
    """
    sizes, taps = as_shape(extents), TAPS[checks.option(mode, "mode", TAPS)]
    checks.option(padding_mode, "padding_mode", _PADDINGS)
    is_aligned, gives_weights = checks.flag(align_corners, "align_corners"), part == "weights"
    checks.option(part, "part", ("offsets", "weights"))
    if len(taps) ** len(sizes) > MAX_TAPS:
        raise GraphError(f"a sample may have {MAX_TAPS} taps, but {mode} over {len(sizes)} axes has more")

    def define(grid: Buffer) -> Compute:
        if len(grid.shape) < 2 or grid.shape[1] != len(sizes) or grid.dtype not in (FLOAT32, FLOAT64):
            raise GraphError(f"takes floats of shape [batch, {len(sizes)}, samples...], got {shape_text(grid)}")
        lengths = [build.index(size_of(size)) for size in sizes]
        image, tap, *samples = axes = axes_over([grid.shape[0], len(taps) ** len(sizes), *grid.shape[2:]])
        offset, weights, is_inside = build.const(0, INT32), [], build.const(True, BOOL)
        for axis, (length, step) in enumerate(zip(lengths, build.unravel(tap, [len(taps)] * len(sizes)), strict=True)):
            size, shifted = build.cast(length, grid.dtype), grid[(image, len(sizes) - 1 - axis, *samples)] + 1
            place = shifted / 2 * (size - 1) if is_aligned else (shifted * size - 1) / 2
            place = build.op("max", build.op("min", place, _FAR), -_FAR)
            base = formulas.round_half_even(place) if mode == "nearest" else build.op("floor", place)
            gap = build.cast(step + taps.start, grid.dtype)
            distance, index = build.op("abs", place - base - gap), base + gap
            weights.append(cubic_kernel(distance, _CUBIC_COEFFICIENT) if mode == "cubic" else 1 - distance)
            if padding_mode == "zeros":
                is_inside &= (index >= 0) & (index < size)
            elif padding_mode == "reflection":
                index = _reflected(index, size, is_aligned)
            index = build.op("min", build.op("max", index, 0), size - 1)
            offset = offset * build.cast(length, INT32) + build.cast(index, INT32)
        return Compute.of(axes, reduce(Expr.__mul__, weights) if gives_weights else build.select(is_inside, offset, -1))

    attrs = {"extents": sizes, "mode": mode, "padding_mode": padding_mode, "align_corners": is_aligned, "part": part}
    return Operator("grid_taps", attrs, define)


@register("sum_of_taps")
def _sum_of_taps(channels_last: Any) -> Operator:
    """x is channels-first or channels-last, and so is the result. Without weights there is one tap."""
    is_last = checks.flag(channels_last, "channels_last")

    def define(x: Buffer, offsets: Buffer, weights: Buffer | None = None) -> Compute:
        if len(x.shape) < 3 or len(offsets.shape) < 2 or checks.differ(x.shape[0], offsets.shape[0]):
            raise GraphError(f"x and the grid must have one batch size, got {shape_text(x)} and {shape_text(offsets)}")
        _check_tables(offsets, weights or offsets)
        batch, channel, *samples = axes_over([x.shape[0], x.shape[-1 if is_last else 1], *offsets.shape[2:]])
        sizes = x.shape[1:-1] if is_last else x.shape[2:]
        count = build.cast(build.index(_pixel_count(sizes)), INT32)

        def arranged(places: Sequence[Any]) -> list[Any]:
            return [batch, *places, channel] if is_last else [batch, channel, *places]

        def pixel(tap: int) -> Expr:
            offset = offsets[(batch, tap, *samples)]
            places = build.unravel(build.cast(offset, INDEX), sizes)
            return build.load(x, arranged(places), (offset >= 0) & (offset < count))

        if weights is None:
            return Compute.of(arranged(samples), pixel(0))
        total = build.const(0, weights.dtype)
        for tap in range(static(offsets.shape[1])):
            total = build.op("fma", build.cast(pixel(tap), weights.dtype), weights[(batch, tap, *samples)], total)
        return Compute.of(arranged(samples), build.cast(total, x.dtype))

    return Operator("sum_of_taps", {"channels_last": is_last}, define)


@composite
def grid_sample(
    x: Any,
    grid: Any,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    *,
    name: str | None = None,
) -> Value:
    """torch's `grid_sample`: x is [batch, channels, spatial axes...], and the grid [batch, samples..., coordinates].

    Coordinates run from -1 to 1, and the first is along the last axis. `mode` is "nearest", "linear" or "cubic", and
    `padding_mode` "zeros", "border" or "reflection". As in ONNX, "nearest" rounds before it reflects, so halfway
    between two reflected pixels torch may take the other.
    """
    x, grid, mode = typed(x), typed(grid), _MODES[checks.option(mode, "mode", _MODES)]
    if len(shape_of(x)) < 3 or len(shape_of(grid)) < 2 or shape_of(grid)[-1] != len(shape_of(x)) - 2:
        raise GraphError(
            "x is [batch, channels, spatial axes...], and the grid ends in a coordinate for each spatial axis; "
            f"got {x.shape} and {grid.shape}"
        )
    if not dtype_of(grid).is_float or (mode != "nearest" and not dtype_of(x).is_float):
        raise GraphError(
            f"the grid must be floats, and x too unless the mode is 'nearest'; got {grid.dtype} and {x.dtype}"
        )
    _, channels, *sizes = shape_of(x)
    dtype = (promote(dtype_of(x), dtype_of(grid)) if dtype_of(x).is_float else dtype_of(grid)).arithmetic
    points = stored(moveaxis(with_dtype(grid, dtype), -1, 1))
    attrs = {"extents": sizes, "mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    parts = ["offsets"] if mode == "nearest" else ["offsets", "weights"]
    tables = [apply("grid_taps", [points], attrs | {"part": part}, None) for part in parts]
    if isinstance(channels, int) and channels < _MIN_CHANNELS_IN_LANES:
        return apply("sum_of_taps", [x, *tables], {"channels_last": False}, name)
    result = apply("sum_of_taps", [stored(moveaxis(x, 1, -1)), *tables], {"channels_last": True}, None)
    return named(moveaxis(result, -1, 1), name)
