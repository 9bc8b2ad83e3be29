"""The whole lowering, as one ordered list."""

from collections.abc import Callable, Iterator
from functools import partial

from tilery import progress
from tilery.ir.expressions import Expr, Var
from tilery.ir.statements import Assign, Block, Program
from tilery.ir.verify import verify
from tilery.ir.visit import expressions_of, rewrite_functions
from tilery.passes.flatten import flatten
from tilery.passes.integers import expand_integers
from tilery.passes.math import expand_math
from tilery.passes.memory import plan_memory
from tilery.passes.narrow import expand_narrow_floats
from tilery.passes.outline import outline
from tilery.passes.portable import make_portable
from tilery.passes.prefixes import split_prefix_stores
from tilery.passes.registers import promote_registers
from tilery.passes.trace import trace
from tilery.passes.transpose import transpose_gathers
from tilery.passes.unroll import unroll
from tilery.passes.vectorize import fit_vectors, vectorize
from tilery.target import Target


def stages(program: Program, target: Target, *, portable: bool = False) -> Iterator[tuple[str, Program]]:
    """The program before the first pass and after each. `portable` is for a compiler other than LLVM."""
    native_float16 = target.converts_float16 and not portable
    for_others = [("portable", _on_bodies(make_portable)), ("fit", _on_bodies(partial(fit_vectors, target=target)))]
    passes: list[tuple[str, Callable[[Program], Program]]] = [
        ("trace", trace),
        ("flatten", _on_bodies(flatten)),
        ("math", _on_bodies(expand_math)),
        ("narrow", _on_bodies(partial(expand_narrow_floats, native_float16=native_float16))),
        *(for_others if portable else ()),
        ("vectorize", _on_bodies(vectorize)),
        ("unroll", _on_bodies(unroll)),
        ("transpose", _on_bodies(transpose_gathers)),
        ("registers", _on_bodies(promote_registers)),
        *([] if target.has_mask_registers else [("prefixes", _on_bodies(split_prefix_stores))]),
        ("integers", _on_bodies(expand_integers)),
        ("outline", outline),
        ("memory", plan_memory),
    ]
    verify(program, "structured")
    yield "structured", program
    for name, apply in progress.steps(passes, "passes"):
        program = apply(program)
        yield name, program
    verify(program, "flat")


def spelled_out(value: Expr, *, flat: bool = False) -> Expr:
    """One scalar expression after the portable passes, for a compiler that makes the loops itself."""
    block: Block = (Assign(Var("value", value.dtype), value),)
    block = expand_narrow_floats(expand_math(flatten(block) if flat else block), native_float16=False)
    return expressions_of(expand_integers(make_portable(block))[0])[0]


def _on_bodies(apply: Callable[[Block], Block]) -> Callable[[Program], Program]:
    return lambda program: rewrite_functions(program, lambda function: apply(function.body))
