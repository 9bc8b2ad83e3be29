"""The operators of ops-gnn: sparse-dense matrix products (SpMM), segment maxima, gathers, and COO to CSR and back."""

import math
from collections.abc import Callable
from typing import Any

from tilery.gnn.errors import named_in_errors
from tilery.kernels.sparse.reducers import stays
from tilery.kernels.sparse.segments import REDUCERS
from tilery.sparse import gathers, shapes, shortcuts
from tilery.sparse.adapters import ArrayAdapter, Tensor
from tilery.sparse.dispatch import adapt
from tilery.support.dtypes import promote
from tilery.support.errors import ArgumentError, KernelBoundsError

_OPS = ("copy_lhs", "copy_rhs", "add", "sub", "mul", "div")


@named_in_errors
def add_sample(src1: Tensor, src2: Tensor) -> Tensor:
    """The elementwise sum, as a new tensor. Integers wrap."""
    adapter, (first, second) = adapt(src1, src2)
    if first.shape != second.shape or adapter.dtype(first) is not adapter.dtype(second):
        raise ArgumentError(
            f"add_sample needs one shape and dtype, got {adapter.dtype(first)}{list(first.shape)} "
            f"and {adapter.dtype(second)}{list(second.shape)}"
        )
    return adapter.wrap(adapter.add(first, second))


@named_in_errors
def segment_max_csr(src: Tensor, indptr: Tensor, optional_out: Tensor = None) -> Tensor:
    """The maximum of each range between pointers; the lowest finite value for an empty one.

    `optional_out` is only read: it counts as one more element of each range.
    """
    adapter, (values, given, floor) = adapt(src, indptr, optional_out)
    split, ptr = shapes.pointers(adapter, values, given)
    has_floor = floor is not None and math.prod(floor.shape) > 0
    if has_floor and (length := split.length_of(adapter, floor, values, "optional_out")) != ptr.shape[1] - 1:
        raise ArgumentError(f"optional_out has {length} rows, but indptr describes {ptr.shape[1] - 1}")
    empty = "identity" if has_floor else "lowest"
    result = split.restored(
        adapter.reduce_segments(ptr, None, None, split.flat(values), "copy_rhs", "max", empty, False)[0]
    )
    if has_floor:
        with adapter.ignoring_float_errors():
            result = adapter.xp.where(stays(floor, result, "max"), floor, result)
    return adapter.wrap(result)


@named_in_errors
def gather_coo(src: Tensor, index: Tensor, out: Tensor = None) -> Tensor:
    """The rows of `src` that the index names, along its last axis."""
    return gathers.gather_coo(src, index, out)


@named_in_errors
def gather_csr(src: Tensor, indptr: Tensor, out: Tensor = None) -> Tensor:
    """Repeats each row of `src` over its range. What no range covers is 0, in an `out` too."""
    return gathers.repeat_rows(src, indptr, out, keeps_uncovered=False)


@named_in_errors
def ind2ptr(ind: Tensor, num_rows: int) -> Tensor:
    """The pointers of an index that ascends, in its dtype."""
    adapter, (given,) = adapt(ind)
    index = shapes.vector(adapter, given, "ind")
    return adapter.wrap(
        adapter.cast(
            adapter.compress_indices(index[None], shapes.size_of(adapter, num_rows, "num_rows"))[0],
            adapter.dtype(index),
        )
    )


@named_in_errors
def ptr2ind(ptr: Tensor, num_edges: int) -> Tensor:
    """Each edge's row, in the dtype of the pointers, which must run from 0 to `num_edges`."""
    adapter, (given,) = adapt(ptr)
    pointers, edges = shapes.vector(adapter, given, "ptr"), shapes.size_of(adapter, num_edges, "num_edges")
    if not pointers.shape[0]:
        raise ArgumentError("ptr needs at least one entry")
    index = adapter.expand_pointers(pointers[None], edges)[0]
    for position, expected in ((0, 0), (pointers.shape[0] - 1, edges)):
        if (actual := int(pointers[position])) != expected:
            raise KernelBoundsError(f"ptr has {actual} at position {position}, but must run from 0 to {edges}")
    return adapter.wrap(adapter.cast(index, adapter.dtype(pointers)))


def spmm(
    indptr: Tensor,
    indices: Tensor,
    x: Tensor = None,
    op: str = "copy_lhs",
    reduce: str = "sum",
    out: Tensor = None,
    rhs: Tensor = None,
) -> Tensor:
    """Reduces op(x[indices], rhs) over the edges of each row. An empty row is 0, and an `out` is overwritten.

    `rhs` has a row for each edge: one number, or features that broadcast with those of `x`, such as [edges, heads, 1]
    for [sources, heads, channels]. For "copy_rhs" it may be given as `x`.
    """
    if out is None is rhs and (result := shortcuts.replayed_spmm(indptr, indices, x, op, reduce)) is not None:
        return result
    return _named_spmm(indptr, indices, x, op, reduce, out, rhs)


