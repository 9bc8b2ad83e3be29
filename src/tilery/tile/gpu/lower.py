"""Lowers one grid of a tile program to a Triton kernel."""

import hashlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilery.codegen.triton.kernel import STATUS_WORDS, PrintFormat, TritonKernel, TritonParameter
from tilery.codegen.triton.syntax import Code, Precedence, constant, infix, module_text, shape_text, type_text, where
from tilery.codegen.triton.values import held_as
from tilery.graph.sizes import OpenSize, size_of
from tilery.ir import build
from tilery.ir.compute.definition import Compute
from tilery.ir.expressions import FALSE, TRUE, Buffer, Expr, Load, Symbol, Var, static, symbols_in
from tilery.support.dtypes import BOOL, INDEX, INT32, INT64
from tilery.support.events import Failure
from tilery.tile.gpu import collectives, writes
from tilery.tile.gpu.barriers import Accesses
from tilery.tile.gpu.elements import ElementPrinter
from tilery.tile.gpu.forwarding import forwarded, live_values
from tilery.tile.gpu.function import Function
from tilery.tile.gpu.jumps import may_stop, without_jumps
from tilery.tile.gpu.layout import held_axes, held_shape
from tilery.tile.gpu.prints import LOG, with_logged_prints
from tilery.tile.program.analysis import buffers_read, loads_in, variables_assigned
from tilery.tile.program.lines import Line
from tilery.tile.program.steps import (
    Argsort,
    Body,
    Branch,
    Check,
    Declare,
    Define,
    Exit,
    ForLoop,
    Grid,
    Let,
    Multiply,
    Reassign,
    Scan,
    Step,
    Tile,
    TileProgram,
    Update,
    WhileLoop,
    Write,
    walk,
)

DEFAULT_STAGES = 3
_STATUS = Buffer("status", INT64, (STATUS_WORDS,))
_BYTES_PER_WARP = 1024


@dataclass(frozen=True)
class Assumptions:
    """What the printed code may take for granted about a launch."""

    may_overlap: bool = False
    has_small_symbols: bool = True
    """Whether every open size fits 32 bits."""
    ones: frozenset[Var] = frozenset()
    """The scalar parameters that are 1, as the stride of a last axis usually is."""


@dataclass(frozen=True)
class LoweredGrid:
    kernel: TritonKernel
    parameters: tuple[Buffer | Var, ...]
    """The program's parameters and open sizes that the kernel takes. A status record and a log may follow them."""
    blocks: Expr


def lower(
    program: TileProgram, grid: Grid, name: str, assumptions: Assumptions, names: Mapping[Buffer, str] | None = None
) -> LoweredGrid:
    """`names` replaces those of some arrays."""
    program, formats = with_logged_prints(replace(program, grids=(grid,)))
    arrays = [*(each for each in program.parameters if isinstance(each, Buffer)), LOG]
    written = {step.buffer for step in program.writes}
    changing = set(arrays) if assumptions.may_overlap and written else written
    program = forwarded(program, changing)
    program = replace(program, grids=(replace(grid, body=without_jumps(program.grids[0].body)),))
    return _GridLowering(program, name, changing, assumptions).lowered(formats, names or {})


