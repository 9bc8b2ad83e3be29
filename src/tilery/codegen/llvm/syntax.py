"""LLVM's syntax for types, constants and instruction names."""

import struct
from collections.abc import Iterable

import numpy as np

from tilery.ir.expressions import Const
from tilery.support.dtypes import BOOL, FLOAT32, FLOAT64, DType

FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
FLOAT_COMPARISONS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
FLOAT_INTRINSICS = {"fma": "fmuladd", "abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil"}
FIELD_BITS = {"vpdpbusd": 8, "usdot": 8, "sdot": 8, "pmaddubsw": 8, "pmaddwd": 16, "psraw8": 16}
PAIR_PRODUCTS = {"vdpbf16ps": "x86.avx512bf16.dpbf16ps.{bits}", "bfdot": "aarch64.neon.bfdot"}


def dot_product_intrinsic(name: str, lanes: int) -> str:
    if name == "pmaddubsw":
        return {4: "x86.ssse3.pmadd.ub.sw.128", 8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}[lanes]
    if name == "pmaddwd":
        return {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}[lanes]
    return f"x86.avx512.vpdpbusd.{32 * lanes}" if name == "vpdpbusd" else f"aarch64.neon.{name}"


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def value_type(dtype: DType, lanes: int = 1) -> str:
    """The type of a value in a register, where a bool is one bit."""
    return vector_of("i1", lanes) if dtype is BOOL else memory_type(dtype, lanes)


def memory_type(dtype: DType, lanes: int = 1) -> str:
    """The type of a value in memory. Narrow floats are integers of their bits, and a bool takes a byte."""
    return vector_of("float" if dtype is FLOAT32 else "double" if dtype is FLOAT64 else f"i{dtype.bits}", lanes)


def literal(constant: Const, lanes: int) -> str:
    dtype, value = constant.dtype, constant.value
    if dtype is BOOL:
        text = "true" if value else "false"
    elif dtype.is_narrow_float:
        text = str(np.asarray(value, dtype.numpy).view(np.int16))
    elif dtype.is_float:
        text = "0x" + struct.pack(">d", value).hex()
    else:
        half = 1 << (dtype.bits - 1)
        text = str((int(value) + half) % (2 * half) - half)
    return text if lanes == 1 else f"splat ({value_type(dtype)} {text})"


def integer_vector(element: str, values: Iterable[int]) -> str:
    return "<" + ", ".join(f"{element} {value}" for value in values) + ">"


def conversion(source: DType, result: DType) -> str:
    """The instruction for a cast between types that LLVM has, other than float to integer."""
    if source.is_float:
        return "fpext" if result.size > source.size else "fptrunc"
    signed = source.kind == "signed"
    if result.is_float:
        return "sitofp" if signed else "uitofp"
    if source is BOOL or result.size > source.size:
        return "sext" if signed else "zext"
    return "trunc" if result.size < source.size else "bitcast"
