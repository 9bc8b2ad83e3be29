"""The default schedule of a kernel without a reduction: vectorised and threaded, and blocked if it transposes."""

import math
from collections import Counter
from collections.abc import Sequence

from tilery.ir import visit
from tilery.ir.compute import access
from tilery.ir.compute.definition import Axis
from tilery.ir.expressions import Const, Expr, Load, Op
from tilery.schedule.defaults.decisions import YES_OR_NO
from tilery.schedule.defaults.register_blocking import rows_without_conflict
from tilery.schedule.defaults.sketch import Sketch, count, even_block, size

_MOST_CASES = 36
_MANY_GATHERS = 4
"""A vector gather takes longer for each element than a scalar load. With this many, vectors no longer pay."""
_TRANSPOSED_BLOCK = 64
"""The side of a transposition's cache block, which keeps both the lines read and those written in cache."""


def schedule(sketch: Sketch) -> None:
    lanes, last = sketch.lanes, sketch.parallel[-1]
    value = sketch.resolved.finished(sketch.resolved.value)
    cost = access.arithmetic_cost(value)
    cycles = count(sketch.parallel) / min(lanes, size(last)) * (4 + cost / 2)
    if choices := _selector_axes(value, sketch.parallel[:-1]):
        _schedule_unrolled_selectors(sketch, choices)
        return
    gathers = [load for load in visit.loads(value) if any(last in each.reads for each in visit.loads(load.offset))]
    if len(gathers) >= _MANY_GATHERS and sketch.decide("scalar", True, YES_OR_NO):
        _schedule_scalar_lookups(sketch, gathers)
        return
    across = _transposed_axis(sketch, last)
    if across is None:
        tiles = {last: [lanes * sketch.decide("vectors", 4 if cost < 16 else 1, (1, 2, 3, 4, 6, 8))]}
    else:
        side = min(lanes, 16)
        blocks = [side << power for power in range(7)]
        usual = {across: _TRANSPOSED_BLOCK, last: _rows_read_together(sketch, across, last)}
        tiles = {axis: [sketch.decide(f"block of {axis.name}", block, blocks), side] for axis, block in usual.items()}
    tasks = sketch.tasks(sketch.parallel, tiles, cycles)
    depth = len(tiles[last])
    steps = [name for axis, names in tasks.inner.items() for name in (names[:-depth] if axis in tiles else names)]
    tiled = [tasks.inner[axis][level] for level in range(-depth, 0) for axis in tiles]
    steps = sketch.decide_order("order", steps)
    if across is not None:
        tiled[:2] = sketch.decide_order("block order", tiled[:2])
    sketch.arrange(tasks.parallel, [*steps, *tiled])
    if across is not None and sketch.decide("unroll", cost < 32, YES_OR_NO):
        sketch.unroll({tiled[-2]: tiles[across][-1]})
    sketch.vectorize(tiled[-1:])
    if across is None:
        sketch.prefetch_inputs(tasks.inner[last][-2], last)


def _schedule_scalar_lookups(sketch: Sketch, gathers: Sequence[Load]) -> None:
    """Leaves the last axis scalar, and unrolls another whose results share their indices, as channels do."""
    tables = visit.loads(*(load.offset for load in gathers))
    sharing = [axis for axis in sketch.parallel if not any(axis in table.reads for table in tables)]
    tiles = {axis: [sketch.decide("rows", even_block(size(axis), 4), (1, 2, 4, 8))] for axis in sharing[-1:]}
    tasks = sketch.tasks(sketch.parallel, tiles, count(sketch.parallel) * len(gathers))
    steps = [name for axis, names in tasks.inner.items() for name in (names[:-1] if axis in tiles else names)]
    unrolled = {tasks.inner[axis][-1]: rows for axis, (rows,) in tiles.items()}
    sketch.arrange(tasks.parallel, [*steps, *unrolled])
    if unrolled:
        sketch.unroll(unrolled)


def _rows_read_together(sketch: Sketch, across: Axis, last: Axis) -> int:
    """A transposition's block size along `last`. Rows a large power of two apart conflict in L1, so few are used."""

    def conflicts(step: int | None) -> bool:
        return rows_without_conflict(abs(step or 1) * sketch.element_bytes) < _TRANSPOSED_BLOCK // 2

    reads = any(conflicts(step) for operand in sketch.operands for step in operand.strides(last))
    writes = conflicts(count(sketch.parallel[sketch.parallel.index(across) + 1 :]))
    return _TRANSPOSED_BLOCK if reads == writes else _TRANSPOSED_BLOCK // 4 if reads else 2 * _TRANSPOSED_BLOCK


def _selector_axes(value: Expr, axes: Sequence[Axis]) -> dict[Axis, int]:
    """The axes whose index, modulo a small period, selects among formulas, as in a Winograd transform; with periods."""
    tests: Counter[Expr] = Counter()
    for node in visit.subexpressions(value):
        if isinstance(node, Op) and node.name == "eq" and isinstance(node.operands[1], Const):
            tests[node.operands[0]] += 1
    periods = {axis: each + 1 for axis in axes for each in tests.values() if tests[axis % (each + 1)] == each > 1}
    return periods if math.prod(periods.values()) <= _MOST_CASES else {}


def _schedule_unrolled_selectors(sketch: Sketch, choices: dict[Axis, int]) -> None:
    """Unrolls the selector axes, so that the selects fold away and the formulas share their loads and terms."""
    last = sketch.parallel[-1]
    tiles = {axis: [period] for axis, period in choices.items()} | {last: [sketch.lanes]}
    tasks = sketch.tasks(sketch.parallel[:-1], tiles, 8 * count(sketch.parallel) / sketch.lanes)
    loops = tasks.inner | {last: sketch.loops(last, sketch.lanes)}
    steps = [name for axis, names in loops.items() for name in (names[:-1] if axis in tiles else names)]
    sketch.arrange(tasks.parallel, [*steps, *(loops[axis][-1] for axis in tiles)])
    sketch.unroll({loops[axis][-1]: period for axis, period in choices.items()})
    sketch.vectorize(loops[last][-1:])


def _transposed_axis(sketch: Sketch, last: Axis) -> Axis | None:
    """If some input is strided along the output's last axis, the axis along which it is contiguous."""
    for operand in sketch.operands:
        if operand.strides(last) - {1}:
            return next((axis for axis in sketch.parallel[:-1] if operand.strides(axis) == {1}), None)
    return None
