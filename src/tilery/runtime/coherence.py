"""Keeps the host's and the device's copies of a tensor coherent.

As in a cache coherence protocol, each range of bytes has one holder, whose copy is authoritative. The host may also
have a read-only copy of what the device holds, which a kernel's write invalidates.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilery.arrays.memory import aligned_empty
from tilery.runtime.ranges import Range, Ranges
from tilery.runtime.transport import EmulatedTransport, Transport
from tilery.support import config
from tilery.support.dtypes import Array
from tilery.support.errors import HostRuntimeError
from tilery.support.target import CACHE_LINE

_LINE_SIZE = config.read_words(Path("/sys/devices/system/cpu/cpu0/cache/index0/coherency_line_size"))
COHERENCE_GRANULE = max([CACHE_LINE, *map(int, filter(str.isdecimal, _LINE_SIZE))])
"""Hardware syncs whole cache lines, so two views may not share one."""


@dataclass
class TransferStats:
    bytes_to_device: int = 0
    bytes_from_device: int = 0
    transfers: int = 0


class Storage:
    """The bytes of a tensor and its views. Each is held by "cpu" or by "npu"; all start as the device's zeros."""

    def __init__(self, nbytes: int, transport: Transport | None) -> None:
        self.nbytes, self.transport, self.stats = nbytes, transport, TransferStats()
        self.version = 0
        """Rises whenever a range changes its holder."""
        self.needs_checks = self._is_checked = transport is not None and config.checks_eagerly()
        """Whether `check` can fail."""
        self._host: Array | None = None
        self._held, self._current = Ranges(), Ranges()
        """The ranges that the host holds; and all where its copy is valid, which adds those that it has pulled."""
        self._borrowed: list[Range] = []
        self._expected = self._zeros() if self._is_checked else None
        """Under TILERY_CHECK, a shadow of the host's copy, which shows writes that were not recorded."""
        self._lock = threading.RLock()
        if transport is None:
            self.claim(0, nbytes)

    @property
    def host(self) -> Array:
        """Allocated on first use, since a result that stays on the device never needs it."""
        with self._lock:
            if self._host is None:
                self._host = self._zeros()
            return self._host

    def holder(self, start: int, stop: int) -> str:
        """It is "cpu" if the host holds any of the range, else "npu"."""
        with self._lock:
            return "cpu" if self._held.within(start, stop) else "npu"

    def push(self, start: int, stop: int) -> int | None:
        """Makes the device the holder of the range. Returns the new version, or None while a range is lent out."""
        with self._lock:
            for low, high in self._held.within(start, stop):
                assert self.transport is not None
                self.transport.push(self.host[low:high], low)
                self.stats.bytes_to_device += high - low
                self._moved(low, high)
                self._held.remove(low, high)
                self._current.remove(low, high)
                self.version += 1
            for low, high in self._borrowed:  # more writes may follow
                self.claim(low, high)
            return None if self._borrowed else self.version

    def pull(self, start: int, stop: int) -> None:
        """Brings the host's copy of the range up to date. The holders stay as they are."""
        with self._lock:
            if self._is_checked:
                self.check(start, stop, writes=False)
            for low, high in self._current.gaps(start, stop):
                assert self.transport is not None
                self.transport.pull(self.host[low:high], low)
                self.stats.bytes_from_device += high - low
                self._moved(low, high)
                self._current.add(low, high)

    def claim(self, start: int, stop: int, *, pulling: bool = False) -> int:
        """Makes the host the holder of the range, and returns the new version."""
        with self._lock:
            if pulling:
                self.pull(start, stop)
            if self._held.gaps(start, stop):
                self._held.add(start, stop)
                self._current.add(start, stop)
                self.version += 1
            return self.version

    def release(self, start: int, stop: int) -> None:
        """Makes the device the holder of the range, and pushes nothing. What is lent out stays with the host."""
        with self._lock:
            kept = Ranges()
            for low, high in self._borrowed:
                kept.add(low, high)
            for low, high in kept.gaps(start, stop):
                self._held.remove(low, high)
                self._current.remove(low, high)
                self._accept_host_copy(low, high)
            self.version += 1

    @contextmanager
    def lent(self, start: int, stop: int, *, pulling: bool) -> Iterator[None]:
        """The host keeps the range for the length of the block.

        A block that fails without `pulling` may leave stale bytes, so what the device held goes back to it.
        """
        with self._lock:
            to_return = [] if pulling else self._held.gaps(start, stop)
            self.claim(start, stop, pulling=pulling)
            self._borrowed.append((start, stop))
            self.needs_checks = True
        try:
            yield
            to_return = []
        finally:
            with self._lock:
                self._borrowed.remove((start, stop))
                self.needs_checks = self._is_checked or bool(self._borrowed)
                for low, high in to_return:
                    self.release(low, high)

    def device_wrote(self, start: int, stop: int) -> None:
        """Invalidates what the host has pulled of the range."""
        with self._lock:
            if self._current:
                for low, high in self._held.gaps(start, stop):
                    self._current.remove(low, high)

    def check(self, start: int, stop: int, *, writes: bool) -> None:
        """Raises if a transfer, or a kernel that reads or `writes` the range, would lose a write."""
        with self._lock:
            if writes and any(max(low, start) < min(high, stop) for low, high in self._borrowed):
                raise HostRuntimeError("a kernel cannot write a tensor inside its mutate() or overwrite() block")
            if self._expected is not None:
                for low, high in self._held.gaps(start, stop):
                    self._compare(self._expected, low, high)

    def _compare(self, expected: Array, start: int, stop: int) -> None:
        differs = self.host[start:stop] != expected[start:stop]
        if differs.any():
            first, last = start + int(differs.argmax()), stop - int(differs[::-1].argmax())
            expected[start:stop] = self.host[start:stop]  # reported once; the next read pulls the device's values
            self._current.remove(start, stop)
            raise HostRuntimeError(
                f"an unrecorded write changed bytes [{first}, {last}) of a tensor's storage while the NPU held them, "
                "so the NPU never sees it; write inside `with tensor.mutate() as array:`"
            )

    def _moved(self, start: int, stop: int) -> None:
        self.stats.transfers += 1
        self._accept_host_copy(start, stop)

    def _accept_host_copy(self, start: int, stop: int) -> None:
        """From now on, only later changes count as unrecorded writes."""
        if self._expected is not None:
            self._expected[start:stop] = self.host[start:stop]

    def _zeros(self) -> Array:
        return aligned_empty((self.nbytes,), np.dtype(np.uint8), "a tensor on the host", zeroed=True)


