"""Compiles every template and library kernel ahead of time, and checks what holds without a clock."""

import re
import subprocess
from functools import partial

import pytest

import tilery.op as O
from tilery.backends.size_options import SizeOptions
from tilery.backends.triton.lowering import GpuOptions, lower_for_gpu
from tilery.codegen.triton.targets import A100, H100, MI300X
from tilery.graph.builder import apply
from tilery.graph.sizes import OpenSize
from tilery.kernels.sparse import operators as sparse

NODES, EDGES, ROWS = OpenSize("nodes"), OpenSize("edges"), 4096


def half(*shape):
    return O.tensor(shape, "float16")


def single(*shape):
    return O.tensor(shape, "float32")


def long(*shape):
    return O.tensor(shape, "int64")


def attention(width, dtype="float16", length=2048, **options):
    return O.attention(*(O.tensor((4, 16, length, width), dtype) for _ in range(3)), **options)


def with_gradient():
    operands, statistics = ([single(2, 4, 256, *tail) for _ in range(count)] for tail, count in [([64], 4), ([], 2)])
    return apply("attention_gradient", [*operands, *statistics], {"causal": True})


def dequantised_product():
    left, right = (O.tensor((1024, 1024), dtype) for dtype in ("uint8", "int8"))
    return O.dequantize(left, single(), O.tensor((), "uint8")) @ O.dequantize(right, single(1024))


def counted(operator, given, count):
    O.tensor((count, 0), "bool")
    return apply(operator, [given], {"extents": [count]})


def segments(sources, x, rhs, op, reduce):
    return sparse.reduce_segments(long(1, NODES), sources, x, rhs, op, reduce, "zero", reduce == "max")


def edge_dots():
    return apply("edge_dots", [single(NODES, 64), long(EDGES), single("n", 64), long(EDGES)], {"heads": 2})


def scattered(reduce):
    O.tensor((NODES, 0), "bool")
    return sparse.scatter_rows(single(1, EDGES, 64), long(1, EDGES), NODES, reduce, "zero", reduce == "max")


# Each case says whether its main kernel uses tensor cores, and whether that kernel's loads are all aligned.
CORES, WIDE = "tensor cores", "wide loads"
CASES = {
    "pointwise": (lambda: O.gelu(half(ROWS, 768) + half(768)), WIDE),
    "pointwise of open size": (lambda: O.relu(single("b", "n", 768) * single("b", "n", 768) + single(768)), WIDE),
    "transposition": (lambda: O.transpose(single(ROWS, 2048)), WIDE),
    "row sums": (lambda: O.sum(half(ROWS, 4096), 1), WIDE),
    "column maxima": (lambda: O.max(single(ROWS, 4096), 0), WIDE),
    "split sum": (lambda: O.sum(single(1 << 24)), WIDE),
    "gemm": (lambda: half(ROWS, 4096) @ half(4096, 4096), CORES, WIDE),
    "bfloat16 gemm": (lambda: O.matmul(*(O.tensor((1024, 1024), "bfloat16") for _ in "ab")), CORES, WIDE),
    "linear and gelu": (lambda: O.gelu(half(ROWS, 768) @ O.transpose(half(3072, 768)) + half(3072)), CORES, WIDE),
    "gemm of open size": (lambda: half("n", 384) @ half(384, 1536), CORES, WIDE),
    "float32 gemm": (lambda: single(2048, 2048) @ single(2048, 2048), WIDE),
    "int8 gemm": (lambda: O.matmul(*(O.tensor((1024, 1024), "int8") for _ in "ab")), CORES, WIDE),
    "unsigned bytes": (lambda: O.tensor((1024, 1024), "uint8") @ O.tensor((1024, 1024), "int8"), CORES),
    "dequantised bytes": (dequantised_product, CORES),
    "transposed convolution": (lambda: O.conv_transpose(half(8, 64, 64, 128), half(4, 4, 128, 128), 2, 1), CORES),
    "convolution": (lambda: O.relu(O.conv2d(half(32, 56, 56, 64), half(3, 3, 64, 128), 1, 1) + half(128)), CORES, WIDE),
    "attention": (partial(attention, 64), CORES, WIDE),
    "causal attention": (partial(attention, 128, "bfloat16", causal=True), CORES, WIDE),
    "attention of open size": (partial(attention, 32, length="n"), CORES, WIDE),
    "float32 attention": (partial(attention, 32, "float32", 128),),
    "attention's gradient": (with_gradient,),
    "softmax": (lambda: O.softmax(half(ROWS, 4096)), WIDE),
    "softmax of long rows": (lambda: O.softmax(single(64, 128256)), WIDE),
    "layer norm": (lambda: O.layer_norm(half(ROWS, 768), half(768), half(768)), WIDE),
    "RMS norm": (lambda: O.rms_norm(half(ROWS, 4096), half(4096)), WIDE),
    "embedding": (lambda: O.take(half(30000, 384), long("n"), 0), WIDE),
    "running sum": (lambda: O.cumsum(single(ROWS, 4096), 1),),
    "scatter": (lambda: O.scatter_elements(single(ROWS, 64), long(512, 64), single(512, 64), 0, "add"),),
    "segment max": (lambda: segments(None, None, single(1, EDGES, 64), "copy_rhs", "max"), WIDE),
    "SpMM": (lambda: segments(long(EDGES), single("n", 128), single(1, EDGES, 1), "mul", "mean"), WIDE),
    "scatter mean": (partial(scattered, "mean"),),
    "scatter max": (partial(scattered, "max"),),
    "gather": (lambda: apply("gather_rows", [single(1, NODES, 64), long(1, EDGES)], {"pads": True}), WIDE),
    "edge dots": (edge_dots, WIDE),
    "expanded pointers": (lambda: counted("expand_pointers", long(1, NODES), EDGES),),
    "sorted edges": (lambda: counted("sort_edges", long(EDGES), NODES),),
}  # fmt: skip


