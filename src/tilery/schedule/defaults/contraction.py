"""The default schedule of matmul, convolution, and whatever else has their access pattern.

The output's last axis is the columns. Operands that move with it are loaded as vectors; the others are
broadcast, and the axes that only they move with are the rows. A register tile of rows by columns is
fed from a panel of the vector operands, packed to stay in cache.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

from tilery.compute import access
from tilery.compute.definition import Axis
from tilery.ir import visit
from tilery.ir.expressions import Const, Op, ceil_div
from tilery.schedule.defaults.division import Division, divide
from tilery.schedule.defaults.registers import choose_tile, rows_without_conflict
from tilery.schedule.defaults.sketch import Operand, Sketch, count, even_block, size
from tilery.target import CACHE_LINE

_FEW_ROWS = 40
"""Up to so many rows, packing costs as much as multiplying, so it goes no further than L1."""
_SOME_ROWS = 160
"""Up to so many, fetching the vector operand still counts, and long shallow panels fetch fastest."""
_MANY_ROWS = 840
"""Every height up to 8 divides it."""


@dataclass(frozen=True)
class Shape:
    batch: list[Axis]
    rows: list[Axis]
    columns: Axis
    broadcast: list[Operand]
    vectors: list[Operand]
    group: int | None
    """In a grouped convolution, the columns over which the broadcast operand stays the same."""


def recognise(sketch: Sketch) -> Shape | None:
    *others, columns = sketch.parallel
    groups = {operand: _group(operand, columns) for operand in sketch.operands}
    broadcast = [operand for operand in sketch.operands if not operand.moves(columns) or groups[operand]]
    vectors = [operand for operand in sketch.operands if operand not in broadcast]
    if not broadcast or not vectors:
        return None
    rows = [axis for axis in others if not any(operand.moves(axis) for operand in vectors)]
    group = math.gcd(*(group for group in groups.values() if group)) or None
    return Shape([axis for axis in others if axis not in rows], rows, columns, broadcast, vectors, group)


def _group(operand: Operand, columns: Axis) -> int | None:
    """d, if the operand depends on the column only through column // d."""
    users = [node for node in visit.subexpressions(operand.value) if columns in node.operands]
    if len(users) == 1 and isinstance(users[0], Op) and users[0].name == "floordiv":
        divisor = users[0].operands[1]
        return int(divisor.value) if isinstance(divisor, Const) and divisor.value > 1 else None
    return None


class _Feed(Enum):
    """Where the register tile's vectors come from."""

    IN_PLACE = auto()  # the operand fits L1 as it is
    STREAMED = auto()  # one tile holds all the rows, so each vector is used once, straight from memory
    WALKED = auto()  # read in place down its columns, from L2, by a few tiles of rows
    SLIVER = auto()  # packed into L1, one tile wide, while the next sliver is prefetched
    PANEL = auto()  # packed into L2, many tiles wide
    WEIGHTS = auto()  # panels packed at compile time


def schedule(sketch: Sketch, shape: Shape) -> None:
    _Contraction(sketch, shape).schedule()


