"""torch.compile and the sparse operators on a GPU's code."""

from itertools import pairwise

import pytest
import torch
from helpers.torch_compile import assert_as_eager, modules, strictly  # noqa: F401
from torch import nn

from tilery import gnn, scatter
from tilery.backends.triton.module import GpuModule
from tilery.kernels.sparse.gpu_segments import PIECE
from tilery.sparse import on_gpu

pytestmark = strictly
OPTIONS = {"triton": True}


def test_inference_at_changing_sizes(gpu, modules):  # noqa: F811
    layer = nn.TransformerEncoderLayer(32, 2, 48, 0.0, "gelu", batch_first=True).eval().to(gpu.name)
    calls = [(torch.randn(2, length, 32, device=gpu.name),) for length in (5, 19)]
    with torch.no_grad():
        assert_as_eager(layer, *calls, dynamic=True, options=OPTIONS, tolerance=1e-4)
    assert modules and all(isinstance(module, GpuModule) for module in modules)


def test_training(gpu, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5))
    assert_as_eager(model.to(gpu.name), (torch.randn(4, 3, 6, 6, device=gpu.name),), options=OPTIONS, tolerance=1e-4)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_half_precision_convolution_trains_on_tensor_cores(gpu, modules, stride):  # noqa: F811
    x = torch.randint(-2, 3, (2, 16, 6, 6), device=gpu.name).half().requires_grad_()
    assert_as_eager(nn.Conv2d(16, 16, 3, stride, 1).half().to(gpu.name), (x,), options=OPTIONS, tolerance=2e-2)
    products = [kernel.source for module in modules for kernel in module.kernels if "tl.dot(" in kernel.source]
    assert len(products) == 3 and not any("ieee" in source for source in products)


def test_random_numbers_and_numbers_from_the_host(gpu):
    fast = torch.compile(lambda x, n: nn.functional.dropout(x, 0.5) * n, backend="tilery", options=OPTIONS)
    first, second = (fast(torch.ones(500, device=gpu.name), torch.tensor(3.0)) for _ in range(2))
    assert set(first.tolist()) == {0, 6} and 200 < first.count_nonzero() < 300 and not torch.equal(first, second)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_hubs_are_cut_into_pieces_that_join_in_order(gpu, reduce):
    degrees = torch.tensor([3, 0, 5 * PIECE + 7, PIECE, 1, PIECE + 1, 2 * PIECE, 0, 2])
    indptr = torch.cat([degrees.new_zeros(1), degrees.cumsum(0)])
    messages = torch.randint(-9, 9, (int(indptr[-1]), 5)).float()
    given = indptr[None].to(gpu.name), None, None, messages[None].to(gpu.name)
    values, places = on_gpu.reduce_segments(*given, "copy_rhs", reduce, "zero", reduce in ("max", "min"))
    for row, (start, end) in enumerate(pairwise(indptr)):
        expected = getattr(torch, reduce)(messages[start:end], 0) if end > start else torch.zeros(5)
        if isinstance(expected, tuple):
            assert places[0, row].tolist() == (expected[1] + start).tolist()
        torch.testing.assert_close(values[0, row].cpu(), expected[0] if isinstance(expected, tuple) else expected)


def test_edges_are_sorted_stably_over_several_digits(gpu):
    index = torch.randint(70_000, (700,), generator=torch.Generator().manual_seed(0)) // 97 * 97
    indptr, order = on_gpu.sort_edges(index.to(gpu.name), 70_000)
    assert torch.equal(order.cpu(), index.argsort(stable=True))
    assert torch.equal(indptr.cpu(), torch.searchsorted(index.sort().values, torch.arange(70_001)))


def test_the_public_operators_on_tensors_of_the_device(gpu):
    if gpu.name == "cpu":
        pytest.skip("there is no GPU")
    edges, x = torch.randint(30, (2, 900), device=gpu.name), torch.randn(30, 8, device=gpu.name, requires_grad=True)
    expected = torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])
    (gradient,) = torch.autograd.grad(expected.square().sum(), x)
    for result in (
        scatter.scatter_sum(x[edges[0]], edges[1], 0, dim_size=30),
        gnn.Adjacency.from_edge_index(edges, 30).spmm(x),
    ):
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(torch.autograd.grad(result.square().sum(), x)[0], gradient, rtol=1e-3, atol=1e-2)
