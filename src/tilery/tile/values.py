"""What a kernel calculates with: addresses, global tensors, tiles and scalars."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tilery.compute.definition import Compute, axes_over
from tilery.dtypes import BOOL, DTYPES, FLOAT32, INDEX, INT32, INT64, MAX_ELEMENTS, Array, DType, dtype_name
from tilery.errors import GraphError, KernelError, KernelTypeError, brief, choices
from tilery.graph.ops.checks import broadcast_indices
from tilery.graph.ops.functions import Operand, Weak, apply_function, common_dtype
from tilery.graph.scalars import Arithmetic, as_number
from tilery.graph.types import MAX_RANK
from tilery.ir import build
from tilery.ir.expressions import Buffer, Const, Expr, Number, static
from tilery.tile.locations import TensorLocation
from tilery.tile.machine import machine
from tilery.tile.program import Role
from tilery.tile.source import UnsupportedError

Function = TypeVar("Function", bound=Callable[..., Any])
_METHODS: dict[str, Callable[..., Any]] = {}
_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")


def method(*aliases: str) -> Callable[[Function], Function]:
    """Makes a function of the language a method of tiles and scalars too."""

    def register(function: Function) -> Function:
        _METHODS.update(dict.fromkeys([function.__name__, *aliases], function))
        return function

    return register


@dataclass(frozen=True, eq=False)
class GlobalAddress:
    """What a kernel gets for an array. Adding a number moves it by that many elements."""

    buffer: Buffer
    start: Expr
    count: Expr

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def __add__(self, offset: Any) -> GlobalAddress:
        step = as_index(offset, "an address's offset")
        machine().check(
            (step >= 0) & (step <= self.count), "the offset {0} leaves an array of {1} elements", step, self.count
        )
        step = machine().scalar(step, (0, MAX_ELEMENTS))
        return GlobalAddress(self.buffer, self.start + step, self.count - step)


@dataclass(frozen=True, eq=False)
class GlobalTensor:
    """Row-major elements behind an address."""

    address: GlobalAddress
    shape: tuple[int | PlainValue, ...]
    sizes: tuple[Expr, ...]
    strides: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return self.address.dtype

    def offset_of(self, indices: Sequence[Expr]) -> Expr:
        return sum((index * stride for index, stride in zip(indices, self.strides, strict=True)), build.index(0))


class Value(Arithmetic):
    def apply(self, function: str, *operands: Any) -> Any:
        return elementwise(function, *operands)

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise AttributeError(f"a {type(self).__name__} has no attribute {name!r}")
        return partial(_METHODS[name], self)

    def __eq__(self, other: object) -> Any:
        return self.apply("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return self.apply("not_equal", self, other)

    def __pow__(self, other: Any) -> Any:
        return self.apply("pow", self, other)

    def __rpow__(self, other: Any) -> Any:
        return self.apply("pow", other, self)

    def __xor__(self, other: Any) -> Any:
        return self.apply("bitwise_xor", self, other)

    def __rxor__(self, other: Any) -> Any:
        return self.apply("bitwise_xor", other, self)

    def __lshift__(self, other: Any) -> Any:
        return self.apply("left_shift", self, other)

    def __rlshift__(self, other: Any) -> Any:
        return self.apply("left_shift", other, self)

    def __rshift__(self, other: Any) -> Any:
        return self.apply("right_shift", self, other)

    def __rrshift__(self, other: Any) -> Any:
        return self.apply("right_shift", other, self)

    def __invert__(self) -> Any:
        return self.apply("bitwise_not", self)

    def __pos__(self) -> Any:
        return self

    def __iter__(self) -> Iterator[Any]:
        raise KernelTypeError("a tile or a scalar cannot be unpacked or iterated over; index it")


@dataclass(frozen=True, eq=False, repr=False)
class PlainValue(Value):
    """A scalar that is known at run time. In the interpreter it converts to Python's numbers."""

    expression: Expr
    is_weak: bool = False
    """As a Python number, it takes the dtype of a tile or an element that it meets."""

    @property
    def dtype(self) -> DType:
        return INT64 if self.expression.dtype is INDEX else self.expression.dtype

    @property
    def operand(self) -> Operand:
        return Weak(self.expression) if self.is_weak else self.expression

    def item(self) -> Any:
        return machine().peek(self.expression).item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if self.dtype.is_float:
            raise KernelTypeError(f"expected an integer, got a scalar of {self.dtype}")
        return int(self)

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification)

    def __repr__(self) -> str:
        is_known = isinstance(self.expression, Const)
        return str(self.dtype.numpy.type(self.expression.value)) if is_known else f"<a run-time {self.dtype}>"  # type: ignore[attr-defined]