@named_in_errors
def bspmm(
    indptr: Tensor,
    indices: Tensor,
    x: Tensor = None,
    op: str = "copy_lhs",
    reduce: str = "sum",
    out: Tensor = None,
    rhs: Tensor = None,
) -> Tensor:
    """ops-gnn's name for `spmm` on features of several axes. Here both take any number."""
    return _spmm(indptr, indices, x, op, reduce, out, rhs)


def _spmm(indptr: Tensor, indices: Tensor, x: Tensor, op: str, reduce: str, out: Tensor, rhs: Tensor) -> Tensor:
    if out is None and (result := shortcuts.spmm(indptr, indices, x, op, reduce, rhs)) is not None:
        return result
    x, rhs = node_and_edge_features(x, rhs, op)
    return checked_spmm(indptr, indices, x, op, reduce, out, rhs, None)


_named_spmm = named_in_errors(_spmm)


def node_and_edge_features(x: Tensor, rhs: Tensor, op: str) -> tuple[Tensor, Tensor]:
    """The lone operand of "copy_rhs" belongs to the edges, under either name."""
    return (None, x) if rhs is None and op == "copy_rhs" else (x, rhs)


def checked_spmm(
    indptr: Tensor,
    indices: Tensor,
    x: Tensor,
    op: str,
    reduce: str,
    out: Tensor,
    rhs: Tensor,
    transposed: Callable[[ArrayAdapter], Any] | None,
) -> Tensor:
    """`spmm`, for callers that may have the transposed graph. `transposed` is asked only if a gradient needs it."""
    shapes.one_of(op, _OPS, "op")
    shapes.one_of(reduce, REDUCERS, "reduce")
    if (x is None and op != "copy_rhs") or (rhs is None and op != "copy_lhs"):
        raise ArgumentError(f"op={op!r} needs {'x' if x is None and op != 'copy_rhs' else 'rhs'}")
    adapter, (left, right, ptr, index, before) = adapt(
        None if op == "copy_rhs" else x, None if op == "copy_lhs" else rhs, indptr, indices, out, needed=0
    )
    ptr, index = shapes.vector(adapter, ptr, "indptr"), shapes.vector(adapter, index, "indices")
    if not ptr.shape[0]:
        raise ArgumentError("indptr needs at least one entry")
    if left is not None and not left.ndim:
        raise ArgumentError("x needs a row for each source, got a single number")
    if right is not None and right.shape[:1] != index.shape:
        raise ArgumentError(
            f"the edge features need a row for each of the {index.shape[0]} edges, got {list(right.shape)}"
        )
    if left is not None and right is not None:
        left, right = _broadcast_operands(adapter, left, right, op)
    features = (right if left is None else left).shape[1:]
    shape, dtype = (ptr.shape[0] - 1, *features), adapter.dtype(right if left is None else left)
    if out is not None and (tuple(before.shape), adapter.dtype(before)) != (shape, dtype):
        raise ArgumentError(f"out must be {dtype}{list(shape)}, got {adapter.dtype(before)}{list(before.shape)}")
    extra = (
        [transposed(adapter)]
        if transposed is not None and reduce in ("sum", "mean") and adapter.needs_gradient(left)
        else []
    )
    left = None if left is None else left.reshape(left.shape[0], math.prod(features))
    right = None if right is None else right.reshape(1, index.shape[0], math.prod(right.shape[1:]))
    result = adapter.reduce_segments(
        ptr[None], None if left is None else index, left, right, op, reduce, "zero", False, *extra
    )[0]
    return adapter.wrap(result.reshape(shape)) if out is None else adapter.fill(out, result.reshape(shape))


def _broadcast_operands(adapter: ArrayAdapter, x: Any, rhs: Any, op: str) -> tuple[Any, Any]:
    """`x` and `rhs` with one dtype, and with the same features unless `rhs` has only one, or one for each head."""
    dtype = promote(adapter.dtype(x), adapter.dtype(rhs))
    if op == "div" and not dtype.is_float:
        raise ArgumentError(f"op='div' needs floats, got {dtype}")
    x, rhs = adapter.cast(x, dtype), adapter.cast(rhs, dtype)
    if x.shape[1:] == rhs.shape[1:] or (math.prod(rhs.shape[1:]) == 1 and rhs.ndim <= x.ndim):
        return x, rhs
    if x.ndim > 2 and tuple(rhs.shape[1:]) == (*x.shape[1:-1], 1) and x.shape[-1]:
        return x, rhs
    rank = max(x.ndim, rhs.ndim)
    x, rhs = (each.reshape(each.shape[0], *[1] * (rank - each.ndim), *each.shape[1:]) for each in (x, rhs))
    pairs = list(zip(x.shape[1:], rhs.shape[1:], strict=True))
    if any(first != second and 1 not in (first, second) for first, second in pairs):
        raise ArgumentError(
            f"the features of x and rhs do not broadcast: {list(x.shape[1:])} and {list(rhs.shape[1:])}"
            + "; a weight for each head needs a last axis of 1" * (tuple(rhs.shape[2:]) == tuple(x.shape[1:-1]))
        )
    features = [second if first == 1 else first for first, second in pairs]
    return adapter.xp.broadcast_to(x, (x.shape[0], *features)), adapter.xp.broadcast_to(rhs, (rhs.shape[0], *features))
