"""The default tilings, from strides and sizes. The first candidate is used, and the tuner tries the others."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilery.backends.triton.tilings import Dimension, Tiling, factors
from tilery.codegen.triton.targets import GpuTarget
from tilery.ir import linear, visit
from tilery.ir.compute import access
from tilery.ir.compute.definition import Axis, Compute, volume
from tilery.ir.expressions import Expr, Load, ceil_div
from tilery.ir.hints import estimate
from tilery.schedule.defaults.decisions import Decider
from tilery.support.dtypes import FLOAT32, DType
from tilery.tile.gpu.collectives import LEAST_DEPTHS
from tilery.tile.gpu.layout import padded
from tilery.tile.gpu.lower import DEFAULT_STAGES
from tilery.tile.program.steps import GpuHints

_TILE = 1024
"""Elements. Each thread of four warps then makes one or two loads of 128 bits."""
_WARP_OF_LOADS = 128
"""The least tile that is worth a block."""
_SMALL_WINDOW = 32
_LEAST_STEPS = 8
"""Of each part of a split sum."""
_MOST_PARTS = 1024
_CHEAP_EPILOGUE = 6
"""Operations, as of a bias, a residual and a ReLU."""


class _Shape(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


_TENSOR_CORE_SHAPES = [
    _Shape(*each)
    for each in [
        (128, 256, 64, 8, 3), (128, 128, 64, 8, 3), (128, 64, 64, 4, 4), (64, 128, 64, 4, 4), (64, 64, 64, 4, 4),
        (64, 32, 128, 4, 4), (32, 64, 128, 4, 4), (32, 32, 128, 4, 4), (64, 16, 64, 4, 4), (16, 64, 128, 4, 4),
        (16, 32, 128, 2, 4),
    ]
]  # fmt: skip
"""For elements of two bytes. The depth goes by bytes."""
_SCALAR_SHAPES = [
    _Shape(*each)
    for each in [(128, 64, 16, 8, 3), (64, 64, 16, 4, 3), (64, 32, 16, 4, 3), (32, 32, 32, 4, 3), (16, 32, 32, 4, 3)]
]
"""For exact float32 and float64, whose operands go through registers."""
_LOAD_COST = 64
"""In products of two elements: what it costs to bring one element of an operand into a block."""


def candidates(compute: Compute, target: GpuTarget, *, allows_tf32: bool = False) -> list[Tiling]:
    if compute.reducer is None:
        return list(_pointwise(compute, target))
    return list(_contractions(_with_groups_apart(compute), target, allows_tf32)) or list(_reductions(compute, target))


def decided(compute: Compute, target: GpuTarget, decide: Decider, *, allows_tf32: bool) -> Tiling:
    """A tuner's version of the first candidate. For the warps, 0 leaves the choice to the printer."""
    offered = {
        "×".join(map(str, each.choices["tiles"])): each for each in candidates(compute, target, allows_tf32=allows_tf32)
    }
    tiling = offered[decide("tiles", next(iter(offered)), offered)]
    warps, stages, parts = decide("warps", tiling.hints.warps or 0, (2, 4, 8)), tiling.hints.stages, tiling.parts
    if tiling.matrices:
        stages = decide("stages", stages or DEFAULT_STAGES, range(2, 7))
    if tiling.reduced:
        steps = ceil_div(_size(tiling.reduced[0].axes), tiling.reduced[0].tile)
        parts = decide("parts", parts, [count for count in (1, 2, 4, 8, 16, 64) if 2 * count <= max(2, steps)])
    return replace(tiling, parts=parts, hints=GpuHints(warps or None, stages))


def _size(axes: Sequence[Axis]) -> int:
    return max(1, estimate(volume(axes)))