@dataclass(frozen=True, eq=False, repr=False)
class LocalTensor(Value):
    """A tile: a block of elements in one of a core's memories."""

    buffer: Buffer
    location: TensorLocation
    is_variable: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(static, self.buffer.shape))

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.buffer.shape)

    @property
    def size(self) -> int:
        return self.buffer.size

    @property
    def T(self) -> Any:
        return self.transpose()

    def numpy(self) -> Array:
        """A copy, in the interpreter."""
        return machine().peek(self.buffer)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        return _METHODS["_subscript"](self, index)

    def __matmul__(self, other: Any) -> Any:
        return self.matmul(other)

    def __bool__(self) -> bool:
        raise KernelTypeError("a tile has no truth value; use where(), or reduce it to a scalar first")

    def __repr__(self) -> str:
        description = f"{self.dtype}{list(self.shape)} in {self.location.name}"
        try:
            return f"LocalTensor({description}, {self.numpy()})"
        except (UnsupportedError, KernelError, KeyError):
            return f"LocalTensor({description})"


def describe(value: Any) -> str:
    if isinstance(value, LocalTensor):
        return f"a tile of {value.dtype}{list(value.shape)} in {value.location.name}"
    if isinstance(value, PlainValue):
        return f"a run-time scalar of {value.dtype}"
    return f"a {type(value).__name__}" if isinstance(value, GlobalAddress | GlobalTensor) else brief(value)


def as_tile(value: Any, what: str) -> LocalTensor:
    if not isinstance(value, LocalTensor):
        raise KernelTypeError(f"{what} must be a tile, got {describe(value)}")
    return value


def in_ub(value: Any, what: str) -> LocalTensor:
    tile = as_tile(value, f"{what}: its operand")
    if tile.location is not TensorLocation.UB:
        raise KernelError(f"{what}: works in UB, but got {describe(tile)}; copy it there first")
    return tile


def as_scalar(value: Any, what: str) -> PlainValue | Number:
    number = value if isinstance(value, PlainValue) else as_number(value)
    if number is None:
        raise KernelTypeError(f"{what} must be a number or a scalar, got {describe(value)}")
    return number


def as_element(value: Any, dtype: DType, what: str) -> Expr:
    """A scalar as that dtype, computed once."""
    scalar = as_scalar(value, what)
    return machine().scalar(
        _applied("cast", [scalar.operand if isinstance(scalar, PlainValue) else scalar], dtype, what)
    )


def as_index(value: Any, what: str) -> Expr:
    if isinstance(value, PlainValue) and not value.dtype.is_float:
        return build.cast(value.expression, INDEX)
    number = as_number(value)
    if not isinstance(number, int) or not INT64.lowest <= number <= INT64.highest:
        raise KernelTypeError(f"{what} must be an integer of 64 bits, got {describe(value)}")
    return build.index(int(number))


def as_sequence(values: Any, what: str) -> list[Any]:
    if not isinstance(values, list | tuple):
        raise KernelTypeError(f"{what} must be a list, with an entry for each axis; got {describe(values)}")
    return list(values)


def as_constant(value: Any, what: str) -> int:
    if isinstance(value, Value):
        raise KernelError(
            f"{what} must be known at compile time, got {describe(value)}; use a ConstExpr parameter or static_range"
        )
    if type(number := as_number(value)) is not int:
        raise KernelError(f"{what} must be a whole number, got {describe(value)}")
    return number


def as_shape(shape: Any, what: str) -> tuple[int, ...]:
    if not isinstance(shape, list | tuple):
        raise KernelError(f"{what}: shape must be a list of sizes, got {describe(shape)}")
    sizes = tuple(as_constant(size, f"{what}: each size of the shape") for size in shape)
    if not 0 < len(sizes) <= MAX_RANK or min(sizes) < 1 or math.prod(sizes) > MAX_ELEMENTS:
        raise KernelError(
            f"{what}: a tile's shape has 1 to {MAX_RANK} positive sizes and at most 2**48 elements, got {list(sizes)}"
        )
    return sizes


def as_dtype(dtype: Any, what: str) -> DType:
    if dtype_name(dtype) not in DTYPES:
        raise KernelTypeError(f"{what}: unknown dtype {describe(dtype)}; the dtypes are {choices(DTYPES)}")
    return DTYPES[dtype_name(dtype)]


