"""Element types (dtypes), their properties and their promotion rules."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeAlias, cast

import numpy as np
import numpy.typing as npt

from tilery.support.errors import ArgumentError, GraphError, brief, choices
from tilery.support.forks import cached_property, postponed

Array: TypeAlias = npt.NDArray[Any]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one instance of each, so they are compared with `is`."""

    name: str
    kind: Literal["float", "signed", "unsigned", "bool", "complex", "opaque"]
    size: int
    c_name: str
    fraction_bits: int = 0

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (as_dtype, (self.name,)) if DTYPES.get(self.name) is self else super().__reduce_ex__(protocol)

    @property
    def bits(self) -> int:
        return 8 * self.size

    bitwidth = bits

    def sizeof(self) -> int:
        """`size`, as PyAsc2's kernels ask for it."""
        return self.size

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_narrow_float(self) -> bool:
        """Whether it is a float of fewer than 32 bits."""
        return self.is_float and self.size < 4

    @property
    def arithmetic(self) -> "DType":
        """The type that calculations run in. Narrow floats are only stored, and are widened to float32."""
        return FLOAT32 if self.is_narrow_float else self

    @property
    def epsilon(self) -> float:
        return 2.0**-self.fraction_bits

    @property
    def lowest(self) -> int | float:
        if self.is_float:
            return -np.inf
        return -(1 << (self.bits - 1)) if self.kind == "signed" else 0

    @property
    def highest(self) -> int | float:
        if self.is_float:
            return np.inf
        return 1 if self.kind == "bool" else (1 << (self.bits - (self.kind == "signed"))) - 1

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is BFLOAT16 or self in FLOAT8S:
            with postponed():
                import ml_dtypes  # takes longer to import than all of Tilery

            return cast(np.dtype[Any], np.dtype(getattr(ml_dtypes, self.name)))
        return np.dtype({INDEX: "int64", UINT4X32: "V16"}.get(self, self.name))

    def __repr__(self) -> str:
        return self.name


BOOL = DType("bool", "bool", 1, "bool")
INT8, INT16, INT32, INT64 = (DType(f"int{n}", "signed", n // 8, f"int{n}_t") for n in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{n}", "unsigned", n // 8, f"uint{n}_t") for n in (8, 16, 32, 64))
FLOAT16 = DType("float16", "float", 2, "uint16_t", 10)
BFLOAT16 = DType("bfloat16", "float", 2, "uint16_t", 7)
FLOAT32 = DType("float32", "float", 4, "float", 23)
FLOAT64 = DType("float64", "float", 8, "double", 52)
INDEX = DType("index", "signed", 8, "int64_t")
"""The type of sizes and offsets. Unlike int64 it is assumed never to overflow, which lets the simplifier use algebra.
"""

_FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
_INTEGERS = (INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)
DTYPES = {dtype.name: dtype for dtype in (*_FLOATS, *_INTEGERS, BOOL)}
"""The dtypes that compiled code calculates with, by name."""

FLOAT8S = tuple(
    DType(f"float8_{layout}", "float", 1, "uint8_t", int(layout[3]))
    for layout in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
)
COMPLEX64 = DType("complex64", "complex", 8, "")
UINT4X32 = DType("uint4x32", "opaque", 16, "")
STORED_DTYPES = DTYPES | {dtype.name: dtype for dtype in (*FLOAT8S, COMPLEX64, UINT4X32)}
"""`DTYPES`, and those that only host arrays and files can hold."""

LONG_SUM = 1024
"""With more terms than this in one accumulator, the rounding error of a float32 sum can pass 1e-5."""
MAX_ELEMENTS = 1 << 48
"""The most elements in one array. Each size has the same limit, so offsets stay far from overflowing 64 bits."""


def dtype_name(value: object) -> str:
    """The name of a type given as a string, a NumPy type or a torch type."""
    if isinstance(value, DType):
        return value.name
    if isinstance(value, np.dtype | type):
        return _numpy_name(np.dtype(value))
    return str(value).removeprefix("torch.")


@lru_cache
def _numpy_name(dtype: np.dtype[Any]) -> str:
    """Cached, because `dtype.name` takes microseconds."""
    return UINT4X32.name if dtype == UINT4X32.numpy else dtype.name


def as_dtype(value: object) -> DType:
    """The dtype that a string, a NumPy type or a torch type names. Raises GraphError unless it is in `DTYPES`."""
    name = dtype_name(value)
    if name in DTYPES:
        return DTYPES[name]
    if name in STORED_DTYPES and name != COMPLEX64.name:  # complex64 cannot be converted to any of DTYPES
        raise GraphError(f"{name} can be stored but not calculated with; convert it with tilery.arrays.convert")
    raise GraphError(f"unknown dtype {brief(value)}; the dtypes are {choices(DTYPES)}")


def as_stored_dtype(value: object, what: str) -> DType:
    """`as_dtype` for host arrays. Raises ArgumentError, naming `what`, unless it is in `STORED_DTYPES`."""
    dtype = STORED_DTYPES.get(dtype_name(value))
    if dtype is None:
        raise ArgumentError(f"{what}: unknown dtype {brief(value)}; the dtypes are {choices(STORED_DTYPES)}")
    return dtype


def promote(first: DType, second: DType) -> DType:
    """The result type of a binary operation, by NumPy's rules. bfloat16 acts as float16, and with it gives float32."""
    if first is second:
        return first
    if BFLOAT16 not in (first, second):
        return as_dtype(np.promote_types(first.numpy, second.numpy))
    other = second if first is BFLOAT16 else first
    if other is FLOAT16:
        return FLOAT32
    result = promote(FLOAT16, other)
    return BFLOAT16 if result is FLOAT16 else result


def carrier(dtype: DType) -> DType:
    """The type that represents a value in generated code: int64 for an index, and uint16 for a narrow float's bits."""
    return INT64 if dtype is INDEX else UINT16 if dtype.is_narrow_float else dtype


def stored(dtype: DType) -> DType:
    """The type that represents a value in memory: its `carrier`, except that a bool is a byte, true unless it is 0."""
    return UINT8 if dtype is BOOL else carrier(dtype)


def integer_like(dtype: DType, *, signed: bool) -> DType:
    """The integer type of the same width."""
    return DTYPES[f"{'' if signed else 'u'}int{dtype.bits}"]
