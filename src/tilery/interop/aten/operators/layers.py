"""Matrix products and attention. Narrow floats are widened, so that a result is rounded once, after its bias."""

from functools import partial
from typing import Any

import tilery.op as O
from tilery.graph.builder import Value
from tilery.graph.ops.composition import shape_of, widened, with_dtype, with_shape
from tilery.interop.aten.table import Call, operator, require, scaled


@operator("mm.default", "bmm.default")
def _matmul(call: Call, a: Any, b: Any) -> Any:
    return O.matmul(widened(a), widened(b))


@operator("addmm.default", "baddbmm.default")
def _addmm(call: Call, bias: Any, a: Any, b: Any, *, beta: Any, alpha: Any) -> Any:
    result = scaled(_matmul(call, a, b), alpha, call.dtype)
    return result if not isinstance(beta, Value) and beta == 0 else result + scaled(widened(bias), beta, call.dtype)


def _check_attention(dropout: float, scale: Any) -> None:
    require(dropout == 0, "dropout inside fused attention")
    require(not isinstance(scale, Value), "a scale that changes from call to call")


@operator("_scaled_dot_product_flash_attention_for_cpu")
def _attention(call: Call, q: Any, k: Any, v: Any, dropout: float, causal: bool, *, attn_mask: Any, scale: Any) -> Any:
    _check_attention(dropout, scale)
    options = {"scale": scale, "causal": causal, "grouped": shape_of(q)[1] != shape_of(k)[1]}
    if call.is_used(1):
        return O.attention(q, k, v, attn_mask, logsumexp=True, **options)
    return O.attention(q, k, v, attn_mask, **options), None


def _inference_attention(tensors: Any, dropout: float, causal: bool, scale: Any, results: int) -> Any:
    """For the operators that torch picks on a GPU. Training needs their further results, and so stays in torch."""
    _check_attention(dropout, scale)
    q, k, *_ = tensors
    return O.attention(*tensors, scale=scale, causal=causal, grouped=shape_of(q)[1] != shape_of(k)[1]), *[None] * (
        results - 1
    )


@operator("_scaled_dot_product_flash_attention.default")
def _flash_attention(call: Call, q: Any, k: Any, v: Any, dropout: float, causal: bool, _: bool, *, scale: Any) -> Any:
    require(not causal or shape_of(q)[2] == shape_of(k)[2], "a causal mask that is aligned with the last key")
    return _inference_attention((q, k, v), dropout, causal, scale, 9)


@operator("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _biased_attention(
    call: Call, q: Any, k: Any, v: Any, bias: Any, _: bool, dropout: float, causal: bool, *debug: bool, scale: Any
) -> Any:
    return _inference_attention((q, k, v, bias), dropout, causal, scale, 9 if debug else 4)


@operator("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_gradient(
    call: Call, gradient: Any, q: Any, k: Any, v: Any, result: Any, logsumexp: Any, dropout: float, causal: bool,
    *, attn_mask: Any, scale: Any,
) -> Any:  # fmt: skip
    """Heads that share their keys get a copy each, and their gradients are summed."""
    _check_attention(dropout, scale)
    (batch, heads, *_), shared = shape_of(q), shape_of(k)[1]

    def grouped(x: Any) -> list[Any]:
        return [batch, shared, heads // shared, *shape_of(x)[2:]]

    q = widened(q)
    if shared != heads:
        k, v = (
            with_shape(O.broadcast_to(O.expand_dims(x, 2), grouped(x)), [batch, heads, *shape_of(x)[2:]])
            for x in (k, v)
        )
    for_q, *others = O.attention_gradient(gradient, q, k, v, result, logsumexp, attn_mask, scale=scale, causal=causal)
    return for_q, *(x if shared == heads else O.sum(with_shape(x, grouped(x)), 2) for x in others)


@operator("_transformer_encoder_layer_fwd")
def _encoder_layer(
    call: Call, x: Any, width: int, heads: int, qkv_weight: Any, qkv_bias: Any, out_weight: Any, out_bias: Any,
    uses_gelu: bool, norms_first: bool, epsilon: float, *rest: Any,
) -> Any:  # fmt: skip
    """What `nn.TransformerEncoderLayer` calls in inference. Its mask hides a key wherever it is not zero."""
    *weights, mask, mask_type = rest
    first_norm, second_norm, widening, narrowing = zip(weights[::2], weights[1::2], strict=True)
    batch, length, _ = shape_of(x)
    if mask is not None:
        mask = with_shape(mask == 0, [batch, 1, 1, length] if mask_type == 1 else shape_of(mask))

    def linear(x: Any, weight: Any, bias: Any) -> Any:
        """Its operand and its result are rounded as in torch, so that tensor cores can take them."""
        product = _matmul(call, with_dtype(x, call.dtype), O.transpose(weight))
        return with_dtype(product + widened(bias), call.dtype)

    def attend(x: Any) -> Any:
        parts = zip(O.split(qkv_weight, 3), O.split(qkv_bias, 3), strict=True)
        q, k, v = (O.swapaxes(O.unflatten(linear(x, *each), 2, [heads, width // heads]), 1, 2) for each in parts)
        return linear(O.flatten(O.swapaxes(O.attention(q, k, v, mask), 1, 2), 2), out_weight, out_bias)

    def feed_forward(x: Any) -> Any:
        return linear((O.gelu if uses_gelu else O.relu)(linear(x, *widening)), *narrowing)

    x = widened(x)
    for block, norm in ((attend, first_norm), (feed_forward, second_norm)):
        normalised = partial(O.layer_norm, gamma=norm[0], beta=norm[1], epsilon=epsilon)
        x = x + block(normalised(x)) if norms_first else normalised(x + block(x))
    return x