def default_dtype(scalars: Sequence[PlainValue | Number]) -> DType:
    """Of a tile made from scalars alone. Python's numbers give 32 bits, as a chip would want."""
    dtype = common_dtype([each.operand if isinstance(each, PlainValue) else each for each in scalars])
    if any(isinstance(each, PlainValue) and not each.is_weak for each in scalars) or dtype is BOOL:
        return dtype
    is_short = all(isinstance(each, int) and INT32.lowest <= each <= INT32.highest for each in scalars)
    return FLOAT32 if dtype.is_float else INT32 if is_short else INT64


def new_tile(
    shape: Sequence[int],
    element: Callable[[tuple[Expr, ...]], Expr],
    location: TensorLocation = TensorLocation.UB,
    role: Role = "value",
) -> LocalTensor:
    axes = axes_over(shape)
    return LocalTensor(machine().define(Compute.of(axes, element(axes)), location, role), location)


def elementwise(function: str, *given: Any, dtype: DType | None = None, what: str = "") -> Any:
    """A scalar function on tiles, scalars and numbers, with NumPy's broadcasting. `dtype` is a cast's."""
    what = what or function.removeprefix("true_")
    operands = [
        each if isinstance(each, LocalTensor) else as_scalar(each, f"{what}: what is no tile") for each in given
    ]
    tiles = [each for each in operands if isinstance(each, LocalTensor)]
    if not tiles:
        return _on_scalars(function, [each for each in operands if not isinstance(each, LocalTensor)], dtype, what)
    rides = what in ("cast", "relu") and tiles[0].location is TensorLocation.L0C
    try:
        shape = np.broadcast_shapes(*(tile.shape if rides else in_ub(tile, what).shape for tile in tiles))
    except ValueError:
        raise KernelError(
            f"{what}: the shapes {choices(list(tile.shape) for tile in tiles)} do not broadcast"
        ) from None
    if function == "where" and len(arms := [each for each in operands[1:] if not isinstance(each, LocalTensor)]) == 2:
        operands[1] = PlainValue(as_element(arms[0], default_dtype(arms), what))
    bound = [_bound(each, function) if isinstance(each, PlainValue) else each for each in operands]

    def element(axes: tuple[Expr, ...]) -> Expr:
        read = [
            each.buffer[broadcast_indices(axes, each.shape)] if isinstance(each, LocalTensor) else each
            for each in bound
        ]
        return _applied(function, read, dtype, what)

    return new_tile(as_shape(shape, what), element, tiles[0].location, "view" if rides else "value")


def _bound(scalar: PlainValue, function: str) -> Operand:
    scalar = replace(scalar, expression=machine().scalar(scalar.expression))
    return _exact(scalar) if function in _COMPARISONS else scalar.operand


def _exact(scalar: PlainValue) -> Operand:
    """An integer that might not fit the other side of a comparison widens that side instead."""
    return scalar.expression if scalar.dtype is INT64 else scalar.operand


def _on_scalars(function: str, scalars: list[PlainValue | Number], dtype: DType | None, what: str) -> Any:
    values = [each for each in scalars if isinstance(each, PlainValue)]
    is_weak = dtype is None and all(
        each.is_weak for each in scalars[function == "where" :] if isinstance(each, PlainValue)
    )
    if is_weak and function in ("floor_divide", "mod") and not any(map(_is_float, scalars)):
        divisor = as_index(scalars[1], f"{what}: the divisor")
        if not isinstance(divisor, Const) or not divisor.value:
            machine().check(build.op("ne", divisor, 0), "integer division by zero")
    # Among themselves, weak integers with known bounds stay indices, which lets checks and masks fold.
    is_plain = (is_weak and all(each.expression.dtype is INDEX for each in values)) or function in _COMPARISONS
    operands = [
        (_exact(each) if is_plain else each.operand) if isinstance(each, PlainValue) else each for each in scalars
    ]
    result = _applied(function, operands, dtype, what)
    return result.value if is_weak and not values and isinstance(result, Const) else PlainValue(result, is_weak)


def _is_float(scalar: PlainValue | Number) -> bool:
    return scalar.dtype.is_float if isinstance(scalar, PlainValue) else isinstance(scalar, float)


def _applied(function: str, operands: Sequence[Operand], dtype: DType | None, what: str) -> Expr:
    try:
        return apply_function(function, operands, dtype)
    except GraphError as problem:
        raise (KernelTypeError if "not defined" in str(problem) else KernelError)(f"{what}: {problem}") from None
