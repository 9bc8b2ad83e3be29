"""Spells Tilery's expressions as TVM's."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from tvm import tirx

from tilery.dtypes import BOOL, FLOAT32, INDEX, DType, carrier, integer_like, stored
from tilery.ir import visit
from tilery.ir.expressions import TRUE, Buffer, Const, Expr, Load, Number, Op, Sum, Var
from tilery.ir.semantics import RETRIES
from tilery.passes.pipeline import spelled_out

_WRAPPING = {"add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul, "shl": tirx.shift_left}
_PLAIN = {
    **_WRAPPING,
    **{"div": tirx.Div, "quotient": tirx.Div, "remainder": tirx.Mod, "floordiv": tirx.FloorDiv, "mod": tirx.FloorMod},
    **{"min": tirx.Min, "max": tirx.Max, "lt": tirx.LT, "le": tirx.LE, "eq": tirx.EQ, "ne": tirx.NE},
    **{"and": tirx.bitwise_and, "or": tirx.bitwise_or, "xor": tirx.bitwise_xor, "shr": tirx.shift_right},
    **{"abs": tirx.abs, "sqrt": tirx.sqrt, "floor": tirx.floor, "ceil": tirx.ceil, "select": tirx.Select},
    "fma": lambda a, b, c: tirx.Add(tirx.Mul(a, b), c),
}
_LOGIC = {"and": tirx.And, "or": tirx.Or, "xor": tirx.NE}


def translated(value: Expr, variables: Mapping[Any, Any], tensors: Mapping[Buffer, Any], *, binds: bool = True) -> Any:
    """With `binds`, a shared result gets a Let: TVM's passes would walk it once for each use."""
    nodes = visit.subexpressions(root := spelled_out(value))
    uses = Counter(operand for node in nodes for operand in node.operands)
    # TVM infers what is read from the indices and masks, so it must see through them.
    addressing = set(visit.subexpressions(*(part for load in visit.loads(root) for part in load.operands)))
    results: dict[Expr, Any] = {}
    bindings: list[tuple[Any, Any]] = []
    for node in nodes:
        result = (
            variables[node]
            if isinstance(node, Var)
            else _node(node, [results[each] for each in node.operands], tensors)
        )
        if binds and uses[node] > 1 and node.operands and node.dtype not in (INDEX, BOOL) and node not in addressing:
            bindings.append((variable := tirx.Var(f"t{len(bindings)}", carrier(node.dtype).name), result))
            result = variable
        results[node] = result
    result = results[root]
    for variable, bound in reversed(bindings):
        result = tirx.Let(variable, bound, result)
    return result


def constant(value: Number, dtype: DType) -> Any:
    if dtype.is_narrow_float or (dtype.is_float and (value == 0 or not math.isfinite(value))):
        # As bits, or TVM would take x * 0 for 0 and x + 0 for x.
        bits = integer_like(dtype, signed=False)
        word = tirx.const(np.asarray(value, dtype.numpy).view(bits.numpy).item(), bits.name)
        if word.value == 0 and not dtype.is_narrow_float:  # which TVM would take for a null pointer
            return tirx.abs(constant(-0.0, dtype))
        return word if dtype.is_narrow_float else tirx.reinterpret(dtype.name, word)
    return tirx.const(value, carrier(dtype).name)


def _node(node: Expr, operands: list[Any], tensors: Mapping[Buffer, Any]) -> Any:
    if isinstance(node, Const):
        return constant(node.value, node.dtype)
    if isinstance(node, Sum):
        terms = [term * constant(factor, INDEX) for term, (_, factor) in zip(operands, node.terms, strict=True)]
        return sum(terms[1:], terms[0]) + constant(node.constant, INDEX)
    if isinstance(node, Load):
        *indices, mask = operands
        element, zero = tensors[node.buffer](*indices), constant(0, stored(node.dtype))
        element = element if node.mask is TRUE else tirx.if_then_else(mask, element, zero)
        return tirx.NE(element, zero) if node.dtype is BOOL else element
    assert isinstance(node, Op)
    return _operation(node, operands)


def _operation(node: Op, operands: list[Any]) -> Any:
    name, dtype, result = node.name, node.operands[0].dtype, carrier(node.dtype).name
    if name in ("cast", "bitcast"):
        return (tirx.Cast if name == "cast" else tirx.reinterpret)(result, operands[0])
    if name == "select" and any(load.mask is not TRUE for load in visit.loads(*node.operands[1:])):
        return tirx.if_then_else(*operands)  # TVM drops a mask that the condition implies, so only one arm may run
    if name in RETRIES:
        exact = tirx.call_pure_extern(result, RETRIES[name] + "f" * (dtype is FLOAT32), *operands[1:])
        return tirx.if_then_else(_is_nan(operands[0], dtype), exact, operands[0])
    if name == "neg" and dtype.is_float:
        return tirx.Mul(operands[0], constant(-1.0, dtype))
    if name == "neg":
        name, operands = "sub", [constant(0, dtype), *operands]
    if name in _WRAPPING and dtype.kind == "signed" and dtype is not INDEX:  # TVM assumes that these never wrap
        unsigned = integer_like(dtype, signed=False).name
        return tirx.Cast(result, _WRAPPING[name](*(tirx.Cast(unsigned, each) for each in operands)))
    if name == "ne" and dtype.is_float:  # TVM's own is false for NaN, and it takes x == x for true
        is_same = node.operands[0] is node.operands[1]
        return _is_nan(operands[0], dtype) if is_same else tirx.bitwise_not(tirx.EQ(*operands))
    if name == "eq" and node.operands[0] is node.operands[1]:
        return tirx.Not(_is_nan(operands[0], dtype))
    return (_LOGIC if dtype is BOOL and name != "select" else _PLAIN)[name](*operands)


def _is_nan(value: Any, dtype: DType) -> Any:
    """By its bits, since TVM's isnan does not vectorise."""
    bits = integer_like(dtype, signed=False).name
    return tirx.LT(tirx.reinterpret(bits, constant(math.inf, dtype)), tirx.reinterpret(bits, tirx.abs(value)))
