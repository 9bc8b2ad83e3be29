"""Finds faster schedules by trying them. `tilery.compile` then uses what was found."""

from tilery.trials.records import Trial
from tilery.tuning.cluster import RayExecutor
from tilery.tuning.results import KernelResult, TuningResult
from tilery.tuning.tuner import tune

__all__ = ["tune", "TuningResult", "KernelResult", "Trial", "RayExecutor"]
