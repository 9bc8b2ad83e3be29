"""`@jit`, which makes a function a kernel."""

from collections.abc import Callable
from typing import Any, overload

from tilery.codegen.registry import BACKENDS, TILE_BACKENDS
from tilery.support.errors import ArgumentError, brief, choices
from tilery.tile.language.machine import NATIVE, Dialect
from tilery.tile.launching.kernel import Kernel


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> Kernel: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def jit(
    function: Any = None,
    /,
    *,
    interpret: bool = False,
    always_compile: bool = False,
    backend: str = "llvm",
    portable: bool | None = None,
    **hints: Any,
) -> Any:
    """Makes a function a kernel. `interpret` runs it on NumPy, and `portable=False` lifts the rules of an NPU.

    On CUDA tensors it runs on their GPU. With the back end "triton", host arrays get the GPU's code, interpreted.
    Given a kernel, it keeps that one's meaning and portability. PyAsc2's hints for the hardware have no effect.
    """
    return jit_in(
        NATIVE,
        function,
        interpret=interpret,
        always_compile=always_compile,
        backend=backend,
        portable=portable,
        **hints,
    )


def jit_in(
    dialect: Dialect,
    function: Any = None,
    /,
    *,
    interpret: bool = False,
    always_compile: bool = False,
    backend: str = "llvm",
    portable: bool | None = None,
    **hints: Any,
) -> Any:
    if unknown := [name for name in hints if name not in dialect.ignored_options]:
        raise ArgumentError(
            f"jit: unknown option {unknown[0]!r}; "
            f"they are interpret, always_compile, backend, portable, {', '.join(dialect.ignored_options)}"
        )
    if not isinstance(backend, str) or backend not in TILE_BACKENDS:
        raise ArgumentError(
            f"jit: tile kernels compile with the back ends {choices(TILE_BACKENDS)}, not {brief(backend)}"
        )

    def decorate(function: Any) -> Kernel:
        python, own_dialect, was_portable = function, dialect, True
        if isinstance(function, Kernel):
            python, own_dialect, was_portable = function.python, function.dialect, function.is_portable
        is_portable = was_portable if portable is None else bool(portable)
        entry = BACKENDS[backend]
        return Kernel(python, interpret, always_compile, entry.generator, own_dialect, is_portable, entry.prints_triton)

    return decorate if function is None else decorate(function)
