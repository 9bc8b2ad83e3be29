"""Operators that read a regular part of a tensor: slices, splits, flips, sliding windows and triangles."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from tilery.graph.builder import Value, apply
from tilery.graph.conditions import holds
from tilery.graph.operator import Operator, register
from tilery.graph.ops import checks
from tilery.graph.ops.checks import shape_text
from tilery.graph.ops.composition import axis_of, composite, shape_of, typed
from tilery.graph.ops.movement import unflatten
from tilery.graph.sizes import Dimension, dimension_of, size_of
from tilery.ir import build
from tilery.ir.compute.definition import Compute, axes_over
from tilery.ir.expressions import Buffer, Expr, Size, plain
from tilery.support.dtypes import MAX_ELEMENTS
from tilery.support.errors import GraphError, brief
from tilery.support.integer_checks import as_integer

_ELLIPSIS = "..."
_WHOLE_AXIS = (None, None, 1)
MAX_SECTIONS = 1 << 16

Range = tuple[Dimension | None, Dimension | None, int]
"""A slice's start, stop and step."""
Item = int | Range | str | None
"""An entry of a key, in a form that a graph file can hold. None is a new axis, and the only string is "..."."""


def _as_item(item: Any) -> Item:
    if item is ... or (isinstance(item, str) and item == _ELLIPSIS):
        return _ELLIPSIS
    if item is None or as_integer(item) is not None:
        return as_integer(item)
    parts = (item.start, item.stop, item.step) if isinstance(item, slice) else item
    if not isinstance(parts, tuple | list) or len(parts) != 3:
        raise GraphError(f"a key consists of ints, slices, None and ...; got {brief(item)}")
    what = "a slice's bound or step"
    start, stop = (None if part is None else checks.open_or(checks.offset, part, what) for part in parts[:2])
    step = None if parts[2] is None else checks.offset(parts[2], what)
    if step == 0:
        raise GraphError("a slice's step must not be 0")
    return start, stop, step or 1


@register("slice")
def _slice(key: Any) -> Operator:
    """NumPy's basic indexing."""
    items = tuple(map(_as_item, key if isinstance(key, tuple | list) else [key]))
    if items.count(_ELLIPSIS) > 1:
        raise GraphError("a key may have only one ...")

    def define(x: Buffer) -> Compute:
        sizes = iter(x.shape)
        shape: list[Size] = []
        reads: list[tuple[Size, int, int | None]] = []  # for each axis of x: start, step and the result's axis
        for item in _without_ellipsis(items, x):
            if isinstance(item, int):
                reads.append((_position(item, next(sizes)), 0, None))
            elif isinstance(item, tuple):
                start, step, count = _resolved(item, next(sizes))
                reads.append((start, step, len(shape)))
                shape.append(count)
            else:
                shape.append(1)
        axes = axes_over(shape)
        return Compute.of(axes, x[tuple(start if at is None else axes[at] * step + start for start, step, at in reads)])

    return Operator("slice", {"key": items}, define)


def _without_ellipsis(items: Sequence[Item], x: Buffer) -> list[Item]:
    """With a whole slice for each axis that the key leaves out."""
    used = sum(isinstance(item, int | tuple) for item in items)
    if used > len(x.shape):
        raise GraphError(f"too many indices: the key has {used}, for a tensor of shape {shape_text(x)}")
    place = items.index(_ELLIPSIS) if _ELLIPSIS in items else len(items)
    return [*items[:place], *[_WHOLE_AXIS] * (len(x.shape) - used), *items[place + 1 :]]


def _position(index: int, size: Size) -> Size:
    if not holds(size > index if index >= 0 else size >= -index):
        raise GraphError(f"the index {brief(index)} is out of range for a size of {dimension_of(size)}")
    return index if index >= 0 else size + index


def _resolved(bounds: Range, size: Size) -> tuple[Size, int, Size]:
    """The start, the step and the length of a slice of an axis, by the rules of Python's `slice.indices`."""
    start, stop, step = bounds
    if isinstance(size, int) and not isinstance(start, str) and not isinstance(stop, str):
        span = range(size)[start:stop:step]
        return span.start, span.step if len(span) > 1 else 1, len(span)

    if step > 0 and isinstance(stop, int) and stop >= MAX_ELEMENTS:
        stop = None

    def counted(bound: Dimension) -> Expr:
        position = build.index(size_of(bound))
        return build.select(position < 0, position + size, position)

    # Each end is clamped on one side only, which keeps the formulas short. Beyond the other, the slice is empty.
    if step > 0:
        first = 0 if start is None else build.larger(counted(start), 0)
        distance = (size if stop is None else build.smaller(counted(stop), size)) - first
    else:
        first = size - 1 if start is None else build.smaller(counted(start), size - 1)
        distance = first - (-1 if stop is None else build.larger(counted(stop), -1))
    if step > 0 and stop is None and isinstance(start, int) and start < 0:
        distance = build.smaller(size, -start)
    elif step > 0 and start is not None and stop is not None:
        # Its bounds may show that it is short, as x[-2:-1] is, and so that it is broadcast.
        width = plain(size_of(stop) - size_of(start))
        distance = build.smaller(distance, width) if isinstance(width, int) and width > 0 else distance
    return first, step, build.larger(build.ceildiv(distance, abs(step)), 0)


