"""Constants, shapes, and operators that only move data."""

import itertools
import math
from typing import Any

import numpy as np

import tilery.op as O
from tilery.graph.builder import apply, wants_exact_shapes
from tilery.graph.fusion import MAX_JOINED_READS
from tilery.graph.ops.checks import stretched
from tilery.graph.ops.composition import along, dtype_of, with_dtype, with_shape
from tilery.graph.ops.creation import from_sizes
from tilery.graph.sizes import dimension_of, larger, size_of
from tilery.interop.onnx.parser import element_type
from tilery.interop.onnx.table import (
    OPERATORS,
    formulas,
    integers,
    is_small_constant,
    known,
    operator,
    position,
    require,
    shape,
    sizes,
    unless_unchanged,
    with_symbols,
)
from tilery.support.dtypes import FLOAT64, INT64
from tilery.support.errors import GraphError

OPERATORS["Shape"] = lambda x, *, start=0, end=None: _vector(shape(x)[start:end])
OPERATORS["Size"] = lambda x: O.size(x)
OPERATORS["Transpose"] = lambda x, *, perm=(): O.transpose(x, perm)
OPERATORS["DepthToSpace"] = lambda x, *, blocksize, mode="DCR": O.depth_to_space(x, blocksize, mode)
OPERATORS["SpaceToDepth"] = lambda x, *, blocksize, mode="DCR": O.space_to_depth(x, blocksize, mode)


def _vector(entries: Any) -> Any:
    return from_sizes(entries, [len(entries)])


@operator("Trilu")
def _trilu(x: Any, k: Any = None, *, upper: int) -> Any:
    if isinstance(diagonal := formulas(k, [0])[0], int):
        return (O.triu if upper else O.tril)(x, diagonal)
    distance = O.arange(shape(x)[-1]) - along(O.arange(shape(x)[-2]), 0, 2)
    return O.where(distance >= k if upper else distance <= k, x, O.full((), 0, x.dtype))


@operator("Constant")
def _constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Any:
    forms = zip(
        (value, value_float, value_floats, value_int, value_ints), (None, "f", "f", "int64", "int64"), strict=True
    )
    (array,) = [np.asarray(given, kind) for given, kind in forms if given is not None]
    return array


@operator("ConstantOfShape")
def _constant_of_shape(given: Any, *, value: Any = None, name: str) -> Any:
    return O.full(sizes(given, name), np.zeros((), np.float32) if value is None else value.reshape(()))


