"""Tensors that live on the host and the NPU, and move only what they must."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

import numpy as np
from typing_extensions import Self

from tilery.arrays.conversion import convert
from tilery.arrays.elements import as_elements
from tilery.arrays.interchange import as_stored_array
from tilery.arrays.memory import aligned_empty
from tilery.arrays.ndarray import Ndarray
from tilery.arrays.shapes import Dims
from tilery.runtime.coherence import COHERENCE_GRANULE, Region, Storage
from tilery.runtime.factories import Factories, as_shape, import_torch
from tilery.runtime.transport import EmulatedTransport, Transport
from tilery.support.dtypes import UINT8, UINT32, Array, as_stored_dtype
from tilery.support.errors import ArgumentError, brief
from tilery.support.integer_checks import as_integer
from tilery.support.keywords import formerly


class NpuTensor(Factories):
    """A tuple is a shape, and gives zeros, of uint32 by default. Anything else is data, and is copied."""

    DEVICES: ClassVar[tuple[str, ...]] = ("npu", "cpu")
    DEFAULT_DEVICE: ClassVar[str] = "npu"
    HAS_VIEWS: ClassVar[bool] = True

    __slots__ = ("region", "_base", "__weakref__")

    def __init__(self, shape_or_data: Any, dtype: Any = None, device: str | None = None) -> None:
        what, device, values = type(self).__name__, self.checked_device(device), None
        if isinstance(shape_or_data, tuple):
            shape, element = as_shape(shape_or_data, what), as_stored_dtype(UINT32 if dtype is None else dtype, what)
        else:
            values = as_stored_array(shape_or_data, f"{what}: the data")
            shape, element = values.shape, as_stored_dtype(values.dtype if dtype is None else dtype, what)
            values = values if dtype is None else convert(element, Ndarray(values)).numpy()
        nbytes = math.prod(shape) * element.size
        self._base: NpuTensor | None = None
        self.region = Region(Storage(nbytes, self.make_transport(nbytes)), 0, shape, element.numpy)
        if values is not None or device == "cpu":
            self.storage.claim(0, nbytes)
        if values is not None:
            self.data[...] = values
        self.to(device)

    @classmethod
    def make_transport(cls, nbytes: int) -> Transport | None:
        """What a subclass for other hardware replaces."""
        return EmulatedTransport(aligned_empty((nbytes,), UINT8.numpy, "a tensor on the NPU", zeroed=True))

    @classmethod
    def over(cls, region: Region, base: NpuTensor | None = None) -> Self:
        """A tensor on bytes that exist already."""
        tensor = cls.__new__(cls)
        tensor.region, tensor._base = region, base
        return tensor

    @property
    def storage(self) -> Storage:
        return self.region.storage

    @property
    def shape(self) -> Dims:
        return self.region.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.region.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.region.stop - self.region.start

    @property
    def element_size(self) -> int:
        return self.dtype.itemsize

    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentError("a 0-d tensor has no len()")
        return self.shape[0]

    @property
    def base(self) -> NpuTensor | None:
        """The owner of a view's storage."""
        return self._base

    @property
    def is_view(self) -> bool:
        return self._base is not None

    @property
    def storage_offset(self) -> int:
        """In bytes from the start of the owner."""
        return self.region.start

    @property
    def device(self) -> str:
        """It reads "cpu" if the host holds any of its bytes. Setting it marks the holder, and moves nothing."""
        region = self.region
        return region.storage.holder(region.start, region.stop) if self.nbytes else region.settled[0]

    @device.setter
    def device(self, device: str) -> None:
        self.region.mark(self.checked_device("None" if device is None else device))

    @formerly(target_device="device")
    def to(self, target_device: str) -> Self:
        """Moves the ranges that the other side holds."""
        region = self.region
        if region.settled != (target_device, region.storage.version):
            region.move(self.checked_device("None" if target_device is None else target_device))
        return self

    @property
    def data(self) -> Array:
        """The host's bytes as they are: a read may be stale, and a write is not recorded."""
        return self.region.host

    def numpy(self) -> Array:
        """The current values, in the host's bytes. A write to them is not recorded."""
        self.storage.pull(self.region.start, self.region.stop)
        return self.data

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def array_for_writing(self) -> Array:
        """What Tilery's host functions write their results to."""
        return self.to("cpu").data

    def to_torch(self) -> Any:
        """`numpy()`, as a torch tensor."""
        return import_torch().from_dlpack(Ndarray(self.numpy()))

    def torch_view(self) -> Any:
        """The host's bytes, to be filled by torch. Nothing is pulled, and the host holds them from now on."""
        torch = import_torch()
        with self.overwrite():
            return torch.from_dlpack(Ndarray(self.data))

    def mutate(self) -> AbstractContextManager[Array]:
        """Lends the current values for writing. They go to the device at the next `to("npu")` or dispatch."""
        return self._lent(pulling=True)

    def overwrite(self) -> AbstractContextManager[Array]:
        """As `mutate`, for code that writes every element: nothing is pulled. If it raises, the holders stay."""
        return self._lent(pulling=False)

    @contextmanager
    def _lent(self, *, pulling: bool) -> Iterator[Array]:
        region, array = self.region, self.data
        with region.storage.lent(region.start, region.stop, pulling=pulling):
            region.settled = ("cpu", None)
            try:
                yield array
            finally:
                array.flags.writeable = False

    def fill_(self, value: Any) -> Self:
        """Sets every element on the host, and pulls nothing."""
        element = as_elements([value], as_stored_dtype(self.dtype, "fill_"), "fill_: value")[0]
        with self.overwrite() as array:
            array[...] = element
        return self

    def __getitem__(self, index: Any) -> Any:
        """A copy: a view would change at the next pull, and `t[a:b] += 1` would write through it unrecorded."""
        return self.numpy()[index].copy()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.numpy().copy())

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __setitem__(self, index: Any, value: Any) -> None:
        with self.mutate() as array:
            array[index] = value

    def subview(self, offset: int, shape: Any, dtype: Any = None) -> Self:
        """A view from `offset` bytes on, which moves only its own range."""
        if not self.HAS_VIEWS:
            raise NotImplementedError(f"a {type(self).__name__} has no views")
        start, dims = as_integer(offset), as_shape(shape, "subview")
        if start is None:
            raise ArgumentError(f"subview: the offset is a whole number of bytes, got {brief(offset)}")
        element = as_stored_dtype(self.dtype if dtype is None else dtype, "subview")
        nbytes = math.prod(dims) * element.size
        if not 0 <= start <= self.nbytes - nbytes:
            raise ArgumentError(
                f"subview: out of bounds: {nbytes:,} bytes at offset {brief(start)} lie outside a tensor of "
                f"{self.nbytes:,} bytes"
            )
        if start % COHERENCE_GRANULE or (nbytes % COHERENCE_GRANULE and start + nbytes != self.nbytes):
            raise ArgumentError(
                f"subview: the offset ({start:,}) and the length ({nbytes:,}) must be multiples of the coherence "
                f"granule (COHERENCE_GRANULE, {COHERENCE_GRANULE} bytes); only a view that ends where its parent ends "
                "may have another length"
            )
        region = Region(self.storage, self.region.start + start, dims, element.numpy)
        return self.over(region, self if self._base is None else self._base)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.numpy(), None, self.device)

    def __repr__(self) -> str:
        opening = f"{type(self).__name__}("
        values = np.array2string(self.numpy(), separator=", ", prefix=opening)
        return f"{opening}{values}, dtype={self.dtype}, device={self.device!r})"


class CPUOnlyTensor(NpuTensor):
    """The same interface with no memory on a device."""

    __slots__ = ()

    DEVICES = ("cpu",)
    DEFAULT_DEVICE = "cpu"

    @classmethod
    def make_transport(cls, nbytes: int) -> None:
        return None
