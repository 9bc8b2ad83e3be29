import re

import numpy as np
import pytest
from helpers.harness import check_module, graph_of, integers, normal
from ml_dtypes import bfloat16

import tilery
import tilery.op as O
from tilery.backends.llvm import Backend
from tilery.support.target import host

pytestmark = pytest.mark.cpu


def compiled(function, *arrays, cpu="native"):
    return Backend(graph_of(function, *arrays)).get_compiler(cpu=cpu).compile()


def exact(product, *arrays):
    """Sums of small whole numbers are exact in float32, so only the last rounding remains."""
    return product(*(each.astype(np.float64) for each in arrays)).astype(bfloat16)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    ("left", "right"),
    [((37, 64), (64, 70)), ((9, 33), (33, 17)), ((1, 130), (130, 40)), ((18,), (18, 5)), ((2, 5, 6), (2, 6, 4))],
)
def test_products_of_any_shape_are_exact(left, right, is_constant):
    a, b = integers(left, bfloat16), integers(right, bfloat16)
    inputs = [a] if is_constant else [a, b]
    check_module(compiled(lambda a, b=b: O.matmul(a, b), *inputs), inputs, exact(np.matmul, a, b))


@pytest.mark.parametrize("depth", [48, 49])
@pytest.mark.parametrize("rows", [3, 50])
def test_transposed_operands(rows, depth):
    a, b = integers((depth, rows), bfloat16), integers((20, depth), bfloat16)
    module = compiled(lambda a, b: O.transpose(a) @ O.transpose(b), a, b)
    check_module(module, [a, b], exact(np.matmul, a.T, b.T))


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (8, 2), (6, 2)])
def test_convolutions(channels, groups):
    x, w = integers((2, 7, 6, channels), bfloat16), integers((3, 3, channels // groups, 8), bfloat16)

    def convolved(x, w):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
        parts = zip(np.split(windows, groups, 3), np.split(w, groups, 3), strict=True)
        return np.concatenate([np.einsum("bhwcrs,rscf->bhwf", *each) for each in parts], -1)

    check_module(compiled(lambda x: O.conv2d(x, w, 1, 1, groups=groups), x), [x], exact(convolved, x, w))


def test_widened_operands_give_float32_for_any_number_of_rows():
    w = normal((300, 24), bfloat16)
    with O.graph() as builder:
        O.cast(O.tensor(("N", 300), "bfloat16"), "float32") @ O.cast(O.constant(w), "float32")
    module = tilery.compile(builder.graph)
    for rows in (1, 7, 45):
        x = normal((rows, 300), bfloat16)
        np.testing.assert_allclose(module(x), x.astype(np.float64) @ w.astype(np.float64), 0, 1e-4)


def test_infinity_and_nan_reach_only_their_own_results():
    a, b = np.ones((5, 7), bfloat16), np.ones((7, 16), bfloat16)
    a[0, 6], a[1, 1], b[6, 3] = np.inf, np.nan, -np.inf
    expected = np.full((5, 16), 7, bfloat16)
    expected[0], expected[:, 3], expected[1] = np.inf, -np.inf, np.nan
    check_module(compiled(O.matmul, a, b), [a, b], expected)


@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ("znver4", r"vdpbf16ps.*zmm"),
        ("sapphirerapids", r"vdpbf16ps.*zmm"),
        ("neoverse-v1", r"\bbfdot"),
        ("cascadelake", r"vfmadd.*zmm"),
        ("native", host().bfloat16_dot_product or "fm|mulps"),
    ],
)
def test_each_target_uses_its_instruction(cpu, instruction):
    a = integers((64, 64), bfloat16)
    assembly = compiled(O.matmul, a, a, cpu=cpu).assembly()
    assert re.search(instruction, assembly)
    assert not ("bf" in instruction and re.search("vfmadd|fmla", assembly))
