"""Reads types, sizes and layouts from the fake tensors that torch has attached to a graph's nodes.

Nothing here may compare a symbolic size, since torch would then specialise the graph to the outcome.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils._sympy import functions

from tilery.arrays.torch_tensors import TILERY_DTYPES
from tilery.graph.sizes import OpenSize, larger, smaller
from tilery.ir.hints import DEFAULT_HINT
from tilery.support.dtypes import DType
from tilery.support.errors import UnsupportedModelError

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_EXACT_FACTOR = 1024
Order = tuple[int, ...]
"""A tensor's axes, from the one with the longest stride to the one with the shortest."""


def fake_of(node: Node) -> Any:
    return node.meta.get("val")


def dtype_of_fake(fake: Any) -> DType:
    """Raises unless it is a tensor that compiled code can take."""
    if not isinstance(fake, torch.Tensor):
        raise UnsupportedModelError("it takes or gives something other than tensors and numbers")
    if fake.device.type not in ("cpu", "cuda") or fake.layout != torch.strided or fake.is_nested:
        raise UnsupportedModelError(f"a tensor is {fake.layout}, on the device {fake.device.type}")
    if fake.dtype not in TILERY_DTYPES or fake.is_neg():
        raise UnsupportedModelError(f"a tensor is {'a negated view' if fake.is_neg() else fake.dtype}")
    return TILERY_DTYPES[fake.dtype]


def hint(size: Any) -> int:
    """The value that a size had when the graph was traced, or a guess if it depends on data."""
    return int(optimization_hint(size, fallback=DEFAULT_HINT))


def size_formula(size: Any) -> Any:
    """An int or an OpenSize. It raises for a symbolic integer that no formula of sizes gives."""
    if not isinstance(size, torch.SymInt):
        return size
    if not _is_of_sizes(size):
        raise UnsupportedModelError(f"the size {size} has a term that may be negative")
    return _formula(size.node.expr)


def _is_of_sizes(number: Any) -> bool:
    ranges = number.node.shape_env.var_to_range
    return all(symbol in ranges and ranges[symbol].lower >= 0 for symbol in number.node.expr.free_symbols)


def _formula(expression: sympy.Expr) -> Any:
    if isinstance(expression, sympy.Integer):
        return int(expression)
    if isinstance(expression, sympy.Symbol) and expression.is_integer:
        return OpenSize(expression.name)
    if isinstance(expression, functions.TruncToInt | functions.FloorToInt):  # as when an image is resized by a factor
        factor, size = expression.args[0].as_coeff_Mul()
        numerator, denominator = float(factor).as_integer_ratio()
        if isinstance(size, functions.ToFloat) and 0 < numerator <= _EXACT_FACTOR and denominator <= _EXACT_FACTOR:
            return _formula(size.args[0]) * numerator // denominator
    terms = list(map(_formula, expression.args))
    match expression:
        case sympy.Add():
            return sum(terms)
        case sympy.Mul():
            return math.prod(terms)
        case sympy.Pow() if isinstance(terms[1], int) and terms[1] >= 0:
            return math.prod([terms[0]] * terms[1])
        case functions.FloorDiv():
            return terms[0] // terms[1]
        case functions.Mod() | functions.PythonMod() | sympy.Mod():
            return terms[0] % terms[1]
        case functions.Max() | sympy.Max():
            return reduce(larger, terms)
        case functions.Min() | sympy.Min():
            return reduce(smaller, terms)
    raise UnsupportedModelError(f"a size is {expression}, which is no formula of whole numbers")


def shape_of_fake(fake: Any) -> tuple[Any, ...]:
    return tuple(map(size_formula, fake.shape))


def sizes_in(fake: Any) -> Iterator[Any]:
    """The symbolic sizes that a value is, or has in its shapes."""
    if isinstance(fake, torch.SymInt) and _is_of_sizes(fake):
        yield fake
    elif isinstance(fake, torch.Tensor):
        yield from (size for size in fake.shape if isinstance(size, torch.SymInt))
    elif isinstance(fake, tuple | list):
        for member in fake:
            yield from sizes_in(member)


def symbols_in(fake: Any) -> list[str]:
    return sorted({symbol.name for size in sizes_in(fake) for symbol in size.node.expr.free_symbols})


def dense_strides(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(1, shape[axis])
    return tuple(strides)


def _fills(shape: Sequence[int], strides: Sequence[int], order: Order) -> bool:
    triples = zip(shape, strides, dense_strides(shape, order), strict=True)
    return 0 in shape or all(size == 1 or stride == expected for size, stride, expected in triples)


def memory_order(tensor: Any) -> Order:
    """Of a real or a fake tensor. It is row-major wherever that fits."""
    shape, strides, rows = list(map(hint, tensor.shape)), list(map(hint, tensor.stride())), tuple(range(tensor.ndim))
    if _fills(shape, strides, rows) or 0 in strides:
        return rows
    return tuple(sorted(rows, key=lambda axis: (-strides[axis], shape[axis] == 1)))


def is_dense(fake: Any) -> bool:
    """Whether its elements fill their memory, in some order of its axes."""
    shape, strides = list(map(hint, fake.shape)), list(map(hint, fake.stride()))
    return _fills(shape, strides, memory_order(fake)) and hint(fake.storage_offset()) == 0


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def devices_in(fake: Any) -> set[torch.device]:
    """Those of its tensors."""
    if isinstance(fake, tuple | list):
        return set().union(*map(devices_in, fake))
    return {fake.device} if isinstance(fake, torch.Tensor) else set()
