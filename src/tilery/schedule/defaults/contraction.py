"""The default schedule of matmul, convolution, and whatever else has their access pattern.

The output's last axis is the columns. Operands that move with it are loaded as vectors; the others are
broadcast, and the axes that only they move with are the rows. A register tile of rows by columns is
fed from a panel of the vector operands, packed to stay in cache.
"""

import itertools
import math
from dataclasses import dataclass

from tilery.compute import access
from tilery.compute.definition import Axis
from tilery.ir import visit
from tilery.ir.expressions import Const, Op
from tilery.schedule.defaults.registers import choose_tile
from tilery.schedule.defaults.sketch import Operand, Sketch, ceil_div, count, even_block, size
from tilery.target import CACHE_LINE

TUNE = {}


@dataclass(frozen=True)
class Shape:
    batch: list[Axis]
    rows: list[Axis]
    columns: Axis
    broadcast: list[Operand]
    vectors: list[Operand]
    group: int | None
    """In a grouped convolution, the columns over which the broadcast operand stays the same."""


def recognise(sketch: Sketch) -> Shape | None:
    *others, columns = sketch.parallel
    groups = {operand: _group(operand, columns) for operand in sketch.operands}
    broadcast = [operand for operand in sketch.operands if not operand.moves(columns) or groups[operand]]
    vectors = [operand for operand in sketch.operands if operand not in broadcast]
    if not broadcast or not vectors:
        return None
    rows = [axis for axis in others if not any(operand.moves(axis) for operand in vectors)]
    group = math.gcd(*(group for group in groups.values() if group)) or None
    return Shape([axis for axis in others if axis not in rows], rows, columns, broadcast, vectors, group)


def _group(operand: Operand, columns: Axis) -> int | None:
    """d, if the operand depends on the column only through column // d."""
    users = [node for node in visit.subexpressions(operand.value) if columns in node.operands]
    if len(users) == 1 and isinstance(users[0], Op) and users[0].name == "floordiv":
        divisor = users[0].operands[1]
        return int(divisor.value) if isinstance(divisor, Const) and divisor.value > 1 else None
    return None


@dataclass(frozen=True)
class _Blocks:
    """Extents in elements, from the outside in."""

    cut: Axis | None
    """The row axis that is cut into tasks; those outside it give one task per index."""
    task_rows: int
    panel: int
    depth: int
    height: int
    width: int
    threads: int


