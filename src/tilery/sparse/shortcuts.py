"""The usual calls, without the general path's reshaping, which would take longer than a small graph's kernel.

Each function gives None for arguments that it does not serve, the wrong ones among them: the general path then gives
the result or the error. Both launch the same kernels.
"""

import math
import sys
from functools import cache
from typing import Any

import numpy as np

from tilery.arrays.interchange import torch_support
from tilery.kernels.sparse.arrays import element_type, name_of
from tilery.kernels.sparse.graphs import Csr
from tilery.kernels.sparse.segments import REDUCERS
from tilery.kernels.sparse.small_graphs import is_small
from tilery.sparse import launches
from tilery.sparse.adapters import Tensor, torch_view
from tilery.sparse.replays import replay
from tilery.support.dtypes import DTYPES, MAX_ELEMENTS
from tilery.support.forks import import_module

_ARRAYS = (np.ndarray, type(None))


@cache
def _autograd() -> Any:
    return import_module("tilery.sparse.autograd")


@cache
def _are_served(values: Any, *indices: Any) -> bool:
    """Whether kernels take these dtypes, of NumPy or of torch, as they are."""
    name, *of_indices = map(name_of, (values, *indices))
    return name in DTYPES and all(each in ("int32", "int64") for each in of_indices)


def are_plain(values: Any, first: Any = None, second: Any = None, third: Any = None) -> bool:
    """Whether all are NumPy arrays, or all are tensors that kernels may read unseen by torch. The later may be None."""
    torch = sys.modules.get("torch")
    if type(values) is np.ndarray:
        return type(first) in _ARRAYS and type(second) in _ARRAYS and type(third) in _ARRAYS
    if torch is None or values is None or torch.compiler.is_compiling():
        return False
    return torch_support().are_plain(values, first, second, third)  # type: ignore[no-any-return]


def _is_differentiated(values: Any) -> bool:
    return type(values) is not np.ndarray and values.requires_grad and sys.modules["torch"].is_grad_enabled()


def scatter(src: Tensor, index: Tensor, dim: Any, rows: Any, reduce: str) -> Tensor | None:
    """Along the first axis, by an index of one axis."""
    if type(dim) is not int:
        return None
    if dim or (result := replay(launches.scatters, (rows, reduce), src, index)) is None:
        if index is None or not are_plain(src, index) or not _are_served(src.dtype, index.dtype):
            return None
        edges, *features = shape = src.shape or (0,)
        if index.shape != (edges,) or dim not in (0, -len(shape)) or not edges:
            return None
        rows = int(index.max()) + 1 if rows is None else rows
        if type(rows) is not int or not 0 < rows * math.prod(features) <= MAX_ELEMENTS:
            return None
        if reduce != "sum" and _is_differentiated(src):
            return None
        result = launches.scatter(src, index, rows, reduce)
    if not _is_differentiated(src):
        return result
    return _autograd().scatter_sum([result], src, index) if reduce == "sum" else None


def segments(src: Tensor, indptr: Tensor, reduce: str) -> Tensor | None:
    """Along the first axis."""
    if (result := replay(launches.segmentations, reduce, src, indptr)) is not None:
        return None if _is_differentiated(src) else result
    if indptr is None or not are_plain(src, indptr) or not _are_served(src.dtype, indptr.dtype):
        return None
    if indptr.ndim != 1 or not src.ndim or _is_differentiated(src) or indptr.shape[0] < 2 or 0 in src.shape[1:]:
        return None
    return launches.segments(src, indptr, reduce)


def spmm(indptr: Tensor, indices: Tensor, x: Tensor, op: Any, reduce: Any, rhs: Tensor) -> Tensor | None:
    if indptr is None or indices is None or not are_plain(x, indptr, indices, rhs) or not x.ndim:
        return None
    if not _are_served(x.dtype, indptr.dtype, indices.dtype) or indptr.ndim != 1 or indices.ndim != 1:
        return None
    return product(_graph_of(indptr, indices, x), x, op, reduce, rhs)


def _graph_of(indptr: Tensor, indices: Tensor, x: Tensor) -> Csr:
    return Csr(indptr, indices, x.shape[0], indptr.shape[0] - 1, indices.shape[0])


def replayed_spmm(indptr: Tensor, indices: Tensor, x: Tensor, op: Any, reduce: Any) -> Tensor | None:
    """It raises nothing."""
    result = replay(Csr.replays, (op, reduce), x, indptr, indices)
    if result is None or not x.requires_grad:
        return result
    return _with_gradient(result, _graph_of(indptr, indices, x), x, reduce)


def replayed_product(graph: Csr, x: Tensor, op: Any, reduce: Any) -> Tensor | None:
    """Of a sorted graph and an `x` that may be anything."""
    result = replay(graph.replays, (op, reduce), x)
    return _with_gradient(result, graph, x, reduce) if result is not None and x.requires_grad else result


def product(graph: Csr, x: Tensor, op: Any, reduce: Any, rhs: Tensor) -> Tensor | None:
    """Of plain operands. The edges may have a weight, or one for each head."""
    shape = x.shape
    if type(op) is not str or type(reduce) is not str or op != ("copy_lhs" if rhs is None else "mul"):
        return None
    if reduce not in REDUCERS or graph.rows <= 0 or not shape or shape[0] != graph.sources or 0 in shape:
        return None
    if not _are_served(x.dtype) or not (rhs is None or _are_weights(rhs, x, graph.given_edges)):
        return None
    if _is_differentiated(x) or (rhs is not None and _is_differentiated(rhs)):
        return _autograd().product(graph, x, rhs, reduce) if reduce in ("sum", "mean") else None
    return launches.product(graph, x, rhs, reduce)


def _with_gradient(result: Tensor, graph: Csr, x: Tensor, reduce: str) -> Tensor | None:
    if not _is_differentiated(x):
        return result
    return _autograd().as_product([result], graph, x, None, reduce) if reduce in ("sum", "mean") else None


def pass_messages(edge_index: Tensor, x: Tensor, receivers: int, sending_end: int, reduce: str) -> Tensor | None:
    """Of plain tensors, where `x` is a matrix of floats. It serves a graph that is too small to be worth sorting."""
    (senders, width), edges, dtype = x.shape, edge_index.shape[1], element_type(x.dtype)
    if reduce not in ("sum", "mean") or not (senders and receivers and width and edges):
        return None
    if not (is_small(dtype, edges, receivers, width) and is_small(dtype, edges, senders, width)):
        return None
    return _autograd().pass_messages(
        edge_index, x, receivers, (sending_end, 1 - sending_end if reduce == "mean" else -1)
    )


def dots(graph: Csr, x: Tensor, y: Tensor, op: Any) -> Tensor | None:
    """Of plain operands."""
    if type(op) is not str or op != "dot" or y is None or x.dtype != y.dtype or not _are_served(x.dtype):
        return None
    if x.ndim < 2 or tuple(y.shape) != (graph.rows, *x.shape[1:]) or 0 in (*x.shape, graph.rows):
        return None
    if not element_type(x.dtype).is_float:
        return None
    shape = graph.given_edges, *x.shape[1:-1], 1
    if _is_differentiated(x) or _is_differentiated(y):
        return _autograd().dots(graph, x, y, shape)
    result = graph.dots(x, y, shape)
    return result if type(x) is np.ndarray else torch_view(result)


def _are_weights(rhs: Tensor, x: Tensor, edges: int) -> bool:
    shape = tuple(rhs.shape)
    return rhs.dtype == x.dtype and (shape == (edges,) or (x.ndim > 1 and shape == (edges, *x.shape[1:-1], 1)))
