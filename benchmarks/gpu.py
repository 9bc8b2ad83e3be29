"""The GPU back end against torch, on the suites named on the command line, or all of them.

With no GPU the same code runs at tiny sizes in Triton's interpreter. That checks the results, and times nothing.
"""

import importlib.util
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from rich.table import Table
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import BertConfig, BertModel

import tilery
import tilery.op as O
from benchmarks.graphs import heavy_tailed
from benchmarks.report import Call, console, private_tuning_database
from tilery import gnn, scatter
from tilery.codegen.loader.timing import interleave
from tilery.runtime.gpu import cuda, interpreted
from tilery.sparse import on_gpu

torch_scatter = importlib.import_module("torch_scatter") if importlib.util.find_spec("torch_scatter") else None
HAS_GPU = cuda.why_no_gpu() is None
GPU = cuda.gpu_named("cuda") if HAS_GPU else interpreted.gpu_for_host_arrays()
_CALLS, _ROUNDS = 10, 15


@dataclass(frozen=True)
class Contest:
    name: str
    tilery: Call
    peers: Mapping[str, Call]
    tolerance: float = 1e-2
    """Relative to the largest result."""


def _sizes(real: list[Any], tiny: Any) -> list[Any]:
    return real if HAS_GPU else [tiny]


def _random(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    return torch.randn(shape, device=GPU.name).to(dtype)


def _compiled(function: Callable[..., Any], *tensors: torch.Tensor) -> Call:
    with O.graph("benchmark") as builder:
        function(*(O.tensor(tuple(each.shape), str(each.dtype).removeprefix("torch.")) for each in tensors))
    return partial(tilery.compile(builder.graph, backend="triton", device=GPU.name), *tensors)


_PRODUCTS = [(4096, 4096, 4096), (8192, 8192, 8192), (2048, 11008, 4096), (4096, 3072, 768), (1000, 1000, 1000)]


def gemm() -> Iterator[Contest]:
    for m, n, k in _sizes(_PRODUCTS, (40, 48, 64)):
        for dtype in (torch.float16, torch.bfloat16):
            a, b = _random(m, k, dtype=dtype), _random(k, n, dtype=dtype)
            yield Contest(f"{m}×{n}×{k}, {dtype}", _compiled(O.matmul, a, b), {"cuBLAS": partial(torch.mm, a, b)}, 2e-2)


def fused() -> Iterator[Contest]:
    """cuBLASLt's own epilogue is the tanh form, which is within the tolerance."""
    for m, n, k in _sizes(_PRODUCTS, (40, 48, 64)):
        operands = x, weight, bias = _random(m, k), _random(n, k) / k**0.5, _random(n)
        peers = {"linear, gelu": lambda given=operands: F.gelu(F.linear(*given))}
        if HAS_GPU:
            peers["cuBLASLt"] = partial(torch._addmm_activation, bias, x, weight.T, use_gelu=True)
        ours = _compiled(lambda x, weight, bias: O.gelu(x @ O.transpose(weight) + bias), *operands)
        yield Contest(f"{m}×{n}×{k}", ours, peers)


def attention() -> Iterator[Contest]:
    def with_backend(backend: SDPBackend, *operands: torch.Tensor, is_causal: bool) -> torch.Tensor:
        with sdpa_kernel([backend, SDPBackend.MATH], set_priority=True):
            return F.scaled_dot_product_attention(*operands, is_causal=is_causal)

    for shape in _sizes([(8, 12, 512, 64), (4, 16, 2048, 64), (2, 32, 4096, 128)], (1, 2, 40, 16)):
        for causal in (False, True):
            operands = [_random(*shape) for _ in range(3)]
            peers = {
                name: partial(with_backend, backend, *operands, is_causal=causal)
                for name, backend in [("flash", SDPBackend.FLASH_ATTENTION), ("cuDNN", SDPBackend.CUDNN_ATTENTION)]
            }
            yield Contest(
                f"{shape}" + ", causal" * causal, _compiled(partial(O.attention, causal=causal), *operands), peers
            )


def rows() -> Iterator[Contest]:
    for count, width in _sizes([(16384, 768), (8192, 4096), (1024, 32000)], (6, 50)):
        x, weight, bias = _random(count, width), _random(width), _random(width)
        for name, ours, peer in [
            ("softmax", _compiled(O.softmax, x), partial(torch.softmax, x, -1)),
            ("layer norm", _compiled(O.layer_norm, x, weight, bias), partial(F.layer_norm, x, [width], weight, bias)),
            ("RMS norm", _compiled(O.rms_norm, x, weight), partial(F.rms_norm, x, [width], weight, 1e-6)),
        ]:
            yield Contest(f"{name}, {count}×{width}", ours, {"torch": peer})


def sparse() -> Iterator[Contest]:
    """On graphs with hubs. The public functions keep host tensors on the CPU, so the interpreter gets primitives."""
    for nodes, edges, width in _sizes([(170_000, 1_200_000, 128), (230_000, 10_000_000, 32)], (30, 700, 8)):
        graph, name = heavy_tailed("hubs", nodes, edges), f"{nodes:,} nodes, {edges:,} edges, {width} wide"
        indptr, indices = graph.indptr.to(GPU.name), graph.sources.to(GPU.name)
        messages, x = (_random(count, width, dtype=torch.float32).abs() for count in (len(indices), nodes))
        matrix = torch.sparse_csr_tensor(indptr, indices, x.new_ones(len(indices)), (nodes, nodes))
        if HAS_GPU:
            maximum = partial(scatter.segment_csr, messages, indptr, reduce="max")
            product = partial(gnn.spmm, indptr, indices, x)
        else:
            maximum = partial(_primitive, indptr[None], None, None, messages[None], "copy_rhs", "max")
            product = partial(_primitive, indptr[None], indices, x, None, "copy_lhs", "sum")
        peers = {"torch": partial(torch.segment_reduce, messages, "max", offsets=indptr, unsafe=True, initial=0)}
        if torch_scatter is not None:
            peers["torch_scatter"] = partial(torch_scatter.segment_csr, messages, indptr, reduce="max")
        yield Contest(f"segment max, {name}", maximum, peers, 0)
        yield Contest(f"SpMM, {name}", product, {"cuSPARSE": partial(torch.mm, matrix, x)}, 1e-4)


def _primitive(*given: Any) -> torch.Tensor:
    return on_gpu.reduce_segments(*given, "zero", False)[0][0]


def minilm() -> Iterator[Contest]:
    """It has the sizes of all-MiniLM-L6-v2, and random weights."""
    ((width, heads, layers),) = _sizes([(384, 12, 6)], (32, 2, 1))
    sizes = {"intermediate_size": 4 * width, "num_attention_heads": heads, "num_hidden_layers": layers}
    model = BertModel(BertConfig(hidden_size=width, **sizes))
    for dtype, tolerance in _sizes([(torch.float32, 1e-4), (torch.float16, 3e-2)], (torch.float32, 1e-4)):
        model = model.eval().to(GPU.name, dtype)
        fast = torch.compile(model, backend="tilery", dynamic=False, options={"triton": True})
        for length in _sizes([16, 128], 8):
            tokens = torch.randint(100, (1, length), device=GPU.name)
            ours, eager = (lambda run=run, tokens=tokens: run(tokens)[0] for run in (fast, model))
            yield Contest(f"{length} tokens, {dtype}", ours, {"eager": eager}, tolerance)


def _device_seconds(call: Call) -> float:
    """The calls are queued while the GPU idles, so no contestant's Python counts."""
    return GPU.seconds(lambda: [call() for _ in range(_CALLS)]) / _CALLS


def _latency(call: Call) -> float:
    """The host's share counts, as it does for a request that waits for its answer."""
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
        GPU.synchronise()
    return (time.perf_counter() - start) / _CALLS


SUITES = {
    "gemm": (gemm, _device_seconds),
    "fused": (fused, _device_seconds),
    "attention": (attention, _device_seconds),
    "rows": (rows, _device_seconds),
    "sparse": (sparse, _device_seconds),
    "minilm": (minilm, _latency),
}


def _check(contest: Contest) -> None:
    actual = contest.tilery()
    actual = (actual if torch.is_tensor(actual) else GPU.upload(actual)).float()
    for name, peer in contest.peers.items():
        expected = peer().float()
        allowed = contest.tolerance * float(expected.abs().max())
        torch.testing.assert_close(actual, expected, rtol=0, atol=allowed, msg=f"{contest.name} differs from {name}")


def compare(title: str, contests: Iterable[Contest], clock: Callable[[Call], float]) -> None:
    """Prints Tilery's speed over the fastest peer's for each contest; above 1 is a win."""
    table = Table("case", "Tilery ms", "peers ms", "ratio", title=f"{title}, on {GPU.model}")
    for contest in contests:
        _check(contest)
        calls = {"tilery": contest.tilery, **contest.peers}
        if not HAS_GPU:
            table.add_row(contest.name, "checked", "", "")
            continue
        result = interleave({name: partial(clock, call) for name, call in calls.items()}, _ROUNDS)
        ratio = min(result.speedup("tilery", peer) for peer in contest.peers)
        peers = ", ".join(f"{peer} {result.seconds(peer) * 1e3:.4g}" for peer in contest.peers)
        table.add_row(contest.name, f"{result.seconds('tilery') * 1e3:.4g}", peers, f"{ratio:.2f}")
    console.print(table)


def main(names: list[str]) -> None:
    if unknown := [name for name in names if name not in SUITES]:
        sys.exit(f"unknown suite {unknown[0]!r}; the suites are {', '.join(SUITES)}")
    if not HAS_GPU:
        console.print(f"No GPU ({cuda.why_no_gpu()}), so the results are checked at tiny sizes and nothing is timed.")
    torch.manual_seed(0)
    with private_tuning_database(), torch.no_grad():
        for name in names or SUITES:
            contests, clock = SUITES[name]
            compare(name, contests(), clock)


if __name__ == "__main__":
    main(sys.argv[1:])
