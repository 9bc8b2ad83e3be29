"""Reductions along axes: sum, mean, prod, max, min, any and all.

One with many terms and few results has two kernels, so that threads can share it. The first reduces blocks of terms,
and the second joins those. The blocks follow from the shape alone, so any number of threads gives the same bits.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilery.graph.builder import Value, apply
from tilery.graph.conditions import holds
from tilery.graph.expansion import ExpandingOperator
from tilery.graph.node import Node
from tilery.graph.operator import Operator, documented, register
from tilery.graph.ops import checks
from tilery.graph.ops.composition import with_dtype
from tilery.graph.scalars import Scalar, as_scalar
from tilery.graph.types import Tensor, buffer_for, is_static
from tilery.ir import build, visit
from tilery.ir.build import cast
from tilery.ir.compute.definition import Axis, Compute, Reducer, axis_names, volume
from tilery.ir.expressions import Buffer, Expr, static
from tilery.support.dtypes import BOOL, FLOAT64, INT64, UINT64, DType, as_dtype
from tilery.support.errors import GraphError
from tilery.support.keywords import formerly

REDUCERS = {
    "sum": Reducer.SUM, "mean": Reducer.SUM, "prod": Reducer.PRODUCT,
    "max": Reducer.MAX, "min": Reducer.MIN, "any": Reducer.MAX, "all": Reducer.MIN,
}  # fmt: skip
_LEAST_SPLIT = 1 << 17
"""Elements. Fewer are reduced before a second thread would wake."""
_MOST_RESULTS = 256
"""More can be shared among the threads, in whole vectors."""
_LEAST_BLOCKS, _BLOCKS, _MOST_BLOCKS = 8, 64, 4096
_LEAST_TERMS = 32


def total_dtype(dtype: DType) -> DType:
    """The dtype of a sum or a product of such elements."""
    return dtype if dtype.is_float else UINT64 if dtype.kind == "unsigned" else INT64


def reduction(kind: str, axes: Sequence[Axis], value: Expr, *, allows_empty: bool = False) -> Compute:
    """Reduces `value` over the reduction axes. As in NumPy, integers sum in 64 bits, and their mean is a float64."""
    count = build.index(volume([axis for axis in axes if axis.reduces]))
    dtype = value.dtype
    if kind in ("max", "min"):
        if not allows_empty and not all(holds(axis.extent > 0) for axis in axes if axis.reduces):
            raise GraphError(f"the {kind} of no elements is undefined")
    elif kind in ("any", "all"):
        dtype = BOOL
    elif not dtype.is_float:
        dtype = FLOAT64 if kind == "mean" else total_dtype(dtype)

    def finish(total: Expr) -> Expr:
        return cast(total / cast(count, total.dtype) if kind == "mean" else total, dtype)

    return Compute.of(axes, cast(value, dtype.arithmetic), REDUCERS[kind], finish)


def _whole(kind: str, x: Buffer, reduced: Collection[int], allows_empty: bool = False) -> Compute:
    names = axis_names(len(x.shape))
    axes = [Axis(names[place], size, reduces=place in reduced) for place, size in enumerate(x.shape)]
    return reduction(kind, axes, x[tuple(axes)], allows_empty=allows_empty)


class Reduction(ExpandingOperator):
    def __init__(self, kind: str, /, axis: Any = None, keepdims: Any = False, allows_empty: Any = False) -> None:
        self._given = None if axis is None else checks.integers(axis, "axis")
        self._keepdims, self._allows_empty = (
            checks.flag(keepdims, "keepdims"),
            checks.flag(allows_empty, "allows_empty"),
        )
        attrs = {"axis": self._given, "keepdims": self._keepdims}
        super().__init__(kind, attrs | ({"allows_empty": True} if self._allows_empty else {}), self._define)

    def _reduced(self, x: Buffer) -> list[int]:
        return sorted(range(len(x.shape)) if self._given is None else checks.positions(self._given, x))

    def _define(self, x: Buffer) -> Compute:
        compute = _whole(self.name, x, self._reduced(x), self._allows_empty)
        kept = tuple(1 if each.reduces else each.extent for each in compute.axes)
        return replace(compute, shape=kept) if self._keepdims else compute

    @formerly(inputs="tensors")
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return Operator.forward(self, inputs)

    def may_expand(self, operands: Sequence[Node]) -> bool:
        return self._blocks(operands[0]) is not None

    def _blocks(self, operand: Node) -> tuple[list[int], int] | None:
        """The axes of a block, and its size on the first of them. That divides the axis, since masks would be slow."""
        if not is_static(operand.type) or operand.operator.name == "reduce_blocks":
            return None
        x = buffer_for("x", operand.type)
        reduced, shape = self._reduced(x), list(map(static, x.shape))
        terms = math.prod(shape[place] for place in reduced)
        if x.size < _LEAST_SPLIT or x.size // terms > _MOST_RESULTS:
            return None
        last = max(place for place in reduced if shape[place] > 1)
        if math.prod(size for place, size in enumerate(shape[:last]) if place not in reduced) > 1:
            return None  # the threads share those results
        options = {
            math.prod(shape[each] for each in reduced[:start]) * count: (reduced[start:], shape[place] // count)
            for start, place in enumerate(reduced)
            for count in range(1, min(shape[place], _MOST_BLOCKS) + 1)
            if shape[place] % count == 0
        }
        fitting = [count for count in options if _LEAST_BLOCKS <= count <= min(_MOST_BLOCKS, terms // _LEAST_TERMS)]
        return options[min(fitting, key=lambda count: abs(math.log(count / _BLOCKS)))] if fitting else None

    def gpu_steps(self, *operands: Value) -> None:
        """A GPU's tiling splits a sum itself."""

    def steps(self, *operands: Value) -> Value | None:
        if (found := self._blocks(operands[0])) is None:
            return None
        x, result = buffer_for("x", operands[0].type), self.result_type([operands[0].type])
        blocks = apply("reduce_blocks", operands, {"kind": self.name, "axis": found[0], "size": found[1]}, None)
        total: Value = apply("sum" if self.name == "mean" else self.name, [blocks], self.attrs, None)
        if self.name == "mean":
            total = total / math.prod(static(x.shape[place]) for place in self._reduced(x))
        return with_dtype(total, as_dtype(result.dtype))


