"""Converts between COO, which has a row index for each edge, and CSR, which has a pointer to each row's first edge."""

from typing import Any

from tilery import tile
from tilery.arrays.memory import dense, new_result
from tilery.kernels.sparse.arrays import check_range
from tilery.kernels.sparse.reducers import entry
from tilery.support.dtypes import INT64, Array
from tilery.support.errors import KernelError

_RUN = 8
"""The indices that `expand_kernel` writes with one vector store."""


@tile.jit
def _batch_of(ptr: Any, size: Any) -> Any:
    return tile.global_tensor(ptr + tile.block_idx() * size, [size])


@tile.jit
def expand_kernel(ptrs: Any, indices: Any, rows: int, edges: int) -> None:
    """CSR to COO. It stores whole vectors, and the next row overwrites the excess: that costs less than a branch."""
    ptr, index = _batch_of(ptrs, rows + 1), _batch_of(indices, edges)
    low = 0
    for row in range(-1, rows + 1):
        high = edges if row == rows else entry(ptr, row + 1)
        tile.device_assert((low <= high) & (high <= edges))
        for edge in range(low, max(high, low + 1), _RUN):
            tile.copy_out(tile.full([_RUN], rows if row < 0 else row, INT64), index, [edge])
        low = high


@tile.jit
def compress_kernel(indices: Any, ptrs: Any, rows: int, edges: int) -> None:
    """Sorted COO to CSR. The pointers start as zeros: it writes each row's end, and then fills in the empty rows."""
    ptr, index = _batch_of(ptrs, rows + 1), _batch_of(indices, edges)
    previous = 0
    for edge in range(edges):
        row = entry(index, edge)
        tile.device_assert((previous <= row) & (row < rows))
        tile.copy_out(edge + 1, ptr, [row + 1])
        previous = row
    end = 0
    for row in range(1, rows + 1):
        end = max(end, entry(ptr, row))
        tile.copy_out(end, ptr, [row])


@tile.jit
def sort_kernel(indices: Any, ptrs: Any, orders: Any, rows: int, edges: int) -> None:
    """A stable counting sort: a histogram into pointers that start as zeros, a prefix sum, and a backward placement."""
    ptr, index, order = _batch_of(ptrs, rows + 1), _batch_of(indices, edges), _batch_of(orders, edges)
    for edge in range(edges):
        row = entry(index, edge)
        tile.device_assert((row >= 0) & (row < rows))
        tile.copy_out(entry(ptr, row) + 1, ptr, [row])
    end = 0
    for row in range(rows + 1):
        end += entry(ptr, row)
        tile.copy_out(end, ptr, [row])
    for edge in range(edges - 1, -1, -1):
        row = entry(index, edge)
        place = entry(ptr, row) - 1
        tile.copy_out(place, ptr, [row])
        tile.copy_out(edge, order, [place])


def expand_pointers(ptr: Array, edges: int) -> Array:
    """The row of each edge. An edge that no row covers gets the number of rows."""
    index = new_result((len(ptr), edges), INT64)
    try:
        if len(ptr):
            expand_kernel[len(ptr)](dense(ptr), index, ptr.shape[1] - 1, edges)
    except KernelError:
        check_range("indptr", ptr, edges + 1, must_ascend=True)
        raise
    return index


def compress_indices(index: Array, rows: int) -> Array:
    """The CSR pointers of a sorted index."""
    ptr = new_result((len(index), rows + 1), INT64, zeroed=True)
    try:
        if len(index):
            compress_kernel[len(index)](dense(index), ptr, rows, index.shape[1])
    except KernelError:
        check_range("index", index, rows, must_ascend=True)
        raise
    return ptr


def sort_edges(index: Array, rows: int) -> tuple[Array, Array]:
    """For one batch: the pointers of the index once it is sorted, and the stable order that sorts it."""
    ptr, order = new_result((rows + 1,), INT64, zeroed=True), new_result(index.shape, INT64)
    try:
        sort_kernel[1](dense(index), ptr, order, rows, len(index))
    except KernelError:
        check_range("edge_index", index[None], rows)
        raise
    return ptr, order
