"""Convolution and pooling. ONNX is channels-first and Tilery channels-last, so each is put between two transpositions.

The layout rewrite later cancels those between neighbouring layers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import tilery.op as O
from tilery.graph.ops.layouts import channels_first, channels_last, filters_last, transposed_filters
from tilery.graph.ops.pooling import fold, lp_norm, lp_pool, max_pool_indices, max_unpool
from tilery.interop.onnx.table import OPERATORS, operator, require, shape, sizes
from tilery.support.errors import GraphError, brief, choices

_AUTO_PADS = {"NOTSET": None, "VALID": 0, "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}
_VALID_CEIL_MODE = "ceil_mode with auto_pad=VALID, on which runtimes disagree,"


def _padding(auto_pad: str, pads: list[int] | None) -> Any:
    """`pads` has all the low margins and then all the high ones."""
    if auto_pad not in _AUTO_PADS:
        raise GraphError(f"auto_pad must be one of {choices(_AUTO_PADS)}, got {brief(auto_pad)}")
    if auto_pad != "NOTSET" or not pads:
        return _AUTO_PADS[auto_pad] or 0
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


@operator("Conv")
def _conv(
    x: Any, w: Any, bias: Any = None, *, auto_pad: str, group: int,
    dilations: Any = None, kernel_shape: Any = None, pads: Any = None, strides: Any = None,
) -> Any:  # fmt: skip
    """ONNX's weights are [F, C / groups, window...]."""
    image, weights = channels_last(x), filters_last(w)
    return channels_first(O.conv(image, weights, strides or 1, _padding(auto_pad, pads), dilations or 1, group), bias)


@operator("ConvTranspose")
def _conv_transpose(
    x: Any, w: Any, bias: Any = None, *, auto_pad: str, group: int, dilations: Any = None, kernel_shape: Any = None,
    output_padding: Any = None, output_shape: Any = None, pads: Any = None, strides: Any = None,
) -> Any:  # fmt: skip
    """ONNX's weights are [C, F / groups, window...]."""
    window, weights = shape(w)[2:], transposed_filters(filters_last(w), group)
    steps, extras = strides or [1] * len(window), output_padding or [0] * len(window)
    convolve = partial(O.conv_transpose, channels_last(x), weights, steps, dilation=dilations or 1, groups=group)
    if not output_shape and not auto_pad.startswith("SAME"):
        return channels_first(convolve(_padding("NOTSET", pads), output_padding=extras), bias)
    # The result's size is given, and the padding is whatever the unpadded result has in excess of it.
    wanted = output_shape or [size * step for size, step in zip(shape(x)[2:], steps, strict=True)]
    unpadded = shape(convolve(0, output_padding=extras))[1:-1]
    excesses = [size - count for size, count in zip(unpadded, wanted[-len(window) :], strict=True)]
    require(bool(output_shape) or min(excesses) >= 0, "auto_pad with a stride that is longer than the window")
    halves = [(max(0, excess) // 2, (max(0, excess) + 1) // 2) for excess in excesses]
    padding = [pair if auto_pad == "SAME_UPPER" else pair[::-1] for pair in halves]
    extras = [extra + max(0, -excess) for extra, excess in zip(extras, excesses, strict=True)]
    return channels_first(convolve(padding, output_padding=extras), bias)


@operator("MaxPool")
def _max_pool(
    x: Any, *, auto_pad: str, kernel_shape: Any, ceil_mode: int = 0, dilations: Any = None, pads: Any = None,
    storage_order: int = 0, strides: Any = None, outputs: int,
) -> Any:  # fmt: skip
    window = kernel_shape, strides or 1, _padding(auto_pad, pads), dilations or 1
    pool = partial(O.max_pool, channels_last(x), *window)
    if ceil_mode and auto_pad == "VALID":
        require(not any(_has_partial_window(pool)), _VALID_CEIL_MODE)
    results = [channels_first(pool(bool(ceil_mode)))]
    if outputs > 1:
        require(x.dtype != "float64", "the output of indices for float64")
        results.append(max_pool_indices(x, *window, bool(ceil_mode), column_major=bool(storage_order)))
    return results


@operator("MaxUnpool")
def _max_unpool(
    x: Any, indices: Any, given: Any = None, *, kernel_shape: Any, pads: Any = None, strides: Any = None, name: str
) -> Any:
    """Without a shape, it is the least that would be pooled to that of x."""
    rank = len(kernel_shape)
    axes = zip(
        shape(x)[2:], kernel_shape, strides or [1] * rank, _padding("NOTSET", pads or [0] * 2 * rank), strict=True
    )
    least = [*shape(x)[:2], *((size - 1) * step + taps - sum(sides) for size, taps, step, sides in axes)]
    return max_unpool(x, indices, sizes(given, name, least), name=name)


@operator("LpPool")
def _lp_pool(
    x: Any, *, auto_pad: str, kernel_shape: Any, p: int, ceil_mode: int = 0, dilations: Any = None, pads: Any = None,
    strides: Any = None,
) -> Any:  # fmt: skip
    pool = partial(lp_pool, channels_last(x), p, kernel_shape, strides or 1, _padding(auto_pad, pads), dilations or 1)
    if ceil_mode and auto_pad == "VALID":
        require(not any(_has_partial_window(pool)), _VALID_CEIL_MODE)
    return channels_first(pool(bool(ceil_mode)))


@operator("Col2Im")
def _col2im(
    x: Any, image: Any, block: Any, *, dilations: Any = None, pads: Any = None, strides: Any = None, name: str
) -> Any:
    window = sizes(block, name)
    margins = _padding("NOTSET", pads or [0] * 2 * len(window))
    return fold(x, sizes(image, name), window, strides or 1, margins, dilations or 1)


@operator("AveragePool")
def _average_pool(
    x: Any, *, auto_pad: str, kernel_shape: Any, ceil_mode: int = 0, count_include_pad: int = 0, dilations: Any = None,
    pads: Any = None, strides: Any = None,
) -> Any:  # fmt: skip
    pool = partial(O.avg_pool, channels_last(x), kernel_shape, strides or 1, _padding(auto_pad, pads), dilations or 1)
    if ceil_mode and auto_pad == "VALID":
        require(not any(_has_partial_window(pool)), _VALID_CEIL_MODE)
    if ceil_mode and count_include_pad and max(dilations or [1]) > 1:  # runtimes disagree on this too
        is_disputed = any(gap > 1 and has for gap, has in zip(dilations, _has_partial_window(pool), strict=True))
        require(not is_disputed, "counting pads in a dilated window that reaches past them")
    return channels_first(pool(bool(ceil_mode), bool(count_include_pad)))


def _has_partial_window(pool: Callable[[bool], Any]) -> list[bool]:
    """For each spatial axis, whether `ceil_mode` adds a last window, which reaches past the padding."""
    return [more > fewer for more, fewer in zip(shape(pool(True))[1:-1], shape(pool(False))[1:-1], strict=True)]


OPERATORS["GlobalAveragePool"] = lambda x: O.mean(x, range(2, len(shape(x))), True)
OPERATORS["GlobalMaxPool"] = lambda x: O.max(x, range(2, len(shape(x))), True)
OPERATORS["GlobalLpPool"] = lambda x, *, p: lp_norm(x, p, range(2, len(shape(x))))
