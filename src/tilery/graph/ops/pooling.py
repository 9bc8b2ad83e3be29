"""What is built on the windows of `windows.py`: Lp pooling, the positions of maxima, and the ways back to an image.

All but `lp_pool` have ONNX's channels-first layout, since their indices count in it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilery.graph.builder import Value, apply
from tilery.graph.conditions import holds
from tilery.graph.operator import Operator, register
from tilery.graph.ops import checks
from tilery.graph.ops.composition import along, composite, dtype_of, shape_of, typed, widened, with_dtype, with_shape
from tilery.graph.ops.creation import from_sizes, full, iota
from tilery.graph.ops.elementwise import power, sqrt
from tilery.graph.ops.movement import expand_dims, flatten, moveaxis, transpose
from tilery.graph.ops.ordering import sort_key
from tilery.graph.ops.padding import unpad
from tilery.graph.ops.reduction import sum_
from tilery.graph.ops.scatter import scatter_elements, scatter_nd
from tilery.graph.ops.windows import max_pool
from tilery.graph.sizes import Dimension
from tilery.ir import build
from tilery.ir.compute.definition import Compute, axes_over
from tilery.ir.expressions import Buffer, product
from tilery.support.dtypes import INT64, UINT32
from tilery.support.errors import GraphError


def _p_norm(x: Value, p: Any, summed: Callable[[Value], Value]) -> Value:
    if not checks.number(p, "p") > 0 or not dtype_of(x).is_float:
        raise GraphError(f"takes floats and a positive p, got {x.dtype} and {p}")
    total = summed(power(abs(widened(x)), p))
    return with_dtype(total if p == 1 else sqrt(total) if p == 2 else power(total, 1 / p), dtype_of(x))


@composite
def lp_pool(x: Any, p: float, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Value:
    """The p-norm of each window of a channels-last input, with the options of `max_pool`."""
    attrs = {"kernel_size": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}
    return _p_norm(typed(x), p, lambda terms: apply("sum_pool", [terms], attrs | {"ceil_mode": ceil_mode}, None))


@composite
def lp_norm(x: Any, p: float, axes: Sequence[int]) -> Value:
    """The p-norm over axes that are kept."""
    return _p_norm(typed(x), p, lambda terms: sum_(terms, axes, True))


@register("keyed_positions")
def _keyed_positions() -> Operator:
    """For a channels-last image: each element's sort key in the high half, and its position in the low one.

    The position is inverted, so that of equal elements the first has the largest result.
    """

    def define(x: Buffer) -> Compute:
        if x.dtype.size > 4 or not holds(product(x.shape[1:-1]) < UINT32.highest):
            raise GraphError(
                f"needs elements of at most 32 bits, and under 2**32 pixels; got {x.dtype}{checks.shape_text(x)}"
            )
        axes = axes_over(x.shape)
        position = build.cast(build.ravel(axes[1:-1], x.shape[1:-1]), INT64)
        return Compute.of(axes, (build.cast(sort_key(x[axes]), INT64) << 32) | (UINT32.highest - position))

    return Operator("keyed_positions", {}, define)


def max_pool_pixels(x: Value, *window: Any) -> Value:
    """For a channels-last image: the pixel at which each window has its first maximum, in row-major order."""
    return ~max_pool(apply("keyed_positions", [x], {}, None), *window) & UINT32.highest  # type: ignore[no-any-return]


@composite
def max_pool_indices(x: Any, *window: Any, column_major: bool = False) -> Value:
    """Where in the flattened x each window has its first maximum. `window` is the options of `max_pool`.

    With `column_major` the spatial axes are counted from the first.
    """
    batch, channels, *sizes = shape_of(x := typed(x))
    position = moveaxis(max_pool_pixels(moveaxis(x, 1, -1), *window), -1, 1)
    if column_major:
        rest, position = position, full((), 0, INT64)
        for size in (from_sizes([each], ()) for each in reversed(sizes)):
            rest, position = rest // size, position * size + rest % size
    planes = with_shape(iota(batch * channels), [batch, channels, *[1] * len(sizes)])
    return planes * from_sizes([math.prod(sizes)], ()) + position  # type: ignore[no-any-return]


@composite
def max_unpool(x: Any, indices: Any, shape: Sequence[Dimension], *, name: str | None = None) -> Value:
    """Zeros of that shape, with each element of x at its index among all of them."""
    x, indices = typed(x), typed(indices)
    zeros = full([math.prod(shape)], 0, x.dtype)
    return with_shape(scatter_elements(zeros, flatten(indices), flatten(x), name=name), shape)


@composite
def fold(
    x: Any, sizes: Sequence[Any], window: Sequence[Any], stride: Any, padding: Sequence[tuple[int, int]], dilation: Any
) -> Value:
    """col2im: adds up overlapping blocks, [batch, channels × taps, blocks], into an image with these spatial sizes."""
    rank = len(sizes)
    strides = checks.per_axis(checks.integers(stride, "stride", 1), rank, "stride")
    gaps = checks.per_axis(checks.integers(dilation, "dilation", 1), rank, "dilation")
    if len(shape_of(x := typed(x))) != 3 or not len(window) == len(padding) == rank:
        raise GraphError(
            f"x is [batch, channels × taps, blocks], and each of {rank} axes needs a window and padding; "
            f"got {x.shape}, {window} and {padding}"
        )
    padded = [size + low + high for size, (low, high) in zip(sizes, padding, strict=True)]
    counts = [
        (size - (taps - 1) * gap - 1) // step + 1
        for size, taps, gap, step in zip(padded, window, gaps, strides, strict=True)
    ]
    (batch, rows, blocks), taps = shape_of(x), math.prod(window)
    is_fixed = all(isinstance(each, int) for each in (rows, blocks, *counts, taps))
    if is_fixed and (min(*counts, *window) < 1 or rows % taps or blocks != math.prod(counts)):
        raise GraphError(f"{counts} blocks of {list(window)} fit the image, which x of shape {x.shape} does not hold")
    pixels: Any = 0
    for axis, size in enumerate(padded):
        own = along(iota(window[axis]) * gaps[axis], axis, 2 * rank) + along(
            iota(counts[axis]) * strides[axis], axis, rank
        )
        pixels = pixels * from_sizes([size], ()) + own
    # Each update is a row of all channels, which vectorises.
    channels = rows // taps
    updates = transpose(with_shape(widened(x), [batch * channels, taps * math.prod(counts)]))
    zeros = full([math.prod(padded), batch * channels], 0, updates.dtype)
    image = with_shape(
        transpose(scatter_nd(zeros, expand_dims(flatten(pixels), 1), updates, "add")), [batch, channels, *padded]
    )
    return with_dtype(unpad(image, dict(enumerate(padding, 2))), dtype_of(x))
