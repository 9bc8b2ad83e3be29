"""The default schedule of a kernel that reduces nothing."""

from tilery.compute import access
from tilery.compute.definition import Axis
from tilery.schedule.defaults.sketch import Sketch, count, size

_TRANSPOSED_BLOCK = 64
"""The side of the square that a transposition finishes before it moves on, so that both sides stay in cache."""


def schedule(sketch: Sketch) -> None:
    lanes, last = sketch.lanes, sketch.parallel[-1]
    value = sketch.resolved.finished(sketch.resolved.value)
    cost = access.arithmetic_cost(value)
    cycles = count(sketch.parallel) / min(lanes, size(last)) * (4 + cost / 2)
    across = _transposed_axis(sketch, last)
    if across is None:
        tiles = {last: [lanes * (4 if cost < 16 else 1)]}
    else:
        side = min(lanes, 16)
        tiles = {across: [_TRANSPOSED_BLOCK, side], last: [_TRANSPOSED_BLOCK, side]}
    tasks = sketch.tasks(sketch.parallel, tiles, cycles)
    depth = len(tiles[last])
    steps = [name for axis, names in tasks.inner.items() for name in (names[:-depth] if axis in tiles else names)]
    tiled = [tasks.inner[axis][level] for level in range(-depth, 0) for axis in tiles]
    sketch.arrange(tasks.parallel, [*steps, *tiled])
    if across is not None and cost < 32:
        sketch.unroll({tiled[-2]: tiles[across][-1]})
    sketch.vectorize(tiled[-1:])


def _transposed_axis(sketch: Sketch, last: Axis) -> Axis | None:
    """An axis along which some input is contiguous, if it is not along the output's last."""
    for operand in sketch.operands:
        if operand.strides(last) - {1}:
            return next((axis for axis in sketch.parallel[:-1] if operand.strides(axis) == {1}), None)
    return None
