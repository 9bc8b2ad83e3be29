"""Evaluates arithmetic on small constants at once. Compiling a kernel to fold each would take far longer.

Before:  x * (weight * rsqrt(variance + epsilon))
After:   x * factor
"""

import math

from tilery.graph.builder import Value, constant
from tilery.graph.node import value_of
from tilery.graph.ops.functions import ARITIES
from tilery.graph.types import is_static
from tilery.rewrites.engine import Analysis, operands, sizes

_MOST_ELEMENTS = 4096


def evaluate(node: Value, analysis: Analysis) -> Value | None:
    is_known = operands(node, "reshape", *ARITIES) and all(source.array is not None for source in node.sources)
    is_small = is_static(node.type) and math.prod(sizes(node)) <= _MOST_ELEMENTS
    return constant(value_of(node)) if is_known and is_small else None
