"""Gathers and scatters: copies whose position on one axis of the global tensor comes from a tile of indices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilery.ir import build
from tilery.ir.compute.definition import axes_over
from tilery.ir.expressions import TRUE, Expr
from tilery.support.dtypes import INDEX
from tilery.support.errors import KernelError, KernelTypeError
from tilery.tile.language.arithmetic import as_element, new_tile
from tilery.tile.language.machine import machine
from tilery.tile.language.moves import in_ub
from tilery.tile.language.operands import as_constant, as_global, as_index, as_sequence, as_shape, describe
from tilery.tile.language.values import GlobalTensor, LocalTensor, PlainValue
from tilery.tile.language.windows import Window, as_offsets, padded_load, storable, window_at
from tilery.tile.program.steps import Write


def gather(
    src: GlobalTensor,
    offsets: Sequence[Any],
    dim: int,
    index: LocalTensor,
    pad_value: Any = 0,
    *,
    shape: Sequence[int] | None = None,
    num_indices: Any = None,
) -> LocalTensor:
    """result[i, ...] = src[offsets[:dim], offsets[dim] + index[i], ...], or the pad if that lies outside.

    `shape` is what each index takes of the axes after `dim`; by default all of them, which must then be constant.
    The indices from `num_indices` on give the pad.
    """
    tensor, index = as_global(src, "gather: src"), in_ub(index, "gather")
    rest = sizes_after(tensor, dim) if shape is None else as_sequence(shape, "gather: shape")
    sizes = as_shape([*index.shape, *rest], "gather")
    indexed = _indexed_window(tensor, offsets, dim, index, sizes, num_indices, "gather")
    fill = as_element(0 if pad_value is None else pad_value, tensor.dtype, "gather: pad_value")
    return new_tile(sizes, lambda axes: padded_load(tensor, *indexed.at(axes, whole=True), fill), role="copy")


def sizes_after(src: GlobalTensor, dim: Any) -> list[Any]:
    """What a gather takes of the later axes by default."""
    tensor = as_global(src, "gather: src")
    sizes = list(tensor.shape[_axis(dim, tensor, "gather") + 1 :])
    if any(isinstance(size, PlainValue) for size in sizes):
        raise KernelError("gather: the axes after dim have run-time sizes; say how much of them to take with shape=")
    return sizes


def scatter(
    src: LocalTensor,
    dim: int,
    index: LocalTensor,
    dst: GlobalTensor,
    offsets: Sequence[Any],
    *,
    num_indices: Any = None,
) -> None:
    """dst[offsets[:dim], offsets[dim] + index[i], ...] = src[i, ...] where that lies inside. The last index wins.

    The indices from `num_indices` on are skipped.
    """
    tensor, tile, index = as_global(dst, "scatter: dst"), in_ub(src, "scatter"), in_ub(index, "scatter")
    indexed = _indexed_window(tensor, offsets, dim, index, tile.shape, num_indices, "scatter")
    counts, axes = (*map(build.index, index.shape), *indexed.window.counts[indexed.dim + 1 :]), axes_over(tile.shape)
    offset, mask = indexed.at(axes, whole=False)
    value = storable(tile.buffer[axes], tensor.dtype, "scatter")
    machine().run(Write(tensor.address.buffer, axes, counts, offset, value, mask, scattered_axes=index.ndim))


@dataclass(frozen=True)
class _IndexedWindow:
    """A window whose position on the axis `dim` comes from the indices, or from the first `used` of them."""

    window: Window
    dim: int
    start: Expr
    index: LocalTensor
    used: Expr | None

    def at(self, axes: Sequence[Expr], *, whole: bool) -> tuple[Expr, Expr]:
        """An element's offset, and whether it is inside the tensor. Without `whole`, axes after `dim` go untested."""
        window, own, later = self.window, axes[: self.index.ndim], axes[self.index.ndim :]
        position = self.start + build.cast(self.index.buffer[tuple(own)], INDEX)
        inside = build.within([position], [window.tensor.sizes[self.dim]])
        inside &= window.holds(later) if whole else build.all_of(count > 0 for count in window.counts[: self.dim])
        inside &= TRUE if self.used is None else build.ravel(own, self.index.shape) < self.used
        return window.offset_of(later) + position * window.tensor.strides[self.dim], inside


def _indexed_window(
    tensor: GlobalTensor, offsets: Any, dim: Any, index: LocalTensor, shape: Sequence[int], used: Any, what: str
) -> _IndexedWindow:
    axis, given = _axis(dim, tensor, what), as_sequence(offsets, f"{what}: offsets")
    if not index.dtype.is_integer:
        raise KernelTypeError(f"{what}: index must hold integers, got {describe(index)}")
    if tuple(shape[: index.ndim]) != index.shape or len(shape) - index.ndim != tensor.rank - axis - 1:
        raise KernelError(
            f"{what}: the tile's shape must be the index's, {list(index.shape)}, and then a size for each of the "
            f"{tensor.rank - axis - 1} axes after dim; got {list(shape)}"
        )
    given += [0] * (tensor.rank - axis - 1) * (len(given) == axis + 1)
    start = as_offsets(given, tensor.rank, what)[axis]
    machine().check(start >= 0, f"{what}: the offset {{0}} on axis {axis} is negative", start)
    sizes = [*[1] * (axis + 1), *shape[index.ndim :]]
    window = window_at(tensor, [*given[:axis], 0, *given[axis + 1 :]], sizes, None, what)
    count = None if used is None else machine().scalar(as_index(used, f"{what}: num_indices"))
    return _IndexedWindow(window, axis, machine().scalar(build.op("min", start, 1 << 62), (0, 1 << 62)), index, count)


def _axis(dim: Any, tensor: GlobalTensor, what: str) -> int:
    axis = as_constant(dim, f"{what}: dim")
    if not -tensor.rank <= axis < tensor.rank:
        raise KernelError(f"{what}: dim is {axis}, but the tensor has rank {tensor.rank}")
    return axis % tensor.rank
