"""SDDMM, edge softmax and SpMM with a weight for each head, against plain torch."""

import io

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from tilery import gnn, scatter

EDGES = torch.tensor([[0, 1, 2, 2, 4, 2, 3], [3, 0, 3, 1, 0, 3, 3]])
INDPTR, INDICES = torch.tensor([1, 3, 3, 5, 6]), EDGES[0]
ROWS, IS_COVERED = torch.tensor([0, 0, 0, 2, 2, 3, 0]), torch.tensor([0, 1, 1, 1, 1, 1, 0])[:, None, None]
OPS = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "dot": lambda a, b: (a * b).sum(-1, True),
}


def leaf(*shape, seed=0):
    values = torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return (values + 0.5).requires_grad_()


def check(function, reference, *inputs):
    torch.testing.assert_close(function(*inputs), reference(*inputs))
    in_numpy = function(*(each.detach().numpy() for each in inputs))
    np.testing.assert_allclose(in_numpy, reference(*inputs).detach())
    assert isinstance(in_numpy, np.ndarray)
    assert gradcheck(function, inputs, fast_mode=True, check_batched_grad=True)
    assert gradgradcheck(lambda *given: function(*given) ** 2, inputs, fast_mode=True)


@pytest.fixture(scope="module")
def adjacency():
    return gnn.Adjacency.from_edge_index(EDGES, (5, 4))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.large
def test_sddmm(op, adjacency):
    inputs, apply = (leaf(5, 2, 3), leaf(4, 2, 3, seed=1)), OPS[op]
    check(lambda x, y: adjacency.sddmm(x, y, op), lambda x, y: apply(x[EDGES[0]], y[EDGES[1]]), *inputs)
    check(
        lambda x, y: gnn.sddmm(INDPTR, INDICES, x, y, op), lambda x, y: apply(x[INDICES], y[ROWS]) * IS_COVERED, *inputs
    )


def test_edge_softmax(adjacency):
    def reference(scores, rows, is_covered=1):
        weights = scores.exp() * is_covered
        return weights / scores.new_zeros(4, 2, 1).index_add(0, rows, weights)[rows]

    check(adjacency.edge_softmax, lambda scores: reference(scores, EDGES[1]), leaf(7, 2, 1))
    check(
        lambda scores: gnn.edge_softmax(INDPTR, scores), lambda each: reference(each, ROWS, IS_COVERED), leaf(7, 2, 1)
    )


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("op", "reduce"), [("mul", "sum"), ("mul", "mean"), ("mul", "max"), ("div", "sum"), ("sub", "sum")]
)
def test_a_weight_for_each_head(op, reduce, adjacency):
    def reference(x, weights, rows, kept=slice(None)):
        messages, how = OPS[op](x[INDICES], weights)[kept], "amax" if reduce == "max" else reduce
        return x.new_zeros(4, 2, 3).scatter_reduce(
            0, rows[kept, None, None].expand_as(messages), messages, how, include_self=False
        )

    inputs = leaf(5, 2, 3), leaf(7, 2, 1, seed=1)
    check(lambda x, w: adjacency.spmm(x, op, reduce, rhs=w), lambda x, w: reference(x, w, EDGES[1]), *inputs)
    check(
        lambda x, w: gnn.spmm(INDPTR, INDICES, x, op, reduce, rhs=w),
        lambda x, w: reference(x, w, ROWS, slice(1, 6)),
        *inputs,
    )


@pytest.mark.sample(2)
@pytest.mark.parametrize(("heads", "channels"), [(8, 8), (1, 24), (5, 100), (2, 600), (3, 257)])
@pytest.mark.large
def test_wide_heads_on_a_graph_with_hubs(heads, channels):
    random = np.random.default_rng(heads)
    edges = np.stack([random.integers(0, 300, 9000), np.minimum(random.pareto(0.4, 9000), 1199).astype(int)])
    x, y, weights = (
        random.integers(-3, 4, (count, heads, size)).astype("f4")
        for count, size in ((300, channels), (1200, channels), (9000, 1))
    )
    adjacency, expected = gnn.Adjacency.from_edge_index(edges, (300, 1200)), np.zeros_like(y)
    np.add.at(expected, edges[1], x[edges[0]] * weights)
    np.testing.assert_array_equal(adjacency.spmm(x, "mul", rhs=weights), expected)
    np.testing.assert_array_equal(adjacency.sddmm(x, y), (x[edges[0]] * y[edges[1]]).sum(2, keepdims=True))


