"""Whole layers and models, forward and backward, with no operator left to torch."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers.torch_compile import assert_as_eager, compiled, modules, strictly  # noqa: F401
from torch import nn, randint, randn

from tilery import gnn, scatter

pytestmark = strictly


def leaf(*shape):
    return randn(shape, requires_grad=True)


def image_network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.GroupNorm(2, 8), nn.SiLU(), nn.ConvTranspose2d(8, 4, 2, 2),
        nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3),
    )  # fmt: skip


def test_an_image_network():
    assert_as_eager(image_network(), (leaf(2, 3, 13, 12),), (leaf(2, 3, 13, 12),), tolerance=1e-4)


@pytest.mark.sweep
def test_images_of_any_size(modules):  # noqa: F811
    calls = [(leaf(batch, 3, *size),) for batch, size in ((2, (17, 20)), (4, (22, 19)), (5, (32, 33)))]
    assert_as_eager(image_network(), *calls, tolerance=1e-4, dynamic=True)
    assert len(modules) == 2


ATTENTIONS = {
    "plain": (2, 70, 70, {}),
    "causal": (2, 150, 150, {"is_causal": True}),
    "causal with more keys": (2, 20, 90, {"is_causal": True, "scale": 0.3}),
    "shared heads": (1, 9, 130, {"enable_gqa": True}),
    "a query that sees no key": (2, 5, 7, {"attn_mask": torch.ones(5, 7).tril(-1).bool()}),
    "a bias for each sample": (2, 66, 17, {"attn_mask": torch.linspace(-30, 30, 34).view(2, 1, 1, 17)}),
}


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name, modules):  # noqa: F811
    heads, queries, keys, options = ATTENTIONS[name]
    inputs = leaf(2, 2, queries, 24), leaf(2, heads, keys, 24), leaf(2, heads, keys, 24)
    assert_as_eager(lambda *given: F.scaled_dot_product_attention(*given, **options), inputs)
    assert "attention_gradient" in {node.operator.name for node in modules[1].graph.nodes.values()}


@pytest.mark.sample(1)
@pytest.mark.parametrize("masks", [(False, True), (False, False), (True, False), (True, True)])
def test_torchs_fused_encoder_layer(masks):
    layer = nn.TransformerEncoderLayer(
        16, 2, 24, 0, "gelu" if masks[0] else "relu", batch_first=True, norm_first=masks[1]
    )
    given = torch.ones(5, 5).triu(1).bool(), torch.ones(3, 5).triu(3).bool()
    with torch.no_grad():
        assert_as_eager(
            layer.eval(),
            (randn(3, 5, 16), *(each if is_on else None for each, is_on in zip(given, masks, strict=True))),
        )


@pytest.mark.sweep
def test_losses_follow_eager_modes():
    model = nn.Sequential(
        nn.Embedding(20, 16, 0), nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True), nn.Linear(16, 20)
    )
    tokens, losses = randint(20, (4, 9)), []
    for wrap in (compiled, lambda function: function):
        own = copy.deepcopy(model)
        loss = wrap(lambda own=own: F.cross_entropy(own(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:]))
        optimiser = torch.optim.SGD(own.parameters(), 0.1)
        for _ in range(50):
            optimiser.zero_grad()
            (value := loss()).backward()
            optimiser.step()
            losses.append(value.item())
    assert losses[:50] == pytest.approx(losses[50:], rel=1e-3)
    assert losses[49] < losses[0] / 2


class First(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs)[0]


@pytest.mark.sweep
@pytest.mark.parametrize("is_training", [False, True])
def test_llama_at_any_length(is_training, modules):  # noqa: F811
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    calls = [
        (randint(50, shape), (torch.arange(shape[1]) < 6).expand(shape).long()) for shape in ((2, 7), (3, 80), (5, 20))
    ]
    with torch.set_grad_enabled(is_training):
        assert_as_eager(First(transformers.LlamaForCausalLM(config)), *calls, tolerance=1e-4, dynamic=True)
    assert len(modules) == 1 + is_training


@pytest.mark.sweep
@pytest.mark.parametrize("is_training", [False, True])
def test_convnext(is_training):
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[16, 32], depths=[1, 2], layer_scale_init_value=1.0)
    with torch.set_grad_enabled(is_training):
        assert_as_eager(
            First(transformers.ConvNextForImageClassification(config)), (randn(2, 3, 40, 40),), tolerance=2e-4
        )


def graph(nodes, edges):
    targets = randint(nodes - 1, (edges,)).index_fill(
        0, torch.arange(0, edges, 2), 1
    )  # a hub, and a node with no edges
    return randint(nodes, (edges,)), targets.sort().values, gnn.ind2ptr(targets.sort().values, nodes)


GRAPH_CALLS = {
    "scatter": lambda x, w, sources, targets, ptr: scatter.scatter(
        x[sources] * w, sources, 0, dim_size=len(x), reduce="mean"
    ),
    "spmm": lambda x, w, sources, targets, ptr: gnn.spmm(ptr, sources, x, "mul", rhs=w),
    "scatter_max": lambda x, w, sources, targets, ptr: scatter.scatter_max(x[sources] + w, targets, 0, dim_size=len(x))[
        0
    ],
    "spmm max": lambda x, w, sources, targets, ptr: gnn.spmm(ptr, sources, x, "add", "max", rhs=w),
    "segments": lambda x, w, sources, targets, ptr: (
        scatter.segment_coo(w, targets, dim_size=len(x)) + gnn.add_sample(x, x)
    ),
    "softmax": lambda x, w, sources, targets, ptr: gnn.edge_softmax(ptr, gnn.sddmm(ptr, sources, x / 9, x) + w),
}


@pytest.mark.sample(2)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", GRAPH_CALLS)
def test_graph_operators_join_their_neighbours_native_call(name, dynamic, modules):  # noqa: F811
    sizes = [(900, 9000), *[(7, 20)] * dynamic]
    calls = [
        (
            leaf(nodes, 32).double().detach().requires_grad_(),
            leaf(edges, 1).double().detach().requires_grad_(),
            *graph(nodes, edges),
        )
        for nodes, edges in sizes
    ]

    def function(x, *rest):
        torch._dynamo.mark_static(x, 1)
        return GRAPH_CALLS[name](x.tanh(), *rest).sin()

    assert_as_eager(function, *calls, dynamic=dynamic, tolerance=1e-8)
    assert len(modules) == 2


def test_a_bad_edge_is_named():
    function = compiled(lambda x, index: scatter.scatter(x + 1, index, 0, dim_size=3))
    with pytest.raises(IndexError, match="index has 7 at position 1"):
        function(randn(2, 4), torch.tensor([0, 7]))
