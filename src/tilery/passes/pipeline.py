"""The whole lowering, as one ordered list."""

from collections.abc import Callable, Iterator
from functools import partial

from tilery.ir.statements import Block, Program
from tilery.ir.verify import verify
from tilery.ir.visit import rewrite_functions
from tilery.passes.flatten import flatten
from tilery.passes.math import expand_math
from tilery.passes.memory import plan_memory
from tilery.passes.narrow import expand_narrow_floats
from tilery.passes.outline import outline
from tilery.passes.registers import promote_registers
from tilery.passes.trace import trace
from tilery.passes.transpose import transpose_gathers
from tilery.passes.unroll import unroll
from tilery.passes.vectorize import vectorize
from tilery.target import Target


def stages(program: Program, target: Target) -> Iterator[tuple[str, Program]]:
    """The program before the first pass and after each."""
    passes: list[tuple[str, Callable[[Program], Program]]] = [
        ("trace", trace),
        ("flatten", _on_bodies(flatten)),
        ("math", _on_bodies(expand_math)),
        ("narrow", _on_bodies(partial(expand_narrow_floats, native_float16=target.converts_float16))),
        ("vectorize", _on_bodies(vectorize)),
        ("unroll", _on_bodies(unroll)),
        ("transpose", _on_bodies(transpose_gathers)),
        ("registers", _on_bodies(promote_registers)),
        ("outline", outline),
        ("memory", plan_memory),
    ]
    verify(program, "structured")
    yield "structured", program
    for name, apply in passes:
        program = apply(program)
        yield name, program
    verify(program, "flat")


def lower(program: Program, target: Target) -> Program:
    *_, (_, flat) = stages(program, target)
    return flat


def _on_bodies(apply: Callable[[Block], Block]) -> Callable[[Program], Program]:
    return lambda program: rewrite_functions(program, lambda function: apply(function.body))
