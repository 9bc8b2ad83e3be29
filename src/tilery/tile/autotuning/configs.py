"""Compiles a kernel's configs for the arguments of one launch, and has the best of them chosen."""

from __future__ import annotations

import hashlib
import json
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

from tilery.runtime.gpu.device import Gpu
from tilery.support.errors import CompileError, KernelError, KernelTypeError, TuningError
from tilery.support.target import target_for
from tilery.tile.autotuning.launches import PreparedLaunch, Snapshot
from tilery.tile.autotuning.selection import CompiledConfig, ConfigSelection
from tilery.tile.gpu.jumps import has_pipelined_loop
from tilery.tile.launching.arguments import Arguments
from tilery.tile.launching.gpu import GpuImage
from tilery.tile.launching.grids import HINT_NAMES, flattened
from tilery.tile.launching.kernel import Kernel
from tilery.trials.conditions import Conditions
from tilery.trials.database import Database
from tilery.trials.location import tuning_database
from tilery.trials.records import Failed, Trial
from tilery.trials.workers import stop_workers

Config = Mapping[str, Any]
_STACK_LEVEL = 4
"""Makes a warning in `best_config` point at the user's launch."""


def best_config(
    kernel: Kernel,
    configs: Sequence[tuple[Config, int | tuple[int, ...]]],
    key_values: Sequence[Any],
    given: Sequence[Any],
    keywords: dict[str, Any],
) -> tuple[Config, list[Trial]]:
    """The fastest config that is right, and the new trials that it took to find it.

    Each config comes with its grid. `key_values` are the argument values that the result is stored under.
    """
    name, target, compiler = kernel.python.__name__, target_for(), _ConfigCompiler(kernel, given, keywords)
    target.check_runnable()
    compiled = [each for config, grid in configs for each in compiler.variants(config, grid)]
    if (arguments := compiler.arguments) is None:
        raise compiler.refusals[0]
    dtypes = [arguments.dtype(place) for place in arguments.arrays]
    key = _digest(_stable_text([name, kernel.parameters, key_values, dtypes]).encode())
    gpu = compiler.gpu
    with _usable_database(Conditions.of(target) if gpu is None else Conditions.of_gpu(gpu.model), key) as database:
        selection = ConfigSelection(name, key, compiled, database, target.threads)
        try:
            epsilon = max((dtype.epsilon for dtype in dtypes if dtype.is_float), default=0)
            winner = selection.stored_choice() or selection.choose(
                Snapshot(arguments.host_arrays(), compiler.read, compiler.written), epsilon
            )
        finally:
            stop_workers()
    for trial in selection.log.new:
        if trial.status in ("wrong", "crashed"):
            warnings.warn(f"{name}: the config {trial.choices} is left out: {trial.message}", stacklevel=_STACK_LEVEL)
    return winner.config, selection.log.new


class _ConfigCompiler:
    """Compiles configs for the same arguments, and gathers which arrays any of them reads or writes."""

    def __init__(self, kernel: Kernel, given: Sequence[Any], keywords: dict[str, Any]) -> None:
        self._kernel, self._given, self._keywords = kernel, given, keywords
        self.arguments: Arguments | None = None
        self.gpu: Gpu | None = None
        self._has_pipeline = False
        self.read: set[int] = set()
        self.written: set[int] = set()
        self.refusals: list[Exception] = []

    def variants(self, config: Config, grid: int | tuple[int, ...]) -> list[CompiledConfig]:
        """The config itself and, for a GPU, with other numbers of warps and stages than it gets by default."""
        plain = self.compile(config, grid)
        if isinstance(plain.launch, Failed) or not isinstance(image := plain.launch.image, GpuImage):
            return [plain]
        given, own = {*self._kernel.parameters, *self._keywords, *config}, (image.kernel.warps, image.kernel.stages)
        searched = [(own[0] // 2, own[0] * 2), (own[1] - 1, own[1] + 1) if self._has_pipeline else ()]
        options = [
            [each, *(other for other in others if 0 < other <= 16 and name not in given)]
            for name, each, others in zip(HINT_NAMES, own, searched, strict=True)
        ]
        hints = [
            {name: value for name, value in zip(HINT_NAMES, each, strict=True) if name not in given}
            for each in product(*options)
        ]
        return [self.compile({**config, **each}, grid) for each in hints]

    def compile(self, config: Config, grid: int | tuple[int, ...]) -> CompiledConfig:
        """The name includes a hash of the code, so after an edit of the kernel, a helper or a global it is new."""
        label = _stable_text(sorted(config.items()))
        try:
            compilation, arguments = self._kernel.specialised_for_trial(self._given, {**self._keywords, **config}, grid)
            found, image = compilation.specialisation, compilation.image
            if isinstance(image, GpuImage):
                image.gpu.check_fit(image.kernel)
        except (KernelError, KernelTypeError, CompileError) as problem:
            self.refusals.append(problem)
            return CompiledConfig(label, config, Failed("refused", str(problem)))
        self.arguments = arguments
        self.read.update(found.read)
        self.written.update(found.written)
        if isinstance(image, GpuImage):
            self.gpu, code = image.gpu, image.kernel.source.encode()
            self._has_pipeline = has_pipelined_loop(found.program)
        else:
            code = b"".join(image.artifact.objects)
        arrays = [place for place in found.order if place in arguments.arrays]
        launch = PreparedLaunch(image, flattened(grid)[0], list(arguments.numbers.values()), arrays)
        return CompiledConfig(f"{label} {_digest(code)}", config, launch)


@contextmanager
def _usable_database(conditions: Conditions, key: str) -> Iterator[Database]:
    """The tuning database, or a temporary one if that cannot be used: a launch must not fail for that reason."""
    database = Database(tuning_database(), conditions)
    with tempfile.TemporaryDirectory() as folder:
        try:
            database.create()
            database.trials(key)  # a damaged row shows only when it is read
            database.winners([key])
        except TuningError as problem:
            warnings.warn(f"what autotune finds will not be kept: {problem}", stacklevel=_STACK_LEVEL + 2)
            database = Database(Path(folder) / "tuning.sqlite", conditions)
            database.create()
        yield database


def _stable_text(value: Any) -> str:
    """JSON that is the same in every process, unlike a `repr` that has addresses in it."""
    return json.dumps(value, default=lambda each: getattr(each, "__qualname__", None) or str(each))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
