"""`tune`: divides a budget of trials among a graph's kernels, and stores the winners."""

from __future__ import annotations

import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from numbers import Real
from pathlib import Path
from typing import Any, cast

from tilery.backends.compiling import backend_for
from tilery.backends.size_options import SizeOptions
from tilery.codegen.device import CPU, Device
from tilery.graph.graph import Graph
from tilery.runtime.devices import as_device
from tilery.runtime.gpu.device import Gpu
from tilery.schedule.descript import DescriptSpace
from tilery.support.errors import ArgumentError, TuningError, brief, choices
from tilery.support.integer_checks import whole_number
from tilery.support.target import target_for
from tilery.trials.conditions import Conditions
from tilery.trials.database import Database
from tilery.trials.executors import SynchronousExecutor
from tilery.trials.location import tuning_database
from tilery.trials.records import Trial, Winner
from tilery.trials.workers import stop_workers
from tilery.tuning.cluster import RayExecutor
from tilery.tuning.declared_space import DeclaredSpace
from tilery.tuning.extract_kernel import ExtractedKernel
from tilery.tuning.extras import extra
from tilery.tuning.in_place_timing import GraphProfile
from tilery.tuning.platforms import CpuPlatform, GpuPlatform, Platform
from tilery.tuning.results import KernelResult, TuningResult
from tilery.tuning.roofline import operation_count
from tilery.tuning.search import SEARCHES, Search
from tilery.tuning.space import Space
from tilery.tuning.tasks import TuningTask

DEFAULT_SECONDS = 60
_MAX_TRIALS = 1 << 40

Listener = Callable[[Trial, float], object]


def tune(
    graph: Graph,
    trials: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    database: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    *,
    search: str = "guided",
    on_trial: Listener | None = None,
    hints: Mapping[str, int] | None = None,
    space: DescriptSpace | None = None,
    backend: str = "llvm",
    device: Device | str | None = None,
    tf32: bool = False,
) -> TuningResult:
    """Searches for faster schedules, which `tilery.compile` uses from then on.

    It stops after `trials` new trials or about `seconds`, whichever comes first; given neither, after a minute.
    It goes on from the trials in `database`, and adds its own. `executor`, such as a `RayExecutor`, runs them
    elsewhere. `search` is "guided", which needs the extra `tune`, "random" or "exhaustive". `on_trial` is called
    with each trial and the graph's best seconds so far. Open sizes are tuned at their `hints`, and `compile` uses the
    result when it is given the same. With `space`, only its node is tuned, and only its schedules are tried.

    On the `device` "cuda" it searches tiles, warps, stages and split sums, for a `compile` with the same `tf32`.
    """
    platform = _platform(graph, backend, as_device(device), bool(tf32), has_space=space is not None)
    deadline = _deadline(trials, seconds)
    count = _MAX_TRIALS if trials is None else whole_number(trials, "tune: trials", 0, _MAX_TRIALS)
    whole_number(seed, "tune: seed", 0, 1 << 64)
    _check_arguments(graph, database, executor, search, on_trial)
    if space is not None and not (isinstance(space, DescriptSpace) and space.graph is graph and graph.is_static):
        raise ArgumentError(
            f"tune: space must be a DescriptSpace of the same graph, with no open sizes; got {brief(space)}"
        )
    if isinstance(platform, GpuPlatform) and (space is not None or isinstance(executor, RayExecutor)):
        raise ArgumentError("tune: a space and a Ray cluster are for the CPU; a GPU is tuned here, in its own space")
    try:
        run = _TuningRun(
            graph,
            platform,
            SizeOptions.checked(graph, hints, None),
            Path(database or tuning_database()),
            executor or SynchronousExecutor(),
            space,
        )
        run.search(SEARCHES[search], int(seed), count, deadline, on_trial)
        return run.conclude()
    finally:
        stop_workers()


def _platform(graph: Graph, backend: str, device: Device, allows_tf32: bool, has_space: bool) -> Platform:
    chosen = backend_for(device, backend)(graph)
    if isinstance(device := chosen.device_for(device), Gpu):
        return GpuPlatform(device, allows_tf32)
    if device != CPU or chosen.name != "llvm":
        raise ArgumentError("tune: it tunes the llvm back end for the CPU, and the triton back end for a GPU")
    target_for().check_runnable()
    return CpuPlatform(target_for(), keeps_products=has_space)


def _deadline(trials: int | None, seconds: Any) -> float:
    if seconds is None:
        seconds = DEFAULT_SECONDS if trials is None else math.inf
    elif (
        isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < cast(float, seconds) < sys.float_info.max
    ):
        raise ArgumentError(f"tune: seconds must be a number above 0, got {brief(seconds)}")
    return time.monotonic() + float(seconds)


def _check_arguments(graph: Graph, database: Any, executor: Any, search: Any, on_trial: Any) -> None:
    if reason := graph.why_specialised or graph.why_staged:
        raise ArgumentError(
            f"tune: {graph.name!r} is not one program: {reason}. "
            "Tune graph.specialised(types) or from_onnx(path, shapes), or a part of it"
        )
    if not isinstance(database, str | os.PathLike | None) or "\0" in str(database):
        raise ArgumentError(f"tune: database must be a path, got {brief(database)}")
    if not isinstance(executor, Executor | None):
        raise ArgumentError(f"tune: executor must be a concurrent.futures.Executor, got {brief(executor)}")
    if not isinstance(search, str) or search not in SEARCHES:
        raise ArgumentError(f"tune: unknown search {brief(search)}; the searches are {choices(SEARCHES)}")
    if on_trial is not None and not callable(on_trial):
        raise ArgumentError(f"tune: on_trial must be a function, got {brief(on_trial)}")
    if search == "guided":
        extra("sklearn")


