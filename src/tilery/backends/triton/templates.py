"""The templates that turn a tiled computation into a grid of a tile program: pointwise, reduction, contraction."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tilery.backends.triton.blocks import BlockBuilder, tile_count
from tilery.backends.triton.tilings import Dimension, Tiling, factors
from tilery.ir import build
from tilery.ir.compute.definition import Axis, Compute, Reducer, extents, guarded
from tilery.ir.expressions import TRUE, Buffer, Expr, Size, plain
from tilery.support.dtypes import FLOAT32, FLOAT64, LONG_SUM
from tilery.tile.program.steps import Grid, Multiply, Update


def split(tiling: Tiling) -> tuple[Tiling, Buffer, Compute]:
    """For a sum in parts: the tiling that computes the partial results, their buffer, and what joins them."""
    compute, part = tiling.compute, Axis("part", tiling.parts)
    partials = Buffer("partials", compute.value.dtype, (tiling.parts, *extents(compute.parallel_axes)))
    first = Compute.of((part, *compute.axes), compute.value, compute.reducer)
    each = Axis("part", tiling.parts, reduces=True)
    joining = replace(compute, axes=(*compute.parallel_axes, each), value=partials[(each, *compute.parallel_axes)])
    return replace(tiling, compute=first, parallel=(Dimension((part,)), *tiling.parallel)), partials, joining


def grid_for(tiling: Tiling, output: Buffer) -> Grid:
    """If the sum is in parts, it takes what `split` gave."""
    compute, parallel, matrices = tiling.compute, tiling.parallel, tiling.matrices
    is_grouped = matrices is not None and set(parallel[-2:]) == set(matrices[:2])
    block = BlockBuilder(parallel, tiling.reduced, is_grouped=is_grouped)
    trips: list[tuple[Dimension, Size]] = [(each, tile_count(each)) for each in tiling.reduced]
    if tiling.parts > 1:
        trips[0] = tiling.reduced[0], build.ceildiv(trips[0][1], tiling.parts)
        block.skip(tiling.reduced[0], block.position(parallel[0]) * trips[0][1])

    def one_tile() -> None:
        held = parallel
        if compute.reducer is None:
            result = block.evaluated(compute.value, parallel)
        elif matrices is None:
            result = _reduction(block, tiling, trips, compute.reducer)
        else:
            held = (*(each for each in parallel if each not in matrices), *matrices[:2])
            result = _contraction(block, tiling, trips, matrices)
        value = replace(compute, epilogue=block.evaluated(compute.epilogue, held)).finished(result)
        indices = [block.placed(axis, held) for axis in compute.parallel_axes]
        block.write(output, held, build.ravel(indices, extents(compute.parallel_axes)), value, TRUE)

    block.loops([(each, each.tiles_per_block or tile_count(each)) for each in parallel], one_tile)
    return block.grid(tiling.hints)


def _reduction(block: BlockBuilder, tiling: Tiling, trips: Sequence[tuple[Dimension, Size]], reducer: Reducer) -> Expr:
    """Each lane keeps a total of its own, and the lanes are joined once, at the end."""
    compute, dimensions = tiling.compute, (*tiling.parallel, *tiling.reduced)
    results, lanes, dtype = block.lanes(tiling.parallel), block.lanes(dimensions), compute.value.dtype
    steps = build.index(1)
    for _, count in trips:
        steps *= count
    if dtype is FLOAT32 and reducer is Reducer.SUM and steps.high > LONG_SUM:
        dtype = FLOAT64

    def terms() -> Expr:
        return build.cast(block.evaluated(compute.value, dimensions), dtype)

    def accumulate(partial: Buffer) -> None:
        joined = build.select(block.inside(tiling.reduced), reducer.combine(partial[lanes], terms()), partial[lanes])
        block.add(Update(partial, Compute.of(lanes, joined)))

    if plain(steps) == 1:
        totals = block.define(
            "terms", Compute.of(lanes, build.select(block.inside(tiling.reduced), terms(), reducer.identity(dtype)))
        )
    else:
        totals = block.declare("totals", dimensions, dtype)
        block.add(Update(totals, Compute.of(lanes, reducer.identity(dtype))))
        block.loops(trips, partial(accumulate, totals))
    axes = (*results, *(Axis(each.name, each.tile, reduces=True) for each in tiling.reduced))
    return build.cast(block.define("total", Compute.of(axes, totals[axes], reducer))[results], compute.value.dtype)


def _contraction(
    block: BlockBuilder, tiling: Tiling, trips: Sequence[tuple[Dimension, Size]], matrices: Sequence[Dimension]
) -> Expr:
    rows, columns, terms = matrices
    found = factors(tiling.compute)
    assert found is not None
    left, right = found
    others = [each for each in (*tiling.parallel, *tiling.reduced) if each not in matrices]
    total, lanes = block.declare("total", [rows, columns], tiling.compute.value.dtype), block.lanes([rows, columns])
    block.add(Update(total, Compute.of(lanes, build.const(0, total.dtype))))

    def operand(name: str, factor: Expr, own: Sequence[Dimension]) -> Buffer:
        value = guarded(block.placed(factor, [*others, *own]), block.inside([*others, *own]))
        return block.define(name, Compute.of(block.lanes(own), value))

    def multiply() -> None:
        tiles = operand("left", left, [rows, terms]), operand("right", right, [terms, columns])
        block.add(Multiply(total, *tiles, total, tiling.allows_tf32))

    block.loops(trips, multiply)
    return total[lanes]
