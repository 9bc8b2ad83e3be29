"""Products of bfloat16 numbers, for a CPU that multiplies them in pairs.

Before:  matmul(a, b)
After:   matmul(words(a), words(b), words=True)

As for bytes, one term is the dot product of two words, so the schedules of float32 apply, with half the terms.
"""

import math
from collections.abc import Mapping
from typing import Any

from tilery.graph.builder import Value, apply
from tilery.graph.node import Node
from tilery.graph.ops.composition import is_constant, shape_of
from tilery.graph.ops.words import rows_as_words

_FEWEST_TERMS, _FEWEST_COLUMNS = 2, 4
"""With fewer, most of each word or vector would be padding."""


def bfloat16_source(value: Node) -> Any:
    """The value if it is bfloat16, or the bfloat16 that it was widened from to float32; otherwise None."""
    is_widened = value.operator.name == "cast" and value.type.dtype == "float32"
    source = value.sources[0] if is_widened else value
    return source if source.type.dtype == "bfloat16" else None


def paired_product(name: str, attrs: Mapping[str, Any], a: Value, b: Value) -> Value | None:
    """The float32 result of that matmul or convolution, or None if pairs do not suit it."""
    if len(shape_of(b)) < 2:
        return None
    depth, columns = shape_of(b)[-2:]
    if not isinstance(depth, int) or depth < _FEWEST_TERMS or (isinstance(columns, int) and columns < _FEWEST_COLUMNS):
        return None
    if depth % 2 and attrs.get("groups", 1) > 1:
        return None
    if name == "matmul" and math.prod(shape_of(a)[-2:-1]) in (1, 2) and not is_constant(b):
        return None  # making the pairs would take longer than multiplying them
    left = rows_as_words(apply("pad", [a], {"padding": {-1: (0, 1)}}) if depth % 2 else a)
    if depth % 2 == 0 and _swaps_matrices(b) and not is_constant(b):  # its pairs are side by side already
        right = apply("transpose", [rows_as_words(b.sources[0])], b.operator.attrs)  # type: ignore[arg-type]
    else:
        right = apply("columns_as_pairs", [b], {})
    product: Value = apply(name, [left, right], {**attrs, "words": True})
    return product


def _swaps_matrices(value: Value) -> bool:
    """Whether it is a transpose that moves its operand's last axis to the last place but one."""
    if value.operator.name != "transpose":
        return False
    rank = len(shape_of(value))
    return bool((value.operator.attrs["axes"] or range(rank)[::-1])[-2] % rank == rank - 1)
