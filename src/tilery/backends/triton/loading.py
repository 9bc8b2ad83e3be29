"""Loads a program onto a GPU, and binds it to the sizes of a call."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tilery.backends.triton.host import compiled_for_host
from tilery.backends.triton.lowering import GpuProgram, HostStep, KernelLaunch
from tilery.backends.triton.replay import MAX_STAGED_BYTES, CudaGraphs, Role
from tilery.codegen.passes.memory import Arena
from tilery.graph.sizes import symbol_named
from tilery.ir import build, visit
from tilery.ir.expressions import Buffer, Expr, Size, ceil_div, static
from tilery.runtime.gpu.device import Gpu, installed_torch
from tilery.support import progress
from tilery.support.errors import ArgumentError
from tilery.tile.program.steps import MAX_BLOCKS

_ALIGNMENT = 256
_LAUNCHES_WORTH_A_GRAPH = 4
_MAX_REPLAYS = 32
"""Each may hold scratch memory, so a module keeps only so many."""


class LoadedProgram:
    """Its constants are on the GPU, and folded."""

    def __init__(self, program: GpuProgram, gpu: Gpu) -> None:
        self.program, self.gpu, partition = program, gpu, program.partition
        self.operands = [*(partition.tensors[node] for node in partition.graph.inputs_nodes), *partition.outputs]
        steps = *program.preparation, *program.steps
        kernels = dict.fromkeys(step.kernel for step in steps if isinstance(step, KernelLaunch))
        self.launchers = {kernel: gpu.launcher(kernel) for kernel in kernels}
        self.host_functions = {
            id(step): compiled_for_host(step.origin.node) for step in program.steps if isinstance(step, HostStep)
        }
        self.replays: dict[tuple[Any, int], CudaGraphs] = {}
        with partition.graph.reading_constants(), gpu.running():
            self.constants = self._folded_constants()

    def _folded_constants(self) -> dict[Buffer, Any]:
        """Each constant is freed after its last use, so few weights are on the GPU twice."""
        program, gpu, tensors = self.program, self.gpu, dict[Any, Any]()
        arrays = program.partition.constants
        folded = {part.kernel.output for part in program.partition.parts if part.folds}
        kept = {each for step in program.steps for each in step.arguments if each in arrays or each in folded}
        last_use = {each: step for step in program.preparation for each in step.arguments}

        def tensor(buffer: Any) -> Any:
            if buffer not in tensors:
                is_given = buffer in arrays
                tensors[buffer] = (
                    gpu.upload(arrays[buffer])
                    if is_given
                    else gpu.empty(list(map(static, buffer.shape)), buffer.dtype.name)
                )
            return tensors[buffer]

        for step in progress.steps(program.preparation, "folding constants"):
            self.launchers[step.kernel](static(step.blocks), [tensor(each).data_ptr() for each in step.arguments])
            for finished in (each for each in step.arguments if last_use[each] is step and each not in kept):
                tensors.pop(finished, None)
        constants = {each: tensor(each) for each in kept if isinstance(each, Buffer)}
        gpu.synchronise()  # a call may come on another stream
        return constants


class BoundProgram:
    """A loaded program for one set of sizes, with each launch's blocks and each intermediate's place worked out."""

    def __init__(self, loaded: LoadedProgram, sizes: Mapping[str, int]) -> None:
        self._loaded, self._gpu, self._sizes = loaded, loaded.gpu, sizes
        self._at_sizes = visit.substitution({symbol_named(name): build.index(size) for name, size in sizes.items()})
        self._places: dict[Buffer, tuple[int, int]] = {each: (place, 0) for place, each in enumerate(loaded.operands)}
        """For each buffer: the tensor that holds it, among the operands and the scratch, and its offset there."""
        self.scratch_bytes = self._place_intermediates()
        self._steps = [(step, bound) for step in loaded.program.steps if (bound := self._bound(step)) is not None]
        launches = [
            step for step in loaded.program.steps if isinstance(step, KernelLaunch) and not step.kernel.print_formats
        ]
        self._can_be_captured = len(launches) == len(loaded.program.steps)

    def _value(self, size: Size) -> int:
        return size if isinstance(size, int) else static(self._at_sizes(size))

    def _bytes_of(self, buffer: Buffer) -> int:
        return self._value(buffer.elements) * buffer.dtype.size

    def _place_intermediates(self) -> int:
        steps, arena, needed = self._loaded.program.steps, Arena(0), 0
        known = self._places.keys() | self._loaded.constants.keys()
        last_use = {
            each: step for step in steps for each in step.arguments if isinstance(each, Buffer) and each not in known
        }
        for step in steps:
            own = {
                each: ceil_div(self._bytes_of(each), _ALIGNMENT) * _ALIGNMENT
                for each in last_use.keys() & set(step.arguments)
            }
            for buffer in (
                each for each in step.arguments if isinstance(each, Buffer) and each in own and each not in self._places
            ):
                self._places[buffer] = len(self._loaded.operands), arena.allocate(own[buffer])
            needed = max(needed, arena.top)
            for buffer, size in own.items():
                if last_use[buffer] is step:
                    arena.free(self._places[buffer][1], size)
        return needed

    def _bound(self, step: KernelLaunch | HostStep) -> Callable[[Sequence[Any], Sequence[int]], None] | None:
        if isinstance(step, HostStep):
            return partial(self._run_on_host, step)
        if (blocks := self._value(step.blocks)) <= 0:
            return None
        if blocks > MAX_BLOCKS:
            raise ArgumentError(f"{step.kernel.name} needs {blocks:,} blocks, but a GPU takes at most {MAX_BLOCKS:,}")
        launch, terms = self._loaded.launchers[step.kernel], list(map(self._term, step.arguments))
        return lambda _, addresses: launch(blocks, [addresses[place] + offset for place, offset in terms])

    def _term(self, argument: Buffer | Expr) -> tuple[int, int]:
        """As a position among the addresses, and what is added. The last address is 0."""
        if isinstance(argument, Expr):
            return -1, self._value(argument)
        return self._places.get(argument) or (-1, self._loaded.constants[argument].data_ptr())

    def _run_on_host(self, step: HostStep, tensors: Sequence[Any], _: Sequence[int]) -> None:
        buffers, count = [*step.origin.operands, *step.origin.outputs], len(step.origin.node.sources)
        views = [self._view(*pair, tensors) for pair in zip(buffers, step.arguments, strict=True)]
        results = self._loaded.host_functions[id(step)](list(map(self._gpu.download, views[:count])), self._sizes)
        for view, result in zip(views[count:], results, strict=True):
            view.copy_(self._gpu.upload(result))

    def _view(self, buffer: Buffer, memory: Buffer, tensors: Sequence[Any]) -> Any:
        """The buffer as a torch tensor."""
        shape, torch = list(map(self._value, buffer.shape)), installed_torch()
        if not (size := self._bytes_of(buffer)):
            return self._gpu.empty(shape, buffer.dtype.name)
        place, offset = self._places.get(memory, (None, 0))
        whole = self._loaded.constants[memory] if place is None else tensors[place]
        content = whole.detach().view(-1).view(torch.uint8)[offset : offset + size]
        return content.view(getattr(torch, buffer.dtype.name)).view(shape)

    def _launch_all(self, tensors: Sequence[Any]) -> None:
        addresses = _addresses(tensors)
        for _, launch in self._steps:
            launch(tensors, addresses)

    def _with_scratch(self, operands: Sequence[Any]) -> Sequence[Any]:
        return [*operands, self._gpu.empty([self.scratch_bytes], "uint8")] if self.scratch_bytes else operands

    def _compile(self, addresses: Sequence[int]) -> None:
        for step, _ in self._steps:
            if isinstance(step, KernelLaunch):
                terms = map(self._term, step.arguments)
                self._loaded.launchers[step.kernel](0, [addresses[place] + offset for place, offset in terms])

    def seconds(self, operands: Sequence[Any], repeats: int) -> float:
        """Of so many runs in a row. They are one CUDA graph, or Python would limit a short kernel's pace."""
        tensors = self._with_scratch(operands)

        def run_all() -> None:
            for _ in range(repeats):
                self._launch_all(tensors)

        with self._gpu.running():
            self._compile(_addresses(tensors))
            return self._gpu.seconds(self._gpu.captured(run_all) if self._can_be_captured and self._steps else run_all)

    def layer_seconds(self, operands: Sequence[Any]) -> list[float]:
        """Runs it with each launch timed alone. Gives the sum for each of the program's `layers`."""
        tensors = self._with_scratch(operands)
        addresses = _addresses(tensors)
        totals = dict.fromkeys((layer.node for layer in self._loaded.program.layers), 0.0)
        with self._gpu.running():
            for step, launch in self._steps:
                seconds = self._gpu.seconds(partial(launch, tensors, addresses))
                if step.origin is not None:
                    totals[step.origin.node] += seconds
        return list(totals.values())

    def run(self, operands: Sequence[Any]) -> None:
        """Takes contiguous tensors on the GPU: the inputs, and then the outputs, which overlap nothing."""
        gpu, tensors = self._gpu, self._with_scratch(operands)
        with gpu.running():
            if self._can_be_captured and len(self._steps) >= _LAUNCHES_WORTH_A_GRAPH and not gpu.is_capturing():
                self._replay(gpu.stream()).run(tensors)
            else:
                self._launch_all(tensors)

    def _replay(self, stream: int) -> CudaGraphs:
        replays, graph = self._loaded.replays, self._loaded.program.partition.graph
        replay = replays.pop((self, stream), None)
        if replay is None:
            movable: dict[int, Role] = {
                place: "input" if place < len(graph.inputs_nodes) else "output"
                for place, buffer in enumerate(self._loaded.operands)
                if 0 < self._bytes_of(buffer) <= MAX_STAGED_BYTES and place not in graph.state
            }
            if self.scratch_bytes:
                movable[len(self._loaded.operands)] = "scratch"
            replay = CudaGraphs(self._gpu, self._launch_all, movable)
        replays[self, stream] = replay
        for oldest in list(replays)[:-_MAX_REPLAYS]:
            replays.pop(oldest, None)
        return replay


def _addresses(tensors: Sequence[Any]) -> list[int]:
    return [*(each.data_ptr() for each in tensors), 0]