def _span(x: Buffer, axis: int, start: Dimension, step: int, count: Size) -> tuple[int, Size]:
    """The axis and the first position of a slice whose length is known."""
    (place,) = checks.positions([axis], x)
    first = _resolved((start or None, None, 1), x.shape[place])[0]
    if not holds((build.index(count) <= 0) | (build.index(first + (count - 1) * step) < x.shape[place])):
        raise GraphError(f"{dimension_of(count)} elements from {start} on leave the shape {shape_text(x)}")
    return place, first


def _span_attrs(axis: Any, start: Any, step: Any) -> dict[str, Any]:
    first = checks.open_or(checks.offset, start, "start")
    return {"axis": checks.integer(axis, "axis"), "start": first, "step": checks.integer(step, "step", 1)}


@register("narrow")
def _narrow(axis: Any, start: Any, step: Any, extents: Any) -> Operator:
    """A slice of one axis by its length. An open length stays as it is given, where a stop would be clamped."""
    attrs, (count,) = _span_attrs(axis, start, step), checks.extents(extents, 1)

    def define(x: Buffer) -> Compute:
        place, first = _span(x, **attrs, count=size_of(count))
        axes = axes_over([*x.shape[:place], size_of(count), *x.shape[place + 1 :]])
        return Compute.of(axes, x[(*axes[:place], axes[place] * step + first, *axes[place + 1 :])])

    return Operator("narrow", attrs | {"extents": (count,)}, define)


def narrow(x: Value, axis: int, start: Dimension, count: Dimension, step: int = 1) -> Value:
    return apply("narrow", [x], {"axis": axis, "start": start, "step": step, "extents": [count]}, None)


