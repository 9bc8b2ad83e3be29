"""Exact products of 8-bit integers, for matmul and convolution: zero points, and the target's dot products.

Before:  matmul(a - a_zero, b - b_zero)
After:   matmul(words(a), words(b), words=True) - a_zero * column sums of (b - b_zero) - b_zero * row sums of a

One term of the new product is the dot product of two words, so it is scheduled like any product of 32-bit numbers,
with a quarter of the terms. The instructions want unsigned bytes on one side and signed ones on the other; the other
kinds are moved by 128, with their zero points. If the operands are dequantised, their scales multiply the finished sum.
All of that fuses as the epilogue. Scales that change along the sum are for `block_products`.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from tilery.graph.builder import Value, apply
from tilery.graph.expansion import ExpandingOperator
from tilery.graph.node import Node
from tilery.graph.operator import Operator
from tilery.graph.ops.block_products import block_product, fits_blocks
from tilery.graph.ops.composition import dtype_of, shape_of, with_dtype, with_shape
from tilery.graph.ops.quantised_operands import QuantisedOperand, holds_bytes, quantised_operand
from tilery.graph.ops.words import WORD_BYTES, columns_as_words, rows_as_words
from tilery.graph.types import Tensor
from tilery.support.dtypes import INT8, INT32, UINT8, DType, as_dtype
from tilery.support.keywords import formerly

_MOST_EXACT_TERMS = (1 << 31) // (255 * 255)
"""A longer sum of dequantised bytes could overflow int32, and stays a sum of floats."""
_FEWEST_TERMS, _FEWEST_COLUMNS = 3, 4
"""With fewer, most of each word or vector would be padding."""


class IntegerProduct(ExpandingOperator):
    """A matmul or a convolution. It sums over the last axis of `a` and the last but one of `b`."""

    def may_expand(self, operands: Sequence[Node]) -> bool:
        return all(map(holds_bytes, operands))

    @formerly(inputs="tensors")
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return Operator.forward(self, inputs)

    def gpu_steps(self, *operands: Value) -> Value | None:
        """Tensor cores take signed bytes on both sides, and need no words."""
        return None if all(dtype_of(each) is INT8 for each in operands) else self.steps(*operands, in_words=False)

    def steps(self, *operands: Value, in_words: bool = True) -> Value | None:
        a, b = map(quantised_operand, operands) if all(map(holds_bytes, operands)) else (None, None)
        if a is None or b is None:
            return None
        dtype = as_dtype(self.result_type([each.type for each in operands]).dtype)
        if not self._fits_words(a, b):
            is_in_blocks = in_words and self.name == "matmul" and fits_blocks(a, b)
            return with_dtype(block_product(a, b), dtype) if is_in_blocks else None
        total = self._exact(a, b, in_words)
        if scales := [with_dtype(each.scale, dtype.arithmetic) for each in (a, b) if each.scale is not None]:
            total = with_dtype(total, dtype.arithmetic) * reduce(Value.__mul__, scales)
        return with_dtype(total, dtype)

    def _summed_axes(self, b: Value) -> range:
        return range(-2 if self.name == "matmul" else -len(shape_of(b)), -1)

    def _fits_words(self, a: QuantisedOperand, b: QuantisedOperand) -> bool:
        left, right = shape_of(a.integers), shape_of(b.integers)
        if len(right) < 2 or b.bits < 8 or isinstance(self.attrs.get("padding"), str):
            return False
        constant_along = range(-1 if self.name == "matmul" else -len(left), 0)
        if any(map(a.varies_along, constant_along)) or any(map(b.varies_along, self._summed_axes(b.integers))):
            return False
        terms = math.prod(right[axis] for axis in self._summed_axes(b.integers))
        if (a.scale is not None or b.scale is not None) and not (isinstance(terms, int) and terms <= _MOST_EXACT_TERMS):
            return False
        if len(left) < 2 and max(len(shape_of(each)) for each in (b.zero, b.scale, a.integers) if each is not None) > 1:
            return False
        depth, columns = (size if isinstance(size, int) else None for size in right[-2:])
        if self.attrs.get("groups", 1) > 1:
            return depth is not None and depth % WORD_BYTES == 0 and _moved_zero(b, INT8) is None
        return (depth is None or depth >= _FEWEST_TERMS) and (columns is None or columns >= _FEWEST_COLUMNS)

    def _exact(self, a: QuantisedOperand, b: QuantisedOperand, in_words: bool) -> Value:
        """The product of the integers less their zero points, in int32."""
        attrs, is_convolution = dict(self.attrs), self.name != "matmul"
        left_dtype = UINT8 if in_words else INT8
        left, right = _moved(a.integers, left_dtype), _moved(b.integers, INT8)
        left_zero, right_zero = _moved_zero(a, left_dtype), _moved_zero(b, INT8)
        if is_convolution and left_zero is not None:
            left, attrs["padding"] = _padded_with(left, attrs["padding"], left_zero), 0
        if in_words and (excess := -shape_of(left)[-1] % WORD_BYTES) != 0:
            left = apply("pad", [left], {"padding": {-1: (0, excess)}})
        if in_words:
            total: Value = apply(self.name, [rows_as_words(left), columns_as_words(right)], attrs | {"words": True})
        else:
            total = apply(self.name, [left, right], attrs)
        if left_zero is not None:
            weights = with_dtype(right, INT32) if right_zero is None else with_dtype(right, INT32) - right_zero
            columns = apply("sum", [weights], {"axis": self._summed_axes(right), "keepdims": len(shape_of(left)) > 1})
            total = total - left_zero * with_dtype(columns, INT32)
        if right_zero is not None:
            rows = with_shape(apply("einsum", [left], {"spec": "...k->..."}), [*shape_of(left)[:-1], 1])
            if is_convolution:
                window = {key: attrs[key] for key in ("stride", "padding", "dilation")}
                rows = apply("sum_pool", [rows], window | {"kernel_size": shape_of(right)[:-2], "ceil_mode": False})
            total = total - right_zero * with_dtype(rows, INT32)
        return total


def _moved(x: Value, dtype: DType) -> Value:
    """The bytes with 128 added or subtracted, if they are not of that dtype."""
    return x if dtype_of(x) is dtype else with_dtype(with_dtype(x, UINT8) ^ 0x80, dtype)


def _moved_zero(x: QuantisedOperand, dtype: DType) -> Value | int | None:
    """The zero point of the bytes that `_moved` gives, in int32; None if there is none."""
    step = 0 if dtype_of(x.integers) is dtype else 128 if dtype is UINT8 else -128
    return step or None if x.zero is None else with_dtype(x.zero, INT32) + step


def _padded_with(x: Value, margins: Any, fill: Value | int) -> Value:
    """Pads the spatial axes with a number that may be known only at run time."""
    spatial = range(1, len(shape_of(x)) - 1)
    if not isinstance(margins, dict):
        pairs = margins if isinstance(margins[0], tuple) else [margins] * len(spatial)
        margins = dict(enumerate(pairs))
    padding = {spatial[axis]: sides for axis, sides in margins.items() if sides != (0, 0)}
    fill = fill if isinstance(fill, int) else with_shape(with_dtype(fill, dtype_of(x)), ())
    return apply("pad", [x ^ fill], {"padding": padding}) ^ fill if padding else x