def _open_databases(path: Path, conditions: Conditions) -> list[Database]:
    """The database at `path`, followed by the one that `compile` reads if that is another file and can be used."""
    chosen, usual = Database(path, conditions), Database(tuning_database(), conditions)
    chosen.create()
    if usual.path == path:
        return [chosen]
    try:
        usual.create()
    except TuningError as problem:
        warnings.warn(f"compile will not use the result by itself: {problem}", stacklevel=4)
        return [chosen]
    return [chosen, usual]


class _TuningRun:
    """One call of `tune`, with a task for each distinct kernel that can be tuned."""

    def __init__(
        self,
        given: Graph,
        platform: Platform,
        sizes: SizeOptions,
        path: Path,
        executor: Executor,
        space: DescriptSpace | None,
    ) -> None:
        self._graph, self._platform, self._sizes, self._executor = given, platform, sizes, executor
        graph = given if given.is_static else sizes.at_hints(given)
        self._databases = _open_databases(path, platform.conditions)
        partition = platform.partition(graph)
        running = [part for part in partition.parts if not part.folds]
        tunable = [part for part in running if part.is_tunable and part.kernel.node.uid not in partition.copies]
        declared = None if space is None else DeclaredSpace(space, tunable)
        self._parts = {part.key: part for part in reversed(tunable if declared is None else [declared.part])}
        is_single_kernel = len(running) == len(tunable) == 1
        self._profile = (
            None if is_single_kernel else GraphProfile(partition, platform, executor, is_model=graph.is_model)
        )
        self._shares = self._profile.shares if self._profile else dict.fromkeys(self._parts, 1.0)
        self._tasks = [
            TuningTask(
                part.kernel.node.name,
                ExtractedKernel.of(part, partition, is_model=graph.is_model),
                declared or Space(part, platform),
                platform,
                self._databases,
                executor,
            )
            for part in sorted(self._parts.values(), key=lambda part: -self._shares[part.key])
        ]
        self._trials: list[Trial] = []
        self._progress = [self._best_relative_time()]
        """The graph's best time before the first trial and after each, as a fraction of the default's."""

    def _best_relative_time(self) -> float:
        """The graph's estimated time with each kernel's best schedule so far, as a fraction of the default's."""
        return 1 - sum(self._shares[task.key] * (1 - 1 / task.best_speedup) for task in self._tasks)

    @property
    def _default_seconds(self) -> float:
        return self._profile.seconds if self._profile else self._tasks[0].default_seconds or math.nan

    def search(self, search: Search, seed: int, count: int, deadline: float, on_trial: Listener | None) -> None:
        """Runs trials until `count` of them are done, the time is up or the spaces are used up."""
        active, start = list(self._tasks), time.monotonic()
        pending: dict[Future[Any], TuningTask] = {}
        for task in active:
            task.begin(search, seed)
        try:
            while True:
                while active and len(pending) < max(1, getattr(self._executor, "slots", 1)):
                    if len(self._trials) + len(pending) >= count or self._is_out_of_time(start, deadline):
                        break
                    # Each kernel gets trials in proportion to its share of the time (the D'Hondt method).
                    task = max(active, key=lambda task: self._shares[task.key] / (1 + task.started))
                    if (future := task.start_trial()) is None:
                        active.remove(task)
                    else:
                        pending[future] = task
                if not pending:
                    return
                for future in wait(pending, return_when=FIRST_COMPLETED).done:
                    self._trials.append(pending.pop(future).finish_trial(future))
                    self._progress.append(self._best_relative_time())
                    if on_trial is not None:
                        on_trial(self._trials[-1], self._progress[-1] * self._default_seconds)
        finally:
            for task in self._tasks:
                task.release_claims()

    def _is_out_of_time(self, start: float, deadline: float) -> bool:
        """Whether the finals need the time that is left. They get half of the budget at most, and one trial always
        runs.
        """
        if not self._trials:
            return False
        now = time.monotonic()
        trial_seconds = (now - start - sum(task.baseline_seconds for task in self._tasks)) / len(self._trials)
        finals = sum(task.final_seconds(trial_seconds) for task in self._tasks)
        confirmation = self._profile.confirmation_seconds if self._profile else 0
        return now + min(finals + confirmation, (deadline - start) / 2) > deadline

    def conclude(self) -> TuningResult:
        """Holds each kernel's final, confirms the winners in the whole graph, and stores them."""
        winners = {task.key: winner for task in self._tasks if (winner := task.conclude())}
        if self._profile is None:
            self._tasks[0].prepare()  # with no trial, nothing has timed the default yet
        problems = [task.problem for task in self._tasks if task.problem]
        if problems and not winners:
            raise TuningError(problems[0])
        for problem in problems:
            warnings.warn(problem, stacklevel=3)
        speedup = max([1.0, *(winner.speedup for winner in winners.values())])
        if self._profile is not None:
            winners, speedup = self._profile.confirmed(winners)
        for database in self._databases:
            for key, winner in winners.items():
                database.record_winner(key, winner)
        return TuningResult(
            self._platform.schedule(self._graph, self._sizes, winners),
            speedup,
            self._default_seconds / speedup,
            self._trials,
            [self._summary(task, winners[task.key]) for task in self._tasks if task.key in winners],
            [share * self._default_seconds for share in self._progress],
        )

    def _summary(self, task: TuningTask, winner: Winner) -> KernelResult:
        kernel = self._parts[task.key].kernel
        return KernelResult(
            task.name,
            self._shares[task.key],
            (task.default_seconds or math.nan) / winner.speedup,
            winner.speedup,
            list(task.trials),
            operation_count([kernel.node, *kernel.producers, *kernel.consumers]),
            sum(tensor.nbytes for tensor in (*kernel.tensors, kernel.output)),
        )
