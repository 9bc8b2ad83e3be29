"""The tuning of one kernel of a graph: which schedule to try next, and which go into the final."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from random import Random
from typing import Any

from tilery.trials import comparison
from tilery.trials.comparison import Timing
from tilery.trials.database import Database
from tilery.trials.executors import run_job
from tilery.trials.log import TrialLog
from tilery.trials.records import Failed, Trial, Winner
from tilery.trials.tournament import Candidate, Tournament, fastest_trials
from tilery.tuning.extract_kernel import ExtractedKernel
from tilery.tuning.harness import PREPARATION_SECONDS, Baseline, cached_harness
from tilery.tuning.platforms import Platform
from tilery.tuning.search import Search
from tilery.tuning.space import Point, SearchSpace

_MAX_REPEATS = 200
"""A search that proposes so many known points in a row has nearly used up its space."""


class TuningTask:
    """Feeds one kernel's tournament from a search. The incumbent is the default schedule."""

    def __init__(
        self,
        name: str,
        kernel: ExtractedKernel,
        space: SearchSpace,
        platform: Platform,
        databases: Sequence[Database],
        executor: Executor,
    ) -> None:
        """Trials go to the first database. The winners of all enter the final, since its result replaces them."""
        self.name, self.key = name, kernel.key
        self._kernel, self._space, self._platform = kernel, space, platform
        self._database, self._databases, self._executor = databases[0], databases, executor
        self._log = TrialLog(self._database, self.key, name)
        self.trials = self._log.trials.values()
        """A live view of the trials of all runs."""
        self.default_seconds: float | None = None
        self.problem = ""
        """Why the kernel cannot be tuned; empty if it can."""
        self.baseline_seconds = 0.0
        """How long it took to check and time the default schedule."""
        self._tournament: Tournament[str | None] | None = None
        self._points: Iterator[Point] = iter(())
        self._running: dict[Future[Timing | Failed], Candidate[str | None]] = {}
        self._claims: set[str] = set()

    @property
    def started(self) -> int:
        """The number of trials that are finished or under way."""
        return len(self.trials) + len(self._claims)

    def begin(self, search: Search, seed: int) -> None:
        """Sets the order of the trials: what has won under other conditions, the search, then any point left."""
        random = Random(repr((seed, self.key, len(self.trials))))
        hints = map(self._space.at, [hint for each in self._databases for hint in each.winning_choices(self.key)])
        self._points = self._untried(itertools.chain(hints, search(self._space, self.trials, random)), self._space)

    def _untried(self, *streams: Iterable[Point]) -> Iterator[Point]:
        """The new points of each stream in turn. All but the last are given up once they keep repeating themselves."""
        seen = set(self._log.trials)
        if self._space.default is not None:
            seen.add(self._space.default.candidate)
        for stream in streams:
            repeats = 0
            for point in stream:
                if point.candidate not in seen:
                    seen.add(point.candidate)
                    repeats = 0
                    yield point
                elif (repeats := repeats + 1) > _MAX_REPEATS and stream is not streams[-1]:
                    break

    def prepare(self) -> Tournament[str | None] | None:
        """The tournament, or None if the kernel cannot be tuned. The first call checks and times the default."""
        if self._tournament is None and not self.problem:
            start, threads = time.monotonic(), self._platform.conditions.threads
            job = Baseline(kernel=self._kernel, platform=self._platform, threads=threads, limit=PREPARATION_SECONDS)
            result = run_job(self._executor, job, retries=True)
            self.baseline_seconds = time.monotonic() - start
            if isinstance(result, Failed):
                self.problem = f"{self.name!r} cannot be tuned, since its default schedule fails: {result.message}"
                return None
            self.default_seconds, setup_seconds = result
            make_harness, default = partial(cached_harness, self._kernel, self._platform), self._candidate(None, {})
            self._tournament = Tournament(self._log, make_harness, default, threads, self._executor, setup_seconds)
        return self._tournament

    def _candidate(self, plan: str | None, choices: Mapping[str, Any]) -> Candidate[str | None]:
        return Candidate(plan or "", choices, plan, self.default_seconds or 0)

    def start_trial(self) -> Future[Timing | Failed] | None:
        """Claims and submits the next point that no tuner has tried. None if there is none, or no tournament."""
        if (tournament := self.prepare()) is None:
            return None
        point = next((each for each in self._points if self._database.claim(self.key, each.candidate)), None)
        if point is None:
            return None
        self._claims.add(point.candidate)
        challenger = self._candidate(point.candidate, point.choices)
        self._running[future := tournament.start_screening(challenger)] = challenger
        return future

    def finish_trial(self, future: Future[Timing | Failed]) -> Trial:
        assert self._tournament is not None
        trial = self._tournament.finish_screening(self._running.pop(future), future)
        self._claims.remove(trial.candidate)
        return trial

    def release_claims(self) -> None:
        """Lets other tuners, or a later run, try the points whose trials were cut short."""
        while self._claims:
            self._database.release(self.key, self._claims.pop())

    @property
    def best_speedup(self) -> float:
        return max([1.0, *(trial.speedup or 0 for trial in self.trials)])

    def final_seconds(self, trial_seconds: float) -> float:
        """About how long `conclude` will take, if building a finalist takes as long as a trial."""
        if self.best_speedup <= comparison.MARGIN:
            return 0
        timing = comparison.seconds_for(comparison.FINAL_TURNS, self.default_seconds or 0)
        return comparison.FINALISTS * trial_seconds + timing

    def conclude(self) -> Winner | None:
        """Holds the final among the best trials of any tuner and the stored winners. None if there is no result."""
        self._log.reload()
        stored = [winner for each in self._databases for winner in each.winners([self.key]).values()]
        if not (self.trials or any(winner.candidate for winner in stored)) or (tournament := self.prepare()) is None:
            return None
        finalists = {each.candidate: each.choices for each in fastest_trials(self.trials, above=comparison.MARGIN)}
        wrong = {trial.candidate for trial in self.trials if trial.status == "wrong"}
        finalists |= {each.candidate: each.choices for each in stored if each.candidate and each.candidate not in wrong}
        result = tournament.final(itertools.starmap(self._candidate, finalists.items()), retries=True)
        if isinstance(result, Failed):
            self.problem = f"{self.name!r} keeps the schedule that it had, since its final failed: {result.message}"
            return None
        winner, timing = result
        self.default_seconds = timing.incumbent_seconds
        count = max([len(self.trials), *(each.trials for each in stored)])
        return Winner(winner.program, winner.choices, timing.speedup, count)
