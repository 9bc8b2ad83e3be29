"""A launch's arguments, checked and classified into arrays, run-time numbers and compile-time constants."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import combinations, islice
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilery.arrays.interchange import as_array, as_writable_array, check_writable, is_torch_tensor, note_written
from tilery.graph.scalars import as_number
from tilery.ir import build
from tilery.ir.expressions import Expr, Number
from tilery.runtime.gpu.cuda import gpu_named
from tilery.runtime.gpu.device import Gpu
from tilery.runtime.gpu.spans import host_copies, is_on_gpu, span_of
from tilery.runtime.tensors import NpuTensor
from tilery.support.dtypes import BOOL, DTYPES, FLOAT64, INDEX, INT64, Array, DType, dtype_name
from tilery.support.errors import ArgumentError, brief
from tilery.tile.frontend.captures import frozen
from tilery.tile.frontend.statements import MAX_STATIC_ITERATIONS
from tilery.tile.language.function import ConstExpr, TileFunction
from tilery.tile.language.global_tensors import SIZE_BOUNDS, STRIDE_BOUNDS
from tilery.tile.language.values import ArrayLayout, GlobalAddress
from tilery.tile.launching.placeholders import Placeholder, RunTimeSize
from tilery.tile.program.steps import MAX_BLOCKS, NO_HINTS, GpuHints


def is_on_npu(value: Any) -> bool:
    return isinstance(value, NpuTensor) and value.region.emulated is not None


@dataclass(frozen=True)
class _Strided:
    """The places of the numbers that describe an array which is not contiguous."""

    first: int
    """The offset of its first element from its lowest."""
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """One fewer than the sizes if its rows are contiguous."""


class Arguments:
    """Each dict holds one class of argument, keyed by `place`: the position of its parameter.

    The places after the parameters' hold numbers that the kernel does not name: the sizes of a grid that has several
    axes, and then the layouts of the strided arrays.
    """

    def __init__(
        self, function: TileFunction, given: Sequence[Any], grid: Sequence[Any] = (), hints: GpuHints = NO_HINTS
    ) -> None:
        self.hints = hints
        self._function, self._given, self.names = function, given, list(function.parameters)
        self.bounds: dict[int, tuple[int, int]] = {}
        """Of the numbers that the kernel does not name."""
        self.without_axes: set[int] = set()
        self.strided: dict[int, _Strided] = {}
        self.constants: dict[int, Any] = {}
        self.numbers: dict[int, Number] = {}
        self.placeholders: dict[int, Placeholder] = {}
        self.tensors: dict[int, NpuTensor] = {}
        """The tensors that are on the NPU."""
        self.gpu_tensors: dict[int, Any] = {}
        self.arrays: dict[int, Array] = {}
        """Every array. For a tensor on the NPU, it is the emulated memory there, and for a strided one its span.

        For a tensor on a GPU it is a `GpuSpan`, which must not be read.
        """
        self._grid = [self._add(f"blocks{axis}", size, (1, MAX_BLOCKS)) for axis, size in enumerate(grid)]
        for place, value in enumerate(given):
            self._classify(place, value)

    def _add(self, name: str, number: Any, bounds: tuple[int, int]) -> int:
        (self.constants if isinstance(number, RunTimeSize) else self.numbers)[place := len(self.names)] = number
        self.names.append(name)
        self.bounds[place] = bounds
        return place

    def _label(self, place: int) -> str:
        return f"{self._function.python.__name__}: {self._function.parameters[place]}"

    def _classify(self, place: int, value: Any) -> None:
        if (
            place in self._function.constants
            or value is None
            or isinstance(value, ConstExpr | RunTimeSize | str | DType | Enum | type | np.dtype | TileFunction)
        ):
            self.constants[place] = self._constant(place, value.value if isinstance(value, ConstExpr) else value)
        elif (number := as_number(value)) is not None:
            if isinstance(number, int) and not INT64.lowest <= number <= INT64.highest:
                raise ArgumentError(f"{self._label(place)} is {brief(number)}, but a run-time integer has 64 bits")
            self.numbers[place] = number
        elif isinstance(value, Placeholder):
            self.placeholders[place] = value
            self.without_axes.update([place] * (not value.shape))
        elif is_on_npu(value):
            self.tensors[place], self.arrays[place] = value, self._usable(place, value.region.emulated)
        elif is_on_gpu(value):
            self.gpu_tensors[place], self.arrays[place] = value, self._usable(place, span_of(value, self._label(place)))
        elif isinstance(value, list | tuple):
            raise ArgumentError(
                f"{self._label(place)} is a {type(value).__name__}; pass an array, or annotate it as ConstExpr"
            )
        else:
            self.arrays[place] = self._usable(place, as_array(value, self._label(place)))

    def _constant(self, place: int, value: Any) -> Any:
        """Code is chosen by a constant's contents, and reads them more than once."""
        if is_torch_tensor(value):
            value = as_array(value, self._label(place)).copy()
        elif isinstance(value, Iterator):
            value = tuple(islice(value, MAX_STATIC_ITERATIONS + 1))
            if len(value) > MAX_STATIC_ITERATIONS:
                raise ArgumentError(f"{self._label(place)} is an iterator of more than {MAX_STATIC_ITERATIONS:,} items")
        return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value

    def _usable(self, place: int, array: Array) -> Array:
        dtype = DTYPES.get(dtype_name(array.dtype))
        if dtype is None:
            raise ArgumentError(
                f"{self._label(place)} has the dtype {array.dtype}, which kernels do not calculate with"
            )
        if not (array.flags.aligned and array.dtype.isnative):
            raise ArgumentError(
                f"{self._label(place)} must be aligned and in the host's byte order, since the kernel gets "
                "its address; copy it with astype"
            )
        array = array if array.dtype is dtype.numpy else array.view(dtype.numpy)
        self.without_axes.update([place] * (not array.ndim))
        return array if array.flags.c_contiguous else self._span(place, array)

    def _span(self, place: int, array: Array) -> Array:
        """The memory from its lowest element to its highest, as a vector. It also notes where the elements lie."""
        name, strides = self.names[place], [stride // array.itemsize for stride in array.strides]
        reaches = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
        given = strides[:-1] if strides[-1] == 1 else strides
        self.strided[place] = _Strided(
            self._add(f"{name}_first", -sum(reach for reach in reaches if reach < 0), SIZE_BOUNDS),
            tuple(self._add(f"{name}_size{axis}", size, SIZE_BOUNDS) for axis, size in enumerate(array.shape)),
            tuple(self._add(f"{name}_stride{axis}", stride, STRIDE_BOUNDS) for axis, stride in enumerate(given)),
        )
        lowest = array[tuple(slice(-1, None) if stride < 0 else slice(1) for stride in strides)]
        return as_strided(
            lowest.view(f"u{array.itemsize}"), [sum(map(abs, reaches)) + 1], [array.itemsize], subok=True
        ).view(array.dtype)

    def for_kernel(self, values: Mapping[int, Any], blocks: Expr) -> tuple[list[Expr], list[Any]]:
        """The sizes of the grid and the kernel's arguments, from a number, address or constant for each place."""
        unnamed = {place: build.cast(values[place].expression, INDEX) for place in self.bounds}
        given = [values[place] for place in range(len(self._function.parameters))]
        for place in self.without_axes:
            given[place] = replace(given[place], layout=ArrayLayout((), ()))
        for place, strided in self.strided.items():
            sizes, first = tuple(unnamed[each] for each in strided.sizes), unnamed[strided.first]
            layout = ArrayLayout(sizes, (*(unnamed[each] for each in strided.strides), build.index(1))[: len(sizes)])
            given[place] = GlobalAddress(given[place].buffer, first, given[place].count - first, True, layout)
        return [unnamed[place] for place in self._grid] or [blocks], given

    def dtype(self, place: int) -> DType:
        if place in self.arrays:
            return DTYPES[dtype_name(self.arrays[place].dtype)]
        return {bool: BOOL, int: INT64}.get(type(self.numbers[place]), FLOAT64)

    @property
    def key(self) -> Hashable:
        """The specialisation key: equal for arguments that the same code serves."""
        kinds = tuple(
            frozen(self.constants[place]) if place in self.constants else (place in self.arrays, self.dtype(place))
            for place in range(len(self._given))
        )
        return kinds, len(self._grid), frozenset(self.without_axes), tuple(self.strided.items())

    def check_writable(self, written: Sequence[int]) -> None:
        for place in written:
            if place in self.gpu_tensors:
                check_writable(self._given[place], span_of(self._given[place], ""), self._label(place))
            elif place not in self.tensors:
                as_writable_array(self._given[place], self._label(place))

    def check_on_host(self, what: str) -> None:
        for place in self.gpu_tensors:
            raise ArgumentError(f"{self._label(place)} is on a GPU, but {what} needs arrays in host memory")

    def host_arrays(self) -> dict[int, Array]:
        """`arrays`, with copies for those on a GPU. The copies overlap as the tensors do."""
        return self.arrays | host_copies(self.gpu_tensors, self.arrays)

    def gpu(self) -> Gpu | None:
        """The one that its tensors are on, if any is."""
        if not self.gpu_tensors:
            return None
        first, tensor = next(iter(self.gpu_tensors.items()))
        for place in self.arrays:
            if place not in self.gpu_tensors or self.gpu_tensors[place].device != tensor.device:
                where = self.gpu_tensors[place].device if place in self.gpu_tensors else "the host"
                raise ArgumentError(
                    f"{self._label(place)} is on {where}, but {self.names[first]} is on {tensor.device}; "
                    "a launch needs all its arrays on one device"
                )
        return gpu_named(str(tensor.device))

    def note_written(self, written: Sequence[int]) -> None:
        note_written(self._given[place] for place in written)

    def overlap(self, written: Sequence[int]) -> bool:
        """Whether an array that the kernel writes may share memory with another."""
        pairs = (pair for pair in combinations(self.arrays, 2) if pair[0] in written or pair[1] in written)
        return any(np.may_share_memory(self.arrays[first], self.arrays[second]) for first, second in pairs)
