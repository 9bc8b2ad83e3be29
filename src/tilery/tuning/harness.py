"""The graph tuner's harness: builds schedules for one kernel in a worker, and checks them against the interpreter."""

from __future__ import annotations

import time
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tilery.backends.validation import expected_outputs, first_mismatch
from tilery.support.errors import ScheduleError
from tilery.trials.comparison import Timer
from tilery.trials.harness import Harness
from tilery.trials.records import Failed
from tilery.trials.workers import Job
from tilery.tuning.extract_kernel import ExtractedKernel
from tilery.tuning.platforms import Platform

PREPARATION_SECONDS = 600
"""The time limit for interpreting a kernel, or for loading a model."""


class ScheduleHarness(Harness[str | None]):
    """A kernel with random inputs and the interpreter's result. A program is a candidate; None is the default."""

    def __init__(self, kernel: ExtractedKernel, platform: Platform) -> None:
        self._platform, start = platform, time.perf_counter()
        for positive in (False, True):  # NaNs would hide a wrong result, and positive inputs seldom give them
            self._graph = kernel.graph(positive=positive)
            self._inputs = kernel.random(self._graph.inputs_nodes, seed=0, positive=positive)
            with np.errstate(all="ignore"):
                self._expected = expected_outputs(self._graph, self._inputs)
            if np.isfinite(self._expected[0].values.astype(np.float64)).all():
                break
        parts = [part for part in platform.partition(self._graph).parts if not part.folds]
        if [part.key for part in parts] != [kernel.key]:
            raise ScheduleError("apart from its graph it is fused differently")
        self._node = parts[0].kernel.node
        self._default = self._compiled(None)
        self.outputs = [parameter.empty() for parameter in self._default.outputs]
        self.setup_seconds = time.perf_counter() - start

    def build(self, program: str | None) -> Timer:
        executable = self._default if program is None else self._compiled(program)
        return partial(executable.time, self._inputs, self.outputs)

    def check(self, timer: Timer) -> Failed | None:
        """The outputs are poisoned first, so that an element left unwritten shows."""
        for output, reference in zip(self.outputs, self._expected, strict=True):
            output[...] = reference.poison()
        timer(1)
        mismatch = first_mismatch(self._expected, self.outputs)
        return Failed("wrong", mismatch) if mismatch else None

    def _compiled(self, candidate: str | None) -> Any:
        return self._platform.compiled(self._graph, {} if candidate is None else {self._node.uid: candidate})


@lru_cache(16)
def cached_harness(kernel: ExtractedKernel, platform: Platform) -> ScheduleHarness:
    """A worker keeps its harnesses between jobs, since the interpreter is slow."""
    return ScheduleHarness(kernel, platform)


@dataclass(frozen=True, kw_only=True)
class Baseline(Job[tuple[float, float]]):
    """Checks the default schedule. Gives the seconds of one call, and those that making the harness took."""

    kernel: ExtractedKernel
    platform: Platform

    def run(self) -> tuple[float, float] | Failed:
        harness = cached_harness(self.kernel, self.platform)
        default = harness.build(None)
        return harness.check(default) or (min(default(1) for _ in range(3)), harness.setup_seconds)
