"""How a tile is held: without its axes of size 1, and with each other size padded to a power of two.

The padding holds arbitrary values. Loads and stores mask it, and reductions and products replace it.
"""

from collections.abc import Iterable, Sequence

from tilery.ir import build
from tilery.ir.compute.definition import Axis
from tilery.ir.expressions import Expr, Load, Size, static

MAX_TILE_ELEMENTS = 1 << 20
"""Triton's limit, which counts the padding."""


def padded(size: Size) -> int:
    return 1 << max(0, static(size) - 1).bit_length()


def held_shape(shape: Iterable[Size]) -> list[int]:
    return [padded(size) for size in shape if size != 1]


def held_axes(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(axis for axis in axes if axis.extent != 1)


def aligned_axes(load: Load, axes: Sequence[Axis]) -> list[Axis] | None:
    """The axis that indexes each held dimension of a tile, if reading it only permutes and broadcasts it."""
    found: list[Axis] = []
    for index, size in zip(load.indices, load.buffer.shape, strict=True):
        if size != 1:
            if (
                not isinstance(index, Axis)
                or index not in axes
                or index in found
                or padded(index.extent) != padded(size)
            ):
                return None
            found.append(index)
    return found


def held_position(load: Load) -> Expr:
    """The row-major position of the element in the padded tile."""
    pairs = [(index, padded(size)) for index, size in zip(load.indices, load.buffer.shape, strict=True) if size != 1]
    return build.ravel([index for index, _ in pairs], [size for _, size in pairs])


def is_reshape(load: Load, axes: Sequence[Axis]) -> bool:
    """Whether it reads the whole padded tile in row-major order."""
    own, whole = held_shape(axis.extent for axis in axes), held_shape(load.buffer.shape)
    is_as_large = sum(size.bit_length() - 1 for size in own) == sum(size.bit_length() - 1 for size in whole)
    return is_as_large and held_position(load) is build.ravel(held_axes(axes), own)
