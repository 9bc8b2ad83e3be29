"""The tile program: what a kernel does, in whole tiles, before anything is fused or given storage.

    TileProgram = parameters, Grid, ...                  the grids run one after another
    Grid = Grid(block, count, Body)                      `count` independent blocks, in any order
    Body = Step, ...

    Step = Let(Var, Expr) | Reassign(Var, Expr)          scalars
         | Define(Tile, Compute)                         an immutable tile, as a function of earlier ones
         | Declare(Tile)                                 a tile variable: an accumulator, or a phi
         | Update(variable, Compute) | Multiply(variable, left, right, addend)
         | Scan(variables, sources, axis, formula) | Argsort(variable, source, descending)
         | Write(Buffer, axes, counts, offset, value, mask, atomic)      to global memory
         | PrefetchTile(Buffer, start, shape, strides) | Print(part, ...)
         | ForLoop(counter, count, Body, unroll_factor) | WhileLoop(Body, condition, Body)
         | Branch(condition, Body, Body) | BreakLoop() | ContinueLoop()
         | Check(condition, failure, values) | Exit()    both end the running block; a check only if it fails

Scalars are IR expressions. A tile is named by a `Buffer`, which need not ever exist in memory, and global memory is
read by loads in a `Compute` or a `Let`. A step sees tiles and memory as they are when it runs. What a step introduces
is in scope until the end of its body. Counts, conditions and the other operands of control flow load nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeAlias

from tilery.ir import build, visit
from tilery.ir.compute.definition import Axis, Compute, Reducer, axes_over
from tilery.ir.expressions import TRUE, Buffer, Expr, Var
from tilery.support.dtypes import BOOL, INT32, DType, integer_like
from tilery.support.events import Failure
from tilery.tile.program.lines import Line
from tilery.tile.program.locations import TensorLocation

Role: TypeAlias = Literal["value", "copy", "move", "transpose", "view", "merge"]
"""Why a tile exists. A move is a copy that the language inserted, to bring an operand into the right memory. A view
takes no room on a chip, but keeps what it reads alive. A merge is a variable that holds a name's value where paths of
control flow meet, as a phi does in SSA."""

MAX_BLOCKS = (1 << 31) - 1
ATOMICS = ("add", "mul", "max", "min", "and", "or", "xor", "exchange")


@dataclass(frozen=True, eq=False)
class Tile:
    buffer: Buffer
    location: TensorLocation
    role: Role
    line: Line | None

    @property
    def is_transfer(self) -> bool:
        return self.role in ("copy", "move")

    def __str__(self) -> str:
        return f"{self.buffer.dtype}{list(self.buffer.shape)}" + (f" from {self.line}" if self.line else "")


@dataclass(frozen=True, eq=False)
class Let:
    """Introduces a scalar."""

    variable: Var
    value: Expr


@dataclass(frozen=True, eq=False)
class Reassign:
    """Changes a scalar that a `Let` introduced, to carry a value around a loop or out of a branch."""

    variable: Var
    value: Expr


@dataclass(frozen=True, eq=False)
class Define:
    """Introduces a tile that never changes."""

    tile: Tile
    compute: Compute


@dataclass(frozen=True, eq=False)
class Declare:
    """Introduces a tile variable, which has no value until a step assigns it."""

    tile: Tile


@dataclass(frozen=True, eq=False)
class Update:
    """Replaces all of a tile variable. The computation may read its old value."""

    variable: Buffer
    compute: Compute


@dataclass(frozen=True, eq=False)
class Multiply:
    """variable = left @ right + addend, where the addend is a row, the variable itself, or nothing."""

    variable: Buffer
    left: Buffer
    right: Buffer
    addend: Buffer | None
    allows_tf32: bool = False
    """Whether a GPU may round float32 operands to ten bits of fraction."""

    @property
    def compute(self) -> Compute:
        (i, j), k = axes_over(self.variable.shape), Axis("k", self.left.shape[1], reduces=True)
        dtype, addend = self.variable.dtype, self.addend

        def finish(total: Expr) -> Expr:
            return total if addend is None else total + build.cast(addend[(i, j)[-len(addend.shape) :]], dtype)

        term = build.cast(self.left[i, k], dtype) * build.cast(self.right[k, j], dtype)
        return Compute.of((i, j, k), term, Reducer.SUM, finish)


def product_dtype(operands: DType) -> DType:
    """The dtype in which a `Multiply` accumulates."""
    return INT32 if not operands.is_float and operands.size < 4 else operands.arithmetic


@dataclass(frozen=True, eq=False)
class Scan:
    """An inclusive scan of some tiles together: along the axis, each result combines the one before it with the source.

    `combined` is that formula, in terms of the variables `earlier` and `later`. It is taken to be associative.
    """

    variables: tuple[Buffer, ...]
    sources: tuple[Buffer, ...]
    axis: int
    earlier: tuple[Var, ...]
    later: tuple[Var, ...]
    combined: tuple[Expr, ...]

    def combine(self, earlier: Sequence[Expr], later: Sequence[Expr]) -> list[Expr]:
        operands = dict(zip((*self.earlier, *self.later), (*earlier, *later), strict=True))
        return list(map(visit.substitution(operands), self.combined))


@dataclass(frozen=True, eq=False)
class Argsort:
    """The positions that sort each row of the source stably, NaN being the largest; as many as the variable holds."""

    variable: Buffer
    source: Buffer
    descending: bool


@dataclass(frozen=True, eq=False)
class Write:
    """buffer[offset] = value in global memory, wherever each axis is below its count and the mask holds."""

    buffer: Buffer
    axes: tuple[Axis, ...]
    counts: tuple[Expr, ...]
    offset: Expr
    value: Expr
    mask: Expr = TRUE
    atomic: str | None = None
    """For an atomic write, which of `ATOMICS` joins the value to the one in memory. For a CPU its offset is affine."""
    expected: Expr | None = None
    """If given, an atomic write changes only an element that has these bits: compare-and-swap."""
    previous: Buffer | None = None
    """A tile variable that gets what an atomic write found in memory, and 0 where it wrote nothing."""
    scattered_axes: int = 0
    """Along this many leading axes the offset comes from data. Of the elements that share one, the last is written."""

    @property
    def inside(self) -> Expr:
        return build.all_of(map(Expr.__lt__, self.axes, self.counts))

    def updated(self, present: Expr) -> Expr:
        """What an atomic write leaves in an element that held `present`."""
        dtype, result = self.buffer.dtype, self.value
        if self.atomic != "exchange":
            name = str(self.atomic)
            primitive = {"add": "or", "mul": "and"}.get(name, name) if dtype is BOOL else name
            operands = [build.cast(each, dtype.arithmetic) for each in (present, self.value)]
            result = build.cast(build.op(primitive, *operands), dtype)
        if self.expected is None:
            return result
        as_bits = partial(build.bitcast, dtype=integer_like(dtype, signed=True)) if dtype.is_float else lambda x: x
        return build.select(build.op("eq", as_bits(present), as_bits(self.expected)), result, present)


@dataclass(frozen=True, eq=False)
class PrefetchTile:
    """A hint that a strided window of global memory is needed soon. The window may lie outside the buffer."""

    buffer: Buffer
    start: Expr
    shape: tuple[int, ...]
    strides: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Print:
    parts: tuple[str | Compute, ...]


@dataclass(frozen=True, eq=False)
class ForLoop:
    """Runs the body in order for `counter` from 0 to `count` - 1. The unroll factor is a hint."""

    counter: Var
    count: Expr
    body: Body
    unroll_factor: int = 1


@dataclass(frozen=True, eq=False)
class WhileLoop:
    """Each iteration runs the header, which computes what the condition needs, and then the body if that holds."""

    header: Body
    condition: Expr
    body: Body


@dataclass(frozen=True, eq=False)
class Branch:
    condition: Expr
    then: Body
    otherwise: Body


@dataclass(frozen=True, eq=False)
class Check:
    """Unless the condition holds, ends the block and makes the launch raise an error."""

    condition: Expr
    failure: int
    """The error's position in the program's `failures`."""
    values: tuple[Expr, ...]
    """Integers for its message: at most two for a CPU, and four for a GPU."""


@dataclass(frozen=True, eq=False)
class Exit:
    """Ends the block: the kernel's `return`."""


