"""Picks the fastest of a fixed list of launches, and times only those that the database has not seen."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilery.dtypes import Array
from tilery.errors import TuningError
from tilery.trials import contest, launches
from tilery.trials.consensus import Consensus
from tilery.trials.contest import Timing, as_trial
from tilery.trials.database import Database
from tilery.trials.launches import Launch, Snapshot
from tilery.trials.records import Failed, Trial, Winner
from tilery.trials.workers import perform

_FIRST_CALL_SECONDS = 60
"""The limit until some launch has shown how long one takes."""
_SLOWEST = 25
"""A config may well take that many times as long as another."""


@dataclass(frozen=True)
class Entry:
    candidate: str
    config: Mapping[str, Any]
    launch: Launch | Failed


class Tournament:
    """The last winner stands, or else the first entry that is right. The one that stands wins ties."""

    def __init__(self, name: str, key: str, entries: Sequence[Entry], database: Database, threads: int) -> None:
        self._name, self._key, self._database, self._threads = name, key, database, threads
        self._entries = {entry.candidate: entry for entry in entries}
        self._launches = {each.candidate: each.launch for each in entries if isinstance(each.launch, Launch)}
        self._known = {trial.candidate: trial for trial in database.trials(key)}
        self._last = database.winners([key]).get(key)
        self._seconds: dict[str, float] = {}
        """Of one launch, for each entry that is still in."""
        self.trials: list[Trial] = []
        """The new ones."""

    def settled(self) -> Entry | None:
        """The last winner, if it has met all the others."""
        if self._last and self._last.candidate in self._launches and self._launches.keys() <= set(self._last.rivals):
            return self._entries[self._last.candidate]
        return None

    def play(self, snapshot: Snapshot, epsilon: float) -> Entry:
        self._check(snapshot, epsilon)
        standing, beaten = next(iter(self._seconds)), set[str]()
        if self._last and self._last.candidate in self._seconds:
            standing, beaten = self._last.candidate, set(self._last.rivals)
        challengers = [each for each in self._seconds if each != standing and each not in beaten & self._known.keys()]
        for each in (each for each in challengers if each not in self._known):
            terms = self._terms(snapshot, [standing, each], 2 * contest.SCREENING_ROUNDS)
            job = launches.Screening(standing=self._launches[standing], launch=self._launches[each], **terms)
            self._record(each, perform(job))
        ranked = sorted(challengers, key=lambda each: -(self._known[each].speedup or 0))[: contest.FINALISTS]
        best, speedup = self._final(snapshot, standing, [each for each in ranked if self._known[each].speedup])
        winner = Winner(best, self._entries[best].config, speedup, len(self._known), sorted({*beaten, *self._launches}))
        self._database.crown(self._key, winner)
        return self._entries[best]

    def _check(self, snapshot: Snapshot, epsilon: float) -> None:
        """Those that were outvoted before take part again, since a new entry may side with them."""
        consensus = Consensus([snapshot.array(place) for place in snapshot.written], epsilon)
        failures: dict[str, Failed] = {}
        for name in self._entries:
            if isinstance(result := self._probe(name, snapshot), Failed):
                failures[name] = result
            else:
                self._seconds[name], results = result
                consensus.add(name, results)
        if not self._seconds:  # nothing is recorded, since the fault may lie with the arguments
            raise TuningError(f"{self._name}: every config fails; the first: {next(iter(failures.values())).message}")
        for name, fault in consensus.faults().items():
            failures[name] = Failed("wrong", fault)
            del self._seconds[name]
        for name in self._entries:
            if name in self._known and self._known[name].status != (
                failures[name].status if name in failures else "ok"
            ):
                del self._known[name]
            if name in failures and name not in self._known:
                self._record(name, failures[name])

    def _probe(self, name: str, snapshot: Snapshot) -> tuple[float, list[Array]] | Failed:
        if isinstance(launch := self._entries[name].launch, Failed):
            return launch
        if (known := self._known.get(name)) and known.status in ("crashed", "timeout"):
            return Failed(known.status, known.message)
        limit = contest.time_limit(1, _SLOWEST * min(self._seconds.values())) if self._seconds else _FIRST_CALL_SECONDS
        return perform(launches.Probe(snapshot=snapshot, launch=launch, threads=self._threads, limit=limit))

    def _final(self, snapshot: Snapshot, standing: str, finalists: list[str]) -> tuple[str, float]:
        terms = self._terms(snapshot, [standing, *finalists], contest.FINAL_TURNS)
        rivals = [self._launches[each] for each in finalists]
        result = perform(launches.Final(standing=self._launches[standing], finalists=rivals, **terms))
        if isinstance(result, Failed):
            raise TuningError(f"{self._name}: the best configs could not be timed again: {result.message}")
        place, timing = result
        if standing not in self._known:
            self._record(standing, Timing(timing.seconds * timing.speedup, 1.0))
        return standing if place is None else finalists[place], timing.speedup

    def _terms(self, snapshot: Snapshot, names: list[str], turns: int) -> dict[str, Any]:
        expected = contest.seconds_for(turns, max(self._seconds[name] for name in names))
        return {"snapshot": snapshot, "threads": self._threads, "limit": contest.time_limit(len(names), expected)}

    def _record(self, name: str, result: Timing | Failed) -> None:
        self._known[name] = trial = as_trial(self._name, name, self._entries[name].config, result)
        self._database.record(self._key, trial)
        self.trials.append(trial)
