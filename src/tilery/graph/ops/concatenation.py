"""Concatenation and stacking.

With a few operands it is one loop nest, with a masked load of every operand for each result, and so it can be fused
with its neighbours. That costs time in proportion to their number, so many operands are instead copied one by one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np

from tilery.codegen.triton.targets import GpuTarget
from tilery.graph.builder import Value, apply
from tilery.graph.fusion import MAX_JOINED_READS
from tilery.graph.opaque import LoopOperator, LoweringContext, OpaqueBody, only_a_type
from tilery.graph.operator import Operator, register
from tilery.graph.ops import checks
from tilery.graph.ops.checks import shape_text
from tilery.graph.ops.composition import composite, dtype_of, typed, with_dtype
from tilery.graph.ops.movement import expand_dims, flatten
from tilery.graph.ops.padding import padded_read
from tilery.graph.ops.tasks import most, parallel_chunks, parallel_for, thread_count
from tilery.graph.parallel_steps import ParallelStep, Put
from tilery.graph.types import Tensor
from tilery.ir import build
from tilery.ir.compute.definition import Compute, axes_over
from tilery.ir.expressions import Buffer, Expr, Size, Var, product
from tilery.ir.hints import estimate
from tilery.ir.statements import Assign, Block, Call, Function, Statement, Store, loop
from tilery.support.dtypes import MAX_ELEMENTS, promote
from tilery.support.errors import GraphError, brief
from tilery.support.keywords import formerly
from tilery.support.target import Target

_MAX_EXACT_WIDTH = 16
"""Rows up to this many elements are copied by code for their exact width, which needs no masks."""


@composite
def concatenate(arrays: Sequence[Any], axis: int | None = 0, *, name: str | None = None) -> Value:
    """Joins tensors along an existing axis, in their promoted dtype. An axis of None flattens each first."""
    parts = _operands(arrays)
    if axis is None:
        parts, axis = list(map(flatten, parts)), 0
    if all(x.dtype is not None for x in parts):
        # Floats go first, as in NumPy: float16 holds both int8 and uint8, but not the int16 that these promote to.
        dtype = reduce(promote, sorted(map(dtype_of, parts), key=lambda each: not each.is_float))
        parts = [with_dtype(x, dtype) for x in parts]
    return apply(
        "concatenate", parts, {"axis": axis} | ({"copies": True} if len(parts) > MAX_JOINED_READS else {}), name
    )


@composite
def stack(arrays: Sequence[Any], axis: int = 0, *, name: str | None = None) -> Value:
    """Joins tensors of one shape along a new axis."""
    axis = checks.integer(axis, "axis")
    return concatenate([expand_dims(x, axis) for x in _operands(arrays)], axis, name=name)


def _operands(arrays: Any) -> list[Value]:
    if not isinstance(arrays, list | tuple) or not arrays:
        raise GraphError(f"takes a list or a tuple of at least one tensor, got {brief(arrays)}")
    return [x if isinstance(x, Value) else typed(x) for x in arrays]


@register("concatenate")
def _concatenate(axis: Any = 0, copies: Any = False) -> Operator:
    given = checks.integer(axis, "axis")
    return (
        _ConcatenateByCopies(given)
        if copies
        else Operator("concatenate", {"axis": given}, partial(_as_one_nest, given))
    )


def _joined_shape(axis: int, first: Buffer, *others: Buffer) -> tuple[int, list[Size]]:
    """Checks that the operands fit together. Returns the axis, counted from the start, and the result's shape."""
    (place,) = checks.positions([axis], first)
    for x in others:
        pairs = enumerate(zip(x.shape, first.shape, strict=False))
        if (x.dtype, len(x.shape)) != (first.dtype, len(first.shape)) or any(
            checks.differ(*pair) for at, pair in pairs if at != place
        ):
            raise GraphError(
                f"{first.dtype}{shape_text(first)} and {x.dtype}{shape_text(x)} may differ only on axis {axis}"
            )
    columns = list(zip(*(x.shape for x in (first, *others)), strict=True))
    return place, [sum(sizes) if at == place else checks.simplest(*sizes) for at, sizes in enumerate(columns)]


