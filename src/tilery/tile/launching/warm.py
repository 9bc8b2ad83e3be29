"""Launches for the library's own kernels, where even choosing the compiled code would cost more than running it."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from tilery.arrays.interchange import is_torch_tensor, torch_support
from tilery.arrays.memory import dense
from tilery.codegen.loader.shared_runtime import notice_torch
from tilery.runtime.devices import get_current_device
from tilery.support.errors import KernelAssertionError
from tilery.tile.launching.jit import jit
from tilery.tile.launching.kernel import Kernel


def unchecked(kernel: Kernel, *, keeps_assertions: bool = False) -> Kernel:
    """A copy whose compiled code has no bounds checks, for arguments that are known or asserted to pass them."""
    copy = jit(kernel)
    copy.checked_errors = (KernelAssertionError,) if keeps_assertions else ()
    return copy


class WholeLaunch(NamedTuple):
    """A launch that wrote every element of `result`, and nothing else, unless it set one of its `flags`."""

    kernel: Kernel
    attempt: Callable[[Any], int]
    arguments: tuple[Any, ...]
    """As `attempt` takes them."""
    result: Any
    flags: Any
    """An array of zeros, or None."""
    executable: object
    """It keeps `attempt` valid."""


whole_launches: ContextVar[list[WholeLaunch] | None] = ContextVar("whole_launches", default=None)
"""Collects them, for a caller that wants to repeat one."""


class WarmLaunch:
    """A kernel with its last parameters, the constants, bound. It goes straight to the code of its last launch.

    The dispatcher still checks each array, and what it declines is made contiguous and launched the usual way. The
    caller promises the rest: the kernel's globals do not change, each argument is None, an int or a float always or
    never, torch tensors `are_plain`, and the kernel writes only NumPy arrays that are contiguous.
    """

    def __init__(self, kernel: Kernel, *constants: Any) -> None:
        self._kernel, self._constants = kernel, constants
        self._code: tuple[Callable[[Any], int], Callable[[Any], Any], bool, object] | None = None
        """The native call, the function that orders its arguments, whether it reads tensors, and its owner."""

    def __call__(self, *given: Any, result: Any = None, flags: Any = None) -> None:
        """The last argument is the number of blocks. With `result`, the caller says that it is a `WholeLaunch`."""
        if (code := self._code) and self._kernel.runs_natively and get_current_device() is None:
            attempt, pick, knows_torch, executable = code
            if (knows_torch or "torch" not in sys.modules) and attempt(picked := pick(given)) >= 0:
                if result is not None and (collected := whole_launches.get()) is not None:
                    collected.append(WholeLaunch(self._kernel, attempt, picked, result, flags, executable))
                return
        *arguments, blocks = map(_dense_view, given)
        self._kernel.launcher(blocks)(*arguments, *self._constants)
        if compilation := self._kernel.last_compiled_for((*arguments, *self._constants)):
            notice_torch()
            executable, knows_torch = compilation.executable, "torch" in sys.modules
            attempt = executable.attempt_with(torch_support().TENSOR_READER if knows_torch else 0)
            self._code = attempt, compilation.specialisation.pick, knows_torch, executable


def _dense_view(value: Any) -> Any:
    if is_torch_tensor(value):  # Some gradients, as that of `sgn`, are zeros that have no memory.
        value = torch_support().view_of_values(value.clone() if value._is_zerotensor() else value)
    return dense(value) if hasattr(value, "flags") and value.ndim else value
