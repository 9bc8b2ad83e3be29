"""torch_geometric's layers against Tilery's: one layer's two passes, their memory, whole epochs, and small batches.

Where the graph stays the same, each side may keep it in the form that suits it. torch_geometric gets it sorted by
target, and as the CSR `adj_t` that its manual recommends for speed; a GCN is `cached`. The ratio is against the faster.
"""

import copy
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from rich.table import Table
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from torch_geometric import nn

from benchmarks.graphs import Graph, graphs, heavy_tailed
from benchmarks.report import Call, Contest, compare, console, in_new_process, random, use_threads
from tilery import gnn
from tilery.interop import pyg

LAYERS: dict[str, Callable[..., torch.nn.Module]] = {
    "GCN": lambda inputs, outputs, cached=True: nn.GCNConv(inputs, outputs, cached=cached),
    "GraphSAGE": lambda inputs, outputs, cached=True: nn.SAGEConv(inputs, outputs),
    "GAT": lambda inputs, outputs, cached=True: nn.GATConv(inputs, *_heads(outputs)),
    "GATv2": lambda inputs, outputs, cached=True: nn.GATv2Conv(inputs, *_heads(outputs)),
    "Transformer": lambda inputs, outputs, cached=True: nn.TransformerConv(inputs, *_heads(outputs)),
}
_DENSE_OPERATORS = ("aten::mm", "aten::addmm")
_PEAK = "from benchmarks.graph_layers import print_peak; print_peak({!r}, {!r})"


def _heads(features: int) -> tuple[int, int]:
    """The channels, and the heads."""
    return (8, features // 8) if features % 8 == 0 else (features, 1)


def _features(rows: int, width: int) -> Tensor:
    return torch.from_numpy(random(rows, width))


def _forms(graph: Graph) -> dict[str, Tensor]:
    return {"edge_index": torch.stack([graph.sources, graph.targets]), "adj_t": graph.matrix()}


def _accelerated(model: torch.nn.Module) -> torch.nn.Module:
    pyg.accelerate(fused := copy.deepcopy(model))
    return fused


def _contest(name: str, model: torch.nn.Module, forms: dict[str, Tensor], step: Callable[..., Call]) -> Contest:
    peers = {form: step(copy.deepcopy(model), edges) for form, edges in forms.items()}
    return Contest(name, step(_accelerated(model), forms["edge_index"]), peers, tolerance=1e-3)


def _both_passes(x: Tensor, gradient: Tensor, layer: torch.nn.Module, edges: Tensor) -> Call:
    """It returns the gradient of x."""
    leaves = [x.detach().requires_grad_(), *layer.parameters()]
    return lambda: torch.autograd.grad(layer(leaves[0], edges), leaves, gradient)[0]


def _layer_contests(kind: str) -> Iterator[Contest]:
    for graph, width in itertools.product(graphs("Cora", "PubMed", "1M"), (16, 64)):
        step = partial(_both_passes, _features(graph.nodes, width), _features(graph.nodes, width))
        yield _contest(f"{graph.name} × {width}", LAYERS[kind](width, width), _forms(graph), step)


def layers() -> None:
    for kind in LAYERS:
        compare(f"{kind}, forward and backward", partial(_layer_contests, kind), rounds=5)


def _resident_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def print_peak(what: str, side: str) -> None:
    """In a new process: how far the two passes raise the resident memory, with any sorting of the graph."""

    def prepared(graph: Graph) -> Call:
        if what == "GAT":
            layer, operands = LAYERS["GAT"](64, 64), [_features(graph.nodes, 64) for _ in range(2)]
            return _both_passes(
                *operands, _accelerated(layer) if side == "tilery" else layer, _forms(graph)["edge_index"]
            )
        x, weights = _features(graph.nodes, 128), torch.ones(len(graph.sources), requires_grad=True)
        if side == "tilery":
            return lambda: gnn.spmm(graph.indptr, graph.sources, x, "mul", rhs=weights).backward(x)
        matrix = graph.matrix().requires_grad_()
        return lambda: torch.sparse.mm(matrix, x, "sum").backward(x)

    prepared(heavy_tailed("to compile", 100, 1000))()
    run = prepared(graphs("1M")[0] if what == "GAT" else heavy_tailed("500K", 20_000, 500_000))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = _resident_mib("VmRSS"), time.perf_counter()
    run()
    print(_resident_mib("VmHWM") - before, time.perf_counter() - start)


def memory() -> None:
    table = Table(
        "forward and backward", "Tilery", "peer", title="The peak beyond the inputs, and the time of a first call"
    )
    for what, label in (("GAT", "GAT, 1M × 64"), ("weights", "edge weights' gradient, 500,000 × 128")):
        # With a fixed threshold, glibc returns freed arrays at once, so the peak is that of the live ones.
        found = [
            in_new_process(_PEAK.format(what, side), MALLOC_MMAP_THRESHOLD_="65536") for side in ("tilery", "peer")
        ]
        table.add_row(label, *(f"{peak:.0f} MiB, {seconds:.3f} s" for peak, seconds in found))
    console.print(table)


def _network(kind: str, inputs: int, hidden: int, classes: int, *, cached: bool = True) -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.ModuleList([LAYERS[kind](inputs, hidden, cached), LAYERS[kind](hidden, classes, cached)])


def _training(batch: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]], model: torch.nn.Module, edges: Tensor) -> Call:
    """One step of Adam, on the features, graph and labels that `batch` gives. It returns the logits."""
    (first, second), optimiser = model.children(), torch.optim.Adam(model.parameters(), fused=True)

    def run() -> Tensor:
        x, graph, labels = batch(edges)
        optimiser.zero_grad()
        logits = second(first(x, graph).relu(), graph)
        torch.nn.functional.cross_entropy(logits, labels).backward()
        optimiser.step()
        return logits.detach()

    return run


