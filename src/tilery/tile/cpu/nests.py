"""Vectorised loop nests over one tile: elementwise stores and reductions.

A reduction is a fixed schedule for the loop generator that graphs use.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilery.ir import build, visit
from tilery.ir.compute import access
from tilery.ir.compute.definition import Axis, Compute
from tilery.ir.expressions import TRUE, Buffer, Expr, ceil_div
from tilery.ir.statements import Block, Store, branch, loop
from tilery.schedule.defaults.sketch import even_block, size
from tilery.schedule.lowering.accumulators import Around, ComputeLowering, no_actions
from tilery.schedule.lowering.cursor import CodeSizeBudget, Cursor
from tilery.schedule.lowering.tails import Span
from tilery.schedule.nest.subtotals import with_subtotals
from tilery.schedule.nest.tree import Loop, Nest
from tilery.support.dtypes import FLOAT32
from tilery.support.target import Target

_STRAIGHT_VECTORS, _STRAIGHT_COST = 16, 256
"""A nest of up to this many vectors and instructions is fully unrolled, so that its tiles can stay in registers."""


def stores(axes: Sequence[Axis], counts: Sequence[Expr], store: Store, target: Target, span: int = 0) -> Block:
    """Loops that run `store` for each axis below its count. The last is vectorised, in strips of `span` if given."""
    limits = dict(zip(axes, counts, strict=True))
    moving = [axis for axis in axes if axis.extent != 1]
    exists = build.all_of(count > 0 for axis, count in limits.items() if axis not in moving)
    lanes, cost = access.vector_lanes(store.value, target), access.arithmetic_cost(store.value)
    period = access.period(store.value, moving[-1]) if moving and limits[moving[-1]].low == size(moving[-1]) else 1
    vectors = math.prod(map(size, moving[:-1])) * ceil_div(math.prod(map(size, moving[-1:])), _register_lanes(target))
    is_straight = not span and period == 1 and vectors <= _STRAIGHT_VECTORS and vectors * cost <= _STRAIGHT_COST
    known: dict[Expr, Expr] = {axis: build.index(0) for axis in axes if axis not in moving}
    if is_straight:
        store = replace(store, mask=store.mask & build.all_of(axis < limits[axis] for axis in moving))
        limits = {axis: build.index(axis.extent) for axis in moving}
    else:
        known |= {inside: TRUE for axis in moving if (inside := axis < limits[axis]).reads}
    body = visit.rewrite_expressions((store,), visit.Rewriter(known=known))
    if not body or not isinstance(body[0], Store):
        return ()
    store = body[0]
    if not moving or not any(moving[-1] in index.reads for index in store.indices):
        body = branch(store.mask, (replace(store, mask=TRUE),))
    elif is_straight:
        body = _vector_loop(last := moving.pop(), build.index(0), limits[last], body, _register_lanes(target))
    elif (
        period > 1 and store.mask is TRUE
    ):  # each phase is computed in whole vectors, and a later pass interleaves them
        group, phases = access.phases(moving.pop(), period)
        body = tuple(each for phase in phases for each in visit.rewrite_expressions(body, phase))
        body = _strip_mined(group, build.index(group.extent), body, lanes * (4 if cost < 32 else 1), lanes)
    else:
        last = moving.pop()
        across = next(
            (axis for axis in moving if size(axis) >= lanes and _is_transposed(store.value, axis, last)), None
        )
        if across is not None and cost < 16 and lanes <= 16:
            moving.remove(across)
            return branch(exists, loops_around(moving, _blocked_transpose(across, last, limits, store, lanes), limits))
        width = lanes * (1 if span else access.interleaving(store.value))
        body = _strip_mined(last, limits[last], body, span or (lanes * 4 if cost < 32 else width), width)
    return branch(exists, loops_around(moving, body, limits, unrolled=is_straight))


def _register_lanes(target: Target) -> int:
    """The same for every dtype: a tile stays in registers only if all accesses divide it into the same vectors."""
    return target.lanes(FLOAT32)


def loops_around(
    axes: Sequence[Axis], body: Block, limits: dict[Axis, Expr] | None = None, *, unrolled: bool = False
) -> Block:
    for axis in reversed(axes):
        body = loop(
            axis,
            limits[axis] if limits else build.index(axis.extent),
            body,
            *(("unrolled", size(axis)) if unrolled else ("serial", 1)),
        )
    return body


def _vector_loop(axis: Axis, origin: Expr, count: Expr, body: Block, lanes: int) -> Block:
    lane = build.counter(axis.name, count)
    body = visit.rewrite_expressions(body, visit.substitution({axis: origin + lane}))
    return loop(lane, count, body, "vector", min(lanes, max(2, 1 << (count.high - 1).bit_length())))


def _strip_mined(axis: Axis, count: Expr, body: Block, span: int, lanes: int) -> Block:
    """A loop over whole strips of `span` elements, and then the remainder."""
    whole = count // span
    chunk = build.counter(axis.name, whole)
    full = loop(chunk, whole, _vector_loop(axis, chunk * span, build.index(span), body, lanes))
    return full + _vector_loop(axis, whole * span, build.op("min", count % span, size(axis)), body, lanes)


def _is_transposed(value: Expr, axis: Axis, last: Axis) -> bool:
    """Whether some load is contiguous along `axis` but strided along `last`, the axis of the vectors."""
    offsets = [load.offset for load in visit.loads(value)]
    return any(access.stride(offset, axis) == 1 and access.stride(offset, last) not in (0, 1) for offset in offsets)


def _blocked_transpose(across: Axis, last: Axis, limits: dict[Axis, Expr], store: Store, lanes: int) -> Block:
    """Squares of `lanes` rows, whose gathers a later pass turns into loads and an in-register transpose."""

    def rows(origin: Expr, count: Expr) -> Block:
        return loop(across, limits[across], _vector_loop(last, origin, count, (store,), lanes), "unrolled", lanes)

    whole = limits[last] // lanes
    chunk, rest = build.counter(last.name, whole), limits[last] % lanes
    partial = loops_around([across], _vector_loop(last, whole * lanes, rest, (store,), lanes), limits)
    return loop(chunk, whole, rows(chunk * lanes, build.index(lanes))) + partial


def reduction(compute: Compute, output: Buffer, target: Target) -> Block:
    """Vectorises the last axis, with several accumulators. If that axis is reduced, the lanes are folded last."""
    moving = [axis for axis in compute.axes if axis.extent != 1]
    if not moving:
        return generate(compute, output, [], 1)
    *others, last = moving
    lanes, is_costly = access.vector_lanes(compute.value, target), access.arithmetic_cost(compute.value) > 32
    lanes = _register_lanes(target) if size(last) <= 2 * _register_lanes(target) else lanes
    parallel, terms = ([Loop.over(axis) for axis in others if axis.reduces == kind] for kind in (False, True))
    if last.reduces:
        span = lanes * max(1, min(2 if is_costly else 4, size(last) // (2 * lanes)))
        steps, vector = split(last, span)
        loops = [*parallel, *terms, steps, replace(vector.vectorised(lanes), reduces_lanes=True)]
    else:
        steps, vector = split(last, lanes * even_block(ceil_div(size(last), lanes), 2 if is_costly else 8))
        loops = [*parallel, steps, *terms, vector.vectorised(lanes)]
    if compute.is_float_sum:
        loops = _in_subtotals(loops)
    return generate(compute, output, loops, lanes)


def _in_subtotals(loops: list[Loop]) -> list[Loop]:
    """Blocked summation for a long sum. Its outermost level is a subtotal too, so the output gets only results."""
    regrouped = list(with_subtotals(Nest(tuple(loops))).loops)
    if any(each.subtotal for each in regrouped):
        first = next(place for place, each in enumerate(regrouped) if each.axis.reduces)
        regrouped[first] = replace(regrouped[first], subtotal="local")
    return regrouped


def split(axis: Axis, span: int) -> tuple[Loop, Loop]:
    return Loop(axis.name, axis, size(axis), span), Loop(f"{axis.name}1", axis, min(span, size(axis)))


def generate(compute: Compute, output: Buffer, loops: Sequence[Loop], lanes: int, around: Around = no_actions) -> Block:
    """Runs the graph's loop generator on these loops."""

    def place(at: Cursor) -> tuple[Buffer, tuple[Expr, ...]]:
        return output, tuple(map(at.at, compute.output_indices))

    def partials(at: Cursor) -> tuple[Buffer, tuple[Expr, ...]]:
        """Never touched, since each reduction finishes in registers or a subtotal; only its dtype counts."""
        return replace(output, dtype=compute.value.dtype), place(at)[1]

    lowering = ComputeLowering(
        compute, compute.reduction_axes, place, partials, lambda value: value, CodeSizeBudget(), lanes, around
    )
    return lowering.nest(Nest(tuple(loops)), Cursor({axis: Span.whole(size(axis)) for axis in compute.axes}))
