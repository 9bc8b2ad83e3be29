"""Runs a printed kernel on host memory in Triton's interpreter, corrected where that differs from a chip.

As it comes, the interpreter truncates to bfloat16, multiplies matrices of that type as integers, counts loops in
Python's unbounded integers, lacks libdevice, and reduces one element at a time. Importing this module imports Triton.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

from tilery.codegen.triton.kernel import TritonKernel, TritonParameter, triton_lock
from tilery.codegen.triton.values import LIBDEVICE
from tilery.ir.semantics import PRIMITIVES
from tilery.support.casting import convert
from tilery.support.dtypes import BFLOAT16, FLOAT32, Array

_builder = interpreter.interpreter_builder


def interpret(kernel: TritonKernel, blocks: int, arguments: Sequence[Any]) -> None:
    """The arguments are addresses and numbers. The blocks run one after another."""
    with triton_lock, _as_a_chip(), np.errstate(all="ignore"):
        given = list(map(_argument, kernel.parameters, arguments))
        interpreter.GridExecutor(_function(kernel), [each.name for each in kernel.parameters], (blocks,))(*given)


@lru_cache(1024)
def _function(kernel: TritonKernel) -> Any:
    """The interpreter patches the modules that it finds among the globals. Triton's own functions use `core`."""
    return kernel.function({"range": _typed_range, "triton core": tl.core}).fn


def _argument(parameter: TritonParameter, value: Any) -> Any:
    dtype = tl.str_to_ty(parameter.type_name, None)
    data = np.array([value], np.uint64 if parameter.is_pointer else parameter.dtype.numpy)
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


def _typed_range(*bounds: Any) -> Iterator[Any]:
    is_wide = any(bound.dtype == tl.int64 if isinstance(bound, tl.tensor) else bound >= 1 << 32 for bound in bounds)
    return (tl.full((), number, tl.int64 if is_wide else tl.int32) for number in range(*bounds))


@contextmanager
def _as_a_chip() -> Iterator[None]:
    replacements = [
        (triton.JITFunction, "__call__", lambda self, *given, **named: self.fn(*given, **named)),
        (interpreter.InterpretedFunction, "__call__", lambda self, *given, **named: self.fn(*given, **named)),
        (interpreter.ReduceOps, "apply_impl", _reduce_in_halves),
        (interpreter.ScanOps, "apply_impl", _scan_by_doubling),
        (_builder, "options", dataclasses.replace(_builder.options, sanitize_overflow=False)),
        (_builder, "cast_impl", partial(_cast, _builder.cast_impl)),
        (_builder, "binary_op", partial(_binary, _builder.binary_op)),
        (_builder, "create_dot", partial(_dot, _builder.create_dot)),
        *((libdevice, name, partial(_elementwise, PRIMITIVES[name])) for name in LIBDEVICE),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        yield


def _binary(otherwise: Callable[..., Any], *given: Any) -> Any:
    """The interpreter gives a comparison its operands' type, which then spoils a broadcast mask."""
    result = otherwise(*given)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _cast(otherwise: Callable[[Any, Any], Any], source: Any, dtype: Any) -> Any:
    """The interpreter holds a bfloat16 as its bits."""
    if source.dtype.scalar == tl.bfloat16:
        source = interpreter.TensorHandle(source.data.view(BFLOAT16.numpy).astype(FLOAT32.numpy), tl.float32)
    if dtype.scalar == tl.bfloat16:
        return interpreter.TensorHandle(convert(source.data, BFLOAT16).view(np.uint16), tl.bfloat16)
    return otherwise(source, dtype)


def _dot(otherwise: Callable[..., Any], left: Any, right: Any, *rest: Any) -> Any:
    if left.dtype.scalar == tl.bfloat16:
        left, right = (_builder.cast_impl(each, tl.float32) for each in (left, right))
    return otherwise(left, right, *rest)


def _tensor(data: Array, dtype: Any) -> Any:
    """The interpreter holds a scalar as one element."""
    handle = interpreter.TensorHandle(np.ascontiguousarray(data), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(data.shape)) if data.shape else dtype)


def _elementwise(function: Callable[..., Array], *operands: Any) -> Any:
    tensors = [each if isinstance(each, tl.tensor) else tl.full((), each, tl.float32) for each in operands]
    shape = np.broadcast_shapes(*(tuple(map(int, each.shape)) for each in tensors))
    result = function(*(each.handle.data.astype(np.float64) for each in tensors))
    return _tensor(result.astype(tensors[0].handle.data.dtype).reshape(shape), tensors[0].dtype)


def _combined(operation: Any, tensors: Sequence[Any], first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    """Applies a reduction's or a scan's function to whole arrays."""
    operands = [_tensor(data, each.dtype) for side in (first, second) for data, each in zip(side, tensors, strict=True)]
    results = operation.combine_fn.fn(*operands)
    return [
        np.broadcast_to(each.handle.data, first[0].shape)
        for each in (results if isinstance(results, tuple) else [results])
    ]


def _reduce_in_halves(operation: Any, tensors: Sequence[Any]) -> list[Any]:
    axis = operation.axis
    arrays = [each.handle.data.ravel() if axis is None else np.moveaxis(each.handle.data, axis, 0) for each in tensors]
    while half := len(arrays[0]) // 2:
        arrays = _combined(operation, tensors, [each[:half] for each in arrays], [each[half:] for each in arrays])
    return [_tensor(data.reshape(data.shape[1:]), each.dtype) for data, each in zip(arrays, tensors, strict=True)]


def _scan_by_doubling(operation: Any, tensors: Sequence[Any]) -> list[Any]:
    arrays, distance = [np.moveaxis(each.handle.data, operation.axis, 0) for each in tensors], 1
    while distance < len(arrays[0]):
        joined = _combined(operation, tensors, [np.roll(x, distance, 0) for x in arrays], arrays)
        arrays = [np.concatenate([x[:distance], new[distance:]]) for x, new in zip(arrays, joined, strict=True)]
        distance *= 2
    return [_tensor(np.moveaxis(x, 0, operation.axis), each.dtype) for x, each in zip(arrays, tensors, strict=True)]
