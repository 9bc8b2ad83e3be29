"""Checks indices that come from data, such as token ids, before anything is looked up with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilery.compute.definition import Compute, axes_over
from tilery.counts import whole_number
from tilery.dtypes import INT64, MAX_ELEMENTS
from tilery.errors import GraphError, KernelBoundsError, brief
from tilery.events import ERRORS, error_of
from tilery.graph.builder import Value, apply
from tilery.graph.opaque import Body, Host, OpaqueOperator
from tilery.graph.operator import register
from tilery.graph.types import Tensor
from tilery.ir import build
from tilery.ir.expressions import Buffer, Expr
from tilery.ir.statements import Function, Service, Store, branch, loop


@register("checked_indices")
class _CheckedIndices(OpaqueOperator):
    def __init__(self, size: Any, about: Any) -> None:
        self._size = whole_number(size, "size", 0, MAX_ELEMENTS, GraphError)
        template = f"the index {{0}} at position {{1}} is out of range for a size of {self._size}"
        self._failure = ERRORS.index(KernelBoundsError), template, f", in {brief(about, 200)}"
        super().__init__("checked_indices", {"size": self._size, "about": str(about)}, self._define, is_built_in=True)

    def _define(self, indices: Buffer) -> Compute:
        if indices.dtype.kind != "signed":
            raise GraphError(f"takes signed integers, got {indices.dtype}")
        axes = axes_over(indices.shape)
        return Compute.of(axes, self._from_start(build.cast(indices[axes], INT64)))

    def _from_start(self, index: Expr) -> Expr:
        return build.select(index < 0, index + self._size, index)

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        given = Tensor(tensors[0]).data.astype(np.int64)
        for position in np.flatnonzero((given < -self._size) | (given >= self._size))[:1]:
            raise error_of(self._failure, int(given[position]), int(position))
        return super().forward(tensors)

    def body(self, tensors: Sequence[Buffer], host: Host) -> Body:
        given, result = (Buffer(each.name, each.dtype, (each.size,)) for each in tensors)
        place = build.counter("place", given.size)
        index = build.cast(given[place], INT64)
        host.failures.append(self._failure)
        report = Service("fail", host.record, (build.index(len(host.failures)), index, place))
        check = branch((index < -self._size) | (index >= self._size), (report,))
        steps = loop(place, build.index(given.size), (*check, Store(result, (place,), self._from_start(index))))
        return Body(Function(self.name, (given, result, host.record), steps), ())


def checked_indices(indices: Any, size: int, about: str) -> Value:
    """As int64, with negative ones counted from the end. One out of range makes the call raise, naming `about`."""
    return apply("checked_indices", [indices], {"size": size, "about": about}, None)
