"""What liveness and fusion need to know about each step: where it stands, and what it reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tilery.ir import visit
from tilery.ir.compute.definition import Axis, Compute
from tilery.ir.expressions import Buffer, Expr, Load, Var
from tilery.tile.program.steps import (
    Argsort,
    Body,
    Branch,
    Define,
    ForLoop,
    Jump,
    Let,
    Multiply,
    Print,
    Reassign,
    Scan,
    Step,
    TileProgram,
    Update,
    WhileLoop,
    Write,
    bodies_of,
)


@dataclass(frozen=True, eq=False)
class ProgramPoint:
    """A step with its position in the program's text, as live intervals are numbered in linear scan."""

    step: Step
    position: int
    loops: tuple[ProgramPoint, ...]
    """The loops around it, the outermost first."""
    inside: list[int] = field(default_factory=list)
    """For a loop, the positions of the steps in it."""

    def keeps_alive_until(self, definition: ProgramPoint) -> int:
        """The last position at which a value from `definition` is live because this step reads it.

        If the step is in a loop and the definition is not, later iterations read it too, so that is the loop's end.
        """
        deeper = self.loops[len(definition.loops) :]
        return deeper[0].inside[-1] if deeper else self.position


def program_points(program: TileProgram) -> list[ProgramPoint]:
    found: list[ProgramPoint] = []

    def number(body: Body, loops: tuple[ProgramPoint, ...]) -> None:
        for step in body:
            found.append(point := ProgramPoint(step, len(found), loops))
            for loop in loops:
                loop.inside.append(point.position)
            for inner in bodies_of(step):
                number(inner, (*loops, point) if isinstance(step, ForLoop | WhileLoop) else loops)

    for grid in program.grids:
        number(grid.body, ())
    return found


def iteration_spaces(step: Step) -> Iterator[tuple[Sequence[Axis], tuple[Expr, ...]]]:
    """Each set of axes over which the step loads from tiles or memory, with the expressions that it evaluates there."""
    computes: list[Compute] = []
    match step:
        case Define() | Update():
            computes = [step.compute]
        case Multiply():
            computes = [Compute.reading(buffer) for buffer in (step.left, step.right, step.addend) if buffer]
        case Scan():
            computes = list(map(Compute.reading, step.sources))
        case Argsort():
            computes = [Compute.reading(step.source)]
        case Print():
            computes = [part for part in step.parts if isinstance(part, Compute)]
        case Write():
            yield step.axes, (step.offset, step.value, step.mask, *([] if step.expected is None else [step.expected]))
        case Let() | Reassign():
            yield (), (step.value,)
    for compute in computes:
        yield compute.axes, (compute.value, compute.epilogue)


def buffers_read(step: Step) -> set[Buffer]:
    """The tiles and arrays that the step itself loads from, not the steps in its bodies."""
    return {load.buffer for _, roots in iteration_spaces(step) for load in visit.loads(*roots)}


def everything_read(step: Step) -> set[Buffer | Var]:
    """The scalars, tiles and arrays in the step's own expressions."""
    read: set[Buffer | Var] = set()
    for name, value in vars(step).items():
        for part in value if isinstance(value, tuple) else () if name == "variable" else (value,):
            roots = (part.value, part.epilogue) if isinstance(part, Compute) else (part,)
            read.update(*(root.reads for root in roots if isinstance(root, Expr)))
    return read


def variables_assigned(step: Step) -> tuple[Buffer, ...]:
    """The tile variables that the step itself gives a value."""
    match step:
        case Update() | Multiply() | Argsort():
            return (step.variable,)
        case Scan():
            return step.variables
        case Write() if step.previous is not None:
            return (step.previous,)
    return ()


def readers_of(steps: Sequence[Step]) -> dict[Buffer, list[Step]]:
    """The steps that load from each tile or array."""
    readers: dict[Buffer, list[Step]] = defaultdict(list)
    for step in steps:
        for buffer in buffers_read(step):
            readers[buffer].append(step)
    return readers


def own_jumps(body: Body) -> set[type]:
    """The kinds of jump in a loop's body, outside the loops within it."""
    arms = [arm for step in body if isinstance(step, Branch) for arm in (step.then, step.otherwise)]
    return {type(step) for step in body if isinstance(step, Jump)}.union(*map(own_jumps, arms))


def loads_in(steps: Sequence[Step]) -> list[Load]:
    """Those of the steps' own expressions, in order."""
    return [load for step in steps for _, roots in iteration_spaces(step) for load in visit.loads(*roots)]
