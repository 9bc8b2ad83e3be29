"""torch_geometric's layers with their message passing as one fused `spmm`. Parameters and results are the same."""

import weakref
from typing import Any

import torch
from torch_geometric import nn

from tilery.gnn import Adjacency

__all__ = ["GCNConv", "SAGEConv", "GINConv"]

_REDUCERS = {"add": "sum", "sum": "sum", "mean": "mean", "max": "max", "min": "min"}
_sorted: dict[int, tuple[Any, Adjacency]] = {}
"""By the id of a live edge_index, so that layers and epochs share one sort."""


def _adjacency(edge_index: Any, sizes: tuple[int, int], flow: str) -> Adjacency:
    def made() -> Adjacency:
        plain = edge_index.as_tensor() if hasattr(edge_index, "as_tensor") else edge_index  # an EdgeIndex has it
        return Adjacency.from_edge_index(plain if flow == "source_to_target" else plain.flip(0), sizes)

    if torch.compiler.is_compiling() or edge_index.is_inference() or torch.is_inference_mode_enabled():
        return made()  # such a tensor does not count its changes
    state = edge_index._version, sizes, flow
    if id(edge_index) not in _sorted:
        weakref.finalize(edge_index, _sorted.pop, id(edge_index), None)
    elif (found := _sorted[id(edge_index)])[0] == state:
        return found[1]
    _sorted[id(edge_index)] = state, made()
    return _sorted[id(edge_index)][1]


def _propagate(layer: Any, edge_index: Any, size: Any = None, **given: Any) -> Any:
    """What `spmm` cannot do, or a subclass or a hook would notice, goes the usual way."""
    pair = given["x"] if isinstance(given["x"], tuple | list) else (given["x"], given["x"])
    source, target = pair if layer.flow == "source_to_target" else reversed(pair)
    is_plain = (
        type(layer) in (GCNConv, SAGEConv, GINConv)
        and isinstance(layer.aggr, str)
        and layer.aggr in _REDUCERS
        and isinstance(edge_index, torch.Tensor)
        and edge_index.layout == torch.strided
        and source is not None
        and source.ndim == 2
        and layer.node_dim in (0, -2)
        and not source.is_cuda
        and not layer.explain
        and not any(
            hooks for name, hooks in vars(layer).items() if name.startswith(("_propagate_", "_message_", "_aggregate_"))
        )
    )
    if not is_plain:
        return nn.MessagePassing.propagate(layer, edge_index, size, **given)
    declared = size and size[layer.flow == "source_to_target"]
    targets = declared if declared is not None else len(source if target is None else target)
    weights = given.get("edge_weight")
    adjacency = _adjacency(edge_index, (len(source), targets), layer.flow)
    return adjacency.spmm(source, "copy_lhs" if weights is None else "mul", _REDUCERS[layer.aggr], rhs=weights)


# torch_geometric replaces a `propagate` that a class only inherits.
class GCNConv(nn.GCNConv):  # type: ignore[misc]
    """torch_geometric's `GCNConv`, with fused message passing."""

    propagate = _propagate


class SAGEConv(nn.SAGEConv):  # type: ignore[misc]
    """torch_geometric's `SAGEConv`, with fused message passing."""

    propagate = _propagate


class GINConv(nn.GINConv):  # type: ignore[misc]
    """torch_geometric's `GINConv`, with fused message passing."""

    propagate = _propagate
