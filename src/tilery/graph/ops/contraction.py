"""Tensor contractions, which are sums of products: matmul and einsum."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import combinations
from operator import mul
from string import ascii_letters
from typing import Any

from tilery.graph.builder import Value, apply
from tilery.graph.expansion import ExpandingOperator
from tilery.graph.operator import Operator, register
from tilery.graph.ops import checks
from tilery.graph.ops.checks import shape_text
from tilery.graph.ops.movement import reshape
from tilery.graph.ops.products import Product
from tilery.graph.sizes import dimension_of
from tilery.graph.types import buffer_for
from tilery.ir.build import cast, reindex
from tilery.ir.compute.definition import Axis, Compute, Reducer, axes_over, dot_product, volume
from tilery.ir.expressions import Buffer, Expr, Size
from tilery.ir.hints import estimate
from tilery.support.dtypes import BOOL, FLOAT32, INT32, promote
from tilery.support.errors import GraphError, brief

MAX_EINSUM_OPERANDS = 16
MAX_EINSUM_AXES = 32
_MIN_SPEEDUP = 2
"""An einsum is split into pairwise contractions only if that saves this factor of work, as it adds intermediates."""


def contraction(axes: Sequence[Axis], factors: Sequence[Expr], words: bool = False) -> Compute:
    """Sums the product of the factors. Narrow floats accumulate in float32, and 8-bit integers in int32.

    With `words` the two factors are as `words.py` makes them.
    """
    if words:
        if {factor.dtype for factor in factors} not in ({INT32}, {FLOAT32}):
            raise GraphError("words are both int32 or both float32")
        return Compute.of(axes, dot_product(*factors), Reducer.SUM)
    dtype = reduce(promote, [factor.dtype for factor in factors])
    if dtype is BOOL:
        raise GraphError("is not defined for bool; cast its operands first")
    if all(factor.dtype.size == 1 for factor in factors) and (len(factors) > 1 or any(axis.reduces for axis in axes)):
        dtype = INT32
    product = reduce(Expr.__mul__, [cast(factor, dtype.arithmetic) for factor in factors])
    return Compute.of(axes, product, Reducer.SUM, lambda total: cast(total, dtype))


@register("matmul")
def _matmul(words: Any = False) -> Operator:
    def define(a: Buffer, b: Buffer) -> Compute:
        if not a.shape or not b.shape or checks.differ(a.shape[-1], b.shape[-2:][0]):
            raise GraphError(
                f"the first operand's columns must equal the second's rows, got {shape_text(a)} and {shape_text(b)}"
            )
        sizes = checks.broadcast([a.shape[:-2], b.shape[:-2]], [a, b])
        batch = axes_over(sizes, ["b"] if len(sizes) == 1 else [f"b{position}" for position in range(len(sizes))])
        i = [Axis("i", a.shape[-2])] if len(a.shape) > 1 else []
        j = [Axis("j", b.shape[-1])] if len(b.shape) > 1 else []
        k = Axis("k", checks.simplest(a.shape[-1], b.shape[-2:][0]), reduces=True)
        left = a[(*checks.broadcast_indices(batch, a.shape[:-2]), *i, k)]
        right = b[(*checks.broadcast_indices(batch, b.shape[:-2]), k, *j)]
        return contraction([*batch, *i, *j, k], [left, right], bool(words))

    return Product("matmul", {"words": True} if words else {}, define)


@register("flat_matmul")
def _flat_matmul() -> Operator:
    """XTC's matmul, which sums over all of a's axes but the first, and all of b's but the last."""

    def define(a: Buffer, b: Buffer) -> Compute:
        depth, other_depth = (reduce(mul, sizes, 1) for sizes in (a.shape[1:], b.shape[:-1]))
        if min(len(a.shape), len(b.shape)) < 2 or checks.differ(depth, other_depth):
            raise GraphError(f"the operands must flatten to [i, k] and [k, j], got {shape_text(a)} and {shape_text(b)}")
        i, j, k = Axis("i", a.shape[0]), Axis("j", b.shape[-1]), Axis("k", depth, reduces=True)
        left, right = a[(i, *reindex([k], [depth], a.shape[1:]))], b[(*reindex([k], [depth], b.shape[:-1]), j)]
        return contraction([i, j, k], [left, right])

    return Operator("flat_matmul", {}, define)


def flattening_matmul(operands: Sequence[Any]) -> str:
    """The name of the operator that is XTC's matmul for these operands. For two matrices it is the usual one."""
    are_matrices = all(isinstance(each, Value) and each.type.ndim == 2 for each in operands)
    return "matmul" if are_matrices else "flat_matmul"


def matmul(a: Any, b: Any, name: str | None = None) -> Value:
    """The matrix product, with NumPy's rules for vectors and batches."""
    return apply("matmul", [a, b], {}, name)


_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"


