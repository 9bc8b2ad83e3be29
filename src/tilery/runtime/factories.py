"""Tensor constructors: `zeros`, `full`, `rand`, `arange` and the like, as a base class of NpuTensor."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import numpy as np
from typing_extensions import Self

from tilery.arrays.conversion import convert
from tilery.arrays.elements import as_elements
from tilery.arrays.ndarray import Ndarray
from tilery.arrays.shapes import Dims, as_dims
from tilery.support.dtypes import BOOL, FLOAT64, INT64, Array, DType, as_stored_dtype
from tilery.support.errors import ArgumentError, brief, choices
from tilery.support.integer_checks import as_integer, whole_number
from tilery.support.keywords import formerly


def as_shape(size: Any, what: str) -> Dims:
    return as_dims(size if isinstance(size, Iterable) else [size], f"{what}: the shape")


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise ImportError("this needs torch, which is not installed; run `pip install torch`") from None
    return torch


class Factories(ABC):
    """Each takes `dtype=` and `device=`. An `out=` tensor is filled; it supplies what is omitted, and must match."""

    __slots__ = ()

    DEVICES: ClassVar[tuple[str, ...]]
    DEFAULT_DEVICE: ClassVar[str]
    DEFAULT_FLOAT_DTYPE: ClassVar[Any] = np.float32
    DEFAULT_INT_DTYPE: ClassVar[Any] = np.int64

    @abstractmethod
    def __init__(self, shape_or_data: Any, dtype: Any = None, device: str | None = None) -> None: ...

    @property
    @abstractmethod
    def shape(self) -> Dims: ...

    @property
    @abstractmethod
    def dtype(self) -> np.dtype[Any]: ...

    @property
    @abstractmethod
    def device(self) -> str: ...

    @abstractmethod
    def to(self, target_device: str) -> Self: ...

    @abstractmethod
    def overwrite(self) -> AbstractContextManager[Array]: ...

    @classmethod
    def checked_device(cls, device: str | None) -> str:
        if device is not None and not (isinstance(device, str) and device in cls.DEVICES):
            raise ArgumentError(f"unknown device {brief(device)}; a {cls.__name__} can be on {choices(cls.DEVICES)}")
        return device or (cls.DEFAULT_DEVICE if cls.DEFAULT_DEVICE in cls.DEVICES else cls.DEVICES[0])

    @classmethod
    @formerly(shape_or_data="data")
    def tensor(cls, shape_or_data: Any, dtype: Any = None, device: str | None = None) -> Self:
        """As the constructor: a tuple is a shape, and anything else is copied."""
        return cls(shape_or_data, dtype, device)

    @classmethod
    @formerly(torch_tensor="tensor")
    def from_torch(cls, torch_tensor: Any, device: str | None = None, dtype: Any = None) -> Self:
        """A copy, bit for bit, of a tensor on any device."""
        if not isinstance(torch_tensor, import_torch().Tensor):
            raise ArgumentError(f"from_torch: expected a torch tensor, got {type(torch_tensor).__name__}")
        return cls(torch_tensor if torch_tensor.is_meta else torch_tensor.cpu(), dtype, device)

    @classmethod
    def zeros(cls, *size: Any, dtype: Any = None, device: str | None = None, out: Self | None = None) -> Self:
        """The size is given as zeros(2, 3) or zeros((2, 3)). The default dtype is float32."""
        shape, element = cls._shape_and_dtype(
            "zeros", _size_argument(size), dtype, device, out, cls.DEFAULT_FLOAT_DTYPE
        )
        return cls(shape, element, device) if out is None else cls.full(shape, 0, out=out)

    @classmethod
    def zeros_like(cls, other: Any, dtype: Any = None, device: str | None = None, out: Self | None = None) -> Self:
        """Zeros with the shape of a tensor or an array. By default they have its dtype, and a tensor's device."""
        if not hasattr(other, "shape") or not hasattr(other, "dtype"):
            raise ArgumentError(f"zeros_like: expected a tensor or an array, got {type(other).__name__}")
        if device is None and out is None and isinstance(other, Factories) and other.device in cls.DEVICES:
            device = other.device
        return cls.zeros(other.shape, dtype=other.dtype if dtype is None else dtype, device=device, out=out)

    @classmethod
    def ones(cls, *size: Any, dtype: Any = None, device: str | None = None, out: Self | None = None) -> Self:
        """As `zeros`, with ones."""
        return cls.full(_size_argument(size), 1, dtype=dtype, device=device, out=out)

    @classmethod
    @formerly(fill_value="value")
    def full(
        cls, size: Any, fill_value: Any, *, dtype: Any = None, device: str | None = None, out: Self | None = None
    ) -> Self:
        """The default dtype is float32, whatever the value."""
        shape, element = cls._shape_and_dtype("full", size, dtype, device, out, cls.DEFAULT_FLOAT_DTYPE)
        value = as_elements([fill_value], element, "full: fill_value")[0]
        return cls._from_values(np.broadcast_to(value, shape), device, out)

    @classmethod
    def rand(
        cls, *size: Any, generator: Any = None, dtype: Any = None, device: str | None = None, out: Self | None = None
    ) -> Self:
        """Uniform in [0, 1). `generator` is NumPy's, or a seed."""
        shape, element = cls._shape_and_dtype("rand", _size_argument(size), dtype, device, out, cls.DEFAULT_FLOAT_DTYPE)
        if not element.is_float:
            raise ArgumentError(f"rand: needs a float dtype, got {element}; use randint")
        steps = 2 << element.fraction_bits  # each is exact in the dtype, so none rounds up to 1
        values = np.asarray(_random(generator).integers(0, steps, shape) / steps)
        return cls._from_values(values.astype(element.numpy), device, out)

    @classmethod
    def randint(
        cls,
        low: int,
        high: int,
        size: Any = None,
        *,
        generator: Any = None,
        dtype: Any = None,
        device: str | None = None,
        out: Self | None = None,
    ) -> Self:
        """Uniform from `low` up to but not including `high`."""
        shape, element = cls._shape_and_dtype("randint", size, dtype, device, out, cls.DEFAULT_INT_DTYPE)
        if not (element.is_float or element.is_integer or element is BOOL):
            raise ArgumentError(f"randint: needs a real dtype, got {element}")
        drawn, exact = INT64 if element.is_float else element, 2 << element.fraction_bits
        least, most = (-exact, exact) if element.is_float else (int(element.lowest), int(element.highest))
        first = whole_number(low, f"randint: low for {element}", least, most)
        stop = whole_number(high, f"randint: high for {element}", first + 1, most + 1)
        values = _random(generator).integers(first, stop, shape, drawn.numpy)
        return cls._from_values(convert(element, Ndarray(values)).numpy(), device, out)

    @classmethod
    def arange(
        cls,
        start: float = 0,
        end: float | None = None,
        step: float = 1,
        shape: Any = None,
        *,
        dtype: Any = None,
        device: str | None = None,
        out: Self | None = None,
    ) -> Self:
        """One argument is the end. With none, it fills a `shape` or an `out` from 0."""
        shape = out.shape if shape is None and isinstance(out, Factories) else shape
        count = None if shape is None else math.prod(as_shape(shape, "arange"))
        bounds = [start, step] if end is None else [start, end, step]
        is_whole = all(as_integer(bound) is not None for bound in bounds)
        numbers = as_elements(bounds, INT64 if is_whole else FLOAT64, "arange: each argument")
        if not step or not np.isfinite(numbers).all():
            raise ArgumentError(f"arange: needs finite numbers and a step other than 0, got {start}, {end}, {step}")
        if end is None and not start and count is not None:
            values = numbers[-1] * np.arange(count)
        else:
            first, stop, stride = ([0] if end is None else []) + numbers.tolist()
            as_shape(max(0, math.ceil((stop - first) / stride)), "arange")
            values = np.arange(first, stop, stride, dtype=numbers.dtype)
        size = values.shape if shape is None else shape
        default = cls.DEFAULT_INT_DTYPE if is_whole else cls.DEFAULT_FLOAT_DTYPE
        dims, element = cls._shape_and_dtype("arange", size, dtype, device, out, default)
        if math.prod(dims) != values.size:
            raise ArgumentError(f"arange: gives {values.size} values, which do not fill the shape {dims}")
        return cls._from_values(convert(element, Ndarray(values.reshape(dims))).numpy(), device, out)

    @classmethod
    def _shape_and_dtype(
        cls, what: str, size: Any, dtype: Any, device: str | None, out: Self | None, default: Any
    ) -> tuple[Dims, DType]:
        cls.checked_device(device)
        if out is None:
            return as_shape(() if size is None else size, what), as_stored_dtype(
                default if dtype is None else dtype, what
            )
        if not isinstance(out, Factories):
            raise ArgumentError(f"{what}: out must be a {cls.__name__}, got {type(out).__name__}")
        shape = out.shape if size is None else as_shape(size, what)
        element = as_stored_dtype(out.dtype if dtype is None else dtype, what)
        if (shape, element.numpy, device or out.device) != (out.shape, out.dtype, out.device):
            raise ArgumentError(
                f"{what}: out is {out.dtype}{list(out.shape)} on {out.device!r}, but the other arguments ask for "
                f"{element}{list(shape)} on {device or out.device!r}"
            )
        return shape, element

    @classmethod
    def _from_values(cls, values: Array, device: str | None, out: Self | None) -> Self:
        if out is None:
            return cls(values, None, device)
        device = out.device
        with out.overwrite() as array:
            array[...] = values
        return out.to(device)


def _size_argument(sizes: tuple[Any, ...]) -> Any:
    """From zeros(), zeros(2, 3) or zeros((2, 3))."""
    return sizes[0] if len(sizes) == 1 else sizes or None


def _random(generator: Any) -> np.random.Generator:
    """Without one, `numpy.random.seed` decides."""
    try:
        return np.random.default_rng(np.random.randint(1 << 62) if generator is None else generator)
    except (TypeError, ValueError):
        raise ArgumentError(f"generator must be a numpy.random.Generator or a seed, got {brief(generator)}") from None
