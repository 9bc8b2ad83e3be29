"""Each fused layer against torch_geometric's own: results and all gradients, on awkward graphs in every form."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch_geometric import EdgeIndex, nn
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

import tilery
from tilery.interop import pyg

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*[Ss]parse")

LAYERS = {
    "GCN": lambda: nn.GCNConv(4, 6),
    "cached GCN": lambda: nn.GCNConv(4, 6, cached=True),
    "GCN without loops": lambda: nn.GCNConv(4, 6, add_self_loops=False, improved=True),
    "SAGE": lambda: nn.SAGEConv(4, 6),
    "SAGE max": lambda: nn.SAGEConv(4, 6, "max"),
    "GIN": lambda: nn.GINConv(torch.nn.Linear(4, 6)),
    "GAT": lambda: nn.GATConv(4, 3, 2),
    "GAT with options": lambda: nn.GATConv((4, 4), 3, 2, False, 0.1, add_self_loops=False, residual=True),
    "GATv2": lambda: nn.GATv2Conv(4, 3, 2),
    "GATv2 shared": lambda: nn.GATv2Conv(4, 3, 2, share_weights=True, bias=False),
    "Transformer": lambda: nn.TransformerConv(4, 3, 2, beta=True),
}
WITH_EDGE_FEATURES = [nn.GATConv, nn.GATv2Conv, nn.TransformerConv]


def random(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def edges_of(sources, targets, count):
    """The last node has no edges, node 0 is a hub, and there are self loops and repeated edges."""
    generator = torch.Generator().manual_seed(count)
    edges = torch.stack([torch.randint(each - 1, (count,), generator=generator) for each in (sources, targets)])
    edges[1, ::3] = 0
    return torch.cat([edges, edges[:, :2], torch.tensor([[1, 1], [1, 1]])[:, :count]], 1)


def pair_of(stock):
    """In the fused layer, nothing of torch_geometric's own message passing can run."""
    fused = copy.deepcopy(stock.double())
    assert pyg.accelerate(fused).converted == ("",)
    fused._collect = fused.collect = fused.edge_collect = None
    return fused, stock


