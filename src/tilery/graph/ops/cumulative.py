"""Scans (prefix sums, products and log-sum-exps) along an axis, in one sequential pass.

The tensor is seen as [planes, rows, columns], and the scan runs down the rows. Its terms are always taken in order, so
no result depends on the CPU or the number of threads. Vector lanes and threads take different columns and planes.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilery.codegen.triton.targets import GpuTarget
from tilery.graph.builder import Value, apply
from tilery.graph.opaque import LoopOperator, LoweringContext, OpaqueBody, only_a_type
from tilery.graph.operator import register
from tilery.graph.ops import checks
from tilery.graph.ops.functions import apply_function
from tilery.graph.ops.reduction import total_dtype
from tilery.graph.ops.tasks import most, parallel_for, tasks_for, thread_count
from tilery.graph.parallel_steps import ParallelStep, RunningTotal, view
from tilery.graph.types import Tensor
from tilery.ir import build
from tilery.ir.compute.definition import Compute, axes_over
from tilery.ir.expressions import Buffer, Expr, Size, ceil_div, product
from tilery.ir.hints import estimate
from tilery.ir.statements import Allocate, Block, Function, Store, branch, loop
from tilery.support.casting import convert
from tilery.support.dtypes import BOOL, FLOAT64, DType, as_dtype
from tilery.support.errors import GraphError
from tilery.support.keywords import formerly
from tilery.support.target import CACHE_LINE, Target

_INDEPENDENT_TOTALS = 4
"""Each addition depends on the one before it, so this many independent totals are needed to hide its latency."""
_MAX_REGISTERS = 8
_ROW_UNROLL = 4
"""Totals that do not fit the registers are loaded and stored once for this many rows."""
_MAX_STRIP_WIDTH = 2048
"""A strip is the columns that one task scans. The totals of this many stay in L1 while the rows stream past."""
_MIN_STRIP_WIDTH = 1024
"""About a page of each row. With less, one core's prefetcher keeps stealing cache lines that another is writing."""


class _Monoid(NamedTuple):
    """An associative operation: as the name of a scalar function, for the interpreter, and its identity."""

    function: str
    ufunc: np.ufunc
    identity: float


_SUM, _PRODUCT = _Monoid("add", np.add, 0), _Monoid("mul", np.multiply, 1)
_LOG_SUM = _Monoid("logaddexp", np.logaddexp, -math.inf)


