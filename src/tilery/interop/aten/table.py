"""The table that maps ATen's operators onto `tilery.op`, and helpers that translate their arguments.

An entry is a function. It takes a `Call`, and then the operator's arguments by its schema, with a value for each tensor
and an OpenSize for each symbolic size. It need not declare the keywords that only describe the result. It returns a
value or a sequence of them, which is then rounded to torch's dtype and given torch's rank. By raising a GraphError it
leaves the call to torch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

import tilery.op as O
from tilery.arrays.torch_tensors import TILERY_DTYPES
from tilery.graph.builder import Value
from tilery.graph.ops.composition import dtype_of, shape_of, widened, with_dtype, with_shape
from tilery.graph.ops.creation import size_node
from tilery.interop.aten.metadata import dtype_of_fake, shape_of_fake
from tilery.support.dtypes import BOOL, INT64, DType
from tilery.support.errors import UnsupportedModelError

aten = torch.ops.aten
Entry = TypeVar("Entry", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}
"""By the name of one overload, such as "aten.sum.dim_IntList", or of all of an operator's."""


def operator(*names: str) -> Callable[[Entry], Entry]:
    """A decorator that adds an entry. A name without a namespace is ATen's."""

    def add(entry: Entry) -> Entry:
        OPERATORS.update({name.replace("::", ".") if "::" in name else f"aten.{name}": entry for name in names})
        return entry

    return add


def entry_for(target: Any) -> Callable[..., Any] | None:
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    return OPERATORS.get(str(target)) or OPERATORS.get(str(target.overloadpacket))


@dataclass(frozen=True)
class Call:
    """What torch has inferred about one use of an operator."""

    fake: Any
    """The result, or a sequence of them."""
    fake_arguments: Sequence[Any]
    is_used: Callable[[int], bool]
    """Whether anything reads the result at that position."""
    random_key: Callable[[], Value]
    """Gives a key of its own to each operator and each run."""

    @property
    def dtype(self) -> DType:
        return dtype_of_fake(self.fake)

    @property
    def shape(self) -> tuple[Any, ...]:
        return shape_of_fake(self.fake)

    def __getitem__(self, number: int) -> "Call":
        """For one of several results."""
        return replace(self, fake=self.fake[number])

    @property
    def promoted(self) -> DType:
        """The dtype in which torch compares the first two arguments."""
        kind = ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH
        return TILERY_DTYPES[elementwise_dtypes(*self.fake_arguments[:2], type_promotion_kind=kind)[1]]


def require(condition: bool, what: str) -> None:
    if not condition:
        raise UnsupportedModelError(f"{what} is not supported")


def converted(given: Any, dtype: DType) -> Value:
    """A tensor, a number or a size, as a tensor of that dtype."""
    if isinstance(given, str):
        given = size_node(given)
    if not isinstance(given, Value):
        return O.full((), _number(given, dtype), dtype)
    if dtype_of(given).is_float and dtype.is_integer and dtype.size < 4:  # torch wraps these, where a cast saturates
        given = with_dtype(given, INT64)
    return with_dtype(given, dtype)


def _number(given: Any, dtype: DType) -> Any:
    require(not isinstance(given, complex), "a complex number")
    require(not dtype.is_integer or math.isfinite(given), f"{given} as an integer")
    return float(given) if dtype.is_float else bool(given) if dtype is BOOL else int(given)


def scaled(x: Value, factor: Any, dtype: DType) -> Value:
    """By an `alpha` or a `beta`, for a result of that dtype."""
    return x if not isinstance(factor, Value) and factor == 1 else O.mul(x, operands(dtype, x, factor)[1])


def operands(dtype: DType, *given: Any) -> list[Any]:
    """For arithmetic whose result has that dtype. Narrow floats are widened, and scalars keep their digits."""
    has_tensor = any(isinstance(each, Value | str) for each in given)

    def operand(each: Any) -> Any:
        if each is None or (has_tensor and not isinstance(each, Value | str)):
            return None if each is None else _number(each, dtype)
        is_scalar = not isinstance(each, Value) or not shape_of(each)
        return widened(converted(each, dtype.arithmetic if is_scalar else dtype))

    return list(map(operand, given))


def with_axes(x: Value) -> Value:
    """torch lets an axis of 0 or -1 name the one element of a tensor that has no axes."""
    return x if shape_of(x) else with_shape(x, [1])


def position(axis: int, x: Value) -> int:
    return axis % max(1, len(shape_of(x)))
