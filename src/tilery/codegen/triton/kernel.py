"""A printed kernel, and its compilation by Triton. Triton keeps a disk cache of its own."""

import hashlib
import linecache
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilery.codegen.triton.targets import GpuTarget, installed_triton
from tilery.support import forks
from tilery.support.dtypes import BOOL, DType
from tilery.support.errors import CompileError, KernelError
from tilery.support.events import Failure

ALIGNMENT = 16
"""Code is specialised on which addresses and integers are multiples of this, as wide loads need."""

STATUS_WORDS = 6
"""A status record, of int64, has the number of failed checks, and the first one's code and values."""
LOG_WORDS = 1 << 20
"""A log, of int64, has the number of words that were wanted. Each line follows as its format's number, from 1, and a
word for each element."""

PrintFormat = tuple[str | tuple[DType, tuple[int, ...]], ...]
"""The texts of a printed line, and the dtype and shape of each value."""

triton_lock = forks.Lock()
"""Held to compile and to interpret: the interpreter replaces the functions of Triton's language while it runs."""


@dataclass(frozen=True)
class TritonParameter:
    name: str
    dtype: DType
    is_pointer: bool
    is_specialised: bool
    """Whether the code depends on its being a multiple of `ALIGNMENT`."""

    @property
    def type_name(self) -> str:
        """As a signature spells it: "*fp32"."""
        prefix = {"bfloat16": "bf"}.get(self.dtype.name) or {"float": "fp", "signed": "i"}.get(self.dtype.kind, "u")
        return "*" * self.is_pointer + f"{prefix}{1 if self.dtype is BOOL else self.dtype.bits}"


@dataclass(frozen=True)
class TritonKernel:
    """It holds only text and numbers, so it can be pickled, and equal kernels share their machine code."""

    name: str
    source: str
    """A whole Python module, which defines the function `name`."""
    parameters: tuple[TritonParameter, ...]
    warps: int
    stages: int
    """The most iterations of a loop whose loads are in flight at once."""
    failures: tuple[tuple[int, Failure], ...] = ()
    """The error for each code that it may report. If there are any, its parameters end with a status record."""
    print_formats: tuple[PrintFormat, ...] = ()
    """If there are any, a log follows that."""

    def function(self, names: Mapping[str, Any] | None = None) -> Any:
        """Runs the module, with these further globals. Triton reads the function's text through `linecache`."""
        installed_triton()
        file = f"<triton kernel {hashlib.sha256(self.source.encode()).hexdigest()[:16]}>"
        linecache.cache[file] = len(self.source), None, self.source.splitlines(keepends=True), file
        scope = {"__name__": "tilery_kernel", **(names or {})}
        try:
            exec(compile(self.source, file, "exec"), scope)
        except (SyntaxError, RecursionError):
            raise KernelError(f"{self.name}: its control flow is nested too deeply for Triton") from None
        return scope[self.name]

    def alignment_of(self, arguments: Sequence[Any]) -> tuple[bool, ...]:
        pairs = zip(self.parameters, arguments, strict=True)
        return tuple([parameter.is_specialised and value % ALIGNMENT == 0 for parameter, value in pairs])

    def compiled(self, target: GpuTarget, alignment: Sequence[bool] | None = None) -> Any:
        """Triton's compiled kernel, with as many stages as fit in shared memory. It needs no GPU.

        `alignment` is what `alignment_of` gives. By default all is aligned.
        """
        triton, parameters = installed_triton(), self.parameters
        aligned = [each.is_specialised for each in parameters] if alignment is None else alignment
        facts = {(place,): [["tt.divisibility", ALIGNMENT]] for place, holds in enumerate(aligned) if holds}
        options: dict[str, Any] = {"num_warps": self.warps, "enable_fp_fusion": False}
        if target.is_nvidia:
            options["enable_reflect_ftz"] = False  # subnormal numbers are kept, as on a CPU
        vendor = ("cuda", target.capability) if target.is_nvidia else ("hip", target.architecture)
        chip = triton.backends.compiler.GPUTarget(*vendor, target.warp_size)
        with triton_lock, forks.postponed():
            signature = {each.name: each.type_name for each in parameters}
            source = triton.compiler.ASTSource(self.function(), signature, attrs=facts)
            for stages in range(self.stages, 0, -1):
                result = triton.compile(source, chip, options | {"num_stages": stages})
                if result.metadata.shared <= target.shared_bytes:
                    return result
        raise CompileError(
            f"{self.name}: its tiles need {result.metadata.shared:,} bytes of shared memory, "
            f"but {target.architecture} has {target.shared_bytes:,}; use smaller tiles"
        )

    def assembly(self, target: GpuTarget, alignment: Sequence[bool] | None = None) -> str:
        """PTX, or AMD's assembly."""
        return str(self.compiled(target, alignment).asm["ptx" if target.is_nvidia else "amdgcn"])
