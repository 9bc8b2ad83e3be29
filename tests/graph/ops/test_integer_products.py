import ctypes
import re
import subprocess

import numpy as np
import pytest
import torch
from helpers.harness import RUNNABLE_CPUS, backend_class, check, check_module, graph_of, program

import tilery
import tilery.op as O
from tilery.backends.llvm import Backend

KINDS = [("uint8", "int8"), ("int8", "int8"), ("uint8", "uint8"), ("int8", "uint8")]


def any_bytes(shape, dtype, seed=0):
    """Half of them are the dtype's extremes, on which a saturating instruction would fail."""
    random, info = np.random.default_rng([seed, *shape]), np.iinfo(dtype)
    return np.clip(random.integers(info.min - 128, info.max + 128, shape), info.min, info.max).astype(dtype)


def convolved(x, w, *options):
    x, w = torch.tensor(x).double().permute(0, 3, 1, 2), torch.tensor(w).double().permute(3, 2, 0, 1)
    return torch.conv2d(x, w, None, *options).permute(0, 2, 3, 1).numpy()


def uses_words(module):
    return any(kernel.node.operator.attrs.get("words") for kernel in module.compilation.lowered.layers)


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize(
    ("kinds", "left", "right"),
    [
        (KINDS[0], (13, 200), (200, 70)),
        (KINDS[1], (2, 5, 31), (2, 31, 9)),
        (KINDS[2], (18,), (18, 33)),
        (KINDS[3], (3, 1, 7, 3), (2, 3, 4)),
    ],
)
def test_matmul_is_exact(cpu, kinds, left, right):
    a, b = any_bytes(left, kinds[0]), any_bytes(right, kinds[1])
    assert uses_words(check(O.matmul, [a, b], a.astype("int32") @ b.astype("int32"), cpu=cpu))


@pytest.mark.parametrize("name", ["c", "tvm", "mlir"])
def test_other_back_ends(name):
    a, b = any_bytes((5, 18), "int8"), any_bytes((18, 20), "int8")
    module = backend_class(name)(graph_of(lambda a: a @ b, a)).get_compiler().compile()
    check_module(module, [a], a.astype("int32") @ b.astype("int32"))


