"""Triton's interpreter as a device. It runs the source that an H100 would get, on host memory."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tilery.codegen.triton.kernel import STATUS_WORDS, TritonKernel, triton_lock
from tilery.codegen.triton.targets import H100, installed_triton
from tilery.runtime.gpu.device import Gpu, LoadedKernel
from tilery.runtime.gpu.reports import Status
from tilery.support.dtypes import Array
from tilery.support.errors import CompileError
from tilery.support.forks import import_module

_FIRST_INTERPRETER = (3, 9)
"""Earlier ones fail with today's NumPy."""
_STATUS = Status(np.zeros(STATUS_WORDS, np.int64), lambda: None)


@dataclass(frozen=True)
class InterpretedGpu(Gpu):
    def __reduce__(self) -> tuple[Any, ...]:
        return _interpreter, ()

    @property
    def status(self) -> Status:
        return _STATUS

    @contextmanager
    def running(self) -> Iterator[None]:
        with triton_lock:
            try:
                yield
            finally:
                _STATUS.raise_failure()

    def _loaded(self, kernel: TritonKernel) -> LoadedKernel:
        return partial(import_module("tilery.codegen.triton.interpreter").interpret, kernel)

    def stream(self) -> int:
        return 0

    def captured(self, launch_all: Callable[[], None]) -> Callable[[], None]:
        return launch_all

    def seconds(self, launch_all: Callable[[], object]) -> float:
        start = time.perf_counter()
        launch_all()
        return time.perf_counter() - start

    @contextmanager
    def mirrored(self, arrays: Sequence[Array], written: Sequence[int]) -> Iterator[list[int]]:
        yield [array.ctypes.data for array in arrays]


def gpu_for_host_arrays() -> Gpu:
    """Where the triton back end runs what is given no GPU."""
    return _interpreter()


def _interpreter() -> Gpu:
    version = installed_triton().__version__
    if tuple(map(int, version.split(".")[:2])) < _FIRST_INTERPRETER:
        raise CompileError(f"without a GPU the triton back end needs Triton 3.9 or later, and this is {version}")
    return InterpretedGpu("cpu", "Triton's interpreter", H100)
