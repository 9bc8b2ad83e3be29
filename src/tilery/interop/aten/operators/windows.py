"""Convolution and pooling, and their gradients. Each is put between two transpositions, as ONNX's are."""

from functools import partial
from typing import Any

import tilery.op as O
from tilery.graph.ops.checks import per_axis
from tilery.graph.ops.composition import shape_of, widened
from tilery.graph.ops.gradients import avg_pool_gradient, max_pool_gradient
from tilery.graph.ops.layouts import channels_first, channels_last, filters_last, transposed_filters
from tilery.graph.ops.pooling import max_pool_pixels
from tilery.interop.aten.table import Call, operator, require


def _margins(padding: list[Any], rank: int) -> list[tuple[Any, Any]]:
    return [(side, side) for side in per_axis(padding, rank, "padding")]


@operator("convolution")
def _convolution(
    call: Call, x: Any, w: Any, bias: Any, stride: Any, padding: Any, dilation: Any, is_transposed: bool,
    output_padding: Any, groups: int,
) -> Any:  # fmt: skip
    x, w, bias = channels_last(widened(x)), filters_last(widened(w)), None if bias is None else widened(bias)
    options = stride, _margins(padding, len(shape_of(x)) - 2), dilation, groups
    if is_transposed:
        return channels_first(O.conv_transpose(x, transposed_filters(w, groups), *options, output_padding), bias)
    return channels_first(O.conv(x, w, *options), bias)


@operator("convolution_backward")
def _convolution_gradient(
    call: Call, gradient: Any, x: Any, w: Any, bias_shape: Any, stride: Any, padding: Any, dilation: Any,
    is_transposed: bool, output_padding: Any, groups: int, wanted: Any,
) -> Any:  # fmt: skip
    """A transposed convolution is the gradient of a plain one, with the input and the result exchanged."""
    gradient, x, w = channels_last(widened(gradient)), channels_last(widened(x)), filters_last(widened(w))
    window = shape_of(w)[:-2]
    options = stride, _margins(padding, len(window)), dilation, groups
    for_x = for_w = None
    if wanted[0]:
        for_x = (
            O.conv(gradient, w, *options)
            if is_transposed
            else O.conv_input_gradient(gradient, w, shape_of(x), *options)
        )
        for_x = channels_first(for_x)
    if wanted[1]:
        results, image = (x, gradient) if is_transposed else (gradient, x)
        for_w = O.moveaxis(O.conv_weight_gradient(results, image, window, *options), (-1, -2), (0, 1))
    return for_x, for_w, O.sum(gradient, range(len(window) + 1)) if wanted[2] else None


def _image(x: Any, rank: int) -> Any:
    """Channels last, and with a batch, which torch's pools may lack."""
    return channels_last(x if len(shape_of(x)) > rank + 1 else O.expand_dims(x, 0))


def _window(rank: int, size: Any, stride: Any, padding: Any) -> tuple[Any, Any, Any]:
    return per_axis(size, rank, "kernel_size"), per_axis(stride or size, rank, "stride"), _margins(padding, rank)


def _max_pool(rank: int, call: Call, x: Any, size: Any, stride: Any, padding: Any, *options: Any) -> Any:
    image, window = _image(x, rank), (*_window(rank, size, stride, padding), *options)
    pixels = channels_first(max_pool_pixels(image, *window)) if call.is_used(1) else None
    return channels_first(O.max_pool(image, *window)), pixels


def _max_pool_gradient(rank: int, call: Call, gradient: Any, x: Any, *options: Any) -> Any:
    return channels_first(
        max_pool_gradient(_image(gradient, rank), _image(options[-1], rank), shape_of(_image(x, rank)))
    )


def _avg_pool(
    rank: int,
    call: Call,
    x: Any,
    size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: Any,
) -> Any:
    require(divisor is None, "divisor_override")
    return channels_first(
        O.avg_pool(_image(x, rank), *_window(rank, size, stride, padding), 1, ceil_mode, counts_padding)
    )


def _avg_pool_gradient(
    rank: int, call: Call, gradient: Any, x: Any, size: Any, stride: Any, padding: Any, ceil_mode: bool,
    counts_padding: bool, divisor: Any,
) -> Any:  # fmt: skip
    require(divisor is None, "divisor_override")
    window, shape = _window(rank, size, stride, padding), shape_of(_image(x, rank))
    return channels_first(avg_pool_gradient(_image(gradient, rank), shape, *window, ceil_mode, counts_padding))


for _rank in (2, 3):
    operator(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    operator(f"max_pool{_rank}d_with_indices_backward")(partial(_max_pool_gradient, _rank))
    operator(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    operator(f"avg_pool{_rank}d_backward")(partial(_avg_pool_gradient, _rank))


@operator("_adaptive_avg_pool2d_backward")
def _adaptive_avg_pool_gradient(call: Call, gradient: Any, x: Any) -> Any:
    pairs = list(zip(shape_of(x)[-2:], shape_of(gradient)[-2:], strict=True))
    require(all(count != 0 and size % count == 0 for size, count in pairs), "an adaptive pool with unequal windows")
    window = [size // count for size, count in pairs]
    return _avg_pool_gradient(2, call, gradient, x, window, window, [0], False, True, None)
