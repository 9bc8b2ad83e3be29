"""Views whatever a user passes as a NumPy array."""

import sys
from typing import Any

import numpy as np

from tilery.arrays.dlpack import from_producer
from tilery.dtypes import Array, as_stored_dtype
from tilery.errors import ArgumentError


def as_array(value: Any, role: str) -> Array:
    """A view of a NumPy array, a torch tensor, or anything with `__array__`, DLPack or the buffer protocol."""
    if type(value) is np.ndarray:
        return value
    torch = sys.modules.get("torch")
    try:
        if torch is not None and isinstance(value, torch.Tensor):
            return _from_torch(value)
        if isinstance(value, np.ndarray) and hasattr(value, "mask"):
            raise TypeError("its mask would be ignored; pass .filled() or .data")
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return from_producer(value)
        array = np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as problem:
        raise ArgumentError(f"{role} cannot be read as an array in host memory: {problem}") from None
    if array.dtype.hasobject:
        raise ArgumentError(f"{role} must be an array, got {type(value).__name__}")
    return array


def as_stored_array(value: Any, role: str) -> Array:
    """`as_array`, for a dtype that host arrays have."""
    array = as_array(value, role)
    as_stored_dtype(array.dtype, role)
    return array


def as_writable_array(value: Any, role: str) -> Array:
    """`as_stored_array`, where writing to the result changes `value`."""
    array: Array = value.array_for_writing() if hasattr(value, "array_for_writing") else as_array(value, role)
    as_stored_dtype(array.dtype, role)
    if (array is not value and array.flags.owndata) or (hasattr(value, "is_neg") and value.is_neg()):
        raise ArgumentError(f"{role} must be an array that can be written in place, got {type(value).__name__}")
    if not array.flags.writeable:
        raise ArgumentError(f"{role} is read-only")
    if array.size and any(stride == 0 and size > 1 for stride, size in zip(array.strides, array.shape, strict=True)):
        raise ArgumentError(f"{role} is a broadcast view, whose elements share memory")
    return array


def _from_torch(tensor: Any) -> Array:
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    try:
        return np.asarray(tensor.numpy())
    except TypeError:  # a dtype that NumPy lacks
        if not tensor.is_cpu:
            raise
        return from_producer(tensor)
