"""Register blocking and write buffers: decides where a reduction's partial results live, and finishes them.

Before:  for k: for i in unrolled(6): for j in vector(16): C[i, j] += A[i, k] * B[k, j]
After:   acc = 0;  for k: for i: for j: acc[i, j] = fma(A[i, k], B[k, j], acc[i, j]);  C[i, j] = epilogue(acc[i, j])

Straight-line loops inside a reduction loop get a buffer of accumulators, which scalar replacement later puts in
registers. For a matrix product, that loop is the microkernel.

A result passes through up to three levels: registers, any write buffers, and the output. In the first block of the
reduction a level starts from the reducer's identity, and in later blocks from the level outside it, so nothing is
zeroed beforehand. The epilogue is applied on the way into the output, in the last block. A subtotal is a level that
always starts from the identity, and is added to the level outside it.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tilery.ir import build, visit
from tilery.ir.compute import access
from tilery.ir.compute.definition import Axis, Compute, Reducer
from tilery.ir.expressions import FALSE, TRUE, Buffer, Expr, Lanes, Space, ceil_div
from tilery.ir.statements import Allocate, Block, Store, between_events, branch
from tilery.schedule.lowering.cursor import LOOP_OPERATIONS, CodeSizeBudget, Cursor
from tilery.schedule.lowering.layout import Layout, loops_over
from tilery.schedule.lowering.loops import repeat, walk
from tilery.schedule.lowering.tails import Spans, specialise
from tilery.schedule.nest.tree import Loop, Nest
from tilery.schedule.plan import Directive
from tilery.support.events import EventKind

BodyAt = Callable[[Cursor], Block]
"""Generates the code for a point in the nest."""
ElementAt = Callable[[Cursor], tuple[Buffer, tuple[Expr, ...]]]
"""The buffer and indices of the result for a point in the nest."""
Around = Callable[[Loop, Nest, Cursor, BodyAt], Block]
"""Adds a loop's staging and prefetching to its body."""


def no_actions(loop: Loop, rest: Nest, cursor: Cursor, body: BodyAt) -> Block:
    return body(cursor)


