"""What `tune` returns."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilery.schedule.scheduler import Schedule
from tilery.trials.records import Trial


@dataclass(frozen=True)
class KernelResult:
    """One kernel, which stands for all in the graph that compute the same."""

    name: str
    share: float
    """Of the graph's time, with default schedules."""
    seconds: float
    """For one call, with the schedule that won."""
    speedup: float
    trials: list[Trial] = field(repr=False)
    """All that the database has for it, those of earlier runs first."""
    operations: int
    nbytes: int
    """Of the tensors that it reads and writes."""


@dataclass(frozen=True)
class TuningResult:
    schedule: Schedule = field(repr=False)
    """For the whole graph. `to_json()` gives a file that can be committed."""
    speedup: float
    """Over the default schedules, from rounds that had no part in the search. It is 1 if they won."""
    seconds: float
    """For one call of the graph."""
    trials: list[Trial] = field(repr=False)
    """Those of this run, in order."""
    kernels: list[KernelResult]
    """Those that were measured, the largest share first."""
    progress: list[float] = field(repr=False)
    """The best time so far before the first trial and after each, as the search estimated it."""