def _dense_share(step: Call) -> float:
    start = time.perf_counter()
    step()
    seconds = time.perf_counter() - start
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        step()
    return sum(each.cpu_time_total for each in profiler.key_averages() if each.key in _DENSE_OPERATORS) / 1e6 / seconds


def _epoch_contests(graph_name: str) -> Iterator[Contest]:
    for graph in graphs(graph_name):
        sizes = (500, 64, 3) if graph.name == "PubMed" else (64, 16, 8)
        x, labels = _features(graph.nodes, sizes[0]), torch.arange(graph.nodes) % sizes[2]
        step = partial(_training, lambda edges, x=x, labels=labels: (x, edges, labels))
        for kind in ("GCN", "GraphSAGE", "GAT"):
            model, forms = _network(kind, *sizes), _forms(graph)
            (own := step(_accelerated(model), forms["edge_index"]))()
            name = f"{kind}, {graph.name}, {' → '.join(map(str, sizes))}; dense {_dense_share(own):.0%}"
            yield _contest(name, model, forms, step)


def epochs() -> None:
    """On the large graph an epoch of torch_geometric takes up to half a minute, so there is one round."""
    title = "An epoch, and the share of Tilery's that dense products take"
    compare(title, partial(_epoch_contests, "PubMed"), rounds=5)
    compare(title, partial(_epoch_contests, "10M"), rounds=1)


def _batch_contests() -> Iterator[Contest]:
    """Each call gets a new tensor of edges. A matrix would have to be built from it, which is slower."""
    for kind, nodes in itertools.product(("GCN", "GraphSAGE", "GAT"), (20, 100, 1000)):
        pool = [heavy_tailed("batch", nodes + extra, 4 * nodes + extra) for extra in range(16)]
        batches = [(_features(each.nodes, 32), each.edge_index, torch.arange(each.nodes) % 8) for each in pool]

        def step(model: torch.nn.Module, edges: Tensor, batches: list = batches) -> Call:
            upcoming = ((x, graph.clone(), labels) for x, graph, labels in itertools.cycle(batches))
            return _training(lambda _: next(upcoming), model, edges)

        yield _contest(
            f"{kind}, {nodes} nodes", _network(kind, 32, 32, 8, cached=False), {"edge_index": batches[0][1]}, step
        )


def batches() -> None:
    compare("A training step on a new graph", _batch_contests)


def training() -> None:
    layers()
    use_threads(2)
    memory()
    epochs()
    batches()
