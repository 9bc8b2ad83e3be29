"""Prints IR expressions as Triton's. An index gets 32 bits where its bounds allow, and 64 elsewhere."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from tilery.codegen.triton.legalise import legaliser
from tilery.codegen.triton.syntax import Code, Lines, Precedence, call, constant, infix, type_text, where
from tilery.ir import visit
from tilery.ir.expressions import TRUE, Const, Expr, Load, Op, Sum, Symbol, Var
from tilery.ir.semantics import COMPARISONS
from tilery.support.dtypes import BOOL, FLOAT32, INDEX, INT32, INT64, DType, integer_like

LIBDEVICE = ("exp", "tanh", "tan", "sinh", "cosh", "pow", "fmod")
"""Taken from the vendor's library. Triton's own `exp` loses digits as its argument grows."""

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "//", "remainder": "%"},
    **{"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}
_MIRRORED = {"<": ">", "<=": ">="}
_NO_LARGER = frozenset({"min", "max", "select", "floordiv", "mod", *COMPARISONS})
"""The operations on indices whose result needs no more bits than their operands."""
_LONGEST_TEXT = 80


def fits_int32(index: Expr) -> bool:
    return INT32.lowest <= index.low and index.high <= INT32.highest


def held_as(value: Expr) -> DType:
    """The dtype of a variable that may take any value that this expression can."""
    return value.dtype if value.dtype is not INDEX else INT32 if fits_int32(value) else INT64


class ValuePrinter:
    """Prints the expressions of one step. A subexpression that is shared or long gets a line of its own."""

    def __init__(
        self, lines: Lines, variables: Callable[[Var], Code], known: Mapping[Expr, Code] | None = None
    ) -> None:
        self.lines, self._variable = lines, variables
        self._codes: dict[Expr, Code] = dict(known or {})
        self._legal = legaliser()

    def codes(self, *roots: Expr, adds_lines: bool = True) -> list[Code]:
        legal, order, uses = list(map(self._legal, roots)), list[Expr](), Counter[Expr]()
        pending = [(root, False) for root in reversed(legal)]
        while pending:
            node, is_ready = pending.pop()
            uses[node] += not is_ready
            if is_ready:
                order.append(node)
            elif uses[node] == 1 and node not in self._codes:
                pending += [(node, True), *((operand, False) for operand in reversed(self.operands_of(node)))]
        for node in order:
            code = self._code(node, [self._codes[operand] for operand in self.operands_of(node)])
            is_long = len(code.text) > _LONGEST_TEXT and node not in legal
            if (uses[node] > 1 or is_long) and node.operands and adds_lines:
                code = self.lines.held(code, _name_for(node))
            self._codes[node] = code
        return [self._codes[root] for root in legal]

    def code(self, root: Expr) -> Code:
        return self.codes(root)[0]

    def inline(self, root: Expr) -> Code:
        """As one expression, for a loop's condition."""
        return self.codes(root, adds_lines=False)[0]

    def operands_of(self, node: Expr) -> Sequence[Expr]:
        """What is printed before the node. A subclass that knows memory overrides it for loads."""
        return node.operands

    def load(self, node: Expr, operands: Sequence[Code]) -> Code | None:
        """The node's text if it is a load, for a subclass."""
        return None

    def _code(self, node: Expr, operands: Sequence[Code]) -> Code:
        if (loaded := self.load(node, operands)) is not None:
            return loaded
        match node:
            case Const():
                return constant(node.value, held_as(node))
            case Var():
                return self._variable(node)
            case Sum():
                return _sum(node, operands)
        assert isinstance(node, Op), node
        if node.name in ("cast", "bitcast"):
            return _conversion(node, operands[0])
        if node.operands[-1].dtype is INDEX:
            operands = _in_one_width(node, operands)
        return _operation(node, operands)


def _name_for(node: Expr) -> str:
    if isinstance(node, Load):
        return "loaded"
    return "mask" if node.dtype is BOOL else "index" if node.dtype is INDEX else "value"


def _sum(node: Sum, operands: Sequence[Code]) -> Code:
    """In 32 bits a partial sum may wrap, which leaves the total right."""
    is_wide = not fits_int32(node) or any(
        abs(number) > INT32.highest for number in (node.constant, *dict(node.terms).values())
    )
    terms = sorted(zip(node.terms, operands, strict=True), key=lambda pair: pair[0][1] < 0)
    starts_with_constant = terms[0][0][1] < 0 < node.constant
    total = constant(node.constant, INT64 if is_wide else INT32) if starts_with_constant else None
    for place, ((term, factor), code) in enumerate(terms):
        if is_wide and (place == 0 or not fits_int32(term * factor) or abs(factor) > INT32.highest):
            code = code.to(INT64)
        if (scale := factor if total is None else abs(factor)) != 1:
            code = infix("*", code, constant(scale, code.dtype), code.dtype)
        total = code if total is None else infix("+" if factor > 0 else "-", total, code, _wider(total, code))
    assert total is not None
    if node.constant == 0 or starts_with_constant:
        return total
    size = node.constant if node.constant == total.dtype.lowest else abs(node.constant)
    return infix("+" if size == node.constant else "-", total, constant(size, total.dtype), total.dtype)


