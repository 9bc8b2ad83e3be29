"""The scalar functions, with NumPy's type promotion. Elementwise operators and `compute` both apply them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from tilery.dtypes import BOOL, FLOAT16, FLOAT64, INDEX, INT64, DType, promote
from tilery.errors import GraphError, brief
from tilery.ir import build
from tilery.ir.build import cast, op
from tilery.ir.expressions import Expr, Number, Operand
from tilery.ir.semantics import TRANSCENDENTALS

_SAFE_INDEX = 1 << 60


def common_dtype(operands: Sequence[Operand]) -> DType:
    """Python numbers and indices are weak: they change the dtype only if it cannot hold their kind."""
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Expr)]
    strong = [dtype for dtype in dtypes if dtype is not INDEX]
    dtype = reduce(promote, strong) if strong else INDEX if dtypes else BOOL
    if dtype.is_float:
        return dtype
    if any(isinstance(operand, float) for operand in operands):
        return FLOAT64
    if strong and INDEX in dtypes:
        return promote(dtype, INT64)
    return INT64 if dtype is BOOL and any(type(operand) is int for operand in operands) else dtype


def literal(value: Number, dtype: DType) -> Expr:
    """A user's number as a constant, if the dtype can hold it."""
    limit = 1e308 if isinstance(value, int) else math.inf
    if dtype.is_float and not abs(value) > limit:
        return build.const(value, dtype)
    if not dtype.is_float and dtype.lowest <= value <= dtype.highest and value == int(value):
        return build.const(value, dtype)
    raise GraphError(f"the number {brief(value)} does not fit {dtype}")


def converted(operand: Operand, dtype: DType) -> Expr:
    return cast(operand, dtype) if isinstance(operand, Expr) else literal(operand, dtype)


@dataclass(frozen=True)
class ScalarFunction:
    arity: int
    body: Callable[..., Expr]
    kinds: tuple[str, ...] = ("float", "signed", "unsigned")
    least_float: DType | None = None
    """If given, integers are converted to a float that holds them and is at least this wide."""

    def __call__(self, *operands: Operand) -> Expr:
        dtype = common_dtype(operands)
        if self.least_float and not dtype.is_float:
            dtype = promote(INT64 if dtype is INDEX else dtype, self.least_float)
        if dtype.kind not in self.kinds:
            raise GraphError(f"is not defined for {dtype}; cast its operands first")
        result = self.body(*(converted(operand, dtype.arithmetic) for operand in operands))
        if result.dtype is INDEX and max(-result.low, result.high) > _SAFE_INDEX:  # an index must not wrap
            return self.body(*(converted(operand, INT64) for operand in operands))
        return result if result.dtype is BOOL else cast(result, dtype)


def _comparison(name: str, *, swapped: bool = False) -> ScalarFunction:
    return ScalarFunction(2, lambda left, right: op(name, *((right, left) if swapped else (left, right))), _ANY)


def _where(condition: Operand, if_true: Operand, if_false: Operand) -> Expr:
    dtype = common_dtype([if_true, if_false])
    test = cast(condition, BOOL) if isinstance(condition, Expr) else build.const(bool(condition), BOOL)
    return build.select(test, converted(if_true, dtype), converted(if_false, dtype))


_ANY = ("float", "signed", "unsigned", "bool")
_INTEGERS = ("signed", "unsigned")

FUNCTIONS: dict[str, ScalarFunction] = {
    "add": ScalarFunction(2, lambda a, b: a | b if a.dtype is BOOL else a + b, _ANY),
    "sub": ScalarFunction(2, partial(op, "sub")),
    "mul": ScalarFunction(2, lambda a, b: a & b if a.dtype is BOOL else a * b, _ANY),
    "div": ScalarFunction(2, lambda a, b: a / b if a.dtype.is_float else a // b),
    "true_divide": ScalarFunction(2, partial(op, "div"), _ANY, FLOAT64),
    "floor_divide": ScalarFunction(2, partial(op, "floordiv"), _INTEGERS),
    "mod": ScalarFunction(2, partial(op, "mod"), _INTEGERS),
    "maximum": ScalarFunction(2, partial(op, "max"), _ANY),
    "minimum": ScalarFunction(2, partial(op, "min"), _ANY),
    "bitwise_and": ScalarFunction(2, partial(op, "and"), (*_INTEGERS, "bool")),
    "bitwise_or": ScalarFunction(2, partial(op, "or"), (*_INTEGERS, "bool")),
    "less": _comparison("lt"),
    "less_equal": _comparison("le"),
    "greater": _comparison("lt", swapped=True),
    "greater_equal": _comparison("le", swapped=True),
    "equal": _comparison("eq"),
    "not_equal": _comparison("ne"),
    "neg": ScalarFunction(1, partial(op, "neg")),
    "abs": ScalarFunction(1, partial(op, "abs")),
    **{name: ScalarFunction(1, partial(op, name), _ANY, FLOAT16) for name in ("sqrt", *sorted(TRANSCENDENTALS))},
    "sigmoid": ScalarFunction(1, lambda x: 1 / (1 + op("exp", -x)), _ANY, FLOAT16),
}
ARITIES = {name: function.arity for name, function in FUNCTIONS.items()} | {"where": 3, "cast": 1}


def apply_function(name: str, operands: Sequence[Operand], dtype: DType | None = None) -> Expr:
    """`dtype` is the target of a cast."""
    if len(operands) != ARITIES[name]:
        raise GraphError(f"takes {ARITIES[name]} operands, got {len(operands)}")
    if dtype is not None:
        return converted(operands[0], dtype)
    return _where(*operands) if name == "where" else FUNCTIONS[name](*operands)