@register("einsum")
def _einsum(spec: Any) -> Operator:
    compact = spec.replace(" ", "") if isinstance(spec, str) else None
    if compact is None or not re.fullmatch(rf"{_TERM}(,{_TERM}){{0,{MAX_EINSUM_OPERANDS - 1}}}(->{_TERM})?", compact):
        raise GraphError(
            f"expected subscripts such as 'ik,kj->ij', for up to {MAX_EINSUM_OPERANDS} operands; got {brief(spec)}"
        )
    left, arrow, right = compact.partition("->")
    terms = left.split(",")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in set(left) if letter.isalpha() and left.count(letter) == 1))

    def define(*inputs: Buffer) -> Compute:
        if len(inputs) != len(terms):
            raise GraphError(f"{compact!r} names {len(terms)} operands, got {len(inputs)}")
        ellipsis_ranks = [_ellipsis_rank(term, x) for term, x in zip(terms, inputs, strict=True)]
        batch = [f"b{position}" for position in range(max(ellipsis_ranks))]
        labels = [_labels(term, batch[len(batch) - spare :]) for term, spare in zip(terms, ellipsis_ranks, strict=True)]
        seen: dict[str, list[Size]] = {}
        for x, names in zip(inputs, labels, strict=True):
            for label, size in zip(names, x.shape, strict=True):
                seen.setdefault(label, []).append(size)
        kept = _labels(right, batch)
        if len(set(kept)) < len(kept) or not set(batch) <= set(kept) <= set(seen) or len(seen) > MAX_EINSUM_AXES:
            raise GraphError(
                f"the output of {compact!r} must name distinct subscripts of the operands, and their '...'; "
                f"there may be {MAX_EINSUM_AXES} in all"
            )
        extents = {label: checks.broadcast([[size] for size in sizes], inputs)[0] for label, sizes in seen.items()}
        axes = {
            label: Axis(label, extents[label], reduces=label not in kept) for label in dict.fromkeys([*kept, *seen])
        }
        reads = [
            x[checks.broadcast_indices([axes[label] for label in names], x.shape)]
            for x, names in zip(inputs, labels, strict=True)
        ]
        if len(reads) == 1 and len(kept) == len(axes):
            return Compute.of(list(axes.values()), reads[0])
        return contraction(list(axes.values()), reads)

    return (_ChainedEinsum if len(terms) > 2 else Operator)("einsum", {"spec": compact}, define)


class _ChainedEinsum(ExpandingOperator):
    """An einsum of three or more operands, which expands into pairwise contractions.

    As one loop nest "ij,jk,kl->il" takes n⁴ multiplications, and as two matrix products 2n³.
    """

    def steps(self, *operands: Value) -> Value | None:
        buffers = [buffer_for(each.name, each.type) for each in operands]
        compute = self.define(buffers)
        if not compute.reduction_axes or volume(compute.axes) == 0:
            return None
        letters: dict[Expr, str] = {
            axis: ascii_letters[place] for place, axis in enumerate(compute.axes) if axis.extent != 1
        }
        extents = {letters[axis]: axis.extent for axis in compute.axes if axis in letters}
        sizes = {letter: estimate(extent) for letter, extent in extents.items()}
        kept = "".join(letters.get(axis, "") for axis in compute.parallel_axes)
        terms = ["".join(letters.get(index, "") for index in compute.loads_of(buffer)[0].indices) for buffer in buffers]
        order, cost = _greedy_contraction_path(terms, kept, sizes)
        if _MIN_SPEEDUP * cost > math.prod(sizes.values()):
            return None
        parts = [
            apply(
                "cast",
                [reshape(x, [dimension_of(extents[letter]) for letter in term])],
                {"dtype": compute.value.dtype},
                None,
            )
            for x, term in zip(operands, terms, strict=True)
        ]
        for first, second, term in order:
            parts.append(einsum(f"{terms[first]},{terms[second]}->{term}", parts[first], parts[second]))
            terms.append(term)
        return apply(
            "cast", [reshape(parts[-1], list(map(dimension_of, compute.shape)))], {"dtype": compute.dtype}, None
        )


def _greedy_contraction_path(
    terms: Sequence[str], kept: str, sizes: Mapping[str, int]
) -> tuple[list[tuple[int, int, str]], int]:
    """Chooses an order of pairwise contractions, always the cheapest next. Returns them and their total cost.

    Each is the numbers of its two operands and the subscripts of its result, which takes the next free number.
    """
    left, total = dict(enumerate(terms)), 0
    order: list[tuple[int, int, str]] = []

    def cost(pair: tuple[int, int]) -> int:
        return math.prod(sizes[letter] for letter in {*left[pair[0]], *left[pair[1]]})

    while len(left) > 1:
        first, second = pair = min(combinations(left, 2), key=cost)
        total += cost(pair)
        own, needed = dict.fromkeys(left.pop(first) + left.pop(second)), kept + "".join(left.values())
        term = "".join(letter for letter in own if letter in needed) if left else kept
        left[len(terms) + len(order)] = term
        order.append((first, second, term))
    return order, total


def _ellipsis_rank(term: str, x: Buffer) -> int:
    """How many of the operand's axes the "..." in its subscripts stands for."""
    spare = len(x.shape) - len(term.replace("...", ""))
    if spare < 0 or (spare and "..." not in term):
        raise GraphError(f"the subscripts {term!r} do not fit an operand of shape {shape_text(x)}")
    return spare


def _labels(term: str, batch: Sequence[str]) -> list[str]:
    before, dots, after = term.partition("...")
    return [*before, *(batch if dots else ()), *after]


def einsum(spec: str, *xs: Any, name: str | None = None) -> Value:
    """NumPy's einsum. The subscripts name its loops. Unless it is scheduled, it contracts two operands at a time."""
    return apply("einsum", xs, {"spec": spec}, name)
