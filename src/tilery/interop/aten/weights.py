"""Keeps a part's code with its parameters packed, for as long as they stay the same.

One graph serves every module of its class, so there is an entry for each set of parameters.
"""

import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Generic, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tilery.arrays.torch_tensors import ORDINARY_TYPES, sampler

Code = TypeVar("Code")

_WORTH_PACKING = 8
"""The calls that weights must last to repay their packing."""
_version_of = attrgetter("_version")


class _Fingerprint:
    """Notices a change by version counters and addresses, and by samples, since `.data` and batch norms count none."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self._read_samples = sampler(weights)
        self._marks, self._samples = self._marks_of(weights), self._read_samples()
        self._is_stale = False
        _fingerprints[id(self)] = self

    def _marks_of(self, weights: Sequence[Any]) -> tuple[list[int], list[int]]:
        return list(map(torch.Tensor.data_ptr, weights)), list(map(_version_of, weights))

    def matches(self, weights: Sequence[Any]) -> bool:
        return not self._is_stale and self._marks_of(weights) == self._marks and self._read_samples() == self._samples

    def note_written(self, addresses: set[int]) -> None:
        self._is_stale |= not addresses.isdisjoint(self._marks[0])


_fingerprints: weakref.WeakValueDictionary[int, _Fingerprint] = weakref.WeakValueDictionary()


def _note_fused_step(optimiser: Any, *_: Any) -> None:
    """A fused optimiser counts no version, and may change only a few rows of an embedding, which samples miss."""
    if stepped := [each for group in optimiser.param_groups if group.get("fused") for each in group["params"]]:
        _note_stepped(stepped)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _note_stepped(stepped: Sequence[Any]) -> None:
    addresses = {each.data_ptr() for each in stepped if each.grad is not None and type(each) in ORDINARY_TYPES}
    for reference in _fingerprints.valuerefs() if addresses else ():  # a list, so other threads may add more
        if (fingerprint := reference()) is not None:
            fingerprint.note_written(addresses)


register_optimizer_step_post_hook(_note_fused_step)


class _Entry(Generic[Code]):
    def __init__(self, inputs: Sequence[Any], places: Sequence[int], forget: Callable[[Any], None]) -> None:
        self.references = [weakref.ref(inputs[place], forget) for place in places]
        self.places = [place for place in places if not inputs[place].is_inference()]
        """Of those to pack. A tensor that was made in inference mode has no version counter to show a write."""
        self.fingerprint = _Fingerprint([inputs[place] for place in self.places])
        self.code: Code | None = None
        self.calls = 0


class WeightCache(Generic[Code]):
    def __init__(self, places: Sequence[int], compile: Callable[[Sequence[Any], Sequence[int]], Code]) -> None:
        self._places, self._compile = places, compile
        self._entries: dict[tuple[int, ...], _Entry[Code]] = {}
        self._short_lives = 0
        """How many times in a row weights have changed, or been freed, before they had repaid their packing."""

    def code_for(self, inputs: Sequence[Any]) -> Code | None:
        """None while the weights change so often that the caller should pass them as inputs."""
        weights = [inputs[place] for place in self._places]
        entry = self._entries.get(key := tuple(map(id, weights)))
        if entry is not None and len(entry.places) < len(weights):
            weights = [inputs[place] for place in entry.places]
        if entry is None or not entry.fingerprint.matches(weights):
            self._forget(key)
            entry = self._entries[key] = _Entry(inputs, self._places, lambda _: self._forget(key))
        entry.calls += 1
        if entry.code is None and entry.places and (self._short_lives < 2 or entry.calls > _WORTH_PACKING):
            entry.code = self._compile(inputs, entry.places)
        return entry.code

    def _forget(self, key: tuple[int, ...]) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self._short_lives = self._short_lives + 1 if entry.calls <= _WORTH_PACKING else 0