@dataclass(frozen=True, eq=False)
class BreakLoop:
    """Leaves the innermost loop."""


@dataclass(frozen=True, eq=False)
class ContinueLoop:
    """Ends an iteration of the innermost loop."""


Jump: TypeAlias = Exit | BreakLoop | ContinueLoop
SimpleStep: TypeAlias = Define | Declare | Update | Multiply | Scan | Argsort | Write | PrefetchTile | Print
"""The steps that the language's functions issue themselves."""
Step: TypeAlias = SimpleStep | Let | Reassign | ForLoop | WhileLoop | Branch | Check | Jump
Body: TypeAlias = tuple[Step, ...]


@dataclass(frozen=True)
class GpuHints:
    """How a GPU runs a block. The lowering chooses what is None."""

    warps: int | None = None
    stages: int | None = None
    """Of software pipelining: how many iterations' loads are in flight at once."""


NO_HINTS = GpuHints()


@dataclass(frozen=True, eq=False)
class Grid:
    """One launch: the body runs once for each `block` from 0 to `count` - 1, perhaps concurrently."""

    block: Var
    count: Expr
    body: Body
    hints: GpuHints = NO_HINTS


@dataclass(frozen=True, eq=False)
class TileProgram:
    parameters: tuple[Buffer | Var, ...]
    """The arrays in global memory, each with one axis, and the scalars that the caller gives."""
    grids: tuple[Grid, ...]
    failures: Sequence[Failure] = ()
    """The table of errors that its checks refer to."""
    edge_counts: tuple[Var, ...] = ()
    """Scalars that count how much of a tile lies inside its tensor, on one axis. Away from the tensor's edges each is
    at its upper bound, so that is the case worth specialising for."""
    inner_strides: tuple[Var, ...] = ()
    """Scalars that hold the stride of a tensor's last axis. The case worth specialising for is 1."""
    broken_chip_rule: str | None = None
    """Why no chip can run it, if it uses the freedom of a kernel that is not portable."""

    @property
    def steps(self) -> list[Step]:
        """Every step, in the order of the text."""
        return [step for grid in self.grids for step in walk(grid.body)]

    def rewritten(self, rule: Callable[[Step], Step | None]) -> TileProgram:
        """With each step replaced by what the rule gives for it, or dropped for None."""

        def rewrite(body: Body) -> Body:
            return tuple(with_bodies(new, rewrite) for step in body if (new := rule(step)) is not None)

        return replace(self, grids=tuple(replace(grid, body=rewrite(grid.body)) for grid in self.grids))

    @property
    def writes(self) -> list[Write]:
        return [step for step in self.steps if isinstance(step, Write)]


_BODY_FIELDS: dict[type, tuple[str, ...]] = {
    ForLoop: ("body",),
    WhileLoop: ("header", "body"),
    Branch: ("then", "otherwise"),
}


def bodies_of(step: Step) -> list[Body]:
    return [getattr(step, name) for name in _BODY_FIELDS.get(type(step), ())]


def with_bodies(step: Step, rewrite: Callable[[Body], Body]) -> Step:
    """The step with each of its own bodies rewritten."""
    bodies = {name: rewrite(getattr(step, name)) for name in _BODY_FIELDS.get(type(step), ())}
    return replace(step, **bodies) if bodies else step  # type: ignore[arg-type]


def walk(body: Body) -> Iterator[Step]:
    """Every step of a body, each before those inside it."""
    for step in body:
        yield step
        for inner in bodies_of(step):
            yield from walk(inner)
