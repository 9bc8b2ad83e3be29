"""The GPU architectures that code is compiled for, and the check that Triton is installed."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from tilery.support.errors import CompileError, install_extra
from tilery.support.forks import import_module
from tilery.support.target import KIB


@dataclass(frozen=True)
class GpuTarget:
    architecture: str
    """NVIDIA's name, such as "sm_90", or AMD's, such as "gfx942"."""
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block may use."""
    warp_size: int = 32

    @property
    def is_nvidia(self) -> bool:
        return self.architecture.startswith("sm_")

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability times ten; 0 for AMD."""
        return int(self.architecture.removeprefix("sm_")) if self.is_nvidia else 0


A100, H100, MI300X = (
    GpuTarget("sm_80", 108, 163 * KIB),
    GpuTarget("sm_90", 132, 227 * KIB),
    GpuTarget("gfx942", 304, 64 * KIB, warp_size=64),
)


def has_triton() -> bool:
    return find_spec("triton") is not None


def installed_triton() -> Any:
    """The module. Raises, saying what to install, if there is none."""
    try:
        return import_module("triton")
    except ImportError as problem:
        raise CompileError(f"the GPU back end needs Triton ({problem}); {install_extra('gpu')}") from None
