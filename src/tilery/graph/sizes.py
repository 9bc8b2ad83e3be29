"""Open sizes as users see them: texts such as "N" or "(H+1)//2", and the IR formulas that they stand for.

A formula has Python's syntax: names, whole numbers, + - * // %, min, max, and `where` of a comparison. Any other text
is the name of one symbol, which a formula writes in quotes.
"""

from __future__ import annotations

import ast
import keyword
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from typing_extensions import Self

from tilery.ir import build, linear, visit
from tilery.ir.expressions import FALSE, TRUE, Const, Expr, Op, Size, Sum, Symbol, plain, symbols_in
from tilery.support.dtypes import BOOL, INDEX, INT64
from tilery.support.errors import OpenSizeError
from tilery.support.integer_checks import as_integer

_INFIX = {
    "mul": "*", "floordiv": "//", "mod": "%", "and": "&", "or": "|", "xor": "^",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip
_PRIMITIVES: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.BitAnd: "and",
    ast.BitOr: "or", ast.BitXor: "xor", ast.Lt: "lt", ast.LtE: "le", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip


class SizeArithmetic:
    """Python's operators for an open size. A comparison with a number raises unless it holds for all values or none."""

    formula: Expr

    @classmethod
    def of(cls, formula: Size) -> Self | int:
        raise NotImplementedError

    def _apply(self, primitive: str, left: Any, right: Any) -> Any:
        operands = [each.formula if isinstance(each, SizeArithmetic) else as_integer(each) for each in (left, right)]
        if operands[0] is None or operands[1] is None:
            return NotImplemented
        result = build.op(primitive, operands[0], operands[1])
        if result.dtype is BOOL and result not in (TRUE, FALSE):
            raise OpenSizeError(f"it needs to know whether {formula_text(result)}")
        return result is TRUE if result.dtype is BOOL else self.of(result)

    def __add__(self, other: Any) -> Any:
        return self._apply("add", self, other)

    def __radd__(self, other: Any) -> Any:
        return self._apply("add", other, self)

    def __sub__(self, other: Any) -> Any:
        return self._apply("sub", self, other)

    def __rsub__(self, other: Any) -> Any:
        return self._apply("sub", other, self)

    def __mul__(self, other: Any) -> Any:
        return self._apply("mul", self, other)

    def __rmul__(self, other: Any) -> Any:
        return self._apply("mul", other, self)

    def __floordiv__(self, other: Any) -> Any:
        return self._apply("floordiv", self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._apply("floordiv", other, self)

    def __mod__(self, other: Any) -> Any:
        return self._apply("mod", self, other)

    def __rmod__(self, other: Any) -> Any:
        return self._apply("mod", other, self)

    def __neg__(self) -> Any:
        return self.of(-self.formula)

    def __lt__(self, other: Any) -> Any:
        return self._apply("lt", self, other)

    def __le__(self, other: Any) -> Any:
        return self._apply("le", self, other)

    def __gt__(self, other: Any) -> Any:
        return self._apply("lt", other, self)

    def __ge__(self, other: Any) -> Any:
        return self._apply("le", other, self)


class OpenSize(SizeArithmetic, str):
    """An open size in a shape. It is its own text, so `==` says whether two are known to be equal."""

    def __new__(cls, text: str, formula: Expr | None = None) -> OpenSize:
        size = super().__new__(cls, text)
        size.formula = _formula(str(text)) if formula is None else formula
        return size

    @classmethod
    def of(cls, formula: Size) -> OpenSize | int:
        size = plain(formula)
        return size if isinstance(size, int) else OpenSize(_text_in_a_shape(size), size)

    def __add__(self, other: Any) -> Any:
        return str(self) + other if type(other) is str else super().__add__(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenSize, (str(self),)


Dimension = int | str
"""An entry of a shape. In a TensorType every str is an OpenSize."""

_symbols: dict[str, Symbol] = {}


def symbol_named(name: str) -> Symbol:
    """The one variable that stands for that name in every graph."""
    return _symbols.setdefault(str(name), Symbol(str(name)))


def size_of(dimension: Dimension) -> Size:
    """Converts a dimension to an IR size."""
    if isinstance(dimension, int):
        return dimension
    return dimension.formula if isinstance(dimension, OpenSize) else _formula(dimension)


def dimension_of(size: Size) -> Any:
    """The inverse of `size_of`: an int or an OpenSize, both of which can be calculated with."""
    return OpenSize.of(size)


def smaller(first: Dimension, second: Dimension) -> Any:
    """`min` for sizes that may be open."""
    return dimension_of(build.smaller(size_of(first), size_of(second)))


def larger(first: Dimension, second: Dimension) -> Any:
    """`max` for sizes that may be open."""
    return dimension_of(build.larger(size_of(first), size_of(second)))


def is_symbol(dimension: Dimension) -> bool:
    """Whether it is one symbol, and not a number or a formula."""
    return isinstance(size_of(dimension), Symbol)


def as_open(value: Any) -> Any:
    """An attribute that holds sizes, with an OpenSize for each string in it."""
    if isinstance(value, tuple | list):
        return tuple(map(as_open, value))
    return OpenSize(value) if type(value) is str else value


def open_sizes(value: Any) -> Iterator[OpenSize]:
    """The open sizes in an attribute or a shape, at any depth."""
    if isinstance(value, OpenSize):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from open_sizes(member)


def substituted(value: Any, sizes: Mapping[str, Dimension]) -> Any:
    """An attribute or a shape with other sizes in place of some symbols. `sizes` may also have whole formulas."""
    if isinstance(value, OpenSize):
        if value in sizes:
            return sizes[value]
        known = [symbol for symbol in symbols_in(value.formula) if symbol.name in sizes]
        rewrite = visit.substitution({symbol: build.index(size_of(sizes[symbol.name])) for symbol in known})
        return dimension_of(rewrite(value.formula)) if known else value
    if isinstance(value, Mapping):
        return {key: substituted(member, sizes) for key, member in value.items()}
    return tuple(substituted(member, sizes) for member in value) if isinstance(value, tuple | list) else value


@lru_cache(4096)
def formula_text(formula: Expr) -> str:
    """A size or a condition as text. Terms are sorted by their own texts, so it is the same in every process."""
    if isinstance(formula, Symbol):
        is_name = formula.name.isidentifier() and formula.name.isascii() and not keyword.iskeyword(formula.name)
        return formula.name if is_name else repr(formula.name)
    if isinstance(formula, Const):
        return repr(formula.value)
    if isinstance(formula, Sum):
        return _sum_text(formula)
    assert isinstance(formula, Op)
    if formula.name == "mul":
        return "*".join(sorted(map(_operand_text, _factors(formula))))
    if formula.name not in _INFIX:
        name = "where" if formula.name == "select" else formula.name
        return f"{name}({','.join(map(formula_text, formula.operands))})"
    if formula.dtype is BOOL:
        text = _operand_text if formula.operands[0].dtype is BOOL else formula_text
        return f" {_INFIX[formula.name]} ".join(map(text, formula.operands))
    return _INFIX[formula.name].join(map(_operand_text, formula.operands))


def _text_in_a_shape(formula: Expr) -> str:
    """A lone symbol needs no quotes, unless its name would be read as a formula."""
    return formula.name if isinstance(formula, Symbol) and _formula(formula.name) is formula else formula_text(formula)


def _sum_text(total: Sum) -> str:
    terms, constant = linear.terms_of(total)
    parts = []
    for term, factor in terms:
        # A minus sign in front binds tighter than a division after it.
        text = formula_text(term) if factor == 1 or len(_factors(term)) > 1 else _operand_text(term)
        parts.append((factor < 0, text + f"*{abs(factor)}" * (abs(factor) != 1)))
    signed = "".join("+-"[is_negative] + text for is_negative, text in sorted(parts))
    return signed.removeprefix("+") + f"{constant:+}" * bool(constant)


def _factors(formula: Expr) -> list[Expr]:
    if isinstance(formula, Op) and formula.name == "mul":
        return [factor for operand in formula.operands for factor in _factors(operand)]
    return [formula]


def _operand_text(formula: Expr) -> str:
    is_compound = isinstance(formula, Sum) or (isinstance(formula, Op) and formula.name in _INFIX)
    return f"({formula_text(formula)})" if is_compound else formula_text(formula)


@lru_cache(4096)
def _formula(text: str) -> Expr:
    """What a text stands for. One that is no formula of symbols is the name of a symbol."""
    if not text.isidentifier():
        try:
            formula = _parsed(ast.parse(text, mode="eval").body)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return symbol_named(text)
        # Sizes are looked up by their text, so "(N)" or "N " must not be a second text for the symbol N.
        if (
            formula.dtype is INDEX
            and formula.reads
            and (not isinstance(formula, Symbol) or _needs_quotes(formula, text))
        ):
            return formula
    return symbol_named(text)


def _needs_quotes(symbol: Symbol, text: str) -> bool:
    """Whether the text is the symbol's name in quotes, and without them would be a formula."""
    return text == repr(symbol.name) and _formula(symbol.name) is not symbol


def _parsed(tree: ast.expr) -> Expr:
    match tree:
        case ast.Name(name) | ast.Constant(str(name)):
            return symbol_named(name)
        case ast.Constant(bool(truth)):
            return TRUE if truth else FALSE
        case ast.Constant(int(number)) if number <= INT64.highest:
            return build.index(int(number))
        case ast.UnaryOp(ast.USub(), operand):
            return _checked(Expr.__neg__, [operand], INDEX)
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]) if type(operator) in _PRIMITIVES:
            primitive = _PRIMITIVES[type(operator)]
            dtype = BOOL if primitive in ("and", "or", "xor") else INDEX
            return _checked(lambda a, b: build.op(primitive, a, b), [left, right], dtype)
        case ast.Call(ast.Name("min" | "max" as function), [_, _] as operands, []):
            return _checked(lambda a, b: build.op(function, a, b), operands, INDEX)
        case ast.Call(ast.Name("where"), [condition, *operands], []) if len(operands) == 2:
            test = _checked(lambda each: each, [condition], BOOL)
            return _checked(lambda a, b: build.select(test, a, b), operands, INDEX)
    raise ValueError("not a formula")


def _checked(make: Callable[..., Expr], trees: list[ast.expr], dtype: object) -> Expr:
    operands = list(map(_parsed, trees))
    if any(operand.dtype is not dtype for operand in operands):
        raise ValueError("a comparison and a size are mixed up")
    return make(*operands)
