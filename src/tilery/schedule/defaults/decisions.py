"""The choices that a default schedule makes, each with the options that a tuner may try instead.

A later default is worked out from the earlier choices, so changing one still gives a coherent schedule.
"""

from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

from tilery.ir.expressions import ceil_div

Choice = TypeVar("Choice", bound=int | str)

PREFETCH_DISTANCES = (0, 2, 4, 6, 8, 12, 16, 32)
YES_OR_NO = (False, True)


class Decider(Protocol):
    def __call__(self, name: str, default: Choice, options: Iterable[Choice]) -> Choice:
        """The default, or one of the options. One schedule asks for each name once."""


def by_default(name: str, default: Choice, options: Iterable[Choice]) -> Choice:
    return default


def block_sizes(total: int, multiple: int = 1) -> Iterator[int]:
    """Round numbers of `multiple`, and those that cut `total` into a few equal parts. Few of them divide it."""
    units = ceil_div(total, multiple)
    rounded = {factor << power for power in range(units.bit_length()) for factor in (1, 3)}
    for block in rounded | {ceil_div(units, parts) for parts in (1, 2, 3, 4, 6, 8)}:
        if block <= units:
            yield block * multiple
