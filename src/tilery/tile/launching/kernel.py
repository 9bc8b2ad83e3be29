"""`Kernel`, which chooses or compiles the code for each launch's arguments and runs it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from enum import Enum
from functools import partial, update_wrapper
from typing import Any

import numpy as np

from tilery.arrays import Ndarray
from tilery.arrays.interchange import is_torch_compiling, is_torch_tensor, torch_support
from tilery.codegen.device import CPU, Device
from tilery.codegen.generator import Generator
from tilery.runtime import kernels
from tilery.runtime.devices import as_device, get_current_device
from tilery.runtime.gpu import interpreted
from tilery.runtime.gpu.device import Gpu
from tilery.runtime.gpu.spans import is_on_gpu
from tilery.runtime.tracing import TraceConfig
from tilery.support import config
from tilery.support.dtypes import DType
from tilery.support.errors import ArgumentError
from tilery.support.target import target_for
from tilery.tile.gpu.lower import Assumptions
from tilery.tile.language.function import TileFunction
from tilery.tile.language.machine import NATIVE, Dialect
from tilery.tile.language.source import UnsupportedError
from tilery.tile.launching.arguments import Arguments, is_on_npu
from tilery.tile.launching.compilation import KernelCompilation
from tilery.tile.launching.export import export_launch
from tilery.tile.launching.gpu import GpuCompilation
from tilery.tile.launching.grids import HINT_NAMES, LaunchGrid, as_grid, flattened, hints_in
from tilery.tile.launching.guards import GuardedCall, guarded_call
from tilery.tile.launching.interpreter import interpret_blocks
from tilery.tile.launching.specialisation import Specialisation
from tilery.tile.launching.tokens import token_for
from tilery.tile.program.steps import MAX_BLOCKS, NO_HINTS, GpuHints

MAX_SPECIALISATIONS = 256

LaunchInterceptor = Callable[["Kernel", int, Arguments], None]
_interceptor: ContextVar[LaunchInterceptor | None] = ContextVar("interceptor", default=None)


@contextmanager
def intercepting_launches(interceptor: LaunchInterceptor) -> Iterator[None]:
    """Hands each launch to `interceptor` instead of running it. A graph's operator compiles its launches so."""
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


def traced_launcher(launchable: Any, grid: Any) -> Any:
    from tilery.tile.launching.torch_tracing import traced_launch

    return partial(traced_launch, launchable, grid)


