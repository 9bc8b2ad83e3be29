import pytest

from tilery.ir import build, interpreter, visit
from tilery.ir.expressions import Buffer
from tilery.ir.statements import For, If, Prefetch
from tilery.schedule.lowering.prefetch import prefetches_for_turn
from tilery.support.dtypes import FLOAT32


def offsets(block, values):
    for statement in block:
        if isinstance(statement, Prefetch):
            yield int(interpreter.evaluate(statement.indices[0], values, None))
        elif isinstance(statement, For):
            for number in range(statement.counter.high + 1):
                yield from offsets(statement.body, values | {statement.counter: number})
        elif isinstance(statement, If) and interpreter.evaluate(statement.condition, values, None):
            yield from offsets(statement.then, values)


@pytest.mark.parametrize("turns", [2, 7, 45, 1000])
@pytest.mark.parametrize("row_stride", [48, 4096])
def test_the_turns_cover_every_line_with_no_division_for_each(turns, row_stride):
    counters = block, row, column = [build.counter(*each) for each in (("block", 3), ("row", 11), ("column", 48))]
    load = Buffer("b", FLOAT32, (1 << 20,))[(block * 11 + row) * row_stride + column]
    turn = build.counter("turn", turns)
    code = prefetches_for_turn(load, counters, turn, turns, 2)
    lines = [offset for number in range(turns) for offset in offsets(code, {turn: number})]
    wanted = {start * row_stride + part for start in range(33) for part in (0, 16, 32)}
    assert wanted <= set(lines) and len(lines) < 1.5 * len(wanted)
    hints = [each for each in visit.statements(code) if isinstance(each, Prefetch)]
    divided = [each for each in visit.subexpressions(*hints[0].indices) if getattr(each, "name", "") == "floordiv"]
    assert not any(each.name == "line" for division in divided for each in division.reads)