def test_open_sizes():
    with O.graph() as builder:
        O.tensor(("M", "K"), "int8") @ O.tensor(("K", 20), "uint8")
    module = tilery.compile(builder.graph)
    for rows, terms in [(1, 1), (9, 38), (0, 4), (3, 0), (70, 64)]:
        a, b = any_bytes((rows, terms), "int8"), any_bytes((terms, 20), "uint8")
        check_module(module, [a, b], a.astype("int32") @ b.astype("int32"))


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(6, 60))])
def test_dequantised_convolutions_with_any_zero_points(seed):
    """The scales are powers of two, so the float result is exact too."""
    random, (left, right) = np.random.default_rng(seed), KINDS[seed % 4]
    groups, depth, filters, taps, stride, gap = map(int, random.integers([1, 1, 2, 1, 1, 1], [3, 9, 20, 4, 3, 3]))
    x, w = any_bytes((2, 9, 7, groups * depth), left), any_bytes((taps, taps, depth, groups * filters), right)
    x_zero, w_zero = any_bytes((), left, seed), any_bytes(w.shape[-1:], right) * (seed % 3 > 0)
    scale, options = np.float32(2) ** random.integers(-3, 3, w.shape[-1]).astype("f4"), (stride, taps // 2, gap, groups)
    expected = convolved((x - float(x_zero)) / 4, (w - w_zero.astype(float)) * scale, *options).astype("float32")

    def layer(x, x_zero):
        return O.conv2d(O.dequantize(x, 0.25, x_zero), O.dequantize(w, scale, w_zero), *options)

    module = check(layer, [x, x_zero], expected)
    assert uses_words(module) or groups > 1 or depth < 3 or filters < 4


def test_requantisation_is_the_epilogue():
    a, b = any_bytes((20, 64), "uint8"), any_bytes((48, 64), "int8")
    expected = np.clip(np.rint((a - 100.0) @ b.T / 4096) + 7, 0, 255).astype("uint8")

    def layer(a):
        return O.quantize(O.dequantize(a, 0.5, 100) @ O.transpose(O.dequantize(b, 0.5)), 1024.0, np.uint8(7))

    (kernel,) = check(layer, [a], expected).compilation.lowered.layers
    assert kernel.node.operator.attrs["words"]


@pytest.mark.parametrize(
    ("cpu", "bits", "dtype", "block"),
    [
        *((cpu, 4, "uint8", 32) for cpu in RUNNABLE_CPUS),
        (RUNNABLE_CPUS[-1], 8, "uint8", 32),
        ("native", 8, "int8", 64),
        ("native", 4, "int8", 96),
    ],
)
def test_both_operands_in_blocks(cpu, bits, dtype, block):
    random, a = np.random.default_rng(0), any_bytes((11, 192), "int8")
    b, zeros = any_bytes((37, 192), dtype) >> 8 - bits, any_bytes((37, 192 // block), dtype) >> 8 - bits
    zeros *= dtype == "uint8"
    a_scales, b_scales = (random.integers(1, 3, shape).astype("float32") for shape in ((11, 6), zeros.shape))
    weights = (b - zeros.astype(float).repeat(block, 1)) * b_scales.repeat(block, 1)
    stored = b if bits == 8 else b[:, ::2] & 15 | b[:, 1::2] << 4

    def layer(a, a_scales):
        right = O.dequantize(stored, b_scales, zeros, bits=bits, block_size=block)
        return O.dequantize(a, a_scales, block_size=32) @ O.transpose(right)

    module = check(layer, [a, a_scales], ((a * a_scales.repeat(32, 1)) @ weights.T).astype("float32"), cpu=cpu)
    assert module.compilation.lowered.layers[-1].node.operator.name == "block_matmul"
    assert sum(each.nbytes for each in module.compilation.lowered.bound) < 48 * 192 * (bits / 8 + 0.26)


def test_a_sum_that_could_overflow_stays_in_floats():
    a, b = np.full((1, 70_000), 255, "uint8"), np.full((70_000, 4), -128, "int8")
    expected = np.full((1, 4), 70_000 * 255 * -128, "float32")
    check(lambda a: O.dequantize(a, 1.0) @ O.dequantize(b, 1.0), [a], expected, 1e-5)


def test_scales_along_the_summed_axis_stay_in_floats():
    a, b, scale = any_bytes((3, 8), "uint8"), any_bytes((8, 5), "int8"), np.arange(1, 9, dtype="float32")
    check(lambda a: O.dequantize(a, 1.0) @ O.dequantize(b, scale, axis=0), [a], a @ (b * scale[:, None]))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ("cascadelake", r"vpdpbusd.*zmm"),
        ("alderlake", r"vpdpbusd.*ymm"),
        ("skylake-avx512", r"vpmaddwd.*zmm"),
        ("haswell", r"vpmaddwd.*ymm"),
        ("neoverse-n1", r"\bsdot"),
        ("neoverse-v1", r"usdot"),
    ],
)
def test_each_target_uses_its_instruction(cpu, instruction):
    graph = graph_of(O.matmul, any_bytes((24, 64), "uint8"), any_bytes((64, 64), "int8"))
    assembly = Backend(graph).get_compiler(cpu=cpu).compile().assembly()
    assert re.search(instruction, assembly)
    assert "maddubs" not in assembly


@pytest.mark.cpu
def test_exported_c_passes_bytes_as_words(tmp_path):
    a, b = any_bytes((5, 16), "uint8"), any_bytes((16, 20), "int8")
    tilery.compile(graph_of(lambda a: a @ b, a, name="product")).export(tmp_path / "product", format="c")
    flags = ["-O2", "-Wall", "-Werror", "-shared", "-fPIC"]
    subprocess.run([program("cc"), *flags, tmp_path / "product.c", "-o", tmp_path / "product.so"], check=True)
    result = np.zeros((5, 20), "int32")
    ctypes.CDLL(tmp_path / "product.so").product(a.ctypes, result.ctypes)
    np.testing.assert_array_equal(result, a.astype("int32") @ b)
