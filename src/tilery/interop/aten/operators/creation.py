"""Tensors that are made from numbers: fills, ranges and random numbers."""

from typing import Any

import tilery.op as O
from tilery.graph.ops.composition import shape_of
from tilery.graph.ops.creation import iota
from tilery.interop.aten.table import Call, converted, operands, operator, require
from tilery.support.dtypes import FLOAT64, INT64


def _filled(call: Call, value: Any) -> Any:
    element = converted(value, call.dtype)
    return O.broadcast_to(element, call.shape) if call.shape else element


operator("full.default", "full_like")(lambda call, _, value: _filled(call, value))
operator("scalar_tensor")(_filled)
operator(
    "empty.memory_format", "empty_like", "empty_strided", "empty_permuted", "new_empty_strided", "_efficientzerotensor"
)(lambda call, *_: _filled(call, 0))


@operator("arange.start_step")
def _arange(call: Call, start: Any, end: Any, step: Any) -> Any:
    require(call.dtype.is_float or not any(isinstance(each, float) for each in (start, step)), "a fractional step")
    wide = FLOAT64 if call.dtype.is_float else INT64
    counts, start, step = operands(wide, iota(call.shape[0]), start, step)
    return counts * step + start


@operator("rand.default", "rand_like.default")
def _rand(call: Call, _: Any) -> Any:
    return O.random_uniform(call.random_key(), call.shape, dtype=call.dtype)


@operator("randn.default", "randn_like.default")
def _randn(call: Call, _: Any) -> Any:
    return O.random_normal(call.random_key(), call.shape, dtype=call.dtype)


@operator("native_dropout")
def _dropout(call: Call, x: Any, probability: float, is_training: bool | None) -> Any:
    if is_training is False:
        return x, O.full(shape_of(x), True)
    return O.dropout(call.random_key(), x, probability)
