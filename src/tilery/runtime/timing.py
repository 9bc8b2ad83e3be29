"""Times contestants against each other on a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

_IDLE_PATIENCE = 0.5
_IDLE_WINDOW = 0.011
"""Longer than a scheduler tick, which is how often the system accounts for the time of a running thread."""


@dataclass(frozen=True)
class Race:
    samples: Mapping[str, list[float]]
    """The seconds per call of each contestant, round by round."""

    def seconds(self, name: str) -> float:
        return statistics.median(self.samples[name])

    def speedup(self, name: str, over: str) -> float:
        """The median of the rounds' ratios, which cancels noise that lasts longer than a round."""
        return statistics.median(peer / own for peer, own in zip(self.samples[over], self.samples[name], strict=True))


def race(contestants: Mapping[str, Callable[[], object]], rounds: int = 11, turn_seconds: float = 0.01) -> Race:
    """Gives each contestant a turn in every round: a warm-up, then timed calls, then a wait until it is idle."""
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, call in contestants.items():
            calls = _call_for(call, turn_seconds / 2) * 2 - 1
            start = time.perf_counter()
            for _ in range(calls):
                call()
            samples[name].append((time.perf_counter() - start) / calls)
            wait_until_idle()
    return Race(samples)


def _call_for(call: Callable[[], object], seconds: float) -> int:
    calls, deadline = 0, time.perf_counter() + seconds
    while not calls or time.perf_counter() < deadline:
        call()
        calls += 1
    return calls


def wait_until_idle() -> None:
    """Waits for the other threads of this process to stop spinning. This one stays busy, to keep its core warm."""
    deadline = time.perf_counter() + _IDLE_PATIENCE
    while time.perf_counter() < deadline:
        before = time.process_time() - time.thread_time()
        _call_for(time.perf_counter, _IDLE_WINDOW)
        if time.process_time() - time.thread_time() - before < _IDLE_WINDOW / 10:
            return
