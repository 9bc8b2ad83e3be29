"""Derives prefetches from a loop body, by keeping only the loops that its accesses to a buffer move with."""

import math
from collections.abc import Collection

from tilery.ir import build, linear, visit
from tilery.ir.expressions import Buffer, Const, Expr, Load, Var
from tilery.ir.statements import Assign, Block, For, If, Prefetch, Statement, Store, loop
from tilery.target import CACHE_LINE

_MAX_UNROLLED = 32


def prefetches(body: Block, buffers: Collection[Buffer], counter: Expr, distance: int, cache_level: int) -> Block:
    """One prefetch for each cache line of `buffers` that `body` would touch with `counter` further on."""
    if distance and not isinstance(counter, Var):
        return ()  # the loop has no next iteration
    ahead = visit.substitution({counter: counter + distance} if isinstance(counter, Var) else {})

    def of_block(block: Block) -> Block:
        # The first statement that has any stands for the rest, which are tails or touch the same lines.
        return next((found for statement in block if (found := of_statement(statement))), ())

    def of_statement(statement: Statement) -> Block:
        if isinstance(statement, For):
            return _over_lines(statement, of_block(statement.body))
        if isinstance(statement, If):
            return of_block(statement.then) or of_block(statement.otherwise)
        if not isinstance(statement, Store):
            return ()
        accesses: list[Load | Store] = [statement, *visit.loads(statement.value)]
        return tuple(
            Prefetch(each.buffer, tuple(map(ahead, each.indices)), cache_level)
            for each in accesses
            if each.buffer in buffers and not visit.loads(*each.indices)
        )

    # Counters that a collapsed parallel loop assigns are not in scope out here; their first value is.
    inner = [statement.variable for statement in visit.statements(body) if isinstance(statement, Assign)]
    return visit.rewrite_expressions(of_block(body), visit.substitution(dict.fromkeys(inner, build.index(0))))


def _over_lines(original: For, inside: Block) -> Block:
    if original.counter not in visit.mentions(inside):
        return inside
    strides = [
        abs(factor) * statement.buffer.dtype.size
        for statement in visit.statements(inside)
        if isinstance(statement, Prefetch)
        for term, factor in linear.terms_of(build.ravel(statement.indices, statement.buffer.shape))[0]
        if term is original.counter
    ]
    step = max(1, CACHE_LINE // max(strides, default=CACHE_LINE))
    count = build.ceildiv(original.count, step)
    line = build.counter(original.counter.name, count)
    body = visit.rewrite_expressions(inside, visit.substitution({original.counter: line * step}))
    lines = math.prod([count.high, *(each.count.high for each in visit.statements(body) if isinstance(each, For))])
    if isinstance(count, Const) and lines <= _MAX_UNROLLED:
        return loop(line, count, body, "unrolled", count.high)
    return loop(line, count, body)
