"""Gives torch an "npu" device on the emulator: tensors with memory of their own, whose operators run on the CPU."""

from typing import Any

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

from tilery.counts import whole_number
from tilery.errors import HostRuntimeError

DEVICE_COUNT = 8
_ACROSS_DEVICES = (
    torch.ops.aten.copy_.default,
    torch.ops.aten._to_copy.default,
    torch.ops.aten.index.Tensor,
    torch.ops.aten.index_put_.default,
)
_libraries: list[Any] = []


class _Module:
    """What `torch.npu` is. All its devices are the one emulator, so every tensor says npu:0."""

    def __init__(self) -> None:
        self._current = 0

    def set_device(self, device: Any) -> None:
        index = device if isinstance(device, int) else torch.device(device).index or 0
        self._current = whole_number(index, "the NPU's index", 0, DEVICE_COUNT - 1)

    def current_device(self) -> int:
        return self._current

    def device_count(self) -> int:
        return DEVICE_COUNT

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self) -> bool:
        return False

    def synchronize(self, device: Any = None) -> None:
        """Every operator has finished by the time it returns."""

    def empty_cache(self) -> None:
        """Memory is freed with its last tensor."""

    def manual_seed_all(self, seed: int) -> None:
        """Random numbers come from the CPU's generator, which torch.manual_seed sets."""


class _DeviceTensor(torch.Tensor):  # type: ignore[misc]
    memory: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, memory: torch.Tensor) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            memory.shape,
            memory.stride(),
            memory.storage_offset(),
            dtype=memory.dtype,
            device=torch.device("npu", 0),
        )
        tensor.memory = memory
        return tensor

    def __repr__(self, **_: Any) -> str:
        return f"{repr(self.memory)[:-1]}, device='{self.device}')"

    def __format__(self, spec: str) -> str:
        return format(self.memory, spec) if not self.ndim else super().__format__(spec)

    @property
    def data(self) -> Any:
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, value: Any) -> None:
        torch.Tensor.data.__set__(self, value)
        self.memory = value.memory

    def tolist(self) -> Any:
        return self.memory.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        on_host = [
            each for each in tree_leaves((args, kwargs)) if type(each) is torch.Tensor and each.is_cpu and each.ndim
        ]
        if on_host and operator not in _ACROSS_DEVICES:
            raise RuntimeError(f"{operator}: expected all tensors to be on the same device, but found npu:0 and cpu")
        result = _on_cpu(operator, args, kwargs)
        for each in tree_leaves(kwargs):
            if isinstance(each, cls) and each.shape != each.memory.shape:  # an `out` that was resized
                each.data = cls(each.memory)
        return return_and_correct_aliasing(operator, args, kwargs, result) if operator._schema.is_mutable else result


def _on_cpu(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def unwrapped(value: Any) -> Any:
        is_npu = isinstance(value, torch.device) and value.type == "npu"
        return value.memory if isinstance(value, _DeviceTensor) else torch.device("cpu") if is_npu else value

    result = operator(*tree_map(unwrapped, args), **tree_map(unwrapped, kwargs))
    leaves = kwargs.get("device") is not None and kwargs["device"].type != "npu"
    if leaves or (operator is torch.ops.aten.copy_.default and not isinstance(args[0], _DeviceTensor)):
        return result
    return tree_map(lambda each: _DeviceTensor(each) if isinstance(each, torch.Tensor) else each, result)


def _copy_from(source: Any, target: Any, non_blocking: bool = False) -> Any:
    getattr(target, "memory", target).copy_(getattr(source, "memory", source))
    return target


def install() -> None:
    if _libraries:
        return
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        raise HostRuntimeError(f"torch {torch.__version__} cannot be given a device from Python; torch 2.13 can")
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise HostRuntimeError(
            f"torch has one slot for an extra device, and {taken!r} has it; do not import its package"
        )
    backend_registration._setup_privateuseone_for_python_backend("npu", _Module())
    kernels, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for name, operator in (
        ("empty.memory_format", torch.ops.aten.empty.memory_format),
        ("empty_strided", torch.ops.aten.empty_strided.default),
    ):
        kernels.impl(name, lambda *args, operator=operator, **kwargs: _on_cpu(operator, args, kwargs), "PrivateUse1")
    kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    fallback.fallback(lambda operator, *args, **kwargs: _on_cpu(operator, args, kwargs), "PrivateUse1")
    _libraries.extend((kernels, fallback))
