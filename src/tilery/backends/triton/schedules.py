"""Maps a hand-written plan onto a GPU.

    for i in range(0, M, 128):  parallel        a block for each iteration
      for j in range(0, N, 64):  parallel
        for k in range(0, K, 32):               a loop in the block
          for i1, j1, k1:                       the innermost tiles are the block's Triton tensors

If a plan has no `parallelize`, the outer loops of its results all become blocks.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilery.backends.triton.tilings import Dimension, Tiling
from tilery.graph.fused_kernel import FusedKernel
from tilery.schedule.nest.draft import Draft
from tilery.schedule.nest.resolution import resolve
from tilery.schedule.nest.tree import Loop, is_unbounded
from tilery.schedule.plan import Plan
from tilery.support.errors import ScheduleError, choices

PRIMITIVES = (
    *("set_dims", "collapse", "inline_producer", "fuse_consumer_at"),
    *("tile", "interchange", "parallelize", "vectorize", "vectorize_reduction", "unroll"),
)
_LOOP_PRIMITIVES = frozenset(PRIMITIVES[4:])


def check_plan(plan: Plan) -> None:
    for directive in plan.directives:
        if directive.name not in PRIMITIVES:
            raise ScheduleError(
                f"{directive.name}: it has no meaning on a GPU, where Triton places and pipelines the tiles itself. "
                f"The triton back end has {choices(PRIMITIVES)}"
            )


def tiling_for(kernel: FusedKernel, plan: Plan, *, allows_tf32: bool) -> Tiling | None:
    """None if the plan leaves the loops open."""
    check_plan(plan)
    if _LOOP_PRIMITIVES.isdisjoint(directive.name for directive in plan.directives):
        return None
    draft = Draft(kernel.node, kernel.compute, plan)
    compute, loops = replace(kernel, compute=draft.compute).resolved, resolve(draft.root, draft.mesh, 2).loops
    by_axis = {loop.axis: [each for each in loops if each.axis is loop.axis] for loop in loops}
    tiles = {own[-1] for own in by_axis.values() if len(own) > 1 or own[-1].kind in ("vector", "unrolled")}
    outer = [loop for loop in loops if loop not in tiles or loop.kind == "parallel"]
    _check_order(outer)
    has_parallel_loops = bool(plan.named("parallelize"))
    ordered = dict.fromkeys([*(loop.axis for loop in outer), *by_axis])
    dimensions = [_dimension(by_axis[axis], outer, has_parallel_loops) for axis in ordered]
    parallel, reduced = (tuple(each for each in dimensions if each.axes[0].reduces == kind) for kind in (False, True))
    return Tiling(compute, parallel, reduced, allows_tf32=allows_tf32)


def _check_order(outer: Sequence[Loop]) -> None:
    sums = None
    for loop in (each for each in outer if each.trips > 1):
        if loop.kind in ("vector", "unrolled"):
            raise ScheduleError(
                f"{'unroll' if loop.kind == 'unrolled' else 'vectorize'}: on a GPU it applies only to the innermost "
                f"tile of a dimension, and {loop.name!r} has a tile inside it"
            )
        if sums is not None and not loop.axis.reduces:
            raise ScheduleError(
                f"interchange: on a GPU a block finishes its tile's sums in registers, so {loop.name!r} cannot be "
                f"inside {sums.name!r}; move it out, or make it an innermost tile"
            )
        sums = loop if loop.axis.reduces else sums


def _dimension(own: Sequence[Loop], outer: Sequence[Loop], has_parallel_loops: bool) -> Dimension:
    """`own` are the loops over one axis."""
    axis, tile = own[0].axis, 1 if own[-1] in outer else own[-1].extent
    if is_unbounded(tile):
        raise ScheduleError(f"vectorize: {own[-1].name!r} has an open size; tile it first")
    around = [loop for loop in own if loop in outer and loop.trips > 1]
    blocks = [loop for loop in around if loop.kind == "parallel" or (loop is own[0] and not has_parallel_loops)]
    if len(around) > (1 if axis.reduces else 1 + bool(blocks)) or (blocks and blocks[-1].step % tile):
        raise ScheduleError(
            f"tile: on a GPU a dimension has a parallel loop, then one loop of whole tiles in the block, and then a "
            f"tile; a summed one has no parallel loop. This one has {choices(loop.name for loop in own)}"
        )
    return Dimension((axis,), tile, blocks[-1].step // tile if blocks else None)
