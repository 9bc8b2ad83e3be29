"""Views the arrays of other libraries as NumPy arrays, without copying them. `role` names the argument in errors."""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from tilery.arrays.dlpack import from_producer
from tilery.support.dtypes import Array, as_stored_dtype
from tilery.support.errors import ArgumentError
from tilery.support.forks import import_module


def is_torch_tensor(value: Any) -> bool:
    """It does not import torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@cache
def torch_support() -> Any:
    """The module `torch_tensors`, imported on first use. An import statement would cost as much as a small kernel."""
    try:
        return import_module("tilery.arrays.torch_tensors")
    except (ImportError, AttributeError) as problem:
        version = getattr(sys.modules.get("torch"), "__version__", "of this version")
        raise ArgumentError(f"Tilery cannot work with torch {version}; it is tested with 2.13: {problem}") from None


def is_torch_compiling() -> bool:
    """Whether the caller is being traced by Dynamo."""
    return "torch" in sys.modules and bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def as_array(value: Any, role: str, *, lasting: bool = False) -> Array:
    """A view of a NumPy array, a torch tensor, or anything with `__array__`, DLPack or the buffer protocol.

    A view that is kept after the call must be `lasting`, because torch frees a tensor's memory to resize it.
    """
    if type(value) is np.ndarray:
        return value
    try:
        if is_torch_tensor(value):
            support = torch_support()
            array: Array = support.lasting_view(value) if lasting else support.view(value)
            return array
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


def as_stored_array(value: Any, role: str, *, lasting: bool = False) -> Array:
    """`as_array`, which also checks that the dtype is one that host arrays can have."""
    array = as_array(value, role, lasting=lasting)
    as_stored_dtype(array.dtype, role)
    return array


def as_writable_array(value: Any, role: str, *, is_loading: bool = False) -> Array:
    """`as_stored_array`, which also checks that writing to the result changes `value`.

    The caller must report the write to `note_written`. A function that `is_loading` stored values may overwrite a
    model's parameters although they require grad, as torch's `load_state_dict` does.
    """
    array: Array = value.array_for_writing() if hasattr(value, "array_for_writing") else as_array(value, role)
    as_stored_dtype(array.dtype, role)
    if array is not value and array.flags.owndata:
        raise ArgumentError(f"{role} must be an array that can be written in place, got {type(value).__name__}")
    check_writable(value, array, role, is_loading=is_loading)
    return array


def check_writable(value: Any, array: Array, role: str, *, is_loading: bool = False) -> None:
    """`array` has the layout of `value`."""
    if is_torch_tensor(value) and torch_support().is_differentiated(value) and not (is_loading and value.is_leaf):
        raise ArgumentError(
            f"{role} requires grad, and autograd cannot follow this write; "
            "make the call under torch.no_grad(), or pass a tensor that does not require grad"
        )
    if not array.flags.writeable:
        raise ArgumentError(f"{role} is read-only")
    if array.size and any(stride == 0 and size > 1 for stride, size in zip(array.strides, array.shape, strict=True)):
        raise ArgumentError(f"{role} is a broadcast view, whose elements share memory")


def note_written(values: Iterable[Any]) -> None:
    """Tells autograd that the torch tensors among these values are modified in place.

    Call it once the arguments are checked, and also for a write that may stop halfway.
    """
    if tensors := list(filter(is_torch_tensor, values)):
        torch_support().note_written(tensors)
