"""Scatters: a copy of a tensor, with updates written where indices say.

Threads follow the owner-computes rule: each element of the result belongs to one task, which applies its updates in
row-major order. So there are no atomics, and the result for repeated indices does not depend on the number of threads.
"""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import numpy as np

from tilery.codegen.triton.targets import GpuTarget
from tilery.graph.builder import Value, apply
from tilery.graph.opaque import LoopOperator, LoweringContext, OpaqueBody, only_a_type
from tilery.graph.operator import Operator, register
from tilery.graph.ops import checks
from tilery.graph.ops.checks import shape_text
from tilery.graph.ops.composition import axis_of, composite, shape_of, typed
from tilery.graph.ops.functions import apply_function
from tilery.graph.ops.indices import IndexRange, check_elementwise_indices, check_index_dtype, source_of
from tilery.graph.ops.spans import checked_starts
from tilery.graph.ops.tasks import most, parallel_chunks, parallel_for, tasks_for, thread_count
from tilery.graph.parallel_steps import Fill, ParallelStep, Put, Require, Rule, view
from tilery.graph.sizes import size_of
from tilery.graph.types import Tensor, as_shape
from tilery.ir import build
from tilery.ir.compute.definition import Axis, Compute, axes_over, extents
from tilery.ir.expressions import FALSE, Buffer, Expr, Size, product, static
from tilery.ir.hints import estimate
from tilery.ir.statements import Allocate, Block, Function, Store, branch, loop
from tilery.support.casting import convert
from tilery.support.dtypes import FLOAT64, INDEX, INT64, LONG_SUM, Array, DType, as_dtype
from tilery.support.errors import GraphError, brief
from tilery.support.keywords import formerly
from tilery.support.target import CACHE_LINE

_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_CYCLES_PER_INDEX = 3
_MIN_BYTES_PER_THREAD = 4 * CACHE_LINE
"""Threads divide rows or columns only in pieces of this size, to avoid false sharing of cache lines."""