def kernels_of(build, target, **options):
    with O.graph("case") as builder:
        builder.has_exact_sizes = False
        results = build()
        O.outputs(*(results if isinstance(results, tuple) else [results]))
    hints = {name: 1 << 20 if name in ("nodes", "edges") else 2048 for name in builder.graph.symbols}
    with SizeOptions(hints).applied_to(builder.graph):
        program = lower_for_gpu(builder.graph, {}, GpuOptions(target, **options))
    return list(dict.fromkeys(step.kernel for step in program.steps))


def spilled_bytes(ptx, target, folder):
    from triton.backends.nvidia.compiler import get_ptxas

    (source := folder / "kernel.ptx").write_text(ptx)
    architecture = re.search(r"\.target (\w+)", ptx)[1]
    command = [
        get_ptxas(target.capability).path,
        "-v",
        f"-arch={architecture}",
        source,
        "-o",
        folder / "cubin",
    ]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return int(re.search(r"(\d+) bytes spill stores", report)[1])


@pytest.mark.parametrize("target", [A100, H100, MI300X], ids=lambda target: target.architecture)
@pytest.mark.parametrize("case", CASES)
def test_machine_code(case, target, tmp_path):
    build, *expected = CASES[case]
    compiled = [kernel.compiled(target) for kernel in kernels_of(build, target)]
    assert compiled and all(each.metadata.shared <= target.shared_bytes for each in compiled)
    texts = [each.asm["ptx" if target.is_nvidia else "amdgcn"] for each in compiled]
    product = {"sm_80": r"\bmma\.sync", "sm_90": r"\bwgmma\.mma_async", "gfx942": "v_mfma"}[target.architecture]
    wide = r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg\S* .*, 0x10," if target.is_nvidia else "_load_dwordx4"
    if target.is_nvidia or CORES in expected:  # AMD's matrix cores also do exact float32
        assert bool(re.search(product, "".join(texts))) == (CORES in expected)
    assert WIDE not in expected or re.search(wide, "".join(texts))
    if target.is_nvidia:
        assert [spilled_bytes(text, target, tmp_path) for text in texts] == [0] * len(texts)


@pytest.mark.parametrize("case", ["float32 gemm", "float32 attention"])
def test_float32_uses_tensor_cores_if_that_is_allowed(case):
    (kernel,) = kernels_of(CASES[case][0], H100, allows_tf32=True)
    assert re.search(r"mma\S*tf32", kernel.assembly(H100))


@pytest.mark.parametrize("case", ["pointwise", "gemm", "convolution", "attention", "softmax"])
def test_no_load_of_aligned_halves_is_narrow(case):
    (kernel,) = kernels_of(CASES[case][0], H100)
    assert not re.search(r"ld\.global\.b16", kernel.assembly(H100))


def test_a_misaligned_tensor_gets_narrow_loads():
    (kernel,) = kernels_of(CASES["row sums"][0], H100)
    assert "ld.global.v4" not in kernel.assembly(H100, [False] * len(kernel.parameters))
