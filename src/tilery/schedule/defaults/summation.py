"""Decides which float sums are long enough for blocked summation. Accuracy is at stake, so a tuner has no say."""

from tilery.graph.fused_kernel import FusedKernel
from tilery.ir import visit
from tilery.ir.compute import access
from tilery.ir.compute.definition import volume
from tilery.ir.expressions import Expr, Op
from tilery.schedule.nest.tree import largest_extent
from tilery.schedule.plan import BLOCK_TERMS, Plan
from tilery.schedule.primitives import PlanBuilder

_LONG_CONTRACTION = 4096
"""Up to this many terms, a matrix product is left as one chain of FMAs."""
_CONTRACTION_BLOCK_TERMS = 768
"""The depth of a cache block, after which the accumulators are stored anyway. A convolution's is three times it."""


def summed_accurately(plan: Plan, kernel: FusedKernel) -> Plan:
    """The plan with `sum_in_blocks`, if it needs that and lacks it."""
    compute = kernel.compute
    most = terms = BLOCK_TERMS
    if _is_contraction(compute.value):
        has_window = any(access.slides(load, compute.axes) for load in visit.loads(compute.value))
        most, terms = _LONG_CONTRACTION, _CONTRACTION_BLOCK_TERMS * (3 if has_window else 1)
    if (
        not compute.is_float_sum
        or largest_extent(volume(compute.reduction_axes)) <= most
        or plan.named("sum_in_blocks")
    ):
        return plan
    builder = PlanBuilder(plan)
    builder.sum_in_blocks(terms)
    return builder.plan


def _is_contraction(term: Expr) -> bool:
    """Whether the term is a product of two operands. A square is not: with one sign, its rounding errors add up."""
    return isinstance(term, Op) and term.name in ("mul", "dot2") and term.operands[0].reads != term.operands[1].reads
