"""Graphs in the form that the kernels read fastest: CSR whose neighbouring rows have the same number of edges.

With short rows, most of the time would go to mispredicting where each ends. So within each window of rows, they are
stored in order of degree. A row's own edges keep their order, and so does each sum.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from tilery import tile
from tilery.arrays.interchange import as_array
from tilery.kernels.sparse.arrays import as_batches, check_range, element_type
from tilery.kernels.sparse.edge_dots import edge_dots
from tilery.kernels.sparse.pointers import expand_pointers
from tilery.kernels.sparse.reducers import count_up, entry, vector_of
from tilery.kernels.sparse.scatters import gather_sized
from tilery.kernels.sparse.segments import reduce_rows
from tilery.kernels.sparse.small_graphs import is_small, spread_rows
from tilery.support.dtypes import INT32, INT64, Array
from tilery.support.errors import ArgumentError, KernelError
from tilery.tile.launching.warm import WarmLaunch

_WINDOW = 1024
"""The rows that are ordered among themselves. Their results are written close together, in time and in memory."""
_CLASSES = 64
"""Rows with more edges than this stay in their order, since one misprediction means little to them."""


@tile.jit
def _order_by_degree(degrees: Any, row_ids: Any, counters: Any) -> None:
    """A counting sort of each window."""
    for first in range(0, degrees.shape[0], _WINDOW):
        last, start = min(first + _WINDOW, degrees.shape[0]), first
        tile.copy_out(tile.zeros([_CLASSES], counters.dtype), counters, [0])
        for row in range(first, last):
            count_up(counters, min(entry(degrees, row), _CLASSES - 1))
        for degree in range(_CLASSES):
            count = entry(counters, degree)
            tile.copy_out(start, counters, [degree])
            start += count
        for row in range(first, last):
            tile.copy_out(row, row_ids, [count_up(counters, min(entry(degrees, row), _CLASSES - 1))])


@tile.jit
def _sort(
    sources: Any,
    targets: Any,
    degrees: Any,
    scratch: Any,
    ptr: Any,
    row_ids: Any,
    sorted_sources: Any,
    order: Any,
    edges: int,
    source_count: int,
    rows: int,
    loops: int,
    pads: bool,
) -> None:
    """A counting sort of the edges by target. `degrees` starts as zeros, and `loops` is -1 to keep the self loops."""
    sources, targets, capacity = vector_of(sources, edges), vector_of(targets, edges), edges + max(loops, 0)
    degrees, row_ids, ptr = vector_of(degrees, rows), vector_of(row_ids, rows), vector_of(ptr, rows + 1)
    sorted_sources, order = vector_of(sorted_sources, capacity), vector_of(order, capacity)
    for edge in range(edges):
        source, target = entry(sources, edge), entry(targets, edge)
        if not (pads and source == source_count):
            tile.device_assert((source >= 0) & (source < source_count) & (target >= 0) & (target < rows))
            if loops < 0 or source != target:
                count_up(degrees, target)
    for row in range(loops):
        count_up(degrees, row)
    _order_by_degree(degrees, row_ids, vector_of(scratch + rows, _CLASSES))
    cursors, end = vector_of(scratch, rows), 0
    tile.copy_out(0, ptr, [0])
    for position in range(rows):
        row = entry(row_ids, position)
        tile.copy_out(end, cursors, [row])
        end += entry(degrees, row)
        tile.copy_out(end, ptr, [position + 1])
    for edge in range(capacity):
        source, target = (entry(sources, edge), entry(targets, edge)) if edge < edges else (edge - edges, edge - edges)
        if source < source_count and (loops < 0 or source != target or edge >= edges):
            place = count_up(cursors, target)
            tile.copy_out(source, sorted_sources, [place])
            tile.copy_out(edge, order, [place])


@cache
def _sort_for(*dtypes: Any) -> WarmLaunch:
    return WarmLaunch(_sort)


class Csr:
    """A graph's edges, row by row. Each row is a target, and `indices` has the sources.

    Made from a caller's own pointers and indices, which may be plain torch tensors, it is unchecked and in their order.
    """

    row_ids: Array | None = None
    """The row that is stored at each position."""
    edge_ids: Array | None = None
    """Each stored edge's place in the order of the caller, who has `given_edges` of them."""
    order: Array | None = None
    """Each stored edge's place in what was sorted. For a transposition, that is the graph that it came from."""
    weights: Array | None = None
    """A constant factor for each stored edge."""
    replays: dict[Any, Any] = {}  # noqa: RUF012 (graphs of callers' own arrays share it)
    """The launches that callers keep for this graph."""
    _is_mostly_empty = False
    """Whether it is known that most rows have no edges, as in a sampled subgraph."""
    _targets: Array | None = None
    _degrees: Array | None = None
    _transposed: Csr | None = None

    def __init__(self, ptr: Any, indices: Any, sources: int, rows: int, edges: int) -> None:
        self.ptr, self.indices, self.sources, self.rows = ptr, indices, sources, rows
        self.edges = self.given_edges = edges

    @staticmethod
    def sort(
        sources: Any, targets: Any, sizes: tuple[int, int], *, loops: int | None = None, pads: bool = False
    ) -> Csr:
        """Checks and sorts the edges between so many sources and targets.

        With `loops`, the self loops are dropped, and that many nodes get a new one; these count as the caller's last
        edges. With `pads`, an edge is dropped if its source is one past the last.
        """
        (source_count, rows), edges = sizes, sources.shape[0]
        capacity = edges + (loops or 0)
        index = (INT32 if max(capacity, rows, source_count) < INT32.highest else INT64).numpy
        degrees, scratch = np.zeros(rows, index), np.empty(rows + _CLASSES, index)
        ptr, row_ids = np.empty(rows + 1, index), np.empty(rows, index)
        indices, order = np.empty(capacity, index), np.empty(capacity, index)
        try:
            _sort_for(sources.dtype, targets.dtype, index)(
                sources, targets, degrees, scratch, ptr, row_ids, indices, order,
                edges, source_count, rows, -1 if loops is None else loops, pads, 1,
            )  # fmt: skip
        except KernelError:
            check_range("edge_index", as_batches(sources), source_count + pads)
            check_range("edge_index", as_batches(targets), rows)
            raise
        kept = ptr.item(rows)
        graph = Csr(ptr, indices[:kept], source_count, rows, kept)
        graph.row_ids, graph._degrees, graph.given_edges, graph.replays = row_ids, degrees, capacity, {}
        graph.order = graph.edge_ids = order[:kept]
        graph._is_mostly_empty = rows > _WINDOW and 2 * int(np.count_nonzero(degrees)) < rows
        return graph

    @property
    def degrees(self) -> Array:
        """The number of edges of each row."""
        if self._degrees is None:
            self._degrees = np.diff(as_array(self.ptr, "indptr"))
        return self._degrees

    @property
    def targets(self) -> Array:
        """The row of each stored edge. One that no row covers gets the number of rows."""
        if self._targets is None and self.row_ids is None:
            self._targets = expand_pointers(as_batches(self.ptr), self.edges)[0]
        elif self._targets is None:
            self._targets = self.row_ids.repeat(self.ptr[1:] - self.ptr[:-1])  # type: ignore[union-attr]
        return self._targets

    @property
    def transposed(self) -> Csr:
        """The graph with each edge reversed. It is made once."""
        if self._transposed is None:
            graph = Csr.sort(self.targets, self.indices, (self.rows, self.sources), pads=True)
            graph.given_edges = self.given_edges
            graph.edge_ids = graph.order if self.edge_ids is None else self.edge_ids.take(graph.order)  # type: ignore[arg-type]
            graph.weights = None if self.weights is None else self.weights.take(graph.order)  # type: ignore[arg-type]
            self._transposed = graph
        return self._transposed

    def product(self, x: Any, weights: Any, reduce: str) -> Array:
        """Reduces weights × x[indices] over each row. `weights` is None or [edge, head, ...], in the caller's order.

        The result must not be empty.
        """
        (sources, *features), heads = x.shape, 0
        if sources != self.sources:  # the kernel of a sorted graph checks nothing
            raise ArgumentError(f"x needs a row for each of the {self.sources} sources, got {sources}")
        if weights is not None:
            heads = math.prod(weights.shape[1:])
            if self.edge_ids is not None and self.edges:
                sizes = 1, 0, self.given_edges, self.edges, heads
                weights = gather_sized(weights, self.edge_ids, sizes, (self.edges, heads))
        elif self.weights is not None:
            weights, heads = self.weights, 1
        return reduce_rows(
            self.ptr, self.row_ids, self.indices, x, weights,
            (1, 0, self.rows, self.edges, self.sources, math.prod(features), heads),
            ("mul" if heads else "copy_lhs", reduce, "zero"), (self.rows, *features), False, self._is_mostly_empty,
        )[0]  # fmt: skip

    def transposed_sum(self, y: Any, weights: Any) -> Array:
        """The sum that `transposed.product` gives, which for a small graph is made without transposing it."""
        if weights is None and is_small(element_type(y.dtype), self.edges, self.sources, math.prod(y.shape[1:])):
            return spread_rows(self.ptr, self.row_ids, self.indices, y, self.weights, self.sources)
        return self.transposed.product(y, weights, "sum")

    def dots(self, x: Any, y: Any, shape: tuple[int, ...]) -> Array:
        """x[source] · y[row] for each edge and head, in the caller's order and with this shape."""
        x, y, heads = x.reshape(self.sources, -1), y.reshape(self.rows, -1), math.prod(shape[1:])
        return edge_dots(x, self.indices, y, self.targets, heads, self.edge_ids, self.given_edges).reshape(shape)
