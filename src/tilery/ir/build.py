"""Smart constructors: they build expressions, with constant folding and algebraic simplification.

There is no separate simplifier, since a pass that rebuilds a node thereby simplifies it. Floats are folded only where
the result is the same for NaN, infinities and signed zeros.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce

import numpy as np

from tilery.ir import linear, polynomial, semantics
from tilery.ir.expressions import (
    FALSE,
    TRUE,
    Buffer,
    Const,
    Expr,
    Load,
    Number,
    Op,
    Operand,
    Shuffle,
    Size,
    Var,
    plain,
)
from tilery.support.casting import convert
from tilery.support.dtypes import BOOL, FLOAT32, INDEX, INT64, DType


def const(value: Number, dtype: DType) -> Expr:
    """A constant of `value` rounded to `dtype`; an integer must fit."""
    if dtype is INDEX:
        return _index_constant(int(value))
    if dtype.is_float:
        return Const(float(convert(np.asarray(value, np.float64), dtype)), dtype)
    return Const(bool(value) if dtype is BOOL else int(value), dtype)


def index(size: Size) -> Expr:
    """A size as an index expression."""
    return size if isinstance(size, Expr) else _index_constant(size)


@lru_cache(maxsize=4096, typed=True)
def _index_constant(value: int) -> Expr:
    """Keeps recent constants alive: sizes recur all the time, and the intern table holds nodes only weakly."""
    return Const(value, INDEX)


def counter(name: str, count: Size) -> Var:
    """A variable that runs from 0 to `count` - 1."""
    return Var(name, low=0, high=max(0, index(count).high - 1))


def op(name: str, *given: Operand) -> Expr:
    """Applies a primitive to operands of one dtype. Python numbers are converted to that dtype."""
    dtype = next(operand.dtype for operand in given if isinstance(operand, Expr))
    operands = tuple([operand if isinstance(operand, Expr) else const(operand, dtype) for operand in given])
    for operand in operands:
        assert operand.dtype is dtype, f"{name} of mixed dtypes: {operands}"
    if name in semantics.COMPARISONS and operands[0] is operands[1] and not dtype.is_float:
        return TRUE if name in ("le", "eq") else FALSE
    if dtype is INDEX:
        simpler = _simplify_index(name, *operands)
    else:
        simpler = _simplify_logic(name, *operands) if dtype is BOOL else None
    if simpler is not None:
        return simpler
    return _fold_constants(name, BOOL if name in semantics.COMPARISONS else dtype, operands)


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    dtype = next(value.dtype for value in (if_true, if_false) if isinstance(value, Expr))
    first, second = (value if isinstance(value, Expr) else const(value, dtype) for value in (if_true, if_false))
    if condition is TRUE or first is second:
        return first
    if condition is FALSE:
        return second
    return Op("select", dtype, (condition, first, second))


def or_else(value: Expr, mask: Expr, fill: Expr) -> Expr:
    """`value` where the mask holds and `fill` elsewhere. A load with that mask needs no select for a fill of 0."""
    if isinstance(value, Load) and value.mask is mask and fill is const(0, fill.dtype):
        return value
    return select(mask, value, fill)


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype is dtype:
        return value
    # Narrow floats convert only from floats and to float32, which keeps their expansion small.
    through_float32 = dtype is not FLOAT32 if value.dtype.is_narrow_float else not value.dtype.is_float
    if through_float32 and (value.dtype.is_narrow_float or dtype.is_narrow_float):
        value = cast(value, FLOAT32)
    was_index = isinstance(value, Op) and value.name == "cast" and value.operands[0].dtype is INDEX
    if dtype is INDEX and value.dtype is INT64 and was_index:
        return value.operands[0]
    return _fold_constants("cast", dtype, (value,))


def bitcast(value: Expr, dtype: DType) -> Expr:
    assert value.dtype.size == dtype.size
    if isinstance(value, Op) and value.name == "bitcast":
        value = value.operands[0]
    if isinstance(value, Const) and not dtype.is_float:  # a float constant would lose a NaN's payload
        return _fold_constants("bitcast", dtype, (value,))
    return value if value.dtype is dtype else Op("bitcast", dtype, (value,))


def load(buffer: Buffer, indices: Iterable[Size], mask: Expr = TRUE) -> Expr:
    return const(0, buffer.dtype) if mask is FALSE else Load(buffer, tuple(map(index, indices)), mask)


def shuffle(vectors: Sequence[Expr], picks: Iterable[int]) -> Expr:
    if vectors[0] is vectors[-1] and vectors[0].lanes == 1:
        return vectors[0]
    return Shuffle(tuple(vectors), tuple(picks))


def reduce_lanes(name: str, vector: Expr) -> Expr:
    """A horizontal reduction: combines a vector's lanes with the primitive `name`, halving it at each step."""
    while (half := vector.lanes // 2) >= 1:
        vector = op(name, shuffle([vector], range(half)), shuffle([vector], range(half, 2 * half)))
    return vector


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(Expr.__and__, [TRUE, *conditions])


def conjuncts(condition: Expr) -> list[Expr]:
    """The inverse of `all_of`."""
    pending, found = [condition], []
    while pending:
        if isinstance(each := pending.pop(), Op) and each.name == "and":
            pending += each.operands
        elif each is not TRUE:
            found.append(each)
    return found[::-1]


def within(indices: Sequence[Expr], shape: Sequence[Size]) -> Expr:
    """The condition that the indices are in bounds."""
    return all_of((position >= 0) & (position < size) for position, size in zip(indices, shape, strict=True))


def ceildiv(size: Size, step: Size) -> Expr:
    return (index(size) + (step - 1)) // step


def smaller(first: Size, second: Size) -> Size:
    return plain(op("min", index(first), index(second)))


def larger(first: Size, second: Size) -> Size:
    return plain(op("max", index(first), index(second)))


def ravel(indices: Sequence[Expr], shape: Sequence[Size]) -> Expr:
    """The row-major offset of an element."""
    terms: list[tuple[Expr, int]] = []
    for position, size in zip(indices, shape, strict=True):
        if isinstance(size, Expr):
            terms = [(linear.combine(terms) * size, 1)]
        else:
            terms = [(term, factor * size) for term, factor in terms]
        terms.append((index(position), 1))
    offset = linear.recombine(linear.combine(terms))
    return polynomial.recombine(offset) if polynomial.has_symbols(offset) else offset


def unravel(offset: Expr, shape: Sequence[Size]) -> tuple[Expr, ...]:
    """The indices of the element at a row-major offset; the inverse of `ravel`."""
    indices = []
    for size in reversed(shape[1:]):
        indices.append(offset % size)
        offset //= size
    return (offset, *reversed(indices)) if shape else ()


def reindex(indices: Sequence[Expr], shape: Sequence[Size], new_shape: Sequence[Size]) -> tuple[Expr, ...]:
    """The indices of the same element after a reshape to `new_shape`."""
    return tuple(indices) if tuple(shape) == tuple(new_shape) else unravel(ravel(indices, shape), new_shape)


def _fold_constants(name: str, dtype: DType, operands: tuple[Expr, ...]) -> Expr:
    """The operation as a node, or its value if all its operands are constants."""
    constants = [operand for operand in operands if isinstance(operand, Const)]
    if len(constants) < len(operands):
        return Op(name, dtype, operands)
    values = [np.asarray(constant.value, constant.dtype.numpy) for constant in constants]
    return const(semantics.apply(name, dtype, values).item(), dtype)


def _simplify_logic(name: str, left: Expr, right: Expr | None = None) -> Expr | None:
    if name not in ("and", "or") or right is None:
        return None
    neutral, absorbing = (TRUE, FALSE) if name == "and" else (FALSE, TRUE)
    if left is absorbing or right is absorbing:
        return absorbing
    return right if left is neutral or left is right else left if right is neutral else None


def _simplify_index(name: str, left: Expr, right: Expr | None = None) -> Expr | None:
    """Normalises linear arithmetic, and decides comparisons from bounds. None if no rule applies."""
    if right is None:
        return linear.combine([(left, -1)]) if name == "neg" else None
    if name in ("add", "sub"):
        return linear.combine([(left, 1), (right, 1 if name == "add" else -1)])
    if name == "mul":
        if isinstance(left, Const) or (not isinstance(right, Const) and polynomial.is_size(left)):
            left, right = right, left
        if isinstance(right, Const):
            return linear.combine([(left, int(right.value))])
        return polynomial.multiply(left, right) if polynomial.is_size(right) else None
    if name in ("floordiv", "mod"):
        if isinstance(right, Const) and right.value > 0:
            return linear.divide(left, int(right.value))[name == "mod"]
        division = polynomial.divide(left, right) if polynomial.is_size(right) else None
        return division[name == "mod"] if division else None
    gap = linear.combine([(right, 1), (left, -1)])
    low, high = gap.low, gap.high
    if low < 0 < high and polynomial.has_symbols(gap):
        low, high = polynomial.least(gap), -polynomial.least(-gap)
    if name in ("min", "max"):
        if low >= 0 or high <= 0:
            return left if (low >= 0) == (name == "min") else right
    elif name in ("lt", "le"):
        least = int(name == "lt")
        if low >= least or high < least:
            return TRUE if low >= least else FALSE
    elif name in ("eq", "ne") and (low > 0 or high < 0 or low == high):
        return TRUE if (low == high == 0) == (name == "eq") else FALSE
    return None
