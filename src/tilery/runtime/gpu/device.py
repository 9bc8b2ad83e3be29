"""What a GPU and Triton's interpreter have in common: how kernels are launched, and how their failures are raised."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.arrays.memory import bytes_of, dense
from tilery.codegen.device import Device
from tilery.codegen.triton.kernel import LOG_WORDS, TritonKernel
from tilery.codegen.triton.targets import GpuTarget
from tilery.runtime.gpu.reports import Status, print_log
from tilery.support.dtypes import Array, as_dtype
from tilery.support.errors import AllocationError, CompileError, install_extra
from tilery.support.forks import import_module

LoadedKernel = Callable[[int, Sequence[Any]], None]
"""Takes the number of blocks, and an address or a number for each of a kernel's parameters.

With no blocks it only compiles and loads the kernel."""


def installed_torch() -> Any:
    try:
        return import_module("torch")
    except ImportError as problem:
        raise CompileError(f"the GPU back end needs torch ({problem}); {install_extra('gpu')}") from None


@dataclass(frozen=True)
class Gpu(Device):
    name: str
    """That of the torch device which holds its tensors."""
    model: str
    target: GpuTarget

    backends = ("triton",)

    @property
    def cores(self) -> int:
        return self.target.multiprocessors

    @property
    def memory(self) -> Mapping[str, int]:
        """Triton places the tiles itself."""
        return {}

    @property
    @abstractmethod
    def status(self) -> Status: ...

    def raise_failure(self) -> None:
        """Raises the error of a check that is known to have failed."""
        self.status.raise_failure()

    @abstractmethod
    def running(self) -> AbstractContextManager[None]:
        """Around a call's launches. It raises the error of any check that is known to have failed."""

    @abstractmethod
    def _loaded(self, kernel: TritonKernel) -> LoadedKernel: ...

    @abstractmethod
    def stream(self) -> int:
        """Identifies the queue that launches now go to."""

    @abstractmethod
    def captured(self, launch_all: Callable[[], None]) -> Callable[[], None]:
        """A cheap way to repeat those launches, whose kernels must be loaded."""

    def synchronise(self) -> None:
        """Waits for all launches, and raises if one of them has failed."""
        self.raise_failure()

    def is_capturing(self) -> bool:
        """Whether the caller is recording its launches itself."""
        return False

    @abstractmethod
    def seconds(self, launch_all: Callable[[], object]) -> float:
        """How long the device takes for those launches."""

    def check_fit(self, kernel: TritonKernel) -> None:
        """Raises CompileError if the kernel needs more shared memory than a block has."""

    def holds(self, value: Any) -> bool:
        """Whether it is a torch tensor in this device's memory."""
        return str(getattr(value, "device", None)) == self.name and hasattr(value, "data_ptr")

    def launcher(self, kernel: TritonKernel) -> LoadedKernel:
        """It adds the status record and the log itself. It is called inside `running`."""
        launch, extra = self._loaded(kernel), [self.status.watching(kernel)] if kernel.failures else []
        if not kernel.print_formats:
            return (lambda blocks, arguments: launch(blocks, [*arguments, *extra])) if extra else launch

        def launch_and_print(blocks: int, arguments: Sequence[Any]) -> None:
            log = self.upload(np.zeros(LOG_WORDS, np.int64))
            launch(blocks, [*arguments, *extra, log.data_ptr()])
            print_log(self.download(log), kernel.print_formats)

        return launch_and_print

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        torch = installed_torch()
        try:
            return torch.empty(shape, dtype=getattr(torch, dtype), device=self.name)
        except RuntimeError as problem:
            reason = str(problem).partition("\n")[0]
            raise AllocationError(f"{self.name} has no room for {dtype}{list(shape)}: {reason}") from None

    def upload(self, array: Array) -> Any:
        """A contiguous tensor with the array's values. For the interpreter it may share the array's memory."""
        torch, dtype = installed_torch(), as_dtype(array.dtype)
        if not array.size:
            return self.empty(array.shape, dtype.name)
        content = bytes_of(dense(array))
        tensor = torch.from_numpy(content if content.flags.writeable else content.copy())
        return tensor.to(self.name).view(getattr(torch, dtype.name)).view(array.shape)

    def download(self, tensor: Any) -> Array:
        """It waits for the launches before it, and raises if one of them has failed."""
        dtype = as_dtype(tensor.dtype).numpy
        if not tensor.numel():
            return np.empty(tuple(tensor.shape), dtype)
        content = tensor.detach().contiguous().view(-1).view(installed_torch().uint8).cpu().numpy()
        self.raise_failure()
        return np.asarray(content.view(dtype).reshape(tuple(tensor.shape)))

    @contextmanager
    def mirrored(self, arrays: Sequence[Array], written: Sequence[int]) -> Iterator[list[int]]:
        """The addresses of copies of contiguous host arrays, which overlap alike. Those `written` are copied back."""
        addresses, groups = [0] * len(arrays), list[tuple[int, int, list[int]]]()
        for place in sorted(range(len(arrays)), key=lambda place: arrays[place].ctypes.data):
            start, end = (address := arrays[place].ctypes.data), address + arrays[place].nbytes
            if groups and start < groups[-1][1]:
                groups[-1] = groups[-1][0], max(end, groups[-1][1]), [*groups[-1][2], place]
            else:
                groups.append((start - start % 16, end, [place]))
        copies = {}
        for start, end, places in groups:
            memory = self.empty([end - start + 16], "uint8")
            for place in places:
                first = arrays[place].ctypes.data - start
                copies[place] = memory[first : first + arrays[place].nbytes].copy_(self.upload(bytes_of(arrays[place])))
                addresses[place] = memory.data_ptr() + first
        try:
            yield addresses
        finally:
            for place in written:
                bytes_of(arrays[place])[:] = copies[place].cpu().numpy()
        self.raise_failure()
