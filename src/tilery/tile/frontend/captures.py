"""Remembers what a kernel read from outside itself, so that a change is noticed."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

MISSING = object()


@dataclass(frozen=True, eq=False)
class _Identity:
    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def frozen(value: Any) -> Any:
    """Equal for values that compile alike: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    if isinstance(value, int | float | str | bytes | np.generic | np.dtype | range):
        return type(value), repr(value)
    if isinstance(value, tuple | list | set | frozenset):
        return type(value), tuple(map(frozen, value))
    if isinstance(value, Mapping):
        return frozen(list(value.items()))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return _Identity(value)


class Captures:
    def __init__(self) -> None:
        self._fixed: dict[Hashable, tuple[Callable[[], Any], Any, Hashable]] = {}

    def read(self, place: Hashable, fetch: Callable[[], Any]) -> Any:
        value = fetch()
        if place not in self._fixed:
            can_change = isinstance(value, tuple | list | set | Mapping | np.ndarray)
            self._fixed[place] = fetch, self if can_change else value, frozen(value)
        return value

    def hold(self) -> bool:
        for fetch, value, content in self._fixed.values():
            if fetch() is not value and frozen(fetch()) != content:
                return False
        return True
