"""Compiled graphs, as functions on arrays."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from tilery.backends.compilation import GraphCompilation
from tilery.backends.evaluation import Evaluator, Executor, Parameters, ReferenceFunction
from tilery.backends.explain import explain
from tilery.backends.size_options import SizeOptions
from tilery.codegen.c.generator import C
from tilery.codegen.device import CPU, Device, ModuleCall
from tilery.codegen.export.library import export_library
from tilery.codegen.export.source import export_source
from tilery.codegen.loader.executable import Executable
from tilery.graph.graph import Graph
from tilery.graph.types import TensorType
from tilery.runtime import NPUKernel, TraceConfig, kernels
from tilery.runtime.sequencer import single_launch
from tilery.support.errors import ArgumentError, CompileError, brief, choices
from tilery.support.forks import cached_property


@dataclass(frozen=True)
class OutputFile:
    stem: str
    executable: bool

    @property
    def suffix(self) -> str:
        return ".exe" if self.executable else ".so"


class Recipe(Protocol):
    """All that a module is made from. `compiler.py` has the one implementation."""

    @property
    def graph(self) -> Graph: ...

    @property
    def file(self) -> OutputFile: ...

    @property
    def sizes(self) -> SizeOptions: ...

    @property
    def device(self) -> Device: ...

    @property
    def calls(self) -> Iterator[int]:
        """Numbers the calls of the module and of those that are derived from it, for seeded random numbers."""

    def module(self) -> Module: ...

    def for_types(self, types: Sequence[TensorType]) -> Recipe:
        """For the graph specialised to inputs of these types."""

    def for_stage(self, graph: Graph) -> Recipe: ...


class Module(ABC):
    """A compiled graph. Calls release the GIL, and any number of threads may make them."""

    _recipe: Recipe

    def __init__(self, graph: Graph, file: OutputFile) -> None:
        self._graph, self._file = graph, file

    def __reduce__(self) -> tuple[Any, ...]:
        """A module is pickled as its graph and options. Loading compiles it again, or finds it in the disk cache."""
        return self._recipe.module, ()

    @property
    def graph(self) -> Graph:
        """The graph that it computes."""
        return self._graph

    @property
    def name(self) -> str:
        """The graph's name."""
        return self._graph.name

    @property
    def payload_name(self) -> str:
        """The exported function's symbol."""
        return self._graph.name

    @property
    def file_type(self) -> str:
        """What `export` writes: "shlib" or "executable", as the compiler was asked."""
        return "executable" if self._file.executable else "shlib"

    @property
    def file_name(self) -> str:
        """Where `export` writes, unless it is told otherwise."""
        return self._file.stem + self._file.suffix

    @abstractmethod
    def __call__(self, *inputs: Any, out: Any = None, **named: Any) -> Any:
        """One NumPy array, or a tuple for several outputs; `out` if it is given.

        Inputs are NumPy, torch or DLPack arrays, in order, by name, or in one dict. Contiguous ones are not copied.
        """

    def _in_order(self, inputs: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        """The inputs of a call that gives some by name."""
        if len(inputs) == 1 and isinstance(feed := inputs[0], dict):
            inputs, named = (), {**feed, **named}
        names = [node.name for node in self._graph.inputs_nodes]
        rest = names[len(inputs) :]
        for name in named:
            if rest.count(name) != 1:
                problem = "is given twice" if names.count(name) == 1 else "is not the name of one input"
                raise ArgumentError(f"{self.name}: {brief(name)} {problem}; the inputs are {choices(names)}")
        if missing := [name for name in rest if name not in named]:
            raise ArgumentError(f"{self.name}: the inputs {choices(missing)} are missing")
        return (*inputs, *(named[name] for name in rest))

    @abstractmethod
    def specialised(self, inputs: Sequence[Any] | None = None) -> Module:
        """A module with code for just the sizes of these inputs."""

    @property
    def compilation(self) -> GraphCompilation:
        """Of its one program. It raises if the module has several."""
        return self.specialised().compilation

    def executable_for(self, inputs: Sequence[Any] | None) -> Executable:
        """The loaded code that a call on these inputs runs. They are needed only if sizes are open."""
        return self.specialised(inputs).executable_for(inputs)

    @property
    def executable(self) -> Executable:
        return self.executable_for(None)

    def export(
        self, stem: str | os.PathLike[str] | None = None, format: str = "binary", separate_weights: bool | None = None
    ) -> None:
        """Writes `file_name` and a C header beside it, or both at another path, given without a suffix.

        With `format="c"` it writes a .c file instead, which needs no compiler here. `separate_weights` puts the
        constants of a binary into a .safetensors file, which is the default for an imported model.
        """
        path = self._file.stem if stem is None else os.fspath(stem)
        if not Path(path).name or path.endswith("/"):
            raise ArgumentError(f"export: expected a file's path without its suffix, got {path!r}")
        compilation, header = self.compilation, Path(f"{path}.h")
        if format == "binary":
            is_separate = compilation.graph.is_model if separate_weights is None else separate_weights
            weights = Path(f"{path}.safetensors") if is_separate else None
            file, executable = Path(path + self._file.suffix), self._file.executable
            if executable and compilation.graph.state:
                raise CompileError(
                    "export: an executable only reads its input files, so it keeps no state; export a library"
                )
            with compilation.graph.reading_constants():
                export_library(compilation.bundle(), file, header, executable=executable, weights_path=weights)
        elif separate_weights and format == "c":
            raise ArgumentError("export: C source holds its weights; only a binary can have them separate")
        elif format == "c":
            if compilation.translator is not None:
                raise CompileError(f"export: the {compilation.translator.name} back end makes no C; use the c back end")
            with compilation.graph.reading_constants():
                export_source(compilation.bundle(), replace(compilation, generator=C).flat(), Path(f"{path}.c"), header)
        else:
            raise ArgumentError(f"export: unknown format {brief(format)}; the formats are 'binary' and 'c'")

    def export_npu(
        self,
        folder: str | os.PathLike[str],
        trace_config: TraceConfig | None = None,
        device: Device | str | None = None,
    ) -> NPUKernel:
        """Writes an image and its instructions, for `device`, the module's own, or the current or default NPU."""
        compilation = self.specialised().compilation
        own = None if compilation.device == CPU else compilation.device
        chosen = kernels.export_device(device or own, trace_config)
        image = replace(compilation, device=chosen, is_traced=trace_config is not None, tuned={}).image
        with compilation.graph.reading_constants():
            return kernels.export(folder, image, chosen, single_launch(image), trace_config)

    def explain(self) -> str:
        """Each kernel's loops, directives, registers, scratch and tails, and why anything was left slow."""
        return explain(self.compilation)

    def assembly(self) -> str:
        """Its machine code as assembly text."""
        return self.compilation.assembly()

    def get_evaluator(
        self,
        repeat: int = 1,
        number: int = 1,
        min_repeat_ms: float = 100,
        validate: bool = False,
        parameters: Parameters | None = None,
        *,
        reference_impl: ReferenceFunction | None = None,
        pmu_counters: Sequence[str] = (),
    ) -> Evaluator:
        """Times `repeat` runs, each of at least `number` calls and at least `min_repeat_ms`.

        With `pmu_counters`, such as ["cycles", "instructions"], it counts those events instead.
        """
        return Evaluator(self, repeat, number, min_repeat_ms, validate, parameters, reference_impl, pmu_counters)

    def get_executor(
        self,
        validate: bool = False,
        parameters: Parameters | None = None,
        *,
        reference_impl: ReferenceFunction | None = None,
    ) -> Executor:
        """Runs once. `parameters` is ([inputs], [outputs]); without it the inputs are random.

        `reference_impl(*inputs, *outputs)` fills in the outputs that validation expects, in place of the interpreter.
        """
        return Executor(self, validate, parameters, reference_impl)


class StaticModule(Module):
    """Code for one set of sizes."""

    def __init__(self, recipe: Recipe, compilation: GraphCompilation) -> None:
        super().__init__(recipe.graph, recipe.file)
        self._recipe, self._compilation = recipe, compilation
        image = compilation.image
        self._executable = image.load() if image.target.is_runnable else None

    @property
    def compilation(self) -> GraphCompilation:
        return self._compilation

    def executable_for(self, inputs: Sequence[Any] | None) -> Executable:
        if self._executable is None:
            raise CompileError(self.compilation.target.why_not_runnable())
        return self._executable

    @cached_property
    def _call(self) -> ModuleCall:
        return self.compilation.device.module_call(self.compilation.image, self.executable)

    def __call__(self, *inputs: Any, out: Any = None, **named: Any) -> Any:
        if named or (inputs and type(inputs[0]) is dict):
            inputs = self._in_order(inputs, named)
        return self._call(inputs, out)

    def specialised(self, inputs: Sequence[Any] | None = None) -> StaticModule:
        return self
