"""The tile-kernel language, which follows PyAsc2: `import tilery.tile as asc2`.

    @jit function ─ frontend ─► tile program ─ cpu ─► loop IR
                                          └─ gpu ─► Triton

Its packages, in the order to read them. Each imports only those before it, and `cpu` and `gpu` only `program`:

    program      the tile program as data: its steps, verifier, printer and liveness
    language     the functions that kernels are written with, which check their arguments and issue steps
    frontend     partially evaluates a kernel's syntax tree, and records the steps as a program
    interpreter  runs the same function as Python, and evaluates each step at once on NumPy
    cpu          lowers a program to loop IR
    gpu          lowers a program to Triton source
    launching    `jit`, specialisation on arguments, launches, graph operators and export
    autotuning   `autotune`, which times configs and remembers the fastest

It may import `schedule` and the layers below. `language` takes its scalar functions and promotion rules from `graph`,
and `cpu` its register blocking from `schedule`.
"""

from typing import TYPE_CHECKING, Annotated, TypeAlias, TypeVar

from tilery.support import dtypes
from tilery.support.errors import KernelAssertionError, KernelBoundsError, KernelError, KernelTypeError
from tilery.tile.autotuning.decorator import TunedKernel, autotune
from tilery.tile.language.atomics import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xchg,
    atomic_xor,
)
from tilery.tile.language.control import (
    block_idx,
    block_num,
    ceildiv,
    device_assert,
    device_print,
    range,
    static_assert,
    static_range,
    sub_block_idx,
    sub_block_num,
)
from tilery.tile.language.creation import arange, bitcast, cast, full, full_like, number, zeros, zeros_like
from tilery.tile.language.elementwise import (
    abs,
    add,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    ceil,
    clamp,
    cos,
    cosh,
    div,
    equal,
    erf,
    exp,
    exp2,
    floor,
    gelu,
    greater,
    greater_equal,
    left_shift,
    less,
    less_equal,
    log,
    log2,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    mul,
    negative,
    not_equal,
    pow,
    relu,
    right_shift,
    round,
    rsqrt,
    sigmoid,
    sin,
    sinh,
    sqrt,
    sub,
    tan,
    tanh,
    where,
)  # fmt: skip
from tilery.tile.language.gathers import gather, scatter
from tilery.tile.language.global_tensors import global_tensor
from tilery.tile.language.masks import mask
from tilery.tile.language.matrix import matmul, matmul_acc, zeros_acc
from tilery.tile.language.memory import copy, copy_in, copy_out, prefetch
from tilery.tile.language.random_numbers import rand, randint, randn
from tilery.tile.language.reductions import (
    argmax,
    argmin,
    layer_norm,
    reduce_max,
    reduce_min,
    reduce_prod,
    reduce_sum,
    rms_norm,
    softmax,
)
from tilery.tile.language.rounding import RoundMode
from tilery.tile.language.scans import associative_scan, cumprod, cumsum
from tilery.tile.language.shapes import (
    broadcast_shapes,
    broadcast_tensors,
    broadcast_to,
    concat,
    expand_dims,
    flip,
    interleave,
    ravel,
    reshape,
    squeeze,
    transpose,
)
from tilery.tile.language.sorting import argsort, sort, topk
from tilery.tile.language.values import GlobalAddress, GlobalTensor, LocalTensor, PlainValue
from tilery.tile.launching.jit import jit
from tilery.tile.launching.kernel import Kernel
from tilery.tile.launching.operators import operator
from tilery.tile.program.locations import TensorLocation

if TYPE_CHECKING:  # inside a kernel such a parameter is its value
    _Constant = TypeVar("_Constant")
    ConstExpr: TypeAlias = Annotated[_Constant, "constant"]
else:
    from tilery.tile.language.function import ConstExpr

float16, bfloat16, float32, float64 = dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32, dtypes.FLOAT64
int8, int16, int32, int64 = dtypes.INT8, dtypes.INT16, dtypes.INT32, dtypes.INT64
uint8, uint16, uint32, uint64 = dtypes.UINT8, dtypes.UINT16, dtypes.UINT32, dtypes.UINT64
bool_, int_, float_ = dtypes.BOOL, dtypes.INT32, dtypes.FLOAT32

__all__ = [
    "jit", "Kernel", "operator", "autotune", "TunedKernel",
    "ConstExpr", "GlobalAddress", "GlobalTensor", "LocalTensor", "PlainValue",
    "TensorLocation", "RoundMode", "KernelError", "KernelTypeError", "KernelBoundsError", "KernelAssertionError",
    "float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "int64",
    "uint8", "uint16", "uint32", "uint64", "bool_", "int_", "float_",
    "global_tensor", "copy_in", "copy_out", "copy", "gather", "scatter",
    "atomic_add", "atomic_max", "atomic_min", "atomic_and", "atomic_or", "atomic_xor", "atomic_xchg", "atomic_cas",
    "full", "zeros", "full_like", "zeros_like", "arange", "concat", "cast", "bitcast", "number",
    "add", "sub", "mul", "div", "pow", "maximum", "minimum", "clamp", "logical_and", "logical_or", "logical_not",
    "equal", "not_equal", "greater", "greater_equal", "less", "less_equal",
    "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "left_shift", "right_shift", "where", "mask",
    "negative", "abs", "relu", "floor", "ceil", "round", "sqrt", "rsqrt", "exp", "exp2", "log", "log2",
    "sin", "cos", "tan", "sinh", "cosh", "tanh", "erf", "gelu", "sigmoid",
    "reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "argmax", "argmin", "softmax", "rms_norm", "layer_norm",
    "cumsum", "cumprod", "associative_scan", "sort", "argsort", "topk", "rand", "randn", "randint",
    "matmul", "zeros_acc", "matmul_acc",
    "reshape", "ravel", "transpose", "expand_dims", "squeeze", "flip", "interleave",
    "broadcast_to", "broadcast_shapes", "broadcast_tensors",
    "range", "static_range", "block_idx", "block_num", "sub_block_idx", "sub_block_num", "ceildiv",
    "static_assert", "device_assert", "device_print", "prefetch",
]  # fmt: skip
