"""Plain loops that say what the scatter and segment operators mean."""

import numpy as np


def reduce_terms(terms, reduce, dtype, floors=False):
    """The value, and the position among the terms of the first extreme."""
    if not len(terms):
        return int(reduce == "mul"), None
    if reduce in ("max", "min"):
        position = int(getattr(np, f"arg{reduce}")(np.array(terms, np.float64)))
        return terms[position], position
    numbers = [int(term) if np.dtype(dtype).kind in "iu" else float(term) for term in terms]
    total = np.prod(numbers) if reduce == "mul" else sum(numbers)
    if reduce != "mean":
        return total, None
    return total // len(terms) if floors and np.dtype(dtype).kind in "iu" else total / len(terms), None


def scatter_loops(src, index, axis, rows, reduce, floors=True):
    """`index` broadcasts to `src`; -1 marks an element that belongs to no group."""
    values, groups = np.moveaxis(src, axis, -1), np.moveaxis(np.broadcast_to(index, src.shape), axis, -1)
    result = np.zeros((*values.shape[:-1], rows))
    arg = np.full(result.shape, src.shape[axis])
    for *line, row in np.ndindex(result.shape):
        members = np.flatnonzero(groups[tuple(line)] == row)
        result[(*line, row)], position = reduce_terms(values[tuple(line)][members], reduce, src.dtype, floors)
        if position is not None:
            arg[(*line, row)] = members[position]
    exact = np.trunc(result).astype(np.int64) if src.dtype.kind in "iu" else result
    return np.moveaxis(exact.astype(src.dtype), -1, axis), np.moveaxis(arg, -1, axis)


def rows_of(indptr, edges):
    index = np.full((*indptr.shape[:-1], edges), -1)
    for *batch, row in np.ndindex((*indptr.shape[:-1], indptr.shape[-1] - 1)):
        index[tuple(batch)][indptr[(*batch, row)] : indptr[(*batch, row + 1)]] = row
    return index


def segment_loops(src, indptr, reduce):
    axis = indptr.ndim - 1
    index = rows_of(indptr, src.shape[axis])
    index = index.reshape(index.shape + (1,) * (src.ndim - indptr.ndim))
    return scatter_loops(src, index, axis, indptr.shape[-1] - 1, reduce, floors=False)
