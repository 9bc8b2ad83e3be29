"""Times kernels inside their graph, where the caches are as the other kernels leave them."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from tilery.backends.compilation import parameter_of
from tilery.backends.validation import random_inputs
from tilery.codegen.loader.parameters import Parameter
from tilery.schedule.lowering.partition import Partition
from tilery.support.dtypes import Array
from tilery.support.errors import TuningError
from tilery.trials import comparison
from tilery.trials.executors import run_job
from tilery.trials.records import Failed, Winner
from tilery.trials.workers import Job
from tilery.tuning.harness import PREPARATION_SECONDS
from tilery.tuning.platforms import Platform, ProfiledBuild

_PROFILE_ROUNDS = 5


@dataclass(frozen=True, kw_only=True)
class LayerTiming(Job[Array]):
    """Runs profiled builds of one graph in turns. Gives the seconds, indexed by round, build and layer."""

    builds: Sequence[ProfiledBuild]
    inputs: Sequence[Parameter]
    is_model: bool
    rounds: int

    def run(self) -> Array:
        timers, inputs = [build.load() for build in self.builds], random_inputs(self.inputs, for_model=self.is_model)
        laps = [[timer(inputs) for timer in timers] for _ in range(self.rounds + 1)]
        return np.asarray(np.maximum(laps[1:], 1e-9))  # round 0 is a warm-up


class GraphProfile:
    """A graph's time with default schedules, and each distinct kernel's share of it."""

    def __init__(self, partition: Partition, platform: Platform, executor: Executor, *, is_model: bool) -> None:
        start = time.monotonic()
        self._executor, self._is_model = executor, is_model
        self._graph, self._platform = partition.graph, platform
        self._default = platform.profiled(partition.graph, {})
        keys = {part.kernel.node.uid: part.key for part in partition.parts}
        self._layers: dict[str, list[int]] = defaultdict(list)
        for place, uid in enumerate(self._default.layers):
            self._layers[keys[uid]].append(place)
        laps = np.median(self._layer_seconds([self._default], _PROFILE_ROUNDS)[:, 0], axis=0)
        self.seconds = float(laps.sum())
        self.shares = {key: float(laps[places].sum()) / self.seconds for key, places in self._layers.items()}
        self.confirmation_seconds = time.monotonic() - start + 2 * comparison.CONFIRMATION_ROUNDS * self.seconds
        """About how long `confirmed` will take."""

    def _layer_seconds(self, builds: list[ProfiledBuild], rounds: int) -> Array:
        job = LayerTiming(
            builds=builds,
            inputs=list(map(parameter_of, self._graph.inputs_nodes)),
            is_model=self._is_model,
            rounds=rounds,
            threads=self._platform.conditions.threads,
            limit=PREPARATION_SECONDS,
        )
        if isinstance(laps := run_job(self._executor, job, retries=True), Failed):
            raise TuningError(f"{self._graph.name} cannot be timed on random inputs: {laps.message}")
        return laps

    def confirmed(self, winners: Mapping[str, Winner]) -> tuple[dict[str, Winner], float]:
        """Keeps each winner only if it also wins inside the graph. Returns the winners and the graph's speedup."""
        verdicts, saved = dict(winners), 0.0
        if not (changed := [key for key, winner in winners.items() if winner.candidate]):
            return verdicts, 1.0
        laps = self._layer_seconds(
            [self._default, self._platform.profiled(self._graph, winners)], comparison.CONFIRMATION_ROUNDS
        )
        for key in changed:
            default, tuned = laps[:, :, self._layers[key]].sum(axis=2).T
            if comparison.is_win(list(default / tuned)):
                verdicts[key] = replace(winners[key], speedup=float(np.median(default / tuned)))
                saved += float(np.median(default)) * (1 - 1 / verdicts[key].speedup)
            else:
                verdicts[key] = Winner(None, {}, 1.0, winners[key].trials)
        self.seconds = float(np.median(laps[:, 0].sum(axis=1)))
        return verdicts, self.seconds / (self.seconds - saved)