@operator("Range")
def _range(start: Any, limit: Any, delta: Any, *, stash_type: int = 1, name: str) -> Any:
    given = start, limit, delta
    if all(each.array is not None for each in given):
        return O.arange(start.array.item(), limit.array.item(), delta.array.item(), start.dtype)
    if dtype_of(start).is_float:
        first, last, step = (with_dtype(with_shape(each, ()), FLOAT64) for each in given)
        count = O.cast(O.ceil((last - first) / step), INT64)
    else:
        (first,), (last,), (step,) = map(formulas, given)
        if first is not None and last is not None and isinstance(step, int):
            return O.arange(first, last, step, start.dtype)
        first, last, step = (with_dtype(with_shape(each, ()), INT64) for each in given)
        count = -((first - last) // step)
    # A step of 0 becomes a size of -1, which raises.
    (length,) = with_symbols([None], O.where(step == 0, -1, O.maximum(count, 0)), name)
    return with_dtype(first + O.arange(length, dtype=first.dtype) * step, dtype_of(start))


@operator("EyeLike")
def _eye_like(x: Any, *, k: int, dtype: int | None = None) -> Any:
    rows, columns = shape(x)
    return O.eye(rows, columns, k, x.dtype if dtype is None else element_type(dtype))


def _reshaped(x: Any, wanted: Any) -> Any:
    is_fixed = is_small_constant(x) and all(isinstance(size, int) for size in wanted)
    return x.array.reshape(wanted) if is_fixed else with_shape(x, wanted)


@operator("Reshape")
def _reshape(x: Any, given: Any, *, allowzero: int = 0, name: str) -> Any:
    """A size of 0 copies the input's, unless `allowzero` is set."""
    entries = [shape(x)[axis] if size == 0 and not allowzero else size for axis, size in enumerate(formulas(given))]
    if None in entries:
        if not allowzero:
            given = O.where(given == 0, _vector([*shape(x), *[0] * len(entries)][: len(entries)]), given)
        inferred = O.size(x) // O.maximum(O.prod(O.where(given == -1, 1, given)), 1)
        entries = with_symbols(entries, O.where(given == -1, inferred, given), name)
    if not allowzero and any(
        isinstance(size, str) and size != own for size, own in zip(entries, shape(x), strict=False)
    ):
        return apply("reshape", [x], {"shape": entries, "copies_zeros": True})
    return _reshaped(x, entries)


@operator("Flatten")
def _flatten(x: Any, *, axis: int) -> Any:
    """The result is always a matrix."""
    axis = axis if axis == len(shape(x)) else position(axis, x)
    return _reshaped(x, [math.prod(shape(x)[:axis]), math.prod(shape(x)[axis:])])


@operator("Squeeze")
def _squeeze(x: Any, axes: Any = None) -> Any:
    chosen = tuple({position(axis, x) for axis in integers(axes)}) or None
    return np.squeeze(x.array, chosen) if is_small_constant(x) else unless_unchanged(O.squeeze(x, chosen), x)


@operator("Unsqueeze")
def _unsqueeze(x: Any, axes: Any) -> Any:
    return np.expand_dims(x.array, integers(axes)) if is_small_constant(x) else O.expand_dims(x, integers(axes))


@operator("Concat")
def _concat(*xs: Any, axis: int) -> Any:
    """Exporters leave in empty operands, whose other sizes need not fit."""
    is_small_or_unfused = len(xs) > MAX_JOINED_READS or all(map(is_small_constant, xs))
    if is_small_or_unfused and all(x.array is not None for x in xs):
        return np.concatenate([x.array for x in xs], axis)
    parts = [x for x in xs if shape(x)[axis]] or xs[:1]
    return parts[0] if len(parts) == 1 else O.concatenate(parts, position(axis, parts[0]))


@operator("Slice")
def _slice(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None, *, name: str) -> Any:
    count, key = len(formulas(starts)), [slice(None)] * len(shape(x))
    chosen, gaps = [position(axis, x) for axis in integers(axes, range(count))], formulas(steps, [1] * count)
    if not all(isinstance(gap, int) for gap in gaps):
        return _slice_by_any_steps(x, [with_dtype(each, INT64) for each in (starts, ends, steps)], chosen, name)
    firsts, lasts = (sizes(each, name, is_signed=True) for each in (starts, ends))
    for first, end, axis, step in zip(firsts, lasts, chosen, gaps, strict=True):
        # Unlike in Python, a start before the first element means that element, also for a negative step.
        key[axis] = slice(first if step > 0 else larger(first, -shape(x)[axis]), end, step)
    if is_small_constant(x) and all(isinstance(each, int) for each in (*firsts, *lasts)):
        return x.array[tuple(key)]
    return x[tuple(key)] if min(gaps, default=1) < 0 else unless_unchanged(x[tuple(key)], x)


def _slice_by_any_steps(x: Any, bounds: list[Any], axes: list[int], name: str) -> Any:
    """With steps that only a call knows, it is a gather along each axis."""
    (starts, ends, steps), lengths = bounds, _vector([shape(x)[axis] for axis in axes])
    is_backward = O.cast(steps < 0, INT64)
    firsts = O.maximum(O.minimum(O.where(starts < 0, starts + lengths, starts), lengths - is_backward), 0)
    lasts = O.clip(O.where(ends < 0, ends + lengths, ends), -is_backward, lengths - is_backward)
    counts = O.where(steps == 0, -1, O.clip(-((firsts - lasts) // steps), 0, lengths))
    for place, (axis, count) in enumerate(zip(axes, with_symbols([None] * len(axes), counts, name), strict=True)):
        x = O.take(x, firsts[place] + O.arange(count) * steps[place], axis, name=name)
    return x


@operator("Split")
def _split(x: Any, split: Any = None, *, axis: int, num_outputs: int | None = None, outputs: int, name: str) -> Any:
    """Without lengths the parts are equal, but for a shorter last one."""
    size, count = shape(x)[position(axis, x)], num_outputs or outputs
    lengths = sizes(split, name, [(size + count - 1) // count] * count)
    if split is not None and all(isinstance(each, int) for each in (size, *lengths)):
        if sum(lengths) != size or min(lengths) < 0:
            raise GraphError(f"the parts {lengths} do not add up to {size}")
    elif split is not None and sum(lengths) != size:  # the reshape assumes that they add up
        x = O.unflatten(x, axis, [sum(lengths)])
    return [unless_unchanged(part, x) for part in O.split(x, list(itertools.accumulate(lengths[:-1])), axis)]


@operator("Expand")
def _expand(x: Any, given: Any, *, name: str) -> Any:
    """The shape broadcasts too: a 1 in it keeps the input's size."""
    entries = formulas(given)
    own = [*[1] * (len(entries) - len(shape(x))), *shape(x)]
    kept = len(own) - len(entries)
    if None in entries:
        entries = with_symbols(entries, O.where(given == 1, _vector(own[kept:]), given), name)
    whole = [*own[:kept], *(_expanded(size, entry) for size, entry in zip(own[kept:], entries, strict=True))]
    return _reshaped(x, whole) if whole == own else O.broadcast_to(x, whole)


def _expanded(size: Any, entry: Any) -> Any:
    if wants_exact_shapes() and isinstance(entry, str):  # it may be 1 in some calls
        return dimension_of(stretched(size_of(entry), size_of(size)))
    return size if entry == 1 else entry


@operator("Tile")
def _tile(x: Any, repeats: Any, *, name: str) -> Any:
    if len(counts := sizes(repeats, name)) != len(shape(x)):
        raise GraphError(f"it needs a count for each of {len(shape(x))} axes, got {counts}")
    return O.tile(x, counts)


@operator("Pad")
def _pad(x: Any, pads: Any, value: Any = None, axes: Any = None, *, mode: str, name: str) -> Any:
    """`pads` has all the low margins and then all the high ones. A negative one removes elements."""
    require(mode in ("constant", "edge", "reflect", "wrap"), f"the mode {mode!r}")
    chosen = [position(axis, x) for axis in integers(axes, range(len(shape(x))))]
    margins = sizes(pads, name, is_signed=True)
    sides = dict(zip(chosen, zip(margins[: len(chosen)], margins[len(chosen) :], strict=True), strict=True))
    added, removed = (
        {axis: own for axis, pair in sides.items() if (own := tuple(larger(0, sign * side) for side in pair)) != (0, 0)}
        for sign in (1, -1)
    )
    if mode == "constant":  # removing may reach into what is added at the other end
        number = value if isinstance(value, float) else 0 if value is None else known(value).item()
        x = O.pad(x, added, number) if added else x
        return O.unpad(x, removed) if removed else x
    x = O.unpad(x, removed) if removed else x
    return O.pad(x, added, mode=mode) if added else x
