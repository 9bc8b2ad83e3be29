"""The verifier accepts a well-formed tile program, and names the rule that each broken one breaks."""

from dataclasses import replace

import pytest
from helpers.kernels import kernel_from

from tilery.ir import build
from tilery.ir.compute.definition import Axis, Compute, Reducer, axes_over
from tilery.ir.expressions import TRUE, Buffer, Var
from tilery.ir.statements import Break
from tilery.support.dtypes import FLOAT32, INT32
from tilery.tile import TensorLocation
from tilery.tile.frontend import merging
from tilery.tile.program.steps import (
    Argsort,
    Branch,
    BreakLoop,
    Check,
    ContinueLoop,
    Declare,
    Define,
    Exit,
    ForLoop,
    Grid,
    Let,
    Multiply,
    PrefetchTile,
    Print,
    Reassign,
    Tile,
    TileProgram,
    Update,
    WhileLoop,
    Write,
)
from tilery.tile.program.verifier import verify

ZERO, ONE = build.index(0), build.index(1)
X, N = Buffer("x", FLOAT32, (64,)), Var("n", low=0, high=8)
S, COUNTER, AXIS = Var("s"), build.counter("counter", N), Axis("i", 4)


def tile(name, *shape, dtype=FLOAT32):
    return Tile(Buffer(name, dtype, shape, "local"), TensorLocation.UB, "value", None)


def zeros(*shape, dtype=FLOAT32):
    return Compute.of(axes_over(shape), build.const(0, dtype))


def defined(each):
    return Define(each, zeros(*each.buffer.shape, dtype=each.buffer.dtype))


def reading(each):
    return Print((Compute.reading(each.buffer),))


def program(*bodies):
    grids = tuple(Grid(build.counter("block", 2), build.index(2), tuple(body)) for body in bodies)
    return TileProgram((X, N), grids, [(0, "failed", "")])


ROW, LEFT, RIGHT, PRODUCT = tile("row", 4), tile("left", 2, 3), tile("right", 3, 4), tile("product", 2, 4)
SET_ROW = Update(ROW.buffer, zeros(4))
OPERANDS = [defined(LEFT), defined(RIGHT), Declare(PRODUCT)]
MULTIPLY = Multiply(PRODUCT.buffer, LEFT.buffer, RIGHT.buffer, None)
WRITE = Write(X, (AXIS,), (build.index(4),), AXIS + N, X[AXIS])
SUMMED = Axis("k", 4, reduces=True)


