"""What the lowering of a product asks about its operands: where their rows lie, and whether masks cut them."""

from collections.abc import Sequence
from typing import Protocol

from tilery.ir import build, visit
from tilery.ir.compute import access
from tilery.ir.compute.definition import Axis, Compute
from tilery.ir.expressions import FALSE, SHARED, TRUE, Buffer, Expr, Load, Op
from tilery.ir.statements import Block
from tilery.schedule.defaults.sketch import size
from tilery.support.dtypes import INDEX
from tilery.support.target import Target


class Lowering(Protocol):
    """What a product needs from the lowering of the whole program."""

    target: Target
    stored: list[str]

    def inlined(self, value: Expr) -> Expr: ...

    def fill(self, buffer: Buffer, compute: Compute, indices: Sequence[Expr] = (), span: int = 0) -> Block: ...


def is_global_row(value: Expr, along: Axis) -> bool:
    """Whether it is a load from global memory that is contiguous along the axis."""
    is_global = isinstance(value, Load) and value.buffer.space in ("global", SHARED) and len(visit.loads(value)) == 1
    return is_global and access.strides(value, along) == {1}


def is_upper_bound(test: Expr, axis: Axis) -> bool:
    """Whether it holds only up to some index along the axis, which is the same for the whole tile."""
    if not isinstance(test, Op) or test.name != "lt" or test.operands[0].dtype is not INDEX:
        return False
    gap = test.operands[0] - test.operands[1]
    rises = (access.stride(gap, axis) or 0) > 0
    return rises and not any(isinstance(each, Axis | Buffer) for each in gap.reads - {axis})


def is_inside(factor: Compute) -> Expr:
    """The condition that none of its loads is masked off.

    If every mask is an upper bound, it is enough to test the last element. Otherwise the answer is FALSE.
    """
    tests = _mask_tests(factor)
    if not all(any(is_upper_bound(test, axis) for axis in factor.axes) for test in tests):
        return FALSE
    return visit.substitution({axis: build.index(size(axis) - 1) for axis in factor.axes})(build.all_of(tests))


def unmasked(factor: Compute) -> Compute:
    """The same, for where it `is_inside`."""
    return factor.rewritten(visit.Rewriter(known=dict.fromkeys(_mask_tests(factor), TRUE)))


def _mask_tests(factor: Compute) -> list[Expr]:
    return [test for load in factor.loads for test in build.conjuncts(load.mask)]
