"""Access-pattern analysis of a computation: strides, sliding windows, vector width and arithmetic cost."""

from collections.abc import Collection

from tilery.ir import linear, polynomial, visit
from tilery.ir.compute.definition import Axis
from tilery.ir.expressions import Expr, Load, Op, Size, Symbol, plain, static
from tilery.ir.hints import estimate
from tilery.ir.semantics import TRANSCENDENTALS
from tilery.support.dtypes import INDEX
from tilery.support.target import Target


def stride(offset: Expr, axis: Axis) -> int | None:
    """How much an offset grows for each step along an axis, by `estimate` if that is open; None if it is not affine."""
    step = exact_stride(offset, axis)
    return None if step is None else estimate(step)


def exact_stride(offset: Expr, axis: Axis) -> Size | None:
    if polynomial.has_symbols(offset):
        is_linear = all(atom is axis for atom in polynomial.atoms(offset) if axis in atom.reads)
        return plain(polynomial.coefficient(offset, axis)) if is_linear else None
    varying = [(term, factor) for term, factor in linear.terms_of(offset)[0] if axis in term.reads]
    if not varying:
        return 0
    return varying[0][1] if len(varying) == 1 and varying[0][0] is axis else None


def strides(value: Expr, axis: Axis) -> set[int | None]:
    """The strides along an axis of those loads in `value` that depend on it."""
    return {stride(load.offset, axis) for load in visit.loads(value)} - {0}


def slides(load: Load, axes: Collection[Axis]) -> bool:
    """Whether the load is a sliding window: one index adds several of the axes, as a convolution's h + r does."""
    return any(len(index.reads.intersection(axes)) > 1 for index in load.indices)


def is_affine(index: Expr) -> bool:
    """Whether an index is a linear combination of axes plus a constant. Open sizes count as constants."""
    return all(isinstance(atom, Axis) for atom in polynomial.atoms(index))


def same_offset(first: Expr, second: Expr) -> bool:
    if first is second:
        return True
    gap = first - second
    return gap.low == gap.high == 0


def period(value: Expr, axis: Axis) -> int:
    """How many expressions the value alternates between along the axis, by selecting on `axis % period`."""
    conditions = [
        node.operands[0] for node in visit.subexpressions(value) if isinstance(node, Op) and node.name == "select"
    ]
    tested = set(visit.subexpressions(*conditions))
    fitting = (each for each in (2, 3, 4) if isinstance(axis.extent, int) and axis.extent % each == 0)
    return next((each for each in fitting if axis.extent > each and axis % each in tested), 1)


def phases(axis: Axis, count: int) -> tuple[Axis, list[visit.Rewrite]]:
    """An axis over groups of `count` elements, and for each place in a group the substitution that selects it."""
    group = Axis(axis.name, static(axis.extent) // count)
    return group, [visit.substitution({axis: group * count + phase}) for phase in range(count)]


def arithmetic_cost(value: Expr) -> int:
    """Estimates the instructions that `value` takes, not counting loads, conversions and padding."""
    names = [node.name for node in visit.subexpressions(value) if isinstance(node, Op) and node.reads - _indices(node)]
    return sum(_COSTS.get(name, 1) for name in names)


def vector_lanes(value: Expr, target: Target) -> int:
    """The vectorisation factor: how many of the widest dtype in `value` fill a vector register."""
    return min((target.lanes(node.dtype) for node in visit.subexpressions(value) if node.dtype is not INDEX), default=1)


def interleaving(value: Expr) -> int:
    """The interleave count: how many vectors to compute side by side, to hide the latency of a long chain.

    That is a polynomial, or a requantisation, which rounds through a float's bits.
    """
    names = {node.name for node in visit.subexpressions(value) if isinstance(node, Op)}
    return 4 if names & {*TRANSCENDENTALS, "bitcast"} and arithmetic_cost(value) < 256 else 1


def _indices(node: Expr) -> set[Axis | Symbol]:
    return {source for source in node.reads if isinstance(source, Axis | Symbol)}


_COSTS = dict.fromkeys([*TRANSCENDENTALS, "pow", "fmod"], 25)
_COSTS |= {"cast": 0, "select": 0, "pair": 0, "exp": 20, "erf": 30, "gelu": 22, "div": 4, "sqrt": 4}