def _wider(*operands: Code) -> DType:
    return INT64 if any(each.dtype is INT64 for each in operands) else INT32


def _in_one_width(node: Op, operands: Sequence[Code]) -> list[Code]:
    """Triton widens the narrower operand of an operator itself, unless the wider one is a plain number."""
    indices = operands[node.name == "select" :]
    is_wide = _wider(*indices) is INT64 or not (node.name in _NO_LARGER or fits_int32(node))
    is_implied = node.name in _INFIX and any(each.dtype is INT64 and not each.literal for each in indices)
    widened = [each.to(INT64) if is_wide and not is_implied else each for each in indices]
    return [*operands[: node.name == "select"], *widened]


def _conversion(node: Op, value: Code) -> Code:
    dtype = node.dtype
    if dtype is INDEX:
        dtype = INT32 if not value.dtype.is_float and value.dtype.highest <= INT32.highest else INT64
    if node.name == "bitcast":
        return (value.to(INT64) if node.operands[0].dtype is INDEX else value).bits_as(dtype)
    if value.dtype.is_float and not dtype.is_float:
        return call("saturate", [value], dtype, type_text(dtype))
    return value.to(dtype)


def _operation(node: Op, operands: Sequence[Code]) -> Code:
    name = node.name
    dtype = _wider(*operands) if node.dtype is INDEX else node.dtype
    if name == "select":
        return where(*operands)
    if name in ("floordiv", "mod"):
        if _is_plain_division(*node.operands):
            return infix("//" if name == "floordiv" else "%", operands[0], operands[1], dtype)
        texts = [Code(each.text, each.dtype, each.axes) for each in operands]
        unsigned = type_text(integer_like(dtype, signed=False))
        return call("floor_div" if name == "floordiv" else "floor_mod", texts, dtype, unsigned)
    if name in ("div", "sqrt") and dtype is FLOAT32:  # the usual forms are approximate
        return call(f"tl.{name}_rn", operands, dtype)
    if name == "xor" and node.operands[1] is TRUE:
        return Code(f"~{operands[0].within(Precedence.ATOM)}", dtype, operands[0].axes, Precedence.UNARY)
    if (symbol := _INFIX.get(name)) is not None:
        left, right = operands
        is_mirrored = symbol in _MIRRORED and isinstance(node.operands[0], Const)
        return infix(_MIRRORED[symbol], right, left, dtype) if is_mirrored else infix(symbol, left, right, dtype)
    if name == "neg":
        return Code(f"-{operands[0].within(Precedence.ATOM)}", dtype, operands[0].axes, Precedence.UNARY)
    if name in ("min", "max"):
        if dtype is INT64 and operands[1].literal and not operands[0].literal:  # the first decides the dtype
            operands = [operands[0], Code(operands[1].literal, INT32)]
        return call(("" if dtype.is_float else "tl.") + f"{name}imum", operands, dtype)
    if name in LIBDEVICE:
        return call(f"libdevice.{name}", [Code(each.text, each.dtype, each.axes) for each in operands], dtype)
    return call("gelu" if name == "gelu" else f"tl.{name}", operands, dtype)


def _is_plain_division(dividend: Expr, divisor: Expr) -> bool:
    """Whether truncating is flooring. An open size that divides an axis is not 0, or there would be no element."""
    is_size = all(isinstance(each, Symbol) for each in divisor.reads)
    is_of_sizes = all(isinstance(each, Symbol) for each in dividend.reads)
    return _is_natural(dividend) and (divisor.low > 0 or (is_size and not is_of_sizes and _is_natural(divisor)))


def _is_natural(value: Expr) -> bool:
    if value.low >= 0 or value.depth > visit.SAFE_DEPTH:
        return value.low >= 0
    if isinstance(value, Sum):
        return value.constant >= 0 and all(factor > 0 and _is_natural(term) for term, factor in value.terms)
    is_closed = (
        isinstance(value, Op) and value.dtype is INDEX and value.name in ("floordiv", "mod", "mul", "min", "max")
    )
    return is_closed and all(map(_is_natural, value.operands))
