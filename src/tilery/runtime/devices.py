"""The NPUs that can be emulated, and the one that is current."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tilery.codegen.device import CPU, Device, ModuleCall
from tilery.codegen.loader.executable import Executable
from tilery.codegen.loader.image import Image
from tilery.codegen.registry import LOOP_IR_BACKENDS
from tilery.runtime.coherence import bring_to_device, mark_written
from tilery.runtime.gpu.cuda import gpu_named, is_gpu_name
from tilery.runtime.gpu.device import Gpu
from tilery.runtime.instructions import Launch
from tilery.runtime.sequencer import Sequencer, single_launch
from tilery.runtime.tensors import NpuTensor
from tilery.support.errors import ArgumentError, HostRuntimeError, brief, choices
from tilery.support.integer_checks import whole_number
from tilery.support.target import KIB

MEMORIES = ("UB", "L1", "L0A", "L0B", "L0C", "BT")
NEAREST_MEMORY, SHARED_MEMORY = "UB", "L1"


@dataclass(frozen=True)
class NpuDevice(Device):
    """An emulated NPU, made by `from_name`. Its code is the CPU's, and runs on memory of its own."""

    name: str
    arch: str
    cols: int
    rows: int
    """The cores in a column, which share its L1."""
    memory_kib: tuple[int, ...]
    contexts: int = 16
    """How many kernels can be loaded at once."""

    backends = LOOP_IR_BACKENDS

    @property
    def cores(self) -> int:
        return self.cols * self.rows

    def fits_in(self, other: NpuDevice) -> bool:
        """Whether what was built for this device runs on `other`."""
        return self.arch == other.arch and self.cols <= other.cols

    def __str__(self) -> str:
        return f"{self.name} ({self.arch}, {self.cols} columns)"

    @property
    def memory(self) -> Mapping[str, int]:
        """The bytes that a core can use of each on-chip memory."""
        return {name: size * KIB for name, size in zip(MEMORIES, self.memory_kib, strict=True)}

    @contextmanager
    def resident(self, tensors: Sequence[NpuTensor], written: Sequence[int]) -> Iterator[None]:
        regions = [tensor.region for tensor in tensors]
        bring_to_device(regions, written)
        try:
            yield
        finally:
            mark_written(regions, written)

    def module_call(self, image: Image, executable: Executable) -> ModuleCall:
        return self.sequencer(image, executable, single_launch(image)).call

    def sequencer(self, image: Image, executable: Executable, launches: Sequence[Launch]) -> Sequencer:
        """Runs an image that was built for this device, for as long as the current device can hold it."""

        def check_device() -> None:
            if _current is not None and not self.fits_in(_current):
                raise HostRuntimeError(f"{image.name} was built for {self}, and the current device is {_current}")

        return Sequencer(image, executable, launches, check_device)


PROFILES = {
    device.name: device
    for device in (
        NpuDevice("ascend910b", "c220", 24, 1, (192, 512, 64, 64, 128, 1)),
        NpuDevice("ascend950", "c310", 36, 1, (248, 512, 64, 64, 256, 4)),
        NpuDevice("npu1", "aie2", 4, 4, (64, 512, 64, 64, 64, 64), contexts=6),
        NpuDevice("npu2", "aie2p", 8, 4, (64, 512, 64, 64, 64, 64)),
    )
}
DEFAULT_DEVICE = PROFILES["ascend910b"]

_current: NpuDevice | None = None


def from_name(name: str, n_cols: int | None = None) -> NpuDevice:
    """A profile, or its first `n_cols` columns, which "NPU1Col2" also spells. "npu" is the default NPU."""
    parts = re.fullmatch(r"(\w+?)(?:col(\d{1,3}))?", name.lower()) if isinstance(name, str) else None
    device = parts and (DEFAULT_DEVICE if parts[1] == "npu" else PROFILES.get(parts[1]))
    if not parts or not device:
        raise ArgumentError(f"unknown device {brief(name)}; the NPUs are {choices(PROFILES)}, and a GPU is 'cuda'")
    columns = n_cols if n_cols is not None else int(parts[2] or device.cols)
    return replace(device, cols=whole_number(columns, f"the columns of {device.name}", 1, device.cols))


@dataclass(frozen=True)
class _Shorthand:
    """`NPU1Col2()` is `from_name("npu1", 2)`. As MLIR-AIE's is a class, `isinstance(device, NPU1Col2)` works too."""

    name: str
    n_cols: int | None

    def __call__(self) -> NpuDevice:
        return from_name(self.name, self.n_cols)

    def __instancecheck__(self, device: object) -> bool:
        return isinstance(device, NpuDevice) and device == self()


NPU1, NPU1Col1, NPU1Col2, NPU1Col3 = (_Shorthand("npu1", cols) for cols in (None, 1, 2, 3))
NPU2, NPU2Col1, NPU2Col2, NPU2Col3 = (_Shorthand("npu2", cols) for cols in (None, 1, 2, 3))
NPU2Col4, NPU2Col5, NPU2Col6, NPU2Col7 = (_Shorthand("npu2", cols) for cols in (4, 5, 6, 7))


def as_device(device: Any) -> Device:
    """From what a user passes: a Device, a name, or None for the CPU. "npu" is the current NPU or the default one."""
    if isinstance(device, Device):
        return device
    if isinstance(device, _Shorthand):
        return as_device(device())
    if type(device).__module__ == "torch" and hasattr(device, "index"):
        return as_device(str(device))
    if not isinstance(device, str | None):
        raise ArgumentError(f"expected a Device or its name, got {brief(device)}")
    if device is None or device == "cpu":
        return CPU
    if is_gpu_name(device):
        return gpu_named(device)
    return (_current or DEFAULT_DEVICE) if device == "npu" else from_name(device)


def set_current_device(device: NpuDevice | str | None) -> None:
    """Chooses what "npu" means in this process. None undoes that."""
    global _current
    chosen = as_device(device)
    if isinstance(chosen, Gpu):
        raise ArgumentError("set_current_device chooses an NPU; a kernel runs on a GPU when its tensors are there")
    _current = chosen if isinstance(chosen, NpuDevice) else None


def get_current_device(*, probe_runtime: bool = False) -> NpuDevice | None:
    """What `set_current_device` chose. Otherwise None or, with `probe_runtime`, the default NPU."""
    return DEFAULT_DEVICE if _current is None and probe_runtime else _current