class Region:
    """A range of a storage's bytes, with the shape and dtype of the tensor that views it."""

    __slots__ = ("storage", "start", "stop", "shape", "dtype", "settled", "emulated")

    def __init__(self, storage: Storage, start: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.storage, self.shape, self.dtype = storage, shape, dtype
        self.start, self.stop = start, start + math.prod(shape) * dtype.itemsize
        self.settled: tuple[str, int | None] = ("cpu" if storage.transport is None else "npu", None)
        """Where it last went, and the storage's version then. While that lasts, there is nothing to move."""
        transport = storage.transport
        self.emulated = self._view(transport.memory) if isinstance(transport, EmulatedTransport) else None
        """Its array in the emulated device's memory; None with any other transport."""

    @property
    def host(self) -> Array:
        return self._view(self.storage.host)

    def move(self, device: str) -> None:
        storage, span = self.storage, (self.start, self.stop)
        self.settled = device, storage.push(*span) if device == "npu" else storage.claim(*span, pulling=True)

    def mark(self, device: str) -> None:
        """Declares that side's copy the right one, and moves nothing."""
        (self.storage.release if device == "npu" else self.storage.claim)(self.start, self.stop)
        self.settled = device, None

    def overlaps(self, other: Region) -> bool:
        return self.storage is other.storage and max(self.start, other.start) < min(self.stop, other.stop)

    def _view(self, memory: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, memory, self.start)


def bring_to_device(regions: Sequence[Region], written: Sequence[int]) -> list[Any]:
    """The regions' arrays on the device. Nothing moves until all are checked. After the run, call `mark_written`."""
    for region in regions:
        if region.storage.needs_checks:
            region.storage.check(region.start, region.stop, writes=any(regions[at] is region for at in written))
    arrays = []
    for region in regions:
        if region.settled != ("npu", region.storage.version):
            region.move("npu")
        arrays.append(region.emulated)
    return arrays


def mark_written(regions: Sequence[Region], written: Sequence[int]) -> None:
    """After a kernel has run, or failed: the host's copies of the regions at these positions are stale."""
    for position in written:
        region = regions[position]
        region.storage.device_wrote(region.start, region.stop)
