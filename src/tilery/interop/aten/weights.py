"""Keeps a part's code with its parameters packed, for as long as they stay the same.

One graph serves every module of its class, so there is an entry for each set of parameters.
"""

import weakref
from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, Generic, TypeVar

import torch

from tilery.arrays.torch_tensors import sampler

Code = TypeVar("Code")

_WORTH_PACKING = 8
"""The calls that weights must last to repay their packing."""
_version_of = attrgetter("_version")


class _Fingerprint:
    """Notices a change by version counters and addresses, and by samples, since `.data` and batch norms count none."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self._counted = [not each.is_inference() for each in weights]
        self._read_samples = sampler(weights)
        self._marks, self._samples = self._marks_of(weights), self._read_samples()

    def _marks_of(self, weights: Sequence[Any]) -> tuple[list[int], list[int]]:
        return list(map(torch.Tensor.data_ptr, weights)), list(map(_version_of, compress(weights, self._counted)))

    def matches(self, weights: Sequence[Any]) -> bool:
        return self._marks_of(weights) == self._marks and self._read_samples() == self._samples


class _Entry(Generic[Code]):
    def __init__(self, weights: Sequence[Any], forget: Callable[[Any], None]) -> None:
        self.references = [weakref.ref(each, forget) for each in weights]
        self.fingerprint = _Fingerprint(weights)
        self.code: Code | None = None
        self.calls = 0


class WeightCache(Generic[Code]):
    def __init__(self, places: Sequence[int], compile: Callable[[Sequence[Any]], Code]) -> None:
        self._places, self._compile = places, compile
        self._entries: dict[tuple[int, ...], _Entry[Code]] = {}
        self._short_lives = 0
        """How many times in a row weights have changed, or been freed, before they had repaid their packing."""

    def code_for(self, inputs: Sequence[Any]) -> Code | None:
        """None while the weights change so often that the caller should pass them as inputs."""
        weights = [inputs[place] for place in self._places]
        entry = self._entries.get(key := tuple(map(id, weights)))
        if entry is None or not entry.fingerprint.matches(weights):
            self._forget(key)
            entry = self._entries[key] = _Entry(weights, lambda _: self._forget(key))
        entry.calls += 1
        if entry.code is None and (self._short_lives < 2 or entry.calls > _WORTH_PACKING):
            entry.code = self._compile(inputs)
        return entry.code

    def _forget(self, key: tuple[int, ...]) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self._short_lives = self._short_lives + 1 if entry.calls <= _WORTH_PACKING else 0
