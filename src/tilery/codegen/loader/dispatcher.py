"""Python's side of dispatch.ll, the native code that checks a call's arguments and runs an entry point.

The dispatcher reads NumPy's array struct directly, as a C extension does through NumPy's macros. The same checks in
Python take 2.5 µs for each array, which would make a small call five times as long. A C extension is checked against
NumPy's ABI when it is imported; here `Dispatcher` tests the layout on real arrays.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np

from tilery.arrays.dlpack import packed_data_type
from tilery.codegen.cache import Artifact
from tilery.codegen.loader.jit import JitLibrary
from tilery.codegen.loader.parameters import Parameter
from tilery.support.config import MAX_THREADS
from tilery.support.dtypes import INT16
from tilery.support.errors import CompileError
from tilery.support.events import Failure, error_of

DECLINED, NO_MEMORY = -1, -2
"""What a call returns in place of its nanoseconds: an argument cannot be used as it is, or scratch cannot be had."""

_ANY_SHAPE, _INTEGER, _FLOAT = -1, -2, -3
"""What stands in a parameter's `rank` if it is not an array of a fixed shape."""
_TYPE_OFFSET = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
"""CPython's object header ends with the pointer to the type. What comes before it depends on the build."""
_METH_O = 8
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _PyMethodDef(ctypes.Structure):
    """From CPython's stable ABI."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _ParameterDescription(ctypes.Structure):
    """`%Parameter` in dispatch.ll."""

    _fields_ = (
        ("dtype", ctypes.py_object),
        ("element_bytes", ctypes.c_int64),
        ("rank", ctypes.c_int64),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("dlpack_dtype", ctypes.c_int64),
        ("is_written", ctypes.c_int64),
    )


class CallDescription(ctypes.Structure):
    """`%Signature` in dispatch.ll. It must outlive every call that is given its address."""

    _fields_ = (
        ("entry_point", ctypes.c_void_p),
        ("shared_bytes", ctypes.c_int64),
        ("worker_bytes", ctypes.c_int64),
        ("parameter_count", ctypes.c_int64),
        ("parameters", ctypes.POINTER(_ParameterDescription)),
        ("bound_count", ctypes.c_int64),
        ("bound", ctypes.POINTER(ctypes.c_int64)),
        ("array_type", ctypes.py_object),
        ("type_offset", ctypes.c_int64),
        ("raise_failure", ctypes.py_object),
        ("may_overlap", ctypes.c_int64),
        ("last_nanoseconds", ctypes.c_int64),
        ("most_threads", ctypes.c_int64),
    )


def describe_call(
    entry_point: int,
    artifact: Artifact,
    inputs: Sequence[Parameter],
    outputs: Sequence[Parameter],
    bound: Sequence[int],
    *,
    may_overlap: bool,
) -> CallDescription:
    """The `bound` words, which are addresses of weights and values of symbols, follow the arguments of every call."""
    parameters = [
        _ParameterDescription(
            each.dtype.numpy,
            each.dtype.size,
            _rank(each),
            _int64_array(each.shape),
            packed_data_type(each.dtype),
            each.is_state or place >= len(inputs),
        )
        for place, each in enumerate((*inputs, *outputs))
    ]
    is_tile_kernel = any(each.form == "scalar" for each in (*inputs, *outputs))
    return CallDescription(
        entry_point=entry_point,
        shared_bytes=artifact.shared_bytes,
        worker_bytes=artifact.worker_bytes,
        parameter_count=len(parameters),
        parameters=(_ParameterDescription * len(parameters))(*parameters),
        bound_count=len(bound),
        bound=_int64_array(bound),
        array_type=np.ndarray,
        type_offset=_TYPE_OFFSET,
        raise_failure=partial(_raise_failure, artifact.failures),
        may_overlap=may_overlap,
        last_nanoseconds=0 if is_tile_kernel else -1,
        most_threads=MAX_THREADS,
    )


class Dispatcher:
    """Calls described entry points. Raises CompileError if this Python or NumPy is not laid out as it expects."""

    EXPORTS = ("dispatch", "attempt", "probe")

    @staticmethod
    def source() -> str:
        return Path(__file__).with_name("dispatch.ll").read_text()

    def __init__(self, library: JitLibrary) -> None:
        prototype = ctypes.PYFUNCTYPE(
            ctypes.c_int64, ctypes.c_void_p, ctypes.py_object, ctypes.c_int64, ctypes.c_void_p
        )
        self._dispatch = prototype(library["tilery_dispatch"])
        self._attempt = _PyMethodDef(b"attempt", library["tilery_attempt"], _METH_O)
        self._check_array_layout(library["tilery_probe"])

    def repeat(self, call: CallDescription, arguments: tuple[Any, ...], repeats: int) -> int:
        """Runs `repeats` times. Returns the nanoseconds that this took, DECLINED or NO_MEMORY."""
        elapsed: int = self._dispatch(ctypes.addressof(call), arguments, repeats, None)
        return elapsed

    def attempt_for(self, call: CallDescription, read_tensor: int = 0) -> Callable[[tuple[Any, ...]], int]:
        """`repeat` for one run, as a built-in function. Calling that takes 0.5 µs, and calling through ctypes 1.7.

        It also takes another library's tensors, given the address of that library's DLPack function that reads one.
        """
        attempt = _new_builtin(ctypes.addressof(self._attempt), (ctypes.addressof(call), read_tensor), None)
        return cast("Callable[[tuple[Any, ...]], int]", attempt)

    def _check_array_layout(self, probe: int) -> None:
        """The dispatcher must find the address of a usable array, and decline each kind of unusable one.

        Whatever the layout, this is safe: no pointer is followed until the dtype's address has matched.
        """
        reported, usable = np.zeros(1, np.uint64), np.zeros((2, 3), np.int16)
        unusable = (
            np.frombuffer(bytes(12), np.int16).reshape(2, 3),  # read-only
            np.zeros(13, np.uint8)[1:].view(np.int16).reshape(2, 3),  # misaligned
            np.zeros((2, 3), np.int16, order="F"),
            np.zeros((2, 3), np.uint16),
            np.zeros((3, 2), np.int16),
        )
        outputs = [Parameter("probe", INT16, (2, 3))]
        call = describe_call(probe, Artifact([]), [], outputs, [reported.ctypes.data], may_overlap=False)
        attempt = self.attempt_for(call)
        finds_address = attempt((usable,)) >= 0 and reported[0] == usable.ctypes.data
        if not finds_address or any(attempt((array,)) != DECLINED for array in unusable):
            raise CompileError(
                f"compiled code cannot be called: NumPy {np.__version__} on Python {sys.version.split()[0]} "
                "lays out its arrays in a way that Tilery does not know; "
                "use NumPy 2 on a standard build of CPython"
            )


def _int64_array(values: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(values))(*values)


def _rank(parameter: Parameter) -> int:
    if parameter.form == "scalar":
        return _FLOAT if parameter.dtype.is_float else _INTEGER
    return _ANY_SHAPE if parameter.form == "any shape" else len(parameter.shape)


def _raise_failure(failures: Sequence[Failure], number: int, first: int, second: int) -> NoReturn:
    """The dispatcher calls this when run-time check `number`, counted from 1, has failed."""
    raise error_of(failures[number - 1], first, second)