class _Scan(LoopOperator):
    def __init__(
        self,
        name: str,
        monoid: _Monoid,
        /,
        axis: Any = None,
        dtype: Any = None,
        exclusive: Any = False,
        reverse: Any = False,
    ) -> None:
        self._monoid = monoid
        self._axis = None if axis is None else checks.integer(axis, "axis")
        self._dtype = None if dtype is None else as_dtype(dtype)
        self._exclusive, self._reverse = checks.flag(exclusive, "exclusive"), checks.flag(reverse, "reverse")
        if self._dtype is BOOL:
            raise GraphError("dtype must be a type of number, got bool")
        attrs = {"axis": self._axis, "dtype": self._dtype and self._dtype.name}
        super().__init__(name, attrs | {"exclusive": self._exclusive, "reverse": self._reverse}, self._define)

    def _define(self, x: Buffer) -> Compute:
        if self._axis is not None:
            checks.positions([self._axis], x)
        if self._monoid is _LOG_SUM and not (self._dtype or x.dtype).is_float:
            raise GraphError(f"takes floats, got {self._dtype or x.dtype}")
        return only_a_type([math.prod(x.shape)] if self._axis is None else x.shape, self._dtype or total_dtype(x.dtype))

    def _as_planes(self, shape: Sequence[Size]) -> tuple[Any, Any, Any]:
        """The shape as (planes, rows, columns), where the scan runs down the rows."""
        if self._axis is None:
            return 1, product(shape), 1
        axis = self._axis % len(shape)
        return product(shape[:axis]), shape[axis], product(shape[axis + 1 :])

    @formerly(inputs="tensors")
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        (type_,) = self.forward_types([Tensor(tensor).type for tensor in inputs])
        x, dtype = Tensor(inputs[0]).numpy(), as_dtype(type_.dtype)
        rows = slice(None, None, -1 if self._reverse else 1)
        terms = convert(convert(x, dtype), _accumulator_dtype(dtype)).reshape(self._as_planes(x.shape))[:, rows]
        with np.errstate(all="ignore"):
            totals = self._monoid.ufunc.accumulate(terms, 1, terms.dtype)
        if self._exclusive:
            totals = np.concatenate([np.full_like(totals[:, :1], self._monoid.identity), totals[:, :-1]], 1)
        result = convert(convert(totals[:, rows], dtype.arithmetic), dtype)
        return [Tensor(result.reshape(-1 if self._axis is None else x.shape))]

    def parallel_steps(
        self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], target: GpuTarget
    ) -> list[ParallelStep]:
        (result,), x = outputs, view(inputs[0], *self._as_planes(inputs[0].shape))
        (plane, step, column), dtype = axes_over(x.shape), _accumulator_dtype(result.dtype)

        def place(step: Expr) -> tuple[Expr, ...]:
            return plane, x.shape[1] - 1 - step if self._reverse else step, column

        taken = step - int(self._exclusive)
        term = build.cast(build.cast(build.load(x, place(taken), taken >= 0), result.dtype), dtype)
        return [
            RunningTotal(
                result,
                [plane, column],
                step,
                build.ravel(place(step), x.shape),
                build.select(taken >= 0, term, self._monoid.identity),
                lambda earlier, later: apply_function(self._monoid.function, [earlier, later]),
                lambda total: build.cast(build.cast(total, result.dtype.arithmetic), result.dtype),
            )
        ]

    def body(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], context: LoweringContext) -> OpaqueBody:
        shape = self._as_planes(inputs[0].shape)
        x, result = (Buffer(each.name, each.dtype, shape) for each in (*inputs, *outputs))
        steps = branch(build.index(x.elements) > 0, self._loops(x, result, context.target) if most(x.elements) else ())
        return OpaqueBody(Function(self.name, (x, result, context.record), steps), ())

    def _loops(self, x: Buffer, result: Buffer, target: Target) -> Block:
        """Divides the work into tasks, each of which scans a strip of columns in a few planes at once."""
        planes, _, columns = x.shape
        dtype = _accumulator_dtype(result.dtype)
        lanes = min(target.lanes(dtype), 1 << (most(columns) - 1).bit_length())
        threads = thread_count(2 * x.elements // min(lanes, most(columns)), target)
        width = _strip_width(columns, ceil_div(most(threads), estimate(planes)))
        strips, vectors = build.ceildiv(columns, width), ceil_div(width, lanes)
        depth = max(1, min(_INDEPENDENT_TOTALS // vectors, estimate(planes) // most(threads)))
        space = "register" if vectors <= _MAX_REGISTERS else "local"
        totals = Buffer("totals", dtype, (depth, vectors * lanes), space, padded=True)

        def strip(number: Expr) -> Block:
            group, start = number // strips, number % strips * width
            # The last group repeats the last plane if it is short of planes, which stores the same values again.
            own = [build.op("min", group * depth + each, planes - 1) for each in range(depth)]
            return self._strip(x, result, totals, own, start, build.op("min", columns - start, width), lanes)

        return parallel_for("strip", build.ceildiv(planes, depth) * strips, tasks_for(threads), strip)

    def _strip(
        self, x: Buffer, result: Buffer, totals: Buffer, planes: Sequence[Expr], start: Expr, width: Expr, lanes: int
    ) -> Block:
        rows, column = build.index(x.shape[1]), build.counter("column", width)

        def across(stores: Sequence[Store]) -> Block:
            return loop(column, width, tuple(stores), "vector" if lanes > 1 else "unrolled", lanes)

        def advance(steps: Sequence[Expr]) -> Block:
            """Accumulates several rows between one load of the totals and one store."""
            stores = []
            for slot, plane in enumerate(planes):
                total = totals[slot, column]
                for step in steps:
                    place = plane, rows - 1 - step if self._reverse else step, start + column
                    term = build.cast(build.cast(x[place], result.dtype), totals.dtype)
                    before, total = total, apply_function(self._monoid.function, [total, term])
                    shown = build.cast(before if self._exclusive else total, result.dtype.arithmetic)
                    stores.append(Store(result, place, build.cast(shown, result.dtype)))
                stores.append(Store(totals, (build.index(slot), column), total))
            return across(stores)

        # Adding to -0.0 changes no number, whereas 0.0 would turn a first term of -0.0 into 0.0.
        is_inclusive_sum = self._monoid is _SUM and not self._exclusive
        first = build.const(-0.0 if is_inclusive_sum else self._monoid.identity, totals.dtype)
        together = 1 if totals.space == "register" else _ROW_UNROLL
        rounds, rest = rows // together, rows % together
        turn, left = build.counter("rows", rounds), build.counter("row", rest)
        return (
            Allocate(totals),
            *across([Store(totals, (build.index(slot), column), first) for slot in range(len(planes))]),
            *loop(turn, rounds, advance([turn * together + each for each in range(together)])),
            *loop(left, rest, advance([rounds * together + left])),
        )


def _strip_width(columns: Size, wanted: int) -> int:
    """The columns in a strip, so that there are `wanted` strips if they are then wide enough."""
    if not isinstance(columns, int):
        return _MIN_STRIP_WIDTH
    strips = max(ceil_div(columns, _MAX_STRIP_WIDTH), min(wanted, columns // _MIN_STRIP_WIDTH))
    return min(columns, ceil_div(ceil_div(columns, strips), CACHE_LINE) * CACHE_LINE)


def _accumulator_dtype(dtype: DType) -> DType:
    """Floats accumulate in float64. A float32 total would drift, and at 2**24 adding 1 would not change it."""
    return FLOAT64 if dtype.is_float else dtype


register("cumsum")(partial(_Scan, "cumsum", _SUM))
register("cumprod")(partial(_Scan, "cumprod", _PRODUCT))
register("logcumsumexp")(partial(_Scan, "logcumsumexp", _LOG_SUM))


def cumsum(
    x: Any,
    axis: int | None = None,
    dtype: Any = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    name: str | None = None,
) -> Value:
    """NumPy's cumsum. `exclusive` leaves each element out of its own sum, and `reverse` starts from the end."""
    return apply("cumsum", [x], {"axis": axis, "dtype": dtype, "exclusive": exclusive, "reverse": reverse}, name)


def cumprod(
    x: Any,
    axis: int | None = None,
    dtype: Any = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    name: str | None = None,
) -> Value:
    """NumPy's cumprod, with the options of `cumsum`."""
    return apply("cumprod", [x], {"axis": axis, "dtype": dtype, "exclusive": exclusive, "reverse": reverse}, name)


def logcumsumexp(x: Any, axis: int | None = None, *, name: str | None = None) -> Value:
    """log(cumsum(exp(x))), which does not overflow."""
    return apply("logcumsumexp", [x], {"axis": axis}, name)
