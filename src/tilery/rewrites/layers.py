"""Recognises layer norm, RMS norm, GELU and attention that an exporter has decomposed into primitive operators.

Before:  softmax(q @ k * scale + mask) @ v
After:   attention(q, transpose(k), v, mask, scale)
"""

import math
from typing import Any

import tilery.op as O
from tilery.graph.builder import Value
from tilery.graph.ops.composition import with_shape
from tilery.rewrites.engine import Analysis, both_orders, likely_sizes, operands, sizes, varies_only_along_last
from tilery.rewrites.layout import swapped
from tilery.support.dtypes import as_dtype

_FEWEST_QUERIES = 4
"""With fewer than this, two matrix products are as fast as attention, unless they need repeated heads."""


def recognise(node: Value, analysis: Analysis, *, finds_attention: bool = True) -> Value | None:
    if not as_dtype(node.dtype).is_float:
        return None
    for rule in (_norm, _affine_norm, _gelu, *[_attention] * finds_attention):
        found: Value | None = rule(node, analysis)
        if found is not None and found.type == node.type:
            return found
    return None


def _is_number(value: Any, expected: float | None = None) -> bool:
    return isinstance(value, int | float) and (expected is None or math.isclose(value, expected, rel_tol=1e-6))


def _mean_operand(value: Any) -> Any:
    """Matches mean(x, -1, keepdims=True), and returns x or None."""
    for x in operands(value, "mean"):
        if value.operator.attrs["keepdims"] and value.operator.attrs["axis"] in ((-1,), (len(sizes(x)) - 1,)):
            return x
    return None


def _square_operand(value: Any) -> Any:
    """Matches x ** 2 or x * x, and returns x or None."""
    power, product = operands(value, "pow"), operands(value, "mul")
    if power and _is_number(power[1], 2):
        return power[0]
    return product[0] if product and product[0] is product[1] else None


def _quotients(node: Value) -> list[tuple[Any, Any]]:
    """Matches a / b or a * (1 / b), and returns each such (a, b)."""
    found = both_orders(operands(node, "div"))[:1]
    for a, reciprocal in both_orders(operands(node, "mul")):
        found += [(a, b) for one, b in both_orders(operands(reciprocal, "div"))[:1] if _is_number(one, 1)]
    return found


def _norm(node: Value, analysis: Analysis) -> Any:
    """Matches x / sqrt(mean(x²) + epsilon): an RMS norm, or a layer norm if x is y - mean(y)."""
    for top, root in _quotients(node):
        for variance, epsilon in (
            pair for total in operands(root, "sqrt") for pair in both_orders(operands(total, "add"))
        ):
            if (
                _is_number(epsilon)
                and isinstance(top, Value)
                and _is_same(_square_operand(_mean_operand(variance)), top)
            ):
                centred = operands(top, "sub")
                if centred and _mean_operand(centred[1]) is centred[0]:
                    return O.layer_norm(centred[0], epsilon=epsilon)
                return O.rms_norm(top, epsilon=epsilon)
    return None


def _is_same(first: Any, second: Value) -> bool:
    """Whether they are one node or equal subtractions. Some exporters subtract the mean twice."""
    parts = operands(first, "sub"), operands(second, "sub")
    return first is second or (all(parts) and all(a is b for a, b in zip(*parts, strict=True)))


def _affine_norm(node: Value, analysis: Analysis) -> Any:
    """Moves a scale or a shift after a norm into it, as its gamma or beta."""
    for norm, weights in both_orders(operands(node, "mul", "add")):
        given = analysis.single_use_operands(norm, "layer_norm", "rms_norm")
        if given and varies_only_along_last(weights, norm) and sizes(weights)[-1:] == sizes(norm)[-1:]:
            attrs, row = norm.operator.attrs, O.reshape(weights, [-1]) if len(sizes(weights)) > 1 else weights
            if node.operator.name == "mul" and len(given) == 1:
                return getattr(O, norm.operator.name)(given[0], row, epsilon=attrs["epsilon"])
            if node.operator.name == "add" and attrs.get("beta") is False:
                return O.layer_norm(given[0], given[1] if attrs["gamma"] else None, row, attrs["epsilon"])
    return None