class _Contraction:
    def __init__(self, sketch: Sketch, shape: Shape) -> None:
        self._sketch, self._shape = sketch, shape
        self._rows = count(shape.rows)
        self._deep = max(reversed(sketch.reductions), key=size)
        """The reduction axis that is cut into blocks; the others are a convolution's taps."""
        self._vector_bytes = size(shape.columns) * count(sketch.reductions) * sketch.element_bytes
        self._feed = self._choose_feed()
        self._height, self._width = self._register_tile()
        self._depth, self._widest = self._cache_tile()

    def _choose_feed(self) -> _Feed:
        sketch, shape = self._sketch, self._shape
        if all(operand.is_constant for operand in shape.vectors):
            return _Feed.WEIGHTS
        usable = all(each.is_plain(sketch.compute) and each.strides(shape.columns) == {1} for each in shape.vectors)
        if self._vector_bytes <= sketch.target.l1_bytes // 2:
            return _Feed.IN_PLACE if usable else _Feed.PANEL
        usable = usable and len(shape.rows) < 2 and not shape.group
        if usable and self._is_walkable():
            return _Feed.WALKED
        tallest = max(8, sketch.target.vector_registers // 2 - 2)
        if usable and self._rows <= tallest:
            return _Feed.STREAMED
        return _Feed.SLIVER if self._rows <= _FEW_ROWS else _Feed.PANEL

    def _is_walkable(self) -> bool:
        """Whether the operand is about the size of L2, and its columns spread over enough of L1's sets."""
        target, row_bytes = self._sketch.target, size(self._shape.columns) * self._sketch.element_bytes
        most_rows = _FEW_ROWS if row_bytes % CACHE_LINE else 64  # ragged rows split every load in two
        near = self._vector_bytes <= target.l2_bytes * (1.5 + target.threads)
        spread = rows_without_conflict(row_bytes) >= (12 if self._rows <= 16 else 24)  # more passes, more misses
        return 4 < self._rows <= most_rows and near and spread

    def _rows_in_l1(self) -> int:
        """How many rows of the broadcast operands can be read in place without evicting each other."""
        steps = [
            step or 1 for each in self._shape.broadcast for axis in self._shape.rows[-1:] for step in each.strides(axis)
        ]
        return rows_without_conflict(abs(max(steps, default=1)) * self._sketch.element_bytes)

    def _register_tile(self) -> tuple[int, int]:
        sketch, group, lanes = self._sketch, self._shape.group, self._sketch.lanes
        if group is not None:
            lanes = max(part for part in range(1, lanes + 1) if group % part == 0)
        rows = count(self._shape.rows[-1:])
        heights = range(1, min(rows, 14, self._rows_in_l1()) + 1)
        if self._feed is _Feed.STREAMED:
            heights = range(rows, rows + 1)
        elif self._feed is _Feed.WALKED:
            heights = range(1, min(rows, 8) + 1)
        elif rows <= 8 or not all(operand.is_plain(sketch.compute) for operand in self._shape.broadcast):
            heights = range(1, min(rows, 14) + 1)
        vectors = ceil_div(size(self._shape.columns), lanes)
        widths = [width for width in range(1, min(vectors, 8) + 1) if group is None or group // lanes % width == 0]
        most = 128 // (1 + access.arithmetic_cost(sketch.resolved.value))  # a costly term needs no more for speed
        if self._feed is _Feed.WEIGHTS and not any(operand.slides for operand in self._shape.broadcast):
            # The width decides how weights are packed, so it is the same for any number of rows.
            widths = [choose_tile(sketch.target, _MANY_ROWS, vectors, range(1, 15), widths, most)[1]]
        height, width = choose_tile(sketch.target, rows, vectors, heights, widths, most)
        return height, width * lanes

    def _cache_tile(self) -> tuple[int, int]:
        """The depth of a block of the reduction, and the most columns in a panel."""
        target, element = self._sketch.target, self._sketch.element_bytes
        taps = count(self._sketch.reductions) // size(self._deep)
        # Half of L1 holds a tile's rows while the panel streams past them. A convolution's taps overlap.
        terms, panel_bytes = target.l1_bytes // (16 * element) * min(taps, 3), target.l2_bytes * 5 // 8
        if self._feed is _Feed.STREAMED:
            terms = 24 if self._rows > 2 else 8  # rows in memory for the hardware prefetcher to follow
        elif self._feed is _Feed.SLIVER:
            terms = target.l1_bytes * 5 // 8 // (self._width * element)
        elif self._feed is _Feed.PANEL and self._rows <= _SOME_ROWS:
            terms, panel_bytes = terms // 4, target.l2_bytes * 3 // 8
        elif self._feed is _Feed.WEIGHTS and self._rows <= self._height:
            terms = count(self._sketch.reductions)
        elif self._streams_weights:
            panel_bytes = target.l2_bytes // 4  # the next panel arrives beside it
        limit = max(1, terms // taps)
        depth = min(size(self._deep), even_block(size(self._deep), limit, min(limit, CACHE_LINE // element)))
        # With slivers, what stays in L2 is the panel of results.
        widest = panel_bytes // (2 * self._rows if self._sliver_first else depth * taps) // element
        return depth, self._width if self._shape.group else widest

    @property
    def _sliver_first(self) -> bool:
        return self._feed in (_Feed.STREAMED, _Feed.WALKED, _Feed.SLIVER)

    @property
    def _streams_weights(self) -> bool:
        """Whether constant panels come from beyond L2, and are reused for long enough to fetch the next."""
        large = self._vector_bytes > self._sketch.target.l2_bytes // 2
        return self._feed is _Feed.WEIGHTS and large and self._rows > self._height

    def schedule(self) -> None:
        sketch, shape, feed = self._sketch, self._shape, self._feed
        windows = any(operand.slides and not operand.is_plain(sketch.compute) for operand in shape.broadcast)
        cycles = count(sketch.compute.axes) / sketch.lanes / 2 + self._vector_bytes / 8
        division = divide(
            shape.rows,
            size(shape.columns),
            batches=count(shape.batch),
            tile=(self._height, self._width),
            most=(
                sketch.target.l2_bytes // (4 * self._depth * sketch.element_bytes) if windows else None,
                self._widest,
            ),
            panel_cost=4 if feed in (_Feed.WEIGHTS, _Feed.IN_PLACE) else 16,
            threads=min(sketch.threads_for(cycles), sketch.target.threads),
        )
        step = 32 if feed is not _Feed.SLIVER else 8 if self._rows > 24 else 4
        fetches_ahead = (feed is _Feed.SLIVER or self._streams_weights) and self._depth >= 2 * step
        block, *within = sketch.loops(self._deep, self._depth, *[step] * fetches_ahead)
        panel, sliver, vector = sketch.loops(shape.columns, division.columns, self._width)
        row_tasks, row_steps, unrolled = self._row_loops(division)
        outer = [*(axis.name for axis in shape.batch), *row_tasks, panel]
        middle = [sliver, *row_steps] if self._sliver_first else [*row_steps, sliver]
        terms = [name for axis in sketch.reductions for name in (within if axis is self._deep else [axis.name])]
        inside = [block, *middle, *terms, *unrolled, vector]
        sketch.arrange(*((outer, inside) if sketch.threads_for(cycles) > 1 else ([], [*outer, *inside])))
        self._stage(panel, block, sliver, row_steps)
        last = sketch.reductions[-1]
        # Without FMA, overlapping two steps leaves too few registers for their products.
        sketch.unroll(unrolled | {terms[-1]: size(last) if size(last) <= 4 else 1 + sketch.target.has_fma})
        sketch.vectorize([vector])
        if fetches_ahead:
            for operand in shape.vectors:
                sketch.prefetch_at(within[0], operand.position, 1, sliver if feed is _Feed.SLIVER else block, 2)
        self._prefetch_vectors(terms[-1], sliver)

    def _stage(self, panel: str, block: str, sliver: str, row_steps: list[str]) -> None:
        sketch, shape, feed = self._sketch, self._shape, self._feed
        for operand in shape.vectors if feed in (_Feed.SLIVER, _Feed.PANEL, _Feed.WEIGHTS) else ():
            sketch.pack_at(sliver if feed is _Feed.SLIVER else block, operand.position)
        for operand in filter(self._needs_packing, shape.broadcast):
            per_tile = row_steps and not operand.slides and not self._sliver_first
            sketch.pack_at(row_steps[-1] if per_tile else block, operand.position)
        narrows = sketch.compute.dtype is not sketch.compute.value.dtype
        revisits = self._sliver_first and self._rows > 4 and feed is not _Feed.WALKED
        if self._depth < size(self._deep) and (narrows or revisits):
            sketch.buffer_at(panel)
        elif access.arithmetic_cost(sketch.resolved.epilogue) > 8:
            # Through a buffer the epilogue is one loop, not a copy for each register.
            sketch.buffer_at(row_steps[-1] if self._sliver_first and row_steps else sliver)

    def _prefetch_vectors(self, innermost: str, sliver: str) -> None:
        """Into L1, a few steps before the register tile loads them."""
        sketch, feed = self._sketch, self._feed
        from_l2 = sketch.reductions[-1] is self._deep and self._vector_bytes > sketch.target.l1_bytes
        for operand in self._shape.vectors:
            if feed is _Feed.STREAMED and self._rows > 4:
                ahead = ceil_div(3 * CACHE_LINE, self._width * sketch.element_bytes)
                sketch.prefetch_at(innermost, operand.position, ahead, sliver)
            elif feed in (_Feed.WALKED, _Feed.PANEL, _Feed.WEIGHTS) and from_l2:
                sketch.prefetch_at(innermost, operand.position, 6 if feed is _Feed.WALKED else 8)

    def _row_loops(self, division: Division) -> tuple[list[str], list[str], dict[str, int]]:
        """The loops over the rows: those that pick a task, those within it, and the register tile's."""
        tasks, steps, unrolled = [], [], {}
        for place, axis in enumerate(self._shape.rows):
            innermost = axis is self._shape.rows[-1]
            names = self._sketch.loops(axis, *[division.block] * (place == division.place), *[self._height] * innermost)
            if innermost:
                unrolled[names.pop()] = self._height
            if place <= division.place:
                tasks.append(names.pop(0))
            steps += names
        return tasks, steps, unrolled

    def _needs_packing(self, operand: Operand) -> bool:
        if not operand.is_plain(self._sketch.compute):
            return True
        if operand.slides or self._feed is _Feed.IN_PLACE:
            return False
        crowded = self._feed is _Feed.STREAMED and self._height > max(8, self._rows_in_l1())
        return crowded or bool(operand.strides(self._deep) - {1})
