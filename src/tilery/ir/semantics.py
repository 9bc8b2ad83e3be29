"""The meaning of each primitive, in NumPy. Constant folding and both reference evaluators read this one table."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilery.support.casting import convert
from tilery.support.dtypes import FLOAT32, Array, DType

LOW_NIBBLES = 0x0F0F0F0F
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
TRANSCENDENTALS = frozenset({"exp", "log", "tanh", "erf", "gelu", "exp2", "log2", "sin", "cos", "tan", "sinh", "cosh"})
_IN_LIBM = {"sin": np.sin, "cos": np.cos, "tan": np.tan, "pow": np.power, "fmod": np.fmod}
RETRIES = {f"retry_{name}": name for name in _IN_LIBM}
"""The libm fallbacks. retry_f(attempt, operands...) is `attempt`, or where that is NaN, libm's f(operands...)."""


def libm_symbol(name: str, dtype: DType) -> str:
    """The C library's name for a math function on that dtype, such as "sinf"."""
    return f"{name}f" if dtype is FLOAT32 else name


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _gelu(x: Array) -> Array:
    wide = x.astype(np.float64)
    return np.where(wide == -np.inf, 0, wide * 0.5 * (1 + _erf(wide * math.sqrt(0.5))))


def _with_libm_fallback(function: Callable[..., Array], attempt: Array, *operands: Array) -> Array:
    return np.where(np.isnan(attempt), function(*operands), attempt)


def _fields(words: Array, bits: int, is_signed: bool) -> list[Array]:
    """The integers of that width in each 32-bit word, from its low end."""
    fields = [words.astype(np.int64) >> start & (1 << bits) - 1 for start in range(0, 32, bits)]
    return [(field ^ 1 << bits - 1) - (1 << bits - 1) for field in fields] if is_signed else fields


def _dot_product(bits: int, is_left_signed: bool, left: Array, right: Array, total: Array | int = 0) -> Array:
    products = map(np.multiply, _fields(left, bits, is_left_signed), _fields(right, bits, True))
    return np.asarray(sum(products, total)).astype(np.int32)


def _byte_pair_sums(left: Array, right: Array) -> Array:
    products = list(map(np.multiply, _fields(left, 8, False), _fields(right, 8, True)))
    low, high = (np.clip(first + second, -(1 << 15), (1 << 15) - 1) for first, second in (products[:2], products[2:]))
    return np.asarray(high << 16 | low & 0xFFFF).astype(np.int32)


def _high_bytes(words: Array) -> Array:
    low, high = (half >> 8 for half in _fields(words, 16, True))
    return np.asarray(high << 16 | low & 0xFFFF).astype(np.int32)


def _pair(low: Array, high: Array) -> Array:
    return np.asarray(high.view(np.uint32) | low.view(np.uint32) >> 16).view(np.float32)


def _pair_product(left: Array, right: Array, total: Array) -> Array:
    words = left.view(np.uint32), right.view(np.uint32)
    for halves in ([each & 0xFFFF0000 for each in words], [each << 16 for each in words]):
        total = total + np.multiply(*(np.asarray(half).view(np.float32) for half in halves))
    return total


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "add": np.add,  # integers wrap
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,  # floats only
    "floordiv": np.floor_divide,  # integers only; division by zero gives 0
    "mod": np.mod,  # likewise, with the divisor's sign
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,  # towards zero; the divisor is neither 0 nor -1
    "remainder": np.fmod,
    "fma": lambda a, b, c: a * b + c,  # rounded once or twice, whichever the target does faster
    "dot4": partial(_dot_product, 8, False),  # c + the dot product of a's four unsigned bytes and b's signed ones
    # The instructions that `codegen.passes.dot_products` selects for it, on vectors of int32.
    "vpdpbusd": partial(_dot_product, 8, False),
    "usdot": partial(_dot_product, 8, False),
    "sdot": partial(_dot_product, 8, True),
    "pmaddwd": partial(_dot_product, 16, True),
    "pmaddubsw": _byte_pair_sums,
    "psraw8": _high_bytes,
    "pair": _pair,  # two float32 that are exact in bfloat16, as the low and the high half of one
    "dot2": _pair_product,  # c + the dot product of two pairs; subnormal numbers may count as zero
    "vdpbf16ps": _pair_product,
    "bfdot": _pair_product,
    "min": np.minimum,  # NaN propagates
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,  # by less than the type's width
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "select": np.where,
    "streamed": np.copy,  # as the value of a store, a hint that it may bypass the caches
    "floor": np.floor,
    "ceil": np.ceil,
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "sinh", "cosh", "tanh")},
    **_IN_LIBM,
    **{retry: partial(_with_libm_fallback, _IN_LIBM[name]) for retry, name in RETRIES.items()},
    "erf": _erf,
    "gelu": _gelu,
}


def apply(name: str, dtype: DType, operands: list[Array]) -> Array:
    """Evaluates a primitive whose result has `dtype`."""
    with np.errstate(all="ignore"):
        if name == "cast":
            return convert(operands[0], dtype)
        if name == "bitcast":
            return operands[0].view(dtype.numpy)
        return np.asarray(PRIMITIVES[name](*operands), dtype.numpy)
