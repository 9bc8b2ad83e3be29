"""With `reuse_output_buffer`, a trace comes back in one buffer with the kernel's last argument."""

from typing import Any

import numpy as np
from typing_extensions import Self

from tilery.arrays.memory import bytes_of
from tilery.runtime.tensors import NpuTensor
from tilery.runtime.tracing import TraceConfig


class TraceCarrier(NpuTensor):
    """The bytes of a kernel's last argument, followed by its trace."""

    HAS_VIEWS = False
    original: NpuTensor | None = None

    @classmethod
    def around(cls, original: NpuTensor, trace_size: int) -> Self:
        original.storage.check(original.region.start, original.region.stop, writes=True)
        carrier = cls(np.concatenate([bytes_of(original.numpy()), np.zeros(trace_size, np.uint8)]))
        carrier.original = original
        return carrier


def without_trace(buffer: NpuTensor, config: TraceConfig) -> NpuTensor:
    """The argument in front of the trace, or the buffer itself if nothing describes one.

    For a buffer that the host program made, the configuration has the argument's shape and dtype.
    """
    content = bytes_of(buffer.numpy())[: -config.trace_size]
    argument = buffer.original if isinstance(buffer, TraceCarrier) else None
    if argument is None and config.last_tensor_shape is not None:
        argument = NpuTensor.zeros(config.last_tensor_shape, dtype=config.last_tensor_dtype)
    if argument is None or argument.nbytes != content.size:
        return buffer
    with argument.overwrite() as array:
        bytes_of(array)[:] = content
    return argument.to("npu") if "npu" in argument.DEVICES else argument


def declared_argument(argument: Any) -> Any:
    """What the host program passed, where a trace's carrier stands in for it."""
    return argument.original if isinstance(argument, TraceCarrier) else argument