class Kernel(TileFunction):
    """Made by `jit`. `kernel[blocks](arguments)` launches it, and other kernels may call it."""

    def __init__(
        self,
        python: Callable[..., Any],
        interpret: bool,
        always_compile: bool,
        generator: Generator,
        dialect: Dialect = NATIVE,
        is_portable: bool = True,
        prints_triton: bool = False,
    ) -> None:
        super().__init__(python, dialect, is_portable)
        update_wrapper(self, python, updated=())
        self._positional_arity = len(self.parameters) if self._positional == len(self.parameters) else -1
        self._interprets, self._always_compiles, self._generator = interpret, always_compile, generator
        self._prints_triton = prints_triton
        self._compilations: dict[Hashable, KernelCompilation] = {}
        self._fast_paths: dict[Hashable, KernelCompilation] = {}
        """A cache by `_fast_key`. The native dispatcher checks what that leaves out, such as strides and overlaps."""
        self._latest: GuardedCall | None = None
        """An inline cache before it. It leaves out the dtypes too, which the dispatcher checks."""
        self._gpu_compilations: dict[GpuCompilation, GpuCompilation] = {}
        self._gpu_fast_paths: dict[Hashable, GpuCompilation] = {}
        self.token = token_for(self)
        self._array_types: set[type] = {np.ndarray}
        """The types whose dtype `_fast_key` reads. torch's join on first use, but not their slow subclasses."""

    def __getitem__(self, blocks: Any) -> Launcher:
        return traced_launcher(self, blocks) if is_torch_compiling() else self.launcher(blocks)

    def launcher(self, blocks: Any) -> Launcher:
        if type(blocks) is not int or not 0 < blocks <= MAX_BLOCKS:
            blocks = as_grid(self.dialect.grid_of(blocks), self.python.__name__)
        return Launcher(self._launch, blocks)

    @property
    def runs_natively(self) -> bool:
        """Whether a launch now would run machine code of its own."""
        return not (_interceptor.get() or self._interprets or config.interprets())

    def bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, ...]:
        """A value for each parameter. Hints for the hardware, PyAsc2's and a GPU's, are accepted and dropped."""
        ignored = *self.dialect.ignored_options, *HINT_NAMES
        kept = {name: each for name, each in keywords.items() if name in self.parameters or name not in ignored}
        return super().bind(arguments, kept)

    def _fast_key(self, given: Sequence[Any]) -> tuple[Any, ...]:
        """The arguments' dtypes or types, and the constants: much cheaper to make than `Arguments`."""
        arrays = self._array_types
        seen = [each.dtype if (kind := type(each)) in arrays else kind for each in given]
        for place in self.constants:
            seen.append(given[place])
        return tuple(seen)

    def last_compiled_for(self, given: Sequence[Any]) -> KernelCompilation | None:
        """The code that an earlier launch with such arguments compiled, if any did."""
        return self._fast_paths.get(self._fast_key(given))

    def _launch(self, grid: LaunchGrid, /, *given: Any, **keywords: Any) -> None:
        hints = NO_HINTS
        if keywords or len(given) != self._positional_arity:
            given, hints = self.bind(given, keywords), self._hints_in(keywords)
        if type(grid) is int and self._try_fast_path(grid, given):
            return
        (blocks, sizes), given = _blocks_of(grid, given), self._as_numpy(given)
        if type(blocks) is int and blocks and self._try_fast_path(blocks, (*given, *sizes)):
            return
        if self._gpu_fast_paths and blocks and self._try_gpu_fast_path(blocks, (*given, *sizes), hints):
            return
        arguments = Arguments(self, given, sizes, hints)
        if type(blocks) is int and not blocks:
            return
        if interceptor := _interceptor.get():
            interceptor(self, blocks, arguments)
        elif self._interprets or config.interprets():
            self._run_interpreted(blocks, arguments)
        elif (gpu := self._gpu_for(arguments)) is not None:
            self._run_on_gpu(gpu, blocks, arguments, (*given, *sizes))
        else:
            self._run_compiled(blocks, arguments, (*given, *sizes))

    def _hints_in(self, keywords: Mapping[str, Any]) -> GpuHints:
        return (
            NO_HINTS
            if keywords.keys().isdisjoint(HINT_NAMES)
            else hints_in(keywords, self.parameters, self.python.__name__)
        )

    def uses_gpu(self, given: Iterable[Any]) -> bool:
        """Whether a launch on these arguments would run Triton's code."""
        return self._prints_triton or any(map(is_on_gpu, given))

    def _gpu_for(self, arguments: Arguments) -> Gpu | None:
        if self._prints_triton and arguments.tensors:
            raise ArgumentError(f"{self.python.__name__}: the triton back end takes no tensors that are on an NPU")
        return arguments.gpu() or (interpreted.gpu_for_host_arrays() if self._prints_triton else None)

    def _gpu_compilation(self, gpu: Gpu, arguments: Arguments) -> GpuCompilation:
        wanted = GpuCompilation.of(self._compilation(arguments).specialisation, gpu, arguments)
        if len(self._gpu_compilations) >= MAX_SPECIALISATIONS:
            self._gpu_compilations, self._gpu_fast_paths = {}, {}
        return self._gpu_compilations.setdefault(wanted, wanted)

    def _run_on_gpu(self, gpu: Gpu, blocks: int, arguments: Arguments, given: Sequence[Any]) -> None:
        compilation = self._gpu_compilation(gpu, arguments)
        arguments.check_writable(compilation.specialisation.written)
        is_general = compilation.assumptions == Assumptions() and not compilation.specialisation.program.inner_strides
        if arguments.gpu_tensors and is_general and self._is_repeatable(arguments, given):
            self._gpu_fast_paths[self._fast_key(given), arguments.hints] = compilation
        compilation.run(blocks, arguments)

    def _try_gpu_fast_path(self, blocks: int, given: tuple[Any, ...], hints: GpuHints) -> bool:
        try:
            known = self._gpu_fast_paths.get((self._fast_key(given), hints))
        except TypeError:  # a constant that is a list
            return False
        return known is not None and self.runs_natively and known.attempt(blocks, given)

    def _try_fast_path(self, blocks: int, given: tuple[Any, ...]) -> bool:
        """Runs the code of an earlier launch on the CPU, if it suits these arguments. Returns whether it ran."""
        if get_current_device() is not None or _interceptor.get() is not None or config.interprets():
            return False
        try:
            if (latest := self._latest) and latest(blocks, given):
                return True
            if (known := self._fast_paths.get(self._fast_key(given))) is None:
                return False
            latest = self._latest = guarded_call(known, given, self.constants)
            return latest(blocks, given)
        except (TypeError, OverflowError):  # a constant that is a list, or an integer that is too long
            return False

    @staticmethod
    def _as_numpy(given: tuple[Any, ...]) -> tuple[Any, ...]:
        """Views of the arguments that are simply NumPy arrays or Python numbers by another name."""
        return tuple(
            [
                each.numpy() if type(each) is Ndarray else each.item() if isinstance(each, np.generic) else each
                for each in given
            ]
        )

    def _compilation(
        self, arguments: Arguments, *, may_overlap: bool = False, only_checks: bool = False
    ) -> KernelCompilation:
        key = arguments.key, may_overlap, only_checks, config.default_cpu()
        found = self._compilations.get(key)
        if found is None or not found.specialisation.captures.are_unchanged():
            found = KernelCompilation(
                Specialisation(self, arguments, may_overlap=may_overlap, only_checks=only_checks),
                target=target_for(),
                generator=self._generator,
                uses_cache=not self._always_compiles,
            )
            if len(self._compilations) >= MAX_SPECIALISATIONS:
                self._compilations, self._fast_paths = {}, {}
            if not self._always_compiles:
                self._compilations[key] = found
        return found

    def _checked(self, arguments: Arguments, *, only_checks: bool = False) -> KernelCompilation:
        """The code for arguments that do not overlap. Raises if it does not fit the device or may not write."""
        compilation = self._compilation(arguments, only_checks=only_checks)
        compilation.specialisation.check_fit(_device_for(arguments))
        arguments.check_writable(compilation.specialisation.written)
        return compilation

    def _allowing_overlap(self, compilation: KernelCompilation, arguments: Arguments) -> KernelCompilation:
        """That compilation, or a more cautious one if an array that the kernel writes overlaps another."""
        specialisation = compilation.specialisation
        if specialisation.may_overlap or not arguments.overlap(specialisation.written):
            return compilation
        return self._compilation(arguments, may_overlap=True)

    def _run_compiled(self, blocks: int, arguments: Arguments, given: Sequence[Any]) -> None:
        compilation = self._checked(arguments)
        if self._is_repeatable(arguments, given):
            self._fast_paths[self._fast_key(given)], self._latest = compilation, None
        compilation = self._allowing_overlap(compilation, arguments)
        specialisation, executable = compilation.specialisation, compilation.executable
        values = {**arguments.numbers, **arguments.arrays}
        arguments.note_written(specialisation.written)
        with _resident(arguments, specialisation.written):
            executable.run((blocks, *(values[place] for place in specialisation.order)))

    def _is_repeatable(self, arguments: Arguments, given: Sequence[Any]) -> bool:
        """Whether a fast path may serve such launches. If so, `_fast_key` learns their types."""
        if self._always_compiles or arguments.strided or not self._has_fast_key(given):
            return False
        if any(map(is_torch_tensor, given)):
            self._array_types.update(torch_support().ORDINARY_TYPES)
        return True

    def _has_fast_key(self, given: Sequence[Any]) -> bool:
        """Whether `_fast_key` tells these arguments from all that need other code."""
        for place, value in enumerate(given):
            if place in self.constants:
                is_distinct = isinstance(value, int | str | DType | Enum | TileFunction | None) or (
                    type(value) is float and value != 0 and not math.isnan(value)
                )
            else:
                is_distinct = value is None or type(value) in (np.ndarray, int, float, bool) or is_torch_tensor(value)
            if not is_distinct:
                return False
        return True

    def _run_interpreted(self, blocks: int, arguments: Arguments) -> None:
        """Makes the compiler's checks first, unless the kernel holds Python that only the interpreter can run."""
        arguments.check_on_host("the interpreter")
        written, control_tree = list(arguments.tensors), None
        with suppress(UnsupportedError):
            found = self._checked(arguments, only_checks=True).specialisation
            written, control_tree = found.written if found.is_complete else written, found.control_tree
        with _resident(arguments, written):
            interpret_blocks(self, blocks, arguments, control_tree)

    def written_by(self, grid: LaunchGrid, keywords: dict[str, Any]) -> list[str]:
        """The parameters whose arrays such a launch may write."""
        _, arguments = self._prepared(grid, (), keywords)
        written = list(arguments.arrays)
        with suppress(UnsupportedError):
            found = self._compilation(arguments, only_checks=True).specialisation
            written = found.written if found.is_complete else written
        return [self.parameters[place] for place in written]

    def _prepared(self, grid: LaunchGrid, given: Sequence[Any], keywords: dict[str, Any]) -> tuple[int, Arguments]:
        """The number of blocks of a launch, and its arguments."""
        blocks, sizes = _blocks_of(grid, bound := self.bind(given, keywords))
        return blocks, Arguments(self, bound, sizes, self._hints_in(keywords))

    def _compilation_for(
        self, given: Sequence[Any], keywords: dict[str, Any], grid: LaunchGrid = 1
    ) -> tuple[KernelCompilation | GpuCompilation, Arguments]:
        _, arguments = self._prepared(grid, given, keywords)
        if (gpu := self._gpu_for(arguments)) is not None:
            return self._gpu_compilation(gpu, arguments), arguments
        return self._allowing_overlap(self._compilation(arguments), arguments), arguments

    def explain(self, /, *given: Any, **keywords: Any) -> str:
        """For these arguments: the peak in each memory, what got storage and why, the tile program, and its loops.

        For a GPU it is the tile program and the Triton source.
        """
        return self.launcher(1).explain(*given, **keywords)

    def assembly(self, /, *given: Any, **keywords: Any) -> str:
        """The machine code for these arguments, as text. For an NVIDIA GPU it is PTX."""
        return self._compilation_for(given, keywords)[0].assembly()

    def export_npu(
        self, folder: str | os.PathLike[str], /, *given: Any, grid: Any = 1, **options: Any
    ) -> kernels.NPUKernel:
        """The same as `kernel[grid].export_npu`."""
        return self[grid].export_npu(folder, *given, **options)

    def specialised_for_export(
        self, given: Sequence[Any], keywords: dict[str, Any], grid: LaunchGrid = 1
    ) -> tuple[KernelCompilation, Arguments]:
        """The tensors that an exported kernel will get are unknown, so its code allows for overlaps."""
        _, arguments = self._prepared(grid, given, keywords)
        arguments.check_on_host("an export")
        return self._compilation(arguments, may_overlap=True), arguments

    def specialised_for_trial(
        self, given: Sequence[Any], keywords: dict[str, Any], grid: LaunchGrid = 1
    ) -> tuple[KernelCompilation | GpuCompilation, Arguments]:
        """Does all that comes before a launch, for the autotuner: the checks, and moving tensors to the device."""
        compilation, arguments = self._compilation_for(given, keywords, grid)
        self._checked(arguments)
        with _resident(arguments, []):
            return compilation, arguments


