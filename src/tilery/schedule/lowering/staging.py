"""Packing and producer fusion: stages what a loop reads of an input in a contiguous buffer.

Before:  for k: for j: for k1: for j1: use(B[k + k1, j + j1])
After:   for k: packed[j, k1, j1] = B[k + k1, j + j1] for all j, k1, j1;  for j: for k1: for j1: use(packed[j, k1, j1])

The buffer is laid out in the order of the loops that read it, as in Goto and van de Geijn's matrix product. A fused
producer differs only in that its elements are computed rather than copied. The code that fills the buffer is itself a
small computation, lowered like a kernel.

Where an index adds several loops, as a convolution's h + r does, loop order would repeat elements as im2col does. The
buffer is then a window instead: the bounding box of what is read, in the input's own order.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilery.graph.conditions import assume
from tilery.graph.fused_kernel import FusedKernel
from tilery.ir import build, linear, polynomial, visit
from tilery.ir.compute import access
from tilery.ir.compute.definition import Axis, Compute, guarded
from tilery.ir.compute.narrowest_form import NIBBLES_PER_WORD, is_narrow
from tilery.ir.expressions import TRUE, Buffer, Expr, Load, Op, Size, is_open
from tilery.ir.hints import estimate
from tilery.ir.statements import Block, between_events
from tilery.schedule.lowering.accumulators import ComputeLowering, copy_loops
from tilery.schedule.lowering.cursor import CodeSizeBudget, Cursor, StagedRead
from tilery.schedule.lowering.layout import Layout, loops_over
from tilery.schedule.lowering.tails import Span, Spans, whole_spans
from tilery.schedule.nest.tree import Loop, Nest, is_unbounded
from tilery.schedule.plan import Directive
from tilery.support.dtypes import INDEX
from tilery.support.events import EventKind

_PARALLEL_COPY_ELEMENTS = 8192
"""A copy outside the parallel loops is itself parallelised if it has this many elements."""


@dataclass(frozen=True)
class Stager:
    """Generates the staging of one kernel's inputs."""

    kernel: FusedKernel
    budget: CodeSizeBudget
    lanes: int

    def reads(self, operand: int) -> list[Expr]:
        """The expressions to stage for an input: each load, with its widening cast if nothing else uses the load."""
        nodes = visit.subexpressions(self.kernel.compute.value, self.kernel.compute.epilogue)
        reads: list[Expr] = []
        for load in self.kernel.accesses(operand):
            first, *others = [node for node in nodes if load in node.operands] or [load]
            widens = isinstance(first, Op) and first.name == "cast" and first.dtype.size > load.dtype.size
            reads.append(first if widens and not others and first.dtype is not INDEX else load)
        return reads

    def stage(self, read: Expr, directive: Directive, nest: Nest, cursor: Cursor) -> tuple[Block, StagedRead]:
        """The code that fills a buffer with what `nest` reads, and the redirected read."""
        load = load_of(read)
        moving = [axis for axis, span in cursor.spans.items() if axis in load.reads and span.largest > 1]
        outer = cursor.staged.get(read)
        slides = access.slides(load, moving)
        if slides and _has_a_box(load) and (outer is None or outer.by_indices is not None):
            return self._window(read, load, directive, nest, cursor)
        axes = [axis for axis in cursor.spans if axis in load.reads]
        loops = loops_over(axes, nest, cursor.spans)
        layout = self._layout(read, load, directive, loops, cursor.spans)
        content = Compute.of(axes, read) if outer else self.content(axes, read, load, load.indices, load.mask)
        is_widening = outer is not None and is_narrow(self.kernel.resolve(read))
        fill = self.fill(layout, content, loops, nest, cursor, _widening_order if is_widening else None)
        return fill, StagedRead(layout.buffer, layout.load)

    def _window(
        self, read: Expr, load: Load, directive: Directive, nest: Nest, cursor: Cursor
    ) -> tuple[Block, StagedRead]:
        windows = [index_range(index, cursor.spans) for index in load.indices]
        # Pixels of a few channels are copied as one row, since each would fill only a little of a vector.
        channels = self._short_run(windows)
        box = list(windows)
        if channels:
            pixels = box[-2]
            box[-2:] = [Span.of(pixels.origins, pixels.extent * channels, [each * channels for each in pixels.sizes])]
        axes = [Axis(f"{load.buffer.name}{place}", span.reach) for place, span in enumerate(box)]
        spans = {axis: replace(span, origins=(build.index(0),)) for axis, span in zip(axes, box, strict=True)}
        loops = [Loop.over(axis) for axis in axes]
        layout = self._layout(read, load, directive, loops, spans)

        def by_indices(indices: Sequence[Expr]) -> Expr:
            places = [index - span.origin for index, span in zip(indices, windows, strict=True)]
            if channels:
                places[-2:] = [places[-2] * channels + places[-1]]
            return layout.buffer[tuple(place for place, span in zip(places, box, strict=True) if span.largest > 1)]

        places = [*axes[:-1], axes[-1] // channels, axes[-1] % channels] if channels else axes
        indices = tuple(span.origin + place for place, span in zip(places, windows, strict=True))
        fill = self.fill(layout, self.window_content(axes, read, indices, cursor), loops, nest, cursor.over(spans))
        return fill, StagedRead.window(layout.buffer, load, by_indices)

    def _short_run(self, windows: Sequence[Span]) -> int | None:
        """The extent of a window's last axis, if that is fixed and under half a vector, and the one before is long."""
        if len(windows) < 2 or any(span.is_open for span in windows[-2:]):
            return None
        pixels, channels = windows[-2:]
        is_short = 1 < channels.smallest == channels.largest < self.lanes // 2
        return channels.largest if is_short and pixels.smallest >= self.lanes else None

    def window_content(
        self, axes: list[Axis], read: Expr, indices: Sequence[Expr], cursor: Cursor, wanted: Expr = TRUE
    ) -> Compute:
        """The input's elements at `indices`, or 0 where not `wanted`. It reads an enclosing window if there is one."""
        if (outer := cursor.staged.get(read)) and outer.by_indices:
            return Compute.of(axes, guarded(outer.by_indices(tuple(indices)), wanted))
        load = load_of(read)
        mask = build.all_of(  # a masked load is masked exactly where it leaves its tensor
            build.within([index], [size])
            for index, own, size in zip(indices, load.indices, load.buffer.shape, strict=True)
            if build.within([own], [size]) is not TRUE
        )
        return self.content(axes, read, load, indices, mask & wanted)

    def _layout(self, read: Expr, load: Load, directive: Directive, loops: Sequence[Loop], spans: Spans) -> Layout:
        name = f"{load.buffer.name}_{'packed' if directive.name == 'pack_at' else 'slice'}"
        return Layout.of(name, read.dtype, directive.space, loops, spans, spread=directive.arguments.get("pad", False))

    def content(self, axes: list[Axis], read: Expr, load: Load, indices: Sequence[Expr], mask: Expr) -> Compute:
        """The computation of the input's elements at `indices`, straight from its tensor or producer."""
        source = self.kernel.sources[self.kernel.operands.index(load.buffer)]
        if source.reducer is None:
            return Compute.of(axes, build.cast(build.load(load.buffer, indices, mask), read.dtype))
        placed = source.rewritten(source.placed_at(indices))
        value = placed.value if mask is TRUE else visit.masked(placed.value, mask)
        epilogue = build.cast(guarded(placed.epilogue, mask), read.dtype)
        return replace(placed, axes=(*axes, *source.reduction_axes), value=value, epilogue=epilogue)

    def fill(
        self,
        layout: Layout,
        content: Compute,
        loops: Sequence[Loop],
        nest: Nest,
        cursor: Cursor,
        ordering: Callable[[list[Loop], Expr, Sequence[Axis]], list[Loop]] | None = None,
    ) -> Block:
        """The loops that compute `content` into the buffer."""
        reduced = [axis for axis in content.axes if axis not in cursor.spans]
        for axis in reduced:
            assume(build.index(axis.extent) > 0 if is_open(axis.extent) else TRUE)
        if any(axis.extent == 0 for axis in reduced):
            content, reduced = content.of_nothing([axis for axis in content.axes if axis not in reduced]), []
        order = (ordering or _copy_order)(copy_loops(loops, self.lanes), self.kernel.resolve(content.value), reduced)
        if (
            not cursor.running
            and any(loop.is_threaded for loop in nest.all_loops())
            and estimate(layout.buffer.elements) >= _PARALLEL_COPY_ELEMENTS
        ):
            first = next(place for place, loop in enumerate(order) if loop.trips > 1)
            if order[first].kind == "serial" and order[first].axis not in reduced:
                order[first] = replace(order[first], kind="parallel")

        def place(at: Cursor) -> tuple[Buffer, tuple[Expr, ...]]:
            return layout.buffer, layout.indices(at.spans)

        spans = {**cursor.spans, **whole_spans(reduced)}
        lowering = ComputeLowering(content, reduced, place, place, self.kernel.resolve, self.budget, self.lanes)
        copy = lowering.nest(Nest(tuple(order)), replace(cursor, spans=spans, write_buffer=None))
        return between_events(EventKind.COPY_IN, layout.nbytes, copy)


def _has_a_box(load: Load) -> bool:
    """Whether the bounds of its indices are useful: none comes from data, or may run over all of an open size."""
    terms = [term for index in load.indices for term, _ in linear.terms_of(index)[0]]
    others = [term for term in terms if not isinstance(term, Axis) and not polynomial.is_size(term)]
    return len(visit.loads(load)) == 1 and not any(is_unbounded(term.high - term.low) for term in others)


def load_of(read: Expr) -> Load:
    """The load of the input itself in a staged expression. Any other loads compute its indices."""
    return visit.loads(read)[-1]


def index_range(index: Expr, spans: Spans) -> Span:
    """Bounds inference: the range of values that an index takes while its axes run over their spans."""
    terms, constant = linear.terms_of(index)
    offsets = {axis: build.counter(axis.name, span.extent) for axis, span in spans.items() if span.largest > 1}
    anywhere = visit.substitution({axis: span.origin + offsets.get(axis, 0) for axis, span in spans.items()})
    origin, extent, sizes = build.index(constant), build.index(1), {1}
    reach: Size = 1
    largest, takes_any_size = 1, False
    for term, factor in terms:
        if isinstance(term, Axis):
            span = spans[term]
        elif (value := anywhere(term)).reads.isdisjoint(offsets.values()):
            span = Span.of((value,), build.index(1), [1])
        else:
            span = replace(Span.whole(term.high - term.low + 1), origins=(build.index(term.low),))
        origin += factor * (span.origin if factor > 0 else span.origin + span.extent - 1)
        extent += abs(factor) * (span.extent - 1)
        reach, largest = reach + abs(factor) * (span.reach - 1), largest + abs(factor) * (span.largest - 1)
        if not (takes_any_size := takes_any_size or span.is_open):
            sizes = {size + abs(factor) * (more - 1) for size, more in itertools.product(sizes, span.sizes)}
    return Span.of((origin,), extent, range(1, largest + 1) if takes_any_size else sizes).bounded_by(reach)


def _widening_order(loops: list[Loop], value: Expr, reduced: Sequence[Axis]) -> list[Loop]:
    """Pre-packed weights are in the buffer's order already. Unrolling shares the loads of words and scales."""
    steps = [loop for loop in loops if loop.axis.reduces and loop.step == 1][-1:]
    return [replace(loop, kind="unrolled", width=NIBBLES_PER_WORD) if loop in steps else loop for loop in loops]


def _copy_order(loops: list[Loop], value: Expr, reduced: Sequence[Axis]) -> list[Loop]:
    """Orders a copy's loops to read the source sequentially and write whole vectors.

    If the source is contiguous along another axis than the buffer, it goes in square blocks, which a later pass
    transposes in registers.
    """
    reductions = [Loop.over(axis) for axis in reduced]
    steps = {loop.axis: max((abs(step or 0) for step in access.strides(value, loop.axis)), default=0) for loop in loops}
    vector = next((loop for loop in loops if loop.kind == "vector"), None)
    if vector is None:
        return loops + reductions
    outer = [loop for loop in loops if loop is not vector]
    outer.sort(key=lambda loop: -steps[loop.axis] * loop.step)
    across = next((loop for loop in outer if steps[loop.axis] == 1 == loop.step and loop.trips >= vector.width), None)
    if not reductions and (across is None or steps[vector.axis] == 1):
        return [*outer, vector]
    span = vector.width * (4 if reductions else 1)
    chunks = Loop(vector.name, vector.axis, vector.extent, span)
    part = replace(vector, extent=min(span, vector.extent))
    if across is None or reductions:
        return [*outer, chunks, *reductions, part]
    outer.remove(across)
    return [*outer, chunks, replace(across, kind="unrolled", width=vector.width), part]
