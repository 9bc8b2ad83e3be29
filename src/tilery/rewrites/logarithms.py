"""Makes a decomposed log-softmax accurate for probabilities near 1, where log(1 + tiny) would lose the digits.

Before:  s - log(sum(exp(s))), where s = x - max(x)
After:   s - log1p(sum(exp(s)) without the 1 of the largest term)
"""

from typing import Any

import tilery.op as O
from tilery.graph.builder import Value
from tilery.rewrites.engine import Analysis, operands

_NEITHER: list[Any] = [None, None]


def recognise(node: Value, analysis: Analysis) -> Any:
    shifted, logarithm = operands(node, "sub") or _NEITHER
    x, largest = operands(shifted, "sub") or _NEITHER
    for total in operands(logarithm, "log"):
        terms = [term for each in operands(total, "sum") for term in operands(each, "exp")]
        matches = any(term is shifted for term in terms) and any(each is x for each in operands(largest, "max"))
        axes = total.operator.attrs.get("axis")
        if matches and all(
            each.operator.attrs["axis"] == axes and each.operator.attrs["keepdims"] for each in (total, largest)
        ):
            return O.log_softmax(x, range(len(x.shape)) if axes is None else axes) if x.type == node.type else None
    return None