class _Scatter(LoopOperator):
    """The base of both scatters. It checks the types, and has the interpreter and the accumulator for a reduction."""

    def __init__(self, name: str, reduction: Any, about: Any, **attrs: Any) -> None:
        if reduction not in (None, *_REDUCTIONS):
            raise GraphError(f"reduction must be None, 'add', 'mul', 'max' or 'min', got {brief(reduction)}")
        self._reduction, self._about = reduction, name if about is None else str(about)
        super().__init__(name, attrs | {"reduction": reduction, "about": self._about}, self._define)

    @abstractmethod
    def _check_shapes(self, x: Buffer, indices: Buffer, updates: Buffer) -> None: ...

    @abstractmethod
    def _offsets(self, shape: tuple[int, ...], indices: Array) -> Array:
        """For the interpreter: the row-major offset in the result of each update."""

    @abstractmethod
    def _loops(self, emitter: "_ScatterEmitter", indices: Buffer, shapes: Sequence[tuple[Size, ...]]) -> Block:
        """Copies x and applies the updates. `indices` is flat, and `shapes` has those of x and of the indices."""

    @abstractmethod
    def _rows(self, x: Buffer, indices: Buffer) -> tuple[Sequence[Axis], list[Rule], Expr, Sequence[Size]]:
        """For a GPU: axes over the updates, the rules for their indices, the row of x that each is for, its shape."""

    def _define(self, x: Buffer, indices: Buffer, updates: Buffer) -> Compute:
        check_index_dtype(indices.dtype)
        if updates.dtype is not x.dtype:
            raise GraphError(f"the updates must have the dtype of x, {x.dtype}, got {updates.dtype}; cast them first")
        self._check_shapes(x, indices, updates)
        return only_a_type(x.shape, x.dtype)

    def in_place(self) -> Operator:
        operator = copy.copy(self)
        operator.attrs, operator.aliased_operand = MappingProxyType({**self.attrs, "in_place": True}), 0
        return operator

    def _accumulator_dtype(self, dtype: DType, updates: Size, elements: Size) -> DType:
        """Narrow floats are rounded once, after their last update. A long sum would drift even in float32."""
        if self._reduction == "add" and dtype.is_float and (build.index(updates) > LONG_SUM * elements) is not FALSE:
            return FLOAT64
        return dtype.arithmetic if self._reduction in ("add", "mul") else dtype

    @formerly(inputs="tensors")
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.forward_types([Tensor(tensor).type for tensor in inputs])
        x, indices, updates = (Tensor(tensor).numpy() for tensor in inputs)
        offsets, dtype = self._offsets(x.shape, indices.astype(np.int64)).ravel(), as_dtype(x.dtype)
        running = self._accumulator_dtype(dtype, updates.size, x.size)
        result, values = (convert(each, running).flatten() for each in (x, updates))
        if self._reduction is None:  # NumPy does not promise which of several assignments to one element stays
            last = np.full(result.size, -1)
            np.maximum.at(last, offsets, np.arange(offsets.size))
            result[last >= 0] = values[last[last >= 0]]
        else:
            with np.errstate(all="ignore"):
                _REDUCTIONS[self._reduction].at(result, offsets, values)
        return [Tensor(convert(result, dtype).reshape(x.shape))]

    def parallel_steps(
        self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], target: GpuTarget
    ) -> list[ParallelStep]:
        (x, indices, updates), (result,) = inputs, outputs
        axes, rules, row, width = self._rows(x, indices)
        rows, number, column = (
            product(x.shape[: len(x.shape) - len(width)]),
            build.ravel(axes, extents(axes)),
            Axis("column", product(width)),
        )
        dtype = self._accumulator_dtype(x.dtype, updates.elements, x.elements)
        running = result if dtype is x.dtype else Buffer("running", dtype, result.shape)
        value = build.cast(view(updates, updates.elements)[number * column.extent + column], dtype)
        update = Put(running, [*axes, column], row * column.extent + column, value, combine=self._reduction)
        steps: list[ParallelStep] = [Require(axes, rules)] if rules else []
        if self.aliased_operand is None or running is not result:
            steps.append(Fill.of(running, lambda *at: build.cast(x[at], dtype)))
        if self._reduction is None:  # the updates of a row first agree on which of them is the last
            last, own = Buffer("last", INT64, (rows,)), build.cast(number, INT64)
            steps += [Put(last, axes, row, build.const(0, INT64)), Put(last, axes, row, own, combine="max")]
            update = replace(update, mask=build.op("eq", last[row], own))
        rounding = [Fill.of(result, lambda *at: build.cast(running[at], x.dtype))] if running is not result else []
        return [*steps, update, *rounding]

    def body(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], context: LoweringContext) -> OpaqueBody:
        x, indices, updates, result = flat = [
            Buffer(each.name, each.dtype, (each.elements,)) for each in (*inputs, *outputs)
        ]
        dtype, shapes = (
            self._accumulator_dtype(x.dtype, updates.elements, x.elements),
            [each.shape for each in inputs[:2]],
        )
        is_in_place = self.aliased_operand is not None
        running = result if dtype is x.dtype else Buffer(f"{result.name}_running", dtype, result.shape)
        emitter = _ScatterEmitter(result if is_in_place else x, updates, running, self._reduction, context)
        steps = self._loops(emitter, indices, shapes)
        if running is not result:
            steps = (Allocate(running), *steps, *replace(emitter, x=running, result=result).copy_all())
        if is_in_place:  # an index out of range must leave the caller's array as it was
            dry_run = self._loops(replace(emitter, result=result, only_checks=True), indices, shapes)
            steps = (*dry_run, *branch(build.op("eq", context.record[0], 0), steps))
        return OpaqueBody(Function(self.name, (*flat, context.record), steps), ["in place"] * is_in_place)


