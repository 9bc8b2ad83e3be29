"""Triton's source text: fragments with their precedence, literals, and a function's lines and names."""

import builtins
import keyword
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from tilery.ir.expressions import Number, Var
from tilery.support.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32, UINT64, DType
from tilery.support.errors import printable

HELPERS = (
    "fail", "maximum", "minimum", "multiply", "floor_div", "floor_mod", "saturate", "gelu",
    "pick", "dot_by_columns", "argsort", "is_last", "load_once", "atomic_by_cas",
)  # fmt: skip
"""The functions of `helpers`, which cannot be imported without Triton."""
_RESERVED = frozenset({*HELPERS, "tl", "triton", "libdevice", *keyword.kwlist, *vars(builtins)})


class Precedence(IntEnum):
    COMPARISON, BITWISE, SUM, PRODUCT, UNARY, ATOM = range(6)


@dataclass(frozen=True)
class Code:
    """The text of a scalar or a tile."""

    text: str
    dtype: DType
    """Never INDEX, but the int32 or int64 that holds one."""
    axes: frozenset[Var] = frozenset()
    """Those along which it varies. With none it is a scalar; else it has the rank of its step, and broadcasts."""
    precedence: Precedence = Precedence.ATOM
    literal: str | None = None
    """For a constant: a plain number that may replace the text next to an operand of the same dtype."""

    def within(self, precedence: int) -> str:
        """Its text as an operand that must bind at least so tightly."""
        return self.text if self.precedence >= precedence else f"({self.text})"

    @property
    def plain(self) -> str:
        return self.literal or self.text

    def to(self, dtype: DType) -> "Code":
        if dtype is self.dtype:
            return self
        if self.literal and (self.dtype, dtype) == (INT32, INT64):
            return constant(int(self.literal), INT64)
        return Code(f"{self.within(Precedence.ATOM)}.to({type_text(dtype)})", dtype, self.axes)

    def bits_as(self, dtype: DType) -> "Code":
        text = f"{self.within(Precedence.ATOM)}.to({type_text(dtype)}, bitcast=True)"
        return self if dtype is self.dtype else Code(text, dtype, self.axes)


def reinterpreted(value: Code, dtype: DType) -> Code:
    return value.to(dtype) if BOOL in (dtype, value.dtype) else value.bits_as(dtype)


def word_for(dtype: DType) -> DType:
    """The least that atomics work on."""
    return UINT64 if dtype.size == 8 else UINT32


def type_text(dtype: DType) -> str:
    return "tl.int1" if dtype is BOOL else f"tl.{dtype.name}"


def shape_text(sizes: Iterable[int]) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def constant(value: Number, dtype: DType) -> Code:
    """Triton types a plain number by its value, so one is used only where that cannot change a result."""
    if dtype.is_float and value == 0 and math.copysign(1, value) < 0:  # Triton 3.6 drops the sign of a literal
        return Code("tl.full((), 1 << 31, tl.uint32).to(tl.float32, bitcast=True)", FLOAT32).to(dtype)
    if dtype.is_float:
        digits = str(np.float32(value)) if dtype.size <= 4 else repr(value)
        digits = digits if math.isfinite(value) else f'float("{value}")'
        is_plain = value == 0 or not math.isfinite(value) or abs(value) >= 1e-37
        is_plain &= dtype is FLOAT32 and not 3.4e38 < abs(value) < math.inf
    else:
        digits, is_plain = repr(value), dtype in (INT32, INT64) and not 1 << 31 <= value < 1 << 32
    return Code(f"tl.full((), {digits}, {type_text(dtype)})", dtype, literal=digits if is_plain else None)


def axes_of(operands: Iterable[Code]) -> frozenset[Var]:
    return frozenset().union(*(each.axes for each in operands))


def call(function: str, operands: Sequence[Code], dtype: DType, *options: str) -> Code:
    """A plain number stands for an operand only if Triton would give it that very dtype."""
    texts = [each.text if each.dtype is INT64 else each.plain for each in operands]
    return Code(f"{function}({', '.join([*texts, *options])})", dtype, axes_of(operands))


