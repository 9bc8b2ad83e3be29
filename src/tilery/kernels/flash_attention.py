"""FlashAttention (Dao et al., 2022): tiled attention whose scratch memory does not grow with the sequence.

Each block owns some queries and goes through the keys a tile at a time, with an online softmax (Milakov and
Gimelshein, 2018). The scores are transposed, with a row for each key. Each query is then a vector lane, so the softmax
adds whole vectors, and neither keys nor values need transposing in memory.
"""

import math
from typing import Any

from tilery import tile
from tilery.kernels.attention_tiles import (
    Operands,
    as_operand,
    batch_tensors,
    is_long,
    key_count,
    load,
    masked,
)
from tilery.schedule.defaults.sketch import even_block
from tilery.tile import ConstExpr, TensorLocation

_EDGE = 16
"""What is left of an open number of queries or keys, after the whole tiles, is covered in steps of this many."""


@tile.jit
def _online_softmax_step(
    state: Any, queries: Any, k: Any, v: Any, mask: Any, corner: Any, keys: Any, diagonal: Any, is_edge: Any = False
) -> Any:
    """One step of the online softmax, over `keys` more keys. `corner` is the first key and the first query.

    For each query the state has the largest score so far, the sum of the weights and the weighted sum of the values.
    Both sums are rescaled whenever the largest score grows. `diagonal` is the first query's last key, if it is causal.
    """
    (largest, total, weighted), (first_key, first_query), count = state, corner, queries.shape[1]
    wide = queries.dtype
    scores = tile.copy(as_operand(load(k, [first_key, 0], keys, k.shape[1]).to(wide), TensorLocation.L0A) @ queries)
    if mask is not None:
        down, across = is_long(mask.shape[0]), is_long(mask.shape[1])
        part = load(mask, [first_query * down, first_key * across], count if down else 1, keys if across else 1)
        scores = masked(scores, part.T)
    if diagonal is not None:
        lead = tile.cast(diagonal - first_key, tile.int32)
        scores = tile.where(tile.arange(keys)[:, None] <= tile.arange(count) + lead, scores, -math.inf)
    if is_edge:  # the tile may reach past the last key
        left = tile.cast(min(k.shape[0] - first_key, keys), tile.int32)
        scores = tile.where(tile.arange(keys)[:, None] < left, scores, -math.inf)
    peak = tile.maximum(largest, scores.max(0))
    shift = tile.where(peak == -math.inf, 0, peak)  # every key so far is masked
    weights, rescale = tile.exp(scores - shift), tile.exp(largest - shift)
    values = as_operand(load(v, [first_key, 0], keys, v.shape[1]).to(wide).T, TensorLocation.L0A)
    update = tile.copy(values @ as_operand(weights, TensorLocation.L0B))
    return peak, total * rescale + weights.sum(0), weighted * rescale + update


@tile.jit
def _attention(
    q_ptr: Any,
    k_ptr: Any,
    v_ptr: Any,
    mask_ptr: Any,
    lengths_ptr: Any,
    out_ptr: Any,
    logsumexp_ptr: Any,
    shapes: ConstExpr[Any],
    block: ConstExpr[Any],
    group: ConstExpr[Any],
    scale: float,
    causal: ConstExpr[bool],
) -> None:
    """A tile has `count` queries and `keys` keys. Each batch has `parts` such tiles of queries, from `start` on."""
    (q_shape, _, v_shape, _, _, _), (count, keys, start, parts) = shapes, block
    batch, first = tile.block_idx() // parts, start + tile.block_idx() % parts * count
    length = key_count(lengths_ptr, shapes, batch)
    q, k, v, mask, out = batch_tensors((q_ptr, k_ptr, v_ptr, mask_ptr, out_ptr), shapes, batch, group, length)
    diagonal, end, wide = None, length, q.dtype.arithmetic
    if causal:
        diagonal = first if lengths_ptr is None else first + length - q_shape[-2]
        end = min(length, diagonal + count)
    queries = as_operand((load(q, [first, 0], count, q_shape[-1]).to(wide) * scale).T, TensorLocation.L0B)
    state = tile.full([count], -math.inf, wide), tile.zeros([count], wide), tile.zeros([v_shape[-1], count], wide)
    whole, is_open = length - length % keys, not isinstance(length, int)
    if is_open and keys <= _EDGE:
        whole = 0  # the loop for the edge serves all the keys
    else:
        for key in range(0, min(whole, end), keys):
            state = _online_softmax_step(state, queries, k, v, mask, (key, first), keys, diagonal)
    if is_open:
        for key in range(whole, end, _EDGE):
            state = _online_softmax_step(state, queries, k, v, mask, (key, first), _EDGE, diagonal, True)
    elif whole < length and whole < end:
        state = _online_softmax_step(state, queries, k, v, mask, (whole, first), length - whole, diagonal)
    largest, total, weighted = state
    if logsumexp_ptr is not None:
        logsumexp = tile.global_tensor(logsumexp_ptr + batch * q_shape[-2], [q_shape[-2]])
        tile.copy_out(tile.where(total == 0, 0, largest + tile.log(total)), logsumexp, [first])
    tile.copy_out((weighted * tile.where(total == 0, 0, 1 / total)).T, out, [first, 0])


def launch(
    operands: Operands, logsumexp: Any, queries: Any, group: Any, most: tuple[int, int], scale: float, causal: bool
) -> None:
    """Chooses a tile of at most `most` queries and keys. One that divides the keys needs no code for a remainder."""
    length, batches = operands.k.shape[-2], math.prod(operands.out.shape[:-2])
    is_fixed, keys = isinstance(length, int) and operands.lengths is None, min(most[1], 64)
    if is_fixed:
        divisors = [size for size in range(most[1], most[1] // 2, -1) if max(1, length) % size == 0]
        keys = divisors[0] if divisors else even_block(max(1, length), most[1])
    if isinstance(queries, int):
        count = even_block(queries, most[0], min(16, most[0]))
        blocks = [(count, keys, 0, tile.ceildiv(queries, count))]
    else:
        whole = (queries + _EDGE - 1) // most[0]
        rest = tile.ceildiv(queries - whole * most[0], _EDGE)
        blocks = [(most[0], keys, 0, whole), (_EDGE, keys if is_fixed else _EDGE, whole * most[0], rest)]
    for block in blocks:
        _attention[batches * block[-1]](*operands, logsumexp, operands.shapes, block, group, scale, causal)
