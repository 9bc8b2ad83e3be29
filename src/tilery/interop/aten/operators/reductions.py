"""Reductions, scans and sorts. They keep their axes, which lets the layout rewrite pass through them."""

import math
from collections.abc import Callable
from typing import Any

import tilery.op as O
from tilery.graph.ops.composition import dtype_of, shape_of, widened
from tilery.graph.ops.gradients import moments
from tilery.interop.aten.table import Call, converted, operands, operator, position, with_axes


def _axes(x: Any, given: Any) -> list[int]:
    """None, or none, means all."""
    axes = [given] if isinstance(given, int) else given or range(len(shape_of(with_axes(x))))
    return sorted(position(axis, x) for axis in axes)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def entry(call: Call, x: Any, axes: Any = None, keepdim: bool = False) -> Any:
        return function(with_axes(widened(converted(x, call.dtype))), _axes(x, axes), True)

    return entry


for _names, _function in (
    (["sum.dim_IntList"], O.sum),
    (["mean.default", "mean.dim"], O.mean),
    (["prod.default", "prod.dim_int"], O.prod),
    (["amax", "max.default"], O.max),
    (["amin", "min.default"], O.min),
):
    operator(*_names)(_reduction(_function))


@operator("any")
def _any(call: Call, x: Any, axes: Any = None, keepdim: bool = False) -> Any:
    return x != 0 if axes == [] else O.any(with_axes(x), _axes(x, axes), True)


def _position(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda call, x, axis, keepdim: function(with_axes(x), axis, keepdims=True)


def _extreme(function: Callable[..., Any], place: Callable[..., Any]) -> Callable[..., Any]:
    return lambda call, x, axis, keepdim: (function(with_axes(x), axis, True), place(with_axes(x), axis, keepdims=True))


operator("argmax")(_position(O.argmax))
operator("argmin")(_position(O.argmin))
operator("max.dim")(_extreme(O.max, O.argmax))
operator("min.dim")(_extreme(O.min, O.argmin))


@operator("var_mean.correction")
def _var_mean(call: Call, x: Any, axes: Any, *, correction: Any, keepdim: bool) -> Any:
    x, axes = with_axes(x), _axes(x, axes)
    mean, variance = moments(x, axes)
    count, correction = operands(
        dtype_of(variance), math.prod(shape_of(x)[axis] for axis in axes), 1 if correction is None else correction
    )
    return variance * O.div(count, O.maximum(O.sub(count, correction), 0)), mean


@operator("var.correction")
def _var(call: Call, x: Any, axes: Any, *, correction: Any, keepdim: bool) -> Any:
    return _var_mean(call, x, axes, correction=correction, keepdim=keepdim)[0]


@operator("linalg_vector_norm")
def _vector_norm(call: Call, x: Any, order: float, axes: Any, keepdim: bool) -> Any:
    sizes, axes = abs(with_axes(widened(converted(x, call.dtype)))), _axes(x, axes)
    if abs(order) == math.inf:
        return (O.max if order > 0 else O.min)(sizes, axes, True)
    if order in (0, 1):
        return O.sum(sizes if order else sizes != 0, axes, True)
    total = O.sum(O.power(sizes, order), axes, True)
    return O.sqrt(total) if order == 2 else O.power(total, 1 / order)


@operator("_softmax")
def _softmax(call: Call, x: Any, axis: int, half_to_float: bool) -> Any:
    return O.softmax(with_axes(converted(x, call.dtype)), axis)


@operator("_log_softmax")
def _log_softmax(call: Call, x: Any, axis: int, half_to_float: bool) -> Any:
    return O.log_softmax(with_axes(converted(x, call.dtype)), axis)


operator("cumsum")(lambda call, x, axis: O.cumsum(with_axes(widened(converted(x, call.dtype))), axis))
operator("cumprod")(lambda call, x, axis: O.cumprod(with_axes(widened(converted(x, call.dtype))), axis))
operator("logcumsumexp")(lambda call, x, axis: O.logcumsumexp(with_axes(widened(x)), axis))


@operator("sort.default")
def _sort(call: Call, x: Any, axis: int, descending: bool) -> Any:
    order = O.argsort(with_axes(x), axis, descending=descending)
    return O.take_along_axis(with_axes(x), order, axis), order


operator("sort.stable")(lambda call, x, *, stable, dim, descending: _sort(call, x, dim, descending))
operator("topk")(lambda call, x, count, axis, largest, is_sorted: O.topk(with_axes(x), count, axis, largest))
