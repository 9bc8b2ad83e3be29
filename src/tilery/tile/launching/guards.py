"""Wraps a launch's code in guards, so that later launches can go straight to it.

The guards are generated as straight-line Python: a loop over the arguments takes as long as all the rest of a small
launch. The source holds only positions. Types and constants reach it as values.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from tilery.tile.launching.compilation import KernelCompilation

GuardedCall = Callable[[int, tuple[Any, ...]], bool]
"""Takes the number of blocks and the arguments. Returns whether the code ran."""

_SOURCE = """
def bind(are_unchanged, attempt, attempt_on_torch, {expected}):
    def call(blocks, given):
        if len(given) != {arity}:
            return False
        [{arguments}] = given
        if not ({guards}):
            return False
        picked = (blocks, {picked})
        return attempt(picked) >= 0 or attempt_on_torch(picked)

    return call
"""


def guarded_call(code: KernelCompilation, given: Sequence[Any], constants: tuple[int, ...]) -> GuardedCall:
    """Runs `code` if the arguments' types, those at the places `constants`, and the captured values are as now.

    The native dispatcher checks the rest: dtypes, strides and overlaps.
    """
    specialisation, executable = code.specialisation, code.executable
    return _binder(len(given), constants, tuple(specialisation.order))(
        specialisation.captures.are_unchanged,
        executable.attempt,
        executable.attempt_on_torch,
        *map(type, given),
        *[given[place] for place in constants],
    )


@cache
def _binder(arity: int, constants: tuple[int, ...], order: tuple[int, ...]) -> Callable[..., GuardedCall]:
    """`order` is that of `Specialisation.pick`, which is written out here."""
    places = range(arity)
    guards = [f"type(argument{place}) is type{place}" for place in places]
    guards += [f"argument{place} == constant{place}" for place in constants]
    source = _SOURCE.format(
        expected=", ".join([*(f"type{place}" for place in places), *(f"constant{place}" for place in constants)]),
        arity=arity,
        arguments=", ".join(f"argument{place}" for place in places),
        guards=" and ".join([*guards, "are_unchanged()"]),
        picked=", ".join(f"argument{place}" for place in order),
    )
    defined: dict[str, Callable[..., GuardedCall]] = {}
    exec(compile(source, "<launch guards>", "exec"), {}, defined)
    return defined["bind"]
