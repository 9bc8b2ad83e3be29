"""The operators, and the functions that build a graph from them: `import tilery.op as O`.

Where NumPy has a function, the operator takes its name, its arguments and, but for the few differences that
docs/reference.md lists, its rules. Importers of models map their operators onto these.
The definitions are in `graph/ops`, and those that are tile kernels in `kernels`.
"""

# isort: skip_file
from tilery.kernels import group_norm  # noqa: F401 - a graph file may name its operator
from tilery.graph.builder import constant, graph, inputs, outputs, tensor
from tilery.graph.ops.activations import (
    celu, elu, gelu, gelu_tanh, hardsigmoid, hardswish, leaky_relu, mish, relu, selu, sigmoid, silu, softplus, softsign,
)  # fmt: skip
from tilery.graph.ops.concatenation import concatenate, stack
from tilery.graph.ops.contraction import einsum, matmul
from tilery.graph.ops.creation import arange, eye, full, shape, size
from tilery.graph.ops.custom import compute, reduce_axis
from tilery.graph.ops.elementwise import (
    abs_, add, bitwise_and, bitwise_not, bitwise_or, bitwise_xor, cast, ceil, clip, cos, cosh, div, equal, erf, exp,
    exp2, expm1, floor, floor_divide, fmod, greater, greater_equal, isfinite, isinf, isnan, left_shift, less,
    less_equal, log, log1p, log2, logical_and, logical_not, logical_or, logical_xor, maximum, minimum, mod, mul,
    negative, not_equal, power, reciprocal, right_shift, round, rsqrt, sign, sin, sinh, sqrt, square, sub, tan, tanh,
    true_divide, trunc, trunc_divide, where,
    arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh, bitcast, logaddexp,
)  # fmt: skip
from tilery.graph.ops.extrema import argmax, argmin, log_softmax, logsumexp
from tilery.graph.ops.fourier import dft, stft
from tilery.graph.ops.gather import gather_elements, gather_nd, grouped_matmul, one_hot, take, take_along_axis
from tilery.graph.ops.gradients import conv_input_gradient, conv_weight_gradient, norm_gradient, take_gradient
from tilery.graph.ops.iteration import loop, scan
from tilery.graph.ops.linear_attention import linear_attention
from tilery.graph.ops.movement import (
    broadcast_to, depth_to_space, expand_dims, flatten, moveaxis, reshape, space_to_depth, squeeze, swapaxes, tile,
    transpose, unflatten,
)  # fmt: skip
from tilery.graph.ops.padding import pad, pad2d, unpad
from tilery.graph.ops.quantisation import dequantize, quantize
from tilery.graph.ops.random_numbers import (
    dropout, random_bernoulli, random_categorical, random_key, random_normal, random_uniform,
)  # fmt: skip
from tilery.graph.ops.reduction import all_, any_, max_, mean, min_, prod, sum_
from tilery.graph.ops.regions import roi_align
from tilery.graph.ops.resizing import resize
from tilery.graph.ops.rotary import rotary_embedding
from tilery.graph.ops.sampling import grid_sample
from tilery.graph.ops.cumulative import cumprod, cumsum, logcumsumexp
from tilery.graph.ops.scatter import scatter_elements, scatter_nd, scatter_slices
from tilery.graph.ops.selection import compress, cond, flatnonzero, nonzero
from tilery.graph.ops.slicing import flip, slice_, sliding_window_view, split, tril, triu
from tilery.graph.ops.sorting import argsort, sort, topk, unique
from tilery.graph.ops.state import assign
from tilery.graph.ops.suppression import non_max_suppression
from tilery.graph.ops.transposed import conv_transpose
from tilery.graph.ops.windows import avg_pool, avg_pool2d, conv, conv2d, max_pool, max_pool2d
from tilery.kernels.attention import attention
from tilery.kernels.attention_gradient import attention_gradient
from tilery.kernels.normalisation import layer_norm, rms_norm, softmax

abs, all, any, max, min, slice, sum = abs_, all_, any_, max_, min_, slice_, sum_
subtract, multiply, divide, astype = sub, mul, true_divide, cast

__all__ = [
    "graph", "tensor", "constant", "inputs", "outputs", "assign", "compute", "reduce_axis",
    "full", "arange", "eye", "one_hot", "shape", "size", "nonzero", "flatnonzero", "compress", "cond",
    "loop", "scan", "random_key", "random_uniform", "random_normal", "random_bernoulli", "random_categorical",
    "matmul", "einsum", "conv", "conv2d", "conv_transpose", "max_pool", "max_pool2d", "avg_pool", "avg_pool2d",
    "resize", "softmax", "log_softmax", "layer_norm", "rms_norm", "attention", "rotary_embedding",
    "linear_attention", "grouped_matmul", "grid_sample", "roi_align", "non_max_suppression", "dft", "stft",
    "conv_input_gradient", "conv_weight_gradient", "take_gradient", "norm_gradient", "attention_gradient", "dropout",
    "sort", "argsort", "topk", "unique",
    "reshape", "flatten", "unflatten", "expand_dims", "squeeze", "transpose", "swapaxes", "moveaxis",
    "broadcast_to", "tile", "depth_to_space", "space_to_depth",
    "slice", "split", "flip", "sliding_window_view", "triu", "tril", "concatenate", "stack", "pad", "pad2d", "unpad",
    "take", "take_along_axis", "gather_elements", "gather_nd", "scatter_elements", "scatter_nd", "scatter_slices",
    "sum", "mean", "prod", "max", "min", "any", "all", "argmax", "argmin", "logsumexp", "cumsum", "cumprod",
    "logcumsumexp",
    "add", "sub", "mul", "div", "true_divide", "floor_divide", "trunc_divide", "mod", "fmod", "power", "square",
    "subtract", "multiply", "divide", "astype", "quantize", "dequantize",
    "negative", "abs", "sign", "reciprocal", "maximum", "minimum", "clip", "where", "cast",
    "floor", "ceil", "trunc", "round",
    "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isnan", "isinf", "isfinite",
    "logical_and", "logical_or", "logical_xor", "logical_not",
    "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "left_shift", "right_shift",
    "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "erf",
    "arcsin", "arccos", "arctan", "arctan2", "arcsinh", "arccosh", "arctanh", "logaddexp", "bitcast",
    "relu", "leaky_relu", "elu", "selu", "celu", "gelu", "gelu_tanh", "sigmoid", "hardsigmoid", "silu", "hardswish",
    "softplus", "softsign", "mish",
]  # fmt: skip
