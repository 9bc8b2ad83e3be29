"""Searches for faster schedules for a graph by timing them. `tilery.compile` then uses what was found.

Read `tuner` (the entry point and the budget), `tasks` (one kernel's trials), `space`, `declared_space` and `search`
(what is tried), then `extract_kernel` and `harness` (how a worker runs it) and `in_place_timing` (the check in the
whole graph). `platforms` has what differs between a CPU and a GPU. `cluster` runs trials on Ray; `roofline` and `plots`
report on them. Screening, finals and the database are in `trials`. It may import `op`, `backends` and all below.
"""

from tilery.trials.records import Trial
from tilery.tuning.cluster import RayExecutor
from tilery.tuning.results import KernelResult, TuningResult
from tilery.tuning.tuner import tune

__all__ = ["tune", "TuningResult", "KernelResult", "Trial", "RayExecutor"]
