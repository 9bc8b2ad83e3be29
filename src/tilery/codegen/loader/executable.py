"""A loaded program that Python can call on arrays.

A call first offers its arguments to the native dispatcher as they are. Only if that declines are they converted,
checked and, where necessary, copied in Python.
"""

import ctypes
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilery.arrays.interchange import as_array, as_writable_array, note_written, torch_support
from tilery.arrays.memory import WORTH_ALIGNING, is_dense
from tilery.arrays.state import state_views
from tilery.codegen.cache import Artifact
from tilery.codegen.loader.dispatcher import DECLINED, NO_MEMORY, describe_call
from tilery.codegen.loader.jit import JitLibrary
from tilery.codegen.loader.parameters import Parameter
from tilery.codegen.loader.shared_runtime import notice_torch, shared_runtime
from tilery.codegen.loader.weights import Weight
from tilery.support.dtypes import Array
from tilery.support.errors import AllocationError, ArgumentError
from tilery.support.events import MEASURES

_LARGE_STEP_BYTES = 1 << 24
"""After packing a weight of this size its temporaries are freed, where they would otherwise be kept for later calls."""


class LoadedArtifact:
    """An artifact's object files, linked against the shared runtime. They stay loaded while this object lives."""

    def __init__(self, artifact: Artifact, symbols: Sequence[str]) -> None:
        self.artifact = replace(artifact, objects=())
        """Without its object code, which the JIT has copied."""
        self.runtime = shared_runtime()
        self.library = JitLibrary(artifact.objects, symbols, self.runtime.imports)

    def measure(self, sizes: Sequence[int]) -> list[int]:
        """Runs `tilery_measure` for these values of the symbols, and returns its `MEASURES`."""
        report = (ctypes.c_int64 * len(MEASURES))()
        slots = (ctypes.c_int64 * (len(sizes) + 1))(*sizes, ctypes.addressof(report))
        self.runtime.run(self.library["tilery_measure"], slots, 0, 0, 1)
        return list(report)

    def prepare(self, count: int, arrays: Mapping[int, Array], step: int) -> None:
        """Runs one step of `tilery_prepare`, which packs a weight.

        The program has `count` constants and derived arrays. `arrays` holds those that this step uses, by position.
        """
        slots = (ctypes.c_uint64 * (count + 1))()
        for place, array in arrays.items():
            slots[place] = array.ctypes.data
        slots[count] = step
        shared_bytes, worker_bytes = self.artifact.shared_bytes, self.artifact.worker_bytes
        threads = self.runtime.threads.value
        if self.runtime.run(self.library["tilery_prepare"], slots, shared_bytes, worker_bytes, threads):
            raise AllocationError(f"cannot allocate {shared_bytes:,} bytes of scratch memory to pack weights")
        if sum(array.nbytes for array in arrays.values()) > _LARGE_STEP_BYTES:
            self.runtime.free_spares()