@dataclass(frozen=True)
class _ScatterEmitter:
    """Emits the loops that copy x to the result and apply updates to it. Its buffers are one-dimensional."""

    x: Buffer
    updates: Buffer
    result: Buffer
    reduction: str | None
    context: LoweringContext
    only_checks: bool = False
    """Whether it leaves out the updates, so that the loops only check the indices."""

    @property
    def lanes(self) -> int:
        return self.context.target.lanes(self.result.dtype)

    def threads_for(self, indices: Size) -> Size:
        moved = (0 if self.x is self.result else self.x.elements) + (0 if self.only_checks else self.updates.elements)
        cycles = 2 * moved // self.lanes + _CYCLES_PER_INDEX * indices
        return thread_count(cycles, self.context.target)

    def copy(self, start: Expr, length: Size) -> Block:
        if self.x is self.result:
            return ()
        return self._over(
            length, lambda i: Store(self.result, (start + i,), build.cast(self.x[start + i], self.result.dtype))
        )

    def copy_all(self) -> Block:
        if self.x is self.result:
            return ()
        # If one thread then applies many updates, a parallel copy would only leave the data in other cores' caches.
        is_parallel = estimate(self.x.elements) >= 4 * estimate(self.updates.elements)
        return parallel_chunks(self.x.elements, self.threads_for(0) if is_parallel else 1, self.copy)

    def update(self, offset: Expr, source: Expr, length: Size = 1) -> Block:
        """Applies `length` consecutive updates, from `source` on, to the result from `offset` on."""

        def store(i: Expr) -> Store:
            value = build.cast(self.updates[source + i], self.result.dtype)
            if self.reduction is not None:
                function = {"max": "maximum", "min": "minimum"}.get(self.reduction, self.reduction)
                value = apply_function(function, [self.result[offset + i], value])
            return Store(self.result, (offset + i,), value)

        return () if self.only_checks else self._over(length, store)

    def _over(self, length: Size, store: Callable[[Expr], Store]) -> Block:
        if length == 1:
            return (store(build.index(0)),)
        element, count = build.counter("element", length), build.index(length)
        lanes = min(self.lanes, 1 << max(1, count.high - 1).bit_length())
        return loop(element, count, (store(element),), "vector", lanes)


@register("scatter_elements")
class _ScatterElements(_Scatter):
    def __init__(self, axis: Any = 0, reduction: Any = None, about: Any = None) -> None:
        self._axis = checks.integer(axis, "axis")
        super().__init__("scatter_elements", reduction, about, axis=self._axis)

    def _check_shapes(self, x: Buffer, indices: Buffer, updates: Buffer) -> None:
        check_elementwise_indices(x, indices, self._axis)
        _check_updates(updates, indices.shape, "that of the indices")

    def _offsets(self, shape: tuple[int, ...], indices: Array) -> Array:
        IndexRange(shape[self._axis], self._about).check(indices)
        places: list[Array] = list(np.indices(indices.shape, sparse=True))
        places[self._axis] = indices
        return np.arange(math.prod(shape)).reshape(shape)[tuple(places)]

    def _rows(self, x: Buffer, indices: Buffer) -> tuple[Sequence[Axis], list[Rule], Expr, Sequence[Size]]:
        axes, axis = axes_over(indices.shape), self._axis % len(x.shape)
        bounds, index = IndexRange(x.shape[axis], self._about), build.cast(indices[axes], INT64)
        place = [*axes[:axis], build.cast(bounds.from_start(index), INDEX), *axes[axis + 1 :]]
        return axes, [bounds.rule(index, build.ravel(axes, indices.shape))], build.ravel(place, x.shape), ()

    def _loops(self, emitter: _ScatterEmitter, indices: Buffer, shapes: Sequence[tuple[Size, ...]]) -> Block:
        """An update moves only along the axis, so threads can divide any other axis without conflicts."""
        (shape, counts), threads = shapes, emitter.threads_for(indices.elements)
        axis = self._axis % len(shape)
        bounds, plane = IndexRange(shape[axis], self._about), product(shape[axis:])

        def update(own: Sequence[Expr], spans: Sequence[tuple[Size, Size]]) -> Block:
            """Loops over the updates whose leading indices are `own`, with a (start, length) for each later axis."""
            if spans:
                (start, length), step = spans[0], build.counter("update", spans[0][1])
                return loop(step, build.index(length), update([*own, start + step], spans[1:]))
            position = build.ravel(own, counts)
            index = build.cast(indices[position], INT64)
            place = [*own[:axis], build.cast(bounds.from_start(index), INDEX), *own[axis + 1 :]]
            return bounds.guard(index, position, emitter.context, emitter.update(build.ravel(place, shape), position))

        spans: list[tuple[Size, Size]] = [(0, count) for count in counts]
        planes = product(shape[:axis])
        if indices.elements == 0:
            return emitter.copy_all()
        if estimate(planes) >= most(threads) and shape[:axis] == counts[:axis]:
            # Each plane is updated while its copy is in cache.
            return parallel_for(
                "plane",
                planes,
                tasks_for(threads),
                lambda at: (*emitter.copy(at * plane, plane), *update(build.unravel(at, shape[:axis]), spans[axis:])),
            )
        pieces = {
            place: build.smaller(
                build.smaller(count, threads),
                count * product(shape[place + 1 :]) * emitter.x.dtype.size // _MIN_BYTES_PER_THREAD,
            )
            for place, count in enumerate(counts)
            if place != axis
        }
        if not pieces:
            return *emitter.copy_all(), *update([], spans)
        cut = max(pieces, key=lambda place: most(pieces[place]))
        return (
            *emitter.copy_all(),
            *parallel_chunks(counts[cut], pieces[cut], lambda *run: update([], [*spans[:cut], run, *spans[cut + 1 :]])),
        )