def assert_agree(pair, leaves, *arguments):
    results = [layer(*arguments) for layer in pair]
    torch.testing.assert_close(*results)
    gradients = [
        torch.autograd.grad(out.sin().sum(), [*leaves, *layer.parameters()], allow_unused=True, materialize_grads=True)
        for layer, out in zip(pair, results, strict=True)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.sample(5)
@pytest.mark.parametrize("name", LAYERS)
def test_graphs_in_every_form(name):
    for nodes, count in ((9, 20), (9, 0), (1500, 70_000 if name in ("SAGE", "GIN") else 6000)):
        x, edges = random(nodes, 4), edges_of(nodes, nodes, count)
        distinct = edges.unique(dim=1)
        matrix = torch.sparse_coo_tensor(distinct.flip(0), random(distinct.shape[1]).detach().abs(), (nodes, nodes))
        for graph in (edges, EdgeIndex(edges, sparse_size=(nodes, nodes)), *[matrix.to_sparse_csr()] * bool(count)):
            pair = pair_of(LAYERS[name]())
            for _ in range(2):
                assert_agree(pair, [x], x, graph)


@pytest.mark.parametrize("name", [name for name in LAYERS if "GCN" not in name])
def test_bipartite_graphs(name):
    for sources, targets in ((9, 5), (5, 9)):
        x = random(sources, 4), random(targets, 4, seed=1)
        assert_agree(pair_of(LAYERS[name]()), x, x, edges_of(sources, targets, 20))


def test_gat_without_the_targets_features():
    x = random(9, 4)
    assert_agree(pair_of(LAYERS["GAT"]()), [x], (x, None), edges_of(9, 5, 20), None, (9, 5))


@pytest.mark.parametrize("kind", WITH_EDGE_FEATURES)
def test_edge_features(kind):
    x, edges, features = random(9, 4), edges_of(9, 9, 20), random(24, 5)
    assert_agree(pair_of(kind(4, 3, 2, edge_dim=5)), [x, features], x, edges, features)


def test_learned_edge_weights():
    x, edges, weights = random(9, 4), edges_of(9, 9, 20), random(24).exp().detach().requires_grad_()
    assert_agree(pair_of(nn.GCNConv(4, 6)), [x, weights], x, edges, weights)


@pytest.mark.parametrize("kind", WITH_EDGE_FEATURES)
def test_first_and_second_gradients_with_dropout(kind):
    layer, edges = pair_of(kind(4, 3, 2, dropout=0.4))[0], edges_of(5, 5, 8)

    def run(x):
        torch.manual_seed(0)
        return layer(x, edges)

    assert gradcheck(run, random(5, 4), fast_mode=True, check_batched_grad=True)
    assert gradgradcheck(run, random(5, 4), fast_mode=True)


def test_dropout_takes_its_share_and_keeps_the_mean():
    layer = pair_of(nn.GATConv(4, 3, 2, dropout=0.25, bias=False))[0]
    x, no_edges = torch.ones(5000, 4, dtype=torch.float64), torch.empty(2, 0, dtype=torch.int64)
    torch.manual_seed(0)
    first, second, whole = layer(x, no_edges), layer(x, no_edges), layer.eval()(x, no_edges)
    assert (first == 0).double().mean() == pytest.approx(0.25, abs=0.02) and not torch.equal(first, second)
    torch.testing.assert_close(first[first != 0], (whole / 0.75)[first != 0])
    layer.dropout = 1
    assert not layer.train()(x, no_edges).any()


@pytest.mark.sample(1)
@pytest.mark.parametrize(("heads", "channels"), [(8, 8), (1, 7), (3, 100), (20, 1)])
@pytest.mark.parametrize("kind", WITH_EDGE_FEATURES)
def test_float32_at_other_widths_on_any_number_of_threads(kind, heads, channels):
    fused, stock = pair_of(kind(4, channels, heads))
    x, edges, results = random(700, 4), edges_of(700, 700, 3000), []
    before = tilery.get_num_threads()
    for threads in (1, 2):
        tilery.set_num_threads(threads)
        results.append((out := fused.float()(x.float(), edges), *torch.autograd.grad(out.sin().sum(), x)))
    tilery.set_num_threads(before)
    expected = (out := stock(x, edges)).float(), *torch.autograd.grad(out.sin().sum(), x)
    for result in results:
        torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3)


def test_dropout_under_another_default_device():
    layer, x, edges = pyg.GATConv(4, 3, 2, dropout=0.5), random(9, 4).float(), edges_of(9, 9, 20)
    torch.manual_seed(0)
    expected = layer(x, edges)
    torch.manual_seed(0)
    with torch.device("meta"):
        torch.testing.assert_close(layer(x, edges), expected)


@pytest.mark.parametrize("kind", WITH_EDGE_FEATURES)
def test_a_result_that_is_changed_in_place(kind):
    options = {"root_weight": False} if kind is nn.TransformerConv else {"bias": False}
    x, edges = random(9, 4), edges_of(9, 9, 20)
    pair = pair_of(kind(4, 3, 2, **options))
    torch.testing.assert_close(*(torch.autograd.grad(layer(x, edges).relu_().sum(), x) for layer in pair))


@pytest.mark.parametrize("name", ["GCN", "SAGE", "GAT", "GAT with options", "GATv2", "Transformer"])
def test_a_matrix_with_repeated_entries(name):
    x, indptr, indices = random(3, 4), torch.tensor([0, 4, 4, 7]), torch.tensor([1, 2, 1, 0, 0, 0, 1])
    assert_agree(pair_of(LAYERS[name]()), [x], x, torch.sparse_csr_tensor(indptr, indices, x.new_ones(7), (3, 3)))


