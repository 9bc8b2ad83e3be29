"""Resizing by nearest, linear or cubic interpolation, with the options of ONNX's Resize.

Each result is a weighted sum of a few *taps*, which are neighbouring
entries of the input. Their indices and weights are lookup tables. Coordinates are exact fractions: in floating point,
a tie between two entries would fall to either side.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tilery.graph.builder import Value, apply
from tilery.graph.conditions import assume, holds
from tilery.graph.operator import Operator, register
from tilery.graph.ops import checks
from tilery.graph.ops.composition import (
    LookupTable,
    axes_of,
    composite,
    dtype_of,
    lookup_table,
    named,
    shape_of,
    typed,
    widened,
    with_dtype,
    with_shape,
)
from tilery.graph.ops.reduction import sum_
from tilery.graph.sizes import Dimension, dimension_of, larger, size_of
from tilery.ir import build
from tilery.ir.compute.definition import Axis, Compute, axes_over
from tilery.ir.expressions import TRUE, Buffer, Expr, Size
from tilery.support.dtypes import FLOAT32, FLOAT64, INDEX, INT64, MAX_ELEMENTS, as_dtype
from tilery.support.errors import GraphError, brief
from tilery.support.forks import import_module

TAPS = {"nearest": range(1), "linear": range(2), "cubic": range(-1, 3)}
"""The entries that each mode reads, counted from the one at or before the coordinate."""
_TRANSFORMATIONS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
)  # fmt: skip
_ROUNDINGS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "round_prefer_floor": lambda numerator, denominator: -((denominator - 2 * numerator) // (2 * denominator)),
    "round_prefer_ceil": lambda numerator, denominator: (2 * numerator + denominator) // (2 * denominator),
    "floor": lambda numerator, denominator: numerator // denominator,
    "ceil": lambda numerator, denominator: -(-numerator // denominator),
}
_POLICIES = ("stretch", "not_larger", "not_smaller")
_LARGEST_NUMERATOR = 1 << 60


def _simplest_fraction(scale: float) -> tuple[int, int]:
    """The simple fraction that was rounded to this float32, such as 6/5 for 1.2000000477."""
    exact, limit = import_module("fractions").Fraction(scale), 1  # imported late, because it is slow to import
    while np.float32(simple := exact.limit_denominator(limit)) != scale:
        limit *= 2
    return simple.numerator, simple.denominator


def _as_scale(scale: Any) -> float:
    """Scales are float32, as in ONNX."""
    if not 1 / MAX_ELEMENTS <= checks.number(scale, "a scale") <= MAX_ELEMENTS:
        raise GraphError(f"scales must be positive and finite, from 2**-48 to 2**48; got {brief(scale)}")
    return float(np.float32(scale))


class _Coordinates:
    """Where in the input each result along one axis lies, as `numerator / denominator`.

    `extents` is the input's size followed by the result's, or the input's alone if there is a scale. Two more
    sizes may follow the result's: the numerator and the denominator of a scale that is not the ratio of the two.
    """

    def __init__(self, extents: Any, scale: Any, transformation: Any) -> None:
        sizes = checks.extents(extents, 1 if scale is not None else 4 if len(checks.sizes(extents)) == 4 else 2)
        scale = None if scale is None else _as_scale(scale)
        checks.option(transformation, "coordinate_transformation_mode", _TRANSFORMATIONS)
        self._scale = scale
        self.attrs = {"extents": sizes, "scale": scale, "transformation": transformation}
        self.size = size = build.index(size_of(sizes[0]))
        # The scale is up / down.
        if scale is None:
            if sizes[0] == 0 != sizes[1]:
                raise GraphError(f"an empty axis cannot be resized to {sizes[1]}")
            count: Size = size_of(sizes[1])
            up, down = (build.op("max", build.index(size_of(each)), 1) for each in sizes[2:] or sizes[::-1])
        else:
            up, down = map(build.index, _simplest_fraction(scale))
            # The product is rounded to float32, as in ONNX Runtime, so that 10 × 0.7 is 7.
            count = int(np.float32(scale) * sizes[0]) if isinstance(sizes[0], int) else size * up // down
        self.up, self.down = up, down
        self.axis, self.is_shrinking = Axis("i", count), up < down
        self.numerator, self.denominator = _transformed(transformation, self.axis, size, up, down)
        if all(isinstance(each, int) for each in sizes) and self.numerator.high > _LARGEST_NUMERATOR:
            raise GraphError(f"an axis of {sizes[0]} is too long to be resized to {count}")

    def assume_sizes_fit(self) -> None:
        """For open sizes: what the constructor has checked of numbers, and that the result's size is the same."""
        count, scale = build.index(self.axis.extent), self._scale
        assume((self.size > 0) | (count <= 0))
        if scale is not None:
            assume(build.op("eq", build.cast(build.cast(self.size, FLOAT32) * scale, INDEX), count))


