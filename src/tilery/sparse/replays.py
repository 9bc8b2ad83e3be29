"""Repeats the launch of an earlier call on torch tensors of the same shapes, without the Python that led to it.

The kernel still checks every index. If a check fails, the usual path runs and says why.
"""

import sys
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any

import numpy as np

from tilery.arrays.interchange import torch_support
from tilery.runtime.devices import get_current_device
from tilery.sparse.adapters import Tensor, torch_view
from tilery.support.dtypes import Array
from tilery.support.errors import KernelError
from tilery.tile.launching.warm import WholeLaunch, whole_launches

Replays = dict[Hashable, Any]
"""By a call's options and its first tensor's shape: the replay, if there is one, and the last call that missed it."""

_MAX_REPLAYS = 256
_UNKNOWN = None, None


def replay(replays: Replays, options: Hashable, *tensors: Any) -> Tensor | None:
    """The result, if `computed` has recorded such a call. The arguments may be anything. Autograd sees nothing."""
    if (torch := sys.modules.get("torch")) is None or torch.compiler.is_compiling():
        return None
    try:
        repeat = replays.get((options, tensors[0].shape), _UNKNOWN)[0]
        return repeat and repeat(tensors)
    except (AttributeError, TypeError, RuntimeError, KernelError):
        return None


def computed(replays: Replays, options: Hashable, tensors: tuple[Any, ...], compute: Callable[[], Array]) -> Tensor:
    """What `compute` gives, as the kind of the first of its operands, which are plain.

    The options and the tensors' shapes and dtypes must decide all that it does before its launch. Recording costs
    several calls, so it waits until the same one comes twice.
    """
    if type(tensors[0]) is np.ndarray:
        return compute()
    if (result := replay(replays, options, *tensors)) is not None:
        return result
    key, call = (options, tensors[0].shape), [(each.shape, each.dtype, each.requires_grad) for each in tensors]
    if len(replays) >= _MAX_REPLAYS:
        replays.clear()
    repeat, last_call = replays.get(key, _UNKNOWN)
    if call != last_call:
        replays[key] = repeat, call
        return torch_view(compute())
    launches: list[WholeLaunch] = []
    token = whole_launches.set(launches)
    try:
        result = torch_view(array := compute())
    finally:
        whole_launches.reset(token)
    if launches and launches[-1].result is array and (repeat := _repetition(launches[-1], tensors, result)):
        replays[key] = repeat, None
    return result


def _repetition(launch: WholeLaunch, tensors: tuple[Any, ...], result: Tensor) -> Callable[[Any], Any] | None:
    """None unless the launch took each of the tensors as it is, and once."""
    identities, variable = list(map(id, launch.arguments)), (*tensors, launch.result)
    if any(identities.count(id(each)) != 1 for each in variable) or np.any(flags := launch.flags):
        return None
    fixed = tuple(each for each in launch.arguments if not any(each is other for other in variable))
    available = list(map(id, (*variable, *fixed)))
    pick, attempt, kernel = itemgetter(*map(available.index, identities)), launch.attempt, launch.kernel
    fixed += (launch.executable,)
    guard, allocate = torch_support().guard_for(tensors), torch_support().empty_strided
    shape, strides, dtype = tuple(result.shape), result.stride(), result.dtype

    def repeat(operands: tuple[Any, ...]) -> Any:
        if guard(operands) and kernel.runs_natively and get_current_device() is None:
            out = allocate(shape, strides, dtype)
            if attempt(pick(operands + (out,) + fixed)) >= 0:  # noqa: RUF005 (unpacking is slower)
                return out
        return None

    def repeat_while_whole(operands: tuple[Any, ...]) -> Any:
        out = None if np.count_nonzero(flags) else repeat(operands)
        return None if np.count_nonzero(flags) else out

    return repeat if flags is None else repeat_while_whole