class _GridLowering:
    def __init__(self, program: TileProgram, name: str, changing: Collection[Buffer], assumptions: Assumptions) -> None:
        self._program, self._assumptions, self._steps = program, assumptions, program.steps
        atomics = [step for step in program.writes if step.atomic and step.buffer is not LOG]
        read = {buffer for step in self._steps for buffer in buffers_read(step)}
        is_watched = any(
            step.previous is not None or step.buffer in read or assumptions.may_overlap for step in atomics
        )
        self._function = Function(name, Accesses(changing, assumptions.may_overlap), is_synchronising=is_watched)
        self._function.contended.update(step.buffer for step in atomics)
        self._lines, self._values = self._function.lines, self._function.values
        self._carried = {step.variable for step in self._steps if isinstance(step, Reassign)}
        self._variables: set[str] = set()
        """The names that are assigned more than once."""
        self._unassigned: dict[Buffer, None] = {}
        self._failures: dict[int, Failure] = {}
        self._line: Line | None = None

    def lowered(self, formats: tuple[PrintFormat, ...], names: Mapping[Any, str]) -> LoweredGrid:
        function, (grid,) = self._function, self._program.grids
        checks = [step for step in self._steps if isinstance(step, Check)]
        live = live_values(self._steps).union(step.buffer for step in self._program.writes)
        live.update(in_offsets := self._symbols_in_offsets(), *(symbols_in(*self._reported(step)) for step in checks))
        symbols = sorted((each for each in live if isinstance(each, Symbol)), key=lambda symbol: symbol.name)
        taken = [each for each in (*self._program.parameters, *symbols) if each in live - self._assumptions.ones]
        computing = live_values([step for step in self._steps if not isinstance(step, Check)]) | in_offsets
        extra = [*[_STATUS] * bool(checks), *[LOG] * bool(formats)]
        parameters = tuple(
            self._parameter(each, names.get(each, each.name), each in computing) for each in (*taken, *extra)
        )
        self._values.update({each: constant(1, held_as(each)) for each in self._assumptions.ones})
        if grid.block in live:
            self._values[grid.block] = self._lines.named(Code("tl.program_id(0)", INT32), "block")
        self._body(grid.body)
        source = module_text(
            [*function.formulas, self._lines.function(function.name, [each.name for each in parameters])]
        )
        warps, stages = grid.hints.warps or self._warps(), grid.hints.stages or DEFAULT_STAGES
        kernel = TritonKernel(function.name, source, parameters, warps, stages, tuple(self._failures.items()), formats)
        return LoweredGrid(kernel, tuple(taken), grid.count)

    def _symbols_in_offsets(self) -> set[Var]:
        """A load names its indices, but its offset also needs the sizes of its array."""
        return set(symbols_in(*(load.offset for load in loads_in(self._steps))))

    def _warps(self) -> int:
        """Enough that a thread's share of the largest tile is a few wide loads, and fits in its registers."""
        wanted = self._function.largest_tile // _BYTES_PER_WARP
        if any(isinstance(step, Multiply) for step in self._steps):
            return 8 if wanted >= 64 else 4
        return 16 if wanted >= 128 else 8 if wanted >= 16 else max(1, min(4, wanted))

    def _parameter(self, given: Buffer | Var, wanted: str, is_computed_with: bool) -> TritonParameter:
        name = self._lines.names.fresh(wanted)
        if isinstance(given, Buffer):
            self._function.arrays.add(given)
            self._values[given] = Code(name, given.dtype)
            return TritonParameter(name, given.dtype, is_pointer=True, is_specialised=True)
        dtype = INT32 if isinstance(given, Symbol) and self._assumptions.has_small_symbols else held_as(given)
        self._values[given] = Code(name, dtype)
        return TritonParameter(name, dtype, is_pointer=False, is_specialised=is_computed_with and dtype.is_integer)

    def _body(self, body: Body) -> None:
        for step in body:
            if isinstance(step, Define | Declare):
                self._quote(step.tile.line)
            self._function.order_accesses(buffers_read(step))
            self._step(step)

    def _quote(self, line: Line | None) -> None:
        if line is not None and (
            self._line is None or (line.file, line.number) != (self._line.file, self._line.number)
        ):
            self._lines.comment(line.text.strip()[:200])
            self._line = line

    def _scalar(self, value: Expr) -> Code:
        return ElementPrinter(self._function, ()).code(value)

    def _step(self, step: Step) -> None:
        function = self._function
        match step:
            case Let(variable, value):
                self._let(variable, self._scalar(value))
            case Reassign(variable, value):
                self._assign(variable, self._scalar(value))
            case Define(tile, compute):
                self._values[tile.buffer] = self._immutable(collectives.computed(function, compute), _name_of(tile))
                function.zero_padded.update([tile.buffer] * self._pads_with_zeros(compute))
            case Declare(tile):
                function.note_tile(list(map(static, tile.buffer.shape)), tile.buffer.dtype.size)
                self._values[tile.buffer] = Code(name := self._lines.names.fresh(_name_of(tile)), tile.buffer.dtype)
                self._variables.add(name)
                self._unassigned[tile.buffer] = None
            case Update(variable, compute):
                self._assign(variable, collectives.computed(function, compute))
            case Multiply():
                self._assign(step.variable, collectives.product(function, step))
            case Scan():
                for result, scanned in zip(step.variables, collectives.scanned(function, step), strict=True):
                    self._assign(result, scanned)
            case Argsort():
                self._assign(step.variable, collectives.sorted_positions(function, step))
            case Write():
                if (found := writes.write(function, step)) is not None and step.previous is not None:
                    self._assign(step.previous, found)
            case Branch():
                self._branch(step)
            case ForLoop() | WhileLoop():
                self._loop(step)
            case Check():
                self._check(step)
            case Exit():
                self._stop()

    def _let(self, variable: Var, value: Code) -> None:
        if variable in self._carried:
            self._values[variable] = self._lines.named(value.to(held_as(variable)), variable.name)
            self._variables.add(self._values[variable].text)
        else:
            narrowed = value.to(INT32) if variable.dtype is INDEX and held_as(variable) is INT32 else value
            self._values[variable] = self._immutable(narrowed, variable.name)

    def _immutable(self, value: Code, name: str) -> Code:
        return self._lines.named(value, name) if value.text in self._variables else self._lines.held(value, name)

    def _assign(self, variable: Var | Buffer, value: Code) -> None:
        own = self._values[variable]
        self._lines.add(f"{own.text} = {value.to(own.dtype).text}")
        if isinstance(variable, Buffer):
            self._unassigned.pop(variable, None)

    def _pads_with_zeros(self, compute: Compute) -> bool:
        load = compute.finished(compute.value)
        if compute.reducer or not isinstance(load, Load) or not load.reads.issuperset(axes := held_axes(compute.axes)):
            return False
        if load.buffer in self._function.arrays:
            return not any(isinstance(each, Buffer) for each in load.reads - {load.buffer})
        sizes = {index: size for index, size in zip(load.indices, load.buffer.shape, strict=True) if size != 1}
        return load.buffer in self._function.zero_padded and sizes == {axis: axis.extent for axis in axes}

    def _initialise_variables(self, step: Step) -> None:
        """Triton carries a name through control flow only if it had a value of the same type before."""
        for variable in (each for inner in walk((step,)) for each in variables_assigned(inner)):
            if variable in self._unassigned:
                zeros = f"tl.zeros({shape_text(held_shape(variable.shape))}, {type_text(variable.dtype)})"
                self._assign(variable, Code(zeros, variable.dtype))

    def _branch(self, step: Branch) -> None:
        if step.condition is TRUE:
            self._body(step.then)
            return
        self._initialise_variables(step)
        function, condition = self._function, self._scalar(step.condition)
        before = function.accesses
        with self._lines.block(f"if {condition.text}"):
            self._body(step.then)
        after_then, function.accesses = function.accesses, before
        if step.otherwise:
            with self._lines.block("else"):
                self._body(step.otherwise)
        function.accesses |= after_then

    def _loop(self, step: ForLoop | WhileLoop) -> None:
        function, outer = self._function, self._function.running
        self._initialise_variables(step)
        if outer is None and may_stop(step):
            function.running = self._lines.named(constant(True, BOOL), "running")
        header = self._for_header(step, outer) if isinstance(step, ForLoop) else self._while_header(step)
        function.accesses = at_start = function.accesses.after_any_of(step.body)
        with self._lines.block(header):
            self._body(step.body)
        function.accesses = at_start
        if outer is None and function.running is not None:
            with self._lines.block(f"if not {function.running.text}"):
                self._lines.add("return")
            function.running = None

    def _for_header(self, step: ForLoop, running: Code | None) -> str:
        count = self._scalar(step.count)
        count = count.to(INT32) if held_as(step.count) is INT32 else count
        if running is not None and not count.literal:  # a block that has stopped may have computed any count
            count = where(running, count, constant(0, count.dtype))
        self._values[step.counter] = Code(self._lines.names.fresh(step.counter.name), count.dtype)
        return f"for {self._values[step.counter].text} in range({count.plain})"

    def _while_header(self, step: WhileLoop) -> str:
        condition = ElementPrinter(self._function, ()).inline(step.condition)
        running = self._function.running
        return f"while {(condition if running is None else infix('&', running, condition, BOOL)).text}"

    def _reported(self, step: Check) -> list[Expr]:
        """The values for its message. An open size that the message names comes last."""
        sizes = self._program.failures[step.failure][3:]
        return [*step.values, *(build.index(size_of(OpenSize(size))) for size in sizes)]

    def _check(self, step: Check) -> None:
        kind, template, text, *size = self._program.failures[step.failure]
        failure = kind, template + f"{{{len(step.values)}}}" * len(size), text
        self._failures[code := int.from_bytes(hashlib.sha256(repr(failure).encode()).digest()[:6], "big")] = failure
        running = self._function.running

        def report() -> None:
            self._lines.comment((failure[1] + text).partition("\n")[0][:200])
            values = ElementPrinter(self._function, ()).codes(*self._reported(step))
            arguments = [self._values[_STATUS].text, f"{code:#x}", *(each.plain for each in values)]
            self._lines.add(f"fail({', '.join(arguments)})")
            self._stop()

        if step.condition is FALSE and running is None:
            report()
            return
        holds = self._scalar(step.condition).within(Precedence.ATOM)
        with self._lines.block(f"if not {holds}" if running is None else f"if {running.text} & ~{holds}"):
            report()

    def _stop(self) -> None:
        running = self._function.running
        self._lines.add("return" if running is None else f"{running.text} = {constant(False, BOOL).text}")


def _name_of(tile: Tile) -> str:
    """What its line of the kernel assigns to, if that is plain to see."""
    if tile.line is None:
        return tile.buffer.name
    target = re.match(r"\s*(\w+)\s*[-+*/]?=(?!=)", tile.line.text)
    return target[1] if target else "tile"
