"""The Compiler: from a schedule to a module."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from tilery.backends.compilation import GraphCompilation
from tilery.backends.module import Module, OutputFile, StaticModule
from tilery.backends.open_modules import DynamicModule, SpecialisingModule, StagedModule
from tilery.backends.size_options import SizeOptions
from tilery.backends.staged_state import WriteBackModule
from tilery.backends.stored_plans import TunedPlans, tuned_at_hints
from tilery.codegen.device import CPU, Device
from tilery.codegen.export.interface import check_symbol
from tilery.codegen.generator import Generator
from tilery.codegen.llvm.generator import LLVM
from tilery.graph.graph import Graph
from tilery.graph.types import TensorType, is_static
from tilery.ir.printer import program_text
from tilery.runtime.gpu.device import Gpu
from tilery.schedule.lowering.translation import Translator
from tilery.schedule.plan import Plan, Tuned
from tilery.schedule.scheduler import Schedule
from tilery.support.errors import ArgumentError, CompileError, GraphError, OpenSizeError, ScheduleError, brief
from tilery.support.target import Target


class Compilable(Protocol):
    """What a compiler needs of the `Backend` that makes it."""

    translator: Translator | None

    @property
    def graph(self) -> Graph: ...

    @property
    def generator(self) -> Generator: ...

    def own_module(self, recipe: ModuleRecipe) -> Module | None: ...


@dataclass(frozen=True)
class Options:
    shared_lib: bool
    executable: bool
    dump_file: str | None
    print_source_ir: bool
    print_transformed_ir: bool
    print_assembly: bool
    device: Device
    tuned: TunedPlans | None = None
    allows_tf32: bool = False

    def without_printing(self) -> Options:
        return replace(self, print_source_ir=False, print_transformed_ir=False, print_assembly=False)


class Compiler:
    """Made by `Backend.get_compiler`."""

    def __init__(self, backend: Compilable, target: Target, options: Options) -> None:
        self._backend, self._target, self._options = backend, target, options

    @property
    def backend(self) -> Compilable:
        """The back end that made it."""
        return self._backend

    def compile(
        self,
        schedule: Schedule | None = None,
        *,
        hints: Mapping[str, int] | None = None,
        bounds: Mapping[str, int | tuple[int, int]] | None = None,
    ) -> Module:
        """With no schedule, every node gets its default. `hints` and `bounds` are those of `tilery.compile`."""
        module = self._recipe(schedule, hints, bounds).module()
        if self._options.shared_lib or self._options.executable:
            module.export()
        return module

    def get_source_ir(self, schedule: Schedule | None = None) -> str:
        """What `print_source_ir` prints: the scheduled loops, before any pass."""
        quiet = replace(self._recipe(schedule, None, None), options=self._options.without_printing())
        return program_text(quiet.module().compilation.structured())

    def _recipe(self, schedule: Schedule | None, hints: Any, bounds: Any) -> ModuleRecipe:
        graph = self._backend.graph
        if not isinstance(schedule, Schedule | None):
            raise ArgumentError(f"compile: expected a Schedule, from a scheduler's schedule(); got {brief(schedule)}")
        if schedule is not None and schedule.graph is not graph:
            raise ScheduleError(
                "compile: the schedule was made for another graph; "
                "carry it over with Schedule.from_json(schedule.to_json(), backend)"
            )
        check_symbol(graph.name)
        plans = {} if schedule is None else dict(schedule.plans)
        sizes = SizeOptions.checked(graph, hints, bounds)
        return ModuleRecipe(self._backend, graph, plans, self._target, self._options, sizes)

    def consulting(self, tuned: TunedPlans) -> Compiler:
        """A compiler that prefers tuned plans to default ones. They were timed with LLVM on the CPU, or on a GPU."""
        backend = self._backend
        device = self._options.device
        applies = (
            backend.generator is LLVM and backend.translator is None and (device == CPU or isinstance(device, Gpu))
        )
        return Compiler(backend, self._target, replace(self._options, tuned=tuned)) if applies else self


@dataclass(frozen=True)
class ModuleRecipe:
    """All that a module is made from. It decides which kind of module a graph gets."""

    backend: Compilable
    graph: Graph
    """The back end's own, or one that is derived from that."""
    plans: Mapping[str, Plan]
    target: Target
    options: Options
    sizes: SizeOptions
    calls: Iterator[int] = field(default_factory=itertools.count)

    def __reduce__(self) -> tuple[Any, ...]:
        quiet = self.options.without_printing()
        return _restored_recipe, (type(self.backend), self.graph, self.plans, self.target, quiet, self.sizes)

    @property
    def file(self) -> OutputFile:
        return OutputFile(self.options.dump_file or self.graph.name, self.options.executable)

    @property
    def device(self) -> Device:
        return self.options.device

    def for_types(self, types: Sequence[TensorType]) -> ModuleRecipe:
        # A model's nodes may depend on its sizes, but a schedule is for the nodes as they are.
        graph = self.graph.retyped(types) if self.plans else self.graph.specialised(types)
        return replace(self, graph=graph, plans=self.plans if list(graph.nodes) == list(self.graph.nodes) else {})

    def for_stage(self, graph: Graph) -> ModuleRecipe:
        plans = {uid: plan for uid, plan in self.plans.items() if uid in graph.nodes}
        return replace(self, graph=graph, plans=plans, sizes=SizeOptions(self.sizes.likely_sizes(self.graph)))

    def module(self) -> Module:
        graph = self.graph
        if (reason := graph.why_specialised) is not None:
            if all(is_static(node.type) for node in graph.inputs_nodes):
                raise GraphError(f"{graph.name}: {reason}")
            return SpecialisingModule(self, reason)
        if not graph.needs_host and (own := self.backend.own_module(self)) is not None:
            return own
        if graph.is_static:
            return StaticModule(self, self._compilation())
        if graph.needs_host:
            if self.options.device.memory:
                raise CompileError(f"{graph.name}: {graph.why_staged}, which is not supported on an NPU")
            if graph.assignments:
                return WriteBackModule(self, replace(self, graph=graph.without_state()).module())
            return StagedModule(self)
        if self.backend.translator is not None:
            return SpecialisingModule(self, f"the {self.backend.translator.name} back end needs sizes as numbers")
        if self.options.device != CPU:
            return SpecialisingModule(self, f"{self.options.device.name} places buffers on its chip by their sizes")
        try:
            return DynamicModule(self, self._compilation())
        except (OpenSizeError, ScheduleError) as problem:
            return SpecialisingModule(self, str(problem))

    def _compilation(self) -> GraphCompilation:
        backend, options = self.backend, self.options
        compilation = GraphCompilation(
            self.graph,
            self.plans,
            backend.translator,
            self._tuned(),
            sizes=self.sizes,
            target=self.target,
            generator=backend.generator,
            device=options.device,
        )
        if options.print_source_ir:
            print(program_text(compilation.structured()))
        if options.print_transformed_ir:
            print(program_text(compilation.flat()))
        if options.print_assembly:
            print(compilation.assembly())
        return compilation

    def _tuned(self) -> Mapping[str, Tuned]:
        if self.options.tuned is None:
            return {}
        if self.graph.is_static:
            return self.options.tuned(self.graph, self.target)
        return tuned_at_hints(self.graph, self.sizes, self.target, self.options.tuned)


def _restored_recipe(backend: Callable[[Graph], Compilable], graph: Graph, *rest: Any) -> ModuleRecipe:
    return ModuleRecipe(backend(graph), graph, *rest)
