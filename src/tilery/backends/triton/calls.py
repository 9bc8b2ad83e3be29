"""Calls a bound program on users' arrays: checks them, and brings those on the host to the GPU and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilery.arrays.interchange import as_array, as_writable_array, check_writable, note_written, torch_support
from tilery.arrays.state import state_views
from tilery.backends.triton.loading import BoundProgram
from tilery.codegen.loader.parameters import Parameter
from tilery.runtime.gpu.device import Gpu
from tilery.runtime.gpu.spans import check_plain, is_on_gpu, span_of
from tilery.support.errors import ArgumentError


class GpuCall:
    """Results are tensors on the GPU if any input is, and else NumPy arrays."""

    def __init__(
        self, name: str, program: BoundProgram, gpu: Gpu, inputs: Sequence[Parameter], outputs: Sequence[Parameter]
    ) -> None:
        self._name, self._program, self._gpu, self.inputs, self.outputs = name, program, gpu, inputs, outputs
        self._state = {place: each.name for place, each in enumerate(inputs) if each.is_state}

    def on_tensors(self, inputs: Sequence[Any], outputs: Sequence[Any] | None = None) -> Sequence[Any]:
        """For callers that have checked their tensors. The outputs, if given, must be contiguous."""
        outputs = self._new_outputs() if outputs is None else outputs
        self._program.run([*(each.contiguous() for each in inputs), *outputs])
        return outputs

    def call(self, inputs: tuple[Any, ...], out: Any) -> Any:
        given = None if out is None else list(out) if isinstance(out, tuple | list) else [out]
        tensors = self._inputs_on_gpu(inputs, given or ())
        if given is None:
            results = self.on_tensors(tensors)
            if not any(map(is_on_gpu, inputs)):
                results = list(map(self._gpu.download, results))
        else:
            results = self._into(tensors, given)
        self._store_state(inputs, tensors)
        return results[0] if len(results) == 1 else tuple(results)

    def time(self, inputs: Sequence[Any], outputs: Sequence[Any], repeats: int) -> float:
        """The seconds that so many runs take on the device, without the copies to it and back."""
        tensors, results = self._inputs_on_gpu(inputs, outputs), self._new_outputs()
        seconds = self._program.seconds([*(each.contiguous() for each in tensors), *results], repeats)
        for target, result in zip(self._writable(outputs), results, strict=True):
            self._copy(result, target)
        self._store_state(inputs, tensors)
        return seconds

    def layer_seconds(self, inputs: Sequence[Any]) -> list[float]:
        return self._program.layer_seconds([*self._inputs_on_gpu(inputs, ()), *self._new_outputs()])

    def _new_outputs(self) -> list[Any]:
        return [self._gpu.empty(each.shape, each.dtype.name) for each in self.outputs]

    def _inputs_on_gpu(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        if len(inputs) != len(self.inputs):
            raise ArgumentError(f"{self._name}: takes {len(self.inputs)} inputs, got {len(inputs)}")
        if self._state:
            self._check_state([*inputs, *outputs])
        return [
            self._on_gpu(place, value, parameter)
            for place, (value, parameter) in enumerate(zip(inputs, self.inputs, strict=True))
        ]

    def _on_gpu(self, place: int, value: Any, parameter: Parameter) -> Any:
        role = f"{self._name}: input {place}"
        if not is_on_gpu(value):
            parameter.check(array := as_array(value, role), role)
            return self._gpu.upload(parameter.dense(array))
        self._check_tensor(value, parameter, role)
        return value.resolve_neg()

    def _check_tensor(self, tensor: Any, parameter: Parameter, role: str) -> None:
        if not self._gpu.holds(tensor):
            raise ArgumentError(f"{role} is on {tensor.device}, but the module was compiled for {self._gpu.name}")
        check_plain(tensor, role)
        if tensor.shape != parameter.shape or torch_support().TILERY_DTYPES.get(tensor.dtype) is not parameter.dtype:
            parameter.check(span_of(tensor, role), role)

    def _check_state(self, given: Sequence[Any]) -> None:
        """`given` are the inputs and the outputs."""
        on_gpu = {place: each for place, each in enumerate(given) if is_on_gpu(each)}
        role = f"{self._name}: each argument"
        arrays = [np.empty(0) if place in on_gpu else as_array(each, role) for place, each in enumerate(given)]
        on_host = {place: name for place, name in self._state.items() if place not in on_gpu}
        state_views(self._name, given, arrays, on_host)
        for place in self._state.keys() & on_gpu.keys():
            role = f"{self._name}: input {place} ({self._state[place]!r}) is updated in place, but it"
            check_writable(state := on_gpu[place], span_of(state, role), role)
            if not state.is_contiguous():
                raise ArgumentError(f"{role} is not contiguous")
            if _overlaps(state, [each for position, each in on_gpu.items() if position != place]):
                raise ArgumentError(f"{role} overlaps another argument")

    def _store_state(self, inputs: Sequence[Any], tensors: Sequence[Any]) -> None:
        for place in (each for each in self._state if not is_on_gpu(inputs[each])):
            self._copy(tensors[place], as_writable_array(inputs[place], self._name))
        note_written(inputs[place] for place in self._state)

    def _writable(self, outputs: Sequence[Any]) -> list[Any]:
        """Each as a tensor on the GPU or a host array."""
        if len(outputs) != len(self.outputs):
            raise ArgumentError(f"{self._name}: takes {len(self.outputs)} outputs, got {len(outputs)}")
        targets = []
        for place, (value, parameter) in enumerate(zip(outputs, self.outputs, strict=True)):
            role = f"{self._name}: output {place}"
            if is_on_gpu(value):
                self._check_tensor(value, parameter, role)
                check_writable(value, span_of(value, role), role)
            else:
                parameter.check(value := as_writable_array(value, role), role)
            targets.append(value)
        return targets

    def _into(self, tensors: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
        """An output that a kernel cannot write in place gets its result by a copy."""
        targets, written = self._writable(outputs), list[Any]()
        for target, parameter in zip(targets, self.outputs, strict=True):
            is_direct = is_on_gpu(target) and target.is_contiguous() and not _overlaps(target, [*tensors, *written])
            written.append(target if is_direct else self._gpu.empty(parameter.shape, parameter.dtype.name))
        note_written(outputs)
        for target, result in zip(targets, self.on_tensors(tensors, written), strict=True):
            if result is not target:
                self._copy(result, target)
        return outputs

    def _copy(self, tensor: Any, target: Any) -> None:
        if is_on_gpu(target):
            target.copy_(tensor)
        else:
            target[...] = self._gpu.download(tensor)


def _overlaps(tensor: Any, others: Sequence[Any]) -> bool:
    span = span_of(tensor, "a tensor")
    return any(np.may_share_memory(span, span_of(other, "a tensor")) for other in others)