class Executable:
    """Calls `tilery_main` with the inputs, the outputs and then the `bound` weights, which every call shares.

    For a program with open sizes it stands for one set of them: `sizes` are the symbols' values, and `artifact` has the
    scratch and the error messages for those.
    """

    def __init__(
        self,
        name: str,
        code: LoadedArtifact,
        inputs: Sequence[Parameter],
        outputs: Sequence[Parameter],
        bound: Sequence[Weight] = (),
        may_overlap: bool = False,
        sizes: Sequence[int] = (),
        artifact: Artifact | None = None,
    ) -> None:
        self._name, self._code, self.inputs, self.outputs = name, code, inputs, outputs
        self.weights = bound
        self._state = {place: each.name for place, each in enumerate(inputs) if each.is_state}
        self._written = (*self._state, *range(len(inputs), len(inputs) + len(outputs)))
        self._artifact = artifact or code.artifact
        words = [*(weight.address for weight in bound), *sizes]
        self._description = describe_call(
            code.library["tilery_main"], self._artifact, inputs, outputs, words, may_overlap=may_overlap
        )
        self._repeat = partial(code.runtime.dispatcher.repeat, self._description)
        self.attempt = code.runtime.dispatcher.attempt_for(self._description)
        """The fast path: runs on the inputs and outputs, and returns the nanoseconds; negative if it did not run."""
        self._attempt_on_tensors: Callable[[tuple[Any, ...]], bool] | None = None
        self._arity = len(inputs) + len(outputs)
        self._allocators: list[Callable[[], Array]] = [
            output.empty if output.nbytes >= WORTH_ALIGNING else partial(np.empty, output.shape, output.dtype.numpy)
            for output in outputs
        ]

    def call(self, inputs: tuple[Any, ...], out: Any) -> Any:
        """Runs once, allocating the outputs unless `out` gives them. Returns the one output, or a tuple of them."""
        if out is not None:
            outputs = tuple(out) if isinstance(out, tuple | list) else (out,)
        elif len(self._allocators) == 1:
            outputs = (self._allocators[0](),)
        else:
            outputs = tuple([allocate() for allocate in self._allocators])
        given = inputs + outputs
        if len(inputs) != len(self.inputs) or (self.attempt(given) < 0 and not self.attempt_on_torch(given)):
            self.time(inputs, outputs, 1)
        return outputs[0] if len(outputs) == 1 else outputs

    def limit_threads(self, count: int) -> None:
        """Later calls use no more, whatever the process allows."""
        self._description.most_threads = count

    def attempt_with(self, read_tensor: int) -> Callable[[tuple[Any, ...]], int]:
        """An `attempt` that also takes the tensors which this DLPack function reads. It is valid while `self` lives."""
        return self._code.runtime.dispatcher.attempt_for(self._description, read_tensor)

    def attempt_on_torch(self, given: tuple[Any, ...]) -> bool:
        """`attempt`, where some of the arguments are contiguous torch tensors. Returns whether the code ran."""
        if self._attempt_on_tensors is None:
            if "torch" not in sys.modules:
                return False
            notice_torch()
            support = torch_support()
            attempt = self.attempt_with(support.TENSOR_READER)
            self._attempt_on_tensors = partial(support.run_in_place, attempt, self._written)
        return len(given) == self._arity and self._attempt_on_tensors(given)

    def run(self, arrays: tuple[Any, ...]) -> int:
        """Runs once on the inputs followed by the outputs, and returns the nanoseconds spent in native code."""
        elapsed = self.attempt(arrays)
        if elapsed == DECLINED:
            return round(1e9 * self.time(arrays[: len(self.inputs)], arrays[len(self.inputs) :], 1))
        if elapsed == NO_MEMORY:
            raise self._scratch_error()
        return elapsed

    def _scratch_error(self) -> AllocationError:
        artifact = self._artifact
        needed = artifact.shared_bytes + self._code.runtime.threads.value * artifact.worker_bytes
        return AllocationError(f"{self._name}: cannot allocate {needed:,} bytes of scratch memory")

    def time(self, inputs: Sequence[Any], outputs: Sequence[Any], repeats: int) -> float:
        """Runs `repeats` times on arguments of any form, and returns the seconds spent in native code."""
        notice_torch()
        arrays = self._views(inputs, self.inputs, "input")
        wanted = self._views(outputs, self.outputs, "output")
        written = [*(inputs[place] for place in self._state), *outputs]
        for place, view in state_views(self._name, inputs, [*arrays, *wanted], self._state).items():
            arrays[place] = view
        try:
            elapsed = self._repeat((*arrays, *wanted), repeats)
            if elapsed == DECLINED:
                elapsed = self._run_on_copies(arrays, wanted, repeats)
        except ArgumentError:
            written = []  # A call that is refused has written nothing.
            raise
        finally:
            note_written(written)
        if elapsed == NO_MEMORY:
            raise self._scratch_error()
        return elapsed * 1e-9

    def _run_on_copies(self, arrays: list[Array], wanted: list[Array], repeats: int) -> int:
        """The slow path: raises for an argument that does not fit, and copies one that cannot be used in place."""
        for position, (parameter, array) in enumerate(zip(self.inputs, arrays, strict=True)):
            parameter.check(array, f"{self._name}: input {position}")
        for position, (parameter, array) in enumerate(zip(self.outputs, wanted, strict=True)):
            parameter.check(array, f"{self._name}: output {position}")
            if any(np.shares_memory(array, other) for other in wanted[:position]):
                raise ArgumentError(f"{self._name}: output {position} overlaps another output")
        sources = [parameter.dense(array) for parameter, array in zip(self.inputs, arrays, strict=True)]
        # Compiled code may write an output before it has read all its inputs, so they must not overlap.
        results = [
            parameter.dense(array)
            if is_dense(array) and not any(np.may_share_memory(array, source) for source in sources)
            else parameter.empty()
            for parameter, array in zip(self.outputs, wanted, strict=True)
        ]
        elapsed = self._repeat((*sources, *results), repeats)
        assert elapsed != DECLINED
        for array, result in zip(wanted, results, strict=True):
            if result is not array and elapsed != NO_MEMORY:
                array[...] = result
        return elapsed

    def _views(self, values: Sequence[Any], parameters: Sequence[Parameter], role: str) -> list[Array]:
        """The arguments as NumPy arrays, without copying them."""
        if len(values) != len(parameters):
            names = ", ".join(repr(parameter.name) for parameter in parameters)
            raise ArgumentError(f"{self._name}: takes {len(parameters)} {role}s ({names}), got {len(values)}")
        view = as_writable_array if role == "output" else as_array
        return [view(value, f"{self._name}: {role} {position}") for position, value in enumerate(values)]
