"""An operator's definition as a tensor expression, in the manner of Halide and TVM.

output[parallel axes] = epilogue(reducer over the reduction axes of value)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from tilery.ir import build, visit
from tilery.ir.expressions import TRUE, Buffer, Expr, Load, Op, Size, Var, plain, product, symbols_in
from tilery.support.dtypes import FLOAT32, MAX_ELEMENTS, UINT32, DType
from tilery.support.forks import cached_property

Reader = Callable[[tuple[Expr, ...]], Expr]
"""Returns the expression for a tensor's element at some indices."""


class Axis(Var):
    """One dimension of an operator's iteration space, and the variable that runs over it."""

    __slots__ = ("extent", "reduces")

    def __init__(self, name: str, extent: Size, *, reduces: bool = False) -> None:
        super().__init__(name, low=0, high=max(0, min(build.index(extent).high, MAX_ELEMENTS) - 1))
        self.extent = self.limit = plain(extent)
        self.reduces = reduces


def axis_names(count: int) -> list[str]:
    """Default names for axes: i, j, k and so on."""
    letters = "ijklmnopqrstuvwxyzabcdefgh"
    return [letters[position % 26] * (position // 26 + 1) for position in range(count)]


def axes_over(shape: Sequence[Size], names: Sequence[str] | None = None) -> tuple[Axis, ...]:
    return tuple(Axis(name, size) for name, size in zip(names or axis_names(len(shape)), shape, strict=True))


def bfloat16_pair(low: Expr, high: Expr) -> Expr:
    """A float32 *word* whose halves are these two bfloat16 numbers."""
    return build.op("pair", build.cast(low, FLOAT32), build.cast(high, FLOAT32))


def dot_product(left: Expr, right: Expr) -> Expr:
    """The dot product of two words: int32 ones hold four unsigned and four signed bytes, and float32 ones pairs."""
    return build.op("dot2" if left.dtype.is_float else "dot4", left, right, 0)


def factors_in_words(left: Expr, right: Expr) -> list[tuple[Expr, Expr]]:
    """The pairs of numbers whose products add up to the dot product of two words."""
    if not left.dtype.is_float:
        return [(left >> shift & 0xFF, right << 24 - shift >> 24) for shift in range(0, 32, 8)]
    a, b = build.bitcast(left, UINT32), build.bitcast(right, UINT32)
    halves = (a & 0xFFFF0000, b & 0xFFFF0000), (a << 16, b << 16)
    return [(build.bitcast(first, FLOAT32), build.bitcast(second, FLOAT32)) for first, second in halves]


def is_dot_product(value: Expr) -> bool:
    return isinstance(value, Op) and value.name in ("dot2", "dot4") and value is dot_product(*value.operands[:2])


class Reducer(Enum):
    """How a reduction combines its terms. A member's value is the primitive that joins two partial results."""

    SUM = "add"
    PRODUCT = "mul"
    MAX = "max"
    MIN = "min"

    def identity(self, dtype: DType) -> Expr:
        values = {Reducer.SUM: 0, Reducer.PRODUCT: 1, Reducer.MAX: dtype.lowest, Reducer.MIN: dtype.highest}
        return build.const(values[self], dtype)

    def combine(self, partial: Expr, value: Expr) -> Expr:
        """Adds one term to a partial result. A float sum of products uses a fused multiply-add."""
        if self is Reducer.SUM and value.dtype.is_float and isinstance(value, Op) and value.name == "mul":
            return build.op("fma", *value.operands, partial)
        if self is Reducer.SUM and isinstance(value, Op) and is_dot_product(value):
            return build.op(value.name, *value.operands[:2], partial)
        return build.op(self.value, partial, value)


@dataclass(frozen=True, eq=False)
class Compute:
    """One operator's definition. Its parallel axes run over the output's elements in row-major order."""

    shape: tuple[Size, ...]
    axes: tuple[Axis, ...]
    value: Expr
    reducer: Reducer | None
    result: Var
    """The variable that stands for the reduced value in the epilogue."""
    epilogue: Expr

    @staticmethod
    def of(
        axes: Sequence[Axis],
        value: Expr,
        reducer: Reducer | None = None,
        epilogue: Callable[[Expr], Expr] = lambda result: result,
    ) -> Compute:
        result = Var("result", value.dtype)
        shape = tuple(axis.extent for axis in axes if not axis.reduces)
        reduces = any(axis.reduces for axis in axes)
        return Compute(shape, tuple(axes), value, reducer if reduces else None, result, epilogue(result))

    @staticmethod
    def reading(buffer: Buffer) -> Compute:
        """The computation that copies a buffer."""
        axes = axes_over(buffer.shape)
        return Compute.of(axes, buffer[axes])

    @property
    def dtype(self) -> DType:
        return self.epilogue.dtype

    @property
    def parallel_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if not axis.reduces)

    @property
    def reduction_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis.reduces)

    @property
    def output_indices(self) -> tuple[Expr, ...]:
        return build.reindex(self.parallel_axes, extents(self.parallel_axes), self.shape)

    @cached_property
    def loads(self) -> list[Load]:
        return visit.loads(self.value, self.epilogue)

    @property
    def buffers(self) -> list[Buffer]:
        """The buffers that it reads, in an order that is the same in every process."""
        return list(dict.fromkeys(load.buffer for load in self.loads))

    @property
    def has_symbols(self) -> bool:
        return bool(symbols_in(self.value, self.epilogue, *extents(self.axes)))

    @property
    def is_float_sum(self) -> bool:
        """Whether it sums floats, so that its rounding error depends on how the terms are grouped."""
        return self.reducer is Reducer.SUM and self.value.dtype.is_float

    @property
    def reduces_nothing(self) -> bool:
        """Whether a reduction axis has extent 0."""
        return any(axis.extent == 0 for axis in self.reduction_axes)

    def loads_of(self, buffer: Buffer) -> list[Load]:
        return [load for load in self.loads if load.buffer is buffer]

    def finished(self, reduced: Expr) -> Expr:
        """The epilogue applied to a reduced value."""
        return reduced if self.epilogue is self.result else visit.substitution({self.result: reduced})(self.epilogue)

    def rewritten(self, rewrite: visit.Rewrite) -> Compute:
        value, epilogue = rewrite(self.value), rewrite(self.epilogue)
        if value is self.value and epilogue is self.epilogue:
            return self
        return Compute(self.shape, self.axes, value, self.reducer, self.result, epilogue)

    def placed_at(self, indices: Sequence[Expr]) -> visit.Rewrite:
        """The rewrite that replaces the parallel axes by their values at one element of the output."""
        positions = build.reindex(indices, self.shape, extents(self.parallel_axes))
        return visit.substitution(dict(zip(self.parallel_axes, positions, strict=True)))

    def element(self, indices: tuple[Expr, ...]) -> Expr:
        """The expression for one element of the output. The computation must have no reduction."""
        assert self.reducer is None
        if (buffer := self._identity_source) is not None:
            return build.load(buffer, indices)
        return self.placed_at(indices)(self.finished(self.value))

    @property
    def _identity_source(self) -> Buffer | None:
        """The buffer that it merely copies, if any. Most sources of a kernel are such, and need no rewriting."""
        load = self.value
        if not isinstance(load, Load) or self.epilogue is not self.result or load.mask is not TRUE:
            return None
        is_whole = load.indices == self.axes and load.buffer.shape == self.shape == extents(self.axes)
        return load.buffer if is_whole else None

    def of_nothing(self, kept: Sequence[Axis]) -> Compute:
        """The result of an empty reduction: the reducer's identity, over the axes that are `kept`."""
        assert self.reducer is not None
        return replace(self, axes=tuple(kept), value=self.reducer.identity(self.value.dtype), reducer=None)

    def collapsed(self, merged: Sequence[Axis]) -> Compute:
        """The computation with several adjacent axes merged into one, which is named after the first."""
        if not merged:
            return replace(self, axes=(Axis("i", 1),))
        axis = Axis(merged[0].name, volume(merged), reduces=merged[0].reduces)
        values: dict[Var, Expr] = dict(zip(merged, build.unravel(axis, extents(merged)), strict=True))
        axes = tuple(axis if old is merged[0] else old for old in self.axes if old not in merged[1:])
        return replace(self.rewritten(visit.substitution(values)), axes=axes)


def extents(axes: Sequence[Axis]) -> tuple[Size, ...]:
    return tuple(axis.extent for axis in axes)


def volume(axes: Sequence[Axis]) -> Size:
    return product(extents(axes))


def inlining(readers: Mapping[Buffer, Reader]) -> visit.Rewrite:
    """The rewrite that inlines producers: it replaces loads of some buffers by what their readers return."""

    def rule(node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer in readers:
            return guarded(readers[node.buffer](node.indices), node.mask)
        return node

    return visit.Rewriter(rule, about=readers)


def guarded(value: Expr, mask: Expr) -> Expr:
    """`value` with the semantics of a masked load: 0, and no access to memory, where the mask is false."""
    return value if mask is TRUE else build.or_else(visit.masked(value, mask), mask, build.const(0, value.dtype))