def _clamped(index: Expr, size: Size) -> Expr:
    return build.op("max", build.op("min", index, build.index(size) - 1), 0)


def _transformed(transformation: str, i: Axis, size: Expr, up: Expr, down: Expr) -> tuple[Expr, Expr]:
    """The coordinate of result i, as a numerator and a denominator."""
    count = build.index(i.extent)
    if transformation == "align_corners":
        return i * (size - 1), build.op("max", count - 1, 1)
    if transformation == "asymmetric":
        return i * down, up
    centre = (2 * i + 1) * down
    numerators = {
        "half_pixel": centre - up,
        "half_pixel_symmetric": centre - up + size * up - count * down,
        "pytorch_half_pixel": build.select(count > 1, centre - up, 0),
        "tf_half_pixel_for_nn": centre,
    }
    return numerators[transformation], 2 * up


@register("resize_indices")
def _resize_indices(extents: Any, scale: Any, transformation: Any, rounding: Any, tap: Any) -> LookupTable:
    """For each result, the index of one tap."""
    where, offset = _Coordinates(extents, scale, transformation), checks.integer(tap, "tap")
    checks.option(rounding, "nearest_mode", (*_ROUNDINGS, "simple"))

    def define() -> Compute:
        where.assume_sizes_fit()
        rounded = {name: rule(where.numerator, where.denominator) for name, rule in _ROUNDINGS.items()}
        rounded["simple"] = build.select(where.is_shrinking, rounded["ceil"], rounded["floor"])
        return Compute.of([where.axis], build.cast(_clamped(rounded[rounding] + offset, where.size), INT64))

    return LookupTable("resize_indices", where.attrs | {"rounding": rounding, "tap": offset}, define)


@register("resize_weights")
def _resize_weights(
    extents: Any, scale: Any, transformation: Any, cubic_coeff_a: Any, exclude_outside: Any, dtype: Any, tap: Any
) -> LookupTable:
    """For each result, the weight of one tap. `cubic_coeff_a` is None for linear interpolation."""
    where, offset, element = _Coordinates(extents, scale, transformation), checks.integer(tap, "tap"), as_dtype(dtype)
    a = None if cubic_coeff_a is None else float(checks.number(cubic_coeff_a, "cubic_coeff_a"))
    excludes = checks.flag(exclude_outside, "exclude_outside")

    def weight(tap: int) -> Expr:
        index = where.numerator // where.denominator + tap
        gap = build.cast(index * where.denominator - where.numerator, FLOAT64)
        distance = build.op("abs", gap / build.cast(where.denominator, FLOAT64))
        value = 1 - distance if a is None else cubic_kernel(distance, a)
        return build.select(build.within([index], [where.size]), value, 0) if excludes else value

    def define() -> Compute:
        value = weight(offset)
        if excludes:
            value /= reduce(Expr.__add__, map(weight, TAPS["linear" if a is None else "cubic"]))
        return Compute.of([where.axis], build.cast(value, element))

    attrs = {"cubic_coeff_a": a, "exclude_outside": excludes, "dtype": element.name, "tap": offset}
    return LookupTable("resize_weights", where.attrs | attrs, define)


