"""Bounds checks for indices that come from data, such as token ids. Gathers and scatters share them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilery.codegen.triton.targets import GpuTarget
from tilery.graph.builder import Value, apply, constant
from tilery.graph.conditions import holds
from tilery.graph.node import Node, ancestors
from tilery.graph.opaque import LoopOperator, LoweringContext, OpaqueBody, only_a_type
from tilery.graph.operator import register
from tilery.graph.ops import checks
from tilery.graph.ops.checks import shape_text
from tilery.graph.parallel_steps import Fill, ParallelStep, Require, Rule, view
from tilery.graph.sizes import Dimension, dimension_of, size_of
from tilery.graph.subscripts import constant_indices
from tilery.graph.types import Tensor, as_shape
from tilery.ir import build
from tilery.ir.compute.definition import Compute, axes_over
from tilery.ir.expressions import Buffer, Expr, Size, static
from tilery.ir.statements import Block, Function, Service, Store, branch, loop
from tilery.support.dtypes import INT64, UINT64, Array, DType, as_dtype
from tilery.support.errors import GraphError, KernelBoundsError, brief
from tilery.support.events import ERRORS, Failure, error_of
from tilery.support.keywords import formerly


class IndexRange(NamedTuple):
    """The legal indices into an axis: -size up to size - 1, where the negative ones count from its end."""

    size: Size
    about: str
    """What the error message names as the source of the indices."""

    @property
    def _failure(self) -> Failure:
        return bounds_failure("the index {0} at position {1} is out of range for a size of ", self.size, self.about)

    @property
    def _count(self) -> Expr:
        return build.cast(build.index(self.size), INT64)

    def from_start(self, index: Expr) -> Expr:
        return build.select(index < 0, index + self._count, index)

    def check(self, indices: Array, positions: range | None = None) -> None:
        """For the interpreter: raises what compiled code would. `positions` places the indices in a larger tensor."""
        flat = indices.astype(np.int64).ravel()
        for wrong in np.flatnonzero((flat < -static(self.size)) | (flat >= static(self.size)))[:1]:
            raise error_of(self._failure, int(flat[wrong]), int(wrong if positions is None else positions[wrong]))

    def rule(self, index: Expr, position: Expr) -> Rule:
        return Rule((index >= -self._count) & (index < self._count), self._failure, (index, position))

    def guard(self, index: Expr, position: Expr, context: LoweringContext, if_legal: Block = ()) -> Block:
        """Code that runs `if_legal` for an int64 index in range. Any other is recorded, and the call then raises."""
        context.failures.append(self._failure)
        report = Service("fail", context.record, (build.index(len(context.failures)), index, position))
        return branch(self.rule(index, position).condition, if_legal, (report,))


def bounds_failure(template: str, size: Size, about: str) -> Failure:
    """The error whose message is the template, the size, and the source of the values that were out of range."""
    kind, source, given = ERRORS.index(KernelBoundsError), f", in {brief(about, 200)}", dimension_of(size)
    return (kind, template + str(given), source) if isinstance(given, int) else (kind, template, source, str(given))


def check_index_dtype(dtype: DType) -> None:
    if not dtype.is_integer or dtype is UINT64:
        raise GraphError(f"the indices must be integers that int64 holds, got {dtype}; cast them first")


def check_elementwise_indices(x: Buffer, indices: Buffer, axis: int) -> int:
    """The shape rule of `gather_elements` and `scatter_elements`. Returns the axis, counted from the start."""
    (place,) = checks.positions([axis], x)
    pairs = enumerate(zip(x.shape, indices.shape, strict=False))
    if len(indices.shape) != len(x.shape) or not all(
        holds(size >= count) for at, (size, count) in pairs if at != place
    ):
        raise GraphError(
            f"the indices must have the rank of x, and may be longer only along axis {place}; "
            f"got {shape_text(indices)} for an x of shape {shape_text(x)}"
        )
    return place


@register("checked_indices")
class _CheckedIndices(LoopOperator):
    """Raises for an index out of range, and otherwise gives the indices as int64 that count from the start."""

    def __init__(self, size: Any, about: Any) -> None:
        (self._size,), self._about = as_shape([size]), str(about)
        super().__init__("checked_indices", {"size": self._size, "about": self._about}, self._define)

    @property
    def _range(self) -> IndexRange:
        return IndexRange(size_of(self._size), self._about)

    def _define(self, indices: Buffer) -> Compute:
        check_index_dtype(indices.dtype)
        return only_a_type(indices.shape, INT64)

    @formerly(inputs="tensors")
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.forward_types([Tensor(tensor).type for tensor in inputs])
        indices = Tensor(inputs[0]).numpy()
        self._range.check(indices)
        return [Tensor(constant_indices(indices, static(self._range.size)))]

    def parallel_steps(
        self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], target: GpuTarget
    ) -> list[ParallelStep]:
        given, result = (view(each, each.elements) for each in (*inputs, *outputs))
        (place,) = axes_over(given.shape)
        index = build.cast(given[place], INT64)
        return [
            Require([place], [self._range.rule(index, place)]),
            Fill(result, Compute.of([place], self._range.from_start(index))),
        ]

    def body(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], context: LoweringContext) -> OpaqueBody:
        given, result = (Buffer(each.name, each.dtype, (each.elements,)) for each in (*inputs, *outputs))
        place = build.counter("place", given.elements)
        index = build.cast(given[place], INT64)
        step = (*self._range.guard(index, place, context), Store(result, (place,), self._range.from_start(index)))
        return OpaqueBody(
            Function(self.name, (given, result, context.record), loop(place, build.index(given.elements), step)), ()
        )


def source_of(indices: Any, reader: str) -> str:
    """What the error for an index out of range names: its reader, and its input if it comes from one named input."""
    inputs = [node for node in ancestors([indices]) if node.is_input] if isinstance(indices, Node) else []
    return f"{inputs[0].name}, as {reader} reads it" if len(inputs) == 1 and inputs[0].given_name else reader


def checked_indices(indices: Value, size: Dimension, reader: str) -> Value:
    """The indices as int64 that count from the start. Constants are checked here, and others when the graph runs."""
    check_index_dtype(as_dtype(indices.dtype))
    if indices.array is not None and isinstance(size, int):
        return constant(constant_indices(indices.array, size))
    return apply("checked_indices", [indices], {"size": size, "about": source_of(indices, reader)}, None)
