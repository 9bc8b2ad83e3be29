"""Packs the operands of a product of tiles into the order in which its microkernel reads them."""

from collections.abc import Sequence
from dataclasses import replace

from tilery.ir import build, visit
from tilery.ir.compute import access
from tilery.ir.compute.definition import Axis, Compute, axes_over
from tilery.ir.expressions import FALSE, TRUE, Buffer, Expr, Load, Size, Var, ceil_div, static
from tilery.ir.statements import Allocate, Block, branch
from tilery.schedule.defaults.sketch import size
from tilery.schedule.lowering.accumulators import BodyAt
from tilery.schedule.lowering.cursor import Cursor
from tilery.schedule.lowering.tails import specialise
from tilery.schedule.nest.tree import Loop
from tilery.support.dtypes import BOOL, DType
from tilery.support.target import CACHE_LINE
from tilery.tile.cpu.operands import Lowering, is_global_row, is_inside, unmasked

_MOST_FUSED_COST = 8
"""The instructions for each vector that a microkernel can spare for packing."""
_NARROWEST_FUSED_PANEL = 4 * CACHE_LINE
"""In bytes of its tensor. Memory is slow to deliver shorter pieces of rows."""


def pack(
    factor: Compute, tile: Buffer, at: tuple[Axis, Axis], output: Buffer, panel_width: int, lowering: Lowering
) -> tuple[Block, Expr]:
    """The code that packs an operand of a product, and its element `at` two axes.

    An operand that is already in local memory with suitable strides is read in place. A right operand is packed
    into column panels, which the microkernel reads in order; for a left one `panel_width` is 0.
    """
    if isinstance(load := factor.value, Load) and load.mask is TRUE and load.buffer.space in ("local", "register"):
        strides = [access.stride(load.offset, axis) for axis in factor.axes]
        if load.buffer is not output and None not in strides and (not panel_width or strides[1] == 1):
            return (), factor.element(at)
    depth, columns = map(static, factor.shape)
    shape = (ceil_div(columns, panel_width), depth, panel_width) if panel_width else factor.shape
    packed = Buffer("packed", output.dtype, shape, "local")

    def place(row: Expr, column: Expr) -> tuple[Expr, ...]:
        return (column // panel_width, row, column % panel_width) if panel_width else (row, column)

    lowering.stored.append(_storage_note(output.dtype, factor.shape, tile))
    return (Allocate(packed), *lowering.fill(packed, factor, place(*factor.axes), panel_width)), packed[place(*at)]


class FusedPanel:
    """Packs a right operand one panel at a time, within the first microkernel that reads the panel.

    The copy then hides behind arithmetic, and all panels share one buffer, which stays in L1. A panel that reaches over
    its tensor's edge is packed beforehand, since the microkernel has no registers to spare for masks.
    """

    def __init__(self, factor: Compute, tile: Buffer, at: tuple[Axis, Axis], width: int, lowering: Lowering) -> None:
        self._factor, self._lowering, (self._k, self._j) = factor, lowering, at
        self.buffer = Buffer("panel", factor.value.dtype, (size(self._k), width), "local")
        self.element = self.buffer[self._k, self._j % width]
        self._is_packing = Var("is_packing", BOOL)
        lowering.stored.append(_storage_note(self.buffer.dtype, self.buffer.shape, tile))

    @staticmethod
    def suits(factor: Compute, width: int) -> bool:
        """Whether a panel is of long pieces of rows in global memory, at most converted."""
        are_rows = all(is_global_row(load, factor.axes[1]) for load in factor.loads)
        is_wide = any(width * load.dtype.size >= _NARROWEST_FUSED_PANEL for load in factor.loads)
        is_cheap = access.arithmetic_cost(unmasked(factor).value) <= _MOST_FUSED_COST
        return are_rows and is_wide and is_cheap and is_inside(factor) is not FALSE

    def around(self, entered: Loop, cursor: Cursor, body: BodyAt, vector: Loop) -> Block:
        """Adds the packing to the body of one of the product's loops, of which `vector` is the innermost.

        From the outermost they go over panels, blocks of rows, perhaps steps, and terms.
        """
        depth = len(cursor.path)
        if depth == 1:  # the last panel may be narrower
            return specialise(cursor.spans, [vector], lambda at: self._around_panel(replace(cursor, spans=at), body))
        if depth == 2:
            return self._around_rows(cursor, body)
        is_term = entered.axis is self._k and entered.kind == "unrolled"
        return self._around_term(cursor, body) if is_term else body(cursor)

    def _around_panel(self, cursor: Cursor, body: BodyAt) -> Block:
        panel = self._panel_at(cursor)
        return branch(is_inside(panel), (), self._lowering.fill(self.buffer, panel)) + body(cursor)

    def _around_rows(self, cursor: Cursor, body: BodyAt) -> Block:
        """Loop unswitching: the first block of rows gets a microkernel of its own, which packs."""
        block, (_, counter) = body(cursor), cursor.path[-1]
        first = {counter: build.index(0)} if isinstance(counter, Var) else {}
        return branch(
            build.op("eq", counter, 0) & is_inside(self._panel_at(cursor)),
            visit.rewrite_expressions(block, visit.substitution({self._is_packing: TRUE, **first})),
            visit.rewrite_expressions(block, visit.substitution({self._is_packing: FALSE})),
        )

    def _around_term(self, cursor: Cursor, body: BodyAt) -> Block:
        panel, row = self._panel_at(cursor), cursor.spans[self._k].origin
        at = row, panel.axes[1]
        copy = self._lowering.fill(self.buffer, Compute.of(panel.axes[1:], unmasked(panel).element(at)), at)
        return branch(self._is_packing, copy) + body(cursor)

    def _panel_at(self, cursor: Cursor) -> Compute:
        span = cursor.spans[self._j]
        row, column = axes = axes_over([size(self._k), span.largest])
        return Compute.of(axes, self._factor.element((row, span.origin + column)))


def _storage_note(dtype: DType, shape: Sequence[Size], tile: Buffer) -> str:
    return f"{dtype}{list(shape)} from {tile.name}: it is packed for matmul"
