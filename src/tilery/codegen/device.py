"""Devices: the places where tensors live and compiled code runs.

A `Target` is the instruction set that code is generated for. A `Device` is all the rest that differs between the CPU
and an accelerator. The NPU's is in `tilery.runtime.devices`, and the GPU's in `tilery.runtime.gpu`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

from tilery.codegen.loader.executable import Executable
from tilery.codegen.loader.image import Image
from tilery.codegen.registry import BACKENDS
from tilery.support import config

ModuleCall = Callable[[tuple[Any, ...], Any], Any]
"""Takes a module's inputs and its `out` argument, and returns its results."""


class Device(ABC):
    """Compared by value, and its `repr` is part of the disk cache's keys."""

    name: str
    backends: ClassVar[Collection[str]]
    """The names of the back ends that can lower a program for it."""

    @property
    @abstractmethod
    def cores(self) -> int:
        """How many tasks it runs at once."""

    @property
    @abstractmethod
    def memory(self) -> Mapping[str, int]:
        """The bytes that a core can use of each on-chip memory. Buffers that a program places there must fit."""

    def resident(self, tensors: Sequence[Any], written: Sequence[int]) -> AbstractContextManager[None]:
        """Brings tensors into its memory for one launch, which writes those at the positions `written`."""
        return nullcontext()

    def module_call(self, image: Image, executable: Executable) -> ModuleCall:
        """How a graph's machine code for this CPU is launched. `executable` is the loaded image."""
        return executable.call


@dataclass(frozen=True)
class Cpu(Device):
    """Works on the host's arrays where they are. Its caches need no managing, so it names no memories."""

    name = "cpu"
    backends = tuple(BACKENDS)

    @property
    def cores(self) -> int:
        return config.thread_count()

    @property
    def memory(self) -> Mapping[str, int]:
        return {}


CPU = Cpu()