def flat_tile(axes: Sequence[Axis], target: GpuTarget, most: int = _TILE) -> int:
    """Smaller than `most` if the multiprocessors would otherwise lack work."""
    if isinstance(count := volume(axes), int) and count <= _WARP_OF_LOADS:
        return padded(max(1, count))
    return min(most * target.warp_size // 32, max(_WARP_OF_LOADS, padded(_size(axes) // target.multiprocessors)))


def _main_load(value: Expr) -> Load | None:
    return max(visit.loads(value), key=lambda load: estimate(load.buffer.elements) * load.dtype.size, default=None)


def _pointwise(compute: Compute, target: GpuTarget) -> Iterator[Tiling]:
    """A transposition gets square tiles, so that both its loads and its stores are contiguous."""
    moving, load = [axis for axis in compute.axes if axis.extent != 1], _main_load(compute.finished(compute.value))
    if load is not None and len(moving) > 1 and access.stride(load.offset, moving[-1]) not in (0, 1, None):
        for across in (axis for axis in moving[:-1] if access.stride(load.offset, axis) == 1 and _size([axis]) >= 8):
            rest = Dimension(tuple(axis for axis in compute.axes if axis not in (across, moving[-1])))
            for side in (32, 64, 16):
                rows = min(side, padded(_size([across])))
                columns = min(side * side // rows, padded(_size(moving[-1:])))
                yield Tiling(compute, (rest, Dimension((across,), rows), Dimension((moving[-1],), columns)))
            return
    tile = flat_tile(compute.axes, target)
    for size in dict.fromkeys([tile, 2 * tile, max(1, tile // 2), 4 * tile]):
        yield Tiling(compute, (Dimension(compute.axes, size),))


def _parts(blocks: int, steps: int, target: GpuTarget) -> int:
    """Into how many parts a sum of so many steps is split, so that every multiprocessor has some blocks."""
    if blocks >= target.multiprocessors:
        return 1
    return max(1, min(steps // _LEAST_STEPS, 2 * target.multiprocessors // blocks, _MOST_PARTS))


def _reductions(compute: Compute, target: GpuTarget) -> Iterator[Tiling]:
    """A tile's long side lies along whichever of the results and the terms is contiguous in memory."""
    results, terms, load = _size(compute.parallel_axes), _size(compute.reduction_axes), _main_load(compute.value)
    is_along_terms = load is None or any(
        access.stride(load.offset, axis) == 1 for axis in compute.reduction_axes if axis.extent != 1
    )
    for tile in (_TILE, 2 * _TILE, _TILE // 2):
        if terms <= _SMALL_WINDOW and not is_along_terms:
            height, width = flat_tile(compute.parallel_axes, target, tile // 2), 1
        elif is_along_terms:
            width = min(padded(terms), tile)
            height = min(tile // width, padded(results))
        else:
            height = min(padded(results), tile // 16)
            width = min(tile // height, padded(terms))
        parts = _parts(ceil_div(results, height), ceil_div(terms, width), target)
        yield Tiling(
            compute, (Dimension(compute.parallel_axes, height),), (Dimension(compute.reduction_axes, width),), parts
        )


def _with_groups_apart(compute: Compute) -> Compute:
    """Splits an axis that one factor reads only as `axis // size`, as a grouped convolution reads its filters."""
    for factor in factors(compute) or ():
        for node in visit.subexpressions(factor):
            axis, size = linear.match_division(node, "floordiv") or (None, 0)
            if isinstance(axis, Axis) and not axis.reduces and isinstance(axis.extent, int) and axis.extent % size == 0:
                group, member = Axis(f"{axis.name}_group", axis.extent // size), Axis(axis.name, size)
                split = visit.substitution({axis: group * size + member})
                if member not in split(factor).reads:
                    axes = tuple(new for old in compute.axes for new in ((group, member) if old is axis else (old,)))
                    return replace(compute.rewritten(split), axes=axes)
    return compute


def _contractions(compute: Compute, target: GpuTarget, allows_tf32: bool) -> Iterator[Tiling]:
    """An axis that only one factor reads is a row or a column. So a convolution is an implicit GEMM."""
    if (found := factors(compute)) is None:
        return
    (left, right), summed = found, compute.reduction_axes
    rows, columns = (
        tuple(axis for axis in compute.parallel_axes if axis in own.reads - other.reads)
        for own, other in (found, found[::-1])
    )
    batch = tuple(axis for axis in compute.parallel_axes if axis not in rows + columns)
    height, width, depth = map(_size, (rows, columns, summed))
    if min(height, width) < 4 or max(height, width) < 16 or depth < 8:
        return

    def blocks(shape: _Shape) -> int:
        return _size(batch) * ceil_div(height, shape.rows) * ceil_div(width, shape.columns)

    def cost(shape: _Shape) -> int:
        waves = ceil_div(blocks(shape), target.multiprocessors)
        return waves * (shape.rows * shape.columns + _LOAD_COST * (shape.rows + shape.columns))

    is_plain = isinstance(left, Load) and isinstance(right, Load) and len(summed) == 1
    is_plain &= access.arithmetic_cost(compute.epilogue) <= _CHEAP_EPILOGUE
    for shape in sorted(_shapes(left.dtype, target, allows_tf32, is_plain), key=cost):
        step = _depth(shape.depth, summed, left.dtype)
        parallel = Dimension(batch), Dimension(rows, shape.rows), Dimension(columns, shape.columns)
        parts = _parts(2 * blocks(shape), ceil_div(depth, step) // 2, target)
        yield Tiling(
            compute, parallel, (Dimension(summed, step),), parts, GpuHints(shape.warps, shape.stages), allows_tf32
        )


def _shapes(dtype: DType, target: GpuTarget, allows_tf32: bool, is_plain: bool) -> list[_Shape]:
    """The largest tile leaves registers only for plain loads and a cheap epilogue, and needs warp-group products."""
    if dtype.size == 8 or (dtype is FLOAT32 and not allows_tf32):
        return _SCALAR_SHAPES[dtype.size // 8 :]
    shapes = _TENSOR_CORE_SHAPES[not (is_plain and dtype.size == 2 and target.capability >= 90) :]
    return [shape._replace(depth=shape.depth * 2 // dtype.size) for shape in shapes]


def _depth(wanted: int, summed: Sequence[Axis], dtype: DType) -> int:
    """One that divides the innermost axis keeps each step within a tap of a convolution."""
    least, innermost = LEAST_DEPTHS[dtype], summed[-1].extent
    if len(summed) > 1 and isinstance(innermost, int) and innermost % least == 0:
        return min(wanted, innermost & -innermost)
    return min(wanted, max(least, padded(_size(summed))))
