"""The layers whose messages are their sources' features, perhaps weighted. Each passes them by one SpMM."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch_geometric import nn

from tilery.arrays.torch_tensors import is_watched
from tilery.interop.pyg import graphs
from tilery.interop.pyg.eligibility import FLOATS, REDUCERS, is_dense, is_edge_list, is_matrix, obstacle
from tilery.interop.pyg.fused import Fused
from tilery.kernels.sparse.graphs import Csr
from tilery.sparse import shortcuts

_cached_graphs: WeakKeyDictionary[Any, tuple[Any, Any, Csr]] = WeakKeyDictionary()
"""For each GCNConv with `cached=True`: what it has cached, the sizes and dtype of its last call, and their graph."""


def _can_fuse(layer: Any, source: Any) -> bool:
    if obstacle(layer, type(layer)) or (not torch.compiler.is_dynamo_compiling() and is_watched()):
        return False
    return is_dense(source) and source.ndim == 2 and source.dtype in FLOATS and layer.node_dim in (0, -2)


def _reduction(layer: Any, edges: Any, source: Any, weights: Any) -> tuple[str, Any] | None:
    """The reducer and the edges' weights, or None for a graph that is not served."""
    reduce = REDUCERS[type(layer.aggr_module)]
    if is_edge_list(edges):
        fits = weights is None or (is_dense(weights) and weights.numel() == edges.shape[1] and not weights.is_complex())
        return (reduce, weights) if fits else None
    if torch.compiler.is_compiling() or not is_matrix(edges) or edges.dense_dim() or edges.dtype != source.dtype:
        return None
    # A matrix is multiplied as `aggr` says, with its own values.
    return (reduce, edges.values()) if layer.fuse and layer.aggr.replace("add", "sum") == reduce else None


def _cached_graph(layer: Any, edges: Any, sizes: tuple[int, int], weights: Any) -> Csr | None:
    """The graph with its weights, if the layer has been told that neither changes."""
    cache = vars(layer).get("_cached_edge_index")
    if cache is None or cache[0] is not edges or weights is None or weights.requires_grad:
        return None
    kept = _cached_graphs.get(layer)
    if kept is None or kept[0] is not cache or kept[1] != (sizes, weights.dtype, layer.flow):
        graph = graphs.weighted_graph(edges, sizes, layer.flow != "source_to_target", weights)
        kept = _cached_graphs[layer] = cache, (sizes, weights.dtype, layer.flow), graph
    return kept[2]


def propagate(layer: Any, edge_index: Any, size: Any = None, **given: Any) -> Any:
    """Named as the method is, since pickle stores a bound method by its function's name."""
    pair = given["x"] if isinstance(given["x"], tuple | list) else (given["x"], given["x"])
    is_reversed = layer.flow != "source_to_target"
    source_side, target_side = (1, 0) if is_reversed else (0, 1)
    source = pair[source_side]
    if not _can_fuse(layer, source) or not (
        reduction := _reduction(layer, edge_index, source, given.get("edge_weight"))
    ):
        return nn.MessagePassing.propagate(layer, edge_index, size, **given)
    known = layer._check_input(edge_index, size)  # An EdgeIndex or a matrix brings its own.
    layer._set_size(known, source_side, source)
    if pair is given["x"] and pair[target_side] is not None and edge_index.layout == torch.strided:
        layer._set_size(known, target_side, pair[target_side])
    sizes = known[source_side], known[source_side] if known[target_side] is None else known[target_side]
    (reduce, weights), op = reduction, "copy_lhs"
    if weights is not None:
        dtype = torch.promote_types(source.dtype, weights.dtype)  # `spmm` itself would promote as NumPy does.
        source, weights, op = source.to(dtype), weights.reshape(-1).to(dtype), "mul"
    elif shortcuts.are_plain(source, edge_index) and (
        (result := shortcuts.pass_messages(edge_index, source, sizes[1], source_side, reduce)) is not None
    ):
        return result
    if (
        shortcuts.are_plain(source, weights)
        and edge_index.is_cpu
        and (reduce in ("sum", "mean") or not torch.is_grad_enabled())
    ):
        if graph := _cached_graph(layer, edge_index, sizes, weights):
            result = shortcuts.product(graph, source, "copy_lhs", reduce, None)
        else:
            graph = graphs.sorted_graph(edge_index, sizes, is_reversed=is_reversed)
            result = shortcuts.product(graph, source, op, reduce, weights)
        if result is not None:
            return result
    return graphs.adjacency(edge_index, sizes, is_reversed).spmm(source, op, reduce, rhs=weights)


# torch_geometric replaces a `propagate` that a class only inherits.
class GCNConv(Fused, nn.GCNConv):  # type: ignore[misc]
    """torch_geometric's `GCNConv`, with fused message passing."""

    propagate = propagate

    def forward(self, x: Any, edge_index: Any, edge_weight: Any = None) -> Any:
        """An unweighted graph is normalised as it is sorted, and so only once, whatever `cached` says."""
        is_unweighted = self.normalize and edge_weight is None and not self.cached and self._cached_edge_index is None
        if not (
            is_unweighted and shortcuts.are_plain(x) and is_edge_list(edge_index) and self._can_normalise(x, edge_index)
        ):
            return super().forward(x, edge_index, edge_weight)
        is_reversed = self.flow != "source_to_target"
        graph = graphs.normalised_graph(edge_index, x.shape[0], is_reversed, self.add_self_loops, x.dtype)
        hidden = self.lin(x).to(x.dtype)
        out = shortcuts.product(graph, hidden, "copy_lhs", "sum", None) if shortcuts.are_plain(hidden) else None
        if out is None:
            return super().forward(x, edge_index, edge_weight)
        return out if self.bias is None else out + self.bias

    def _can_normalise(self, x: Any, edges: Any) -> bool:
        is_sum = _can_fuse(self, x) and type(self.aggr_module) is nn.SumAggregation
        return bool(is_sum and edges.is_cpu and x.dtype in (torch.float32, torch.float64))


class SAGEConv(Fused, nn.SAGEConv):  # type: ignore[misc]
    """torch_geometric's `SAGEConv`, with fused message passing."""

    propagate = propagate


class GINConv(Fused, nn.GINConv):  # type: ignore[misc]
    """torch_geometric's `GINConv`, with fused message passing."""

    propagate = propagate
