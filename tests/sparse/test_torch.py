import runpy
import sys

import numpy as np
import pytest
import torch
from helpers.harness import python
from helpers.paths import ROOT
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import tilery
from tilery import gnn
from tilery import scatter as S

INDEX, INDPTR = torch.tensor([3, 0, 3, 1, 0, 3]), torch.tensor([1, 3, 3, 5])
EDGES = torch.stack([torch.tensor([0, 1, 2, 2, 4, 5]), INDEX])
EXAMPLE = str(ROOT / "examples" / "cora.py")


def leaf(*shape, seed=0):
    values = torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return (values + 0.5).requires_grad_()


def check_gradients(function, *inputs):
    assert gradcheck(function, inputs, check_batched_grad=False)
    assert gradgradcheck(lambda *given: function(*given) ** 2, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "reduce", ["mean", "max", *(pytest.param(each, marks=pytest.mark.large) for each in ("sum", "min"))]
)
def test_gradients_of_reductions(reduce):
    check_gradients(lambda x: S.scatter(x, INDEX, 0, reduce=reduce), leaf(6, 3))
    check_gradients(lambda x: S.scatter(x, torch.stack([INDEX, INDEX.flip(0)], 1), 0, reduce=reduce), leaf(6, 2))
    check_gradients(lambda x: S.segment_coo(x, INDEX.sort()[0], reduce=reduce), leaf(6, 3))
    check_gradients(lambda x: S.segment_csr(x, INDPTR[None], reduce=reduce), leaf(2, 6, 3))
    check_gradients(lambda x, out: S.scatter(x, INDEX, 0, out.clone(), reduce=reduce), leaf(6, 3), leaf(4, 3, seed=1))


@pytest.mark.parametrize(
    "function",
    [S.scatter_softmax, S.scatter_log_softmax, S.scatter_logsumexp, S.scatter_std, S.scatter_mul],
)
def test_gradients_of_composites_and_products(function):
    check_gradients(lambda x: function(x, INDEX, 0), leaf(6, 3))


def test_gradients_of_the_other_operators():
    with_zeros = torch.tensor([0.0, 2, 0, 3, 0, 4], dtype=torch.float64, requires_grad=True)
    check_gradients(lambda x: S.scatter_mul(x, INDEX), with_zeros)
    check_gradients(lambda x: S.gather_csr(x, INDPTR), leaf(3, 3))
    check_gradients(lambda x: S.gather_coo(x, INDEX), leaf(4, 3))
    check_gradients(gnn.add_sample, leaf(3), leaf(3, seed=1))
    check_gradients(lambda x, floor: gnn.segment_max_csr(x, INDPTR, floor), leaf(6, 3), leaf(3, 3, seed=1))


@pytest.mark.sample(3)
@pytest.mark.parametrize("op", ["copy_lhs", "copy_rhs", "add", "sub", "mul", "div"])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_gradients_of_spmm(op, reduce):
    adjacency = gnn.Adjacency.from_edge_index(EDGES, 6)
    check_gradients(lambda x, rhs: adjacency.spmm(x, op, reduce, rhs=rhs), leaf(6, 3), leaf(6, 3, seed=1))
    indices = EDGES[0].int()
    check_gradients(lambda x, rhs: gnn.spmm(INDPTR, indices, x, op, reduce, rhs=rhs), leaf(6, 3), leaf(6, seed=1))


def test_uncovered_data_gets_no_gradient_and_a_tie_sends_it_to_the_first():
    for reduce, expected in (("sum", [0, 1, 1, 1, 1, 0]), ("max", [0, 1, 0, 1, 0, 0])):
        src = torch.ones(6, dtype=torch.float64, requires_grad=True)
        S.segment_csr(src, INDPTR, reduce=reduce).sum().backward()
        assert src.grad.tolist() == expected


