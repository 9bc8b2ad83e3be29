"""Trains a two-layer GCN and a GraphSAGE with max aggregation on Cora, with Tilery and with plain torch.

python examples/cora.py            # downloads the data through torch_geometric's Planetoid loader
python examples/cora.py cora.npz   # edge_index, y, train_idx, test_idx, and x or x_bits with num_features
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import platformdirs
import torch
from torch import Tensor, nn

from tilery.gnn import Adjacency

MODELS = ("GCN", "GraphSAGE")
Data = dict[str, Tensor]
Aggregate = Callable[[Tensor], Tensor]


def load(path: Path | None) -> Data:
    if path is None:
        from torch_geometric.datasets import Planetoid

        graph = Planetoid(platformdirs.user_cache_dir("planetoid"), "Cora")[0]
        data = graph.to_dict() | {f"{part}_idx": graph[f"{part}_mask"].nonzero()[:, 0] for part in ("train", "test")}
    else:
        with np.load(path) as file:
            data = {name: torch.tensor(file[name]).long() for name in ("edge_index", "y", "train_idx", "test_idx")}
            x = file["x"] if "x" in file else np.unpackbits(file["x_bits"], 1, int(file["num_features"]))
        data["x"] = torch.tensor(x).float()
    return data | {"x": nn.functional.normalize(data["x"], 1)}


def normalised_sum(edges: Tensor, nodes: int, fused: bool) -> Aggregate:
    edges = torch.cat([edges, torch.arange(nodes).expand(2, -1)], 1)
    weights = edges[1].bincount().float().rsqrt()[edges].prod(0)
    if not fused:
        return lambda x: torch.zeros_like(x).index_add(0, edges[1], x[edges[0]] * weights[:, None])
    adjacency = Adjacency.from_edge_index(edges, nodes)
    return lambda x: adjacency.spmm(x, "mul", rhs=weights)


def maximum(edges: Tensor, nodes: int, fused: bool) -> Aggregate:
    if not fused:
        return lambda x: torch.zeros_like(x).scatter_reduce(
            0, edges[1, :, None].expand(-1, x.shape[1]), x[edges[0]], "amax", include_self=False
        )
    adjacency = Adjacency.from_edge_index(edges, nodes)
    return lambda x: adjacency.spmm(x, reduce="max")


class Layer(nn.Module):
    def __init__(self, model: str, inputs: int, outputs: int, aggregate: Aggregate) -> None:
        super().__init__()
        self.aggregate, self.neighbours = aggregate, nn.Linear(inputs, outputs, bias=False)
        self.own = nn.Linear(inputs, outputs, bias=False) if model == "GraphSAGE" else None
        self.bias = nn.Parameter(torch.zeros(outputs))
        nn.init.xavier_uniform_(self.neighbours.weight)

    def forward(self, x: Tensor) -> Tensor:
        if self.own is None:
            return self.aggregate(self.neighbours(x)) + self.bias
        return self.neighbours(self.aggregate(x)) + self.own(x) + self.bias


def train(data: Data, model: str, fused: bool, epochs: int = 200) -> tuple[list[float], float]:
    """Each epoch's loss, and the accuracy on the test nodes."""
    torch.manual_seed(0)
    x, y, seen, unseen = (data[name] for name in ("x", "y", "train_idx", "test_idx"))
    aggregate = (normalised_sum if model == "GCN" else maximum)(data["edge_index"], len(x), fused)
    first, second = Layer(model, x.shape[1], 16, aggregate), Layer(model, 16, int(y.max()) + 1, aggregate)
    network = nn.Sequential(first, nn.ReLU(), nn.Dropout(0.5), second)
    optimiser, losses = torch.optim.Adam(network.parameters(), lr=0.01, weight_decay=5e-4), []
    for _ in range(epochs):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(network(x)[seen], y[seen])
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses, (network.eval()(x).argmax(1) == y)[unseen].float().mean().item()


def main() -> None:
    data = load(Path(sys.argv[1]) if sys.argv[1:] else None)
    for model in MODELS:
        for name, fused in (("Tilery", True), ("torch", False)):
            train(data, model, fused, 1)  # compiles the kernels
            start = time.perf_counter()
            losses, accuracy = train(data, model, fused)
            seconds, shown = time.perf_counter() - start, " ".join(f"{loss:.4f}" for loss in losses[9::38])
            print(f"{model:9} {name:6}  losses {shown}  accuracy {accuracy:.3f}  {seconds:.1f} s")


if __name__ == "__main__":
    main()
