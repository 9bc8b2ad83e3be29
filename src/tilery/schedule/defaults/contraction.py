"""The default schedule of GEMM, convolution, and any other contraction: register blocking, cache blocking, packing.

It follows Goto and van de Geijn, "Anatomy of High-Performance Matrix Multiplication" (2008). The columns (N) are the
output's last axis. Operands that depend on them (B) are loaded as vectors. The others (A) are broadcast, and the axes
that only those depend on are the rows (M). For a large product the nest is:

    for each task, a block of rows by a panel of NC columns, in parallel
      for each block of KC terms (the depth): pack B's panel, to stay in L2
        for each MR rows (the height)
          for each sliver, or micro-panel, of NR columns (the width)
            the microkernel: KC steps on a register tile of MR × NR accumulators

With few rows packing does not pay, and `_Feed` lists the alternatives. A convolution is an implicit GEMM: the axes of
its window, called taps, are further reduction loops in the microkernel.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from enum import Enum, auto

from tilery.ir import visit
from tilery.ir.compute import access
from tilery.ir.compute.definition import Axis
from tilery.ir.compute.narrowest_form import NIBBLES_PER_WORD
from tilery.ir.expressions import Const, Op, ceil_div, is_open
from tilery.schedule.defaults.decisions import PREFETCH_DISTANCES, YES_OR_NO, block_sizes
from tilery.schedule.defaults.register_blocking import choose_tile, rows_without_conflict
from tilery.schedule.defaults.sketch import OperandAccess, Sketch, count, even_block, size
from tilery.schedule.defaults.task_grid import TaskGrid, choose_task_grid
from tilery.support.target import CACHE_LINE, KIB

_FEW_ROWS = 40
"""Up to this many rows, packing B costs as much as multiplying by it, so B is packed only a sliver at a time."""
_SOME_ROWS = 160
"""Up to this many rows, the time to fetch a large B still matters, and slivers hide it best."""
_STREAM_PREFETCH_BYTES = 12 * KIB
"""How far ahead narrow weights are fetched while they stream from memory."""
_GEMV_STREAMS = 4
"""A vector times a matrix reads this many rows side by side, and as many vectors of each. More are fetched slower."""
_MANY_ROWS = 840
"""Stands for any large number of rows. Every height up to 8 divides it, so no remainder sways the choice."""


@dataclass(frozen=True)
class GemmShape:
    """A kernel's parallel axes and operands, in their roles in a batched matrix product."""

    batch: list[Axis]
    rows: list[Axis]
    columns: Axis
    broadcast: list[OperandAccess]
    vectors: list[OperandAccess]
    group: int | None
    """In a grouped convolution, the number of adjacent columns that read the same broadcast elements."""


def recognise(sketch: Sketch) -> GemmShape | None:
    """The kernel as a matrix product, or None unless it has both a vector and a broadcast operand."""
    *others, columns = sketch.parallel
    groups = {operand: _group(operand, columns) for operand in sketch.operands}
    broadcast = [operand for operand in sketch.operands if not operand.depends_on(columns) or groups[operand]]
    vectors = [operand for operand in sketch.operands if operand not in broadcast]
    if not broadcast or not vectors:
        return None
    rows = [axis for axis in others if not any(operand.depends_on(axis) for operand in vectors)]
    group = math.gcd(*(group for group in groups.values() if group)) or None
    return GemmShape([axis for axis in others if axis not in rows], rows, columns, broadcast, vectors, group)


def _group(operand: OperandAccess, columns: Axis) -> int | None:
    """The group size d, if the operand depends on the column only through column // d."""
    users = [node for node in visit.subexpressions(operand.value) if columns in node.operands]
    if len(users) == 1 and isinstance(users[0], Op) and users[0].name == "floordiv":
        divisor = users[0].operands[1]
        return int(divisor.value) if isinstance(divisor, Const) and divisor.value > 1 else None
    return None