@pytest.mark.parametrize("name", ["SAGE", "GIN", "GAT", "GATv2", "Transformer"])
def test_an_explainers_mask_applies_and_then_the_layer_is_fused_again(name):
    x, edges, stock = random(9, 4), edges_of(9, 9, 20)[:, :20], LAYERS[name]().double()
    pyg.accelerate(fused := copy.deepcopy(stock))
    mask, expected = random(20), stock(x, edges)
    for layer in (fused, stock):
        set_masks(layer, mask, edges)
    assert_agree((fused, stock), [x, mask], x, edges)
    for layer in (fused, stock):
        clear_masks(layer)
    assert pyg.accelerate(stock).converted == ("",)
    for layer in (pickle.loads(pickle.dumps(fused)), fused, stock):
        layer._collect = layer.collect = layer.edge_collect = None
        torch.testing.assert_close(layer(x, edges), expected)


def test_large_scores_do_not_overflow():
    x = (1e4 * random(9, 4)).detach().requires_grad_()
    pair = pair_of(LAYERS["GAT"]())
    torch.testing.assert_close(*(layer(x, edges_of(9, 9, 20)) for layer in pair))


@pytest.mark.parametrize("name", ["GCN", "SAGE", "GAT"])
def test_a_bad_edge_is_named(name):
    with pytest.raises(IndexError, match="edge_index has 9 at position 1"):
        pair_of(LAYERS[name]())[0](random(9, 4), torch.tensor([[0, 9], [1, 2]]))


@pytest.mark.sample(4)
@pytest.mark.parametrize("name", ["GCN", "SAGE", "GIN", "GAT", "GATv2", "Transformer"])
@pytest.mark.parametrize(
    "run",
    [
        lambda layer, x, edges: torch.func.grad(lambda x: layer(x, edges).sin().sum())(x),
        lambda layer, x, edges: torch.compile(layer, backend="aot_eager")(x, edges),
        lambda layer, x, edges: pickle.loads(pickle.dumps(layer))(x, edges),
        lambda layer, x, edges: torch.autocast("cpu")(layer)(x, edges).float().div(1e4),
        lambda layer, x, edges: torch.autograd.functional.jacobian(lambda x: layer(x, edges), x, vectorize=True),
    ],
    ids=["func", "compile", "pickle", "autocast", "batched gradients"],
)
def test_whatever_torch_geometrics_layer_can_do(name, run):
    stock = LAYERS[name]()
    pyg.accelerate(fused := copy.deepcopy(stock))
    x, edges = random(9, 4).float(), edges_of(9, 9, 20)
    torch.testing.assert_close(run(fused, x, edges), run(stock, x, edges))


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["GCN", "SAGE", "GIN"])
def test_scripting_the_layers_that_torch_geometric_can_script(name):
    pyg.accelerate(fused := LAYERS[name]())
    x, edges = random(9, 4).float(), edges_of(9, 9, 20)
    torch.testing.assert_close(torch.jit.script(fused)(x, edges), fused(x, edges))


