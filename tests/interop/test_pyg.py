"""Where a fused layer could part from torch_geometric's own."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch_geometric import EdgeIndex, nn

from tilery.interop import pyg
from tilery.kernels.sparse.graphs import Csr

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

EDGES = torch.tensor([[0, 1, 2, 2, 4, 5], [3, 0, 3, 1, 0, 3]])
X = torch.randn(6, 3, generator=torch.Generator().manual_seed(0))


def layers(name="SAGEConv", **options):
    fused, stock = (getattr(package, name)(3, 3, **options) for package in (pyg, nn))
    fused.load_state_dict(stock.state_dict())
    return fused, stock


def assert_agree(pair, *arguments):
    torch.testing.assert_close(*(layer(*arguments) for layer in pair))


@pytest.mark.parametrize("alias", [torch.Tensor.numpy, lambda edges: edges.data], ids=["numpy", "data"])
def test_edges_that_change_unseen_by_torch(alias):
    pair, edges = layers("GCNConv"), EDGES.clone()
    assert_agree(pair, X, edges)
    alias(edges)[1, 0] = 5
    assert_agree(pair, X, edges)


def test_unchanged_edges_are_sorted_once_for_inference_and_training(monkeypatch):
    sort, sorts = Csr.sort, []
    monkeypatch.setattr(Csr, "sort", lambda *given, **options: sorts.append(1) or sort(*given, **options))
    many = X.repeat(20_000, 1)  # a small graph is not sorted at all
    pair, edges, x = layers(), EDGES.clone(), many.clone().requires_grad_()
    with torch.inference_mode():
        assert_agree(pair, many, edges)
    torch.testing.assert_close(*(torch.autograd.grad(layer(x, edges).sum(), x) for layer in pair))
    assert_agree(pair, many, edges)
    assert len(sorts) == 2  # the graph and its transposition


@pytest.mark.parametrize(
    "customise",
    [
        lambda layer: setattr(layer, "aggr_module", nn.MaxAggregation()),
        lambda layer: setattr(layer, "aggr_module", nn.SoftmaxAggregation()),
        lambda layer: setattr(layer, "aggr", "max"),
        lambda layer: setattr(layer, "message", lambda x_j: 2 * x_j),
        lambda layer: setattr(layer, "update", lambda inputs: inputs + 1),
        lambda layer: layer.aggr_module.register_forward_hook(lambda module, inputs, output: -output),
    ],
)
def test_replaced_parts(customise):
    pair = layers()
    for layer in pair:
        customise(layer)
    assert_agree(pair, X, EDGES)


def test_a_method_replaced_on_the_stock_class(monkeypatch):
    pair = layers()
    monkeypatch.setattr(nn.SAGEConv, "message", lambda self, x_j: 2 * x_j)
    assert_agree(pair, X, EDGES)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.bool, torch.float16, torch.float64])
@pytest.mark.parametrize("shape", [(6,), (6, 1), (1,)])
def test_edge_weights_promote_as_in_torch(dtype, shape):
    weights = torch.arange(1, shape[0] + 1).reshape(shape).to(dtype)
    assert_agree(layers("GCNConv", normalize=False), X, EDGES, weights)


def test_sizes_come_from_the_same_places():
    pair = layers()
    assert_agree(pair, (X, None), EdgeIndex(EDGES.clone(), sparse_size=(6, 4)))
    assert_agree(pair, (X, None), EDGES, (6, 9))
    for layer in pair:
        with pytest.raises(ValueError, match="but expected size 7"):
            layer(X, EDGES, (7, 6))


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "run",
    [
        lambda layer: make_fx(lambda x, edges: layer(x, edges))(X, EDGES)(X + 1, EDGES.flip(0)),
        lambda layer: torch.func.grad(lambda x: layer(x, EDGES).sin().sum())(X),
        lambda layer: torch.func.jvp(lambda x: layer(x, EDGES), (X,), (X,)),
        lambda layer: torch.compile(layer, backend="aot_eager", fullgraph=True)(X, EDGES),
    ],
    ids=["make_fx", "grad", "jvp", "compile"],
)
def test_transforms(run):
    torch.testing.assert_close(*map(run, layers()))
