"""The grids for the parallel steps that are no computation: indexed writes, requirements and running totals."""

from functools import partial

from tilery.backends.triton.blocks import BlockBuilder, tile_count
from tilery.backends.triton.defaults import flat_tile
from tilery.backends.triton.tilings import Dimension
from tilery.codegen.triton.targets import GpuTarget
from tilery.graph.parallel_steps import Put, Require, RunningTotal
from tilery.ir import build, visit
from tilery.ir.compute import access
from tilery.ir.compute.definition import Axis, Compute, Reducer, volume
from tilery.ir.expressions import TRUE, Buffer, Expr, Var
from tilery.ir.hints import estimate
from tilery.support.dtypes import INDEX, INT32
from tilery.support.events import Failure
from tilery.tile.gpu.layout import padded
from tilery.tile.program.steps import NO_HINTS, Branch, Check, Grid, Let, Scan, Update

_SCANNED = 1024
"""The elements in a scan's tile."""


def put_grid(step: Put, target: GpuTarget) -> Grid:
    flat = [Dimension(tuple(step.axes), flat_tile(step.axes, target))]
    block = BlockBuilder(flat)
    offset, value, mask = (block.evaluated(each, flat) for each in (step.offset, step.value, step.mask))
    block.write(step.buffer, flat, offset, value, mask, step.combine)
    return block.grid(NO_HINTS)


def require_grid(step: Require, target: GpuTarget, failures: list[Failure]) -> Grid:
    """A block finds its first element that breaks a rule, and checks that one again as scalars, for the message."""
    (dimension,) = flat = [Dimension(tuple(step.axes), flat_tile(step.axes, target))]
    block = BlockBuilder(flat)
    (lane,), first = block.lanes(flat), Var("first", low=0, high=dimension.tile)
    is_wrong = block.inside(flat) & (block.evaluated(build.all_of(each.condition for each in step.rules), flat) ^ TRUE)
    wrong = block.define("wrong", Compute.of([lane], build.select(is_wrong, build.cast(lane, INT32), dimension.tile)))
    searched = Axis(lane.name, lane.extent, reduces=True)
    earliest = block.define("earliest", Compute.of([searched], wrong[searched], Reducer.MIN))
    block.add(Let(first, build.cast(earliest[()], INDEX)))

    def scalar(name: str, value: Expr) -> Expr:
        block.add(Let(held := Var(name, value.dtype), visit.substitution({lane: first})(block.placed(value, flat))))
        return held

    def report() -> None:
        for rule in step.rules:
            failures.append(rule.failure)
            values = tuple(scalar("value", each) for each in rule.values)
            block.add(Check(scalar("is_legal", rule.condition), len(failures) - 1, values))

    block.add(Branch(first < dimension.tile, block.nested(report), ()))
    return block.grid(NO_HINTS)


def running_total_grid(step: RunningTotal) -> Grid:
    """A block goes along its lines a tile at a time, and carries the last total of each tile into the next."""
    length, lines = max(1, estimate(step.along.extent)), max(1, estimate(volume(step.others)))
    is_contiguous = access.stride(step.offset, step.along) in (1, -1)
    width = min(padded(length), _SCANNED if is_contiguous else _SCANNED // min(padded(lines), 32))
    others, along = both = (
        Dimension(tuple(step.others), min(padded(lines), _SCANNED // width)),
        Dimension((step.along,), width),
    )
    block, dtype = BlockBuilder([others], [along]), step.term.dtype
    line, lane = lanes = block.lanes(both)
    block.add(Update(carry := block.declare("carry", [others], dtype), Compute.of([line], build.const(0, dtype))))

    def scan_tile(carry: Buffer) -> None:
        terms = block.define("terms", Compute.of(lanes, block.evaluated(step.term, both)))
        scanned, earlier, later = block.declare("scanned", both, dtype), Var("earlier", dtype), Var("later", dtype)
        block.add(Scan((scanned,), (terms,), 1, (earlier,), (later,), (step.combine(earlier, later),)))
        is_first = visit.substitution({lane: build.index(0)})(block.position(along)) < 1
        total = build.select(is_first, scanned[lanes], step.combine(carry[line], scanned[lanes]))
        totals = block.define("totals", Compute.of(lanes, total))
        block.write(step.buffer, both, block.placed(step.offset, both), step.finish(totals[lanes]), TRUE)
        block.add(Update(carry, Compute.of([line], totals[line, width - 1])))

    block.loops([(along, tile_count(along))], partial(scan_tile, carry))
    return block.grid(NO_HINTS)
