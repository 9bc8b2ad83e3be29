"""A GPU that torch calls "cuda", which is also its name for AMD's. Launches go on torch's current stream."""

import atexit
import gc
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, wraps
from typing import Any

from tilery.codegen.triton.kernel import STATUS_WORDS, TritonKernel
from tilery.codegen.triton.targets import GpuTarget, installed_triton
from tilery.runtime.gpu.device import Gpu, LoadedKernel, installed_torch
from tilery.runtime.gpu.reports import Status
from tilery.support import config, forks
from tilery.support.errors import ArgumentError, CompileError, brief

_HEAD_START_CYCLES = 2_000_000
"""The GPU idles this long before it is timed, so that the host has queued the launches by then."""

_statuses: dict[int, Status] = {}
_capture_lock = forks.Lock()


@dataclass(frozen=True)
class CudaGpu(Gpu):
    index: int

    def __reduce__(self) -> tuple[Any, ...]:
        """So a tuner's worker has started torch and Triton before its job's time limit counts."""
        return gpu_named, (self.name,)

    def check_fit(self, kernel: TritonKernel) -> None:
        kernel.compiled(self.target)

    @property
    def status(self) -> Status:
        if self.index not in _statuses:
            torch = installed_torch()
            record = torch.zeros(STATUS_WORDS, dtype=torch.int64, device="cpu", pin_memory=True)
            wait = _raising_on_synchronise()
            _statuses.setdefault(self.index, Status(record.numpy(), lambda: wait(self.index)))
        return _statuses[self.index]

    def raise_failure(self) -> None:
        if (status := _statuses.get(self.index)) is not None:  # there is none until a kernel has a check
            status.raise_failure()

    @contextmanager
    def running(self) -> Iterator[None]:
        cuda = installed_torch().cuda
        self.raise_failure()
        with cuda.device(self.index):
            yield
            if config.checks_eagerly() and not self.is_capturing():
                self.synchronise()

    def _loaded(self, kernel: TritonKernel) -> LoadedKernel:
        variants: dict[tuple[bool, ...], Any] = {}

        def launch(blocks: int, arguments: Sequence[Any]) -> None:
            if (compiled := variants.get(alignment := kernel.alignment_of(arguments))) is None:
                compiled = variants[alignment] = _compiled(self, kernel, alignment)
            compiled[blocks, 1, 1](*arguments, stream=self.stream())

        return launch

    def stream(self) -> int:
        return int(installed_torch()._C._cuda_getCurrentRawStream(self.index))

    def captured(self, launch_all: Callable[[], None]) -> Callable[[], None]:
        """A CUDA graph. The default stream cannot be captured, so it is recorded on another."""
        cuda = installed_torch().cuda
        graph = cuda.CUDAGraph()
        with _without_collection(), cuda.stream(cuda.Stream(self.index)):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launch_all()
            finally:
                graph.capture_end()
        replay: Callable[[], None] = graph.replay
        return replay

    def synchronise(self) -> None:
        installed_torch().cuda.synchronize(self.index)
        self.raise_failure()

    def is_capturing(self) -> bool:
        return bool(installed_torch().cuda.is_current_stream_capturing())

    def seconds(self, launch_all: Callable[[], object]) -> float:
        cuda = installed_torch().cuda
        with cuda.device(self.index):
            start, end = (cuda.Event(enable_timing=True) for _ in range(2))
            cuda._sleep(_HEAD_START_CYCLES)
            start.record()
            launch_all()
            end.record()
            self.synchronise()
        return float(start.elapsed_time(end)) / 1000


@contextmanager
def _without_collection() -> Iterator[None]:
    """If the garbage collector destroyed another CUDA graph or a kernel, the capture would fail."""
    with _capture_lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


@lru_cache(4096)
def _compiled(gpu: CudaGpu, kernel: TritonKernel, alignment: tuple[bool, ...]) -> Any:
    """Triton loads it into the GPU that is current at its first launch, so each GPU has its own."""
    return kernel.compiled(gpu.target, alignment)


@cache
def _raising_on_synchronise() -> Callable[[int], None]:
    """Makes `torch.cuda.synchronize` raise a failed check's error, and returns the original.

    torch has no hook for that, and a trap on the device would make the process's GPU unusable.
    """
    cuda = installed_torch().cuda
    synchronise: Callable[..., None] = cuda.synchronize

    @wraps(synchronise)
    def synchronise_and_raise(*given: Any, **named: Any) -> None:
        synchronise(*given, **named)
        for status in list(_statuses.values()):
            status.raise_failure()

    cuda.synchronize = synchronise_and_raise
    atexit.register(lambda: [synchronise_and_raise(index) for index in _statuses])
    return synchronise


def why_no_gpu() -> str | None:
    """It does not ask for Triton."""
    try:
        torch = installed_torch()
    except CompileError as problem:
        return str(problem)
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA or ROCm"
    return None if torch.cuda.is_available() else "torch finds none; check the driver and CUDA_VISIBLE_DEVICES"


def all_gpus() -> list[CudaGpu]:
    return [] if why_no_gpu() else list(map(_described, range(installed_torch().cuda.device_count())))


def is_gpu_name(name: str) -> bool:
    return name.partition(":")[0] == "cuda"


def gpu_named(name: str) -> CudaGpu:
    """From "cuda:1", or "cuda" for torch's current GPU. The error names all that is missing."""
    if not re.fullmatch(r"cuda(:\d{1,4})?", name):
        raise ArgumentError(f"unknown device {brief(name)}; a GPU is 'cuda', or has a number as in 'cuda:1'")
    missing = [f"there is no GPU: {reason}"] if (reason := why_no_gpu()) else []
    try:
        installed_triton()
    except CompileError as problem:
        missing.append(str(problem))
    if missing:
        remedy = ". Without a GPU, the back end 'triton' on the device 'cpu' runs the same code in Triton's interpreter"
        raise CompileError("; and ".join(missing) + remedy * bool(reason))
    cuda = installed_torch().cuda
    index = int(name.partition(":")[2] or cuda.current_device())
    if index >= cuda.device_count():
        raise ArgumentError(f"there is no GPU {name!r}; torch finds {cuda.device_count()}, numbered from 0")
    return _described(index)


@cache
def _described(index: int) -> CudaGpu:
    torch = installed_torch()
    found = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        architecture, shared_bytes = found.gcnArchName.partition(":")[0], found.shared_memory_per_block
    else:
        architecture, shared_bytes = f"sm_{found.major}{found.minor}", found.shared_memory_per_block_optin
    target = GpuTarget(architecture, found.multi_processor_count, shared_bytes, found.warp_size)
    return CudaGpu(f"cuda:{index}", found.name, target, index)
