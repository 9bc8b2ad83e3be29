"""Layer, group and batch norms, and their gradients."""

import math
from typing import Any

import tilery.op as O
from tilery.graph.ops.composition import along, dtype_of, shape_of, widened, with_shape
from tilery.graph.ops.gradients import moments
from tilery.interop.aten.table import Call, converted, operator
from tilery.kernels.group_norm import group_normalised


def _statistics(x: Any, axes: Any, epsilon: float) -> tuple[Any, Any]:
    mean, variance = moments(x, axes)
    return mean, O.rsqrt(variance + epsilon)


def _affine(x: Any, weight: Any, bias: Any) -> Any:
    x = x if weight is None else x * widened(weight)
    return x if bias is None else x + widened(bias)


def _as_rows(x: Any, row_shape: list[Any]) -> Any:
    if x is None:
        return None
    return with_shape(x, [*shape_of(x)[: len(shape_of(x)) - len(row_shape)], math.prod(row_shape)])


def _sum_of_rows(x: Any) -> Any:
    return O.sum(x, range(len(shape_of(x)) - 1)) if len(shape_of(x)) > 1 else x


@operator("native_layer_norm")
def _layer_norm(call: Call, x: Any, row_shape: list[Any], weight: Any, bias: Any, epsilon: float) -> Any:
    rows, weight, bias = (_as_rows(each, row_shape) for each in (x, weight, bias))
    return O.layer_norm(rows, weight, bias, epsilon), *_statistics(rows, [-1], epsilon)


@operator("native_layer_norm_backward")
def _layer_norm_gradient(
    call: Call, gradient: Any, x: Any, row_shape: list[Any], mean: Any, rstd: Any, weight: Any, bias: Any, wanted: Any
) -> Any:
    gradient, x, weight = (_as_rows(each, row_shape) for each in (widened(gradient), widened(x), weight))
    mean, rstd = (with_shape(widened(each), [*shape_of(x)[:-1], 1]) for each in (mean, rstd))
    for_x = O.norm_gradient(_affine(gradient, weight, None), x, mean, rstd, [-1])[0]
    return for_x, _sum_of_rows(gradient * ((x - mean) * rstd)), _sum_of_rows(gradient)


def _by_channel(x: Any, *vectors: Any) -> list[Any]:
    return [None if each is None else along(widened(each), 1, len(shape_of(x))) for each in vectors]


def _other_axes(x: Any) -> list[int]:
    return [0, *range(2, len(shape_of(x)))]


@operator("native_group_norm")
def _group_norm(
    call: Call, x: Any, weight: Any, bias: Any, batch: Any, channels: Any, pixels: Any, groups: int, epsilon: float
) -> Any:
    normal, *statistics = group_normalised(x, groups, epsilon)
    by_group = (with_shape(each, [batch, groups, channels // groups])[:, :, :1] for each in statistics)
    return _affine(normal, *_by_channel(x, weight, bias)), *by_group


@operator("native_group_norm_backward")
def _group_norm_gradient(
    call: Call, gradient: Any, x: Any, mean: Any, rstd: Any, weight: Any, batch: Any, channels: Any, pixels: Any,
    groups: int, wanted: Any,
) -> Any:  # fmt: skip
    gradient, rows = (with_shape(widened(each), [batch, groups, channels // groups, pixels]) for each in (gradient, x))
    mean, rstd = (with_shape(widened(each), [batch, groups, 1, 1]) for each in (mean, rstd))
    weight = None if weight is None else with_shape(weight, [groups, channels // groups, 1])
    for_x = with_shape(O.norm_gradient(_affine(gradient, weight, None), rows, mean, rstd, [2, 3])[0], shape_of(x))
    return for_x, O.sum(gradient * ((rows - mean) * rstd), [0, 3]), O.sum(gradient, [0, 3])


@operator("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    call: Call, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, epsilon: float
) -> Any:
    """As a product and a sum, which a rewrite folds into constant weights before it."""
    weight, bias, centre, variance = _by_channel(x, weight, bias, mean, variance)
    rstd = O.rsqrt(variance + epsilon)
    factor = _affine(rstd, weight, None)
    result = widened(x) * factor + _affine(-centre * factor, None, bias)
    return result, *(O.full([0], 0.0) if call[1].shape == (0,) else each for each in (centre, rstd))


@operator("_native_batch_norm_legit_functional")
def _batch_norm(
    call: Call, x: Any, weight: Any, bias: Any, running_mean: Any, running_variance: Any, is_training: bool,
    momentum: Any, epsilon: float,
) -> Any:  # fmt: skip
    running = running_mean, running_variance
    if not is_training:
        return *_frozen_batch_norm(call, x, weight, bias, *running, momentum, epsilon), *running
    (mean, variance), (weight, bias) = moments(x, _other_axes(x)), _by_channel(x, weight, bias)
    rstd = O.rsqrt(variance + epsilon)
    results = [_affine(widened(x) - mean, _affine(rstd, weight, None), bias), mean, rstd]
    count = converted(math.prod(shape_of(x)[axis] for axis in _other_axes(x)), dtype_of(mean))
    for old, new in zip(running, (mean, variance * (count / (count - 1))), strict=True):
        if old is not None:
            results.append(widened(old) * (1 - momentum) + O.flatten(new) * momentum)
    return results


@operator("_native_batch_norm_legit.no_stats")
def _batch_norm_without_history(call: Call, x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    return _batch_norm(call, x, weight, bias, None, None, *options)


@operator("native_batch_norm_backward")
def _batch_norm_gradient(
    call: Call, gradient: Any, x: Any, weight: Any, running_mean: Any, running_variance: Any, mean: Any, rstd: Any,
    is_training: bool, epsilon: float, wanted: Any,
) -> Any:  # fmt: skip
    if not is_training:
        mean, rstd = running_mean, O.rsqrt(widened(running_variance) + epsilon)
    gradient, (weight, mean, rstd) = widened(gradient), _by_channel(x, weight, mean, rstd)
    for_x, for_weight, for_bias = O.norm_gradient(gradient, widened(x), mean, rstd, _other_axes(x))
    return _affine(for_x if is_training else gradient * rstd, weight, None), for_weight, for_bias
