"""Run-time checks for spans of an axis that data decides: where a cache is written, and how much of it is read.

Each check is a node of its own that needs no state, so it runs before any state is updated.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilery.codegen.triton.targets import GpuTarget
from tilery.graph.builder import Value, apply
from tilery.graph.opaque import LoopOperator, LoweringContext, OpaqueBody, only_a_type
from tilery.graph.operator import register
from tilery.graph.ops import checks
from tilery.graph.ops.indices import bounds_failure, check_index_dtype
from tilery.graph.parallel_steps import Fill, ParallelStep, Require, Rule
from tilery.graph.sizes import Dimension, size_of
from tilery.graph.types import Tensor
from tilery.ir import build
from tilery.ir.compute.definition import Compute, axes_over
from tilery.ir.expressions import Buffer, Expr, Size, static
from tilery.ir.statements import Function, Service, Store, branch, loop
from tilery.support.dtypes import INT64
from tilery.support.events import Failure, error_of
from tilery.support.keywords import formerly


class _CheckedSpans(LoopOperator):
    """Gives its integers as int64, and raises for one outside `_limits`. `extents` are a count and the axis's size."""

    _template: str
    """The message, of the integer and the count. The axis's size follows."""

    def __init__(self, name: str, extents: Any, about: Any) -> None:
        sizes, self._about = checks.extents(extents, 2), str(about)
        self._count, self._size = map(size_of, sizes)
        super().__init__(name, {"extents": sizes, "about": self._about}, self._define)

    @property
    @abstractmethod
    def _limits(self) -> tuple[Size, Size]:
        """The least and the greatest legal value."""

    @property
    def _failure(self) -> Failure:
        return bounds_failure(self._template, self._size, self._about)

    def _define(self, values: Buffer) -> Compute:
        check_index_dtype(values.dtype)
        return only_a_type(values.shape, INT64)

    @formerly(inputs="tensors")
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.forward_types([Tensor(tensor).type for tensor in inputs])
        values, (low, high) = Tensor(inputs[0]).numpy().astype(np.int64), map(static, self._limits)
        for wrong in values[(values < low) | (values > high)][:1]:
            raise error_of(self._failure, int(wrong), static(self._count))
        return [Tensor(values)]

    def parallel_steps(
        self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], target: GpuTarget
    ) -> list[ParallelStep]:
        (values,), (result,), axes = inputs, outputs, axes_over(inputs[0].shape)
        value = build.cast(values[axes], INT64)
        rule = Rule(self._is_legal(value), self._failure, (value, build.index(self._count)))
        return [Require(axes, [rule]), Fill(result, Compute.of(axes, value))]

    def _is_legal(self, value: Expr) -> Expr:
        low, high = (build.cast(build.index(end), INT64) for end in self._limits)
        return (value >= low) & (value <= high)

    def body(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], context: LoweringContext) -> OpaqueBody:
        given, result = (Buffer(each.name, each.dtype, (each.elements,)) for each in (*inputs, *outputs))
        place = build.counter("place", given.elements)
        value = build.cast(given[place], INT64)
        context.failures.append(self._failure)
        report = Service("fail", context.record, (build.index(len(context.failures)), value, build.index(self._count)))
        step = (*branch(self._is_legal(value), (), (report,)), Store(result, (place,), value))
        steps = loop(place, build.index(given.elements), step)
        return OpaqueBody(Function(self.name, (given, result, context.record), steps), ())


@register("checked_starts")
class _CheckedStarts(_CheckedSpans):
    _template = "the cache is full or the start is wrong: {1} position(s) from {0} on do not fit an axis of "

    def __init__(self, extents: Any, about: Any) -> None:
        super().__init__("checked_starts", extents, about)

    @property
    def _limits(self) -> tuple[Size, Size]:
        return -self._size, self._size - self._count


@register("checked_lengths")
class _CheckedLengths(_CheckedSpans):
    _template = "the length {0} is out of range: it must be from {1} to "

    def __init__(self, extents: Any, about: Any) -> None:
        super().__init__("checked_lengths", extents, about)

    @property
    def _limits(self) -> tuple[Size, Size]:
        return self._count, self._size


def checked_starts(starts: Value, count: Dimension, size: Dimension, about: str) -> Value:
    """The call raises unless `count` positions from each start on lie in an axis of `size`. Negative ones wrap."""
    return apply("checked_starts", [starts], {"extents": (count, size), "about": about}, None)


def checked_lengths(lengths: Value, size: Dimension, about: str) -> Value:
    """The call raises unless each length is from 0 to `size`."""
    return apply("checked_lengths", [lengths], {"extents": (0, size), "about": about}, None)
