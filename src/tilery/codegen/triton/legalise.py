"""Rewrites the primitives that Triton lacks, or gives another meaning, in terms of those that it has.

Before:  a < b                      with a and b float16
After:   float32(a) < float32(b)
"""

from tilery.codegen.passes.dot_products import by_arithmetic
from tilery.codegen.passes.narrow_floats import round_to_odd
from tilery.ir import visit
from tilery.ir.build import cast, op, select
from tilery.ir.expressions import Expr, Op
from tilery.support.dtypes import BOOL, FLOAT32, FLOAT64, INT8

_LOGICAL = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def legaliser() -> visit.Rewrite:
    return visit.Rewriter(_legal)


def _legal(node: Expr) -> Expr:
    if not isinstance(node, Op) or node.name in ("select", "bitcast"):
        return node
    name, operands, dtype = node.name, node.operands, node.operands[0].dtype
    if name == "cast":
        if node.dtype is BOOL:
            return op("ne", operands[0], 0)
        return cast(round_to_odd(operands[0]), node.dtype) if dtype is FLOAT64 and node.dtype.is_narrow_float else node
    if dtype.is_narrow_float:
        return cast(op(name, *(cast(each, FLOAT32) for each in operands)), node.dtype)
    if dtype is BOOL and name in _LOGICAL:
        return op(_LOGICAL[name], *operands)
    if dtype is BOOL and name in ("lt", "le"):
        return op(name, *(cast(each, INT8) for each in operands))
    if dtype.kind == "unsigned" and name in ("floordiv", "mod"):
        left, right = operands
        result = op("quotient" if name == "floordiv" else "remainder", left, op("max", right, 1))
        return select(op("eq", right, 0), 0, result)
    if name == "neg" and dtype.is_float:
        return operands[0] * -1  # Triton 3.6 subtracts from 0, which gives 0 the wrong sign
    if name in ("dot2", "dot4"):
        return by_arithmetic(*operands)
    return node
