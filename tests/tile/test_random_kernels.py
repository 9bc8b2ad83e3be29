"""Compiled, interpreted and plain NumPy agree on random kernels, whose arguments may overlap."""

import os
import random

import numpy as np
import pytest
from support.harness import RUNNABLE_CPUS, Fenced, assert_matches, backend_class, integers
from support.kernels import NUMPY, RandomKernel, kernel_from

from tilery.dtypes import DTYPES

SEEDS = range(int(os.environ.get("TEST_SEEDS", "130")))


@pytest.mark.parametrize(
    ("backend", "seed"), [*(("llvm", seed) for seed in SEEDS), *(("c", seed) for seed in SEEDS[::7])]
)
def test_a_random_kernel_equals_numpy(backend, seed, monkeypatch):
    backend_class(backend)
    chance, dtype = random.Random(seed), list(DTYPES.values())[seed % len(DTYPES)].numpy
    case = RandomKernel(chance, dtype)
    print(case.source, case.numbers)
    monkeypatch.setenv("TILERY_CPU", chance.choice(RUNNABLE_CPUS))
    size = int(np.prod(case.shape))
    shift = chance.choice([None, None, 0, 1, size // 2])

    def run(launch):
        first, second, third = (Fenced((size + extra,), dtype) for extra in (shift or 0, 0, 0))
        for number, fenced in enumerate((first, second, third)):
            fenced.array[...] = integers(fenced.array.shape, dtype, number)
        launch(first.array[:size], second.array, third.array if shift is None else first.array[shift:], *case.numbers)
        assert all(fenced.is_intact() for fenced in (first, second, third))
        return np.concatenate([fenced.array for fenced in (first, second, third)])

    with np.errstate(all="ignore"):
        expected = run(kernel_from(case.source, language=NUMPY))
    for interpret in (True, False) if backend == "llvm" else (False,):
        assert_matches(run(kernel_from(case.source, interpret=interpret, backend=backend)[1]), expected)
