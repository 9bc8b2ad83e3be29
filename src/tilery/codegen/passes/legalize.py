"""Legalisation for C, TVM and MLIR: rewrites each operation that would mean something else there.

Before:  int32(x)                       which saturates, and makes NaN 0
After:   int32(x) where x fits, else the nearer end of int32's range, or 0
"""

from collections.abc import Callable

from tilery.ir import visit
from tilery.ir.build import cast, const, op, select
from tilery.ir.expressions import Expr, Op
from tilery.ir.statements import Block
from tilery.support.dtypes import BOOL, DType

_LOGIC: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(("min", "mul"), Expr.__and__),
    **dict.fromkeys(("max", "add"), Expr.__or__),
    "ne": Expr.__xor__,
    "eq": lambda left, right: left ^ right ^ True,
    "lt": lambda left, right: (left ^ True) & right,
    "le": lambda left, right: (left ^ True) | right,
}


def legalize(block: Block) -> Block:
    return visit.rewrite_expressions(block, visit.Rewriter(_expand))


def _expand(node: Expr) -> Expr:
    if not isinstance(node, Op) or node.name == "select":
        return node
    first = node.operands[0]
    if node.name == "streamed":
        return first
    if node.name == "cast":
        return _cast(first, node.dtype)
    if node.name == "abs" and not first.dtype.is_float:
        return select(first < 0, -first, first) if first.dtype.kind == "signed" else first
    return _LOGIC[node.name](*node.operands) if first.dtype is BOOL and node.name in _LOGIC else node


def _cast(value: Expr, dtype: DType) -> Expr:
    if dtype is BOOL:
        return op("ne", value, 0)
    if value.dtype is BOOL:
        return select(value, const(1, dtype), 0)
    if not value.dtype.is_float or dtype.is_float:
        return cast(value, dtype)
    fits, end = saturation(value, dtype)
    return select(fits, cast(select(fits, value, 0), dtype), end)


def saturation(value: Expr, dtype: DType) -> tuple[Expr, Expr]:
    """Whether a float fits an integer dtype, and what a cast gives where it does not."""
    is_high = value >= dtype.highest + 1  # a power of two, which every float holds exactly
    fits = (value >= dtype.lowest) & (value < dtype.highest + 1)
    return fits, select(is_high, dtype.highest, select(value < 0, const(dtype.lowest, dtype), 0))
