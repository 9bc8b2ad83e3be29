"""Moves the transposition after a convolution on through the graph, until it cancels the one before the next.

Before:  transpose(relu(transpose(conv2d(x), NCHW) + bias), NHWC)
After:   relu(conv2d(x) + bias)
"""

from typing import Any

import tilery.op as O
from tilery.graph.builder import Value, apply
from tilery.graph.ops.functions import ARITIES
from tilery.graph.ops.reduction import REDUCERS
from tilery.rewrites.engine import Facts, operands, sizes

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def keep_channels_last(node: Value, facts: Facts) -> Value | None:
    name, attrs = node.operator.name, dict(node.operator.attrs)
    if name == "transpose":
        return transposed(node.sources[0], order_of(node)) if operands(node.sources[0], "transpose") else None
    if not any(_is_channels_first(source) and not facts.is_fixed(source) for source in node.sources):
        return None
    if name in REDUCERS and attrs["axis"] is not None and attrs["keepdims"]:
        attrs["axis"] = [TO_CHANNELS_FIRST[axis] for axis in attrs["axis"]]
    elif name == "concatenate":
        attrs["axis"] = TO_CHANNELS_FIRST[attrs["axis"]]
    elif name == "pad" and isinstance(attrs["padding"], dict):
        attrs["padding"] = {TO_CHANNELS_FIRST[axis]: sides for axis, sides in attrs["padding"].items()}
    elif name not in (*ARITIES, "relu") or len(sizes(node)) != 4:
        return None
    sources = [transposed(_of_rank_four(source), TO_CHANNELS_LAST) for source in node.sources]
    return O.transpose(apply(name, sources, attrs, node.given_name), TO_CHANNELS_FIRST)


def order_of(transpose: Any) -> tuple[int, ...]:
    rank = len(sizes(transpose))
    return tuple(axis % rank for axis in transpose.operator.attrs["axes"] or reversed(range(rank)))


def transposed(value: Any, order: tuple[int, ...]) -> Any:
    """Merged with a transposition that it comes from."""
    if operands(value, "transpose"):
        value, order = value.sources[0], tuple(order_of(value)[axis] for axis in order)
    return value if order == tuple(range(len(order))) else O.transpose(value, order)


def swapped(matrices: Any) -> Any:
    rank = len(sizes(matrices))
    return transposed(matrices, (*range(rank - 2), rank - 1, rank - 2))


def _is_channels_first(value: Any) -> bool:
    return bool(operands(value, "transpose")) and order_of(value) == TO_CHANNELS_FIRST


def _of_rank_four(value: Any) -> Any:
    return value if len(sizes(value)) == 4 else O.reshape(value, (1, 1, 1, 1, *sizes(value))[-4:])