def test_a_program_with_every_kind_of_step_is_accepted():
    body = [
        Let(S, N),
        Check(N > 0, 0, (N, S)),
        Branch(N > 7, (Exit(),), ()),
        Declare(ROW),
        Branch(N > 1, (SET_ROW,), (Branch(N > 2, (Exit(),), (SET_ROW,)),)),
        *OPERANDS,
        replace(MULTIPLY, addend=ROW.buffer),
        ForLoop(COUNTER, N, (replace(MULTIPLY, addend=PRODUCT.buffer), Reassign(S, S + COUNTER)), 2),
        WhileLoop((Let(half := Var("half"), S // 2),), half > 0, (Reassign(S, half),)),
        Define(tile("total"), Compute.of([SUMMED], ROW.buffer[SUMMED], Reducer.SUM, lambda total: total * 2)),
        PrefetchTile(X, S, (4,), (ONE,)),
        replace(WRITE, atomic="max"),
        reading(PRODUCT),
    ]
    verify(program(body, [WRITE]))
    with pytest.raises(AssertionError, match="s is used before"):
        verify(program(body[1:]))


BROKEN = [
    ("s is used before its definition", [Check(S > 0, 0, ()), Let(S, N)]),
    ("s is used before its definition", [Let(S, S + 1)]),
    ("row is used before its definition", [reading(ROW), defined(ROW)]),
    ("s is used .* outside its scope", [Branch(N > 1, (Let(S, N),), ()), Check(TRUE, 0, (S,))]),
    ("row is used .* outside its scope", [Branch(N > 1, (defined(ROW),), (reading(ROW),))]),
    ("counter is used .* outside its scope", [ForLoop(COUNTER, N, ()), Let(S, COUNTER)]),
    ("s is used .* outside its scope", [WhileLoop((), S > 0, (Let(S, N),))]),
    ("i is used .* outside its scope", [WRITE, Let(S, AXIS)]),
    (
        "k is used .* outside its scope",
        [Print((Compute.of([SUMMED], X[SUMMED], Reducer.SUM, lambda total: total + X[SUMMED]),))],
    ),
    ("BreakLoop stands outside any loop", [BreakLoop()]),
    ("a step follows an exit", [ForLoop(COUNTER, N, (ContinueLoop(), Let(S, N)))]),
    ("cannot order", [defined(LEFT), Declare(ROW), Argsort(ROW.buffer, LEFT.buffer, False)]),
    ("only atomics read what they replace", [Declare(ROW), replace(WRITE, previous=ROW.buffer)]),
    ("s is defined twice", [Let(S, N), Let(S, N)]),
    ("row is defined twice", [Branch(N > 1, (defined(ROW),), (defined(ROW),))]),
    ("n is reassigned, but no Let", [Reassign(N, ZERO)]),
    ("counter is reassigned, but no Let", [ForLoop(COUNTER, N, (Reassign(COUNTER, ZERO),))]),
    ("s is index, but is given float32", [Let(S, X[0])]),
    ("row is read before it is assigned", [Declare(ROW), reading(ROW)]),
    ("row is read before it is assigned", [Declare(ROW), Branch(N > 1, (SET_ROW,), ()), reading(ROW)]),
    ("row is read before it is assigned", [Declare(ROW), ForLoop(COUNTER, N, (SET_ROW,)), reading(ROW)]),
    ("product is read before it is assigned", [*OPERANDS, replace(MULTIPLY, addend=PRODUCT.buffer)]),
    ("row is updated, but is no tile variable", [defined(ROW), SET_ROW]),
    (r"row is float32\[4\], but is given float32\[5\]", [Define(ROW, zeros(5))]),
    (r"row is float32\[4\], but is given int32\[4\]", [Declare(ROW), Update(ROW.buffer, zeros(4, dtype=INT32))]),
    ("the axes do not cover", [Define(ROW, replace(zeros(3), shape=(4,)))]),
    ("a reducer goes with reduction axes", [Define(ROW, replace(zeros(4), reducer=Reducer.SUM))]),
    ("wrong number of indices", [defined(LEFT), Print((Compute.of([AXIS], LEFT.buffer[AXIS]),))]),
    (r"float32\[3, 4\] @ float32\[3, 4\] does not give", [*OPERANDS, replace(MULTIPLY, left=RIGHT.buffer)]),
    (r"does not give float32\[4\]", [*OPERANDS, Declare(ROW), replace(MULTIPLY, variable=ROW.buffer)]),
    (
        r"does not give int32\[2, 4\]",
        [*OPERANDS, Declare(whole := tile("whole", 2, 4, dtype=INT32)), replace(MULTIPLY, variable=whole.buffer)],
    ),
    ("an addend is the variable, or one row", [*OPERANDS, replace(MULTIPLY, addend=LEFT.buffer)]),
    ("a product's operands are tiles", [*OPERANDS, replace(MULTIPLY, addend=X)]),
    ("row is not an array in global memory", [defined(ROW), replace(WRITE, buffer=ROW.buffer)]),
    ("x cannot take int32", [replace(WRITE, value=build.const(0, INT32))]),
    ("a count for each axis", [replace(WRITE, counts=())]),
    ("the count n may exceed the extent 4", [replace(WRITE, counts=(N,))]),
    ("an index and a bool mask", [replace(WRITE, mask=ONE)]),
    ("no atomic 'sub'", [replace(WRITE, atomic="sub")]),
    ("a stride for each size", [PrefetchTile(X, ZERO, (2, 2), (ONE,))]),
    ("n should be bool", [Branch(N, (), ())]),
    ("should be index", [ForLoop(COUNTER, build.const(2, INT32), ())]),
    ("needs a Let, since it loads", [WhileLoop((), X[0] > 0, ())]),
    ("the bounds of counter are too narrow", [ForLoop(COUNTER, N + 1, ())]),
    ("the unroll factor is 0", [ForLoop(COUNTER, N, (), 0)]),
    ("no failure 1", [Check(N > 0, 1, ())]),
    ("at most four values", [Check(N > 0, 0, (N,) * 5)]),
    ("cannot report a float32", [Check(N > 0, 0, (build.const(1, FLOAT32),))]),
    ("a step follows an exit", [ForLoop(COUNTER, N, (Exit(), WRITE))]),
    ("a Grid is not a step", program([]).grids),
    ("a Break is not a step", [Break(S)]),
    ("ForLoop.body is not plain data", [ForLoop(COUNTER, N, (Break(S),))]),
    ("Branch.then is not plain data", [Branch(N > 0, [WRITE], ())]),
    ("Branch.condition is not plain data", [Branch(lambda: TRUE, (), ())]),
    ("Print.parts is not plain data", [Print((print,))]),
]


@pytest.mark.parametrize(("message", "body"), BROKEN, ids=[message for message, _ in BROKEN])
def test_a_broken_body_is_rejected(message, body):
    with pytest.raises(AssertionError, match=message):
        verify(program(body))


def test_nothing_crosses_or_stands_outside_a_grid():
    with pytest.raises(AssertionError, match=r"row is used .* outside its scope"):
        verify(program([defined(ROW)], [reading(ROW)]))
    with pytest.raises(AssertionError, match="Exit stands outside any grid"):
        verify(replace(program(), grids=(Exit(),)))


def test_a_fault_in_the_front_end_stops_the_launch(interpret, monkeypatch):
    source = "def kernel(n):\n t = asc2.zeros([4])\n for _ in range(n):\n  t += 1\n print(t)"
    monkeypatch.setattr(merging, "assign", lambda *_: None)
    with pytest.raises(AssertionError, match="is read before it is assigned"):
        kernel_from(source, interpret=interpret)[1](2)