@register("reduce_blocks")
def _reduce_blocks(kind: Any, axis: Any, size: Any) -> Operator:
    """Reduces each `size` entries of the first of the axes, and all of the others. The result keeps every axis."""
    given, length = checks.integers(axis, "axis"), checks.integer(size, "size", 1)
    checks.option(kind, "kind", REDUCERS)

    def define(x: Buffer) -> Compute:
        reduced = checks.positions(given, x)
        if not reduced or not isinstance(extent := x.shape[reduced[0]], int) or extent % length:
            raise GraphError(f"{length} does not divide the first axis that is reduced")
        whole, place = _whole(kind, x, reduced), reduced[0]
        block, term = Axis("block", extent // length), Axis(whole.axes[place].name, length, reduces=True)
        value = visit.substitution({whole.axes[place]: block * length + term})(whole.value)
        axes = [*whole.axes[:place], block, term, *whole.axes[place + 1 :]]
        shape = tuple(1 if each.reduces else each.extent for each in axes if each is not term)
        return replace(Compute.of(axes, value, whole.reducer), shape=shape)

    return Operator("reduce_blocks", {"kind": kind, "axis": given, "size": length}, define)


def extreme_or_identity(kind: str, x: Any, axes: Sequence[int]) -> Value:
    """The "max" or the "min" over axes that are kept. Of no elements it is the lowest or the highest value."""
    may_be_empty = any(isinstance(size, str) or size == 0 for size in (x.shape[axis] for axis in axes))
    return apply(kind, [x], {"axis": axes, "keepdims": True, "allows_empty": may_be_empty}, None)


def _public(kind: str, summary: str) -> Callable[..., Any]:
    """Registers a reduction's operator, and returns its public function."""
    register(kind)(partial(Reduction, kind))

    def operator(x: Any, axis: Any = None, keepdims: bool = False, *, name: str | None = None) -> Any:
        over = list(axis) if isinstance(axis, tuple | list) else [axis]
        if isinstance(x, Scalar) or any(isinstance(each, Scalar) for each in over):
            if not over or not all(isinstance(each, Scalar) and each.function == "reduce_axis" for each in over):
                raise GraphError(f"{kind}: inside compute, axis must be one or more results of reduce_axis")
            return Scalar(kind, [as_scalar(x, kind), *over])
        return apply(kind, [x], {"axis": axis, "keepdims": keepdims}, name)

    return documented(
        operator, kind, f"{summary} over an axis, several, or all; inside `compute`, over a `reduce_axis`."
    )


sum_ = _public("sum", "The sum")
mean = _public("mean", "The mean")
prod = _public("prod", "The product")
any_ = _public("any", "Whether some element is not zero,")
all_ = _public("all", "Whether no element is zero,")
max_ = _public("max", "The largest element, or NaN if there is one,")
min_ = _public("min", "The smallest element, or NaN if there is one,")
