"""The search space of one kernel: every plan that the default scheduler gives if its decisions go another way.

The scheduler asks a `Decider` at each choice. Later questions depend on earlier answers, so the space is a tree, and a
point is found by running the scheduler.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, cast

from tilery.schedule.defaults.decisions import Choice
from tilery.schedule.lowering.partition import Part
from tilery.tuning.platforms import Platform


@dataclass(frozen=True)
class Decision:
    """One question that the scheduler asked, such as a tile size, with its own answer."""

    name: str
    default: Any
    options: list[Any]
    """Sorted, and including the default."""


@dataclass(frozen=True)
class Point:
    """One schedule of the space, with the decisions that led to it."""

    candidate: str
    """Its plan or its tiling, as text."""
    decisions: list[Decision]
    choices: dict[str, Any]
    """The answers that differ from their decision's default, by name. In a declared space, all of them."""

    @property
    def values(self) -> dict[str, Any]:
        """The answer to every decision, by name."""
        return {each.name: self.choices.get(each.name, each.default) for each in self.decisions}


class SearchSpace(Protocol):
    """What a search needs of a space."""

    @property
    def default(self) -> Point | None:
        """The point that is the kernel's default schedule, if there is one."""

    def at(self, choices: Mapping[str, Any]) -> Point:
        """The point with these choices, or one that is near them."""

    def picked(self, pick: Callable[[Decision], Any]) -> Point:
        """The point that results if `pick` answers the decisions."""

    def __iter__(self) -> Iterator[Point]:
        """Every point but the default."""


class Space:
    """The schedules of one kernel on one platform."""

    def __init__(self, part: Part, platform: Platform) -> None:
        self._part, self._platform = part, platform
        self.default = self.at({})

    def at(self, choices: Mapping[str, Any]) -> Point:
        """The point with these choices. One that is not on offer becomes the nearest size, or else the default."""
        return self.picked(lambda decision: _nearest(decision, choices.get(decision.name, decision.default)))

    def picked(self, pick: Callable[[Decision], Any]) -> Point:
        """Runs the default scheduler, with `pick` answering each decision that has several options."""
        decisions, choices = [], {}

        def decide(name: str, default: Choice, options: Iterable[Choice]) -> Choice:
            decision = Decision(name, default, sorted({default, *options}))
            if len(decision.options) == 1:
                return default
            decisions.append(decision)
            if (value := pick(decision)) != default:
                choices[name] = value
            return cast(Choice, value)

        return Point(self._platform.candidate(self._part, decide), decisions, choices)

    def __iter__(self) -> Iterator[Point]:
        """Every point: first those that change one decision, then two, and so on."""
        for changes in itertools.count(1):
            points = self._with_changes(self.default, 0, changes)
            if (first := next(points, None)) is None:
                return
            yield first
            yield from points

    def _with_changes(self, point: Point, start: int, changes: int) -> Iterator[Point]:
        """The points that differ from `point` in exactly `changes` of its decisions from position `start` on."""
        for place, decision in enumerate(point.decisions[start:], start):
            for option in decision.options:
                if option != decision.default:
                    changed = self.at(point.choices | {decision.name: option})
                    yield from [changed] if changes == 1 else self._with_changes(changed, place + 1, changes - 1)


def _nearest(decision: Decision, wanted: Any) -> Any:
    if type(wanted) is type(decision.default) is int:
        return min(decision.options, key=lambda option: abs(option - wanted))
    return next((option for option in decision.options if option == wanted), decision.default)
