"""Software prefetching: fetches what a later iteration of one loop will touch, spread over a loop inside it.

Before:  for panel: for k: use(B[panel, k])
After:   for panel: for k: prefetch(the k-th share of B[panel + 1]);  use(B[panel, k])

A burst of prefetches stalls the core as the misses would have. Spread out, they overlap with arithmetic.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from tilery.graph.fused_kernel import FusedKernel
from tilery.ir import build, linear, visit
from tilery.ir.expressions import Expr, Load, Var, ceil_div
from tilery.ir.statements import Block, Prefetch, branch, loop
from tilery.schedule.lowering.cursor import Cursor
from tilery.schedule.lowering.layout import loops_over
from tilery.schedule.nest.tree import Nest, is_unbounded
from tilery.schedule.plan import Directive
from tilery.support.target import CACHE_LINE

_MAX_UNROLLED = 32


def prefetches(action: Directive, reads: Sequence[Expr], kernel: FusedKernel, cursor: Cursor) -> Block:
    """The code for one `prefetch_at`. `reads` are in terms of the axes; those with indices from data are skipped."""
    names = [entered.name for entered, _ in cursor.path]
    along = names.index(action["along"] or action["axis"])
    counter = cursor.path[along][1]
    if action["distance"] and not isinstance(counter, Var):
        return ()  # the loop has no next iteration
    # Collapsed parallel loops have one body, which begins inside the last of them.
    rest, start = next(cursor.bodies[name] for name in names[along:] if name in cursor.bodies)
    between = cursor.path[len(start.path) :]
    trips = [entered.trips for entered, _ in between]
    turn = build.ravel([position for _, position in between], trips)
    ahead = visit.substitution({counter: counter + action["distance"]} if isinstance(counter, Var) else {})
    block: Block = ()
    for read in reads:
        innermost, counters = _at_any_iteration(read, rest, start)
        if any(is_unbounded(count) for count in (*trips, *(each.high for each in counters))):
            continue  # lines cannot be shared out among an open number of iterations
        for load in visit.loads(ahead(kernel.resolve(innermost.at(read)))):
            if load.buffer not in kernel.operands and not visit.loads(*load.indices):
                block += prefetches_for_turn(load, counters, turn, math.prod(trips), action["cache_level"])
    return block


def _at_any_iteration(read: Expr, nest: Nest, cursor: Cursor) -> tuple[Cursor, list[Var]]:
    """A cursor inside all the loops that `read` depends on, with a new counter for each, and those counters."""
    spans, counters = dict(cursor.spans), []
    for each in loops_over([axis for axis in spans if axis in read.reads], nest, spans):
        counters.append(build.counter(each.name, each.trips))
        spans[each.axis] = spans[each.axis].tile(each.step, counters[-1])
    return replace(cursor, spans=spans), counters


@dataclass(frozen=True)
class _Digit:
    """One digit of a cache line's number: `counter` takes `count` values, `step` apart."""

    counter: Var
    step: int
    count: int


def prefetches_for_turn(load: Load, counters: Sequence[Var], turn: Expr, turns: int, cache_level: int) -> Block:
    """Numbers the cache lines that `load` covers in address order, and prefetches share `turn` of `turns`.

    A share is a piece of one run of lines, or several whole runs, so that no line needs a division of its own.
    """
    *outer, run = _digits(load, counters, is_burst=turns == 1)
    runs = math.prod(digit.count for digit in outer)
    runs_per_turn, length = ceil_div(runs, turns), ceil_div(run.count, max(1, turns // runs))
    pieces = ceil_div(run.count, length)
    row, line = build.counter("run", runs_per_turn), build.counter("line", length)
    *values, piece = build.unravel(turn * runs_per_turn + row, [*(digit.count for digit in outer), pieces])
    places: dict[Var, Expr] = {counter: build.index(0) for counter in counters}
    for digit, value in zip([*outer, run], [*values, piece * length + line], strict=True):
        places[digit.counter] = value * digit.step
    hint = (Prefetch(load.buffer, tuple(map(visit.substitution(places), load.indices)), cache_level),)
    lines = loop(line, build.index(length), hint, "unrolled", length if length <= _MAX_UNROLLED else 4)
    is_short = runs_per_turn * length <= _MAX_UNROLLED
    share = loop(row, build.index(runs_per_turn), lines, "unrolled", runs_per_turn if is_short else 1)
    return branch(turn < ceil_div(runs * pieces, runs_per_turn), share)


def _digits(load: Load, counters: Sequence[Var], is_burst: bool) -> list[_Digit]:
    """The digits from the widest stride to the narrowest. Counters that are contiguous in memory make one digit."""
    linear_factors = dict(linear.terms_of(load.offset)[0])
    factors = {term: Fraction(factor) for term, factor in linear_factors.items()}
    for term, factor in list(factors.items()):  # packed nibbles and scales advance once in a block
        if division := linear.match_division(term, "floordiv"):
            inner = linear.terms_of(division[0])[0]
            factors |= {each: factor * step / division[1] for each, step in inner if each not in factors}
    strides = {counter: abs(factors.get(counter, Fraction(CACHE_LINE))) * load.dtype.size for counter in counters}
    nested = {each for term in linear_factors if not isinstance(term, Var) for each in term.reads}
    affine = {counter for counter in counters if linear_factors.get(counter, 0) > 0 and counter not in nested}
    extents: dict[Var, int] = {}
    for counter in sorted((each for each in counters if each in load.reads), key=strides.__getitem__):
        last = next(reversed(extents), counter)
        if extents and {last, counter} <= affine and strides[counter] == strides[last] * extents[last]:
            extents[last] *= counter.high + 1
        else:
            extents[counter] = counter.high + 1
    steps = {counter: max(1, CACHE_LINE // strides[counter]) for counter in extents}
    digits = [_Digit(each, steps[each], ceil_div(extents[each], steps[each])) for each in reversed(extents)]
    if is_burst and digits and strides[digits[-1].counter] < CACHE_LINE and not load.buffer.padded:
        digits[-1] = replace(digits[-1], count=digits[-1].count + 1)  # a user's array may start anywhere in a line
    return digits or [_Digit(build.counter("line", 1), 1, 1)]