def _as_one_nest(axis: int, first: Buffer, *others: Buffer) -> Compute:
    place, shape = _joined_shape(axis, first, *others)
    axes, parts, value = axes_over(shape), (first, *others), build.const(0, first.dtype)
    for x, start in zip(parts, accumulate((x.shape[place] for x in parts), initial=0), strict=False):
        value = padded_read(x, [each - start if each is axes[place] else each for each in axes], value)
    return Compute.of(axes, value)


class _ConcatenateByCopies(LoopOperator):
    """The form for many operands: one call of a copy loop for each."""

    def __init__(self, axis: int) -> None:
        def output_type(first: Buffer, *others: Buffer) -> Compute:
            return only_a_type(_joined_shape(axis, first, *others)[1], first.dtype)

        super().__init__("concatenate", {"axis": axis, "copies": True}, output_type)
        self._axis = axis

    @formerly(inputs="tensors")
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = [Tensor(tensor) for tensor in inputs]
        self.forward_types([value.type for value in values])
        return [Tensor(np.concatenate([value.numpy() for value in values], self._axis))]

    def parallel_steps(
        self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], target: GpuTarget
    ) -> list[ParallelStep]:
        (result,), place = outputs, self._axis % len(outputs[0].shape)
        steps: list[ParallelStep] = []
        for part, start in zip(inputs, accumulate((x.shape[place] for x in inputs), initial=0), strict=False):
            axes = axes_over(part.shape)
            offset = build.ravel([each + start if each is axes[place] else each for each in axes], result.shape)
            steps.append(Put(result, axes, offset, part[axes]))
        return steps

    def body(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], context: LoweringContext) -> OpaqueBody:
        *parts, result = parameters = [Buffer(each.name, each.dtype, each.shape) for each in (*inputs, *outputs)]
        rows, all_columns = product(result.shape[: self._axis]), product(result.shape[self._axis :])
        copy_function = cache(_ResultMatrix(result, rows, all_columns, context.target).copy_function)
        start, width = Var("start"), Var("width")
        calls: list[Statement] = []
        column: Size = 0
        for part in parts:
            if part.elements != 0:
                widest = columns = product(part.shape[self._axis :])
                if isinstance(columns, int) and columns > _MAX_EXACT_WIDTH:
                    widest = 1 << (columns - 1).bit_length()
                calls += [Assign(start, build.index(column)), Assign(width, build.index(columns))]
                calls.append(Call(copy_function(widest), (part, result, start, width)))
                column += columns
        return OpaqueBody(Function(self.name, (*parameters, context.record), tuple(calls), is_driver=True), ())


@dataclass(frozen=True)
class _ResultMatrix:
    """The result as a matrix, whose rows are the axes before the joined one. Each operand fills a band of columns."""

    result: Buffer
    rows: Size
    columns: Size
    target: Target

    def copy_function(self, widest: Size) -> Function:
        """A function that copies an operand into its band. Operands of similar width share one, to keep code small."""
        dtype, rows = self.result.dtype, self.rows
        part, result = Buffer("part", dtype, (rows * widest,)), Buffer("result", dtype, (self.result.elements,))
        start, given = Var("start", low=0, high=MAX_ELEMENTS), Var("width", low=1, high=most(widest))
        width = given if isinstance(widest, int) and widest > _MAX_EXACT_WIDTH else build.index(widest)
        lanes = min(self.target.vector_bytes // dtype.size, 1 << (most(widest) - 1).bit_length())

        def copy(row: Expr, first: Expr, count: Expr) -> Block:
            column = build.counter("column", count)
            place = row * self.columns + start + first + column
            store = Store(result, (place,), part[row * width + first + column])
            return loop(column, count, (store,), "vector" if lanes > 1 else "serial", lanes)

        def copy_columns(first: Expr, length: Expr) -> Block:
            count = build.op("max", build.op("min", width - first, length), 0)
            return parallel_for("row", rows, 1, lambda row: copy(row, first, count))

        threads = thread_count(rows + rows * widest // lanes, self.target)
        if estimate(rows) >= most(threads):
            body = parallel_for("row", rows, threads, lambda row: copy(row, build.index(0), width))
        else:
            body = parallel_chunks(widest, 4 * threads, copy_columns)
        return Function("copy", (part, result, start, given), body)
