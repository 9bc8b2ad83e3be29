"""Finds the schedules that a tuner has stored for a graph's kernels."""

import json
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from tilery.backends.compilation import structure
from tilery.backends.size_options import SizeOptions
from tilery.codegen import cache
from tilery.graph.graph import Graph
from tilery.schedule.files import plan_from_text
from tilery.schedule.lowering.partition import Part, Partition
from tilery.schedule.plan import Tuned
from tilery.support import forks
from tilery.support.errors import GraphError, ScheduleError, TuningError
from tilery.support.target import Target
from tilery.trials.conditions import Conditions
from tilery.trials.location import exists, tuning_database
from tilery.trials.records import Winner

Found = TypeVar("Found")
TunedPlans = Callable[[Graph, Target], Mapping[str, Tuned]]
"""What a tuner has found for the kernels of a graph of known sizes, by `Part.key`."""


def as_tuned(winners: Mapping[str, Winner]) -> dict[str, Tuned]:
    return {
        key: Tuned(None, f"tuned: none of {each.trials} trials beat the default schedule")
        if each.candidate is None
        else Tuned(
            plan_from_text(each.candidate),
            f"tuned: {each.speedup:.2f} times as fast as the default schedule, after {each.trials} trials",
        )
        for key, each in winners.items()
    }


def stored_plans(graph: Graph, target: Target) -> dict[str, Tuned]:
    return stored(graph, Conditions.of(target), partial(_kernel_keys, target), as_tuned) if has_database() else {}


def stored(
    graph: Graph,
    conditions: Conditions,
    keys: Callable[[Graph], list[str]],
    read: Callable[[Mapping[str, Winner]], dict[str, Found]],
) -> dict[str, Found]:
    """What `read` makes of the winners for the graph's keys. A database that cannot be used gives a warning."""
    with forks.postponed():
        from tilery.trials.database import Database  # most programs never need SQLite

    try:
        return read(Database(tuning_database(), conditions).winners(keys(graph)))
    except (TuningError, ScheduleError) as problem:
        warnings.warn(f"{graph.name} gets its default schedules: {problem}", stacklevel=3)
        return {}


def _kernel_keys(target: Target, graph: Graph) -> list[str]:
    """The keys that its kernels are tuned under. They are cached: fusing a model takes longer than loading it."""

    def listed() -> bytes:
        return json.dumps(
            sorted({part.key for part in Partition(graph, {}, machine=target).parts if part.is_tunable})
        ).encode()

    keys: list[str] = json.loads(
        cache.cached_bytes(f"kernels of {structure(graph)} with {sorted(target.features)}", listed)
    )
    return keys


def tuned_at_hints(graph: Graph, sizes: SizeOptions, target: Target, find: TunedPlans) -> dict[str, Tuned]:
    """The tuned plans for a graph with open sizes: those of the same kernels at the likely sizes."""
    if find is stored_plans and not has_database():
        return {}
    try:
        fixed = sizes.at_hints(graph)
    except GraphError:  # the default hints need not be legal sizes
        return {}
    if not (found := find(fixed, target)):
        return {}
    by_form = {_form(part): found[part.key] for part in Partition(fixed, {}, machine=target).parts if part.key in found}
    with sizes.applied_to(graph):
        return {
            part.key: by_form[_form(part)]
            for part in Partition(graph, {}, machine=target).parts
            if _form(part) in by_form
        }


def _form(part: Part) -> tuple[object, ...]:
    """What a plan depends on, other than sizes."""
    return part.kernel.node.uid, tuple(part.kernel.inlined_inputs), bool(part.kernel.consumers)


def has_database() -> bool:
    return exists(tuning_database())
