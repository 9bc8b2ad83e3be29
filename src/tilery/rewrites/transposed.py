"""Turns a transposed convolution of stride 1 into a plain one, which needs no buffer of windows and may use Winograd.

Before:  conv_transpose(x, w, padding=p)
After:   conv2d(x, w flipped in both spatial axes, padding=dilated window size - 1 - p)
"""

import math

import numpy as np

import tilery.op as O
from tilery.graph.builder import Value
from tilery.graph.node import value_of
from tilery.graph.ops.fast_convolution import fastest_algorithm
from tilery.graph.ops.movement import stored
from tilery.graph.ops.transposed import ConvTranspose
from tilery.ir.expressions import is_open, plain, static
from tilery.rewrites.engine import Analysis, likely_sizes, sizes

_FEWEST_FILTERS = 8
"""The fewest filters in a group, or in all if it is depthwise. With fewer, a convolution leaves vector lanes empty."""
_MOST_GROWTH, _MOST_GROWTH_IF_MUCH_FASTER = 1.1, 2
"""Limits on output pixels over input pixels. A convolution's work grows with the former, a transposed one's with
the latter."""


def as_convolution(node: Value, analysis: Analysis, *, uses_winograd: bool) -> Value | None:
    if not isinstance(operator := node.operator, ConvTranspose) or len(sizes(node)) != 4:
        return None
    (x, w), attrs = node.sources, operator.attrs
    if set(attrs["stride"]) != {1} or not analysis.is_constant(w) or 0 in sizes(node):
        return None
    height, width, channels, filters = sizes(w)
    is_depthwise = channels == 1 and filters == attrs["groups"]
    if (filters if is_depthwise else filters // attrs["groups"]) < _FEWEST_FILTERS:
        return None
    margins = [(each.reach - 1 - each.low, plain(each.count + each.low - each.size)) for each in operator.spreads(x, w)]
    # A convolution multiplies the zeros of its padding too, and 0 × inf is NaN.
    if (
        any(is_open(side) or static(side) < 0 for sides in margins for side in sides)
        or not np.isfinite(value_of(w)).all()
    ):
        return None
    mirrored = O.compute(sizes(w), lambda r, s, c, f: w[height - 1 - r, width - 1 - s, c, f])  # type: ignore[index]
    if is_depthwise:  # its schedule packs nothing, so a fused transposition would be a gather for each tap
        x, mirrored = stored(x) if x.operator.name == "transpose" else x, stored(mirrored)
    convolution = O.conv2d(x, mirrored, 1, margins, attrs["dilation"], attrs["groups"])
    algorithm = fastest_algorithm(convolution) if uses_winograd else None
    is_much_faster = is_depthwise or (algorithm is not None and algorithm.tile > 2)
    most = _MOST_GROWTH_IF_MUCH_FASTER if is_much_faster else _MOST_GROWTH
    return convolution if math.prod(likely_sizes(node)[1:3]) <= most * math.prod(likely_sizes(x)[1:3]) else None
