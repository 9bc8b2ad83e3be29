"""The autotuner's harness: launches compiled configs in a worker process, on a copy of the caller's arrays."""

from __future__ import annotations

import copy
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilery.arrays.memory import aligned_empty, bytes_of
from tilery.codegen.loader.image import Image
from tilery.support.dtypes import Array, DType, as_dtype
from tilery.support.target import CACHE_LINE
from tilery.tile.launching.gpu import GpuImage
from tilery.trials.comparison import Timer
from tilery.trials.harness import Harness
from tilery.trials.workers import Job

_MAX_TURN_SECONDS = 0.02
"""A longer turn is cut short and extrapolated, since restoring a large array may take longer than the kernel."""


@dataclass(frozen=True)
class PreparedLaunch:
    """A compiled config with its grid and its arguments, ready to be pickled."""

    image: Image | GpuImage
    blocks: int
    numbers: Sequence[int | float]
    arrays: Sequence[int]
    """The array arguments in the order that the code takes them, each as the position of its parameter."""


class Snapshot:
    """A copy of a launch's arrays, by parameter position, with their overlaps and their alignment preserved.

    They lie in one block of bytes. Arrays that are only written are poisoned, so that an element left unwritten shows.
    """

    def __init__(self, arrays: Mapping[int, Array], read: Collection[int], written: Collection[int]) -> None:
        self._regions: dict[int, tuple[slice, DType]] = {}
        size = shift = end = 0
        for place, array in sorted(arrays.items(), key=lambda item: item[1].ctypes.data):
            if (address := array.ctypes.data) >= end:
                shift = size + (address - size) % CACHE_LINE - address
            end = max(end, address + array.nbytes)
            size = end + shift
            self._regions[place] = slice(address + shift, address + shift + array.nbytes), as_dtype(array.dtype)
        self._bytes: Array = np.zeros(size, np.uint8)
        self.written, self._read = sorted(written), sorted(read)
        self._updated = [
            self._regions[place][0]
            for place in written
            if any(np.may_share_memory(arrays[place], arrays[other]) for other in read)
        ]
        for place in written:
            _poison(self.array(place))
        for place in (each for each in arrays if each in read or each not in written):
            self._bytes[self._regions[place][0]] = bytes_of(arrays[place])

    def array(self, place: int, memory: Array | None = None) -> Array:
        """A view of one argument: in the snapshot itself, or in a result of `working_copy`."""
        span, dtype = self._regions[place]
        return (self._bytes if memory is None else memory)[span].view(dtype.numpy)

    def with_noise(self) -> Snapshot | None:
        """A copy with random values in the inputs that hold only zeros; None if there is no such input.

        Integers may be offsets or flags, so they are changed only if every input is an all-zero integer array.
        """
        zeroed = [place for place in self._read if not self.array(place).any()]
        zeroed = [place for place in zeroed if self._regions[place][1].is_float] or (
            zeroed if zeroed == self._read else []
        )
        if not zeroed:
            return None
        noisy, random = copy.copy(self), np.random.default_rng(0)
        noisy._bytes = self._bytes.copy()
        for place in zeroed:
            array = noisy.array(place)
            noise = random.random(array.size, np.float32)
            array[...] = noise if self._regions[place][1].is_float else noise < 0.5
        return noisy

    def working_copy(self) -> Array:
        memory = aligned_empty(self._bytes.shape, self._bytes.dtype, "a copy of the arguments")
        memory[...] = self._bytes
        return memory

    def restore(self, memory: Array) -> None:
        """Resets the arrays that a launch updates in place, in a result of `working_copy`."""
        for span in self._updated:
            memory[span] = self._bytes[span]


def _poison(array: Array) -> None:
    """Fills an array with values that a kernel is unlikely to write: NaN, or random bits."""
    if as_dtype(array.dtype).is_float:
        array[...] = np.nan
    else:
        bytes_of(array)[...] = np.random.default_rng(0).integers(
            0, 2 if array.dtype == bool else 256, array.nbytes, "u1"
        )


class LaunchHarness(Harness[PreparedLaunch]):
    """Launches configs on one working copy of a snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self.memory = snapshot, snapshot.working_copy()

    def build(self, program: PreparedLaunch) -> Timer:
        """Each call starts from the same values, so that a kernel such as `x *= 2` is never timed on infinities."""
        executable = program.image.load()
        arrays = [self._snapshot.array(place, self.memory) for place in program.arrays]
        arguments = (program.blocks, *program.numbers, *arrays)

        def timer(calls: int) -> float:
            made, elapsed, deadline = 0, 0, time.perf_counter() + _MAX_TURN_SECONDS
            while not made or (made < calls and time.perf_counter() < deadline):
                self._snapshot.restore(self.memory)
                elapsed += executable.run(arguments)
                made += 1
            return elapsed * 1e-9 * calls / made

        return timer

    def check(self, timer: Timer) -> None:
        """A tile kernel has no reference result. Its configs are checked against each other before the tournament."""


@dataclass(frozen=True, kw_only=True)
class SingleRun(Job[tuple[float, list[Array]]]):
    """Launches one config once. Gives the seconds that it took, and the contents of the written arrays."""

    snapshot: Snapshot
    launch: PreparedLaunch

    def run(self) -> tuple[float, list[Array]]:
        harness = LaunchHarness(self.snapshot)
        seconds = harness.build(self.launch)(1)
        return seconds, [self.snapshot.array(place, harness.memory) for place in self.snapshot.written]
