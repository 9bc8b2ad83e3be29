"""Matrix products and attention. Narrow floats are widened, so that a result is rounded once, after its bias."""

from typing import Any

import tilery.op as O
from tilery.graph.builder import Value
from tilery.graph.ops.composition import shape_of, widened, with_shape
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
