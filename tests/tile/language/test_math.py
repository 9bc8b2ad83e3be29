"""The functions that only kernels have, against higher precision."""

import numpy as np
import pytest
from helpers.harness import RUNNABLE_CPUS, float_samples, ulp_errors
from helpers.kernels import kernel_from

BOUNDS = {"exp2": 1.5, "log2": 2.5, "sin": 2.5, "cos": 2.5, "tan": 5, "sinh": 5, "cosh": 5, "floor": 0, "ceil": 0}


def applied(expression, x, y):
    kernel = kernel_from(f"""
    def kernel(x, y, out, size):
        x, y, out = [asc2.global_tensor(each, [size]) for each in (x, y, out)]
        at = [asc2.block_idx() * 1000]
        x, y = asc2.copy_in(x, at, [1000]), asc2.copy_in(y, at, [1000])
        asc2.copy_out({expression}, out, at)
    """)
    kernel[x.size // 1000 + 1](x, y, out := np.empty_like(x), x.size)
    return out


@pytest.mark.cpu
@pytest.mark.sample(18)
@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", BOUNDS)
def test_the_stated_error_bound_holds(name, dtype, cpu, monkeypatch):
    monkeypatch.setenv("TILERY_CPU", cpu)
    turns = np.concatenate([np.arange(1, 6000), np.random.default_rng(0).integers(1, 700_000, 6000)]) * np.pi / 2
    x = np.concatenate([float_samples(dtype), turns, turns + 0.01, np.arange(-1100, 1100)]).astype(dtype)
    with np.errstate(all="ignore"):
        errors = ulp_errors(applied(f"asc2.{name}(x)", x, x), getattr(np, name)(x.astype(np.longdouble)))
    assert errors.max() <= BOUNDS[name], x[errors.argmax()]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers(dtype):
    special = np.array([0, -0.0, 1, -1, 2, -2, 3, 0.5, -0.5, np.inf, -np.inf, np.nan, 1e-40], dtype)
    samples = float_samples(dtype)
    x, y = (
        np.concatenate([grid.ravel(), part])
        for grid, part in zip(np.meshgrid(special, special), (samples, np.roll(samples, 9)), strict=True)
    )
    with np.errstate(all="ignore"):
        assert ulp_errors(applied("x ** y", x, y), x.astype(np.longdouble) ** y.astype(np.longdouble)).max() <= 1.5
