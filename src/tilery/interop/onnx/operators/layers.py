"""Matrix products and normalisations."""

from typing import Any

import numpy as np

import tilery.op as O
from tilery.graph.ops.composition import along, dtype_of, widened, with_dtype, with_shape
from tilery.graph.ops.gather import grouped_matmul
from tilery.graph.ops.linear_attention import linear_attention
from tilery.interop.onnx.parser import element_type
from tilery.interop.onnx.table import OPERATORS, as_rows, operator, position, require, shape
from tilery.kernels.group_norm import group_normalised
from tilery.support.errors import GraphError, brief

_UPDATE_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}
"""Whether each of LinearAttention's takes a decay, and a beta."""

OPERATORS["MatMul"] = lambda a, b: with_dtype(O.matmul(a, b), dtype_of(a))
OPERATORS["Einsum"] = lambda *xs, equation: with_dtype(O.einsum(equation, *xs), dtype_of(xs[0]))


@operator("Gemm")
def _gemm(a: Any, b: Any, c: Any = None, *, alpha: float, beta: float, transA: int, transB: int) -> Any:
    # A narrow product must not be rounded before it is scaled: it may overflow where the result does not.
    left, right = (a, b) if alpha == 1 and beta in (0, 1) else (widened(a), widened(b))
    result = O.matmul(O.swapaxes(left, -1, -2) if transA else left, O.swapaxes(right, -1, -2) if transB else right)
    result = result if alpha == 1 else result * alpha
    if c is not None and beta != 0:
        result = result + (c if beta == 1 else widened(c) * beta)
    return with_dtype(result, dtype_of(a))


@operator("GroupedMatMul")
def _grouped_matmul(x: Any, w: Any, groups: Any, bias: Any = None, *, transB: int, name: str) -> Any:
    """The standard's own function would copy a matrix for each row."""
    result = grouped_matmul(widened(x), w, groups, transposed=bool(transB), name=name)
    return with_dtype(result if bias is None else result + O.take(bias, groups, 0, name=name), dtype_of(x))