@register("scatter_nd")
class _ScatterND(_Scatter):
    def __init__(self, reduction: Any = None, about: Any = None) -> None:
        super().__init__("scatter_nd", reduction, about)

    def _check_shapes(self, x: Buffer, indices: Buffer, updates: Buffer) -> None:
        depth = indices.shape[-1] if indices.shape else None
        if not isinstance(depth, int) or depth > len(x.shape):
            raise GraphError(
                "the last axis of the indices holds coordinates, so its size must be a number up to the rank of x; "
                f"got {shape_text(indices)} for an x of shape {shape_text(x)}"
            )
        _check_updates(updates, (*indices.shape[:-1], *x.shape[depth:]), "a slice of x for each row of the indices")

    def _offsets(self, shape: tuple[int, ...], indices: Array) -> Array:
        *rows, depth = indices.shape
        columns = tuple(indices[..., place] for place in range(depth))
        for place, column in enumerate(columns):
            IndexRange(shape[place], self._about).check(column, range(place, indices.size, depth))
        return np.broadcast_to(np.arange(math.prod(shape)).reshape(shape)[columns], (*rows, *shape[depth:]))

    def _rows(self, x: Buffer, indices: Buffer) -> tuple[Sequence[Axis], list[Rule], Expr, Sequence[Size]]:
        axes, depth, rules, places = axes_over(indices.shape[:-1]), static(indices.shape[-1]), [], []
        for place, size in enumerate(x.shape[:depth]):
            bounds, index = IndexRange(size, self._about), build.cast(indices[(*axes, place)], INT64)
            rules.append(bounds.rule(index, build.ravel(axes, indices.shape[:-1]) * depth + place))
            places.append(build.cast(bounds.from_start(index), INDEX))
        return axes, rules, build.ravel(places, x.shape[:depth]), x.shape[depth:]

    def _loops(self, emitter: _ScatterEmitter, indices: Buffer, shapes: Sequence[tuple[Size, ...]]) -> Block:
        shape, (*counts, last) = shapes
        depth = static(last)
        rows, width, count = product(shape[:depth]), product(shape[depth:]), product(counts)
        number = build.counter("update", count)
        positions = [number * depth + place for place in range(depth)]
        given = [build.cast(indices[position], INT64) for position in positions]
        bounds = [IndexRange(size, self._about) for size in shape[:depth]]
        places = [build.cast(each.from_start(index), INDEX) for each, index in zip(bounds, given, strict=True)]
        row = build.ravel(places, shape[:depth])

        def for_each_update(step: Block) -> Block:
            for each, index, position in reversed(list(zip(bounds, given, positions, strict=True))):
                step = each.guard(index, position, emitter.context, step)
            return loop(number, build.index(count), step)

        update = emitter.update(row * width, number * width, width)
        if estimate(width) * emitter.x.dtype.size < _MIN_BYTES_PER_THREAD or rows == 0:
            return *emitter.copy_all(), *for_each_update(update)

        def for_rows(start: Expr, length: Expr) -> Block:
            """Each thread reads all the indices and applies those in its own rows, which pays if the rows are wide."""
            is_own = (row >= start) & (row < start + length)
            return *emitter.copy(start * width, length * width), *for_each_update(branch(is_own, update))

        # Without rows there is no chunk, but the indices must still be refused.
        unplaced = () if isinstance(rows, int) else for_each_update(())
        return branch(build.index(rows) > 0, parallel_chunks(rows, emitter.threads_for(0), for_rows), unplaced)


