"""Matrix products: L0A times L0B, plus BT, into L0C. Operands that are elsewhere are moved there.

`hf32` allows a chip to round float32 operands to fewer bits. A GPU then uses TF32; a CPU multiplies them whole.
"""

from collections.abc import Sequence
from typing import Any

from tilery.ir import build
from tilery.ir.compute.definition import Compute, axes_over
from tilery.ir.expressions import Buffer
from tilery.support.dtypes import FLOAT32, DType
from tilery.support.errors import KernelError, KernelTypeError
from tilery.tile.language.machine import machine
from tilery.tile.language.moves import moved
from tilery.tile.language.operands import as_shape, as_tile, as_tile_dtype, describe
from tilery.tile.language.values import LocalTensor, method
from tilery.tile.program.locations import TensorLocation
from tilery.tile.program.steps import Multiply, Update, product_dtype


@method()
def matmul(a: LocalTensor, b: LocalTensor, bias: LocalTensor | None = None, *, hf32: bool = False) -> LocalTensor:
    """a @ b + bias, in L0C. Floats give float32, or float64 from float64. Narrow integers give int32."""
    shape, dtype = _product_type(a, b, "matmul")
    operands, addend = _operands(a, b, "matmul"), None if bias is None else _bias(bias, shape[1], "matmul")
    result = _accumulator(shape, dtype)
    machine().run(Multiply(result.buffer, *operands, addend, bool(hf32)))
    return result


def zeros_acc(shape: Sequence[int], dtype: Any = FLOAT32, *, bias: LocalTensor | None = None) -> LocalTensor:
    """An accumulator in L0C, for `matmul_acc`. It starts at zero, or with the bias in each row."""
    sizes, element = as_shape(shape, "zeros_acc"), as_tile_dtype(dtype, "zeros_acc")
    axes = axes_over(sizes)
    start = build.const(0, element) if bias is None else _bias(bias, sizes[-1], "zeros_acc")[axes[-1]]
    result = _accumulator(sizes, element)
    machine().run(Update(result.buffer, Compute.of(axes, build.cast(start, element))))
    return result


def matmul_acc(acc: LocalTensor, a: LocalTensor, b: LocalTensor, *, hf32: bool = False) -> LocalTensor:
    """Adds a @ b to `acc` in place, and returns it."""
    shape, dtype = _product_type(a, b, "matmul_acc")
    if not as_tile(acc, "matmul_acc: the accumulator").is_variable or acc.location is not TensorLocation.L0C:
        raise KernelError(
            "matmul_acc: the accumulator must come straight from zeros_acc or matmul, on every path; "
            "for any other tile write acc = acc + a @ b"
        )
    if (acc.shape, acc.dtype) != (shape, dtype):
        raise KernelError(f"matmul_acc: the product is {dtype}{list(shape)}, but the accumulator is {describe(acc)}")
    machine().run(Multiply(acc.buffer, *_operands(a, b, "matmul_acc"), acc.buffer, bool(hf32)))
    return acc


def _accumulator(shape: Sequence[int], dtype: DType) -> LocalTensor:
    return LocalTensor(machine().declare(shape, dtype, TensorLocation.L0C), TensorLocation.L0C, is_variable=True)


def _operands(a: LocalTensor, b: LocalTensor, what: str) -> tuple[Buffer, Buffer]:
    return moved(a, TensorLocation.L0A, what).buffer, moved(b, TensorLocation.L0B, what).buffer


def _bias(bias: Any, columns: int, what: str) -> Buffer:
    if as_tile(bias, f"{what}: the bias").shape not in ((columns,), (1, columns)):
        raise KernelError(f"{what}: the bias needs one element for each of {columns} columns, got {describe(bias)}")
    row: LocalTensor = moved(bias, TensorLocation.BT, what).ravel()
    return row.buffer


def _product_type(a: Any, b: Any, what: str) -> tuple[tuple[int, int], DType]:
    left, right = as_tile(a, f"{what}: the left operand"), as_tile(b, f"{what}: the right operand")
    if (left.ndim, right.ndim) != (2, 2) or left.shape[1] != right.shape[0]:
        raise KernelError(
            f"{what}: the shapes must be [M, K] and [K, N], got {list(left.shape)} and {list(right.shape)}"
        )
    if left.dtype is not right.dtype:
        raise KernelTypeError(
            f"{what}: the operands must have one dtype, got {left.dtype} and {right.dtype}; cast one with .to()"
        )
    return (left.shape[0], right.shape[1]), product_dtype(left.dtype)