@dataclass(frozen=True)
class ComputeLowering:
    """Generates the loops of one computation: a graph's kernel, the copy that fills a buffer, or a tile's sum."""

    compute: Compute
    reduced: Collection[Axis]
    """The axes that the nest reduces over."""
    output: ElementAt
    partials: ElementAt
    """Where partial results are kept between blocks of the reduction, if no write buffer holds them."""
    resolve: visit.Rewrite
    """Replaces reads of the inputs that are not staged by reads of their sources."""
    budget: CodeSizeBudget
    lanes: int
    around: Around = no_actions
    shard: Callable[[Directive, Nest, Cursor], tuple[Block, Cursor]] | None = None

    def nest(self, nest: Nest, cursor: Cursor, update: BodyAt | None = None) -> Block:
        """The code for a nest. Inside a register block, `update` generates the addition of one term."""
        if self.shard and nest.loops and nest.loops[0].shards:
            action, *others = nest.loops[0].shards
            nest = replace(nest, loops=(replace(nest.loops[0], shards=tuple(others)), *nest.loops[1:]))
            fill, sharded = self.shard(action, nest, cursor)
            return fill + self.nest(nest, sharded, update)
        if update is None and self._fits_registers(nest):
            return self._register_tiles(nest, cursor)
        if update is None and nest.loops and (space := nest.loops[0].subtotal):
            plain = replace(nest, loops=(replace(nest.loops[0], subtotal=None), *nest.loops[1:]))
            return self._in_write_buffer(plain, cursor, space, is_subtotal=True)
        if nest.loops or nest.segments:
            return walk(nest, cursor, lambda loop, rest, entered: self._inside(loop, rest, entered, update))
        return (update or self._in_memory)(cursor)

    def _register_tiles(self, nest: Nest, cursor: Cursor) -> Block:
        """A microkernel for each extent that the tile can have."""
        tile = [loop for loop in nest.loops if loop.axis not in self.reduced]
        open_axes = [loop.axis for loop in tile if cursor.spans[loop.axis].is_open]
        # An open axis has many remainders, each of which rarely runs. Not unrolling them halves the time to compile.
        rolled = [
            replace(loop, kind="serial", width=1) if loop.kind == "unrolled" and not loop.is_straight_line else loop
            for loop in nest.loops
        ]

        def version(spans: Spans) -> Block:
            is_remainder = any(spans[axis].smallest < cursor.spans[axis].largest for axis in open_axes)
            return self._in_registers(Nest(tuple(rolled)) if is_remainder else nest, replace(cursor, spans=spans))

        return specialise(cursor.spans, tile, version, is_register_tile=True)

    def _inside(self, loop: Loop | None, rest: Nest, cursor: Cursor, update: BodyAt | None) -> Block:
        if loop is None:
            return self.nest(rest, cursor, update)
        self.budget.spend(0 if loop.is_straight_line else LOOP_OPERATIONS, cursor)
        buffers = [action for action in loop.actions if action.name == "buffer_at"]
        if buffers:
            return self.around(
                loop, rest, cursor, lambda staged: self._in_write_buffer(rest, staged, buffers[-1].space)
            )
        return self.around(loop, rest, cursor, lambda staged: self.nest(rest, staged, update))

    def _fits_registers(self, nest: Nest) -> bool:
        """Whether the nest is a register block: it starts with a reduction loop, and updates a fixed set of results."""
        return (
            bool(nest.loops)
            and not nest.segments
            and nest.loops[0].axis in self.reduced
            and any(loop.axis in self.reduced and loop.trips > 1 for loop in nest.loops)
            and all(loop.axis in self.reduced or loop.is_straight_line for loop in nest.loops)
            and not any(action.name == "buffer_at" for loop in nest.loops for action in loop.actions)
            and not any(loop.subtotal for loop in nest.loops[1:])
        )

    @property
    def _reducer(self) -> Reducer:
        assert self.compute.reducer is not None
        return self.compute.reducer

    def _term(self, cursor: Cursor) -> Expr:
        return self._counted(self.resolve(cursor.at(self.compute.value)), cursor)

    def _counted(self, value: Expr, cursor: Cursor) -> Expr:
        self.budget.spend(1 + len(visit.loads(value)) + access.arithmetic_cost(value), cursor)
        return value

    def _is_first(self, cursor: Cursor) -> Expr:
        """The condition that this is the first block of the reduction, or of the current subtotal."""
        spans, origins = cursor.spans, cursor.subtotal_origins
        return build.all_of(build.op("eq", spans[axis].origin, origins.get(axis, 0)) for axis in self.reduced)

    def _is_last(self, cursor: Cursor) -> Expr:
        spans = cursor.spans
        return build.all_of(spans[axis].origin + spans[axis].extent >= axis.extent for axis in self.reduced)

    def _partial_result(self, cursor: Cursor) -> Expr:
        if cursor.write_buffer is not None:
            return cursor.write_buffer.load(cursor.spans)
        buffer, indices = self.partials(cursor)
        return buffer[indices]

    def _running_total(self, cursor: Cursor, at: Cursor, subtotal: Expr) -> Expr:
        """Adds the `subtotal` of the block that began at `cursor` to the partial result of the element `at`."""
        return build.select(
            self._is_first(cursor), subtotal, build.op(self._reducer.value, self._partial_result(at), subtotal)
        )

    def _store_outwards(self, loops: Nest, cursor: Cursor, value: Callable[[Cursor], Expr]) -> Block:
        """Stores a result for each iteration of `loops` in the next level out, with the epilogue if it is complete."""

        def unfinished(at: Cursor) -> Block:
            layout = at.write_buffer
            buffer, indices = self.partials(at) if layout is None else (layout.buffer, layout.indices(at.spans))
            return (Store(buffer, indices, value(at)),)

        def finished(at: Cursor) -> Block:
            epilogue = self._counted(self.resolve(at.at(self.compute.epilogue)), at)
            return (Store(*self.output(at), visit.substitution({self.compute.result: value(at)})(epilogue)),)

        same = self.compute.epilogue is self.compute.result and self.partials is self.output
        last = FALSE if same or cursor.write_buffer is not None else self._is_last(cursor)
        return _lazy_branch(last, lambda: repeat(loops, cursor, finished), lambda: repeat(loops, cursor, unfinished))

    def _flush(self, layout: Layout, loops: Nest, cursor: Cursor, is_subtotal: bool) -> Block:
        """Moves all that the accumulators or a write buffer hold to the next level out."""

        def total(at: Cursor) -> Expr:
            return self._running_total(cursor, at, layout.load(at.spans)) if is_subtotal else layout.load(at.spans)

        return self._store_outwards(loops, cursor, total)

    def _in_memory(self, cursor: Cursor) -> Block:
        """One term without register blocking: loads the partial result, combines, and stores."""
        value = self._term(cursor)
        if self.compute.reducer is not None:
            before = build.select(
                self._is_first(cursor), self._reducer.identity(value.dtype), self._partial_result(cursor)
            )
            value = self._reducer.combine(before, value)
        return self._store_outwards(Nest(), cursor, lambda _: value)

    def _in_registers(self, nest: Nest, cursor: Cursor) -> Block:
        """The microkernel: initialises the accumulators, runs the reduction on them, and stores them."""
        tile = loops_over(self._parallel_axes, nest, cursor.spans)
        if any(loop.reduces_lanes for loop in nest.loops):
            return self._in_lanes(nest, cursor, tile)
        layout = Layout.of("acc", self.compute.value.dtype, "register", tile, cursor.spans)
        identity = self._reducer.identity(layout.buffer.dtype)

        def store(value: Callable[[Cursor], Expr]) -> BodyAt:
            return lambda at: (Store(layout.buffer, layout.indices(at.spans), value(at)),)

        loops, is_subtotal = Nest(tuple(tile)), nest.loops[0].subtotal is not None
        start = _lazy_branch(
            TRUE if is_subtotal else self._is_first(cursor),
            lambda: repeat(loops, cursor, store(lambda _: identity)),
            lambda: repeat(loops, cursor, store(self._partial_result)),
        )
        terms = self.nest(nest, cursor, store(lambda at: self._reducer.combine(layout.load(at.spans), self._term(at))))
        return Allocate(layout.buffer), *start, *terms, *self._flush(layout, loops, cursor, is_subtotal)

    def _in_lanes(self, nest: Nest, cursor: Cursor, tile: Sequence[Loop]) -> Block:
        """A vectorised reduction: each result has a vector of partial results, reduced horizontally at the end."""
        (vector,) = [loop for loop in nest.loops if loop.reduces_lanes]
        vectors = ceil_div(vector.trips, vector.width) if vector.is_straight_line else 1
        results = Layout.of("acc", self.compute.value.dtype, "register", tile, cursor.spans)
        rows = replace(results.buffer, shape=(*results.buffer.shape, vectors * vector.width))
        parts = [Lanes(vector.width) + number * vector.width for number in range(vectors)]
        identity = self._reducer.identity(rows.dtype)

        def start(at: Cursor) -> Block:
            return tuple(Store(rows, (*results.indices(at.spans), part), identity) for part in parts)

        def update(at: Cursor) -> Block:
            lane = next(counter for loop, counter in at.path if loop is vector)
            indices = (*results.indices(at.spans), lane % (vectors * vector.width))
            return (Store(rows, indices, self._reducer.combine(rows[indices], self._term(at))),)

        def total(at: Cursor) -> Expr:
            lanes = reduce(self._reducer.combine, [rows[(*results.indices(at.spans), part)] for part in parts])
            return self._running_total(cursor, at, build.reduce_lanes(self._reducer.value, lanes))

        loops = Nest(tuple(tile))
        return (
            Allocate(rows),
            *repeat(loops, cursor, start),
            *self.nest(nest, cursor, update),
            *self._store_outwards(loops, cursor, total),
        )

    def _in_write_buffer(self, nest: Nest, cursor: Cursor, space: Space, *, is_subtotal: bool = False) -> Block:
        """Runs the nest on a local buffer of results, which is loaded before if need be, and written back after."""
        region = loops_over(self._parallel_axes, nest, cursor.spans)
        layout = Layout.of("results", self.compute.value.dtype, space, region, cursor.spans)
        steps = copy_loops(region, self.lanes)
        if steps and steps[-1].trips in [steps[-1].width * times for times in (2, 4)]:
            steps[-1] = steps[-1].vectorised(steps[-1].width * access.interleaving(self.compute.epilogue))
        copy = Nest(tuple(steps))

        def reload(at: Cursor) -> Block:
            return (Store(layout.buffer, layout.indices(at.spans), self._partial_result(at)),)

        nbytes, inside = layout.nbytes, replace(cursor, write_buffer=layout)
        if is_subtotal:
            inside = replace(inside, subtotal_origins={axis: cursor.spans[axis].origin for axis in self.reduced})
        start = _lazy_branch(
            self._is_first(inside),
            tuple,
            lambda: between_events(EventKind.COPY_IN, nbytes, repeat(copy, cursor, reload)),
        )
        return (
            Allocate(layout.buffer),
            *start,
            *self.nest(nest, inside),
            *between_events(EventKind.COPY_OUT, nbytes, self._flush(layout, copy, cursor, is_subtotal)),
        )

    @property
    def _parallel_axes(self) -> list[Axis]:
        return [axis for axis in self.compute.axes if axis not in self.reduced]


def copy_loops(loops: Sequence[Loop], lanes: int) -> list[Loop]:
    """The same iterations as the loops of a copy: serial, with the last loop of several iterations vectorised."""
    serial = [Loop(loop.name, loop.axis, loop.extent, loop.step) for loop in loops]
    moving = [place for place, loop in enumerate(loops) if loop.trips > 1]
    for place in moving[-1:]:
        last = loops[place]
        serial[place] = last if last.kind == "vector" else serial[place].vectorised(lanes)
    return serial


def _lazy_branch(condition: Expr, then: Callable[[], Block], otherwise: Callable[[], Block]) -> Block:
    """A branch that generates only the arms that can run."""
    return branch(condition, () if condition is FALSE else then(), () if condition is TRUE else otherwise())
