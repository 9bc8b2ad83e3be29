"""The inverse trigonometric and hyperbolic functions, against NumPy in higher precision."""

import numpy as np
import pytest
from helpers.harness import RUNNABLE_CPUS, backend_class, float_samples, graph_of, ulp_errors

from tilery.codegen.registry import CPU_BACKENDS
from tilery.graph.ops import elementwise

BOUNDS = {"arcsin": 3, "arccos": 3, "arctan": 3, "arctan2": 3, "arcsinh": 4, "arccosh": 4, "arctanh": 4}
OTHERS = [*((name, "native") for name in CPU_BACKENDS if name != "llvm"), *(("llvm", cpu) for cpu in RUNNABLE_CPUS[1:])]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("backend", "cpu"), [("llvm", "native"), *(pytest.param(*each, marks=pytest.mark.sweep) for each in OTHERS)]
)
def test_the_stated_error_bounds_hold(backend, cpu, dtype):
    special, near = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan]), np.geomspace(1e-16, 1, 2000)
    samples = np.concatenate([float_samples(dtype)[::3], 1 - near, 1 + near, near - 1])
    x = np.concatenate([special.repeat(7), samples]).astype(dtype)
    y = np.concatenate([np.tile(special, 7), np.random.default_rng(0).permutation(samples)]).astype(dtype)

    def results(library, x, y):
        return tuple(getattr(library, name)(*([x, y] if name == "arctan2" else [x])) for name in BOUNDS)

    module = (
        backend_class(backend)(graph_of(lambda *xs: results(elementwise, *xs), x, y)).get_compiler(cpu=cpu).compile()
    )
    with np.errstate(all="ignore"):
        exact = results(np, x.astype(np.longdouble), y.astype(np.longdouble))
        worst = dict(zip(BOUNDS, (each.max() for each in map(ulp_errors, module(x, y), exact)), strict=True))
    assert {name: error for name, error in worst.items() if not error <= BOUNDS[name]} == {}