@register("resize_filter")
def _resize_filter(
    extents: Any, scale: Any, transformation: Any, cubic_coeff_a: Any, exclude_outside: Any, dtype: Any
) -> LookupTable:
    """For antialiasing, as [results, taps]: the indices if the dtype is int64, and else the weights, not normalised.

    The filter is stretched by as much as the axis shrinks, so that every entry is read.
    """
    where, element = _Coordinates(extents, scale, transformation), as_dtype(dtype)
    a = None if cubic_coeff_a is None else float(checks.number(cubic_coeff_a, "cubic_coeff_a"))
    excludes, radius = checks.flag(exclude_outside, "exclude_outside"), 1 if a is None else 2

    def define() -> Compute:
        where.assume_sizes_fit()
        stretched = build.op("max", where.down, where.up)
        reach = build.ceildiv(radius * stretched, where.up)
        tap = Axis("j", 2 * reach)
        index = where.numerator // where.denominator + tap + 1 - reach
        if element is INT64:
            return Compute.of([where.axis, tap], build.cast(_clamped(index, where.size), INT64))
        gap, denominator, up, down = (
            build.cast(each, FLOAT64)
            for each in (index * where.denominator - where.numerator, where.denominator, where.up, stretched)
        )
        distance = build.op("abs", gap) / denominator * (up / down)
        counts = (distance < radius) & (build.within([index], [where.size]) if excludes else TRUE)
        value = build.select(counts, 1 - distance if a is None else cubic_kernel(distance, a), 0)
        return Compute.of([where.axis, tap], build.cast(value, element))

    attrs = {"cubic_coeff_a": a, "exclude_outside": excludes, "dtype": element.name}
    return LookupTable("resize_filter", where.attrs | attrs, define)


def cubic_kernel(distance: Expr, a: float) -> Expr:
    """Cubic convolution (Keys, 1981), for distances up to 2."""
    near = ((a + 2) * distance - (a + 3)) * (distance * distance) + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return build.select(distance <= 1, near, far)


@register("interpolate")
def _interpolate(axes: Any, taps: Any) -> Operator:
    """After x come the tables of each axis: for each tap its indices and then, if there are several, its weights."""
    given, count = checks.integers(axes, "axes"), checks.integer(taps, "taps", 1)
    per_axis = 1 if count == 1 else 2 * count

    def define(x: Buffer, *tables: Buffer) -> Compute:
        places = checks.positions(given, x)
        own = {place: tables[number * per_axis :][:per_axis] for number, place in enumerate(places)}
        if len(tables) != per_axis * len(places) or not all(_are_tables(each, count, x) for each in own.values()):
            raise GraphError(f"each axis needs {per_axis} vectors of one length: int64 indices, and {x.dtype} weights")
        loops = axes_over([own[place][0].shape[0] if place in own else size for place, size in enumerate(x.shape)])

        def sample(at: list[Expr], remaining: Sequence[int]) -> Expr:
            if not remaining:
                return x[tuple(at)]
            *earlier, place = remaining
            entries = [table[loops[place]] for table in own[place]]
            # Clamping keeps the tables of a graph file within the tensor, and is cheaper than a mask.
            indices = [_clamped(build.cast(entry, INDEX), x.shape[place]) for entry in entries[:count]]
            samples = [sample([*at[:place], index, *at[place + 1 :]], earlier) for index in indices]
            return samples[0] if count == 1 else reduce(Expr.__add__, map(Expr.__mul__, samples, entries[count:]))

        for place in places:
            if not holds((build.index(x.shape[place]) > 0) | (build.index(loops[place].extent) <= 0)):
                raise GraphError("an empty axis has nothing to interpolate")
        return Compute.of(loops, sample(list(loops), places))

    return Operator("interpolate", {"axes": given, "taps": count}, define)


def _are_tables(tables: Sequence[Buffer], taps: int, x: Buffer) -> bool:
    dtypes = [INT64 if number < taps else x.dtype for number in range(len(tables))]
    alike = all(len(each.shape) == 1 and not checks.differ(each.shape[0], tables[0].shape[0]) for each in tables)
    return alike and [each.dtype for each in tables] == dtypes


def _common_scale(lengths: Sequence[Dimension], sizes: Sequence[Dimension], policy: str) -> tuple[Any, Any]:
    """The least or the greatest ratio of a size to its length, as a numerator and a denominator."""
    ratios = [
        (build.index(size_of(size)), build.index(size_of(larger(length, 1))))
        for size, length in zip(sizes, lengths, strict=True)
    ]
    up, down = ratios[0]
    for size, length in ratios[1:]:
        wins = size * down < up * length if policy == "not_larger" else size * down > up * length
        up, down = build.select(wins, size, up), build.select(wins, length, down)
    return dimension_of(up), dimension_of(down)


