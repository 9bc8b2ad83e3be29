"""How a computation is divided among a GPU's blocks, and into the tiles that each works on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilery.ir import build
from tilery.ir.compute.definition import Axis, Compute, Reducer, volume
from tilery.ir.expressions import Expr, Op, Size
from tilery.tile.gpu.collectives import LEAST_DEPTHS
from tilery.tile.program.steps import NO_HINTS, GpuHints, product_dtype


@dataclass(frozen=True, eq=False)
class Dimension:
    """Some of a computation's axes, merged in row-major order."""

    axes: tuple[Axis, ...]
    tile: int = 1
    tiles_per_block: int | None = 1
    """For a parallel dimension: how many tiles a block goes through. With None it takes all."""

    @property
    def extent(self) -> Size:
        return volume(self.axes)

    @property
    def name(self) -> str:
        return "".join(axis.name for axis in self.axes) or "i"


@dataclass(frozen=True)
class Tiling:
    compute: Compute
    parallel: tuple[Dimension, ...]
    """The last varies fastest in the grid."""
    reduced: tuple[Dimension, ...] = ()
    parts: int = 1
    """Split-K: this many blocks share the first reduced dimension, and a second kernel joins their results in order."""
    hints: GpuHints = NO_HINTS
    allows_tf32: bool = False
    is_tuned: bool = False

    @property
    def choices(self) -> dict[str, Any]:
        """Its numbers, as the tuning database holds them."""
        tiles = [each.tile for each in (*self.parallel, *self.reduced)]
        return {"tiles": tiles, "parts": self.parts, "warps": self.hints.warps, "stages": self.hints.stages}

    def accepts(self, choices: Mapping[str, Any]) -> bool:
        """Whether those are numbers for a tiling of its form. Stored ones may be for other sizes, or damaged."""
        if choices.keys() != self.choices.keys() or not isinstance(tiles := choices["tiles"], list):
            return False
        numbers = [*tiles, choices["parts"], choices["warps"] or 1, choices["stages"] or 1]
        if len(tiles) != len(self.choices["tiles"]) or not all(type(each) is int and each > 0 for each in numbers):
            return False
        return (choices["parts"] == 1 or bool(self.reduced)) and self.with_choices(choices).template == self.template

    def with_choices(self, choices: Mapping[str, Any]) -> Tiling:
        pairs = zip((*self.parallel, *self.reduced), choices["tiles"], strict=True)
        sized, split = tuple(replace(each, tile=tile) for each, tile in pairs), len(self.parallel)
        hints = GpuHints(choices["warps"], choices["stages"])
        parallel, reduced = sized[:split], sized[split:]
        return replace(self, parallel=parallel, reduced=reduced, parts=choices["parts"], hints=hints, is_tuned=True)

    @property
    def matrices(self) -> tuple[Dimension, Dimension, Dimension] | None:
        """The rows, columns and terms, if its tiles are those of a matrix product."""
        tiled, summed = ([each for each in kind if each.tile > 1] for kind in (self.parallel, self.reduced))
        if (found := factors(self.compute)) is None or len(tiled) != 2 or len(summed) != 1:
            return None
        left, right = found
        for rows, columns in (tiled, tiled[::-1]):
            is_apart = left.reads.isdisjoint(columns.axes) and right.reads.isdisjoint(rows.axes)
            if is_apart and summed[0].tile >= LEAST_DEPTHS[left.dtype]:
                return rows, columns, summed[0]
        return None

    @property
    def template(self) -> str:
        return "pointwise" if self.compute.reducer is None else "contraction" if self.matrices else "reduction"

    def __str__(self) -> str:
        tiles = [f"{each.tile} of {each.name}" for each in (*self.parallel, *self.reduced) if each.tile > 1]
        remarks = [f"summed in {self.parts} parts"] * (self.parts > 1) + ["tuned"] * self.is_tuned
        return ", ".join([self.template, f"in tiles of {' × '.join(tiles) or 1}", *remarks])


def factors(compute: Compute) -> tuple[Expr, Expr] | None:
    """The two sides of a sum of products that `tl.dot` can take, in the narrowest dtype that both have."""
    value = compute.value
    if compute.reducer is not Reducer.SUM or not isinstance(value, Op) or value.name != "mul":
        return None
    for left, right in (map(before_widening, value.operands), value.operands):
        if left.dtype is right.dtype and left.dtype in LEAST_DEPTHS and product_dtype(left.dtype) is value.dtype:
            return left, right
    return None


def before_widening(value: Expr) -> Expr:
    """Looks through the zeros of padding too."""
    if isinstance(value, Op) and value.name == "select" and value.operands[2] is build.const(0, value.dtype):
        inner = before_widening(value.operands[1])
        return build.or_else(inner, value.operands[0], build.const(0, inner.dtype))
    is_widened = isinstance(value, Op) and value.name == "cast" and value.operands[0].dtype.size < value.dtype.size
    return value.operands[0] if is_widened else value