class Launcher(partial[None]):
    """What `kernel[blocks]` returns. Calling it launches the kernel."""

    def export_npu(
        self,
        folder: str | os.PathLike[str],
        /,
        *given: Any,
        trace_config: TraceConfig | None = None,
        device: Device | str | None = None,
        **keywords: Any,
    ) -> kernels.NPUKernel:
        """Writes this launch. The exported kernel takes tensors of these arrays' dtypes and sizes."""
        chosen = kernels.export_device(device, trace_config)
        grid = chosen.cores if self.args[0] is None else self.args[0]
        specialised = self._kernel.specialised_for_export(given, keywords, grid)
        return export_launch(folder, *specialised, flattened(grid)[0], chosen, trace_config)

    def explain(self, /, *given: Any, **keywords: Any) -> str:
        compilation, arguments = self._kernel._compilation_for(given, keywords, self.args[0])
        return (
            compilation.explain()
            if isinstance(compilation, GpuCompilation)
            else compilation.explain(_device_for(arguments))
        )

    @property
    def _kernel(self) -> Kernel:
        kernel: Kernel = self.func.__self__  # type: ignore[attr-defined]
        return kernel


def _device(has_npu_tensors: bool) -> Device:
    return as_device("npu") if has_npu_tensors else get_current_device() or CPU


def _device_for(arguments: Arguments) -> Device:
    return _device(bool(arguments.tensors))


def resolved(grid: LaunchGrid, given: Sequence[Any]) -> int | tuple[Any, ...]:
    """The grid for these arguments. None is one block for each core of the device that they run on."""
    if grid is not None:
        return grid
    on_gpu = next(filter(is_on_gpu, given), None)
    return (_device(any(map(is_on_npu, given))) if on_gpu is None else as_device(on_gpu.device)).cores


def _blocks_of(grid: LaunchGrid, given: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    return flattened(resolved(grid, given))


def _resident(arguments: Arguments, written: Sequence[int]) -> AbstractContextManager[None]:
    """Keeps the NPU tensors on the device during a launch. `written` holds positions among the kernel's parameters."""
    changed = [number for number, place in enumerate(arguments.tensors) if place in written]
    return _device_for(arguments).resident(list(arguments.tensors.values()), changed)
