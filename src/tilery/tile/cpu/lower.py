"""Lowers a tile program to structured loop IR.

A grid becomes a parallel loop, and each step that fills or writes a tile becomes a loop nest. A tile that
`materialise` gave no storage is fused: its expression is inlined wherever it is read.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tilery.ir import build, visit
from tilery.ir.compute import access
from tilery.ir.compute.definition import Axis, Compute, Reader, inlining
from tilery.ir.expressions import TRUE, Buffer, Expr, Var
from tilery.ir.statements import (
    Allocate,
    Assign,
    Block,
    Break,
    For,
    Repeat,
    Store,
    between_events,
    branch,
    loop,
)
from tilery.support.events import EventKind
from tilery.support.target import KIB, Target
from tilery.tile.cpu import nests, products, rows, services
from tilery.tile.cpu.materialise import materialise
from tilery.tile.program.analysis import buffers_read, own_jumps
from tilery.tile.program.steps import (
    Argsort,
    Body,
    Branch,
    BreakLoop,
    Check,
    ContinueLoop,
    Declare,
    Define,
    Exit,
    ForLoop,
    Grid,
    Jump,
    Let,
    Multiply,
    PrefetchTile,
    Print,
    Reassign,
    Scan,
    Step,
    TileProgram,
    Update,
    WhileLoop,
    Write,
)

MAX_UNROLL = 16
_STREAMED_ARRAY, _STREAMED_ROW, _MOST_STREAMED_COST = 32 * KIB * KIB, 2 * KIB, 16
"""An array of so many bytes would not stay in cache, so it is written past it."""


@dataclass(frozen=True)
class LoweredTileProgram:
    body: Block
    stored: list[str]
    """For `explain`: each tile that got storage, and why."""


def lower(
    program: TileProgram, target: Target, record: Buffer, sizes: Mapping[Buffer, Var], *, is_traced: bool = False
) -> LoweredTileProgram:
    """`record` is the call's record, to which a failed check reports. With `is_traced`, copies emit trace events.

    `sizes` has the number of elements of each array whose shape is only a bound.
    """
    lowering = _TileLowering(program, target, record, sizes, is_traced)
    body = tuple(statement for grid in program.grids for statement in lowering.grid(grid))
    return LoweredTileProgram(body, lowering.stored)


class _TileLowering:
    def __init__(
        self, program: TileProgram, target: Target, record: Buffer, sizes: Mapping[Buffer, Var], is_traced: bool
    ) -> None:
        self.program, self.target, self._record, self._sizes = program, target, record, sizes
        self.stored: list[str] = []
        self._materialisation = materialise(program, stores_copies=is_traced)
        self._fused_tiles: dict[Buffer, Reader] = {}
        """How to compute an element of each tile that has no storage."""
        self._labels: dict[type[Jump], Var] = {}
        """What each kind of jump leaves, at the step that is being lowered."""

    def grid(self, grid: Grid) -> Block:
        self._labels = {Exit: Var("block")}
        return loop(grid.block, grid.count, self._left_by(Exit, grid.body), "parallel")

    def _left_by(self, jump: type[Jump], body: Body) -> Block:
        """The body, wrapped in a `Repeat` only so that a `Break` can leave it."""
        return (Repeat(self._labels[jump], self._body(body if _always_jumps(body) else (*body, jump()))),)

    def _body(self, body: Body) -> Block:
        return tuple(statement for step in body for statement in self._step(step))

    def _step(self, step: Step) -> Block:
        match step:
            case Let(variable, value) | Reassign(variable, value):
                return (Assign(variable, self.inlined(value)),)
            case Define():
                return self._define(step)
            case Declare(tile):
                self.stored.append(f"{tile}: it is {'carried' if tile.role == 'merge' else 'an accumulator'}")
                return (Allocate(tile.buffer),)
            case Update(variable, compute):
                return self.fill(variable, self._fused(compute))
            case Multiply():
                return products.multiply(step, self, self._sizes)
            case Scan():
                sources = [self._fused(Compute.reading(each)) for each in step.sources]
                return self._versions(
                    [each.value for each in sources],
                    lambda rewrite: rows.scan(step, [each.rewritten(rewrite) for each in sources], self.target),
                )
            case Argsort():
                source = self._fused(Compute.reading(step.source))
                return self._versions(
                    [source.value], lambda rewrite: rows.argsort(step, source.rewritten(rewrite), self.target)
                )
            case Write():
                return between_events(EventKind.COPY_OUT, self._bytes_of(step), self._write(step))
            case PrefetchTile():
                return services.prefetch(step)
            case Print():
                return self._print(step)
            case ForLoop() | WhileLoop():
                return self._loop(step)
            case Branch(condition, then, otherwise):
                return branch(condition, self._body(then), self._body(otherwise))
            case Check():
                return services.check(step, self._record, self._labels[Exit])
            case Exit() | BreakLoop() | ContinueLoop():
                return (Break(self._labels[type(step)]),)

    def _loop(self, step: ForLoop | WhileLoop) -> Block:
        outer, jumps, label = (
            self._labels,
            own_jumps(step.body),
            Var("while" if isinstance(step, WhileLoop) else "for"),
        )
        header = self._body(step.header) if isinstance(step, WhileLoop) else ()
        self._labels = outer | {BreakLoop: label, ContinueLoop: Var("iteration")}
        body = self._left_by(ContinueLoop, step.body) if ContinueLoop in jumps else self._body(step.body)
        self._labels = outer
        if isinstance(step, WhileLoop):
            return (Repeat(label, header + branch(step.condition, (), (Break(label),)) + body),)
        counted = self._for_loop(step, body)
        return (Repeat(label, (*counted, Break(label))),) if BreakLoop in jumps else counted

    def _for_loop(self, step: ForLoop, body: Block) -> Block:
        """Only a loop around straight-line code is unrolled."""
        is_straight = not any(isinstance(each, For) and each.kind == "serial" for each in visit.statements(body))
        factor = min(step.unroll_factor, MAX_UNROLL) if is_straight else 1
        return loop(step.counter, step.count, body, "unrolled" if factor > 1 else "serial", factor)

    def inlined(self, value: Expr) -> Expr:
        """The expression with each load from a fused tile replaced by that element's own expression."""
        fused = self._fused_tiles
        return inlining({each: fused[each] for each in value.reads if isinstance(each, Buffer) and each in fused})(
            value
        )

    def _fused(self, compute: Compute) -> Compute:
        return compute.rewritten(self.inlined)

    def _define(self, step: Define) -> Block:
        buffer = step.tile.buffer
        if buffer in self._materialisation.unused:
            return ()
        compute = self._fused(step.compute)
        if buffer not in self._materialisation.reasons:
            self._fused_tiles[buffer] = compute.element
            return ()
        self.stored.append(f"{step.tile}: {self._materialisation.reasons[buffer]}")
        fill = self.fill(buffer, compute)
        return Allocate(buffer), *(
            between_events(EventKind.COPY_IN, buffer.nbytes, fill) if step.tile.is_transfer else fill
        )

    def _versions(self, roots: Sequence[Expr], generate: Callable[[visit.Rewrite], Block]) -> Block:
        """Loop versioning: if the tiles lie wholly inside their tensors, the nest runs without masks or strides."""
        used = frozenset().union(*(root.reads for root in roots))
        full: dict[Var, Expr] = {edge: build.index(edge.high) for edge in self.program.edge_counts if edge in used}
        dense = {stride: build.index(1) for stride in self.program.inner_strides if stride in used}

        def either(likely: dict[Var, Expr], otherwise: Callable[[], Block]) -> Block:
            holds = build.all_of(build.op("eq", scalar, value) for scalar, value in likely.items())
            return branch(holds, generate(visit.substitution(likely)), otherwise() if likely else ())

        as_it_is = partial(generate, lambda value: value)
        return either(full | dense, partial(either, dense, as_it_is) if full and dense else as_it_is)

    def fill(self, buffer: Buffer, compute: Compute, indices: Sequence[Expr] = (), span: int = 0) -> Block:
        """The nest that stores each element of `compute` in the buffer, at `indices` if those are given."""

        def generate(rewrite: visit.Rewrite) -> Block:
            version = compute.rewritten(rewrite)
            if version.reducer is not None:
                return nests.reduction(version, buffer, self.target)
            store = Store(buffer, tuple(indices or version.output_indices), version.finished(version.value))
            return nests.stores(
                version.axes, [build.index(axis.extent) for axis in version.axes], store, self.target, span
            )

        return self._versions([compute.value], generate)

    @staticmethod
    def _bytes_of(write: Write) -> Expr:
        total = build.index(write.buffer.dtype.size)
        for count in write.counts:
            total *= count
        return total

    def _write(self, write: Write) -> Block:
        offset, value, mask = map(self.inlined, (write.offset, write.value, write.mask))
        if write.atomic is not None:
            expected = None if write.expected is None else self.inlined(write.expected)
            return self._atomic_write(replace(write, value=value, expected=expected))

        def generate(rewrite: visit.Rewrite) -> Block:
            store = Store(write.buffer, (rewrite(offset),), rewrite(value), rewrite(mask))
            counts = list(map(rewrite, write.counts))
            usual = nests.stores(write.axes, counts, store, self.target)
            if not self._may_stream(store, write.axes, counts):
                return usual
            streamed = nests.stores(
                write.axes, counts, replace(store, value=build.op("streamed", store.value)), self.target
            )
            return branch(self._sizes[write.buffer] >= _STREAMED_ARRAY // write.buffer.dtype.size, streamed, usual)

        return self._versions([offset, value, mask, *write.counts], generate)

    def _may_stream(self, store: Store, axes: Sequence[Axis], counts: Sequence[Expr]) -> bool:
        """Whether it waits for memory, and fills long rows of an array that the kernel never reads."""
        array, is_whole = store.buffer, store.mask is TRUE and all(count.low == count.high for count in counts)
        if not (axes and is_whole and array in self._sizes and array.space == "global" and array.dtype.size >= 4):
            return False
        is_long = access.stride(store.indices[0], axes[-1]) == 1 and counts[-1].low * array.dtype.size >= _STREAMED_ROW
        is_read = any(array in buffers_read(step) for step in self.program.steps)
        return is_long and not is_read and access.arithmetic_cost(store.value) <= _MOST_STREAMED_COST

    def _atomic_write(self, write: Write) -> Block:
        before: Block = ()
        if write.previous is not None:
            before = self.fill(write.previous, Compute.of(write.axes, build.const(0, write.buffer.dtype)))
        if write.axes and access.arithmetic_cost(write.value) > 2:  # the locks are held for the update alone
            staged = Buffer("update", write.value.dtype, tuple(axis.extent for axis in write.axes), "local")
            before += (Allocate(staged), *self.fill(staged, Compute.of(write.axes, write.value)))
            write = replace(write, value=staged[write.axes])

        def generate(rewrite: visit.Rewrite) -> Block:
            counts, offset, value = tuple(map(rewrite, write.counts)), rewrite(write.offset), rewrite(write.value)
            return rows.atomic_write(replace(write, counts=counts, offset=offset, value=value), self.target)

        return before + self._versions([write.offset, write.value, *write.counts], generate)

    def _print(self, step: Print) -> Block:
        block: Block = ()
        for part in step.parts:
            if isinstance(part, Compute):
                shown = Buffer("shown", part.dtype, part.shape, "local")
                block += (Allocate(shown), *self.fill(shown, self._fused(part)), services.print_value(shown))
        return block + services.print_line(step)


def _always_jumps(body: Body) -> bool:
    match body[-1:]:
        case [Branch(_, then, otherwise)]:
            return _always_jumps(then) and _always_jumps(otherwise)
    return any(isinstance(step, Jump) for step in body[-1:])