def test_torch_compile_and_inference_mode():
    adjacency = gnn.Adjacency.from_edge_index(EDGES, 6)

    def model(x):
        hidden = adjacency.spmm(S.scatter_softmax(x, INDEX, 0, 4), reduce="mean") + gnn.add_sample(x, x)
        return S.segment_csr(hidden, INDPTR, reduce="max").sum() + S.scatter(hidden, INDEX, 0, dim_size=4).sin().sum()

    x = leaf(6, 3)
    expected, actual = model(x), torch.compile(model, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in (actual, expected)))
    with torch.inference_mode():
        torch.testing.assert_close(model(x), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_follows_its_input_and_a_tangent_is_not_dropped():
    x = leaf(6).detach()
    traced = torch.jit.trace(lambda values: S.scatter_sum(values, INDEX), x)
    torch.testing.assert_close(traced(x + 10), x.new_zeros(4).index_add(0, INDEX, x + 10))
    with forward_ad.dual_level(), pytest.raises(tilery.TileryError, match="forward-mode"):
        S.scatter_sum(forward_ad.make_dual(x, x), INDEX)


def test_the_values_decide_the_kind_of_the_result():
    assert isinstance(S.scatter_sum(np.ones(6), INDEX), np.ndarray)
    assert isinstance(S.scatter_sum(torch.ones(6), INDEX.numpy()), torch.Tensor)


@pytest.mark.sweep
def test_forked_data_loader_workers():
    assert python("""
        import torch
        from tilery.scatter import segment_csr
        src, indptr = torch.ones(200_000, 20), torch.arange(0, 200_001, 10)
        def total(_):
            return segment_csr(src, indptr).sum().item()
        loader = torch.utils.data.DataLoader(range(2), num_workers=2, collate_fn=total, multiprocessing_context="fork")
        print(total(0), *loader)
    """).endswith("4000000.0 4000000.0 4000000.0")


@pytest.mark.sweep
def test_torch_geometric_runs_on_the_alias():
    assert python("""
        import tilery.compat
        tilery.compat.install("torch_scatter")
        import torch, torch_geometric
        from torch_geometric import utils
        from torch_geometric.utils._scatter import scatter_argmax
        from torch_scatter.composite import scatter_softmax
        src, index, ptr = torch.tensor([-5.0, -2, -7]), torch.tensor([0, 0, 1]), torch.tensor([0, 2, 3])
        assert utils.segment(src, ptr, "max").tolist() == [-2, -7]
        assert scatter_argmax(src, index).tolist() == [1, 2]
        assert torch.allclose(utils.softmax(src, ptr=ptr), scatter_softmax(src, index))
        print(torch_geometric.typing.WITH_TORCH_SCATTER)
    """).endswith("True")


def test_install_refuses_unknown_and_imported_packages(monkeypatch):
    with pytest.raises(tilery.TileryError, match="expected one or more of"):
        tilery.compat.install("numpy")
    monkeypatch.setitem(sys.modules, "asc2", np)
    with pytest.raises(tilery.TileryError, match="imported already"):
        tilery.compat.install("asc2")


@pytest.mark.parametrize(
    ("name", "options"),
    [("GCNConv", {}), ("SAGEConv", {}), ("SAGEConv", {"aggr": "max", "flow": "target_to_source"}), ("GINConv", {})],
)
def test_fused_layers_equal_torch_geometrics(name, options, monkeypatch):
    from torch_geometric import nn

    from tilery.interop import pyg

    torch.manual_seed(0)
    stock, fused = (
        getattr(package, name)(*([torch.nn.Linear(3, 3)] if name == "GINConv" else [3, 3]), **options).double()
        for package in (nn, pyg)
    )
    fused.load_state_dict(stock.state_dict())
    monkeypatch.setattr(fused, "_collect", None)  # the unfused path would call it
    x, edges = leaf(6, 3), EDGES.clone()
    for _ in range(2):
        results = [layer(x, edges) for layer in (fused, stock)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), x) for each in results))
        edges[1, 0] = 5  # a sort that was kept must not be used again


def test_fused_layers_take_subclasses_of_tensors_as_edges(monkeypatch):
    from torch_geometric import EdgeIndex

    from tilery.interop import pyg

    layer, x = pyg.SAGEConv(3, 3).double(), leaf(6, 3)
    monkeypatch.setattr(layer, "_collect", None)
    for edges in (torch.nn.Parameter(EDGES.clone(), requires_grad=False), EdgeIndex(EDGES.clone())):
        torch.testing.assert_close(layer(x, edges), layer(x, EDGES))


def test_the_example_reads_what_planetoid_gives(monkeypatch):
    from torch_geometric import data, datasets

    masks = {"train_mask": INDEX == 3, "test_mask": INDEX == 0}
    graph = data.Data(torch.ones(6, 4), EDGES, y=INDEX, **masks)
    monkeypatch.setattr(datasets, "Planetoid", lambda root, name: [graph])
    loaded = runpy.run_path(EXAMPLE)["load"](None)
    assert (loaded["train_idx"].tolist(), loaded["test_idx"].tolist()) == ([0, 2, 5], [1, 4])
    assert torch.equal(loaded["x"], torch.full((6, 4), 0.25))


@pytest.mark.sweep
def test_the_training_examples(tmp_path, monkeypatch):
    example = runpy.run_path(EXAMPLE)
    random, labels = np.random.default_rng(0), np.arange(120) % 3
    edges = random.integers(0, 40, (2, 600)) * 3 + random.integers(0, 3, 600)
    features = random.random((120, 24)) < 0.1 + 0.4 * (np.arange(24) % 3 == labels[:, None])
    arrays = {"train_idx": np.arange(30), "test_idx": np.arange(30, 120), "y": labels, "edge_index": edges}
    np.savez(tmp_path / "graph.npz", x_bits=np.packbits(features, 1), num_features=24, **arrays)
    data = example["load"](tmp_path / "graph.npz")
    for model in example["MODELS"]:
        (losses, accuracy), (plain, _) = (example["train"](data, model, fused, 40) for fused in (True, False))
        np.testing.assert_allclose(losses, plain, 1e-3)
        assert accuracy > 0.9
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = runpy.run_path(str(ROOT / "examples" / "cora_gat.py"))
    model = example["GAT"](24, 3)
    assert example["accelerate"](model).converted == ("first", "second")
    assert example["train"](model, data, 60) > 0.9