class _Feed(Enum):
    """The packing strategy for B: where the microkernel loads its vectors from. Tuning databases store the names."""

    IN_PLACE = auto()  # not packed: B fits L1 as it is
    STREAMED = auto()  # not packed: one register tile holds all the rows, so each vector is read once, from memory
    WALKED = auto()  # not packed: a few tiles of rows each read down B's columns, from L2
    SLIVER = auto()  # packed into L1, one register tile wide, while the next sliver is prefetched
    PANEL = auto()  # packed into L2, many register tiles wide
    WEIGHTS = auto()  # constant, so its panels are packed once, at compile time


def schedule(sketch: Sketch, shape: GemmShape) -> None:
    _ContractionSchedule(sketch, shape).schedule()


class _ContractionSchedule:
    def __init__(self, sketch: Sketch, shape: GemmShape) -> None:
        self._sketch, self._shape, self._decide = sketch, shape, sketch.decide
        self._rows = count(shape.rows)
        self._k_axis = sketch.decide_axis("block axis", max(reversed(sketch.reductions), key=size), sketch.reductions)
        """The reduction axis that is cache-blocked; the others are a convolution's taps."""
        self._vector_inputs = Counter(each.position for each in shape.vectors)
        self._loads_per_term = max(self._vector_inputs.values())
        """How many vectors of B one term reads, for each of the results'. A block of quantised weights is several."""
        self._terms = count(sketch.reductions) * self._loads_per_term
        self._vector_bytes = size(shape.columns) * self._terms * sketch.element_bytes
        parts = [each.narrow_parts(sketch.compute) for each in shape.vectors]
        self._narrow_parts = [part for own in parts for part in own] if all(parts) else []
        self._max_height = max(8, sketch.target.vector_registers // 2 - 2)
        feed = self._choose_feed()
        feeds = [] if feed is _Feed.WEIGHTS else [each.name for each in _Feed if each is not _Feed.WEIGHTS]
        self._feed = _Feed[self._decide("feed", feed.name, feeds)]
        self._slivers_outside = self._decide(
            "slivers outside", self._feed in (_Feed.STREAMED, _Feed.WALKED, _Feed.SLIVER), YES_OR_NO
        )
        self._streams_rows = self._feed is _Feed.STREAMED and not any(operand.slides for operand in shape.vectors)
        """Whether each term is a row of B, which the hardware prefetcher follows."""
        self._height, self._width = self._register_tile()
        self._widens_panels = feed is _Feed.WEIGHTS and bool(self._narrow_parts) and self._rows > self._height
        """Whether narrow weights are widened into a panel that all rows use, rather than in the microkernel."""
        self._depth, self._max_panel_columns = self._cache_tile()

    def _choose_feed(self) -> _Feed:
        sketch, shape = self._sketch, self._shape
        if all(operand.is_constant for operand in shape.vectors):
            return _Feed.WEIGHTS
        usable = all(each.is_plain(sketch.compute) and each.strides(shape.columns) == {1} for each in shape.vectors)
        if self._vector_bytes <= sketch.target.l1_bytes // 2:
            return _Feed.IN_PLACE if usable else _Feed.PANEL
        usable = usable and len(shape.rows) < 2 and not shape.group
        if usable and self._is_readable_by_columns():
            return _Feed.WALKED
        if usable and self._rows <= self._max_height:
            return _Feed.STREAMED
        most_rows = _SOME_ROWS if self._vector_bytes > sketch.target.l2_bytes // 4 else _FEW_ROWS
        return _Feed.SLIVER if self._rows <= most_rows else _Feed.PANEL

    def _is_readable_by_columns(self) -> bool:
        """Whether B needs no packing: it is about the size of L2, and a column maps to enough of L1's sets."""
        target, row_bytes = self._sketch.target, size(self._shape.columns) * self._sketch.element_bytes
        most_rows = _FEW_ROWS if row_bytes % CACHE_LINE else 64  # with unaligned rows, loads straddle cache lines
        near = self._vector_bytes <= target.l2_bytes * (1.5 + target.threads)
        spread = rows_without_conflict(row_bytes) >= (12 if self._rows <= 16 else 24)  # more passes, more misses
        return 4 < self._rows <= most_rows and near and spread

    def _conflict_free_rows(self) -> int:
        """How many rows of A can be read in place without evicting each other from L1."""
        steps = [
            step or 1 for each in self._shape.broadcast for axis in self._shape.rows[-1:] for step in each.strides(axis)
        ]
        return rows_without_conflict(abs(max(steps, default=1)) * self._sketch.element_bytes)

    def _register_tile(self) -> tuple[int, int]:
        """Register blocking: the microkernel's rows (MR) and columns (NR)."""
        sketch, group, lanes = self._sketch, self._shape.group, self._sketch.lanes
        if group is not None:
            lanes = max(part for part in range(1, lanes + 1) if group % part == 0)
        has_any_rows = any(map(sketch.may_grow, self._shape.rows[-1:]))
        rows = _MANY_ROWS if has_any_rows else count(self._shape.rows[-1:])
        heights = range(1, min(rows, 14, self._conflict_free_rows()) + 1)
        if self._feed is _Feed.STREAMED and rows <= self._max_height:
            heights = range(rows, rows + 1)
        elif self._feed is _Feed.WALKED:
            heights = range(1, min(rows, 8) + 1)
        elif rows <= 8 or not all(operand.is_plain(sketch.compute) for operand in self._shape.broadcast):
            heights = range(1, min(rows, 14) + 1)
        vectors = _MANY_ROWS if sketch.may_grow(self._shape.columns) else ceil_div(size(self._shape.columns), lanes)
        widths = [width for width in range(1, min(vectors, 8) + 1) if group is None or group // lanes % width == 0]
        term = sketch.compute.value if self._narrow_parts else sketch.resolved.value  # all rows share the widening
        most = 128 * self._loads_per_term // (1 + access.arithmetic_cost(term))  # a costly term gains nothing from more
        dots = sum(isinstance(node, Op) and node.name == "dot4" for node in visit.subexpressions(term))
        split = dots == 1 and sketch.target.byte_dot_product == "sse2"
        if dots > 1:  # a block's vectors of B take as many registers as a wide tile's
            widths = [1]
        elif self._streams_rows and rows == 1:
            widths = widths[:_GEMV_STREAMS]
        # The width decides how weights are packed, so it is then the same for any number of rows.
        is_shared = self._feed is _Feed.WEIGHTS and not any(operand.slides for operand in self._shape.broadcast)
        many = (_MANY_ROWS, vectors, range(1, 15)) if is_shared else (rows, vectors, heights)
        width = self._decide("vectors", choose_tile(sketch.target, *many, widths, most, split)[1], widths)
        # Eight accumulators fill the FMA units, and more rows would run out of address registers. With open rows, each
        # height up to the tile's gets a microkernel of its own, so a tall tile would take long to compile.
        if width == 1 or has_any_rows:
            heights = heights[:8]
        if has_any_rows and sketch.may_grow(self._shape.columns):  # each height then has several widths
            heights = heights[: 6 if len(self._shape.rows) == 1 else 4]
        height = choose_tile(sketch.target, rows, vectors, heights, [width], most, split)[0]
        fitting = range(1, min(rows, (sketch.target.vector_registers - 1) // width) + 1)
        return self._decide("rows", height, fitting), width * lanes

    def _cache_tile(self) -> tuple[int, int]:
        """Cache blocking: the depth of a block of the reduction (KC), and the most columns in a panel (NC)."""
        target, element = self._sketch.target, self._sketch.element_bytes
        taps = self._terms // size(self._k_axis)
        # Half of L1 holds a tile's rows while the panel streams past them. A convolution's taps overlap.
        terms, panel_bytes = target.l1_bytes // (16 * element) * min(taps, 3), target.l2_bytes * 5 // 8
        if self._streams_rows and self._rows == 1:
            terms = _GEMV_STREAMS
        elif self._streams_rows:  # they must not evict each other from L1
            terms = max(8, min(24 * (self._rows > 2), rows_without_conflict(size(self._shape.columns) * element)))
        elif self._feed is _Feed.SLIVER:
            terms = target.l1_bytes * 5 // 8 // (self._width * element)
        elif self._feed is _Feed.WEIGHTS and self._rows <= self._height:
            terms = self._terms
        elif self._prefetches_weights:
            panel_bytes = target.l2_bytes // 4  # leaves room for the prefetched next panel
        limit = max(1, terms // taps)
        unit = min(limit, CACHE_LINE // element * (2 if self._narrow_parts else 1))  # scales usually have blocks of 32
        unit = unit if self._loads_per_term == 1 else 1
        depth = min(size(self._k_axis), even_block(size(self._k_axis), limit, unit))
        depth = limit if self._sketch.may_grow(self._k_axis) else depth
        depth = self._decide("depth", depth, block_sizes(size(self._k_axis)))
        # With the sliver loop outside the rows, what has to stay in L2 is the panel of results.
        widest = panel_bytes // (2 * self._rows if self._slivers_outside else depth * taps) // element
        return depth, self._width if self._shape.group else widest

    @property
    def _prefetches_weights(self) -> bool:
        """Whether packed weights come from beyond L2, and a panel is in use long enough to prefetch the next."""
        large = self._vector_bytes > self._sketch.target.l2_bytes // 2
        return self._feed is _Feed.WEIGHTS and large and self._rows > self._height

    def schedule(self) -> None:
        sketch, shape, feed = self._sketch, self._shape, self._feed
        threads = sketch.threads_for(count(sketch.parallel) * self._terms / sketch.lanes / 2 + self._vector_bytes / 8)
        grid, step = self._task_grid(threads), self._prefetch_interval()
        block, *within = sketch.loops(self._k_axis, self._depth, *[step] * bool(step))
        panel, sliver, vector = sketch.loops(shape.columns, grid.columns, self._width)
        row_tasks, row_steps, unrolled = self._row_loops(grid)
        outer = sketch.decide_order("task order", [*(axis.name for axis in shape.batch), *row_tasks, panel])
        middle = [sliver, *row_steps] if self._slivers_outside else [*row_steps, sliver]
        reductions = {axis.name: axis for axis in sketch.reductions}
        summed = [reductions[name] for name in sketch.decide_order("term order", list(reductions))]
        terms = [name for axis in summed for name in (within if axis is self._k_axis else [axis.name])]
        inside = [block, *middle, *terms, *unrolled, vector]
        sketch.arrange(*((outer, inside) if threads > 1 else ([], [*outer, *inside])))
        self._pack(outer[0], block, sliver, row_steps)
        self._buffer(outer[-1], middle[-1])
        # Without FMA, unrolling the reduction by two leaves too few registers for their products.
        steps = 1 if not sketch.target.has_fma else 4 if self._width <= sketch.lanes else 2
        trips = self._depth if summed[-1] is self._k_axis else size(summed[-1])
        overlap = trips if trips <= 4 else steps
        if self._loads_per_term > 1:
            overlap = 1
        elif not self._widens_panels and any(part.is_nibble for part in self._narrow_parts):
            overlap = NIBBLES_PER_WORD
        sketch.unroll(unrolled | {terms[-1]: self._decide("unroll", overlap, (1, 2, 3, 4, 8))})
        sketch.vectorize([vector])
        for position in self._vector_inputs if step and (self._fetches_ahead or not self._waits_for_rows) else ():
            sketch.prefetch_at(within[0], position, 1, sliver if feed is _Feed.SLIVER else block, 2)
        self._prefetch_vectors(terms[-1], sliver, walks_deep=summed[-1] is self._k_axis)
        if self._decide("prefetch results", False, YES_OR_NO):
            sketch.prefetch_at(middle[-1], None)
        if row_steps and self._decide("prefetch rows", self._waits_for_rows and step > 0, YES_OR_NO):
            operands = dict.fromkeys(each.position for each in shape.broadcast)
            for stream in (*operands, *[None] * (self._depth == size(self._k_axis))):  # None is the results
                sketch.prefetch_at(within[0] if step else middle[-1], stream, 2, row_steps[-1], 2)

    @property
    def _waits_for_rows(self) -> bool:
        """Whether B stays in cache while A and the results stream from memory, in bursts too short for the hardware."""
        sketch, shape = self._sketch, self._shape
        streamed = count(shape.batch) * self._rows * (self._terms + size(shape.columns)) * sketch.element_bytes
        is_direct = all(each.is_plain(sketch.compute) and not self._needs_packing(each) for each in shape.broadcast)
        is_resident = self._vector_bytes <= sketch.target.l2_bytes and not self._slivers_outside
        return is_direct and is_resident and self._rows > _SOME_ROWS and streamed > 6 * sketch.target.l2_bytes

    def _task_grid(self, threads: int) -> TaskGrid:
        sketch, shape = self._sketch, self._shape
        windows = any(operand.slides and not operand.is_plain(sketch.compute) for operand in shape.broadcast)
        best = choose_task_grid(
            self._row_samples(),
            size(shape.columns),
            batches=count(shape.batch),
            tile=(self._height, self._width),
            most=(
                sketch.target.l2_bytes // (4 * self._depth * sketch.element_bytes) if windows else None,
                self._max_panel_columns,
            ),
            panel_cost=4 if self._feed in (_Feed.WEIGHTS, _Feed.IN_PLACE) else 16,
            threads=min(threads, sketch.target.threads),
            must_cut_rows=any(map(sketch.may_grow, shape.rows)),
        )
        if sketch.may_grow(shape.columns):
            best = replace(best, columns=self._width * max(1, min(4, self._max_panel_columns // self._width)))
        place, block = self._decide("cut row axis", best.place, range(-1, len(shape.rows))), 1
        if place >= 0:
            total, unit = size(shape.rows[place]), self._height if place == len(shape.rows) - 1 else 1
            half = ceil_div(total, 2 * unit) * unit
            block = self._decide("task rows", best.block if place == best.place else half, block_sizes(total, unit))
        return TaskGrid(
            place, block, self._decide("panel", best.columns, block_sizes(size(shape.columns), self._width))
        )

    def _row_samples(self) -> list[list[int]]:
        """The sizes of the row axes that a task grid must suit: the likely ones, and if some are open, others too."""
        rows = self._shape.rows
        if not (open_axes := [axis for axis in rows if is_open(axis.extent)]):
            return [list(map(size, rows))]
        # A variant's likely size is its greatest.
        scales = (1 / 4, 1 / 2, 1, 2, 8) if any(map(self._sketch.may_grow, rows)) else (0.6, 0.8, 1)
        shares = [scale ** (1 / len(open_axes)) for scale in scales]
        return [[math.ceil(size(axis) * (share if axis in open_axes else 1)) for axis in rows] for share in shares]

    @property
    def _fetches_ahead(self) -> bool:
        """Whether the next sliver or panel of B is prefetched while this one is in use."""
        is_distant = self._feed is _Feed.PANEL and self._vector_bytes > 8 * self._sketch.target.l2_bytes
        return self._feed is _Feed.SLIVER or self._prefetches_weights or is_distant

    def _prefetch_interval(self) -> int:
        """Every how many terms a share of the next sliver, panel or rows is prefetched; 0 for never."""
        step = max(1, (16 if self._waits_for_rows else 64 if self._feed is _Feed.PANEL else 32) // self._loads_per_term)
        if self._feed is _Feed.SLIVER:  # more rows have more turns to share the lines among
            step = 4 if self._rows <= 24 else 8 if self._rows <= _FEW_ROWS else 16
        pays = (self._fetches_ahead or self._waits_for_rows) and self._depth >= 2 * step
        return self._decide(
            "fetch step", step * pays, (each for each in (0, 4, 8, 16, 32, 64) if 2 * each <= self._depth)
        )

    def _pack(self, outermost: str, block: str, sliver: str, row_steps: list[str]) -> None:
        sketch, shape, feed = self._sketch, self._shape, self._feed
        for position in self._vector_inputs if self._widens_panels else ():
            sketch.pack_at(outermost, position)
        for position in self._vector_inputs if feed in (_Feed.SLIVER, _Feed.PANEL, _Feed.WEIGHTS) else ():
            sketch.pack_at(sliver if feed is _Feed.SLIVER else block, position)
        places = {"no": None, "block": block} | ({"tile": row_steps[-1]} if row_steps else {})
        for number, operand in enumerate(shape.broadcast):
            per_tile = row_steps and not operand.slides and not self._slivers_outside
            usual = "no" if not self._needs_packing(operand) else "tile" if per_tile else "block"
            if loop := places[self._decide(f"pack rows {number}", usual, places)]:
                sketch.pack_at(loop, operand.position)

    def _buffer(self, task: str, tile: str) -> None:
        """Adds a write buffer for partial results that are wide or often revisited, or for a costly epilogue."""
        sketch, usual = self._sketch, "no"
        narrows = sketch.compute.dtype is not sketch.compute.value.dtype
        revisits = self._slivers_outside and 4 < self._rows <= _FEW_ROWS and self._feed is not _Feed.WALKED
        if self._depth < size(self._k_axis) and (narrows or revisits):
            usual = "task"
        elif access.arithmetic_cost(sketch.resolved.epilogue) > 8:
            usual = "tile"  # the epilogue is then one loop over the buffer, not a copy for each accumulator
        places = {"no": None, "task": task, "tile": tile}
        if loop := places[self._decide("buffer", usual, places)]:
            sketch.buffer_at(loop)

    def _prefetch_vectors(self, innermost: str, sliver: str, walks_deep: bool) -> None:
        """Prefetches B into L1, a few steps before the microkernel loads it."""
        sketch, feed, ahead = self._sketch, self._feed, 0
        if feed is _Feed.STREAMED and self._rows > 4:
            ahead = ceil_div(3 * CACHE_LINE, self._width * sketch.element_bytes)
        elif self._loads_per_term > 1 and feed is _Feed.WEIGHTS:
            far = _STREAM_PREFETCH_BYTES if self._rows <= self._height else 2 * KIB
            ahead = far // (self._loads_per_term * self._width * sketch.element_bytes)
        elif self._narrow_parts and feed is _Feed.WEIGHTS and not self._widens_panels:
            weight_bytes = sum(part.nbytes for part in self._narrow_parts) / self._vector_bytes * sketch.element_bytes
            ahead = 1 << int(math.log2(_STREAM_PREFETCH_BYTES / (weight_bytes * self._width)))
        elif self._prefetches_weights and self._rows <= _FEW_ROWS and walks_deep:  # they are used as fast as they come
            ahead = 8 * KIB // (self._width * sketch.element_bytes)
        elif feed in (_Feed.WALKED, _Feed.PANEL, _Feed.WEIGHTS) and walks_deep:
            ahead = (6 if feed is _Feed.WALKED else 8) * (self._vector_bytes > sketch.target.l1_bytes)
        if ahead := self._decide("prefetch", ahead, PREFETCH_DISTANCES):
            for position in self._vector_inputs:
                sketch.prefetch_at(innermost, position, ahead, sliver if feed is _Feed.STREAMED else None)

    def _row_loops(self, grid: TaskGrid) -> tuple[list[str], list[str], dict[str, int]]:
        """Tiles the rows. Returns the loops over tasks, those within a task, and the register tile's unrolled loop."""
        tasks, steps, unrolled = [], [], {}
        for place, axis in enumerate(self._shape.rows):
            innermost = axis is self._shape.rows[-1]
            names = self._sketch.loops(axis, *[grid.block] * (place == grid.place), *[self._height] * innermost)
            if innermost:
                unrolled[names.pop()] = self._height
            if place <= grid.place:
                tasks.append(names.pop(0))
            steps += names
        return tasks, steps, unrolled

    def _needs_packing(self, operand: OperandAccess) -> bool:
        """Whether A must be packed: it is padded, converted or strided, or its rows conflict in L1."""
        if not operand.is_plain(self._sketch.compute):
            return True
        if operand.slides or self._feed is _Feed.IN_PLACE:
            return False
        crowded = self._feed is _Feed.STREAMED and self._height > max(8, self._conflict_free_rows())
        loads = sum(each.position == operand.position for each in self._shape.broadcast)
        return crowded or bool(operand.strides(self._k_axis) - {1, loads})
