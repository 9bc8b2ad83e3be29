"""A graph in compressed sparse row (CSR) form, sorted once and used for many SpMMs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilery.gnn.edges import edge_softmax, sddmm
from tilery.gnn.operators import checked_spmm, node_and_edge_features
from tilery.kernels.sparse.graphs import Csr
from tilery.sparse import shapes, shortcuts
from tilery.sparse.adapters import ArrayAdapter, Tensor
from tilery.sparse.dispatch import adapt
from tilery.sparse.reductions import scatter_sum
from tilery.support.dtypes import INT32, Array
from tilery.support.errors import ArgumentError


class Adjacency:
    """Made by `from_edge_index`. Row i has the sources of the edges that point at node i.

    It is a snapshot of the graph, and keeps what it derives from its arrays, so they must not be changed.
    """

    _by_degree: Csr | None = None

    def __init__(self, indptr: Tensor, indices: Tensor, order: Tensor, num_sources: int) -> None:
        self.indptr, self.indices, self.num_sources = indptr, indices, num_sources
        self.order = order
        """For each sorted edge, its position in `edge_index`."""
        self._transpose: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """The internal form is made again, so that a stored graph does not depend on it."""
        return {name: value for name, value in vars(self).items() if name != "_by_degree"}

    @classmethod
    def from_edge_index(cls, edge_index: Tensor, num_nodes: int | tuple[int, int]) -> Adjacency:
        """`edge_index` is [sources, targets], as in torch_geometric. A pair of counts is for a bipartite graph."""
        adapter, (given,) = adapt(edge_index)
        counts = num_nodes if isinstance(num_nodes, tuple | list) else (num_nodes, num_nodes)
        if given.ndim != 2 or given.shape[0] != 2 or len(counts) != 2:
            raise ArgumentError(
                f"needs an edge_index of [2, edges] and one or two counts, got {list(given.shape)} and {num_nodes}"
            )
        sources, targets = (shapes.size_of(adapter, count, "num_nodes") for count in counts)
        ends = shapes.integers(adapter, given, "edge_index")
        adapter.check_range("edge_index", ends[:1], sources)
        indptr, order = adapter.sort_edges(ends[1], targets)
        indices = adapter.gather_rows(ends[0][None, :, None], order[None], False)[0, :, 0]
        indices = adapter.cast(indices, INT32) if sources <= INT32.highest else indices  # half the bytes to read
        return cls(adapter.wrap(indptr), adapter.wrap(indices), adapter.wrap(order), sources)

    def spmm(
        self, x: Tensor = None, op: str = "copy_lhs", reduce: str = "sum", out: Tensor = None, rhs: Tensor = None
    ) -> Tensor:
        """As the function, with `rhs` in the order of `edge_index`. The transposition for gradients is made once."""
        graph = self._by_degree
        if graph and out is None is rhs and (result := shortcuts.replayed_product(graph, x, op, reduce)) is not None:
            return result
        graph = (graph or self._sort_by_degree()) if out is None and shortcuts.are_plain(x, rhs) else None
        if graph and (result := shortcuts.product(graph, x, op, reduce, rhs)) is not None:
            return result
        x, rhs = node_and_edge_features(x, rhs, op)
        if x is not None:
            self._check_sources(x)
        if rhs is not None and op != "copy_lhs":
            rhs = self._in_sorted_order(rhs, "rhs")
        return checked_spmm(self.indptr, self.indices, x, op, reduce, out, rhs, self._transposed)

    def sddmm(self, x: Tensor, y: Tensor, op: str = "dot") -> Tensor:
        """As the function, with the result in the order of `edge_index`."""
        self._check_sources(x)
        graph = (self._by_degree or self._sort_by_degree()) if shortcuts.are_plain(x, y) else None
        if graph and (result := shortcuts.dots(graph, x, y, op)) is not None:
            return result
        return self._in_callers_order(sddmm(self.indptr, self.indices, x, y, op))

    def edge_softmax(self, scores: Tensor) -> Tensor:
        """As the function, with the scores and the result in the order of `edge_index`."""
        return self._in_callers_order(edge_softmax(self.indptr, self._in_sorted_order(scores, "scores")))

    def _check_sources(self, x: Tensor) -> None:
        if (shape := x.shape if hasattr(x, "shape") else np.shape(x))[:1] != (self.num_sources,):
            raise ArgumentError(f"x needs a row for each of the {self.num_sources} sources, got {list(shape)}")

    def _in_sorted_order(self, given: Tensor, name: str) -> Tensor:
        adapter, (values, order) = adapt(given, self.order)
        if values.shape[:1] != order.shape:
            raise ArgumentError(f"{name} needs a row for each of the {order.shape[0]} edges, got {list(values.shape)}")
        flat = values.reshape(1, order.shape[0], math.prod(values.shape[1:]))
        return adapter.wrap(adapter.gather_rows(flat, order[None], False).reshape(values.shape))

    def _in_callers_order(self, values: Tensor) -> Tensor:
        return scatter_sum(values, self.order, 0, dim_size=values.shape[0])

    def _sort_by_degree(self) -> Csr | None:
        """The form that the shortcuts use, for plain arrays that are such as `from_edge_index` makes."""
        if self.order is None or not shortcuts.are_plain(self.indptr, self.indices, self.order):
            return None
        adapter, (ptr, indices, order) = adapt(self.indptr, self.indices, self.order)
        ptr, indices = shapes.vector(adapter, ptr, "indptr"), shapes.vector(adapter, indices, "indices")
        if not len(ptr) or (ptr[0], ptr[-1]) != (0, len(indices)) or not _is_permutation(order, len(indices)):
            return None
        adapter.check_range("indices", indices[None], self.num_sources)
        graph = Csr.sort(indices, adapter.expand_pointers(ptr[None], len(indices))[0], (self.num_sources, len(ptr) - 1))
        graph.edge_ids, graph.order = order.take(graph.order).astype(graph.indices.dtype), None
        self._by_degree = graph
        return graph

    def _transposed(self, adapter: ArrayAdapter) -> Any:
        """The CSC form, for gradients. Under a transform the backward pass makes it: fake tensors must not be kept."""
        if adapter.is_transformed:
            return (None,) * 3
        if self._transpose is None:
            from tilery.sparse.gradients import transposed

            self._transpose = transposed(
                adapter.unwrap(self.indptr)[None], adapter.unwrap(self.indices), self.num_sources
            )
        return self._transpose


def _is_permutation(order: Array, size: int) -> bool:
    if order.shape != (size,) or order.dtype.kind != "i" or (size and not 0 <= order.min() <= order.max() < size):
        return False
    is_taken = np.zeros(size, bool)
    is_taken[order] = True
    return bool(is_taken.all())
