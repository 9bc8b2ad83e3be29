"""What tuning for a CPU and for a GPU differ in: how a graph is fused, what is tried, and how that is compiled.

A candidate is text: a plan for the CPU, and a tiling's numbers for a GPU. A platform is pickled to reach the workers.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilery.backends import llvm, triton
from tilery.backends.compilation import GraphCompilation
from tilery.backends.size_options import SizeOptions
from tilery.backends.stored_plans import as_tuned, tuned_at_hints
from tilery.backends.triton import defaults
from tilery.backends.triton.stored_tilings import as_choices, choices_from_text
from tilery.codegen.loader.image import Image
from tilery.graph.graph import Graph
from tilery.runtime.gpu.device import Gpu
from tilery.schedule.defaults import default_plan
from tilery.schedule.defaults.decisions import Decider
from tilery.schedule.files import plan_from_text, plan_text
from tilery.schedule.lowering.graph import default_plans
from tilery.schedule.lowering.partition import Part, Partition
from tilery.schedule.scheduler import Schedule, Scheduler
from tilery.support.dtypes import Array
from tilery.support.target import Target
from tilery.trials.conditions import Conditions
from tilery.trials.records import Winner

LayerTimer = Callable[[Sequence[Array]], Sequence[float]]
"""Runs a graph on these inputs, and gives the seconds of each layer."""


@dataclass(frozen=True)
class ProfiledBuild:
    layers: list[str]
    """The uid of each layer's node."""
    load: Callable[[], LayerTimer]
    """It can be pickled."""


class Platform(ABC):
    @property
    @abstractmethod
    def conditions(self) -> Conditions: ...

    @abstractmethod
    def partition(self, graph: Graph) -> Partition: ...

    @abstractmethod
    def candidate(self, part: Part, decide: Decider) -> str:
        """What the default scheduler makes of the kernel if `decide` answers its questions."""

    @abstractmethod
    def compiled(self, graph: Graph, candidates: Mapping[str, str]) -> Any:
        """An executable, with `outputs` and `time`. The candidates go by the uids of their nodes."""

    @abstractmethod
    def profiled(self, graph: Graph, winners: Mapping[str, Winner]) -> ProfiledBuild: ...

    @abstractmethod
    def schedule(self, graph: Graph, sizes: SizeOptions, winners: Mapping[str, Winner]) -> Schedule: ...


@dataclass(frozen=True)
class CpuPlatform(Platform):
    cpu: Target
    keeps_products: bool = False
    """Whether a bfloat16 product stays the one loop nest that a user's space describes, rather than using pairs."""

    @property
    def target(self) -> Target:
        return self.cpu.without_bfloat16() if self.keeps_products else self.cpu

    @property
    def conditions(self) -> Conditions:
        return Conditions.of(self.cpu)

    def partition(self, graph: Graph) -> Partition:
        return Partition(graph, {}, machine=self.target)

    def candidate(self, part: Part, decide: Decider) -> str:
        return plan_text(default_plan(part.kernel, self.target, part.weights, decide))

    def compiled(self, graph: Graph, candidates: Mapping[str, str]) -> Any:
        plans = {uid: plan_from_text(text) for uid, text in candidates.items()}
        return GraphCompilation(graph, plans, target=self.target, uses_cache=not plans).image.load()

    def profiled(self, graph: Graph, winners: Mapping[str, Winner]) -> ProfiledBuild:
        compilation = GraphCompilation(graph, tuned=as_tuned(winners), target=self.target, is_profiled=True)
        layers = [kernel.node.uid for kernel in compilation.lowered.layers]
        return ProfiledBuild(layers, partial(native_layer_timer, compilation.image))

    def schedule(self, graph: Graph, sizes: SizeOptions, winners: Mapping[str, Winner]) -> Schedule:
        tuned = as_tuned(winners)
        if not graph.is_static:
            tuned = tuned_at_hints(graph, sizes, self.target, lambda *_: as_tuned(winners))
        with sizes.applied_to(graph):
            plans = default_plans(graph, self.target, tuned=tuned)
        return Scheduler(llvm.Backend(graph), list(plans)).starting_from(plans).schedule()


def native_layer_timer(image: Image) -> LayerTimer:
    """A profiled build's last output has each layer's nanoseconds after its first word."""
    executable = image.load()
    return lambda inputs: list(executable.call(tuple(inputs), None)[-1][1:] * 1e-9)


@dataclass(frozen=True)
class GpuPlatform(Platform):
    gpu: Gpu
    allows_tf32: bool

    @property
    def conditions(self) -> Conditions:
        return Conditions.of_gpu(self.gpu.model, self.allows_tf32)

    def partition(self, graph: Graph) -> Partition:
        return Partition(graph, {}, machine="gpu")

    def candidate(self, part: Part, decide: Decider) -> str:
        tiling = defaults.decided(part.kernel.resolved, self.gpu.target, decide, allows_tf32=self.allows_tf32)
        return json.dumps(tiling.choices)

    def compiled(self, graph: Graph, candidates: Mapping[str, str]) -> Any:
        return self._executable(graph, {uid: choices_from_text(text) for uid, text in candidates.items()})

    def _executable(self, graph: Graph, tilings: Mapping[str, Mapping[str, Any]]) -> Any:
        backend = triton.Backend(graph, _tilings=tilings)
        return backend.get_compiler(device=self.gpu, tf32=self.allows_tf32).compile().executable

    def profiled(self, graph: Graph, winners: Mapping[str, Winner]) -> ProfiledBuild:
        parts, found = [part for part in self.partition(graph).parts if not part.folds], as_choices(winners)
        tilings = {part.kernel.node.uid: found[part.key] for part in parts if part.key in found}
        return ProfiledBuild([part.kernel.node.uid for part in parts], partial(self._layer_timer, graph, tilings))

    def _layer_timer(self, graph: Graph, tilings: Mapping[str, Mapping[str, Any]]) -> LayerTimer:
        timer: LayerTimer = self._executable(graph, tilings).layer_seconds
        return timer

    def schedule(self, graph: Graph, sizes: SizeOptions, winners: Mapping[str, Winner]) -> Schedule:
        """Directives cannot say all that a tiling does, so tilings are only in the database."""
        return triton.Backend(graph).default_schedule()