@pytest.mark.sweep
def test_in_a_program_that_has_made_none_of_torch_geometrics_own_layers():
    program = """
import torch
from torch.testing import assert_close
from torch_geometric import nn
from tilery.interop import pyg
x, edges = torch.arange(12.0).view(3, 4).sin(), torch.tensor([[0, 1, 2], [1, 1, 0]])
for layer in (pyg.GATConv(4, 3), pyg.GATv2Conv(4, 3), pyg.TransformerConv(4, 3)):
    assert_close(layer(x, edges, return_attention_weights=True)[0], layer(x, edges))
for layer in (pyg.GCNConv(4, 3), pyg.SAGEConv(4, 3)):
    assert_close(torch.jit.script(layer)(x, edges), layer(x, edges))
assert nn.SAGEConv(4, 3)(x, edges).shape == (3, 3)
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", program], check=True)


def test_the_layer_for_scripting_finds_the_arguments_of_its_messages():
    assert list(pyg.SAGEConv(4, 3).__prepare_scriptable__()._get_propagate_signature().param_dict) == ["x"]


@pytest.mark.parametrize("name", ["GCN", "SAGE", "GIN", "GAT", "GATv2", "Transformer"])
def test_a_subclass_has_its_own_say(name):
    x, edges, results = random(9, 4).float(), edges_of(9, 9, 20), []
    for package in (pyg, nn):

        class Doubling(getattr(package, f"{name}Conv")):
            def update(self, inputs):
                return 2 * inputs

        Doubling.__name__ += f"{name}{len(results)}"  # torch_geometric caches what it generates by the class's name
        torch.manual_seed(0)
        layer = Doubling(torch.nn.Linear(4, 3)) if name == "GIN" else Doubling(4, 3)
        results.append(layer(x, edges))
    torch.testing.assert_close(*results)


def test_meta_tensors_and_attention_weights():
    x, edges = random(9, 4).float(), edges_of(9, 9, 20)
    for layer in (pyg.SAGEConv(4, 6), pyg.GATConv(4, 3, 2, add_self_loops=False), pyg.TransformerConv(4, 3, 2)):
        assert layer.to("meta")(x.to("meta"), edges.to("meta")).shape == (9, 6)
    layer = pyg.GATConv(4, 3, 2)
    out, (with_loops, weights) = layer(x, edges, return_attention_weights=True)
    assert weights.shape == (with_loops.shape[1], 2)
    torch.testing.assert_close(out, layer(x, edges))


def test_accelerate_keeps_the_parameters_and_says_what_it_left():
    layers = {
        "first": nn.GATConv(4, 3),
        "other": nn.ChebConv(4, 3, 2),
        "own": type("Own", (nn.GCNConv,), {})(4, 3),
        "lstm": nn.SAGEConv(4, 3, "lstm"),
        "hooked": nn.GCNConv(4, 3),
        "last": pyg.SAGEConv(4, 3),
    }
    layers["hooked"].register_message_forward_hook(print)
    model = torch.nn.ModuleDict(layers)
    parameters, report = list(map(id, model.parameters())), pyg.accelerate(model)
    assert list(map(id, model.parameters())) == parameters and type(layers["first"]) is pyg.GATConv
    assert str(report).splitlines() == [
        "fused: 'first', 'last'",
        "left 'other': there is no fused ChebConv",
        "left 'own': it is a subclass",
        "left 'lstm': its aggregation is not sum or mean or max or min",
        "left 'hooked': it has hooks",
    ]
    with pytest.raises(tilery.ArgumentError, match="needs a torch.nn.Module"):
        pyg.accelerate([model])


def test_a_replaced_linear_layer_of_the_wrong_size():
    layer = pyg.TransformerConv(4, 3, 2)
    layer.lin_value = torch.nn.Linear(4, 2)
    with pytest.raises(ValueError, match=r"the values must be \[9, 2, 3\], got \[3, 2, 3\]"):
        layer(random(9, 4).float(), edges_of(9, 9, 20))


@pytest.mark.parametrize(
    ("aggr", "flow"), [("mean", "source_to_target"), ("mean", "target_to_source"), ("sum", "source_to_target")]
)
def test_a_small_graph_needs_no_sort_for_any_gradient(aggr, flow, monkeypatch):
    monkeypatch.setattr("tilery.kernels.sparse.graphs.Csr.sort", None)
    pair, x, edges = pair_of(nn.SAGEConv(4, 6, aggr, flow=flow)), random(7, 4), edges_of(7, 7, 12)
    assert_agree(pair, [x], x, edges)
    assert gradgradcheck(lambda x: pair[0](x, edges), [x])
    batch = random(3, 7, 6).detach()
    torch.testing.assert_close(
        *(torch.autograd.grad(layer(x, edges), x, batch, is_grads_batched=True) for layer in pair)
    )
