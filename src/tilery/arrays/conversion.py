"""Converts arrays, and users' numbers, to an element type."""

from typing import Any

import numpy as np

from tilery import casting
from tilery.arrays.interchange import as_stored_array
from tilery.arrays.memory import aligned_empty, piece_indices
from tilery.arrays.ndarray import Ndarray
from tilery.config import as_integer
from tilery.dtypes import FLOAT64, UINT4X32, Array, DType, as_stored_dtype
from tilery.errors import ArgumentError, brief

_SPARE_BITS = 64 - (FLOAT64.fraction_bits + 1)


def convert(dtype: Any, src: Ndarray) -> Ndarray:
    """A new array, or `src` if it has that dtype.

    Floats round once, to nearest even. Float to integer truncates and saturates, and NaN gives 0. An integer that
    the new integer type cannot hold is an error.
    """
    wanted, values = as_stored_dtype(dtype, "convert"), as_stored_array(src, "convert: src")
    given = as_stored_dtype(values.dtype, "convert")
    if given is wanted:
        return src if isinstance(src, Ndarray) else Ndarray(values)
    if UINT4X32 in (given, wanted):
        raise ArgumentError(f"convert: uint4x32 is opaque bytes, so {given} cannot become {wanted}")
    result = aligned_empty(values.shape, wanted.numpy, "convert")
    for index in piece_indices(values.shape, FLOAT64.size):
        result[index] = _converted(values[index], given, wanted)
    return Ndarray(result)


def _converted(values: Array, given: DType, wanted: DType) -> Array:
    if given.is_integer and wanted.is_integer and values.size:
        for extreme in (int(values.min()), int(values.max())):
            if not wanted.lowest <= extreme <= wanted.highest:
                raise ArgumentError(f"convert: {wanted} cannot hold {extreme}; clip the values first")
    if given.is_integer and wanted.is_narrow_float:
        return casting.convert(_as_odd_float64(values), wanted)
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return casting.convert(values.astype(given.arithmetic.numpy, copy=False), wanted)


def _as_odd_float64(integers: Array) -> Array:
    """What float64 cannot hold leaves a sticky bit, so that a second rounding finds the nearest value."""
    if integers.itemsize < 8:
        return integers.astype(np.float64)
    dropped = integers & ((1 << _SPARE_BITS) - 1)
    sticky = (integers - dropped) | ((dropped != 0).astype(integers.dtype) << _SPARE_BITS)
    return np.where(np.abs(integers.astype(np.float64)) < 2.0**53, integers, sticky).astype(np.float64)


def as_elements(values: list[Any], dtype: DType, what: str) -> Array:
    """Floats round once; a value that an integer type cannot hold exactly is an error."""
    if dtype is UINT4X32:
        return np.frombuffer(b"".join(_opaque_bytes(value, what) for value in values), dtype.numpy)
    numbers = [_number(value, dtype, what) for value in values]
    return casting.convert(np.array(numbers, np.float64), dtype) if dtype.is_float else np.array(numbers, dtype.numpy)


def _number(value: Any, dtype: DType, what: str) -> int | float:
    try:
        if not isinstance(value, str | bytes):
            if dtype.is_float:
                return float(value)
            if dtype.lowest <= int(value) <= dtype.highest and int(value) == value:
                return int(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ArgumentError(f"{what} must be a number that {dtype} can hold, got {brief(value)}")


def _opaque_bytes(value: Any, what: str) -> bytes:
    number = as_integer(value)
    if number is not None and 0 <= number < 1 << UINT4X32.bits:
        return number.to_bytes(UINT4X32.size, "little")
    raw = value.tobytes() if isinstance(value, np.void) else value
    if isinstance(raw, bytes) and len(raw) == UINT4X32.size:
        return raw
    words = [as_integer(word) for word in value] if isinstance(value, tuple | list | np.ndarray) else []
    if len(words) == 4 and all(word is not None and 0 <= word < 1 << 32 for word in words):
        return np.array(words, "<u4").tobytes()
    raise ArgumentError(f"{what} must be 16 bytes, four uint32 or a 128-bit number, got {brief(value)}")
