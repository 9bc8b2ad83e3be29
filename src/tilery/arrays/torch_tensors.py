"""Views torch tensors as NumPy arrays, and keeps autograd and torch's tracers correct about what is done to them.

Some of that needs torch's private functions; `interchange.torch_support` reports a release that lacks one. Importing
this module imports torch, so other modules do that only once they hold a tensor.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._functorch import eager_transforms
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tilery.arrays.dlpack import tensor_reader
from tilery.support.dtypes import DTYPES, STORED_DTYPES, Array

_NUMPY_DTYPES = {getattr(torch, name): dtype.numpy for name, dtype in STORED_DTYPES.items() if hasattr(torch, name)}
TILERY_DTYPES = {getattr(torch, name): dtype for name, dtype in DTYPES.items()}
"""For each dtype of torch that kernels calculate with."""
ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)
TENSOR_READER = tensor_reader(torch.Tensor)
_NOT_TENSORS = frozenset({np.ndarray, int, float, bool})
_REMEDY = "wrap the call in torch.library.custom_op"
_SAMPLES = 16
_is_jit_tracing = torch._C._is_tracing
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_modes = torch._C._is_torch_function_mode_enabled
_has_transforms = torch._C._are_functorch_transforms_active
_has_storage = torch._C._has_storage


class _Memory(ctypes.c_char * (1 << 62)):  # type: ignore[misc]
    """A buffer that starts at a tensor's first element. As an array's base, it keeps that tensor alive."""

    __slots__ = ("tensor",)
    tensor: Any


_memory_at = _Memory.from_address


def _is_in_autograd_function() -> bool:
    """Whether a custom autograd Function's `forward` is running.

    jit.trace records that as one call, and its tangents come from the Function's own `jvp`.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_recording() -> bool:
    """Whether torch is tracing operators (make_fx, export, jit.trace) or only pretending to run them."""
    if _is_jit_tracing() and not _is_in_autograd_function():
        return True
    if not (_count_dispatch_modes() or _has_function_modes()):
        return False
    return bool(torch._ops._len_torch_dispatch_stack_pre_dispatch()) or any(
        mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack()
    )


def is_watched() -> bool:
    """Whether any tracer, mode or transform is active, and so expects to see each operator."""
    if _is_jit_tracing() or _count_dispatch_modes() or _has_transforms() or forward_ad._current_level >= 0:
        return True
    # A default device is a mode too, but it only chooses where new tensors go.
    return _has_function_modes() and any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())


