"""Checks the invariants of a tile program. A failure is a fault in Tilery: the language refuses users' mistakes."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tilery.ir import build, visit
from tilery.ir.compute.definition import Compute, volume
from tilery.ir.expressions import Buffer, Expr, Symbol, Var
from tilery.support.dtypes import BOOL, INDEX, DType
from tilery.tile.program.steps import (
    ATOMICS,
    MAX_BLOCKS,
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
    Tile,
    TileProgram,
    Update,
    WhileLoop,
    Write,
    product_dtype,
)

_PLAIN_DATA = Expr | Buffer | Tile | Compute | str | int | None | Step


def verify(program: TileProgram) -> None:
    """Raises AssertionError for the first broken rule. It takes one pass over the steps."""
    verifier = _TileVerifier(program)
    for grid in program.grids:
        assert isinstance(grid, Grid), f"{type(grid).__name__} stands outside any grid"
        verifier.counted(grid.block, build.op("min", grid.count, MAX_BLOCKS), grid.body)


class _TileVerifier:
    def __init__(self, program: TileProgram) -> None:
        self._program = program
        self._scope: dict[Var | Buffer, type | None] = dict.fromkeys(program.parameters)
        """What may be read, in the order of definition, with the type of the step that introduced it."""
        self._defined = set(program.parameters)
        self._unassigned: frozenset[Buffer] = frozenset()
        """The tile variables that have no value yet on some path to the current step."""
        self._loop_depth = 0

    def counted(self, counter: Var, count: Expr, body: Body) -> None:
        """A grid or a `for` loop."""
        self._control_operand(count, INDEX)
        assert counter.low <= 0 and counter.high >= count.high - 1, f"the bounds of {counter} are too narrow"
        with self._nested():
            self._introduce(counter)
            self._body(body)

    @contextmanager
    def _nested(self) -> Iterator[None]:
        """A body that may not run: neither its definitions nor its assignments count after it."""
        depth, unassigned = len(self._scope), self._unassigned
        yield
        while len(self._scope) > depth:
            self._scope.popitem()
        self._unassigned = unassigned

    @contextmanager
    def _in_loop(self) -> Iterator[None]:
        self._loop_depth += 1
        yield
        self._loop_depth -= 1

    def _introduce(self, thing: Var | Buffer, by: type | None = None) -> None:
        assert thing not in self._defined, f"{thing.name} is defined twice"
        self._defined.add(thing)
        self._scope[thing] = by

    def _body(self, body: Body) -> None:
        assert isinstance(body, tuple), f"a body is a tuple of steps, not a {type(body).__name__}"
        assert not any(isinstance(step, Jump) for step in body[:-1]), "a step follows an exit"
        for step in body:
            assert isinstance(step, Step), f"a {type(step).__name__} is not a step"
            for name, value in vars(step).items():
                members = value if isinstance(value, tuple) else (value,)
                is_plain = all(isinstance(member, _PLAIN_DATA) for member in members)
                assert is_plain, f"{type(step).__name__}.{name} is not plain data"
            self._step(step)

    def _step(self, step: Step) -> None:
        match step:
            case Let(variable, value) | Reassign(variable, value):
                self._readable([value])
                assert value.dtype is variable.dtype, f"{variable} is {variable.dtype}, but is given {value.dtype}"
                if isinstance(step, Let):
                    self._introduce(variable, Let)
                assert self._scope.get(variable) is Let, f"{variable} is reassigned, but no Let in scope introduced it"
            case Define(tile, compute):
                self._compute(compute, tile.buffer)
                self._introduce(tile.buffer)
            case Declare(tile):
                self._introduce(tile.buffer, Declare)
                self._unassigned |= {tile.buffer}
            case Update(variable, compute):
                self._compute(compute, variable)
                self._assign(variable)
            case Multiply():
                self._multiply(step)
            case Scan():
                self._scan(step)
            case Argsort(variable, source):
                self._visible([source])
                fits = variable.shape[:-1] == source.shape[:-1] and variable.shape[-1] <= source.shape[-1]
                assert fits and variable.dtype.is_integer, f"{_type_of(variable)} cannot order {_type_of(source)}"
                self._assign(variable)
            case Write():
                self._write(step)
            case PrefetchTile(buffer, start, shape, strides):
                self._array(buffer)
                assert len(shape) == len(strides), "a prefetch needs a stride for each size"
                for operand in (start, *strides):
                    self._control_operand(operand, INDEX)
            case Print(parts):
                for part in parts:
                    if isinstance(part, Compute):
                        self._compute(part)
            case ForLoop(counter, count, body, unroll_factor):
                assert unroll_factor >= 1, f"the unroll factor is {unroll_factor}"
                with self._in_loop():
                    self.counted(counter, count, body)
            case WhileLoop(header, condition, body):
                with self._nested():
                    self._body(header)
                    self._control_operand(condition, BOOL)
                    with self._in_loop():
                        self._body(body)
            case Branch(condition, then, otherwise):
                self._control_operand(condition, BOOL)
                self._unassigned = self._arm(then) | self._arm(otherwise)
            case Check(condition, failure, values):
                self._control_operand(condition, BOOL)
                assert 0 <= failure < len(self._program.failures), f"the program has no failure {failure}"
                assert len(values) <= 4, "a check reports at most four values"
                for value in values:
                    assert value.dtype is INDEX or value.dtype.is_integer, f"a check cannot report a {value.dtype}"
                    self._control_operand(value, value.dtype)
            case Exit() | BreakLoop() | ContinueLoop():
                assert self._loop_depth or isinstance(step, Exit), f"a {type(step).__name__} stands outside any loop"
                self._unassigned = frozenset()

    def _arm(self, body: Body) -> frozenset[Buffer]:
        """Returns the variables that are still unassigned at its end."""
        with self._nested():
            self._body(body)
            return self._unassigned

    def _visible(self, things: Iterable[Var | Buffer]) -> None:
        for thing in things:
            assert isinstance(thing, Symbol) or thing in self._scope, (
                f"{thing.name} is used before its definition or outside its scope"
            )
            assert thing not in self._unassigned, f"{thing.name} is read before it is assigned"

    def _readable(self, expressions: list[Expr], bound: Iterable[Var] = ()) -> None:
        """`bound` are the variables that the step itself binds."""
        reads = frozenset().union(*(each.reads for each in expressions)).difference(bound)
        self._visible(reads)
        for load in visit.loads(*expressions) if any(isinstance(each, Buffer) for each in reads) else ():
            assert len(load.indices) == len(load.buffer.shape), f"{load} has the wrong number of indices"

    def _control_operand(self, value: Expr, dtype: DType) -> None:
        """It may not load, because liveness and fusion do not look for loads there."""
        self._visible(value.reads)
        assert value.dtype is dtype, f"{value} should be {dtype}, but is {value.dtype}"
        assert not any(isinstance(each, Buffer) for each in value.reads), f"{value} needs a Let, since it loads"

    def _compute(self, compute: Compute, result: Buffer | None = None) -> None:
        self._readable([compute.value], compute.axes)
        if compute.epilogue is not compute.result:
            self._readable([compute.epilogue], [*compute.parallel_axes, compute.result])
        assert (compute.reducer is not None) == bool(compute.reduction_axes), "a reducer goes with reduction axes"
        assert volume(compute.parallel_axes) == math.prod(compute.shape), f"the axes do not cover {compute.shape}"
        if result is not None:
            matches = (result.shape, result.dtype) == (compute.shape, compute.dtype)
            assert matches, f"{result.name} is {_type_of(result)}, but is given {_type_of(compute)}"

    def _assign(self, variable: Buffer) -> None:
        assert self._scope.get(variable) is Declare, f"{variable.name} is updated, but is no tile variable in scope"
        self._unassigned -= {variable}

    def _is_tile(self, buffer: Buffer) -> bool:
        return buffer not in self._program.parameters

    def _array(self, buffer: Buffer) -> None:
        assert not self._is_tile(buffer), f"{buffer.name} is not an array in global memory"

    def _multiply(self, step: Multiply) -> None:
        result, left, right, addend = step.variable, step.left, step.right, step.addend
        operands = [left, right] if addend is None else [left, right, addend]
        self._visible(operands)
        assert all(map(self._is_tile, operands)), "a product's operands are tiles"
        fits = (
            len(left.shape) == len(right.shape) == 2
            and left.shape[1] == right.shape[0]
            and result.shape == (left.shape[0], right.shape[1])
            and left.dtype is right.dtype
            and result.dtype is product_dtype(left.dtype)
        )
        assert fits, f"{_type_of(left)} @ {_type_of(right)} does not give {_type_of(result)}"
        assert addend in (None, result) or addend.shape == result.shape[1:], "an addend is the variable, or one row"
        self._assign(result)

    def _scan(self, step: Scan) -> None:
        self._visible(step.sources)
        self._readable(list(step.combined), (*step.earlier, *step.later))
        assert not visit.loads(*step.combined), "a scan's formula loads nothing"
        assert len({each.shape for each in (*step.variables, *step.sources)}) == 1, "a scan's tiles have one shape"
        assert 0 <= step.axis < len(step.sources[0].shape), f"there is no axis {step.axis} to scan"
        for parts in zip(step.variables, step.sources, step.earlier, step.later, step.combined, strict=True):
            assert len({each.dtype for each in parts}) == 1, f"the scan into {parts[0].name} mixes dtypes"
            self._assign(parts[0])

    def _write(self, write: Write) -> None:
        self._array(write.buffer)
        self._readable([write.offset, write.value, write.mask], write.axes)
        assert len(write.counts) == len(write.axes), "a write needs a count for each axis"
        for axis, count in zip(write.axes, write.counts, strict=True):
            self._control_operand(count, INDEX)
            assert count.high <= axis.high + 1, f"the count {count} may exceed the extent {axis.extent}"
        assert write.offset.dtype is INDEX and write.mask.dtype is BOOL, "a write needs an index and a bool mask"
        assert write.value.dtype is write.buffer.dtype, f"{write.buffer.name} cannot take {write.value.dtype}"
        assert write.atomic in (None, *ATOMICS), f"there is no atomic {write.atomic!r}"
        assert write.atomic or (write.expected is None and write.previous is None), (
            "only atomics read what they replace"
        )
        if write.expected is not None:
            self._readable([write.expected], write.axes)
        if write.previous is not None:
            self._assign(write.previous)


def _type_of(tile: Buffer | Compute) -> str:
    return f"{tile.dtype}{list(tile.shape)}"
