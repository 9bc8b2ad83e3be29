"""Prepares the sparse kernels' operands, and explains a failed check by finding the bad index."""

from functools import cache
from typing import Any

import numpy as np

from tilery.arrays.interchange import as_array
from tilery.support.dtypes import DTYPES, Array, DType
from tilery.support.errors import ArgumentError, KernelBoundsError


def name_of(dtype: Any) -> str:
    """For a dtype of NumPy or of torch. One of the other byte order has a name that no kernel knows."""
    return str(dtype).removeprefix("torch.")


@cache
def element_type(dtype: Any) -> DType:
    """For a dtype of NumPy, in either byte order, or of torch."""
    name = dtype.name if isinstance(dtype, np.dtype) else name_of(dtype)
    if name not in DTYPES:
        raise ArgumentError(f"kernels do not calculate with {dtype}")
    return DTYPES[name]


def as_batches(index: Any) -> Array:
    """An index or pointers, of NumPy or of torch, as [batch, position]."""
    return np.atleast_2d(as_array(index, "an index"))


def check_range(name: str, values: Array, limit: int, *, must_ascend: bool = False) -> None:
    """Raises for the first value that is not from 0 to `limit` - 1, or, with `must_ascend`, is out of order."""
    if not values.size or (not must_ascend and 0 <= values.min() <= values.max() < limit):
        return
    is_outside = (values < 0) | (values >= limit)
    is_wrong = is_outside.copy()
    if must_ascend:
        is_wrong[..., 1:] |= values[..., 1:] < values[..., :-1]
    if is_wrong.any():
        batch, position = place = np.unravel_index(is_wrong.argmax(), values.shape)
        where = f"position {position}" + f" of batch {batch}" * (len(values) > 1)
        legal = f"it must be from 0 to {limit - 1}" if limit else "there is no row that it could name"
        rule = (
            f"out of range: {legal}" if is_outside[place] else f"less than the {values[batch, position - 1]} before it"
        )
        raise KernelBoundsError(f"{name} has {values[place]} at {where}, which is {rule}") from None
