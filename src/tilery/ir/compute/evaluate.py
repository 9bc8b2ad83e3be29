"""Evaluates a Compute with NumPy, as the reference for compiled code."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from tilery.ir import interpreter, semantics
from tilery.ir.compute.definition import Axis, Compute, Reducer, factors_in_words, is_dot_product
from tilery.ir.expressions import Buffer, Expr, Op, Var, static
from tilery.support.casting import convert
from tilery.support.dtypes import Array

_MAX_ELEMENTS = 1 << 22
"""A larger iteration space is evaluated in parts."""

Box = dict[Axis, range]
"""A part of the iteration space: a range for each axis."""


def evaluate(compute: Compute, arrays: Mapping[Buffer, Array], *, magnitudes: bool = False) -> Array:
    """The output. With `magnitudes`, a sum adds its terms' absolute values, which bounds its rounding error."""
    box = {axis: range(static(axis.extent)) for axis in compute.axes}
    evaluator = _Evaluator(compute, arrays, magnitudes)
    parallel = {axis: box[axis] for axis in compute.parallel_axes}
    sizes = tuple(map(len, parallel.values()))
    output = np.empty(sizes, compute.dtype.numpy)
    if output.size:
        reduced = evaluator.reduced(box)
        output[...] = evaluator.value(compute.epilogue, parallel, {compute.result: reduced})
    return output.reshape(tuple(map(static, compute.shape)))


def _products(value: Expr) -> list[Sequence[Expr]]:
    """The factors of each product that the value is the sum of."""
    return [*factors_in_words(*value.operands[:2])] if is_dot_product(value) else [_factors(value)]


def _factors(value: Expr) -> list[Expr]:
    """The factors of a product. `einsum` sums over them without an array of all the products."""
    if isinstance(value, Op) and value.name == "mul":
        left, right = value.operands
        if left.reads != right.reads:
            return _factors(left) + _factors(right)
    return [value]


class _Evaluator:
    def __init__(self, compute: Compute, arrays: Mapping[Buffer, Array], magnitudes: bool) -> None:
        self._compute, self._arrays, self._magnitudes = compute, arrays, magnitudes
        self._dtype = compute.value.dtype
        self._products = _products(compute.value) if compute.reducer is Reducer.SUM else [[compute.value]]

    def value(self, expression: Expr, box: Box, known: Mapping[Var, Array] | None = None) -> Array:
        """Evaluates over `box`. The result has a dimension for each axis, of length 1 where that is unused."""
        grids: dict[Var, Array] = dict(zip(box, np.ix_(*box.values()), strict=True))
        result = interpreter.evaluate(expression, {**grids, **(known or {})}, self._read)
        return result if result.ndim else result.reshape((1,) * len(box))

    def _read(self, buffer: Buffer, indices: list[Array], mask: Array) -> Array:
        array = self._arrays[buffer]
        zero = np.zeros((), array.dtype)
        if not array.size:
            return zero
        inside = tuple(np.clip(index, 0, size - 1) for index, size in zip(indices, array.shape, strict=True))
        return np.asarray(array[inside] if mask.ndim == 0 and mask else np.where(mask, array[inside], zero))

    def reduced(self, box: Box) -> Array:
        """The values before the epilogue, over the parallel axes of `box`."""
        compute = self._compute
        shape = tuple(len(box[axis]) for axis in compute.parallel_axes)
        if compute.reducer is not None and not all(box.values()):
            return np.broadcast_to(self.value(compute.reducer.identity(self._dtype), {}), shape)
        for factor in self._products[0]:
            used = [axis for axis in box if axis in factor.reads]
            if math.prod(len(box[axis]) for axis in used) > _MAX_ELEMENTS:
                return self._reduced_in_halves(box, max(used, key=lambda axis: len(box[axis])))
        if compute.reducer is Reducer.SUM:
            with np.errstate(all="ignore"):
                return convert(
                    np.asarray(reduce(np.add, (self._summed_by_einsum(each, box) for each in self._products))),
                    self._dtype,
                )
        values = self.value(compute.value, box)
        if compute.reducer is not None:
            positions = tuple(position for position, axis in enumerate(box) if axis.reduces)
            if compute.reducer is Reducer.PRODUCT:  # a factor repeats along the axes that it does not depend on
                values = np.broadcast_to(values, tuple(map(len, box.values())))
            with np.errstate(all="ignore"):
                values = semantics.PRIMITIVES[compute.reducer.value].reduce(values, positions, values.dtype)  # type: ignore[attr-defined]
        return np.broadcast_to(values, shape)

    def _reduced_in_halves(self, box: Box, axis: Axis) -> Array:
        middle = len(box[axis]) // 2
        halves = [self.reduced(box | {axis: part}) for part in (box[axis][:middle], box[axis][middle:])]
        if axis.reduces and self._compute.reducer is not None:
            return semantics.apply(self._compute.reducer.value, self._dtype, halves)
        return np.concatenate(halves, self._compute.parallel_axes.index(axis))

    def _summed_by_einsum(self, factors: Sequence[Expr], box: Box) -> Array:
        wide = np.dtype(np.float64) if self._dtype.is_float else self._dtype.numpy
        lengths = [len(span) for span in box.values()]
        operands: list[object] = []
        covered: set[int] = set()
        for factor in factors:
            values = self.value(factor, box).astype(wide)
            positions = [position for position, length in enumerate(values.shape) if length > 1]
            operands += [(np.abs(values) if self._magnitudes else values).squeeze(), positions]
            covered.update(positions)
        for position in sorted(set(range(len(box))) - covered):
            operands += [np.ones(lengths[position], wide), [position]]
        kept = [position for position, axis in enumerate(box) if not axis.reduces]
        return np.asarray(np.einsum(*operands, kept, optimize=True))  # type: ignore[call-overload]
