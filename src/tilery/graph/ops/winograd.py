"""The transforms of Winograd's minimal filtering (Lavin and Gray, 2016), for windows of 3×3.

A *patch* of the input and a filter are each transformed into as many numbers. Their products give a *tile* of results:
36 products give 4×4 results, for which the direct method needs 144.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.graph.conditions import holds
from tilery.graph.operator import Operator, register
from tilery.graph.ops import checks
from tilery.graph.ops.padding import padded_read, plane_padding
from tilery.graph.sizes import size_of
from tilery.ir import build
from tilery.ir.compute.definition import Compute, axes_over
from tilery.ir.expressions import Buffer, Expr, Size
from tilery.support.dtypes import Array
from tilery.support.errors import GraphError

Transform = Callable[[Sequence[Expr]], list[Expr]]


@dataclass(frozen=True)
class Algorithm:
    """Its transforms are along one axis, and are applied to both."""

    tile: int
    stride: int
    of_patch: Transform
    of_filter: Sequence[Sequence[float]]
    of_products: Transform

    @property
    def patch(self) -> int:
        return len(self.of_filter)

    @property
    def filter_matrix(self) -> Array:
        """The patch² × 9 matrix that transforms a flattened filter."""
        return np.kron(self.of_filter, self.of_filter).astype(np.float32)

    @property
    def attrs(self) -> dict[str, int]:
        """The attributes by which a node names it, where they are not the defaults."""
        return {} if self.tile == 4 else {"tile": self.tile, "stride": self.stride}


def _fma(factor: int, term: Expr, rest: Expr) -> Expr:
    return build.op("fma", term, factor, rest)


def _patch_of_six(d: Sequence[Expr]) -> list[Expr]:
    even, odd, near, far = _fma(-4, d[2], d[4]), _fma(-4, d[1], d[3]), d[4] - d[2], d[3] - d[1]
    first, last = _fma(4, d[0], _fma(-5, d[2], d[4])), _fma(4, d[1], _fma(-5, d[3], d[5]))
    return [first, even + odd, even - odd, _fma(2, far, near), _fma(-2, far, near), last]


def _tile_of_four(m: Sequence[Expr]) -> list[Expr]:
    sum1, gap1, sum2, gap2 = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + sum1 + sum2, _fma(2, gap2, gap1), _fma(4, sum2, sum1), _fma(8, gap2, gap1) + m[5]]


def _filter_at(divisors: dict[int, int]) -> list[list[float]]:
    """Evaluates the filter as a polynomial at these points, each with its divisor, and at infinity."""
    return [*([point**power / divisor for power in range(3)] for point, divisor in divisors.items()), [0, 0, 1]]


ALGORITHMS = (
    Algorithm(4, 1, _patch_of_six, _filter_at({0: 4, 1: -6, -1: -6, 2: 24, -2: 24}), _tile_of_four),
    Algorithm(
        2,
        1,
        lambda d: [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]],
        _filter_at({0: 1, 1: 2, -1: 2}),
        lambda m: [m[0] + m[1] + m[2], m[1] - m[2] + m[3]],
    ),
    # At stride 2 the even pixels meet the outer taps, which is F(2, 2), and the odd ones only the middle tap.
    Algorithm(
        2,
        2,
        lambda d: [d[0] - d[2], d[2], d[4] - d[2], d[1], d[3]],
        [[1, 0, 0], [1, 0, 1], [0, 0, 1], [0, 1, 0], [0, 1, 0]],
        lambda m: [m[0] + m[1] + m[3], m[1] + m[2] + m[4]],
    ),
)


def _algorithm(tile: Any, stride: Any) -> Algorithm:
    wanted = checks.integer(tile, "tile"), checks.integer(stride, "stride")
    if (found := next((each for each in ALGORITHMS if (each.tile, each.stride) == wanted), None)) is None:
        raise GraphError(f"there is no algorithm for a tile of {tile} at stride {stride}")
    return found


def _transform_2d(
    transform: Transform, side: int, element: Callable[[int, int], Expr], row: Expr, column: Expr
) -> Expr:
    """One entry of a square block after it is transformed along both axes.

    Once the loops over `row` and `column` are unrolled, the selects fold away and the entries share subexpressions.
    """
    columns = [_select_by_index(row, transform([element(r, s) for r in range(side)])) for s in range(side)]
    return _select_by_index(column, transform(columns))


def _select_by_index(place: Expr, options: Sequence[Expr]) -> Expr:
    value = options[-1]
    for number in reversed(range(len(options) - 1)):
        value = build.select(build.op("eq", place, number), options[number], value)
    return value


def _checked_shape(x: Buffer, rank: int) -> list[Size]:
    if len(x.shape) != rank or x.dtype.name != "float32":
        raise GraphError(f"takes float32 with {rank} axes, got {x.dtype}{checks.shape_text(x)}")
    return list(x.shape)


@register("winograd_patches")
def _patches(padding: Any, tile: Any = 4, stride: Any = 1) -> Operator:
    """The input transform, from NHWC to [batch, tile row, tile column, patch, patch, channel]."""
    sides, algorithm = plane_padding(padding), _algorithm(tile, stride)
    side, step = algorithm.patch, algorithm.tile * algorithm.stride

    def define(x: Buffer) -> Compute:
        batch, *plane, channels = _checked_shape(x, 4)
        counts = [(size + sum(margins) - 3) // algorithm.stride + 1 for size, margins in zip(plane, sides, strict=True)]
        if not all(holds(count >= 1) for count in counts):
            raise GraphError(f"a 3×3 window does not fit the shape {checks.shape_text(x)} with padding {sides}")
        tiles = [build.ceildiv(count, algorithm.tile) for count in counts]
        b, h, w, p, q, c = axes = axes_over([batch, *tiles, side, side, channels], "bhwpqc")

        def pixel(r: int, s: int) -> Expr:
            return padded_read(
                x, [b, h * step + r - sides[0][0], w * step + s - sides[1][0], c], build.const(0, x.dtype)
            )

        return Compute.of(axes, _transform_2d(algorithm.of_patch, side, pixel, p, q))

    return Operator("winograd_patches", {"padding": sides, **algorithm.attrs}, define)


@register("winograd_results")
def _results(plane: Any, tile: Any = 4, stride: Any = 1) -> Operator:
    """The output transform, from [batch, tile row, tile column, patch, patch, filter] to NHWF."""
    sizes, algorithm = checks.extents(plane, 2), _algorithm(tile, stride)
    (height, width), side, step = map(size_of, sizes), algorithm.patch, algorithm.tile

    def define(products: Buffer) -> Compute:
        batch, *tiles, filters = _checked_shape(products, 6)
        wanted: list[Size] = [build.ceildiv(height, step), build.ceildiv(width, step), side, side]
        if any(map(checks.differ, tiles, wanted)):
            raise GraphError(f"the shape {checks.shape_text(products)} is not that of the tiles of {height}×{width}")
        b, h, w, f = axes = axes_over([batch, height, width, filters], "bhwf")
        value = _transform_2d(
            algorithm.of_products, side, lambda r, s: products[b, h // step, w // step, r, s, f], h % step, w % step
        )
        return Compute.of(axes, value)

    return Operator("winograd_results", {"plane": sizes, **algorithm.attrs}, define)
