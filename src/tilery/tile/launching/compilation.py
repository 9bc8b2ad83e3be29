"""The compile driver's front end for tile kernels, and the text of `explain`."""

from dataclasses import dataclass

from tilery.codegen.cache import Artifact
from tilery.codegen.device import Device
from tilery.codegen.driver import Compilation
from tilery.codegen.loader.executable import Executable
from tilery.codegen.loader.image import Signature
from tilery.codegen.passes.trace import log_buffer
from tilery.ir.printer import program_text
from tilery.ir.statements import Program
from tilery.runtime.devices import DEFAULT_DEVICE
from tilery.support.forks import cached_property
from tilery.tile.cpu.entry_point import call_record, entry_point
from tilery.tile.cpu.lower import lower
from tilery.tile.launching.specialisation import Specialisation
from tilery.tile.program.printer import tile_program_text


@dataclass(frozen=True)
class KernelCompilation(Compilation):
    """One specialisation on its way to machine code.

    Its only cache key is its generated code, since a kernel may read any helper or global.
    """

    specialisation: Specialisation

    @property
    def name(self) -> str:
        return self.specialisation.name

    def _lowered(self) -> tuple[Program, list[str]]:
        """The structured IR, and the notes on what got storage."""
        kernel, is_traced = self.specialisation, self.is_traced
        record = call_record(kernel.code_parameters)
        target = self.generator.usable(self.target)
        lowered = lower(kernel.program, target, record, kernel.sizes, is_traced=is_traced)
        main = entry_point(self.name, kernel.code_parameters, kernel.sizes, record, lowered.body, is_traced=is_traced)
        return Program(main, log=log_buffer(self.device.cores) if is_traced else None), lowered.stored

    def structured(self) -> Program:
        return self._lowered()[0]

    def signature(self) -> Signature:
        return self.specialisation.signature()

    def metadata(self) -> Artifact:
        return Artifact((), failures=list(self.specialisation.program.failures))

    def front_end_texts(self) -> dict[str, str]:
        return {"tile_program.txt": tile_program_text(self.specialisation.program, self.name)}

    @cached_property
    def executable(self) -> Executable:
        self.target.check_runnable()
        return self.image.load()

    def explain(self, device: Device) -> str:
        """On the CPU, the live tiles are set against the default NPU's memories."""
        chip, (structured, stored) = device if device.memory else DEFAULT_DEVICE, self._lowered()
        lines = [f"{self.name} for {self.target.cpu}", "", f"peak of live tiles, against {chip.name}:"]
        for memory, peak in self.specialisation.needs.items():
            verdict = "" if peak.nbytes <= chip.memory[memory] else ", which does not fit"
            lines.append(f"{memory}: {peak.nbytes} of {chip.memory[memory]} bytes{verdict}{peak.listing()}")
        lines += ["", f"scratch: {self.flat().worker_bytes} bytes for each thread", "storage:" + " none" * (not stored)]
        lines += [f"  {each}" for each in stored]
        lines += ["", "tile program:", tile_program_text(self.specialisation.program, self.name)]
        return "\n".join([*lines, "", "loops:", program_text(structured)])