def _scaling(value: Any) -> tuple[Any, float]:
    """Matches x * c or x / (1 / c) for a number c, and returns (x, c). Anything else is (value, 1)."""
    for x, number in both_orders(operands(value, "mul")):
        if _is_number(number):
            return x, number
    quotient = operands(value, "div")
    return (quotient[0], 1 / quotient[1]) if quotient and _is_number(quotient[1]) and quotient[1] else (value, 1)


def _gelu(node: Value, analysis: Analysis) -> Any:
    """Matches x * 0.5 * (1 + erf(x / sqrt(2))), with its factors in any order."""
    for single, pair in both_orders(operands(node, "mul")):
        factors = [single, *operands(pair, "mul")]
        tensors = [factor for factor in factors if not _is_number(factor, 0.5)]
        for x, total in both_orders(tensors if (len(factors), len(tensors)) == (3, 2) else []):
            for erf, one in both_orders(operands(total, "add")):
                for inner, scale in map(_scaling, operands(erf, "erf")):
                    if inner is x and _is_number(one, 1) and _is_number(scale, math.sqrt(0.5)):
                        return O.gelu(x)
    return None


def _attention(node: Value, analysis: Analysis) -> Any:
    """Matches softmax(q @ k * scale + mask) @ v, where the scale and the mask are optional."""
    for weights, v in both_orders(operands(node, "matmul"))[:1]:
        for logits in _softmax_operands(weights, analysis):
            for scaled, mask in [(logits, None), *both_orders(analysis.single_use_operands(logits, "add"))]:
                scores, scale = _scaling(scaled)
                factors = analysis.single_use_operands(scores, "matmul") if scaled not in analysis.shared else []
                if factors and _fits_attention_kernel(scores, [*factors, v], mask, logits):
                    (q, q_scale), (k, k_scale) = map(_scaling, factors)
                    return _fused_attention(q, swapped(k), v, mask, scale * q_scale * k_scale)
    return None


def _softmax_operands(weights: Value, analysis: Analysis) -> list[Any]:
    """Also matches where(isnan(p), 0, p), which is how torch gives zeros for a query that sees no key."""
    match analysis.single_use_operands(weights, "where"):
        case [test, zero, p] if _is_number(zero, 0) and any(each is p for each in operands(test, "isnan")):
            return operands(p, "softmax")
    return analysis.single_use_operands(weights, "softmax")


def _fits_attention_kernel(scores: Value, matrices: list[Value], mask: Any, logits: Value) -> bool:
    is_alike = all(
        len(sizes(each)) == len(sizes(scores)) > 1 and each.dtype == _scaling(each)[0].dtype == scores.dtype
        for each in matrices
    )
    if not is_alike or not isinstance(mask, Value | None) or logits.type != scores.type:
        return False
    depths = sizes(matrices[0])[-1], sizes(matrices[2])[-1]
    return likely_sizes(scores)[-1] > 0 and all(isinstance(each, int) and 0 < each <= 512 for each in depths)


def _fused_attention(q: Value, k: Value, v: Value, mask: Any, scale: float) -> Any:
    keys, values = _unrepeated(k), _unrepeated(v)
    if (
        keys is not None
        and values is not None
        and sizes(keys)[-3] == sizes(values)[-3]
        and sizes(q)[-3] == sizes(k)[-3] == sizes(v)[-3]
    ):
        return O.attention(q, keys, values, mask, scale=scale, grouped=True)
    return O.attention(q, k, v, mask, scale=scale) if likely_sizes(q)[-2] >= _FEWEST_QUERIES else None


def _unrepeated(value: Value) -> Any:
    """Matches x with each head on axis -3 repeated, as grouped-query attention is exported. Returns x or None."""
    for repeated in operands(value, "reshape") if len(sizes(value)) > 2 else ():
        for x in operands(repeated, "broadcast_to") if len(sizes(repeated)) == len(sizes(value)) + 1 else ():
            *batches, heads, repeats, keys, depth = sizes(repeated)
            is_merged = sizes(value) == (*batches, heads * repeats, keys, depth)
            if is_merged and sizes(x) == (*batches, heads, 1, keys, depth) and heads != 0:
                shape = *batches, heads, keys, depth
                return with_shape(next(iter(operands(x, "expand_dims", "reshape")), x), shape)
    return None
