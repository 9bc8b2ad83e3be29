"""Reads what kernels leave for the host: a failed check, and the lines of `device_print`."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tilery.codegen.loader.printing import print_line
from tilery.codegen.triton.kernel import PrintFormat, TritonKernel
from tilery.support import forks
from tilery.support.dtypes import Array, integer_like
from tilery.support.events import Failure, error_of


class Status:
    """A device's status record. It lies in host memory that kernels can write, so looking at it costs nothing."""

    def __init__(self, record: Array, wait: Callable[[], None]) -> None:
        """`wait` returns when the device is idle."""
        self._record, self._wait = record, wait
        self._failures: dict[int, Failure] = {}
        self._lock = forks.Lock()

    def watching(self, kernel: TritonKernel) -> int:
        """Learns the kernel's errors, and returns the record's address."""
        self._failures.update(kernel.failures)
        return self._record.ctypes.data

    def raise_failure(self) -> None:
        """Raises the error of the first check that has failed since the last one was raised, if any."""
        if not self._record[0]:
            return
        with self._lock:
            self._wait()  # other blocks may still be failing
            count, code, *values = self._record.tolist()
            self._record[:] = 0
        if count:
            raise error_of(self._failures[code], *values)


def print_log(log: Array, formats: Sequence[PrintFormat]) -> None:
    wanted, position = int(log[0]), 1
    while position < min(wanted + 1, len(log)) and log[position]:
        parts: list[str | Array] = []
        line, position = formats[log[position] - 1], position + 1
        for part in line:
            if isinstance(part, str):
                parts.append(part)
                continue
            dtype, shape = part
            words = log[position : (position := position + math.prod(shape))].reshape(shape)
            parts.append(np.asarray(words.astype(integer_like(dtype, signed=True).numpy)).view(dtype.numpy))
        print_line(parts)
    if position <= wanted:
        print_line([f"(further lines were dropped: one launch on a GPU prints at most {len(log) - 1:,} numbers)"])
