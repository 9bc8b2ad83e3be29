"""What `tune` returns."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilery.schedule.scheduler import Schedule
from tilery.trials.records import Trial


@dataclass(frozen=True)
class KernelResult:
    """The result for one kernel. Kernels of the graph that compute the same are tuned once, and share it."""

    name: str
    share: float
    """Its fraction of the graph's time, with default schedules."""
    seconds: float
    """The time of one call, with the schedule that won."""
    speedup: float
    trials: list[Trial] = field(repr=False)
    """All the trials that the database has for it, those of earlier runs first."""
    operations: int
    """The arithmetic operations of one call; a multiply-add counts as two."""
    nbytes: int
    """The size of the tensors that it reads and writes."""


@dataclass(frozen=True)
class TuningResult:
    """What one call of `tune` has found."""

    schedule: Schedule = field(repr=False)
    """The best schedule for the whole graph. `to_json()` gives a file that can be committed. For a GPU it is empty."""
    speedup: float
    """The speedup over the default schedules, measured afresh after the search. It is 1 if they won."""
    seconds: float
    """The time of one call of the graph, with that schedule."""
    trials: list[Trial] = field(repr=False)
    """The trials of this run, in order."""
    kernels: list[KernelResult]
    """The kernels that were measured, the one with the largest share of the time first."""
    progress: list[float] = field(repr=False)
    """The best time so far before the first trial and after each, as the search estimated it."""
