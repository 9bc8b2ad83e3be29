"""The launches that the shortcuts and their gradients share. Operands are plain and fit, and none is differentiated."""

import math
from typing import Any

from tilery.kernels.sparse.graphs import Csr
from tilery.kernels.sparse.scatters import gather_sized, scatter_sized
from tilery.kernels.sparse.segments import reduce_rows
from tilery.sparse.adapters import Tensor
from tilery.sparse.replays import Replays, computed

scatters: Replays = {}
segmentations: Replays = {}
gathers: Replays = {}


def scatter(src: Tensor, index: Tensor, rows: int, reduce: str) -> Tensor:
    def compute() -> Any:
        edges, *features = src.shape
        return scatter_sized(src, index, (1, 0, rows, edges, math.prod(features)), reduce, "zero", (rows, *features))[0]

    return computed(scatters, (rows, reduce), (src, index), compute)


def segments(src: Tensor, indptr: Tensor, reduce: str) -> Tensor:
    def compute() -> Any:
        (edges, *features), rows = src.shape, indptr.shape[0] - 1
        sizes = 1, 0, rows, edges, 0, math.prod(features), math.prod(features)
        return reduce_rows(indptr, None, None, None, src, sizes, ("copy_rhs", reduce, "zero"), (rows, *features))[0]

    return computed(segmentations, reduce, (src, indptr), compute)


def gather(src: Tensor, index: Tensor) -> Tensor:
    def compute() -> Any:
        (rows, *features), edges = src.shape, index.shape[0]
        return gather_sized(src, index, (1, 0, rows, edges, math.prod(features)), (edges, *features))

    return computed(gathers, None, (src, index), compute)


def product(graph: Csr, x: Tensor, weights: Tensor, reduce: str) -> Tensor:
    options = "copy_lhs" if weights is None else "mul", reduce
    return computed(graph.replays, options, _operands(graph, x, weights), lambda: graph.product(x, weights, reduce))


def transposed_sum(graph: Csr, y: Tensor, weights: Tensor) -> Tensor:
    options = graph.sources, weights is None
    return computed(graph.replays, options, _operands(graph, y, weights), lambda: graph.transposed_sum(y, weights))


def _operands(graph: Csr, x: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    operands = (x, graph.ptr, graph.indices) if graph.row_ids is None else (x,)
    return operands if weights is None else (*operands, weights)
