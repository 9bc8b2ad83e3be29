"""Finds the tilings that a tuner has stored for a graph's kernels."""

import json
from collections.abc import Mapping
from typing import Any

from tilery.backends.size_options import SizeOptions
from tilery.backends.stored_plans import has_database, stored
from tilery.graph.graph import Graph
from tilery.runtime.gpu.device import Gpu
from tilery.schedule.lowering.partition import Partition
from tilery.support.errors import GraphError, ScheduleError, brief
from tilery.trials.conditions import Conditions
from tilery.trials.records import Winner


def stored_choices(graph: Graph, sizes: SizeOptions, gpu: Gpu, allows_tf32: bool) -> dict[str, Mapping[str, Any]]:
    """By the uid of the node. A graph with open sizes gets those of the same kernels at the likely sizes."""
    if not has_database():
        return {}
    try:
        fixed = graph if graph.is_static else sizes.at_hints(graph)
    except GraphError:  # the default hints need not be legal sizes
        return {}
    keys = {part.kernel.node.uid: part.key for part in Partition(fixed, {}, machine="gpu").parts if part.is_tunable}
    found = stored(graph, Conditions.of_gpu(gpu.model, allows_tf32), lambda _: sorted({*keys.values()}), as_choices)
    return {uid: found[key] for uid, key in keys.items() if key in found}


def as_choices(winners: Mapping[str, Winner]) -> dict[str, Mapping[str, Any]]:
    return {key: choices_from_text(each.candidate) for key, each in winners.items() if each.candidate}


def choices_from_text(text: str) -> Mapping[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise ScheduleError(f"{brief(text)} is no tiling") from None
