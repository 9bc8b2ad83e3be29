"""Launches a specialisation on a GPU, or in Triton's interpreter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilery.arrays.interchange import torch_support
from tilery.codegen.triton.kernel import TritonKernel
from tilery.ir.expressions import Buffer, Var
from tilery.runtime.gpu.device import Gpu
from tilery.support import config
from tilery.support.atomic_files import write_whole
from tilery.support.forks import cached_property
from tilery.tile.gpu.lower import Assumptions, lower
from tilery.tile.launching.arguments import Arguments
from tilery.tile.launching.specialisation import Specialisation
from tilery.tile.program.printer import tile_program_text
from tilery.tile.program.steps import GpuHints


@dataclass(frozen=True)
class GpuImage:
    """A printed kernel, and how it gets its arguments from those of `Specialisation.order`. It can be pickled."""

    gpu: Gpu
    kernel: TritonKernel
    sources: tuple[tuple[int, bool], ...]
    """For each parameter: a position among the blocks and the arguments, and whether it is that array's size."""
    written: tuple[int, ...]
    """The positions of the arrays that it writes."""

    def load(self) -> "GpuExecutable":
        return GpuExecutable(self)


class GpuExecutable:
    def __init__(self, image: GpuImage) -> None:
        self._image, self._launch = image, image.gpu.launcher(image.kernel)

    def launch(self, values: Sequence[Any], sizes: Sequence[int] | Mapping[int, int]) -> None:
        """`values` are the blocks, the numbers and the arrays' addresses, and `sizes` the arrays' elements."""
        with self._image.gpu.running():
            self._launch(
                values[0], [sizes[place] if is_size else values[place] for place, is_size in self._image.sources]
            )

    def run(self, given: Sequence[Any], *, is_timed: bool = True) -> int:
        """Launches it on copies of host arrays, and returns the nanoseconds that the device took."""
        gpu, written = self._image.gpu, self._image.written
        arrays = {place: each for place, each in enumerate(given) if hasattr(each, "ctypes")}
        sizes, seconds = {place: array.size for place, array in arrays.items()}, 0.0
        with gpu.mirrored(list(arrays.values()), list(map(list(arrays).index, written))) as addresses:
            values = list({**dict(enumerate(given)), **dict(zip(arrays, addresses, strict=True))}.values())
            if is_timed:
                self.launch([0, *values[1:]], sizes)  # so that compiling is not timed
                seconds = gpu.seconds(lambda: self.launch(values, sizes))
            else:
                self.launch(values, sizes)
        return round(1e9 * seconds)


@dataclass(frozen=True)
class GpuCompilation:
    """One specialisation as Triton source, for arguments that overlap or not and that have these unit strides."""

    specialisation: Specialisation
    gpu: Gpu
    hints: GpuHints
    assumptions: Assumptions

    @staticmethod
    def of(specialisation: Specialisation, gpu: Gpu, arguments: Arguments) -> "GpuCompilation":
        """Wide loads need a stride that is known to be 1, so a kernel that is given strides is specialised on that."""
        numbers = specialisation.numbers.items() if specialisation.program.inner_strides else ()
        ones = frozenset(each for place, each in numbers if arguments.numbers[place] == 1 and not each.dtype.is_float)
        assumptions = Assumptions(arguments.overlap(specialisation.written), ones=ones)
        return GpuCompilation(specialisation, gpu, arguments.hints, assumptions)

    @cached_property
    def image(self) -> GpuImage:
        found = self.specialisation
        lowered = lower(found.program, replace(found.program.grids[0], hints=self.hints), found.name, self.assumptions)
        places: dict[Buffer | Var, tuple[int, bool]] = {
            each: (place, False) for place, each in enumerate(found.code_parameters)
        }
        places |= {size: (places[array][0], True) for array, size in found.sizes.items()}
        if (folder := config.dump_folder()) is not None:
            write_whole(folder / f"{lowered.kernel.name}.triton.py", lowered.kernel.source.encode())
        written = tuple(1 + found.order.index(place) for place in found.written)
        return GpuImage(self.gpu, lowered.kernel, tuple(map(places.__getitem__, lowered.parameters)), written)

    @cached_property
    def executable(self) -> GpuExecutable:
        return self.image.load()

    def run(self, blocks: int, arguments: Arguments) -> None:
        found, values = self.specialisation, {**arguments.numbers, **arguments.arrays}
        given = [blocks, *(values[place] for place in found.order)]
        arguments.note_written(found.written)
        if arguments.gpu_tensors:
            addresses = [each.ctypes.data if hasattr(each, "ctypes") else each for each in given]
            self.executable.launch(addresses, [getattr(each, "size", 0) for each in given])
        else:
            self.executable.run(given, is_timed=False)

    def attempt(self, blocks: int, given: Sequence[Any]) -> bool:
        """Runs it without making `Arguments`, if the tensors are plain, contiguous and apart. Says whether it ran."""
        found, support, holds = self.specialisation, torch_support(), self.gpu.holds
        values, sizes, spans = list(found.pick((*given, blocks))), {}, {}
        if support.is_watched() or not found.captures.are_unchanged():
            return False
        for place, each in enumerate(values):
            if type(each) in support.ORDINARY_TYPES:
                is_plain = holds(each) and each.is_contiguous() and not each.is_neg() and support.has_memory(each)
                if not is_plain or bool(each.ndim) != (found.order[place - 1] not in found.without_axes):
                    return False
                values[place], sizes[place] = each.data_ptr(), each.numel()
                spans[place] = values[place], values[place] + each.nbytes
            elif type(each) not in (int, float, bool) or (type(each) is int and not -1 << 63 <= each < 1 << 63):
                return False
        for place in self.image.written:
            start, end = spans[place]
            if sum(low < end and start < high for low, high in spans.values()) > 1:
                return False
        written = [given[place] for place in found.written]
        if any(map(support.is_differentiated, written)):
            return False
        support.note_written(written)
        self.executable.launch(values, sizes)
        return True

    def assembly(self) -> str:
        return self.image.kernel.assembly(self.gpu.target)

    def explain(self) -> str:
        kernel, program = self.image.kernel, self.specialisation.program
        heading = f"{self.specialisation.name} for {self.gpu.model} ({self.gpu.target.architecture})"
        lines = [f"{heading}; warps: {kernel.warps}, stages: up to {kernel.stages}", "", "tile program:"]
        return "\n".join([*lines, tile_program_text(program, self.specialisation.name), "", "Triton:", kernel.source])