def _check_updates(updates: Buffer, shape: Sequence[Size], rule: str) -> None:
    if len(updates.shape) != len(shape) or any(map(checks.differ, updates.shape, shape)):
        wanted = shape_text(replace(updates, shape=tuple(shape)))
        raise GraphError(f"the updates must have the shape {wanted}, {rule}; got {shape_text(updates)}")


def scatter_elements(
    x: Any, indices: Any, updates: Any, axis: int = 0, reduction: str | None = None, *, name: str | None = None
) -> Value:
    """A copy of x with `result[indices[i, j], j] = updates[i, j]`, for axis 0 of a matrix, as in `put_along_axis`.

    Of several updates to one element the last stays, or `reduction` ("add", "mul", "max" or "min") combines them
    with x's own. A negative index counts from the end, and one out of range makes the call raise.
    """
    attrs = {"axis": axis, "reduction": reduction, "about": source_of(indices, name or "scatter_elements")}
    return apply("scatter_elements", [x, indices, updates], attrs, name)


def scatter_nd(x: Any, indices: Any, updates: Any, reduction: str | None = None, *, name: str | None = None) -> Value:
    """A copy of x with `result[tuple(indices[i])] = updates[i]`. The rules are those of `scatter_elements`."""
    attrs = {"reduction": reduction, "about": source_of(indices, name or "scatter_nd")}
    return apply("scatter_nd", [x, indices, updates], attrs, name)


@register("slice_coordinates")
def _slice_coordinates(shape: Any, extents: Any, wraps: Any) -> Operator:
    """The indices with which `scatter_nd` does the work of `scatter_slices`. The operand, if any, is the starts.

    `shape` is that of the updates up to the axis, and `extents` holds the length of that axis in x.
    """
    sizes, (length,), is_circular = as_shape(shape), checks.extents(extents, 1), checks.flag(wraps, "wraps")
    if len(sizes) < 2:
        raise GraphError(f"the shape needs a batch and one more axis, got {sizes}")

    def define(starts: Buffer | None = None) -> Compute:
        *leading, step, coordinate = axes = axes_over([*map(size_of, sizes), len(sizes)])
        value = build.cast(step, INT64)
        if starts is not None:
            check_index_dtype(starts.dtype)
            if len(starts.shape) != 1 or checks.differ(starts.shape[0], leading[0].extent):
                raise GraphError(
                    f"starts must have the shape {sizes[:1]}, one for each sample; got {shape_text(starts)}"
                )
            value = build.cast(starts[leading[0]], INT64) + value
        if is_circular:
            value %= build.cast(build.index(size_of(length)), INT64)
        for place, axis in enumerate(leading):
            value = build.select(build.op("eq", coordinate, place), build.cast(axis, INT64), value)
        return Compute.of(axes, value)

    return Operator("slice_coordinates", {"shape": sizes, "extents": (length,), "wraps": is_circular}, define)


@composite
def scatter_slices(
    x: Any, starts: Any, updates: Any, axis: int = -2, mode: str = "raise", *, name: str | None = None
) -> Value:
    """A copy of x with `updates[b]` written along an axis from `starts[b]` on, as a key-value cache is extended.

    The first axis is the batch, and `starts` may be None for zeros. A position past the end makes the call raise, or
    with the mode "wrap" continues from the beginning.
    """
    x, updates = typed(x), typed(updates)
    if (axis := axis_of(x, axis)) == 0 or len(shape_of(updates)) != len(shape_of(x)):
        raise GraphError(
            f"the axis must not be the batch's, and the updates need the rank of x; got the axis {axis}, "
            f"and the shapes {x.shape} and {updates.shape}"
        )
    wraps = checks.option(mode, "mode", ("raise", "wrap")) == "wrap"
    attrs = {"shape": shape_of(updates)[: axis + 1], "extents": [shape_of(x)[axis]], "wraps": wraps}
    about = source_of(starts, name or "scatter_slices")
    if starts is not None and not wraps:
        starts = checked_starts(typed(starts), shape_of(updates)[axis], shape_of(x)[axis], about)
    indices = apply("slice_coordinates", [] if starts is None else [starts], attrs, None)
    return apply("scatter_nd", [x, indices, updates], {"about": about}, name)
