"""Tile kernels as operators of graphs, against torch."""

import ctypes
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.harness import check, check_module, graph_of, integers, normal, skip_outside_ci

import tilery
import tilery.op as O
import tilery.tile as asc2
from tilery import runtime as R
from tilery.backends.llvm import Backend


def wide(*arrays):
    return [torch.from_numpy(array if array.dtype == bool else array.astype(np.float64)) for array in arrays]


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [
        ((1,), "f4", 1e-5),
        ((3, 5, 7), "f4", 1e-5),
        ((70, 300), "f8", 1e-12),
        ((2, 10_001), "f4", 1e-5),
        ((6, 40), ml_dtypes.bfloat16, 1e-2),
        ((0, 4), "f4", 0),
    ],
)
def test_normalisations(shape, dtype, tolerance):
    x, gamma, beta = (normal(shape) + 3).astype(dtype), normal(shape[-1:], dtype, 1), normal(shape[-1:], dtype, 2)
    (tx, tg, tb), last = wide(x, gamma, beta), shape[-1:]
    stretch = 1 << last[0].bit_length()  # a long row's probabilities would hide below the absolute tolerance
    expected = [
        tx.softmax(-1) * stretch,
        F.layer_norm(tx, last, tg, tb),
        F.layer_norm(tx, last, None, tb, 0.5),
        F.rms_norm(tx, last, tg, 1e-6),
    ]

    def function(x, gamma, beta):
        norms = O.layer_norm(x, gamma, beta), O.layer_norm(x, beta=beta, epsilon=0.5), O.rms_norm(x, gamma)
        return O.softmax(x) * stretch, *norms

    check(function, [x, gamma, beta], tuple(each.numpy().astype(dtype) for each in expected), tolerance)


