"""A launch inside `torch.compile`, as one custom operator that says which tensors it writes.

Dynamo traces `traced_launch`, which sorts the arguments. All that is not a tensor or a run-time number is kept here,
under a number that the graph holds. Importing this module imports torch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from tilery.arrays.torch_tensors import is_differentiated
from tilery.support import forks
from tilery.support.dtypes import DType, as_dtype
from tilery.support.errors import ArgumentError
from tilery.tile.language.function import ConstExpr, TileFunction
from tilery.tile.launching.tokens import owner_of

Form = tuple[Any, ...]
"""How one argument is passed: its kind, and then what is known of it when the graph is traced."""


@dataclass(frozen=True)
class _Launch:
    launchable: Any
    configs: Sequence[Mapping[str, Any]]
    """Those of a tuned kernel, or one that is empty."""
    positional: int
    forms: Mapping[str, Form]
    grid_ranks: Sequence[int]
    """For each config."""
    written: frozenset[str]


_launches: list[_Launch] = []
_adding = forks.Lock()


def traced_launch(launchable: Any, grid: Any, /, *given: Any, **keywords: Any) -> None:
    """`launchable[grid](*given, **keywords)`, for a kernel that may be tuned."""
    kernel, configs = _kernel_and_configs(launchable)
    if len(given) > len(kernel.parameters) or any(name in keywords for name in kernel.parameters[: len(given)]):
        kernel.bind(given, keywords)  # which raises
    named = {**dict(zip(kernel.parameters, given, strict=False)), **keywords}
    constants = [kernel.parameters[place] for place in kernel.constants]
    forms = tuple([(name, _form(value, name in constants)) for name, value in named.items()])
    grids = [
        _sizes(launchable.grid_for(grid, given, keywords, config) if callable(grid) else grid) for config in configs
    ]
    number, written = _registered(launchable.token, len(given), forms, tuple([len(each) for each in grids]))
    if torch.is_grad_enabled() and any(named[name].requires_grad for name in written):
        raise ArgumentError("a kernel cannot write a tensor that requires grad; launch it in an autograd Function")
    _launch(
        number,
        [size for each in grids for size in each] + [named[name] for name, form in forms if form[0] == "int"],
        [_as_tensor(named[name]) for name, form in forms if form[0] in ("tensor", "float") and name not in written],
        [named[name] for name in written],
    )


def _kernel_and_configs(launchable: Any) -> tuple[Any, Sequence[Mapping[str, Any]]]:
    return (launchable, [{}]) if isinstance(launchable, TileFunction) else (launchable.kernel, launchable.configs)


def _sizes(grid: Any) -> list[Any]:
    return [] if grid is None else list(grid) if isinstance(grid, tuple | list) else [grid]


def _as_tensor(value: Any) -> Any:
    """As a tensor, a float may change without the graph being compiled again."""
    return value if isinstance(value, torch.Tensor) else torch.ones((), dtype=torch.float64, device="cpu") * value


def _form(value: Any, is_constant: bool) -> Form:
    if isinstance(value, ConstExpr):
        return "wrapped", _form(value.value, True)
    if isinstance(value, torch.Tensor | np.ndarray):
        if is_constant or isinstance(value, np.ndarray):
            raise ArgumentError("under torch.compile a kernel's arrays must be torch tensors, and none a ConstExpr")
        return "tensor", str(value.dtype).removeprefix("torch."), value.ndim
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        if is_constant or isinstance(value, bool):
            return "constant", guard_scalar(value)
        return ("int",) if isinstance(value, int | torch.SymInt) else ("float",)
    if isinstance(value, TileFunction):
        return "function", value.token  # type: ignore[attr-defined]
    if isinstance(value, tuple | list):
        return "tuple", *[_form(each, True) for each in value]
    return ("dtype", value.name) if isinstance(value, DType) else ("constant", value)


def _example(form: Form) -> Any:
    """The argument itself, if it is a constant."""
    match form:
        case "tensor", dtype, rank:
            return np.empty((1,) * rank, as_dtype(dtype).numpy)
        case "wrapped", inner:
            return ConstExpr(_example(inner))
        case "tuple", *members:
            return tuple(map(_example, members))
        case "function", token:
            return owner_of(token)
        case "dtype", name:
            return as_dtype(name)
        case "constant", value:
            return value
    return 1 if form == ("int",) else 1.0


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _registered(
    token: str, positional: int, forms: Sequence[tuple[str, Form]], grid_ranks: Sequence[int]
) -> tuple[int, tuple[str, ...]]:
    """The launch's number, and the names of the tensors that it may write."""
    kernel, configs = _kernel_and_configs(launchable := owner_of(token))
    examples, written = {name: _example(form) for name, form in forms}, set()
    for config, rank in zip(configs, grid_ranks, strict=True):
        written.update(kernel.written_by((1,) * max(1, rank), {**examples, **config}))
    with _adding:
        _launches.append(_Launch(launchable, configs, positional, dict(forms), grid_ranks, frozenset(written)))
        return len(_launches) - 1, tuple(name for name in examples if name in written)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _launch(number: int, integers: Sequence[int], read: Sequence[Any], written: Sequence[Any]) -> None:
    """torch gives a kernel copies of what it writes. A tensor that shares their memory must see the same copy.

    So it is passed as written too, in front, and None takes its place. Dynamo could not trace the test for that.
    """
    is_shared = [
        not is_differentiated(each) and any(torch._C._is_alias_of(each, other) for other in written) for each in read
    ]
    apart = [None if shared else each for each, shared in zip(read, is_shared, strict=True)]
    torch.ops.tilery.launch(number, integers, apart, [*compress(read, is_shared), *written])


def _run(number: int, integers: Sequence[int], read: Sequence[Any], written: Sequence[Any]) -> None:
    launch, numbers, outputs = _launches[number], iter(integers), iter(written)
    inputs = iter([next(outputs) if each is None else each for each in read])
    grids = [tuple(next(numbers) for _ in range(rank)) or None for rank in launch.grid_ranks]
    arguments = {}
    for name, form in launch.forms.items():
        if form[0] in ("tensor", "float"):
            tensor = next(outputs if name in launch.written else inputs)
            arguments[name] = tensor if form[0] == "tensor" else tensor.item()
        else:
            arguments[name] = next(numbers) if form[0] == "int" else _example(form)

    def grid_of(bound: Mapping[str, Any]) -> Any:
        pairs = zip(launch.configs, grids, strict=True)
        return next(grid for config, grid in pairs if all(bound[name] == value for name, value in config.items()))

    given = [arguments.pop(name) for name in list(arguments)[: launch.positional]]
    launch.launchable.launcher(grids[0] if len(grids) == 1 else grid_of)(*given, **arguments)


torch.library.custom_op(
    "tilery::launch",
    _run,
    mutates_args=["written"],
    schema="(int number, SymInt[] integers, Tensor?[] read, Tensor(a!)[] written) -> ()",
)
