"""What the attention kernels use to find their operands and to load tiles of them."""

import math
from typing import Any, NamedTuple

from tilery import tile
from tilery.support.dtypes import BOOL
from tilery.tile import TensorLocation


class Operands(NamedTuple):
    """The tensors of one attention. `mask` and `lengths` may be None."""

    q: Any
    k: Any
    v: Any
    mask: Any
    lengths: Any
    out: Any

    @property
    def shapes(self) -> tuple[Any, ...]:
        """A mask gets two axes at least, and the lengths one."""
        q, k, v, mask, lengths, out = self
        mask_shape = None if mask is None else (1, 1, *mask.shape)[-max(2, mask.ndim) :]
        return q.shape, k.shape, v.shape, mask_shape, None if lengths is None else (lengths.size,), out.shape


@tile.jit
def is_long(size: Any) -> Any:
    """Whether an axis is not broadcast. An open one is assumed not to be."""
    return not isinstance(size, int) or size > 1


@tile.jit
def batch_address(ptr: Any, shape: Any, batches: Any, batch: Any, group: Any = 1) -> Any:
    """Where one batch's matrix starts, in a tensor whose leading axes broadcast to `batches`.

    `group` neighbours on the last of those axes share a matrix.
    """
    start, stride = 0, shape[-2] * shape[-1]
    for axis in tile.static_range(1, len(shape) - 1):
        if is_long(shape[-2 - axis]):
            position = batch // math.prod(batches[len(batches) - axis + 1 :]) % batches[-axis]
            start += (position // group if axis == 1 else position) * stride
        stride *= shape[-2 - axis]
    return ptr + start


@tile.jit
def batch_tensors(ptrs: Any, shapes: Any, batch: Any, group: Any, length: Any) -> Any:
    """One batch's q, k, v, mask and out, with `length` keys."""
    (q_ptr, k_ptr, v_ptr, mask_ptr, out_ptr), (q_shape, k_shape, v_shape, mask_shape, _, out_shape) = ptrs, shapes
    batches, mask = out_shape[:-2], None
    q = tile.global_tensor(batch_address(q_ptr, q_shape, batches, batch), q_shape[-2:])
    k = tile.global_tensor(batch_address(k_ptr, k_shape, batches, batch, group), [length, k_shape[-1]])
    v = tile.global_tensor(batch_address(v_ptr, v_shape, batches, batch, group), [length, v_shape[-1]])
    out = tile.global_tensor(batch_address(out_ptr, out_shape, batches, batch), out_shape[-2:])
    if mask_ptr is not None:
        mask = tile.global_tensor(batch_address(mask_ptr, mask_shape, batches, batch), mask_shape[-2:])
    return q, k, v, mask, out


@tile.jit
def key_count(lengths_ptr: Any, shapes: Any, batch: Any) -> Any:
    """How many keys count for a batch: its sample's length, or else all."""
    _, k_shape, _, _, lengths_shape, out_shape = shapes
    if lengths_ptr is None:
        return k_shape[-2]
    sample = batch // math.prod(out_shape[1:-2]) if is_long(lengths_shape[0]) else 0
    return max(0, min(int(tile.copy_in(tile.global_tensor(lengths_ptr, lengths_shape), [sample])), k_shape[-2]))


@tile.jit
def load(x: Any, offsets: Any, rows: Any, columns: Any) -> Any:
    """Loads a tile into UB. Rows there must be aligned, so it loads wider ones and slices them."""
    return tile.copy_in(x, offsets, [rows, tile.ceildiv(columns, 32) * 32])[:, :columns]


@tile.jit
def as_operand(x: Any, location: Any) -> Any:
    """Moves a tile from UB, through L1, to where a matmul reads it."""
    return tile.copy(tile.copy(x, location=TensorLocation.L1), location=location)


@tile.jit
def masked(scores: Any, mask: Any) -> Any:
    return tile.where(mask, scores, -math.inf) if mask.dtype is BOOL else scores + mask.to(scores.dtype)
