"""Turns what a user passes into NumPy arrays that compiled code can use."""

import ctypes
import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilery.dtypes import BFLOAT16, Array, DType
from tilery.errors import AllocationError, ArgumentError
from tilery.target import CACHE_LINE


@dataclass(frozen=True)
class Parameter:
    """A dense row-major array that a function takes."""

    name: str
    dtype: DType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    def empty(self) -> Array:
        """A new array that starts on a cache line, so that no vector straddles two."""
        try:
            memory = np.empty(self.nbytes + CACHE_LINE, np.uint8)
        except MemoryError:
            raise AllocationError(f"cannot allocate {self.nbytes:,} bytes for {self.name!r}") from None
        offset = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % CACHE_LINE
        return np.ndarray(self.shape, self.dtype.numpy, memory, offset)

    def check(self, array: Array, role: str) -> None:
        if array.shape != self.shape:
            raise ArgumentError(f"{role} ({self.name!r}) must have shape {self.shape}, got {array.shape}")
        if array.dtype != self.dtype.numpy and array.dtype.newbyteorder() != self.dtype.numpy:
            raise ArgumentError(
                f"{role} ({self.name!r}) must have dtype {self.dtype}, got {array.dtype}; "
                "convert it, or build the graph with that dtype"
            )

    def accepts(self, array: Array) -> bool:
        """Whether a checked array can be used in place."""
        return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative

    def dense(self, array: Array) -> Array:
        """A checked array itself if that can be used, else a copy that can."""
        if self.accepts(array):
            return array if array.dtype is self.dtype.numpy else array.view(self.dtype.numpy)
        return self.copy_of(array)

    def copy_of(self, array: Array) -> Array:
        copy = self.empty()
        copy[...] = array
        return copy


def as_array(value: Any, role: str) -> Array:
    """A view of a NumPy array, a torch tensor, or anything with DLPack or the buffer protocol."""
    if type(value) is np.ndarray:
        return value
    torch = sys.modules.get("torch")
    try:
        if torch is not None and isinstance(value, torch.Tensor):
            return _from_torch(value, torch)
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError("its mask would be ignored; pass .filled() or .data")
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            return np.from_dlpack(value)
        array = np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as problem:
        raise ArgumentError(f"{role} cannot be read as an array in host memory: {problem}") from None
    if array.dtype.hasobject:
        raise ArgumentError(f"{role} must be an array, got {type(value).__name__}")
    return array


def _from_torch(tensor: Any, torch: Any) -> Array:
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype is torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(BFLOAT16.numpy))
    return np.asarray(tensor.numpy())
