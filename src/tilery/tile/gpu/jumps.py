"""Replaces `break` and `continue`, which Triton lacks, by flags.

Before:  for i in range(n):  if c: break;  work()
After:   while is_looping and i < n:  if c: is_looping = False;  if is_looping: work();  i += 1
"""

from dataclasses import replace

from tilery.ir import build
from tilery.ir.expressions import FALSE, TRUE, Expr, Var
from tilery.support.dtypes import BOOL
from tilery.tile.program.analysis import own_jumps
from tilery.tile.program.steps import (
    Body,
    Branch,
    BreakLoop,
    Check,
    ContinueLoop,
    Exit,
    ForLoop,
    Let,
    Multiply,
    Reassign,
    Step,
    TileProgram,
    WhileLoop,
    walk,
    with_bodies,
)

_SHORT_LOOP = 1 << 12


def may_stop(step: Step) -> bool:
    """Whether the block may end inside it."""
    return any(isinstance(each, Check | Exit) for each in walk((step,)))


def has_pipelined_loop(program: TileProgram) -> bool:
    """Whether the number of stages matters: Triton pipelines only a loop around a product."""
    return any(isinstance(step, ForLoop) and _has_product(step) for step in program.steps)


def _has_product(step: ForLoop) -> bool:
    return any(isinstance(each, Multiply) for each in step.body)


def without_jumps(body: Body) -> Body:
    steps = (with_bodies(step, without_jumps) for step in body)
    return tuple(new for step in steps for new in (_loop(step) if isinstance(step, ForLoop | WhileLoop) else (step,)))


def _loop(step: ForLoop | WhileLoop) -> Body:
    jumps, body = own_jumps(step.body), step.body
    is_looping = Var("is_looping", BOOL) if BreakLoop in jumps else None
    is_active = Var("is_active", BOOL) if ContinueLoop in jumps else None
    if (flag := is_active if is_active is not None else is_looping) is not None:
        body = _guarded(body, flag, is_looping)
    if is_active is not None:
        body = (Let(is_active, TRUE), *body)
    start: Body = () if is_looping is None else (Let(is_looping, TRUE),)
    if isinstance(step, WhileLoop):
        return *start, *_while(step.header, step.condition, body, is_looping)
    if is_looping is None and not _must_end_early(step):
        return (replace(step, body=body),)
    count, trip = (Var(name, low=min(0, step.count.low), high=step.count.high) for name in ("count", "trip"))
    counted = (Let(step.counter, trip), Reassign(trip, trip + 1), *body)
    return *start, Let(count, step.count), Let(trip, build.index(0)), *_while((), trip < count, counted, is_looping)


def _must_end_early(step: ForLoop) -> bool:
    """A `for` runs to its end even after its block has stopped. Triton pipelines no other loop, so products keep it."""
    return may_stop(step) and step.count.high > _SHORT_LOOP and not _has_product(step)


def _while(header: Body, condition: Expr, body: Body, is_looping: Var | None) -> Body:
    """A loop without a header: Triton's condition is one expression."""
    if not header:
        return (WhileLoop((), condition if is_looping is None else is_looping & condition, body),)
    flag = Var("is_looping", BOOL) if is_looping is None else is_looping
    loop = WhileLoop((), flag, (*header, Reassign(flag, condition), Branch(flag, body, ())))
    return (Let(flag, TRUE), loop) if is_looping is None else (loop,)


def _guarded(body: Body, flag: Var, is_looping: Var | None) -> Body:
    """A jump clears the flag, and what follows a branch that may jump runs only if the flag is still set."""
    for place, step in enumerate(body):
        if isinstance(step, BreakLoop | ContinueLoop):
            cleared = [flag, *([is_looping] if isinstance(step, BreakLoop) and is_looping is not None else [])]
            return *body[:place], *(Reassign(each, FALSE) for each in dict.fromkeys(cleared))
        if own_jumps((step,)) - {Exit}:
            branch = with_bodies(step, lambda arm: _guarded(arm, flag, is_looping))
            rest = _guarded(body[place + 1 :], flag, is_looping)
            return *body[:place], branch, *([Branch(flag, rest, ())] if rest else [])
    return body
