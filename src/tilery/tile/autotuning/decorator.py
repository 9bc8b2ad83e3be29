"""`@autotune`: a kernel that launches with the fastest of several sets of arguments."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial, update_wrapper
from typing import Any, NoReturn

import numpy as np

from tilery.arrays.interchange import is_torch_compiling
from tilery.codegen.loader.shared_runtime import get_num_threads
from tilery.runtime.gpu.spans import is_on_gpu
from tilery.support import forks
from tilery.support.errors import ArgumentError, KernelError, brief, choices
from tilery.tile.frontend.captures import frozen
from tilery.tile.launching.grids import HINT_NAMES, flattened, hints_in
from tilery.tile.launching.jit import jit
from tilery.tile.launching.kernel import Kernel, resolved, traced_launcher
from tilery.tile.launching.tokens import token_for
from tilery.trials.records import Trial

MAX_CONFIGS = 1024

Config = Mapping[str, Any]
Grid = int | Sequence[int] | None | Callable[[dict[str, Any]], Any]


class TunedKernel:
    """Made by `autotune`. `kernel[grid](arguments)` launches it, without the arguments that the configs give.

    `grid` is as for a plain kernel, or a function that gives one from a dict of all the arguments by name.
    """

    def __init__(self, kernel: Kernel, configs: Sequence[Config], key: Sequence[str]) -> None:
        update_wrapper(self, kernel.python, updated=())
        self.kernel = kernel
        """The plain kernel, for `explain`, export, or a config of one's own choice."""
        self.configs = _checked_configs(kernel, configs)
        self.best_config: Config | None = None
        """The config that the latest launch used."""
        self.trials: list[Trial] = []
        """The trials that this process has run. Results found in the database are not listed."""
        self._tuned_names = {name for config in self.configs for name in config}
        self._key_places = _checked_key(kernel, key, self._tuned_names)
        self._constant_places = [
            place for place in kernel.constants if kernel.parameters[place] not in self._tuned_names
        ]
        self._chosen: dict[Hashable, Config] = {}
        self._lock = forks.Lock()
        self.token = token_for(self)

    def __call__(self, *given: Any, **keywords: Any) -> NoReturn:
        name = self.kernel.python.__name__
        raise KernelError(f"a kernel is launched on a number of blocks: {name}[grid](arguments)")

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return traced_launcher(self, grid) if is_torch_compiling() else self.launcher(grid)

    def launcher(self, grid: Grid) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: Grid, /, *given: Any, **keywords: Any) -> None:
        if both := self._tuned_names.intersection([*self.kernel.parameters[: len(given)], *keywords]):
            raise ArgumentError(
                f"{self.kernel.python.__name__}: {min(both)} comes from the configs; leave it out, or launch .kernel"
            )
        config = self.configs[0]
        if (len(self.configs) > 1 or self.kernel.uses_gpu((*given, *keywords.values()))) and self.kernel.runs_natively:
            config = self._config_for(grid, given, keywords)
        self.best_config = config
        self.kernel[self.grid_for(grid, given, keywords, config)](*given, **keywords, **config)

    def grid_for(self, grid: Grid, given: Sequence[Any], keywords: dict[str, Any], config: Config) -> Any:
        if not callable(grid):
            return grid
        return grid(dict(zip(self.kernel.parameters, self.kernel.bind(given, {**keywords, **config}), strict=True)))

    def _config_for(self, grid: Grid, given: Sequence[Any], keywords: dict[str, Any]) -> Config:
        """The best config for these arguments. The first launch with each key looks it up or measures it."""
        bound = self.kernel.bind(given, {**keywords, **self.configs[0]})
        key_values = [_size_or_value(bound[place]) for place in self._key_places]
        key_values += [bound[place] for place in self._constant_places]
        key = get_num_threads(), frozen(key_values), *(getattr(each, "dtype", None) for each in bound)
        key += tuple(each.device for each in bound if is_on_gpu(each))
        if key not in self._chosen:
            with forks.postponed():
                from tilery.tile.autotuning.configs import best_config  # most programs never start a worker

            with self._lock:
                if key not in self._chosen:
                    grids = [self.kernel[self.grid_for(grid, given, keywords, each)].args[0] for each in self.configs]
                    with_grids = [(each, resolved(own, bound)) for each, own in zip(self.configs, grids, strict=True)]
                    for config in (each for each, own in with_grids if not flattened(own)[0]):
                        return config  # There is no work to time, so nothing is learnt.
                    self._chosen[key], trials = best_config(self.kernel, with_grids, key_values, given, keywords)
                    self.trials += trials
        return self._chosen[key]


def _size_or_value(value: Any) -> Any:
    """What an argument contributes to the key: an array its shape, anything else its value."""
    if hasattr(value, "shape"):
        return tuple(value.shape) or (value.item() if isinstance(value, np.generic) else ())
    return value


def _checked_configs(kernel: Kernel, configs: Sequence[Config]) -> list[Config]:
    name = kernel.python.__name__
    for config in configs:
        hints_in(config, kernel.parameters, name)
    for parameter in (each for config in configs for each in config if each not in (*kernel.parameters, *HINT_NAMES)):
        raise ArgumentError(
            f"autotune: {name} has no parameter {brief(parameter)}; it has {choices(kernel.parameters)}"
        )
    if any(hasattr(value, "__dlpack__") for each in configs for value in each.values()):
        raise ArgumentError("autotune: a config holds numbers and constants; pass arrays at the launch")
    return [dict(config) for config in configs]


def _checked_key(kernel: Kernel, key: Any, tuned: set[str]) -> list[int]:
    """The positions of the parameters that `key` names."""
    free = [name for name in kernel.parameters if name not in tuned]
    names = [key] if isinstance(key, str) else key
    if not isinstance(names, Sequence) or any(name not in free for name in names):
        raise ArgumentError(f"autotune: key must list some of {choices(free)}, got {brief(key)}")
    return list(map(kernel.parameters.index, names))


def autotune(configs: Sequence[Config], key: Sequence[str] = ()) -> Callable[[Any], TunedKernel]:
    """Makes a kernel time its `configs`, each a dict of arguments, and launch with the fastest that is right.

    It does so once for each value of the arguments named in `key` (for an array, its shape), and of the dtypes, the
    other constants and the thread count. The result is kept in the tuning database.
    On a GPU it also searches `num_warps` and `num_stages`, where neither a config nor the launch gives them.
    """
    is_list = isinstance(configs, Sequence) and all(isinstance(config, Mapping) for config in configs)
    if not is_list or not 0 < len(configs) <= MAX_CONFIGS:
        raise ArgumentError(f"autotune: configs must be a list of 1 to {MAX_CONFIGS:,} dicts, got {brief(configs)}")
    return lambda kernel: TunedKernel(kernel if isinstance(kernel, Kernel) else jit(kernel), configs, key)
