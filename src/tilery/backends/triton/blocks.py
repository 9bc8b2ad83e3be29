"""Builds the skeleton of a template: the grid, the loops in a block, and where each tile's elements lie."""

import math
from collections.abc import Callable, Sequence
from itertools import takewhile

from tilery.backends.triton.tilings import Dimension
from tilery.ir import build, visit
from tilery.ir.compute.definition import Axis, Compute, extents
from tilery.ir.expressions import Buffer, Expr, Size, Var, plain
from tilery.support.dtypes import DType
from tilery.tile.program.locations import TensorLocation
from tilery.tile.program.steps import MAX_BLOCKS, Body, Declare, Define, ForLoop, GpuHints, Grid, Let, Step, Tile, Write

_GROUP_ROWS = 8


class BlockBuilder:
    """Each dimension has a *lane*, which is the axis of its tiles, and an origin, which a block or a loop moves."""

    def __init__(
        self, parallel: Sequence[Dimension], reduced: Sequence[Dimension] = (), *, is_grouped: bool = False
    ) -> None:
        """With `is_grouped`, the grid takes the last two dimensions in bands of rows, which share a column in L2."""
        self._steps: list[Step] = []
        self._lanes = {each: Axis(each.name, each.tile) for each in (*parallel, *reduced)}
        self._origins = dict.fromkeys(self._lanes, build.index(0))
        counts = [
            build.ceildiv(each.extent, each.tile * each.tiles_per_block) if each.tiles_per_block else build.index(1)
            for each in parallel
        ]
        self._count = math.prod(counts, start=build.index(1))
        self._block = _counter("block", self._count)
        numbers = self._grouped(counts) if is_grouped else _unravelled(self._block, counts)
        for each, number, count in zip(parallel, numbers, counts, strict=True):
            if count.high > 1:
                self._steps.append(Let(own := _counter(f"{each.name}_block", count), number))
                self._origins[each] = own * (each.tile * (each.tiles_per_block or 0))

    def _grouped(self, counts: Sequence[Expr]) -> Sequence[Expr]:
        *outer, rows, columns = counts
        if rows.high <= 1 or columns.high <= 1:
            return _unravelled(self._block, counts)
        *batch, within = _unravelled(self._block, [*outer, rows * columns])
        first, place, height = (
            _counter("first_row", rows),
            _counter("place", self._count),
            Var("height", low=1, high=_GROUP_ROWS),
        )
        band = columns * _GROUP_ROWS
        self._steps += [
            Let(first, within // band * _GROUP_ROWS),
            Let(place, within % band),
            Let(height, build.op("min", rows - first, _GROUP_ROWS)),
        ]
        return *batch, first + place % height, place // height

    def lanes(self, dimensions: Sequence[Dimension]) -> tuple[Axis, ...]:
        return tuple(self._lanes[each] for each in dimensions)

    def position(self, dimension: Dimension) -> Expr:
        return self._origins[dimension] + (self._lanes[dimension] if dimension.tile > 1 else 0)

    def inside(self, dimensions: Sequence[Dimension]) -> Expr:
        """The condition that an element of the tiles exists."""
        return build.all_of(self.position(each) < each.extent for each in dimensions)

    def placed(self, value: Expr, dimensions: Sequence[Dimension]) -> Expr:
        """An expression of the computation's axes, in terms of the lanes."""
        positions: dict[Var, Expr] = {}
        for each in dimensions:
            positions |= zip(each.axes, _unravelled(self.position(each), extents(each.axes)), strict=True)
        return visit.substitution(positions)(value)

    def evaluated(self, value: Expr, dimensions: Sequence[Dimension]) -> Expr:
        """`placed`, which reads no memory for an element that does not exist."""
        return visit.masked(self.placed(value, dimensions), self.inside(dimensions))

    def add(self, step: Step) -> None:
        self._steps.append(step)

    def define(self, name: str, compute: Compute) -> Buffer:
        self.add(Define(tile := _tile(name, compute.shape, compute.dtype), compute))
        return tile.buffer

    def declare(self, name: str, dimensions: Sequence[Dimension], dtype: DType) -> Buffer:
        self.add(Declare(tile := _tile(name, [each.tile for each in dimensions], dtype)))
        return tile.buffer

    def write(
        self,
        buffer: Buffer,
        dimensions: Sequence[Dimension],
        offset: Expr,
        value: Expr,
        mask: Expr,
        atomic: str | None = None,
    ) -> None:
        lanes = self.lanes(dimensions)
        counts = tuple(build.index(lane.extent) for lane in lanes)
        self.add(Write(buffer, lanes, counts, offset, value, mask & self.inside(dimensions), atomic))

    def nested(self, fill: Callable[[], None]) -> Body:
        outer, self._steps = self._steps, []
        fill()
        inner, self._steps = self._steps, outer
        return tuple(inner)

    def loops(self, trips: Sequence[tuple[Dimension, Size]], fill: Callable[[], None]) -> None:
        """Runs what `fill` adds for so many tiles of each dimension."""
        if not trips:
            fill()
            return
        (dimension, count), *inner = trips
        if build.index(count) is build.index(1):
            self.loops(inner, fill)
            return
        step, origin = build.counter(f"{dimension.name}_step", count), self._origins[dimension]
        self._origins[dimension] = origin + step * dimension.tile
        self.add(ForLoop(step, build.index(count), self.nested(lambda: self.loops(inner, fill))))
        self._origins[dimension] = origin

    def skip(self, dimension: Dimension, tiles: Expr) -> None:
        self._origins[dimension] += tiles * dimension.tile

    def grid(self, hints: GpuHints) -> Grid:
        return Grid(self._block, self._count, tuple(self._steps), hints)


def tile_count(dimension: Dimension) -> Expr:
    return build.ceildiv(dimension.extent, dimension.tile)


def _unravelled(position: Expr, shape: Sequence[Size]) -> list[Expr]:
    """The position is in range, so leading sizes of 1 need not cost a remainder."""
    ones = len(list(takewhile(lambda size: plain(build.index(size)) == 1, shape)))
    return [*[build.index(0)] * ones, *build.unravel(position, shape[ones:])]


def _counter(name: str, count: Expr) -> Var:
    return Var(name, low=0, high=max(0, min(count.high, MAX_BLOCKS) - 1))


def _tile(name: str, shape: Sequence[Size], dtype: DType) -> Tile:
    return Tile(Buffer(name, dtype, tuple(shape), "local"), TensorLocation.UB, "value", None)
