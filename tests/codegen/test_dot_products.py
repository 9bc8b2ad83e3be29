import numpy as np
import pytest
from helpers.harness import check

import tilery.op as O
from tilery.codegen.passes.dot_products import select_dot_products
from tilery.ir import build, interpreter
from tilery.ir.expressions import Var
from tilery.ir.statements import Assign
from tilery.support.dtypes import INT32
from tilery.support.target import target_for


@pytest.mark.parametrize("cpu", ["cortex-a72", "neoverse-n1", "neoverse-v1", "haswell", "cascadelake"])
@pytest.mark.parametrize("mask", [-1, 0x0F0F0F0F])
def test_every_selection_means_the_same(cpu, mask):
    variables = [Var(name, INT32, 4) for name in "abc"]
    (selected,) = select_dot_products(
        (Assign(variables[2], build.op("dot4", variables[0] & mask, *variables[1:])),), target_for(cpu)
    )
    a, b, c = np.random.default_rng(0).integers(-(2**31), 2**31, (3, 1000), np.int32)
    expected = c + ((a & mask).view("uint8").astype("int32") * b.view("int8")).reshape(-1, 4).sum(1, dtype="int32")
    actual = interpreter.evaluate(selected.value, dict(zip(variables, (a, b, c), strict=True)), None)
    assert selected.value.name != "dot4"
    np.testing.assert_array_equal(actual, expected)


def test_this_cpus_instruction_is_exact():
    random = np.random.default_rng(0)
    a, b = random.integers(0, 256, (7, 40), np.uint8), random.integers(-128, 128, (40, 19), np.int8)
    check(O.matmul, [a, b], a.astype(np.int32) @ b)
