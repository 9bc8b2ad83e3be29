"""Memory planning: gives each buffer an offset in scratch memory, by liveness.

Before:  panel = allocate(local)
After:   panel = allocate(local at 4096)

Buffers whose live ranges do not overlap share bytes. Those of open size share *slots* in the same way. A function
places its slots when it starts, each as large as the largest of its buffers is in this call, and the rest above them.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce

from tilery.codegen.passes.integers import expand_integers
from tilery.ir import build, visit
from tilery.ir.expressions import Buffer, Expr, Size, Symbol, Var, is_open, plain, static
from tilery.ir.hints import estimate
from tilery.ir.statements import Allocate, Assign, Block, Call, Function, ParallelCall, Program, Statement, Store
from tilery.support.dtypes import INT64
from tilery.support.events import MEASURES
from tilery.support.target import CACHE_LINE


def plan_memory(program: Program) -> Program:
    """Places every buffer, and totals the scratch memory that a call and each of its workers need."""
    frames: dict[Function, _Frame] = {}
    needs: dict[Function, Size] = {}
    """The scratch of each function and its callees, not counting the workers' own."""
    worker_bytes: list[Size] = [0]

    def placed(function: Function) -> Block:
        frames[function] = frame = _Frame(function.body)
        return frame.body

    planned = visit.rewrite_functions(program, placed)
    for function, frame in zip(visit.functions(planned), frames.values(), strict=True):
        ends: list[Size] = [frame.fixed_bytes]
        ends += [
            offset + needs[call.function] for call, offset in zip(_calls(function), frame.call_offsets, strict=True)
        ]
        needs[function] = frame.open_bytes + _largest(ends)
        tasks = (each.function for each in visit.statements(function.body) if isinstance(each, ParallelCall))
        worker_bytes += [needs[task] for task in tasks]
    totals = needs[planned.main], _largest(worker_bytes)
    if symbols := [each for each in program.main.parameters if isinstance(each, Symbol)]:
        planned = replace(planned, measure=_measure(symbols, program.conditions, totals))
        totals = 0, _largest([each for each in worker_bytes if not is_open(each)])  # which is what `prepare` needs
    shared_bytes = max(static(totals[0]), static(needs[planned.prepare]) if planned.prepare else 0)
    return replace(planned, shared_bytes=shared_bytes, worker_bytes=static(totals[1]))


def _measure(symbols: Sequence[Symbol], conditions: Sequence[Expr], totals: Sequence[Size]) -> Function:
    """The function that tells a caller whether `main` can run for some sizes, and with how much scratch."""
    report, failed = Buffer("report", INT64, (len(MEASURES),)), Var("failed")
    body: list[Statement] = [Assign(failed, build.index(0))]
    for number, condition in reversed(list(enumerate(conditions, 1))):
        body.append(Assign(failed, build.select(condition, failed, number)))
    for place, value in enumerate([failed, *totals]):
        body.append(Store(report, (build.index(place),), build.cast(build.index(value), INT64)))
    return Function("measure", (*symbols, report), expand_integers(tuple(body)))


def _calls(function: Function) -> list[Call]:
    return [statement for statement in visit.statements(function.body) if isinstance(statement, Call)]


def _largest(sizes: Iterable[Size]) -> Size:
    return reduce(build.larger, dict.fromkeys(sizes))


def _footprint(buffer: Buffer) -> Size:
    return plain(build.ceildiv(buffer.elements * buffer.dtype.size, CACHE_LINE) * CACHE_LINE)


class _Frame:
    """The scratch memory of one function: the slots, then the buffers of fixed size, then the callees' frames."""

    def __init__(self, body: Block) -> None:
        self.fixed_bytes = 0
        self.call_offsets: list[int] = []
        """For each call in order, where its frame starts above the slots."""
        self._slots: dict[Var, list[Size]] = {}
        """The variable for each slot's offset, and the sizes of the buffers that use it."""
        self._free_slots: list[Var] = []
        allocated = (each.buffer for each in visit.statements(body) if isinstance(each, Allocate))
        self._base: Size = Var("fixed") if any(buffer.is_open for buffer in allocated) else 0
        self.body = self._placed(body, 0)
        self.open_bytes = sum(map(_largest, self._slots.values()))
        if isinstance(self._base, Var):
            starts = [*self._slots, self._base]
            ends = [start + _largest(sizes) for start, sizes in self._slots.items()]
            self.body = (*expand_integers(tuple(map(Assign, starts, [build.index(0), *ends]))), *self.body)

    def _placed(self, block: Block, floor: int) -> Block:
        """A buffer is live from its allocation to its last use. Inner blocks and callees go above all that is live."""
        if not any(isinstance(statement, Allocate | Call) for statement in visit.statements(block)):
            return block
        last_use = {thing: place for place, statement in enumerate(block) for thing in visit.mentions((statement,))}
        arena, starts = Arena(floor), dict[Buffer, int | Var]()
        dying: dict[int, list[Buffer]] = defaultdict(list)
        result: list[Statement] = []
        for place, statement in enumerate(block):
            if isinstance(statement, Allocate):
                if (buffer := statement.buffer) not in starts:
                    size = _footprint(buffer)
                    starts[buffer] = self._slot_for(size) if buffer.is_open else arena.allocate(static(size))
                    dying[max(place, last_use.get(buffer, place))].append(buffer)
                    self.fixed_bytes = max(self.fixed_bytes, arena.top)
                result.append(Allocate(buffer, starts[buffer] + (0 if buffer.is_open else self._base)))
            elif isinstance(statement, Call):
                self.call_offsets.append(arena.top)
                result.append(Call(statement.function, statement.arguments, arena.top + self._base))
            else:
                result.append(visit.with_blocks(statement, partial(self._placed, floor=arena.top)))
            for buffer in dying.pop(place, ()):
                if isinstance(start := starts.pop(buffer), Var):
                    self._free_slots.append(start)
                else:
                    arena.free(start, buffer.nbytes + -buffer.nbytes % CACHE_LINE)
        return tuple(result)

    def _slot_for(self, size: Size) -> Var:
        """A free slot that has held that size, else the one that is likely to fit it best, else a new one."""

        def misfit(slot: Var) -> tuple[bool, int]:
            return size not in self._slots[slot], abs(max(map(estimate, self._slots[slot])) - estimate(size))

        if self._free_slots:
            self._free_slots.remove(slot := min(reversed(self._free_slots), key=misfit))
        else:
            self._slots[slot := Var("slot")] = []
        if size not in self._slots[slot]:
            self._slots[slot].append(size)
        return slot


class Arena:
    """First-fit allocation from a free list."""

    def __init__(self, floor: int) -> None:
        self.top = floor
        """Everything from here up is free."""
        self._gaps: list[tuple[int, int]] = []
        """The start and end of each free span below the top, in order. No two touch."""

    def allocate(self, size: int) -> int:
        for place, (start, end) in enumerate(self._gaps):
            if start + size <= end:
                self._gaps[place : place + 1] = [(start + size, end)] if start + size < end else []
                return start
        self.top += size
        return self.top - size

    def free(self, start: int, size: int) -> None:
        if not size:
            return
        end, place = start + size, bisect(self._gaps, (start,))
        if place < len(self._gaps) and self._gaps[place][0] == end:
            _, end = self._gaps.pop(place)
        if place and self._gaps[place - 1][1] == start:
            start, _ = self._gaps.pop(place := place - 1)
        if end == self.top:
            self.top = start
        else:
            self._gaps.insert(place, (start, end))