def has_own_dispatch(tensor: Any) -> bool:
    """Whether the tensor's class implements torch's operators itself (`__torch_dispatch__`), as fake tensors do."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def view(tensor: Any) -> Array:
    """A NumPy view of a tensor, valid until it is resized. Raises RuntimeError or TypeError if there can be none.

    `Tensor.numpy` would forbid resizing for good, so the array is made from the tensor's address.
    """
    check_unwatched(tensor)
    return view_of_values(tensor)


def check_unwatched(tensor: Any) -> None:
    """Raises if torch needs to see what is done with the tensor."""
    if is_recording():
        raise RuntimeError(f"torch is tracing, and would take this one result for a constant; {_REMEDY}")
    # Inside a custom operator torch.func.jvp hides the tangents, and takes the missing results for zeros.
    if (
        forward_ad._current_level >= 0
        and not _is_in_autograd_function()
        and (eager_transforms.JVP_NESTING or forward_ad.unpack_dual(tensor).tangent is not None)
    ):
        raise RuntimeError("its forward-mode gradient would be lost, since compiled code computes none")


def view_of_values(tensor: Any) -> Array:
    """`view` without the checks for tracing and forward-mode gradients, for a caller that has made them."""
    dtype = _NUMPY_DTYPES.get(tensor.dtype)
    if dtype is None or not tensor.is_cpu or (type(tensor) not in ORDINARY_TYPES and has_own_dispatch(tensor)):
        return np.asarray(tensor.detach().resolve_conj().resolve_neg().numpy())
    if tensor.is_neg() or tensor.is_conj():
        values = view_of_values(tensor.resolve_conj().resolve_neg())
        values.flags.writeable = False  # It is a copy, in which a write would be lost.
        return values
    address, size = tensor.data_ptr(), dtype.itemsize
    if address <= tensor.storage_offset() * size:  # The storage itself is at address 0.
        if tensor.numel():
            raise RuntimeError(f"it has no memory of its own, as happens inside torch.func's transforms; {_REMEDY}")
        return np.ndarray(tensor.shape, dtype, bytearray())
    memory = _memory_at(address)
    memory.tensor = tensor
    if tensor.is_contiguous():
        return np.ndarray(tensor.shape, dtype, memory)
    return np.ndarray(tensor.shape, dtype, memory, 0, [stride * size for stride in tensor.stride()])


def run_in_place(attempt: Callable[[tuple[Any, ...]], int], written: Sequence[int], values: tuple[Any, ...]) -> bool:
    """Lets the native dispatcher read the tensors among the values, which is faster than making a `view` of each.

    `attempt` gives a negative number if it declines, and writes at the positions `written`. Returns whether it ran.
    """
    if is_recording() or forward_ad._current_level >= 0:
        return False
    for each in values:
        if (kind := type(each)) in _NOT_TENSORS:
            continue
        if kind not in ORDINARY_TYPES:
            if not isinstance(each, torch.Tensor) or has_own_dispatch(each):
                return False
            if torch._C._is_torch_function_enabled():  # which makes each question below take microseconds
                with torch._C.DisableTorchFunctionSubclass():
                    return run_in_place(attempt, written, values)
        # DLPack knows no negative bit, and the address of a view hides that its storage has none.
        if each.is_neg() or (each.storage_offset() and not has_memory(each)):
            return False
    changed = []
    for place in written:
        if type(each := values[place]) is not np.ndarray:
            if not isinstance(each, torch.Tensor) or (each.requires_grad and torch.is_grad_enabled()):
                return False
            changed.append(each)
    has_run = True  # if a run-time check raises, the outputs may have been partly written
    try:
        has_run = attempt(values) >= 0
    finally:
        if has_run and changed:
            note_written(changed)
    return has_run


def are_plain(*values: Any) -> bool:
    """Whether they are ordinary tensors in host memory that compiled code may read unseen by torch. None counts too."""
    if is_watched():
        return False
    for each in values:
        if each is not None and (
            type(each) not in ORDINARY_TYPES
            or not each.is_cpu
            or not _has_storage(each)
            or each.is_neg()
            or (each.storage_offset() and not has_memory(each))
        ):
            return False
    return True


def has_memory(tensor: Any) -> bool:
    try:
        return bool(tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize)
    except RuntimeError:  # it has no storage at all
        return False


def lasting_view(tensor: Any) -> Array:
    """A view that may outlive the call. From then on torch refuses to resize the tensor, which would free it."""
    array = view(tensor)
    if isinstance(memory := array.base, _Memory):
        # Only `numpy` marks a storage so. The alias also keeps it alive if the tensor is given other data.
        memory.tensor = memory.tensor.detach().view(getattr(torch, f"int{8 * array.itemsize}")).numpy()
    return array


def is_differentiated(tensor: Any) -> bool:
    """Whether autograd would have to record a write to it."""
    return bool(tensor.requires_grad and torch.is_grad_enabled())


note_written = torch._C._increment_version
"""Increments the version counter of each tensor in a list.

A backward pass that saved their earlier values will then raise, as it does after `add_`.
"""


empty_strided = torch._C._dynamo.guards._empty_strided_cpu
"""Takes a shape, strides and a dtype, and half the time of `torch.empty`."""


def guard_for(tensors: Sequence[Any]) -> Callable[[Sequence[Any]], bool]:
    """A quick test that other tensors are as these, which `are_plain`: in class, dtype, shape and strides."""
    are_alike = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def guard(others: Sequence[Any]) -> bool:
        for each in others:
            if each.is_nested:  # torch's native check would abort the process
                return False
        # The native check compares dispatch keys, which show tracers, transforms and dispatch modes too.
        if not are_alike(*others) or forward_ad._current_level >= 0 or (_has_function_modes() and is_watched()):
            return False
        for each in others:  # noqa: SIM110 (a generator is slower)
            if each.storage_offset() and not has_memory(each):
                return False
        return True

    return guard


def sampler(tensors: Sequence[Any]) -> Callable[[], bytes]:
    """A function that reads a few words of each tensor at once. It is valid while they keep their memory."""
    spans = [np.lib.array_utils.byte_bounds(view_of_values(each)) for each in tensors if each.numel()]
    if not spans:
        return bytes
    starts = np.concatenate([np.linspace(low, max(low, high - 4), _SAMPLES, dtype=np.int64) for low, high in spans])
    ends = np.repeat([high - 1 for _, high in spans], _SAMPLES)
    addresses = np.minimum(starts[:, None] + np.arange(4), ends[:, None]).ravel()
    lowest = int(addresses.min())
    memory, offsets = np.ndarray((int(addresses.max()) + 1 - lowest,), np.uint8, _memory_at(lowest)), addresses - lowest
    return lambda: memory.take(offsets).tobytes()
