"""The backward pass of FlashAttention (Dao et al., 2022), which recomputes each tile of weights and stores none.

A block owns one head. It goes through the keys a tile at a time, keeps their gradients in accumulators, and adds to
the gradients of all the queries in memory. So it needs no atomics.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilery import tile
from tilery.codegen.triton.targets import GpuTarget
from tilery.graph.builder import Value, apply
from tilery.graph.operator import Operator, register
from tilery.graph.ops import checks
from tilery.graph.ops.composition import composite, dtype_of, typed, widened, with_dtype
from tilery.graph.ops.reduction import sum_
from tilery.graph.parallel_steps import Launches
from tilery.graph.types import TensorType, buffer_for
from tilery.ir.expressions import Buffer
from tilery.kernels.attention import repeats_to
from tilery.kernels.attention_tiles import batch_address, is_long, load, masked
from tilery.schedule.defaults.sketch import even_block
from tilery.support.dtypes import BOOL
from tilery.support.errors import GraphError
from tilery.tile import ConstExpr
from tilery.tile.launching.operators import TileOperator, has_results

_TILE_LIMITS = (64, 32, 16)
"""The most queries, and keys, in a tile. The first suits a CPU; the others are for chips with less room, and GPUs."""


@tile.jit
def _head(ptr: Any, rows: Any, columns: Any) -> Any:
    return tile.global_tensor(ptr + tile.block_idx() * rows * columns, [rows, columns])


@tile.jit
def _gradients(
    gradient_ptr: Any, q_ptr: Any, k_ptr: Any, v_ptr: Any, logsumexp_ptr: Any, overlaps_ptr: Any, mask_ptr: Any,
    for_q_ptr: Any, for_k_ptr: Any, for_v_ptr: Any,
    shapes: ConstExpr[Any], count: ConstExpr[int], keys: ConstExpr[int], scale: float, causal: ConstExpr[bool],
) -> None:  # fmt: skip
    """A tile has `count` queries and `keys` keys. A query's overlap is the dot product of its result and gradient."""
    q_shape, (length, width), mask_shape = shapes
    (queries, depth), mask = q_shape[-2:], None
    q, for_q = _head(q_ptr, queries, depth), _head(for_q_ptr, queries, depth)
    k, for_k = _head(k_ptr, length, depth), _head(for_k_ptr, length, depth)
    v, for_v = _head(v_ptr, length, width), _head(for_v_ptr, length, width)
    gradient = _head(gradient_ptr, queries, width)
    logsumexp, overlaps = _head(logsumexp_ptr, 1, queries)[0], _head(overlaps_ptr, 1, queries)[0]
    if mask_ptr is not None:
        mask = tile.global_tensor(batch_address(mask_ptr, mask_shape, q_shape[:-2], tile.block_idx()), mask_shape[-2:])
    for first in range(0, queries, count):
        tile.copy_out(tile.zeros([count, depth], q.dtype), for_q, [first, 0])
    for key in range(0, length, keys):
        scaled_keys = load(k, [key, 0], keys, depth) * scale
        key_columns = tile.copy(scaled_keys.T, location=tile.TensorLocation.L0B)
        value_columns = tile.copy(load(v, [key, 0], keys, width).T, location=tile.TensorLocation.L0B)
        key_sums, value_sums = tile.zeros_acc([keys, depth], q.dtype), tile.zeros_acc([keys, width], q.dtype)
        left = tile.cast(min(length - key, keys), tile.int32)
        for first in range(key // count * count if causal else 0, queries, count):
            own, incoming = load(q, [first, 0], count, depth), load(gradient, [first, 0], count, width)
            scores = tile.copy(own @ key_columns)
            if mask is not None:
                down, across = is_long(mask.shape[0]), is_long(mask.shape[1])
                scores = masked(
                    scores, load(mask, [first * down, key * across], count if down else 1, keys if across else 1)
                )
            is_seen = tile.arange(keys)[None, :] < left
            if causal:
                is_seen = is_seen & (
                    tile.arange(keys) <= tile.arange(count)[:, None] + tile.cast(first - key, tile.int32)
                )
            shift = tile.copy_in(logsumexp, [first], [count], pad_value=math.inf)[:, None]
            weights = tile.where(is_seen, tile.exp(scores - shift), 0)
            for_scores = weights * (
                tile.copy(incoming @ value_columns) - tile.copy_in(overlaps, [first], [count])[:, None]
            )
            tile.matmul_acc(value_sums, weights.T, incoming)
            tile.matmul_acc(key_sums, for_scores.T, own)
            tile.copy_out(
                load(for_q, [first, 0], count, depth) + tile.copy(for_scores @ scaled_keys), for_q, [first, 0]
            )
        tile.copy_out(tile.copy(key_sums) * scale, for_k, [key, 0])
        tile.copy_out(value_sums, for_v, [key, 0])


def _launch(most: int, scale: float | None, causal: bool, *tensors: Any, **hints: int) -> None:
    (_, q, _, v), mask = tensors[:4], tensors[6] if len(tensors) > 9 else None
    count, keys = (even_block(max(1, n), most, 16) if isinstance(n, int) else most for n in (q.shape[-2], v.shape[-2]))
    shapes = q.shape, v.shape[-2:], None if mask is None else (1, 1, *mask.shape)[-max(2, mask.ndim) :]
    factor = q.shape[-1] ** -0.5 if scale is None else scale
    _gradients[math.prod(q.shape[:-2])](*tensors[:6], mask, *tensors[-3:], shapes, count, keys, factor, causal, **hints)


def _output_types(*types: TensorType) -> tuple[TensorType, ...]:
    given, described = [buffer_for("operand", each) for each in types], ", ".join(map(str, types))
    if len(given) not in (6, 7) or min(len(each.shape) for each in given[:4]) < 2:
        raise GraphError("takes the gradient, q, k and v of two axes or more, two statistics, and perhaps a mask")
    (*batches, queries, depth), (length, width) = given[1].shape, given[3].shape[-2:]
    tails = (queries, width), (queries, depth), (length, depth), (length, width), (queries,), (queries,)
    for each, tail in zip(given, tails, strict=False):
        shape = *batches, *tail
        is_alike = each.dtype.is_float and each.dtype is given[1].dtype.arithmetic and len(each.shape) == len(shape)
        if not is_alike or any(map(checks.differ, each.shape, shape)) or 0 in (depth, width):
            raise GraphError(f"needs one float dtype, the same batch axes and the shapes of attention; got {described}")
    for mask in given[6:]:
        if not (repeats_to(mask.shape, (*batches, queries, length)) and (mask.dtype is BOOL or mask.dtype.is_float)):
            raise GraphError(f"the mask must be bool or float, and broadcast to [..., L, S]; got {described}")
    return types[1:4]


@register("attention_gradient")
def _operator(scale: Any = None, causal: Any = False) -> Operator:
    factor, is_causal = None if scale is None else float(checks.number(scale, "scale")), checks.flag(causal, "causal")
    choices = [partial(_launch, most, factor, is_causal) for most in _TILE_LIMITS]
    attrs = {"scale": factor, "causal": is_causal}

    def for_gpu(inputs: Sequence[Buffer], outputs: Sequence[Buffer], target: GpuTarget) -> list[Launches]:
        return [Launches(partial(choices[-1], num_warps=4), inputs, outputs, when=has_results(outputs))]

    return TileOperator(
        "attention_gradient", attrs, _output_types, choices, is_built_in=True, outputs=3, for_gpu=for_gpu
    )


@composite
def attention_gradient(
    gradient: Any, q: Any, k: Any, v: Any, result: Any, logsumexp: Any, mask: Any = None,
    *, scale: float | None = None, causal: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """The gradients of q, k and v, given what `attention` returned for them. They need the same leading axes."""
    dtype = dtype_of(typed(q))
    gradient, q, k, v, result = (widened(typed(each)) for each in (gradient, q, k, v, result))
    operands = gradient, q, k, v, logsumexp, sum_(gradient * result, -1), *[mask] * (mask is not None)
    gradients = apply("attention_gradient", operands, {"scale": scale, "causal": causal})
    return tuple(with_dtype(each, dtype) for each in gradients)
