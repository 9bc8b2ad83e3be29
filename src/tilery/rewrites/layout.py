"""Layout propagation: keeps images channels-last (NHWC) from one convolution to the next.

The transpose back to NCHW after a convolution is moved past its consumers, until it cancels the one before the next.

Before:  transpose(relu(transpose(conv2d(x), NCHW) + bias), NHWC)
After:   relu(conv2d(x) + bias)
"""

from itertools import islice
from typing import Any

import tilery.op as O
from tilery.graph.builder import Value, apply
from tilery.graph.node import Node
from tilery.graph.ops.functions import ARITIES
from tilery.graph.ops.reduction import REDUCERS
from tilery.rewrites.engine import Analysis, operands, sizes

_SEARCH_LIMIT = 16
"""How many nodes before a transpose are searched for a convolution."""


def keep_channels_last(node: Value, analysis: Analysis) -> Value | None:
    name, attrs, rank = node.operator.name, dict(node.operator.attrs), len(sizes(node))
    if name == "transpose":
        return transposed(node.sources[0], order_of(node)) if operands(node.sources[0], "transpose") else None
    if name == "reshape":  # there and back again, as around an exported group norm
        inner = operands(node.sources[0], "reshape")
        return inner[0] if inner and inner[0].type == node.type and _is_channels_first(inner[0], rank) else None
    rank = len(sizes(node.sources[0])) if name == "group_statistics" else rank
    if not any(_is_channels_first(source, rank) and not analysis.is_constant(source) for source in node.sources):
        return None
    to_first, to_last = _to_channels_first(rank), (0, *range(2, rank), 1)
    if name == "group_statistics" and not attrs["channels_last"] and isinstance(sizes(node)[-1], int):
        return apply(name, [transposed(node.sources[0], to_last)], attrs | {"channels_last": True}, node.given_name)
    if name == "interpolate":
        x, *tables = node.sources
        attrs["axes"] = [to_first[axis] for axis in attrs["axes"]]
        return O.transpose(apply(name, [transposed(x, to_last), *tables], attrs, node.given_name), to_first)
    if name in REDUCERS and attrs["axis"] is not None and attrs["keepdims"]:
        attrs["axis"] = [to_first[axis] for axis in attrs["axis"]]
    elif name == "concatenate":
        attrs["axis"] = to_first[attrs["axis"]]
    elif name == "pad" and isinstance(attrs["padding"], dict):
        attrs["padding"] = {to_first[axis]: sides for axis, sides in attrs["padding"].items()}
    elif attrs.get("block_size") or name not in (*ARITIES, "relu", "quantize", "dequantize", "subtract_zero_point"):
        return None
    sources = [transposed(_with_rank(rank, source), to_last) if sizes(source) else source for source in node.sources]
    return O.transpose(apply(name, sources, attrs, node.given_name), to_first)


def order_of(transpose: Any) -> tuple[int, ...]:
    """The permutation of a transpose node."""
    rank = len(sizes(transpose))
    return tuple(axis % rank for axis in transpose.operator.attrs["axes"] or reversed(range(rank)))


def transposed(value: Any, order: tuple[int, ...]) -> Any:
    """Transposes the value. If that is itself a transpose, the two are merged."""
    if operands(value, "transpose"):
        value, order = value.sources[0], tuple(order_of(value)[axis] for axis in order)
    return value if order == tuple(range(len(order))) else O.transpose(value, order)


def swapped(matrices: Any) -> Any:
    """Transposes the last two axes."""
    rank = len(sizes(matrices))
    return transposed(matrices, (*range(rank - 2), rank - 1, rank - 2))


def _to_channels_first(rank: int) -> tuple[int, ...]:
    return 0, rank - 1, *range(1, rank - 1)


def _is_channels_first(value: Any, rank: int) -> bool:
    """Whether it is a transpose from channels-last to channels-first.

    At ranks other than 4 it must be near a convolution, since transformers make the same permutation for other reasons.
    """
    is_transposed = rank > 2 and bool(operands(value, "transpose")) and order_of(value) == _to_channels_first(rank)
    return is_transposed and (rank == 4 or _follows_convolution(value))


def _follows_convolution(value: Node) -> bool:
    nearest = [value]
    for node in islice(nearest, _SEARCH_LIMIT):  # the list grows while it is read, breadth first
        if node.operator.name in ("conv2d", "conv_transpose"):
            return True
        nearest += node.preds_nodes
    return False


def _with_rank(rank: int, value: Any) -> Any:
    """Adds leading axes of size 1, as broadcasting would."""
    return value if len(sizes(value)) == rank else O.reshape(value, (*[1] * rank, *sizes(value))[-rank:])
