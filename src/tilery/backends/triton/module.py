"""The module of a graph that runs on a GPU. One serves all values of its open sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilery.backends.compilation import GraphCompilation
from tilery.backends.module import Module, Recipe
from tilery.backends.open_modules import OpenModule, parameter_at
from tilery.backends.triton.calls import GpuCall
from tilery.backends.triton.explain import explain
from tilery.backends.triton.loading import BoundProgram, LoadedProgram
from tilery.backends.triton.lowering import GpuOptions, GpuProgram, lower_for_gpu
from tilery.codegen.device import ModuleCall
from tilery.codegen.triton.kernel import TritonKernel
from tilery.graph.sizes import formula_text, symbol_named
from tilery.graph.types import TensorType
from tilery.ir import build, visit
from tilery.ir.expressions import TRUE, symbols_in
from tilery.runtime.gpu.device import Gpu, installed_torch
from tilery.schedule.plan import Plan
from tilery.support import config
from tilery.support.atomic_files import write_whole
from tilery.support.dtypes import INT32
from tilery.support.errors import CompileError
from tilery.support.forks import cached_property


class GpuModule(OpenModule):
    """Its kernels are printed at once. Triton compiles each at its first launch."""

    def __init__(self, recipe: Recipe, plans: Mapping[str, Plan], gpu: Gpu, options: GpuOptions) -> None:
        super().__init__(recipe)
        self.gpu, self._plans, self._options = gpu, plans, options
        installed_torch()
        self.program = self._lowered(options)
        self._loaded = LoadedProgram(self.program, gpu)
        if (folder := config.dump_folder()) is not None:
            for number, kernel in enumerate(self.kernels):
                write_whole(folder / f"{self.name}.{number:02}.{kernel.name}.triton.py", kernel.source.encode())

    def _lowered(self, options: GpuOptions) -> GpuProgram:
        with self._recipe.sizes.applied_to(self._graph):
            return lower_for_gpu(self._graph, self._plans, options)

    @cached_property
    def _for_large_symbols(self) -> LoadedProgram:
        return LoadedProgram(self._lowered(replace(self._options, has_small_symbols=False)), self.gpu)

    @property
    def kernels(self) -> list[TritonKernel]:
        """The distinct ones."""
        return list(self._loaded.launchers)

    @property
    def compilation(self) -> GraphCompilation:
        raise CompileError(
            f"{self.name}: the triton back end's kernels need Python and Triton, so they cannot be exported"
        )

    def specialised(self, inputs: Sequence[Any] | None = None) -> Module:
        return self if self._graph.is_static else super().specialised(inputs)

    def executable_for(self, inputs: Sequence[Any] | None) -> Any:
        is_known = inputs is None and self._graph.is_static
        found = self._bound([node.type for node in self._graph.inputs_nodes] if is_known else self._types_of(inputs))
        return found.executable_for(inputs) if isinstance(found, Module) else found

    def _route(self, types: list[TensorType]) -> ModuleCall | Module:
        found = self._bound(types)
        return found if isinstance(found, Module) else found.call

    def _bound(self, types: list[TensorType]) -> GpuCall | Module:
        graph, (found, problem) = self._graph, self._sizes_in(types)
        sizes = {name: int(size) for name, size in found.items()}
        if problem := problem or self._broken_condition(sizes):
            return self._fall_back(types, problem)
        inputs = [
            parameter_at(node, sizes, is_state=place in graph.state) for place, node in enumerate(graph.inputs_nodes)
        ]
        outputs = [parameter_at(node, sizes) for node in graph.results]
        if not graph.is_static and not self._gives(outputs, types):
            return self._for_types(types)
        loaded = self._loaded if max(sizes.values(), default=0) <= INT32.highest else self._for_large_symbols
        return GpuCall(self.name, BoundProgram(loaded, sizes), self.gpu, inputs, outputs)

    def _broken_condition(self, sizes: Mapping[str, int]) -> str | None:
        at_sizes = visit.substitution({symbol_named(name): build.index(size) for name, size in sizes.items()})
        for condition, node in self.program.conditions.items():
            if at_sizes(condition) is not TRUE:
                actual = " and ".join(f"{each.name} is {sizes[each.name]}" for each in symbols_in(condition))
                return f"{node} needs {formula_text(condition)}, but {actual}"
        return None

    def explain(self) -> str:
        """Each launch, with its tiles, its blocks and its Triton source."""
        return explain(self._graph, self._recipe.sizes, self.program, self.gpu)

    def assembly(self) -> str:
        """PTX, or AMD's assembly, for aligned tensors. The interpreter's is that of an H100."""
        return "\n".join(kernel.assembly(self.gpu.target) for kernel in self.kernels)
