"""The gradients of convolution, pooling, lookups and norms. Each takes the gradient of the operator's result first."""

import math
from collections.abc import Sequence
from typing import Any

from tilery.graph.builder import Value, apply, isolated, tensor
from tilery.graph.ops import checks
from tilery.graph.ops.composition import (
    axes_of,
    composite,
    dtype_of,
    lookup_table,
    named,
    shape_of,
    typed,
    widened,
    with_dtype,
    with_shape,
)
from tilery.graph.ops.contraction import einsum
from tilery.graph.ops.creation import from_sizes, full
from tilery.graph.ops.layouts import transposed_filters
from tilery.graph.ops.movement import expand_dims
from tilery.graph.ops.reduction import mean, sum_
from tilery.graph.ops.scatter import scatter_elements, scatter_nd
from tilery.graph.ops.slicing import flip, narrow
from tilery.graph.ops.transposed import conv_transpose
from tilery.graph.ops.windows import conv, window_margins
from tilery.graph.sizes import size_of
from tilery.support.errors import GraphError


def _margins(input_shape: Any, window: Any, *options: Any) -> list[tuple[Any, Any]]:
    with isolated():
        return window_margins(tensor(checks.sizes(input_shape), "float32"), window, *options)


def _check_result(gradient: Value, places: Sequence[Any]) -> None:
    """`places` is the convolution's batch and spatial sizes."""
    sizes = shape_of(gradient)[:-1]
    if len(sizes) != len(places) or any(map(checks.differ, map(size_of, sizes), map(size_of, places))):
        raise GraphError(f"the convolution gives the shape {[*places, 'F']}, but the gradient has {gradient.shape}")


