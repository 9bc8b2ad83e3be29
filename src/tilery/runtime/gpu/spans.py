"""NumPy arrays that stand for tensors on a GPU. They have the address, shape and strides, and are never read."""

import ctypes
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilery.arrays.interchange import is_torch_tensor, torch_support
from tilery.support.dtypes import Array
from tilery.support.errors import ArgumentError

_Memory = ctypes.c_char * (1 << 62)


class GpuSpan(np.ndarray):
    def __repr__(self) -> str:
        """A traceback or a debugger must not read it."""
        return f"<{self.dtype}{list(self.shape)} on a GPU>"

    __str__ = __repr__


def is_on_gpu(value: Any) -> bool:
    return is_torch_tensor(value) and value.is_cuda


def check_plain(tensor: Any, role: str) -> None:
    """Raises unless a kernel may use the tensor's memory unseen by torch."""
    support = torch_support()
    try:
        support.check_unwatched(tensor)
    except RuntimeError as problem:
        raise ArgumentError(f"{role}: {problem}") from None
    if support.has_own_dispatch(tensor) or (not support.has_memory(tensor) and tensor.numel()):
        raise ArgumentError(f"{role} has no memory of its own; wrap the call in torch.library.custom_op")


def span_of(tensor: Any, role: str) -> Array:
    check_plain(tensor, role)
    if (dtype := torch_support().TILERY_DTYPES.get(tensor.dtype)) is None or tensor.is_neg():
        raise ArgumentError(
            f"{role} is {'a negated view' if tensor.is_neg() else tensor.dtype}, which kernels do not calculate with"
        )
    if not tensor.numel():
        return GpuSpan(tuple(tensor.shape), dtype.numpy)
    strides = [stride * dtype.size for stride in tensor.stride()]
    return GpuSpan(tuple(tensor.shape), dtype.numpy, memoryview(_Memory.from_address(tensor.data_ptr())), 0, strides)


def host_copies(tensors: Mapping[int, Any], spans: Mapping[int, Array]) -> dict[int, Array]:
    """For each tensor, a view like its contiguous span, into one copy of each storage."""
    storages: dict[int, Array] = {}
    copies = {}
    for place, tensor in tensors.items():
        storage, span = tensor.untyped_storage(), spans[place]
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = (
                tensor.new_empty(0).view(sys.modules["torch"].uint8).set_(storage).cpu().numpy()
            )
        start = tensor.storage_offset() * span.itemsize
        copies[place] = storages[storage.data_ptr()][start : start + span.nbytes].view(span.dtype)
    return copies
