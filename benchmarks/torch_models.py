"""The models that the torch.compile suites run, with random weights. Each maker gives a model and its inputs."""

from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn
from torch_geometric.nn import GCNConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from benchmarks.graphs import heavy_tailed

Example = tuple[nn.Module, tuple[Tensor, ...]]


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


def _tokens(vocabulary: int) -> tuple[Tensor]:
    return (torch.randint(vocabulary, (1, 128)),)


def _classifier(model: nn.Module) -> Example:
    """The batch norms get the statistics of some images, without which a random network's results would vanish."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model.train()(torch.randn(2, 3, 224, 224))
    return _FirstOutput(model), (torch.randn(1, 3, 224, 224),)


INFERENCE: dict[str, Callable[[], Example]] = {
    "BERT-base": lambda: (_FirstOutput(transformers.BertModel(transformers.BertConfig())), _tokens(30_000)),
    "ViT-B/16": lambda: (
        _FirstOutput(transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))),
        (torch.randn(1, 3, 224, 224),),
    ),
    "ResNet-50": lambda: _classifier(
        transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    ),
    "MobileNetV2": lambda: _classifier(
        transformers.MobileNetV2ForImageClassification(
            transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
        )
    ),
    "DistilGPT2": lambda: (
        _FirstOutput(transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))),
        _tokens(50_000),
    ),
}


class _Loss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, labels: Tensor, *inputs: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.model(*inputs).flatten(0, -2), labels.flatten())


def _mlp() -> Example:
    model = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
    return _Loss(model), (torch.randint(10, (256,)), torch.randn(256, 784))


def _transformer() -> Example:
    config = transformers.GPT2Config(
        vocab_size=2048, n_positions=128, n_embd=256, n_layer=4, n_head=4, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0,
        use_cache=False, bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    return _Loss(_FirstOutput(transformers.GPT2LMHeadModel(config))), tuple(torch.randint(2048, (2, 8, 128)))


def _resnet18() -> Example:
    config = transformers.ResNetConfig(
        hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, layer_type="basic", num_labels=100
    )
    model = _FirstOutput(transformers.ResNetForImageClassification(config))
    return _Loss(model), (torch.randint(100, (16,)), torch.randn(16, 3, 112, 112))


class _Gcn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = GCNConv(128, 64, normalize=False), GCNConv(64, 16, normalize=False)

    def forward(self, x: Tensor, edges: Tensor, weights: Tensor) -> Tensor:
        return self.second(self.first(x, edges, weights).relu(), edges, weights)


def _gcn() -> Example:
    """torch_geometric's own layers, on a graph of PubMed's size that is normalised beforehand."""
    graph = heavy_tailed("citations", 20_000, 90_000)
    inputs = torch.randn(graph.nodes, 128), *gcn_norm(graph.edge_index, num_nodes=graph.nodes)
    return _Loss(_Gcn()), (torch.randint(16, (graph.nodes,)), *inputs)


TRAINING: dict[str, Callable[[], Example]] = {
    "MLP": _mlp,
    "Transformer": _transformer,
    "ResNet-18": _resnet18,
    "GCN": _gcn,
}
