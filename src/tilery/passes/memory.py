"""Places buffers in scratch memory. Buffers that are never live together share bytes.

Before:  panel = allocate(local)
After:   panel = allocate(local at 4096)
"""

from dataclasses import replace
from functools import partial

from tilery.ir import visit
from tilery.ir.expressions import Buffer, ceil_div
from tilery.ir.statements import Allocate, Block, Call, Function, Launch, Program, Statement
from tilery.target import CACHE_LINE


def plan_memory(program: Program) -> Program:
    planned = visit.rewrite_functions(program, lambda function: _place(function.body, 0))
    functions = visit.functions(planned)
    tasks = [
        statement.function
        for function in functions
        for statement in visit.statements(function.body)
        if isinstance(statement, Launch)
    ]
    shared = max(scratch_bytes(entry) for entry in (planned.main, planned.prepare) if entry)
    return replace(planned, shared_bytes=shared, worker_bytes=max(map(scratch_bytes, tasks), default=0))


def scratch_bytes(function: Function) -> int:
    """What a planned function and its callees need, not counting the workers' own scratch."""
    ends = [0]
    for statement in visit.statements(function.body):
        if isinstance(statement, Allocate):
            ends.append((statement.offset or 0) + _footprint(statement.buffer))
        elif isinstance(statement, Call):
            ends.append((statement.offset or 0) + scratch_bytes(statement.function))
    return max(ends)


def _footprint(buffer: Buffer) -> int:
    return ceil_div(buffer.nbytes, CACHE_LINE) * CACHE_LINE


def _place(block: Block, floor: int) -> Block:
    """Gives each allocation the lowest gap that fits; inner blocks and callees go above all that is live."""
    if not any(isinstance(statement, Allocate | Call) for statement in visit.statements(block)):
        return block
    last_use = {thing: place for place, statement in enumerate(block) for thing in visit.mentions((statement,))}
    live: dict[Buffer, range] = {}
    result: list[Statement] = []
    for place, statement in enumerate(block):
        live = {buffer: span for buffer, span in live.items() if last_use.get(buffer, -1) >= place}
        top = max((span.stop for span in live.values()), default=floor)
        if isinstance(statement, Allocate):
            if statement.buffer not in live:
                live[statement.buffer] = _first_gap(list(live.values()), _footprint(statement.buffer), floor)
            result.append(replace(statement, offset=live[statement.buffer].start))
        elif isinstance(statement, Call):
            result.append(replace(statement, offset=top))
        else:
            result.append(visit.with_blocks(statement, partial(_place, floor=top)))
    return tuple(result)


def _first_gap(taken: list[range], size: int, start: int) -> range:
    for span in sorted(taken, key=lambda span: span.start):
        if start + size <= span.start:
            break
        start = max(start, span.stop)
    return range(start, start + size)
