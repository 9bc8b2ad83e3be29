"""Forward substitution of tiles into their readers, and dead code elimination.

Before:  a = [x[i] for i in tile(64)];  b = [a[i + 32] for i in tile(32)]
After:   b = [x[i + 32] for i in tile(32)]

A Triton tensor is spread over a block's threads, so slicing one goes through shared memory. Computing the slice anew is
cheaper, if it needs only a little arithmetic on memory that the kernel never writes.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from tilery.ir import visit
from tilery.ir.compute.definition import Axis, Compute, guarded
from tilery.ir.expressions import Buffer, Const, Expr, Load, Var
from tilery.tile.gpu.layout import aligned_axes, is_reshape
from tilery.tile.program.analysis import buffers_read, everything_read, variables_assigned
from tilery.tile.program.steps import (
    Declare,
    Define,
    Let,
    PrefetchTile,
    Reassign,
    Step,
    TileProgram,
    Update,
    Write,
)

_MAX_RECOMPUTED = 16
"""The most tiles that are computed anew for one read."""
_MAX_DEPTH = 24


def forwarded(program: TileProgram, changing: Collection[Buffer]) -> TileProgram:
    """`changing` are the arrays whose contents may change while the kernel runs."""
    return _without_dead_steps(program.rewritten(_Forwarding(program, changing).step))


class _Forwarding:
    def __init__(self, program: TileProgram, changing: Collection[Buffer]) -> None:
        steps = program.steps
        self._mutable: set[Buffer | Var] = {*changing, *(each.variable for each in steps if isinstance(each, Reassign))}
        self._mutable.update(*map(variables_assigned, steps))
        self._tiles = {step.tile.buffer for step in steps if isinstance(step, Define | Declare)}
        self._readers = Counter(buffer for step in steps for buffer in buffers_read(step))
        self._constants: dict[Expr, Expr] = {}
        self._stable: dict[Buffer, Define] = {}
        """The elementwise tiles that would come out the same at any later step."""
        self._costs: dict[Buffer, int] = {}
        """For those of them that need no other kind of tile: how many tiles it takes to compute one anew."""

    def step(self, step: Step) -> Step:
        match step:
            case Let(variable, Const() as value) if variable not in self._mutable:
                self._constants[variable] = value
            case Let(_, value) | Reassign(_, value):
                return replace(step, value=self._substituted(value, (), step))
            case Update():
                return replace(step, compute=self._compute(step.compute, step))
            case Define():
                return self._noted(replace(step, compute=self._compute(step.compute, step)))
            case Write():
                fields = {"offset": step.offset, "value": step.value, "mask": step.mask, "expected": step.expected}
                new = {name: self._substituted(old, step.axes, step) for name, old in fields.items() if old is not None}
                return replace(step, **new)  # type: ignore[arg-type]
        return step

    def _compute(self, compute: Compute, step: Step) -> Compute:
        return compute.rewritten(lambda value: self._substituted(value, compute.axes, step))

    def _noted(self, step: Define) -> Define:
        compute, buffer = step.compute, step.tile.buffer
        if compute.reducer is None and self._mutable.isdisjoint(compute.value.reads | compute.epilogue.reads):
            self._stable[buffer] = step
            sources = [load.buffer for load in compute.loads if load.buffer in self._tiles]
            cost = 1 + sum(self._costs.get(source, _MAX_RECOMPUTED) for source in sources)
            if cost <= _MAX_RECOMPUTED:
                self._costs[buffer] = cost
        return step

    def _substituted(self, value: Expr, axes: Sequence[Axis], reader: Step) -> Expr:
        def rule(node: Expr) -> Expr:
            if not isinstance(node, Load) or (source := self._stable.get(node.buffer)) is None:
                return self._constants.get(node, node)
            is_free = aligned_axes(node, axes) is not None or is_reshape(node, axes)
            if self._is_view(source) or (self._is_temporary(source, reader) if is_free else node.buffer in self._costs):
                return self._substituted(guarded(source.compute.element(node.indices), node.mask), axes, reader)
            return node

        return visit.Rewriter(rule)(value)

    def _is_view(self, step: Define) -> bool:
        value = step.compute.finished(step.compute.value)
        return isinstance(value, Load) and value.buffer in self._tiles and len(step.compute.loads) == 1

    def _is_temporary(self, step: Define, reader: Step) -> bool:
        """Whether it is part of a longer formula on one line, which reads better as one."""
        is_on_its_line = isinstance(reader, Define) and _line_of(reader) == _line_of(step) is not None
        is_small = step.compute.value.depth < _MAX_DEPTH and self._tiles.issuperset(step.compute.buffers)
        return is_on_its_line and is_small and self._readers[step.tile.buffer] == 1


def _line_of(step: Define) -> tuple[str, int] | None:
    return None if step.tile.line is None else (step.tile.line.file, step.tile.line.number)


def live_values(steps: Sequence[Step]) -> set[Buffer | Var]:
    """The scalars, tiles and arrays that the steps' effects depend on. A scalar that is reassigned counts as one."""
    live: set[Buffer | Var] = {step.variable for step in steps if isinstance(step, Reassign)}
    for step in reversed(steps):
        if _is_needed(step, live):
            live |= everything_read(step) | buffers_read(step)
    return live


def _is_needed(step: Step, live: Collection[Buffer | Var]) -> bool:
    if isinstance(step, Define | Let):
        return (step.tile.buffer if isinstance(step, Define) else step.variable) in live
    return not isinstance(step, PrefetchTile)  # Triton pipelines loads itself


def _without_dead_steps(program: TileProgram) -> TileProgram:
    live = live_values(program.steps)
    return program.rewritten(lambda step: step if _is_needed(step, live) else None)