def _targets(lengths: Sequence[Dimension], sizes: Any, scales: Any, policy: str) -> list[dict[str, Any] | None]:
    """For each axis, the attributes `extents` and `scale` of its tables, or None if it stays as it is."""
    if (sizes is None) == (scales is None):
        raise GraphError("give either sizes or scales")
    given = scales if sizes is None else sizes
    given = list(given) if checks.is_sequence(given) else [given]
    if len(given) != len(lengths):
        raise GraphError(f"it needs a scale or a size for each of {len(lengths)} axes, got {brief(given)}")
    if sizes is None:
        pairs = zip(lengths, map(_as_scale, given), strict=True)
        return [None if scale == 1 else {"extents": [length], "scale": scale} for length, scale in pairs]
    if any(isinstance(size, int) and size < 0 for size in given):
        raise GraphError(f"the sizes {list(lengths)} cannot be resized to {given}")
    if policy != "stretch":
        up, down = _common_scale(lengths, checks.sizes(given), policy)
        return [{"extents": [each, (2 * up * each + down) // (2 * down), up, down], "scale": None} for each in lengths]
    both = zip(lengths, checks.sizes(given), strict=True)
    return [None if size == length else {"extents": [length, size], "scale": None} for length, size in both]


@composite
def resize(
    x: Any,
    sizes: Any = None,
    scales: Any = None,
    axes: Any = None,
    mode: str = "nearest",
    *,
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
    keep_aspect_ratio_policy: str = "stretch",
    name: str | None = None,
) -> Value:
    """Resizes `axes`, by default all, to `sizes` or by `scales`. `mode` is "nearest", "linear" or "cubic".

    The other options are those of ONNX's Resize. `nearest_mode` may also be "simple", the rule before its opset 11:
    round up when shrinking, and down otherwise.
    """
    x, taps = typed(x), TAPS[checks.option(mode, "mode", TAPS)]
    checks.option(coordinate_transformation_mode, "coordinate_transformation_mode", _TRANSFORMATIONS)
    checks.option(nearest_mode, "nearest_mode", (*_ROUNDINGS, "simple"))
    policy = checks.option(keep_aspect_ratio_policy, "keep_aspect_ratio_policy", _POLICIES)
    if mode != "nearest" and not dtype_of(x).is_float:
        raise GraphError(f"the mode {mode!r} takes floats, got {x.dtype}")
    rank = len(shape_of(x))
    chosen = range(rank) if axes is None else axes_of(x, axes, "axes")
    result = x if mode == "nearest" else widened(x)
    filter_attrs = {"cubic_coeff_a": cubic_coeff_a if mode == "cubic" else None, "exclude_outside": exclude_outside}

    def tables(attrs: dict[str, Any]) -> list[Value]:
        """For each tap its indices, and then for each its weights."""
        rounding = nearest_mode if mode == "nearest" else "floor"
        indices = [lookup_table("resize_indices", attrs | {"rounding": rounding, "tap": tap}) for tap in taps]
        weight_attrs = attrs | filter_attrs | {"dtype": result.dtype}
        return indices + [lookup_table("resize_weights", weight_attrs | {"tap": tap}) for tap in taps if len(taps) > 1]

    def filtered(axis: int, attrs: dict[str, Any]) -> Value:
        indices, weights = (
            lookup_table("resize_filter", attrs | filter_attrs | {"dtype": dtype}) for dtype in ("int64", result.dtype)
        )
        weights = with_shape(weights / sum_(weights, 1, True), [*shape_of(weights), *[1] * (rank - axis - 1)])
        return sum_(apply("take", [result, indices], {"axis": axis}, None) * weights, axis + 1)  # type: ignore[no-any-return]

    is_filtered = checks.flag(antialias, "antialias") and mode != "nearest"
    targets = _targets([shape_of(x)[axis] for axis in chosen], sizes, scales, policy)
    pairs = zip(chosen, targets, strict=True)
    changes = [(axis, each | {"transformation": coordinate_transformation_mode}) for axis, each in pairs if each]
    while changes and not is_filtered:
        count = 1 if mode == "cubic" else 3  # a result of one kernel reads the product of its axes' taps
        together, changes = changes[:count], changes[count:]
        operands = [result, *(table for _, attrs in together for table in tables(attrs))]
        result = apply("interpolate", operands, {"axes": [axis for axis, _ in together], "taps": len(taps)})
    for axis, attrs in changes:
        result = filtered(axis, attrs)
    return named(with_dtype(result, dtype_of(x)), name, x)