def test_no_edges():
    adjacency, x = gnn.Adjacency.from_edge_index(EDGES[:, :0], 3), leaf(3, 2, 3)
    weights = adjacency.edge_softmax(adjacency.sddmm(x, x))
    out = adjacency.spmm(x, "mul", rhs=weights)
    assert weights.shape == (0, 2, 1) and not out.any() and not torch.autograd.grad(out.sum(), x)[0].any()


def test_a_gradient_of_zeros_that_has_no_memory(adjacency):
    x, weights = leaf(5, 2, 3), leaf(7)
    for out in (adjacency.spmm(x, "mul", rhs=weights), adjacency.sddmm(x, x[:4]), scatter.scatter(x, ROWS[:5], 0)):
        assert not torch.autograd.grad(out.sgn().sum(), x)[0].any()


@pytest.mark.large
def test_an_adjacency_of_the_callers_own_arrays():
    indptr, rows, x = torch.tensor([0, 3, 7]), torch.tensor([0, 0, 0, 1, 1, 1, 1]), leaf(5, 3)
    expected = x.new_zeros(2, 3).index_add(0, rows, x[INDICES])
    torch.testing.assert_close(gnn.Adjacency(indptr, INDICES, None, 5).spmm(x), expected)
    shared = torch.tensor([0, 0, 1, 1, 2, 2, 6])  # several edges take the same weight
    assert gradcheck(lambda weights: gnn.Adjacency(indptr, INDICES, shared, 5).spmm(x, "mul", rhs=weights), leaf(7))
    with pytest.raises(IndexError, match="indices has 5 at position 4"):
        gnn.Adjacency(indptr, INDICES + 1, torch.arange(7), 5).spmm(x)


def test_an_adjacency_that_was_used_is_stored_as_plain_tensors(adjacency):
    expected, file = adjacency.spmm(x := leaf(5, 3)), io.BytesIO()
    torch.save(adjacency, file)
    with torch.serialization.safe_globals([gnn.Adjacency]):
        torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())).spmm(x), expected)


def test_under_torch_compile(adjacency):
    def attend(x, y):
        return adjacency.spmm(x, "mul", rhs=adjacency.edge_softmax(adjacency.sddmm(x, y))).sin().sum()

    inputs = leaf(5, 2, 3), leaf(4, 2, 3, seed=1)
    results = [function(*inputs) for function in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True))]
    torch.testing.assert_close(*((each, *torch.autograd.grad(each, inputs)) for each in results))


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda x: gnn.sddmm(INDPTR, INDICES, x, x), "for each of the 4 rows"),
        (lambda x: gnn.sddmm(INDPTR, INDICES + 1, x, x[:4]), "indices has 5 at position 4"),
        (lambda x: gnn.sddmm(INDPTR, INDICES, x.int(), x[:4].int()), "floating point"),
        (lambda x: gnn.sddmm(INDPTR, INDICES, x, x[:4], "max"), "unknown op"),
        (lambda x: gnn.edge_softmax(INDPTR, x), "indptr has 6 at position 4"),
        (lambda x: gnn.spmm(INDPTR, INDICES, x, "mul", rhs=leaf(7, 2)), "needs a last axis of 1"),
    ],
)
def test_mistakes(call, says):
    with pytest.raises(ValueError, match=says):
        call(leaf(5, 2, 3))


def test_pointers_that_change_before_the_backward_pass():
    indptr, x = INDPTR.clone(), leaf(5, 3)
    out = gnn.spmm(indptr, INDICES, x)
    indptr[0] = 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.large
def test_a_result_so_large_that_its_empty_rows_are_not_written(reduce):
    x, rows = -np.ones((2, 64), "f4"), 1 << 17
    out = gnn.Adjacency.from_edge_index(np.array([[0, 1], [5, rows - 1]]), (2, rows)).spmm(x, reduce=reduce)
    assert out.sum(1).nonzero()[0].tolist() == [5, rows - 1] and out.sum() == -128