@composite
def conv_input_gradient(
    gradient: Any, w: Any, input_shape: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
    *, name: str | None = None,
) -> Value:  # fmt: skip
    """The gradient of the input of `conv`, which had this shape and these options."""
    gradient, w = typed(gradient), typed(w)
    shape: tuple[Any, ...] = checks.sizes(input_shape)
    window, sizes = shape_of(w)[:-2], shape[1:-1]
    if not 0 < len(window) == len(sizes) == len(shape_of(gradient)) - 2:
        raise GraphError(f"needs one rank, of three or more; got {gradient.shape}, {w.shape} and {shape}")
    steps = checks.per_axis(checks.integers(stride, "stride", 1), len(window), "stride")
    gaps = checks.per_axis(checks.integers(dilation, "dilation", 1), len(window), "dilation")
    margins, weights = _margins(shape, window, stride, padding, dilation), transposed_filters(w, groups)
    reaches = [(taps - 1) * gap for taps, gap in zip(window, gaps, strict=True)]
    spans = zip(sizes, margins, reaches, steps, strict=True)
    slacks = [(size + sum(sides) - reach - 1, step) for size, sides, reach, step in spans]
    _check_result(gradient, [shape[0], *(slack // step + 1 for slack, step in slacks)])
    inverse = [(reach - low, reach - high) for reach, (low, high) in zip(reaches, margins, strict=True)]
    if set(steps) == {1} and all(isinstance(side, int) and side >= 0 for sides in inverse for side in sides):
        return conv(gradient, flip(weights, range(len(window))), 1, inverse, gaps, groups, name=name)
    # The pixels after the last window get zeros. Along an open axis there are at most a stride of them.
    extras = [slack % step if isinstance(slack, int) else step - 1 for slack, step in slacks]
    result = conv_transpose(gradient, weights, steps, margins, gaps, groups, extras)
    for axis, size in enumerate(sizes, 1):
        result = result if shape_of(result)[axis] == size else narrow(result, axis, 0, size)
    return named(result, name)


@composite
def conv_weight_gradient(
    gradient: Any, x: Any, window: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
    *, name: str | None = None,
) -> Value:  # fmt: skip
    """The gradient of the weights of `conv`, which had this input and these options, and a `window` of these sizes."""
    gradient, x, window, groups = typed(gradient), typed(x), checks.sizes(window), checks.integer(groups, "groups", 1)
    patches = apply("patches", [x], {"extents": window, "stride": stride, "padding": padding, "dilation": dilation})
    (*places, filters), channels = shape_of(gradient), shape_of(x)[-1]
    _check_result(gradient, shape_of(patches)[: len(window) + 1])
    if channels == filters == groups:  # depthwise: the vectors run along the channels, and no patch is stored
        pixels, taps = "bhijklm"[: len(places)], "pqrstu"[: len(window)]
        products = einsum(f"{pixels}{taps}c,{pixels}c->{taps}c", patches, gradient)
    else:
        count = math.prod(places)
        columns = with_shape(patches, [count, math.prod(window), groups, channels // groups])
        products = einsum("ktgc,kgf->tcgf", columns, with_shape(gradient, [count, groups, filters // groups]))
    return named(with_shape(products, [*window, channels // groups, filters]), name)


@composite
def max_pool_gradient(gradient: Any, pixels: Any, input_shape: Any) -> Value:
    """The gradient of the input of `max_pool`, given what `max_pool_pixels` found."""
    (batch, *sizes, channels), gradient = checks.sizes(input_shape), widened(typed(gradient))
    rows = [batch, math.prod(shape_of(gradient)[1:-1]), channels]
    zeros = full([batch, math.prod(sizes), channels], 0, gradient.dtype)
    sums = scatter_elements(zeros, with_shape(typed(pixels), rows), with_shape(gradient, rows), 1, "add")
    return with_shape(sums, input_shape)


@composite
def avg_pool_gradient(
    gradient: Any, input_shape: Any, window: Any, stride: Any, padding: Any, ceil_mode: bool, count_include_pad: bool
) -> Value:
    """The gradient of the input of `avg_pool`, which is a depthwise convolution with weights of 1."""
    gradient, channels = widened(typed(gradient)), input_shape[-1]
    pool = {"kernel_size": window, "stride": stride, "padding": padding, "dilation": 1, "ceil_mode": ceil_mode}
    own = {"extents": input_shape[1:-1], "count_include_pad": count_include_pad, "dtype": gradient.dtype}
    shares, ones = gradient / lookup_table("pool_divisors", pool | own), full([*window, 1, channels], 1, gradient.dtype)
    margins = _margins(input_shape, window, stride, padding, 1, ceil_mode)
    return conv_input_gradient(shares, ones, input_shape, stride, margins, 1, channels)


@composite
def take_gradient(gradient: Any, indices: Any, size: Any, *, name: str | None = None) -> Value:
    """The gradient of the table of `take` along axis 0, which had `size` rows. It adds each row to its place."""
    gradient, indices = typed(gradient), typed(indices)
    zeros = full([size, *shape_of(gradient)[len(shape_of(indices)) :]], 0, gradient.dtype)
    return scatter_nd(zeros, expand_dims(indices, -1), gradient, "add", name=name)


@composite
def moments(x: Any, axes: Any) -> tuple[Value, Value]:
    """The mean and the biased variance over axes that are kept, in two passes. Narrow floats give float32."""
    x = widened(typed(x))
    centre = mean(x, axes, True)
    deviation = x - centre
    return centre, mean(deviation * deviation, axes, True)


@composite
def norm_gradient(gradient: Any, x: Any, mean: Any, rstd: Any, axes: Any) -> tuple[Value, Value, Value]:
    """For y = (x - mean) * rstd, whose statistics are those of x over `axes`: the gradient of x, and two sums.

    The sums, of gradient * y and of the gradient, keep those axes. In a batch norm they are the gradients of the scale
    and of the shift. `mean` and `rstd`, which is 1 / sqrt(variance + epsilon), must broadcast to x.
    """
    dtype, (gradient, x) = dtype_of(typed(x)), (widened(typed(each)) for each in (gradient, x))
    axes = axes_of(x, axes)
    share = 1 / from_sizes([math.prod(shape_of(x)[axis] for axis in axes)], (), x.dtype)
    # Each use has its own subtraction, so that none is stored.
    total, projection = sum_(gradient, axes, True), sum_(gradient * (x - mean), axes, True) * rstd
    result = (gradient - total * share - (x - mean) * (projection * rstd * share)) * rstd
    return with_dtype(result, dtype), projection, total
