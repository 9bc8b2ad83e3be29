"""Leaves only operations that mean the same in C, TVM and MLIR as they do here.

Before:  int32(x)                       which saturates, and makes NaN 0
After:   int32(x) where x fits, else the nearer end of int32's range, or 0
"""

from collections.abc import Callable
from dataclasses import replace

from tilery.compute.access import vector_lanes
from tilery.compute.definition import Compute, Reducer
from tilery.dtypes import BOOL, UINT8, DType
from tilery.ir import visit
from tilery.ir.build import cast, const, op, select
from tilery.ir.expressions import Expr, Op
from tilery.ir.statements import Block, For, Statement, Store
from tilery.target import Target

_LOGIC: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(("min", "mul"), Expr.__and__),
    **dict.fromkeys(("max", "add"), Expr.__or__),
    "ne": Expr.__xor__,
    "eq": lambda left, right: left ^ right ^ True,
    "lt": lambda left, right: (left ^ True) & right,
    "le": lambda left, right: (left ^ True) | right,
}


def make_portable(block: Block) -> Block:
    return visit.rewrite_expressions(block, visit.Rewriter(_expand))


def _expand(node: Expr) -> Expr:
    if not isinstance(node, Op) or node.name == "select":
        return node
    first = node.operands[0]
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
    is_high = value >= dtype.highest + 1  # a power of two, which every float holds exactly
    fits = (value >= dtype.lowest) & (value < dtype.highest + 1)
    end = select(is_high, dtype.highest, select(value < 0, const(dtype.lowest, dtype), 0))
    return select(fits, cast(select(fits, value, 0), dtype), end)


def fit_vectors(block: Block, target: Target) -> Block:
    """Cuts vectors to one register. LLVM interleaves the parts of a wider one, but GCC takes it lane by lane."""

    def rule(statement: Statement) -> Block:
        if isinstance(statement, For) and statement.kind == "vector":
            stores = [each for each in visit.statements(statement.body) if isinstance(each, Store)]
            lanes = [max(2, vector_lanes(store.value, target)) for store in stores]
            statement = replace(statement, width=min(statement.width, *lanes))
        return (statement,)

    return visit.rewrite_statements(block, rule)


def as_stored(value: Expr) -> Expr:
    """A bool as the byte that holds it."""
    return cast(value, UINT8) if value.dtype is BOOL else value


def reducing_numbers(compute: Compute) -> Compute:
    """A reduction of bools as one of bytes."""
    if compute.reducer is None or compute.value.dtype is not BOOL:
        return compute
    reducer = Reducer.MAX if compute.reducer in (Reducer.SUM, Reducer.MAX) else Reducer.MIN
    of_bytes = Compute.of(
        compute.axes, as_stored(compute.value), reducer, lambda total: compute.finished(cast(total, BOOL))
    )
    return replace(of_bytes, shape=compute.shape)
