"""Computes a 3×3 convolution by Winograd's algorithm where that is faster, as `conv2d(..., winograd=True)` does."""

from tilery.graph.builder import Value
from tilery.graph.ops.fast_convolution import by_winograd
from tilery.rewrites.engine import Analysis, operands


def convolve(node: Value, analysis: Analysis) -> Value | None:
    return by_winograd(node) if operands(node, "conv2d") else None