@operator("LinearAttention")
def _linear_attention(
    q: Any, k: Any, v: Any, state: Any = None, decay: Any = None, beta: Any = None, *, q_num_heads: int,
    kv_num_heads: int, scale: float, update_rule: str, chunk_size: int, v_num_heads: int = 0, outputs: int,
) -> Any:  # fmt: skip
    """The heads are packed into the last axis. The chunk's size is only a hint."""
    if _UPDATE_RULES.get(update_rule) != (decay is not None, beta is not None):
        raise GraphError(f"the rule {brief(update_rule)} is unknown, or has the wrong ones of decay and beta")
    heads = q_num_heads, kv_num_heads, *[v_num_heads or kv_num_heads] * 2
    if min(heads) < 1:
        raise GraphError(f"the numbers of heads must be positive, got {heads[:3]}")
    q, k, v, decay = (
        None if each is None else O.unflatten(each, 2, [count, shape(each)[2] // count])
        for each, count in zip((q, k, v, decay), heads, strict=True)
    )
    output, *states = linear_attention(q, k, v, state, decay, beta, scale or None, all_states=outputs > 2)
    return O.flatten(output, 2), *states


@operator("BatchNormalization")
def _batch_norm(x: Any, scale: Any, bias: Any, mean: Any, variance: Any, *, epsilon: float, momentum: float) -> Any:
    given, wide = (scale, bias, mean, variance), dtype_of(x).arithmetic
    if all(each.array is not None for each in given):
        scale, bias, mean, variance = (each.array.astype(np.float64) for each in given)
        factor = scale / np.sqrt(variance + epsilon)
        terms = [O.constant(each.astype(wide.numpy)) for each in (factor, bias - mean * factor)]
    else:
        factor = with_dtype(scale, wide) / O.sqrt(with_dtype(variance, wide) + epsilon)
        terms = [factor, with_dtype(bias, wide) - with_dtype(mean, wide) * factor]
    factor, shift = (along(each, 1, len(shape(x))) for each in terms)
    return with_dtype(widened(x) * factor + shift, dtype_of(x))


@operator("InstanceNormalization")
def _instance_norm(x: Any, scale: Any, bias: Any, *, epsilon: float) -> Any:
    """torch exports a group norm as this, between two reshapes. The first is looked through, as it would be a copy."""
    batch, groups, *_ = shape(x)
    if not isinstance(groups, int) or not groups:
        return _per_channel(O.layer_norm(as_rows(widened(x), 2), epsilon=epsilon), x, scale, bias)
    source = x
    if x.operator.name == "reshape" and len(whole := shape(x.sources[0])) > 2 and whole[0] == batch:
        source = x.sources[0] if isinstance(whole[1], int) and whole[1] % groups == 0 else x
    scale, bias = (_for_each_channel(each, groups, shape(source)[1]) for each in (scale, bias))
    return with_shape(_per_channel(group_normalised(source, groups, epsilon)[0], source, scale, bias), shape(x))


def _for_each_channel(by_group: Any, groups: int, channels: Any) -> Any:
    if channels == groups:
        return by_group
    return with_shape(O.broadcast_to(along(by_group, 0, 2), [groups, channels // groups]), [channels])


def _per_channel(normal: Any, x: Any, scale: Any, bias: Any) -> Any:
    """Scales and shifts `normal` along axis 1, and gives it the shape and the dtype of x."""
    rank = len(shape(x))
    return with_dtype(with_shape(normal, shape(x)) * along(scale, 1, rank) + along(bias, 1, rank), dtype_of(x))


@operator("GroupNormalization")
def _group_norm(
    x: Any, scale: Any, bias: Any, *, epsilon: float, num_groups: int, opset: int, stash_type: int = 1
) -> Any:
    """The standard's own function takes the variance as E[x²] - E[x]², which cancels where the mean is large."""
    channels = shape(x)[1]
    if num_groups < 1 or (isinstance(channels, int) and channels % num_groups):
        raise GraphError(f"num_groups must divide the {channels} channels, got {num_groups}")
    if opset < 21:  # until then there is one scale and one bias for each group
        scale, bias = (_for_each_channel(each, num_groups, channels) for each in (scale, bias))
    return _per_channel(group_normalised(x, num_groups, epsilon)[0], x, scale, bias)


@operator("MeanVarianceNormalization")
def _mean_variance_norm(x: Any, *, axes: list[int], epsilon: float = 1e-9) -> Any:
    chosen = sorted({position(axis, x) for axis in axes}) or None
    centred = _centred(widened(x), chosen)
    return with_dtype(centred / (O.sqrt(O.mean(centred**2, chosen, True)) + epsilon), dtype_of(x))


def _centred(x: Any, axes: Any) -> Any:
    """The corrected two-pass algorithm: the second mean removes the rounding error of the first."""
    rough = x - O.mean(x, axes, True)
    return rough - O.mean(rough, axes, True)


@operator("LayerNormalization")
def _layer_norm(
    x: Any, scale: Any, bias: Any = None, *, axis: int, epsilon: float, stash_type: int, outputs: int
) -> Any:
    """The scale and the bias may broadcast. Where their shapes allow it, a rewrite moves them into the kernel."""
    axis = position(axis, x)
    result = with_shape(O.layer_norm(as_rows(x, axis), epsilon=epsilon), shape(x)) * scale
    results = [result if bias is None else result + bias]
    if outputs > 1:
        wide, axes = with_dtype(x, element_type(stash_type)), range(axis, len(shape(x)))
        results += [O.mean(wide, axes, True), 1 / O.sqrt(O.mean(_centred(wide, axes) ** 2, axes, True) + epsilon)]
    return results


@operator("RMSNormalization")
def _rms_norm(x: Any, scale: Any, *, axis: int, epsilon: float, stash_type: int) -> Any:
    normal = O.rms_norm(as_rows(x, position(axis, x)), epsilon=epsilon)
    return with_dtype(with_shape(normal, shape(x)), dtype_of(scale)) * scale


@operator("LpNormalization")
def _lp_norm(x: Any, *, axis: int, p: int) -> Any:
    require(p in (1, 2), f"p = {p}")
    wide = widened(x)
    norm = O.sum(abs(wide), axis, True) if p == 1 else O.sqrt(O.sum(wide * wide, axis, True))
    return with_dtype(O.where(norm == 0, 0, wide / norm), dtype_of(x))


@operator("LRN")
def _local_response_norm(x: Any, *, alpha: float, beta: float, bias: float, size: int) -> Any:
    squares = O.pad(widened(x) ** 2, {1: ((size - 1) // 2, size // 2)})
    total = O.sum(O.sliding_window_view(squares, size, 1), -1)
    return with_dtype(widened(x) * O.power(bias + alpha / size * total, -beta), dtype_of(x))
