"""Prefetches the tiles that a product which accumulates will probably multiply next."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilery.ir import build, visit
from tilery.ir.compute.definition import Compute, axes_over
from tilery.ir.expressions import Buffer, Expr, Var, static
from tilery.ir.statements import Block, Prefetch, Statement, branch
from tilery.schedule.lowering.prefetch import prefetches_for_turn
from tilery.schedule.nest.tree import Loop
from tilery.support.target import CACHE_LINE
from tilery.tile.cpu.operands import Lowering, is_global_row
from tilery.tile.program.steps import Multiply

LoopPath = Sequence[tuple[Loop, Expr]]
"""Loops with their counters, outermost first."""


@dataclass(frozen=True)
class NextTiles:
    """The loads of the operands' neighbours along the summed axis. `sizes` is as for `lower`."""

    left: list[Compute]
    right: list[Compute]
    sizes: Mapping[Buffer, Var]

    @staticmethod
    def after(step: Multiply, lowering: Lowering, sizes: Mapping[Buffer, Var]) -> NextTiles | None:
        if step.addend is not step.variable:
            return None
        left, right = _next_along(step.left, 1, lowering), _next_along(step.right, 0, lowering)
        return NextTiles(left, right, sizes) if left or right else None

    def prefetches(self, path: LoopPath, *, by_panel: bool) -> Block:
        """This iteration's share of them.

        With `by_panel`, the outermost loop packs a panel of the right tile at a time, and each is fetched only one turn
        ahead. Rows a power of two apart share a few sets of L2, so what comes earlier would be evicted before its use.
        """
        if by_panel:
            (panels, panel_index), *inner = path
            is_last = build.op("eq", panel_index, panels.trips - 1)
            shares = [branch(is_last, _share(tile, inner)) for tile in self.left]
            shares += [_share(_panel_after(tile, panels, panel_index), inner) for tile in self.right]
        else:
            shares = [_share(tile, path) for tile in (*self.left, *self.right)]
        return visit.rewrite_statements(sum(shares, ()), self._clamped)

    def _clamped(self, hint: Statement) -> Block:
        """Beyond its array a page may be unmapped, and each prefetch there would walk the page tables."""
        if not isinstance(hint, Prefetch):
            return (hint,)
        end = build.index(self.sizes.get(hint.buffer, hint.buffer.elements))
        return (replace(hint, indices=(build.op("min", hint.indices[0], end - 1),)),)


def _next_along(tile: Buffer, summed: int, lowering: Lowering) -> list[Compute]:
    axes = axes_over(tile.shape)
    moved = visit.substitution({axes[summed]: axes[summed] + tile.shape[summed]})
    return [
        Compute.of(axes, load.buffer[moved(load.offset)])
        for load in visit.loads(lowering.inlined(tile[axes]))
        if is_global_row(load, axes[1]) and axes[0] in load.offset.reads
    ]


def _panel_after(next_tile: Compute, panels: Loop, panel_index: Expr) -> Compute:
    """The next panel to pack: one of the current tile, at negative rows of `next_tile`, or else the latter's first."""
    depth, following = next_tile.shape[0], panel_index + 1
    row, column = axes = axes_over([depth, panels.step])
    top, left = (following // panels.trips - 1) * depth, following % panels.trips * panels.step
    return Compute.of(axes, next_tile.element((top + row, left + column)))


def _share(tile: Compute, path: LoopPath) -> Block:
    """Prefetches a part of the tile, so that the loops together cover it."""
    (rows, columns), trips = map(static, tile.shape), [each.trips for each, _ in path]
    axes = axes_over([rows, columns + CACHE_LINE // tile.value.dtype.size - 1])  # a row may start anywhere in a line
    (load,) = visit.loads(tile.element(axes))
    turn = build.ravel([counter for _, counter in path], trips)
    return prefetches_for_turn(load, axes, turn, math.prod(trips), cache_level=2)