@register("with_slice")
def _with_slice(axis: Any, start: Any, step: Any) -> Operator:
    """The first operand, with the second in the place of what `narrow` would take."""
    attrs = _span_attrs(axis, start, step)

    def define(x: Buffer, part: Buffer) -> Compute:
        (place,), axes = checks.positions([axis], x), axes_over(x.shape)
        others = [(*each.shape[:place], *each.shape[place + 1 :]) for each in (x, part)]
        if part.dtype is not x.dtype or len(part.shape) != len(x.shape) or any(map(checks.differ, *others)):
            raise GraphError(f"{part.dtype}{shape_text(part)} is no slice of {x.dtype}{shape_text(x)}")
        distance = axes[place] - _span(x, **attrs, count=part.shape[place])[1]
        is_inside = build.within([distance // step], [part.shape[place]]) & build.op("eq", distance % step, 0)
        given = build.load(part, [*axes[:place], distance // step, *axes[place + 1 :]], is_inside)
        return Compute.of(axes, build.select(is_inside, given, x[axes]))

    return Operator("with_slice", attrs, define)


def with_slice(x: Value, part: Value, axis: int, start: Dimension, step: int = 1) -> Value:
    return apply("with_slice", [x, part], {"axis": axis, "start": start, "step": step}, None)


@register("strided_view")
def _strided_view(shape: Any, strides: Any, offset: Any) -> Operator:
    """NumPy's `as_strided` of a vector, counted in elements."""
    sizes, steps = checks.integers(shape, "shape", 0), checks.integers(strides, "strides", 0)
    first = checks.integer(offset, "offset", 0)

    def define(x: Buffer) -> Compute:
        last = first + sum((size - 1) * step for size, step in zip(sizes, steps, strict=False))
        if len(sizes) != len(steps) or len(x.shape) != 1 or not (0 in sizes or holds(x.shape[0] > last)):
            raise GraphError(f"the shape {sizes} with the strides {steps} does not lie in the vector {shape_text(x)}")
        axes = axes_over(sizes)
        return Compute.of(
            axes, x[sum((axis * step for axis, step in zip(axes, steps, strict=True)), build.index(first))]
        )

    return Operator("strided_view", {"shape": sizes, "strides": steps, "offset": first}, define)


@register("flip")
def _flip(axis: Any = None) -> Operator:
    given = None if axis is None else checks.integers(axis, "axis")

    def define(x: Buffer) -> Compute:
        axes, flipped = axes_over(x.shape), range(len(x.shape)) if given is None else checks.positions(given, x)
        indices = [each.extent - 1 - each if place in flipped else each for place, each in enumerate(axes)]
        return Compute.of(axes, x[tuple(indices)])

    return Operator("flip", {"axis": given}, define)


@register("sliding_window_view")
def _sliding_window_view(window_shape: Any, axis: Any = None) -> Operator:
    window = checks.integers(window_shape, "window_shape", 0)
    given = None if axis is None else checks.integers(axis, "axis")

    def define(x: Buffer) -> Compute:
        rank, shape = len(x.shape), list(x.shape)
        places = range(rank) if given is None else [checks.positions([each], x)[0] for each in given]
        if len(places) != len(window):
            raise GraphError(f"window_shape needs one size for each of {len(places)} axes, got {window}")
        for place, taps in zip(places, window, strict=True):
            shape[place] -= taps - 1
            if not holds(shape[place] >= 1):
                raise GraphError(f"the window {window} is larger than the input, of shape {shape_text(x)}")
        axes = axes_over([*shape, *window])
        indices: list[Size] = list(axes[:rank])
        for place, tap in zip(places, axes[rank:], strict=True):
            indices[place] += tap
        return Compute.of(axes, x[tuple(indices)])

    return Operator("sliding_window_view", {"window_shape": window, "axis": given}, define)


def _triangle(name: str, /, k: Any = 0) -> Operator:
    diagonal = checks.offset(k, "k")

    def define(x: Buffer) -> Compute:
        if not x.shape:
            raise GraphError("the input needs at least one axis, got the shape ()")
        axes = axes_over(x.shape if len(x.shape) > 1 else x.shape * 2)  # as in NumPy, a vector is every row
        distance = axes[-1] - axes[-2]
        is_kept = distance >= diagonal if name == "triu" else distance <= diagonal
        return Compute.of(axes, build.select(is_kept, x[axes[-len(x.shape) :]], 0))

    return Operator(name, {"k": diagonal}, define)


register("triu")(partial(_triangle, "triu"))
register("tril")(partial(_triangle, "tril"))


def slice_(x: Any, key: Any, *, name: str | None = None) -> Value:
    """`x[key]` for a key of ints, slices, None and ..., such as `numpy.s_[1:, ::-2]`. This form can take a name."""
    items = key if isinstance(key, tuple) else (key,)
    if any(isinstance(item, str) or checks.is_sequence(item) for item in items):
        raise GraphError(f"slice: a key consists of ints, slices, None and ...; got {brief(key)}")
    return apply("slice", [x], {"key": items}, name)


def slice_along(x: Value, axis: int, item: int | slice, name: str | None = None) -> Value:
    """Indexes one axis, which is counted from the start."""
    return slice_(x, (*[slice(None)] * axis, item), name=name)


@composite
def split(x: Any, indices_or_sections: Any, axis: int = 0, *, name: str | None = None) -> list[Value]:
    """Cuts x along an axis, into that many equal parts or before each of the indices. Part n is named `name.n`."""
    x = typed(x)
    axis = axis_of(x, axis)
    items: Sequence[Any]
    if checks.is_sequence(indices_or_sections):
        cuts = [checks.open_or(checks.offset, each, "an index") for each in indices_or_sections]
        items = [slice(start, stop) for start, stop in pairwise([None, *cuts, None])]
    else:
        count, size = checks.integer(indices_or_sections, "the number of sections", 1), shape_of(x)[axis]
        if count > MAX_SECTIONS or (isinstance(size, int) and size % count):
            raise GraphError(f"the number of sections must divide {size}, and be at most {MAX_SECTIONS}; got {count}")
        x, items = unflatten(x, axis, (count, -1)), range(count)
    return [slice_along(x, axis, item, name and f"{name}.{number}") for number, item in enumerate(items)]


def flip(x: Any, axis: Any = None, *, name: str | None = None) -> Value:
    """Reverses the order of the elements along an axis, several, or all."""
    return apply("flip", [x], {"axis": axis}, name)


def sliding_window_view(x: Any, window_shape: Any, axis: Any = None, *, name: str | None = None) -> Value:
    """Every window of that shape along the given axes, or along all. The window's axes come last in the result."""
    return apply("sliding_window_view", [x], {"window_shape": window_shape, "axis": axis}, name)


def triu(x: Any, k: int = 0, *, name: str | None = None) -> Value:
    """The upper triangle of the last two axes: elements below diagonal `k` become zero."""
    return apply("triu", [x], {"k": k}, name)


def tril(x: Any, k: int = 0, *, name: str | None = None) -> Value:
    """The lower triangle of the last two axes: elements above diagonal `k` become zero."""
    return apply("tril", [x], {"k": k}, name)
