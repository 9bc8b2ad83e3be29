"""Lowers a product of tiles: packs the operands, and runs a microkernel that prefetches the next ones."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilery.ir import build, visit
from tilery.ir.compute.definition import Axis, Compute, axes_over, bfloat16_pair, dot_product
from tilery.ir.expressions import FALSE, Buffer, Expr, Load, Op, Var, ceil_div, static
from tilery.ir.statements import Allocate, Block, branch
from tilery.schedule.defaults.register_blocking import choose_tile, rows_without_conflict
from tilery.schedule.defaults.sketch import size
from tilery.schedule.lowering.accumulators import BodyAt
from tilery.schedule.lowering.cursor import Cursor
from tilery.schedule.nest.tree import Loop, Nest
from tilery.support.dtypes import BFLOAT16
from tilery.support.target import Target
from tilery.tile.cpu import nests
from tilery.tile.cpu.next_tiles import NextTiles
from tilery.tile.cpu.operands import Lowering, is_global_row, is_inside, is_upper_bound, unmasked
from tilery.tile.cpu.packing import FusedPanel, pack
from tilery.tile.program.steps import Multiply

_MOST_PANELS = 4
_MOST_ROWS_IN_PLACE = 8
"""Rows a power of two apart share a set of L1, which has this many ways."""
_TERMS_PER_STEP = 16
"""A product that accumulates takes its terms in steps of this many. Each prefetches a little, or is all padding."""


@dataclass(frozen=True)
class _RegisterTile:
    """Register blocking: the rows and columns of a product that the microkernel keeps in registers."""

    height: int
    width: int
    panel_fits_l1: bool
    """Whether the columns of the right operand that it reads stay in L1, for all the rows to reuse."""

    @staticmethod
    def of(output: Buffer, depth: int, target: Target) -> "_RegisterTile":
        (rows, columns), lanes = map(static, output.shape), target.lanes(output.dtype)
        vectors, tallest = ceil_div(columns, lanes), min(rows, 14, rows_without_conflict(depth * output.dtype.size))
        height, width = choose_tile(target, rows, vectors, range(1, tallest + 1), range(1, min(vectors, 8) + 1), 128)
        width = min(width * lanes, columns)
        return _RegisterTile(height, width, depth * width * output.dtype.size <= target.l1_bytes * 2 // 3)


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
    upcoming = NextTiles.after(step, lowering, sizes)
    right_packing: Block
    # Walking down a panel defeats the hardware's prefetcher, so that is only for a tile that was prefetched.
    if upcoming and tile.panel_fits_l1 and FusedPanel.suits(right_factor, tile.width):
        fused_panel = FusedPanel(right_factor, step.right, (k, j), tile.width, lowering)
        right_packing, right = (Allocate(fused_panel.buffer),), fused_panel.element
    else:
        fused_panel = None
        right_packing, right = pack(right_factor, step.right, (k, j), output, tile.width, lowering)
    has_terms = _may_be_inside(left_factor.element((i, k)), k) | _may_be_inside(right_factor.element((k, j)), k)

    def product(left: Expr) -> Block:
        value = dot_product(left, right) if is_paired else left * right
        fused = replace(compute, axes=(i, j, k), value=value, epilogue=lowering.inlined(compute.epilogue))
        return _microkernels(fused, output, tile, target, upcoming, has_terms, fused_panel)

    left_packing, left = pack(left_factor, step.left, (i, k), output, 0, lowering)
    packed = left_packing + product(left)
    # Rows that only a few panels reuse are read from their tensor, unless the tile reaches over its edge.
    is_reused_little = size(j) <= _MOST_PANELS * tile.width and tile.height <= _MOST_ROWS_IN_PLACE
    is_global = is_global_row(left_factor.value, left_factor.axes[1])
    if is_reused_little and is_global and (is_whole := is_inside(left_factor)) is not FALSE:
        return right_packing + branch(is_whole, product(unmasked(left_factor).element((i, k))), packed)
    return right_packing + packed


def _may_be_inside(element: Expr, k: Axis) -> Expr:
    """A condition on k alone. Where it fails, the element is a zero of padding, at this k and at each later one."""
    if isinstance(element, Op) and element.name == "cast":
        (element,) = element.operands
    tests = build.conjuncts(element.mask) if isinstance(element, Load) else []
    return build.all_of(test for test in tests if is_upper_bound(test, k))


def _microkernels(
    compute: Compute,
    output: Buffer,
    tile: _RegisterTile,
    target: Target,
    upcoming: NextTiles | None,
    has_terms: Expr,
    fused_panel: FusedPanel | None,
) -> Block:
    """Loops over row blocks and column panels. A panel that fits L1 is the outer loop."""
    (i, j, k), lanes = compute.axes, target.lanes(output.dtype)
    (rows, row), (panels, vector) = nests.split(i, tile.height), nests.split(j, tile.width)
    steps, terms = nests.split(k, _TERMS_PER_STEP if upcoming else size(k))
    outer = [*((panels, rows) if tile.panel_fits_l1 else (rows, panels)), *[steps] * (steps.trips > 1)]
    terms = replace(terms, kind="unrolled", width=1 + target.has_fma)
    row, vector = replace(row, kind="unrolled", width=row.extent), vector.vectorised(lanes)

    def around(entered: Loop, rest: Nest, cursor: Cursor, body: BodyAt) -> Block:
        inside = fused_panel.around(entered, cursor, body, vector) if fused_panel else body(cursor)
        if entered is steps:
            inside = branch(visit.substitution({k: cursor.spans[k].origin})(has_terms), inside)
        if upcoming and entered is outer[-1]:
            return upcoming.prefetches(cursor.path, by_panel=fused_panel is not None) + inside
        return inside

    return nests.generate(compute, output, [*outer, terms, row, vector], lanes, around)
