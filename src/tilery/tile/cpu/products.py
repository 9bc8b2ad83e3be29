"""Lowers a product of tiles: packs the operands, and runs a microkernel that prefetches the next ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from tilery.ir import build, visit
from tilery.ir.compute import access
from tilery.ir.compute.definition import Axis, Compute, axes_over, bfloat16_pair, dot_product
from tilery.ir.expressions import SHARED, TRUE, Buffer, Expr, Load, Op, Var, ceil_div, static
from tilery.ir.statements import Allocate, Block, Prefetch, Statement, branch
from tilery.schedule.defaults.register_blocking import choose_tile, rows_without_conflict
from tilery.schedule.defaults.sketch import size
from tilery.schedule.lowering.accumulators import BodyAt
from tilery.schedule.lowering.cursor import Cursor
from tilery.schedule.lowering.prefetch import prefetches_for_turn
from tilery.schedule.nest.tree import Loop, Nest
from tilery.support.dtypes import BFLOAT16, INDEX
from tilery.support.target import CACHE_LINE, Target
from tilery.tile.cpu import nests
from tilery.tile.program.steps import Multiply

_MOST_PANELS = 4
_MOST_ROWS_IN_PLACE = 8
"""Rows a power of two apart share a set of L1, which has this many ways."""
_TERMS_PER_STEP = 16
"""A product that accumulates takes its terms in steps of this many. Each prefetches a little, or is all padding."""


class Lowering(Protocol):
    """What a product needs from the lowering of the whole program."""

    target: Target
    stored: list[str]

    def inlined(self, value: Expr) -> Expr: ...

    def fill(self, buffer: Buffer, compute: Compute, indices: Sequence[Expr] = (), span: int = 0) -> Block: ...


@dataclass(frozen=True)
class _RegisterTile:
    """Register blocking: the rows and columns of a product that the microkernel keeps in registers."""

    height: int
    width: int

    @staticmethod
    def of(output: Buffer, depth: int, target: Target) -> "_RegisterTile":
        (rows, columns), lanes = map(static, output.shape), target.lanes(output.dtype)
        vectors, tallest = ceil_div(columns, lanes), min(rows, 14, rows_without_conflict(depth * output.dtype.size))
        height, width = choose_tile(target, rows, vectors, range(1, tallest + 1), range(1, min(vectors, 8) + 1), 128)
        return _RegisterTile(height, min(width * lanes, columns))


def multiply(step: Multiply, lowering: Lowering, sizes: Mapping[Buffer, Var]) -> Block:
    """`sizes` is as for `lower`."""
    output, target, compute = step.variable, lowering.target, step.compute
    i, j, term = compute.axes
    is_paired = target.bfloat16_dot_product and step.left.dtype is step.right.dtype is BFLOAT16 and size(term) % 2 == 0
    k = Axis(term.name, size(term) // 2, reduces=True) if is_paired else term
    tile = _RegisterTile.of(output, size(k), target)

    def factor(tile: Buffer, summed: int) -> Compute:
        rows, columns = axes = axes_over([size(k) if place == summed else tile.shape[place] for place in (0, 1)])
        if not is_paired:
            return Compute.of(axes, build.cast(lowering.inlined(tile[axes]), output.dtype))
        halves = [tile[rows, 2 * columns + half] if summed else tile[2 * rows + half, columns] for half in (0, 1)]
        return Compute.of(axes, lowering.inlined(bfloat16_pair(*halves)))

    left_factor, right_factor = factor(step.left, 1), factor(step.right, 0)
    right_packing, right = _operand(right_factor, step.right, (k, j), output, tile.width, lowering)
    upcoming: list[Compute] = []
    if step.addend is output:
        upcoming = [*_next_along(step.left, 1, lowering), *_next_along(step.right, 0, lowering)]
    has_terms = _may_be_inside(left_factor.element((i, k)), k) | _may_be_inside(right_factor.element((k, j)), k)

    def product(left: Expr) -> Block:
        value = dot_product(left, right) if is_paired else left * right
        fused = replace(compute, axes=(i, j, k), value=value, epilogue=lowering.inlined(compute.epilogue))
        return _microkernels(fused, output, tile, target, upcoming, sizes, has_terms)

    left_packing, left = _operand(left_factor, step.left, (i, k), output, 0, lowering)
    packed = left_packing + product(left)
    # Rows that only a few panels reuse are read from their tensor, unless the tile reaches over its edge.
    element = left_factor.element((i, k))
    if isinstance(element, Load) and _is_global_row(element, k) and size(j) <= _MOST_PANELS * tile.width:
        is_box = all(_is_upper_bound(test, i) or _is_upper_bound(test, k) for test in build.conjuncts(element.mask))
        if is_box and tile.height <= _MOST_ROWS_IN_PLACE:
            is_inside = visit.substitution({axis: build.index(size(axis) - 1) for axis in (i, k)})(element.mask)
            return right_packing + branch(is_inside, product(element.buffer[element.indices]), packed)
    return right_packing + packed


def _operand(
    factor: Compute, tile: Buffer, at: tuple[Axis, Axis], output: Buffer, panel: int, lowering: Lowering
) -> tuple[Block, Expr]:
    """The code that packs an operand of a product, and its element `at` two axes.

    An operand that is already in local memory with suitable strides is read in place. A right operand is packed
    into column panels, each `panel` wide, which the microkernel reads in order; for a left one `panel` is 0.
    """
    if isinstance(load := factor.value, Load) and load.mask is TRUE and load.buffer.space in ("local", "register"):
        strides = [access.stride(load.offset, axis) for axis in factor.axes]
        if load.buffer is not output and None not in strides and (not panel or strides[1] == 1):
            return (), factor.element(at)
    depth, columns = map(static, factor.shape)
    shape = (ceil_div(columns, panel), depth, panel) if panel else factor.shape
    packed = Buffer("packed", output.dtype, shape, "local")

    def place(row: Expr, column: Expr) -> tuple[Expr, ...]:
        return (column // panel, row, column % panel) if panel else (row, column)

    lowering.stored.append(f"{output.dtype}{list(factor.shape)} from {tile.name}: it is packed for matmul")
    return (Allocate(packed), *lowering.fill(packed, factor, place(*factor.axes), panel)), packed[place(*at)]


def _next_along(tile: Buffer, summed: int, lowering: Lowering) -> list[Compute]:
    """The loads of the tile after this one along the summed axis, which a product that accumulates needs next."""
    (rows, columns), own = map(static, tile.shape), axes_over(tile.shape)
    axes = axes_over([rows, columns + CACHE_LINE // tile.dtype.size - 1])  # a row may start anywhere in a line
    shifted = [axis + tile.shape[place] * (place == summed) for place, axis in enumerate(axes)]
    moved = visit.substitution(dict(zip(own, shifted, strict=True)))
    return [
        Compute.of(axes, load.buffer[moved(load.offset)])
        for load in visit.loads(lowering.inlined(tile[own]))
        if _is_global_row(load, own[1]) and own[0] in load.offset.reads
    ]


def _is_global_row(value: Expr, along: Axis) -> bool:
    """Whether it is a load from global memory that is contiguous along the axis."""
    is_global = isinstance(value, Load) and value.buffer.space in ("global", SHARED) and len(visit.loads(value)) == 1
    return is_global and access.strides(value, along) == {1}


def _is_upper_bound(test: Expr, axis: Axis) -> bool:
    """Whether it is `axis < limit`, with a limit that is the same for the whole tile."""
    if not isinstance(test, Op) or test.name != "lt" or test.operands[0].dtype is not INDEX:
        return False
    gap = test.operands[0] - test.operands[1]
    return access.stride(gap, axis) == 1 and not any(isinstance(each, Axis | Buffer) for each in gap.reads - {axis})


def _may_be_inside(element: Expr, k: Axis) -> Expr:
    """A condition on k alone. Where it fails, the element is a zero of padding, at this k and at each later one."""
    if isinstance(element, Op) and element.name == "cast":
        (element,) = element.operands
    tests = build.conjuncts(element.mask) if isinstance(element, Load) else []
    return build.all_of(test for test in tests if _is_upper_bound(test, k))


def _microkernels(
    compute: Compute,
    output: Buffer,
    tile: _RegisterTile,
    target: Target,
    upcoming: Sequence[Compute],
    sizes: Mapping[Buffer, Var],
    has_terms: Expr,
) -> Block:
    """Loops over row blocks and column panels. A panel that fits L1 is the outer loop."""
    (i, j, k), lanes = compute.axes, target.lanes(output.dtype)
    (rows, row), (panels, vector) = nests.split(i, tile.height), nests.split(j, tile.width)
    stays_in_l1 = size(k) * tile.width * output.dtype.size <= target.l1_bytes * 2 // 3
    steps, terms = nests.split(k, _TERMS_PER_STEP if upcoming else size(k))
    outer = [*((panels, rows) if stays_in_l1 else (rows, panels)), *[steps] * (steps.trips > 1)]
    trips = [each.trips for each in outer]

    def clamped(hint: Statement) -> Block:
        """Beyond its array a page may be unmapped, and each prefetch there would walk the page tables."""
        if not isinstance(hint, Prefetch):
            return (hint,)
        end = build.index(sizes.get(hint.buffer, hint.buffer.elements))
        return (replace(hint, indices=(build.op("min", hint.indices[0], end - 1),)),)

    def around(entered: Loop, rest: Nest, cursor: Cursor, body: BodyAt) -> Block:
        if entered is not outer[-1]:
            return body(cursor)
        turn = build.ravel([position for _, position in cursor.path], trips)
        shares = [
            prefetches_for_turn(load, each.axes, turn, math.prod(trips), cache_level=2)
            for each in upcoming
            for load in each.loads
        ]
        is_needed = visit.substitution({k: cursor.spans[k].origin})(has_terms) if entered is steps else TRUE
        return visit.rewrite_statements(sum(shares, ()), clamped) + branch(is_needed, body(cursor))

    inner = [replace(terms, kind="unrolled", width=1 + target.has_fma), replace(row, kind="unrolled", width=row.extent)]
    return nests.generate(compute, output, [*outer, *inner, vector.vectorised(lanes)], lanes, around)
