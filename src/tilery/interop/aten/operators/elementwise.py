"""Arithmetic, comparisons, activations and casts."""

import math
from collections.abc import Callable
from typing import Any

import tilery.op as O
from tilery.graph.builder import Value
from tilery.graph.ops.composition import dtype_of, shape_of, widened
from tilery.graph.ops.indices import checked_indices
from tilery.interop.aten.table import Call, converted, operands, operator, require
from tilery.support.dtypes import BOOL, INT64

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "abs": lambda x: x if dtype_of(x) is BOOL else abs(x), "neg": O.negative, "reciprocal": O.reciprocal, "mul": O.mul,
    "maximum": O.maximum, "minimum": O.minimum, "sqrt": O.sqrt, "rsqrt": O.rsqrt,
    "floor": O.floor, "ceil": O.ceil, "trunc": O.trunc, "round.default": O.round,
    "exp": O.exp, "exp2": O.exp2, "expm1": O.expm1, "log": O.log, "log2": O.log2, "log1p": O.log1p,
    "log10": lambda x: O.log(x) * (1 / math.log(10)), "logaddexp": O.logaddexp, "erf": O.erf,
    "sin": O.sin, "cos": O.cos, "tan": O.tan, "sinh": O.sinh, "cosh": O.cosh, "tanh": O.tanh,
    "asin": O.arcsin, "acos": O.arccos, "atan": O.arctan, "atan2": O.arctan2,
    "asinh": O.arcsinh, "acosh": O.arccosh, "atanh": O.arctanh,
    "bitwise_and": O.bitwise_and, "bitwise_or": O.bitwise_or, "bitwise_xor": O.bitwise_xor,
    "bitwise_not": O.bitwise_not, "bitwise_left_shift": O.left_shift, "__lshift__": O.left_shift,
    "bitwise_right_shift": O.right_shift, "__rshift__": O.right_shift,
    "relu": O.relu, "leaky_relu": O.leaky_relu, "sigmoid": O.sigmoid, "silu": O.silu, "mish": O.mish,
    "hardsigmoid": O.hardsigmoid, "hardswish": O.hardswish, "hardtanh": O.clip, "clamp": O.clip,
    "fmax": lambda a, b: O.where(O.isnan(a) | (a < b), b, a), "fmin": lambda a, b: O.where(O.isnan(a) | (b < a), b, a),
    "sign": lambda x: x if dtype_of(x) is BOOL else O.where(O.isnan(x), 0, O.sign(x)),
}  # fmt: skip
_COMPARISONS = {
    "eq": O.equal,
    "ne": O.not_equal,
    "lt": O.less,
    "le": O.less_equal,
    "gt": O.greater,
    "ge": O.greater_equal,
}
_PREDICATES = {
    "isnan": O.isnan, "isinf": O.isinf, "logical_not": O.logical_not, "logical_and": O.logical_and,
    "logical_or": O.logical_or, "logical_xor": O.logical_xor,
}  # fmt: skip


def _arithmetic(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda call, *given: function(*operands(call.dtype, *given))


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda call, a, b: function(converted(a, call.promoted), converted(b, call.promoted))


def _predicate(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda call, *given: function(*given)


for _entry, _functions in ((_arithmetic, _ARITHMETIC), (_comparison, _COMPARISONS), (_predicate, _PREDICATES)):
    for _name, _function in _functions.items():
        operator(_name)(_entry(_function))


def _scaled(call: Call, a: Any, b: Any, alpha: Any) -> list[Any]:
    if not isinstance(alpha, Value) and alpha == 1:
        return operands(call.dtype, a, b)
    a, b, alpha = operands(call.dtype, a, b, alpha)
    return [a, b * alpha]


@operator("add.Tensor", "add.Scalar")
def _add(call: Call, a: Any, b: Any, alpha: Any) -> Any:
    return O.add(*_scaled(call, a, b, alpha))


@operator("sub.Tensor", "sub.Scalar")
def _sub(call: Call, a: Any, b: Any, alpha: Any) -> Any:
    return O.sub(*_scaled(call, a, b, alpha))


def _division(call: Call, a: Any, b: Any) -> list[Any]:
    """An integer divisor of 0 is an error in torch, so it fails a check here."""
    a, b = operands(call.dtype, a, b)
    if call.dtype.is_float or not isinstance(b, Value):
        require(call.dtype.is_float or b != 0, "an integer division by 0")
        return [a, b]
    return [a, b + converted(checked_indices(converted(b == 0, INT64), 1, "a divisor"), call.dtype)]


@operator("pow")
def _power(call: Call, base: Any, exponent: Any) -> Any:
    """torch takes a root where it can, which differs at -0 and -inf."""
    base, exponent = operands(call.dtype, base, exponent)
    root = {0.5: O.sqrt, -0.5: O.rsqrt}.get(exponent) if isinstance(exponent, float) else None
    return O.power(base, exponent) if root is None else root(base)


@operator("div", "true_divide")
def _div(call: Call, a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    a, b = _division(call, a, b)
    if rounding_mode == "trunc" and call.dtype.is_float:
        return O.trunc(converted(O.div(a, b), call.dtype))
    return {None: O.div, "floor": O.floor_divide, "trunc": O.trunc_divide}[rounding_mode](a, b)


operator("floor_divide")(lambda call, a, b: O.floor_divide(*_division(call, a, b)))
operator("remainder")(lambda call, a, b: O.mod(*_division(call, a, b)))
operator("fmod")(lambda call, a, b: O.fmod(*_division(call, a, b)))


@operator("where.self")
def _where(call: Call, condition: Any, a: Any, b: Any) -> Any:
    return O.where(condition, converted(a, call.dtype), converted(b, call.dtype))


@operator("signbit")
def _signbit(call: Call, x: Any) -> Any:
    return (O.bitcast(x, f"int{8 * dtype_of(x).size}") if dtype_of(x).is_float else x) < 0


@operator("copysign")
def _copysign(call: Call, x: Any, sign: Any) -> Any:
    size = abs(converted(x, call.dtype))
    return O.where(_signbit(call, converted(sign, call.dtype)), -size, size)


@operator("gelu")
def _gelu(call: Call, x: Any, *, approximate: str) -> Any:
    return O.gelu_tanh(x) if approximate == "tanh" else O.gelu(x)


@operator("elu")
def _elu(call: Call, x: Any, alpha: float, scale: float, input_scale: float) -> Any:
    x = widened(x)
    return O.elu(x, alpha) if scale == input_scale == 1 else O.where(x > 0, x, O.expm1(x * input_scale) * alpha) * scale


@operator("_to_copy", "prims::convert_element_type")
def _cast(call: Call, x: Any, *_: Any) -> Any:
    return converted(x, call.dtype)


@operator("copy.default")
def _copy(call: Call, old: Any, new: Any, non_blocking: bool) -> Any:
    new = converted(new, call.dtype)
    return new if shape_of(new) == call.shape else O.broadcast_to(new, call.shape)