def where(condition: Code, first: Code, second: Code) -> Code:
    left = first.text if first.dtype is INT64 and second.literal else first.plain
    return Code(f"tl.where({condition.text}, {left}, {second.plain})", first.dtype, axes_of([condition, first, second]))


def infix(symbol: str, left: Code, right: Code, dtype: DType) -> Code:
    """Mixed bitwise operators get parentheses, though Python needs none."""
    level = _LEVELS[symbol]
    is_chain = symbol in ("&", "|") and left.precedence == level and _last_operator(left.text) == symbol
    tightness = {Precedence.COMPARISON: (Precedence.SUM,) * 2, Precedence.BITWISE: (Precedence.UNARY,) * 2}
    least = tightness.get(level, (level, level + 1))
    first = left.literal if left.literal and not right.literal else left.text if is_chain else left.within(least[0])
    second = right.literal or right.within(least[1])
    return Code(f"{first} {symbol} {second}", dtype, axes_of([left, right]), level)


def _last_operator(text: str) -> str:
    while (flat := re.sub(r"\([^()]*\)", "x", text)) != text:
        text = flat
    return text.split(" ")[-2]


def conjunction(conditions: Sequence[Code]) -> Code | None:
    result = None
    for condition in conditions:
        result = condition if result is None else infix("&", result, condition, BOOL)
    return result


_LEVELS = {
    **dict.fromkeys(["<", "<=", ">", ">=", "==", "!="], Precedence.COMPARISON),
    **dict.fromkeys(["&", "|", "^", "<<", ">>"], Precedence.BITWISE),
    **dict.fromkeys(["+", "-"], Precedence.SUM),
    **dict.fromkeys(["*", "/", "//", "%"], Precedence.PRODUCT),
}


class Names:
    """Hands out each identifier once. Triton carries a name that is assigned twice out of a loop or a branch."""

    def __init__(self) -> None:
        self._taken, self._uses = set(_RESERVED), Counter[str]()

    def fresh(self, wanted: str) -> str:
        stem = re.sub(r"\W+", "_", wanted[:48], flags=re.ASCII).strip("_") or "value"
        name = stem = stem if stem[0].isalpha() else f"x{stem}"
        while name in self._taken:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._taken.add(name)
        return name


class Lines:
    """The body of one function, as it is being written."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.opening: list[str] = []
        """Lines that go before all others, and so are in scope everywhere."""
        self._lines: list[str] = []
        self._indent = ""

    def add(self, text: str) -> None:
        self._lines.append(self._indent + text)

    def comment(self, text: str) -> None:
        self.add(f"# {printable(text)}")

    def named(self, code: Code, wanted: str) -> Code:
        self.add(f"{(name := self.names.fresh(wanted))} = {code.text}")
        return Code(name, code.dtype, code.axes)

    def held(self, code: Code, wanted: str) -> Code:
        """The same value, in a form that may be repeated."""
        return code if code.text.isidentifier() or code.literal else self.named(code, wanted)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.add(f"{header}:")
        count, outer, self._indent = len(self._lines), self._indent, self._indent + "    "
        yield
        if all(line.lstrip().startswith("#") for line in self._lines[count:]):
            self.add("pass")
        self._indent = outer

    def function(self, name: str, parameters: Sequence[str]) -> str:
        body = [*self.opening, *self._lines]
        body += ["pass"] * all(line.startswith("#") for line in body)
        return "\n".join(["@triton.jit", f"def {name}({', '.join(parameters)}):", *(f"    {line}" for line in body)])


def module_text(functions: Sequence[str]) -> str:
    """The functions, after the imports that they need."""
    code = re.sub(r"#.*", "", text := "\n\n\n".join(functions))
    helpers = [name for name in sorted(HELPERS) if re.search(rf"(?<![\w.]){name}\b", code)]
    imports = ["import triton", "import triton.language as tl"]
    imports += ["from triton.language.extra import libdevice"] * ("libdevice." in code)
    imports += [f"from tilery.codegen.triton.helpers import {', '.join(helpers)}"] * bool(helpers)
    return "\n".join([*imports, "", "", text, ""])
