"""Finds the wrong ones among results that should be equal, when no reference says which is right."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilery.dtypes import Array, as_dtype


@dataclass
class _Camp:
    results: Sequence[Array]
    changed: Array
    """For each element of all the results, whether it was written."""
    members: list[str]


class Consensus:
    def __init__(self, before: Sequence[Array], epsilon: float) -> None:
        """`before` is what the results held at the start, and `epsilon` that of the least precise float in play."""
        self._before, self._tolerance = before, math.sqrt(epsilon)
        self._camps: list[_Camp] = []

    def add(self, name: str, results: Sequence[Array]) -> None:
        for camp in self._camps:
            if all(_agreeing(*pair, self._tolerance).all() for pair in zip(camp.results, results, strict=True)):
                camp.members.append(name)
                return
        changed = [~_agreeing(*pair, 0) for pair in zip(self._before, results, strict=True)]
        self._camps.append(_Camp(results, np.concatenate([np.zeros(0, bool), *changed]), [name]))

    def faults(self) -> dict[str, str]:
        """Whoever writes only a part of what another does is wrong. Then the majority decides, and then the order."""
        whole = [camp for camp in self._camps if not any(self._is_part(camp, other) for other in self._camps)]
        best = max(whole, key=lambda camp: len(camp.members), default=None)
        return {
            name: self._difference(camp, best)
            for camp in self._camps
            if best is not None and camp is not best
            for name in camp.members
        }

    def _is_part(self, camp: _Camp, other: _Camp) -> bool:
        """Whether all that it does write is as in the other."""
        return bool((camp.changed < other.changed).any() and not (camp.changed & self._differing(camp, other)).any())

    def _differing(self, camp: _Camp, other: _Camp) -> Array:
        pairs = zip(other.results, camp.results, strict=True)
        return ~np.concatenate([_agreeing(*pair, self._tolerance) for pair in pairs])

    def _difference(self, camp: _Camp, best: _Camp) -> str:
        differing = self._differing(camp, best)
        how = "differ from the other configs'" if (differing & camp.changed).any() else "are left unwritten"
        return f"{np.count_nonzero(differing):,} of its {differing.size:,} results {how}"


def _agreeing(expected: Array, actual: Array, tolerance: float) -> Array:
    """Sums in another order differ by a share of their terms, for which the typical result stands."""
    if not as_dtype(expected.dtype).is_float:
        return np.asarray(expected == actual)
    with np.errstate(all="ignore"):
        wanted, got = expected.astype(np.float64), actual.astype(np.float64)
        sizes = np.abs(np.nan_to_num(wanted, nan=0, posinf=0, neginf=0))
        typical = sizes.sum() / max(1, np.count_nonzero(sizes))
        is_close = np.abs(got - wanted) <= tolerance * (sizes + typical)
        return np.asarray(is_close | (got == wanted) | (np.isnan(got) & np.isnan(wanted)))
