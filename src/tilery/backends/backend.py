"""The base class of the back ends, which hands out a Scheduler and a Compiler for a graph."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from tilery.backends.compiler import Compiler, ModuleRecipe, Options
from tilery.backends.module import Module
from tilery.backends.size_options import SizeOptions
from tilery.codegen.device import Device
from tilery.codegen.generator import Generator
from tilery.codegen.registry import BACKENDS
from tilery.graph.graph import Graph
from tilery.runtime.devices import as_device
from tilery.runtime.gpu.device import Gpu
from tilery.schedule.lowering.graph import default_plans, lower_graph
from tilery.schedule.lowering.translation import Translator
from tilery.schedule.plan import Plan
from tilery.schedule.scheduler import Schedule, Scheduler
from tilery.support.errors import ArgumentError, CompileError, brief, choices
from tilery.support.forks import import_module
from tilery.support.target import target_for


class Backend:
    """A graph, with the means to schedule and compile it. Each module of `tilery.backends` has a subclass."""

    name = "llvm"
    """Its entry in the registry."""
    translator: Translator | None = None
    """For a compiler that makes the kernels' loops itself."""

    def __init__(self, graph: Graph) -> None:
        if not isinstance(graph, Graph):
            raise ArgumentError(f"expected a Graph, such as a builder's .graph; got {brief(graph)}")
        self._graph = graph

    @property
    def graph(self) -> Graph:
        """The graph that it was made for."""
        return self._graph

    @property
    def payload_name(self) -> str:
        """The symbol of the function that its modules export."""
        return self._graph.name

    @property
    def generator(self) -> Generator:
        """What turns its flat IR into machine code."""
        return BACKENDS[self.name].generator

    def get_scheduler(self, nodes: Sequence[str] | None = None, default_node: str | None = None) -> Scheduler:
        """Schedules `default_node`, which is the last unless given, and any others in `nodes` or named as a root."""
        return Scheduler(self, nodes, default_node)

    def default_schedule(self, cpu: str = "native") -> Schedule:
        """The schedule of a graph that was never tuned, to print or to start from."""
        with SizeOptions().applied_to(self._graph):
            plans = default_plans(self._graph, target_for(cpu), self.translator)
        return Scheduler(self, list(plans)).starting_from(plans).schedule()

    def get_compiler(
        self,
        shared_lib: bool = False,
        executable: bool = False,
        dump_file: str | os.PathLike[str] | None = None,
        print_source_ir: bool = False,
        print_transformed_ir: bool = False,
        print_assembly: bool = False,
        cpu: str = "native",
        device: Device | str | None = None,
        tf32: bool = False,
    ) -> Compiler:
        """By default it compiles in memory. `shared_lib` or `executable` also writes `dump_file` plus a suffix.

        `tf32` lets a GPU round the operands of float32 products to ten bits of fraction.
        """
        if shared_lib and executable:
            raise ArgumentError("get_compiler: choose shared_lib or executable, not both")
        stem = None if dump_file is None else os.fspath(dump_file)
        options = Options(
            shared_lib,
            executable,
            stem,
            print_source_ir,
            print_transformed_ir,
            print_assembly,
            self.device_for(device),
            allows_tf32=bool(tf32),
        )
        return Compiler(self, target_for(cpu), options)

    def device_for(self, given: Device | str | None) -> Device:
        """Where its code runs when that device is asked for."""
        device = as_device(given)
        if isinstance(device, Gpu):
            raise CompileError(f"the {self.name} back end makes no code for a GPU; use the triton back end")
        return device

    def own_module(self, recipe: ModuleRecipe) -> Module | None:
        """For a back end that does not go through the loop IR."""
        return None

    def check_plan(self, plan: Plan) -> None:
        """Raises for a directive that it lacks."""
        if self.translator is not None:
            self.translator.check(plan)

    def check_plans(self, plans: Mapping[str, Plan]) -> None:
        """Raises for the mistakes that only lowering shows."""
        lower_graph(self._graph, plans, target_for(), translator=self.translator)

    def evaluate(
        self,
        schedule: Schedule | None,
        compiler_args: Mapping[str, Any] | None = None,
        evaluate_args: Mapping[str, Any] | None = None,
    ) -> float | str:
        """Compiles, validates and times a schedule. Gives the least seconds per call, or what validation found."""
        module = self.get_compiler(**compiler_args or {}).compile(schedule)
        results, code, message = module.get_evaluator(**{"validate": True, **(evaluate_args or {})}).evaluate()
        return message if code else min(results)


def backend_named(name: str) -> type[Backend]:
    """The class of a back end in the registry. Its module is imported on first use."""
    if not isinstance(name, str) or name not in BACKENDS:
        raise ArgumentError(f"unknown backend {brief(name)}; the back ends are {choices(BACKENDS)}")
    found: type[Backend] = import_module(f"tilery.backends.{name}").Backend
    return found
