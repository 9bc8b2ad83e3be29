"""Matrix products. Unless the weights are called constant, every contestant takes them anew in each call."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from ml_dtypes import bfloat16

import tilery
import tilery.op as O
from benchmarks import onnx_runtime
from benchmarks.gemm_schedule import schedule_by_hand
from benchmarks.report import Call, Contest, compare, graph_of, random
from tilery.backends.llvm import Backend

SQUARE = [(size,) * 3 for size in (64, 128, 256, 512, 1024, 2048)]
PRIME = [(127, 127, 127), (251, 251, 251), (509, 509, 509), (1021, 1021, 1021), (509, 1000, 384)]
TRANSFORMER = [
    (128, 768, 768),
    (128, 3072, 768),
    (128, 768, 3072),
    (512, 768, 768),
    (384, 2304, 768),
    (128, 128, 64),
]
SHORT = [(1, 768, 768), (1, 1000, 2048), (1, 4096, 4096), (8, 768, 768), (8, 3072, 768), (8, 1021, 509)]
SHORT += [(16, 1536, 384), (32, 768, 768), (49, 512, 2048), (49, 2048, 512)]
NARROW = [(3136, 64, 576), (768, 1, 768)]
SHAPES = SQUARE + PRIME + TRANSFORMER + SHORT + NARROW


def product(m: int, n: int, k: int, build=tilery.compile) -> Contest:
    a, b, c = random(m, k), random(k, n), random(m, n)
    module = build(graph_of(O.matmul, a, b))
    left, right, out = map(torch.from_numpy, (a, b, c))
    peers = {"torch": partial(torch.mm, left, right, out=out), "OpenBLAS": partial(np.matmul, a, b, out=c)}
    return Contest(f"{m}×{n}×{k}", partial(module, a, b, out=c), peers, 2 * m * n * k)


def default_schedules() -> None:
    compare("GEMM, M×N×K", lambda: (product(*shape) for shape in SHAPES))


def _in_bfloat16(m: int, n: int, k: int, constant: bool) -> Contest:
    left, right = (torch.from_numpy(each).bfloat16() for each in (random(m, k), random(k, n)))
    a, b = (each.view(torch.int16).numpy().view(bfloat16) for each in (left, right))
    inputs = (a,) if constant else (a, b)
    module = tilery.compile(graph_of(lambda a, b=b: O.matmul(a, b), *inputs))
    peers = {"torch": partial(torch.mm, left, right, out=left.new_empty(m, n))}
    if constant:
        packed = torch.ops.mkldnn._reorder_linear_weight(right.T.contiguous(), m)
        peers["oneDNN"] = partial(torch.ops.mkldnn._linear_pointwise.default, left, packed, None, "none", [], "")
    widened = {"tilery": lambda y: y.astype(np.float32)} | dict.fromkeys(peers, torch.Tensor.float)
    own = partial(module, *inputs, out=module(*inputs))
    return Contest(f"{m}×{n}×{k}", own, peers, 2 * m * n * k, to_our_layout=widened, tolerance=2**-7)


def bfloat16_products() -> None:
    shapes = [(256,) * 3, (509,) * 3, (1024,) * 3, *TRANSFORMER[:5], (1, 4096, 4096), (8, 3072, 768), (32, 768, 768)]
    for title, constant in (("both operands inputs", False), ("constant weights", True)):
        compare(f"bfloat16 GEMM, {title}", lambda constant=constant: (_in_bfloat16(*each, constant) for each in shapes))


def _by_hand(graph: tilery.Graph) -> tilery.Module:
    backend = Backend(graph)
    s = backend.get_scheduler()
    schedule_by_hand(s)
    s.parallelize(["j"])
    return backend.get_compiler().compile(s.schedule())


def hand_schedule() -> None:
    def contests() -> Iterator[Contest]:
        contest = product(509, 509, 509, _by_hand)
        yield Contest(contest.name, contest.tilery, {"OpenBLAS": contest.peers["OpenBLAS"]}, contest.operations)

    compare("A hand schedule with a 6×16 tile", contests, [1], rounds=61)


def _layer(m: int, n: int, k: int, constant: bool) -> Contest:
    x, w, bias = random(m, k), random(k, n) / np.float32(k**0.5), random(n)
    inputs = (x,) if constant else (x, w, bias)
    module = tilery.compile(graph_of(lambda x, w=w, bias=bias: O.gelu(O.matmul(x, w) + bias), *inputs))
    left, right, shift = map(torch.from_numpy, (x, w, bias))
    transposed = right.T.contiguous()
    peers = {
        "addmm": lambda: F.gelu(torch.addmm(shift, left, right)),
        "linear": lambda: F.gelu(F.linear(left, transposed, shift)),
        "oneDNN": _fused_by_onednn(left, transposed, shift),
    }
    if constant:  # then the peers pack the weights once, too
        packed = torch.ops.mkl._mkl_reorder_linear_weight(transposed, m)
        model = onnx_runtime.layer("p = MatMul(x, w)  q = Add(p, bias)  y = Gelu(q)", x, w=w, bias=bias)
        peers |= {
            "oneDNN": _fused_by_onednn(left, torch.ops.mkldnn._reorder_linear_weight(transposed, m), shift),
            "MKL": lambda: F.gelu(torch.ops.mkl._mkl_linear.default(left, packed, transposed, shift, m)),
            "ORT": onnx_runtime.bound(model, x),
        }
    return Contest(f"{m}×{n}×{k}", partial(module, *inputs), peers, 2 * m * n * k)


def _fused_by_onednn(x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor) -> Call:
    return partial(torch.ops.mkldnn._linear_pointwise.default, x, weights, bias, "gelu", [], "none")


def fused_layers() -> None:
    shapes = [(128, 3072, 768), (512, 3072, 768), (128, 1536, 384), (16, 1536, 384), (197, 3072, 768)]
    for title, constant in (("constant weights", True), ("weights as inputs", False)):
        compare(
            f"matmul + bias + GELU, {title}",
            lambda constant=constant: (_layer(*shape, constant) for shape in shapes),
        )
