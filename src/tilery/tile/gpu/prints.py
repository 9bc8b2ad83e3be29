"""Turns each `Print` into writes to a log, which the host prints after the launch.

Before:  print("sum", total)
After:   start = atomic_add(log[0], 2);  log[1 + start] = the print's number;  log[2 + start] = bits of total

Triton's own print gives a line for each element, and does not go through Python's `sys.stdout`.
"""

import math

from tilery.codegen.triton.kernel import LOG_WORDS, PrintFormat
from tilery.ir import build
from tilery.ir.compute.definition import Compute
from tilery.ir.expressions import TRUE, Buffer, Expr, Var, static
from tilery.support.dtypes import INDEX, INT64, integer_like
from tilery.tile.program.locations import TensorLocation
from tilery.tile.program.steps import Body, Branch, Declare, Let, Print, Step, Tile, TileProgram, Write

LOG = Buffer("log", INT64, (LOG_WORDS,))


def with_logged_prints(program: TileProgram) -> tuple[TileProgram, tuple[PrintFormat, ...]]:
    formats: list[PrintFormat] = []

    def logged(step: Step) -> Step:
        if not isinstance(step, Print):
            return step
        formats.append(
            tuple(
                part if isinstance(part, str) else (part.dtype, tuple(map(static, part.shape))) for part in step.parts
            )
        )
        return Branch(TRUE, _logging(len(formats), step), ())

    return program.rewritten(logged), tuple(formats)


def _logging(number: int, step: Print) -> Body:
    values = [Compute.of((), build.const(number, INT64)), *(part for part in step.parts if isinstance(part, Compute))]
    sizes = [math.prod(map(static, each.shape)) for each in values]
    used, start = Buffer("used", INT64, ()), Var("start", low=0)
    writes = [
        Write(
            LOG,
            each.axes,
            tuple(build.index(axis.extent) for axis in each.axes),
            1 + start + sum(sizes[:place]) + build.ravel(each.axes, each.shape),
            _as_word(each.finished(each.value)),
        )
        for place, each in enumerate(values)
    ]
    return (
        Declare(Tile(used, TensorLocation.UB, "view", None)),
        Write(LOG, (), (), build.index(0), build.const(sum(sizes), INT64), atomic="add", previous=used),
        Let(start, build.cast(used[()], INDEX)),
        Branch(start + sum(sizes) < LOG_WORDS, tuple(writes), ()),
    )


def _as_word(value: Expr) -> Expr:
    bits = build.bitcast(value, integer_like(value.dtype, signed=True)) if value.dtype.is_float else value
    return build.cast(bits, INT64)
