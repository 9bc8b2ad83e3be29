"""FlashAttention-2 (Dao, 2023) for a GPU. Each query is a row, so a warp's softmax needs no other warp.

Narrow floats go to the tensor cores as they are, and so the weights are rounded to that dtype too. Tiles of keys that
need no mask have a loop of their own.
"""

import math
from typing import Any

from tilery import tile
from tilery.codegen.triton.targets import GpuTarget
from tilery.ir.hints import estimate
from tilery.kernels.attention_tiles import Operands, batch_tensors, is_long, key_count, masked
from tilery.tile import ConstExpr
from tilery.tile.gpu.layout import padded
from tilery.tile.launching.placeholders import formula_of

_LOG2_E = math.log2(math.e)
_LEAST = 16
"""The fewest queries and keys that tensor cores take."""


@tile.jit
def _exp(x: Any, is_rough: Any) -> Any:
    """For a narrow result, the hardware's approximation is exact enough."""
    return tile.exp2(x * _LOG2_E) if is_rough else tile.exp(x)


@tile.jit
def _online_softmax_step(state: Any, queries: Any, tensors: Any, corner: Any, keys: Any, scale: Any, limit: Any) -> Any:
    """Over `keys` more keys. `corner` is the first key and query. Each query sees the keys below its `limit`."""
    (largest, total, weighted), (k, v, mask), (key, first) = state, tensors, corner
    count, is_rough = queries.shape[0], queries.dtype.size < 4
    key_rows = tile.copy_in(k, [key, 0], [keys, k.shape[1]]).to(queries.dtype)
    scores = tile.copy(queries @ key_rows.T) * scale
    if mask is not None:
        down, across = is_long(mask.shape[0]), is_long(mask.shape[1])
        part = tile.copy_in(mask, [first * down, key * across], [count if down else 1, keys if across else 1])
        scores = masked(scores, part)
    if limit is not None:
        scores = tile.where(tile.arange(keys) < tile.minimum(limit - key, keys).to(tile.int32), scores, -math.inf)
    peak = tile.maximum(largest, scores.max(1, keep_dims=True))
    shift = tile.where(peak == -math.inf, 0, peak)  # every key so far is masked
    weights = _exp(scores - shift, is_rough)
    rescale = _exp(largest - shift, is_rough)
    values = tile.copy_in(v, [key, 0], [keys, v.shape[1]]).to(queries.dtype)
    weighted = weighted * rescale + tile.copy(weights.to(queries.dtype) @ values)
    total = total * rescale + weights.sum(1, keep_dims=True)
    return peak, total, weighted


@tile.jit(portable=False)
def _attention(
    q_ptr: Any, k_ptr: Any, v_ptr: Any, mask_ptr: Any, lengths_ptr: Any, out_ptr: Any, logsumexp_ptr: Any,
    shapes: ConstExpr[Any], block: ConstExpr[Any], group: ConstExpr[Any], scale: float, causal: ConstExpr[bool],
) -> None:  # fmt: skip
    """A tile has `count` queries and `keys` keys, and a batch has `parts` such tiles of queries."""
    (q_shape, _, v_shape, _, _, _), (count, keys, parts) = shapes, block
    batch, part = tile.block_idx() // parts, tile.block_idx() % parts
    first = (parts - 1 - part if causal else part) * count  # the blocks with the most keys start first
    length = key_count(lengths_ptr, shapes, batch)
    q, k, v, mask, out = batch_tensors((q_ptr, k_ptr, v_ptr, mask_ptr, out_ptr), shapes, batch, group, length)
    seen_by_all, end, limit, wide = length, length, tile.full([1, 1], length, tile.int64), q.dtype.arithmetic
    if causal:
        diagonal = first if lengths_ptr is None else first + length - q_shape[-2]
        seen_by_all, end = max(0, min(length, diagonal + 1)), min(length, diagonal + count)
        limit = tile.minimum(limit, tile.arange(count)[:, None].to(tile.int64) + (diagonal + 1))
    queries = tile.copy_in(q, [first, 0], [count, q_shape[-1]])
    state = tile.full([count, 1], -math.inf, wide), tile.zeros([count, 1], wide), tile.zeros([count, v_shape[-1]], wide)
    whole = seen_by_all // keys
    for step in range(whole):
        state = _online_softmax_step(state, queries, (k, v, mask), (step * keys, first), keys, scale, None)
    if causal or not isinstance(length, int) or length % keys:
        for step in range(whole, (end + keys - 1) // keys):
            state = _online_softmax_step(state, queries, (k, v, mask), (step * keys, first), keys, scale, limit)
    largest, total, weighted = state
    if logsumexp_ptr is not None:
        logsumexp = tile.global_tensor(logsumexp_ptr + batch * q_shape[-2], [q_shape[-2], 1])
        tile.copy_out(tile.where(total == 0, 0, largest + tile.log(total)), logsumexp, [first, 0])
    result = weighted * tile.where(total == 0, 0, 1 / total)
    tile.copy_out(result, out, [first, 0])


def launch(operands: Operands, logsumexp: Any, group: Any, scale: float, causal: bool, target: GpuTarget) -> None:
    """A tile is as large as registers allow, unless that would leave multiprocessors idle."""
    q, k, v, mask, *_ = operands
    batches, width = math.prod(operands.out.shape[:-2]), padded(max(q.shape[-1], v.shape[-1]))
    if q.dtype.itemsize == 2:
        count, keys = (128, 64) if width <= 128 else (64, 32) if width <= 256 else (_LEAST, _LEAST)
        keys //= 2 if mask is not None and width == 128 else 1
    else:
        count, keys = (32, 32) if width * q.dtype.itemsize <= 128 else (_LEAST, _LEAST)
    queries, length = (max(1, estimate(formula_of(each.shape[-2]))) for each in (q, k))
    while count > _LEAST and (
        count >= 2 * queries or estimate(formula_of(batches)) * queries < count * target.multiprocessors
    ):
        count //= 2
    block = count, max(_LEAST, min(keys, padded(length))), tile.ceildiv(q.shape[-2], count)
    warps = 8 if count * width * q.dtype.itemsize >= 128 * 64 * 2 or q.dtype.itemsize > 2 else 4
    _attention[batches * block[-1]](*operands, logsumexp, operands.shapes, block, group, scale, causal, num_warps=warps)