def schedule(sketch: Sketch, shape: Shape) -> None:
    height, width = _register_tile(sketch, shape)
    depth_axis = max(reversed(sketch.reductions), key=size)
    taps = count(sketch.reductions) // size(depth_axis)
    constant = all(operand.is_constant for operand in shape.vectors)
    in_place = not constant and all(operand.is_plain(sketch.compute) and operand.strides(shape.columns) == {1} for operand in shape.vectors)
    rows, columns, terms = count(shape.rows), size(shape.columns), count(sketch.reductions)
    vector_bytes = columns * terms * sketch.element_bytes
    target = sketch.target
    one_pass = rows <= height
    tiny = vector_bytes <= target.l1_bytes // 2
    packs = not (in_place and (one_pass or tiny))
    short = not constant and not tiny and rows <= TUNE.get("short", 160)
    if short and not packs:
        most_terms, panel_bytes = TUNE.get("np", 32), target.l2_bytes
    elif short:
        most_terms, panel_bytes = TUNE.get("sl", target.l1_bytes * 3 // 4) // (width * sketch.element_bytes), TUNE.get("sp", target.l2_bytes // 2)
    elif constant and one_pass:
        most_terms, panel_bytes = terms, target.l2_bytes
    else:
        most_terms, panel_bytes = TUNE.get("kc", target.l1_bytes // (16 * sketch.element_bytes)), TUNE.get("pb", target.l2_bytes // 2)
        if constant and vector_bytes > panel_bytes:
            panel_bytes = TUNE.get("cpb", panel_bytes // 2)
        if taps > 1:
            most_terms = TUNE.get("ck", most_terms * 3)
    line = CACHE_LINE // sketch.element_bytes
    depth = min(size(depth_axis), even_block(size(depth_axis), most_terms // taps, min(line, max(1, most_terms // taps))))
    widest = panel_bytes // ((rows if short else depth * taps) * sketch.element_bytes)
    blocks = _blocks(sketch, shape, height, width, depth, shape.group and width or widest, 4 if constant or not packs else 16)

    k = sketch.reductions
    spread = packs and (short or (constant and vector_bytes > target.l2_bytes // 2 and not one_pass)) and TUNE.get("spread", 1)
    step = TUNE.get("ks", 8 if short else 16)
    stepped = bool(spread or TUNE.get("step")) and depth >= 2 * step
    depth_loops = sketch.loops(depth_axis, depth, *[step] * stepped)
    panel, sliver, vector = sketch.loops(shape.columns, blocks.panel, width)
    outer = [axis.name for axis in shape.batch]
    row_steps: list[str] = []
    unrolled: dict[str, int] = {}
    for axis in shape.rows:
        sizes = [*[blocks.task_rows] * (axis is blocks.cut), *[height] * (axis is shape.rows[-1])]
        names = sketch.loops(axis, *sizes)
        if axis is shape.rows[-1]:
            unrolled[names.pop()] = height
        if blocks.cut is not None and shape.rows.index(axis) <= shape.rows.index(blocks.cut):
            outer.append(names.pop(0))
        row_steps += names
    outer.append(panel)
    middle = [sliver, *row_steps] if short or TUNE.get("sl_first") else [*row_steps, sliver]
    terms_loops = [name for axis in k for name in (depth_loops[1:] if axis is depth_axis else [axis.name])]
    inside = [depth_loops[0], *middle, *terms_loops, *unrolled, vector]
    sketch.arrange(*((outer, inside) if blocks.threads > 1 else ([], [*outer, *inside])))
    for operand in shape.vectors if packs else ():
        sketch.pack_at(sliver if short else depth_loops[0], operand.position)
    for operand in shape.broadcast:
        if operand.slides and not operand.is_plain(sketch.compute):
            sketch.pack_at(depth_loops[0], operand.position)
        elif not operand.is_plain(sketch.compute) or (operand.strides(depth_axis) - {1} and not tiny and not operand.slides):
            sketch.pack_at(depth_loops[0] if short or not row_steps else row_steps[-1], operand.position)
    if sketch.compute.dtype is not sketch.compute.value.dtype and depth < size(depth_axis):
        sketch.buffer_at(panel)
    elif access.arithmetic_cost(sketch.resolved.epilogue) > 8:
        sketch.buffer_at(middle[-1])
    innermost = size(k[-1]) if k[-1] is not depth_axis else 0
    sketch.unroll(unrolled | {terms_loops[-1]: innermost if 0 < innermost <= 4 else TUNE.get("u", 2)})
    sketch.vectorize([vector])
    for operand in shape.vectors:
        if stepped and spread:
            sketch.prefetch_at(depth_loops[1], operand.position, 1, sliver if short else depth_loops[0], 2)
        if short and not packs:
            if TUNE.get("npf", 1): sketch.prefetch_at(terms_loops[-1], operand.position, TUNE.get("npf", 1), sliver)
        elif not short and not tiny and k[-1] is depth_axis and TUNE.get("pf", 8):
            sketch.prefetch_at(terms_loops[-1], operand.position, TUNE.get("pf", 8))
    if TUNE.get("pa"):
        sketch.prefetch_at(depth_loops[1] if stepped else middle[-1], 0, 1, row_steps[-1], TUNE["pa"])
    if TUNE.get("pcs"):
        sketch.prefetch_at(depth_loops[1], None, 1, middle[-1], TUNE["pcs"])
    if TUNE.get("pc"):
        sketch.prefetch_at(middle[-1], None, 1, None, TUNE["pc"])


def _register_tile(sketch: Sketch, shape: Shape) -> tuple[int, int]:
    if "tile" in TUNE:
        return TUNE["tile"]
    lanes = sketch.lanes
    if shape.group is not None and shape.group % lanes:
        lanes = max(part for part in range(1, lanes + 1) if shape.group % part == 0)
    strides = [stride or 1 for operand in shape.broadcast for axis in shape.rows[-1:] for stride in operand.strides(axis)]
    in_place = all(operand.is_plain(sketch.compute) for operand in shape.broadcast)
    tile = choose_tile(
        sketch.target,
        count(shape.rows[-1:]),
        ceil_div(size(shape.columns), lanes),
        row_stride_bytes=abs(max(strides, default=1)) * sketch.element_bytes if in_place else 1,
        most_accumulators=max(2, 128 // (1 + access.arithmetic_cost(sketch.resolved.value))),
        group=shape.group and shape.group // lanes,
    )
    return tile.rows, tile.vectors * lanes


def _blocks(sketch: Sketch, shape: Shape, height: int, width: int, depth: int, widest: int, panel_cost: int) -> _Blocks:
    """Divides the output into tasks. Each fetches its panel, which costs as much as `panel_cost` more rows would."""
    columns = size(shape.columns)
    threads = sketch.threads_for(count(sketch.compute.axes) / sketch.lanes / 2)
    window_rows = math.inf
    if any(operand.slides and not operand.is_plain(sketch.compute) for operand in shape.broadcast):
        stride = max((abs(step or 1) for operand in shape.broadcast for axis in shape.rows[-1:] for step in operand.strides(axis)), default=1)
        window_rows = sketch.target.l2_bytes / 4 / (depth * sketch.element_bytes)
    cuts: list[tuple[Axis | None, int, int, int]] = [(None, 0, 1, count(shape.rows))]
    for place, axis in enumerate(shape.rows):
        unit = height if axis is shape.rows[-1] else 1
        for parts in sorted({*range(1, 4 * threads + 1), *(1 << power for power in range(20))}):
            block = ceil_div(ceil_div(size(axis), unit), parts) * unit
            cuts.append((axis, block, count(shape.rows[:place]) * ceil_div(size(axis), block), block * count(shape.rows[place + 1 :])))
    fewest = ceil_div(columns, even_block(columns, widest, width))
    panels = dict.fromkeys(ceil_div(ceil_div(columns, width), parts) * width for parts in range(fewest, fewest + 2 * threads))

    def cost(choice: tuple[tuple[Axis | None, int, int, int], int]) -> float:
        (_, _, row_tasks, rows), panel = choice
        tasks = count(shape.batch) * row_tasks * ceil_div(columns, panel)
        total = count(shape.batch) * count(shape.rows) * columns
        # The threads take equal numbers of tasks, of which the last may be short.
        busiest = max(total / threads, min(ceil_div(tasks, threads) * rows * min(panel, columns), total / threads + rows * panel / 2))
        return busiest * (1 + panel_cost / rows + 6 / panel) * max(1, rows / window_rows)

    (cut, task_rows, _, _), panel = min(itertools.product(dict.fromkeys(cuts), panels), key=cost)
    return _Blocks(cut, task_rows, panel, depth, height, width, threads)