@pytest.mark.parametrize("width", [9, 9000])
def test_softmax_of_extreme_values_and_along_another_axis(width):
    x = normal((width, 3)) * 1000
    x[: width // 2, 1] = -np.inf
    check(lambda x: O.softmax(x, 0), [x], torch.from_numpy(x).softmax(0).numpy(), 1e-6)


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("q", "k", "v", "mask", "causal", "dtype"),
    [
        ((1, 1), (1, 1), (1, 1), None, False, "f4"),
        ((2, 3, 70, 20), (2, 3, 211, 20), (2, 3, 211, 9), None, False, "f4"),
        ((2, 200, 16), (2, 200, 16), (2, 200, 16), None, True, "f8"),
        ((3, 5, 8), (3, 211, 8), (3, 211, 8), (5, 211), True, "f4"),
        ((2, 2, 3, 17, 8), (2, 2, 1, 400, 8), (1, 400, 8), (2, 1, 1, 1, 400), False, "f2"),
        ((2, 9, 4), (2, 7, 4), (2, 7, 4), (2, 9, 1), False, "f4"),
    ],
)
@pytest.mark.parametrize("additive", [False, True])
def test_attention(q, k, v, mask, causal, dtype, additive):
    arrays = [normal(shape, dtype, seed) for seed, shape in enumerate((q, k, v))]
    bias = torch.zeros(q[-2], k[-2], dtype=torch.float64)
    if mask is not None:
        allowed = normal(mask) > -0.5
        allowed[..., : k[-2] // 2 * (mask[-1] > 1)] &= not additive  # whole blocks of keys are masked
        offsets = np.where(allowed, normal(mask) * additive, -np.inf).astype(dtype)
        arrays, bias = [*arrays, offsets if additive else allowed], bias + wide(offsets)[0]
    if causal:
        bias = bias.masked_fill(torch.ones(q[-2], k[-2]).tril() == 0, -np.inf)
    scale = 0.3 if additive else None
    expected = F.scaled_dot_product_attention(*wide(*arrays[:3]), bias, scale=scale).numpy().astype(dtype)
    tolerance = np.finfo(dtype).eps * (1 if dtype == "f2" else 16)  # float16 is calculated in float32, and rounded once
    check(lambda *given: O.attention(*given, scale=scale, causal=causal), arrays, expected, tolerance)


def test_attentions_scratch_does_not_grow_with_the_sequence():
    def scratch(length):
        q = np.broadcast_to(np.float32(0), (length, 64))
        return tilery.compile(graph_of(O.attention, q, q, q)).compilation.image.artifact

    short, long = scratch(768), scratch(768 * 100)
    assert 0 < short.worker_bytes == long.worker_bytes < 768 * 768 and short.shared_bytes == long.shared_bytes


@pytest.fixture
def block():
    with O.graph("block") as builder:
        x = O.tensor(("N", 128), "float32")
        hidden = O.layer_norm(x @ O.constant(integers((128, 128))) + 1, O.constant(np.full(128, 0.5, "f4")))
        O.attention(hidden, hidden, hidden) + x
    x = normal((100, 128))
    hidden = F.layer_norm(wide(x)[0] @ wide(integers((128, 128)))[0] + 1, (128,)) * 0.5
    return builder.graph, x, (F.scaled_dot_product_attention(hidden, hidden, hidden).numpy() + x).astype("f4")


def test_among_other_operators_in_a_file_and_validated(block, tmp_path):
    graph, x, expected = block
    graph.dump(tmp_path / "block.yaml")
    module = tilery.compile(tilery.load_graph(tmp_path / "block.yaml")).specialised([x])
    check_module(module, [x], expected, 1e-5)
    assert module.get_executor(validate=True).execute() == 0 and "tile kernel" in module.explain()


def peaks(module):
    return [(memory, int(size)) for memory, size in re.findall(r"(\w+): (\d+) bytes of live tiles", module.explain())]


@pytest.mark.cpu
@pytest.mark.parametrize(("device", "must_shrink"), [("ascend910b", False), ("npu1", True)])
def test_on_an_npu_the_tiles_shrink_to_fit(block, device, must_shrink, tmp_path):
    graph, x, expected = block
    R.set_current_device(device)
    module, trace = tilery.compile(graph, device="npu").specialised([x]), R.TraceConfig(1 << 16, tmp_path / "trace")
    np.testing.assert_allclose(module(R.tensor(x)), expected, 1e-5, 1e-5)
    limits, on_cpu = R.get_current_device().memory, peaks(tilery.compile(graph, device="cpu").specialised([x]))
    assert all(size <= limits[memory] for memory, size in peaks(module))
    assert any(size > limits[memory] for memory, size in on_cpu) == must_shrink
    module.export_npu(tmp_path, trace)(R.tensor(x), out := R.zeros(100, 128))
    np.testing.assert_allclose(out, expected, 1e-5, 1e-5)
    assert {"kernel 3", "copy_out"} <= {event["name"] for event in trace.trace_to_json()["traceEvents"]}


def test_exported_to_c(block, tmp_path):
    if not shutil.which("cc"):
        skip_outside_ci("export needs a C toolchain, and cc is not on PATH")
    graph, x, expected = block
    tilery.compile(graph).specialised([x]).export(tmp_path / "block")
    out = np.zeros_like(x)
    ctypes.CDLL(tmp_path / "block.so").block(*(ctypes.c_void_p(each.ctypes.data) for each in (x, out)))
    np.testing.assert_allclose(out, expected, 1e-5, 1e-5)


def histogram_with(weight):
    @asc2.jit
    def clear(out, bins: asc2.ConstExpr[int]):
        asc2.copy_out(asc2.zeros([bins], asc2.int32), asc2.global_tensor(out, [bins]), [0])

    @asc2.jit
    def count(x, out, bins):
        value = asc2.copy_in(asc2.global_tensor(x, [asc2.block_num()]), [asc2.block_idx()])
        asc2.atomic_add(weight, asc2.global_tensor(out, [bins]), [value])

    @asc2.operator(lambda x, bins: tilery.TensorType((bins,), "int32"))
    def histogram(x, out, bins):
        clear[1](out, bins)
        count[x.size](x, out, bins)

    return histogram


def test_a_users_own_operator():
    x = np.abs(integers((50,), "int32"))
    for weight in (1, 2):  # the cache must tell the two apart
        histogram = histogram_with(weight)
        module = check(
            lambda x, histogram=histogram: histogram(x + 1, bins=5) * 3,
            [x],
            np.bincount(x + 1).astype("i4") * 3 * weight,
        )
    with pytest.raises(IndexError, match=r"offset 5 on axis 0 is out of range(?s:.*)atomic_add\(weight"):
        module(np.full_like(x, 4))
    with pytest.raises(tilery.GraphError, match="a graph file cannot hold"):
        module.graph.dumps()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: O.softmax(O.cast(x, "int32")), "takes floats"),
        (lambda x: O.softmax(x, 2), "axis 2"),
        (lambda x: O.layer_norm(x, np.ones(3, "f4")), "one element for each"),
        (lambda x: O.attention(x, O.transpose(x), x), r"\[..., L, E\]"),
        (lambda x: O.attention(x, x, x, np.ones((3, 3), bool)), "mask must be"),
        (
            lambda x: Backend(graph_of(O.softmax, normal((2, 4)))).get_scheduler().tile("i", {"i1": 2}),
            "takes no directives",
        ),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=message):
        graph_of(mistake, normal((2, 4)))
