"""Conversions from the channels-first layouts of ONNX and torch. The layout rewrite cancels those between layers."""

from typing import Any

from tilery.graph.builder import Value
from tilery.graph.ops.composition import shape_of
from tilery.graph.ops.movement import moveaxis, reshape, transpose
from tilery.support.errors import GraphError


def channels_last(x: Any) -> Value:
    return moveaxis(x, 1, -1)


def channels_first(x: Any, bias: Any = None) -> Value:
    return moveaxis(x if bias is None else x + bias, -1, 1)


def filters_last(w: Any) -> Value:
    """A convolution's weights, from [F, C / groups, window...]."""
    return moveaxis(w, (0, 1), (-1, -2))


def transposed_filters(w: Value, groups: int) -> Value:
    """From a convolution's weights, those of the transposed convolution that goes back from its filters."""
    *window, channels, filters = shape_of(w)
    if isinstance(filters, int) and filters % groups:
        raise GraphError(f"{filters} channels do not make {groups} groups")
    rank = len(window)
    if groups == 1:
        return transpose(w, (*range(rank), rank + 1, rank))
    grouped = reshape(w, [*window, channels, groups, filters // groups])
    swapped = transpose(grouped, (*range(rank), rank + 2, rank + 1, rank))
    return reshape(swapped, [*window, filters // groups, groups * channels])
