"""Softmax, layer norm and RMS norm, along the last axis.

Rows that fit a tile are read once, several at a time. A longer row is read in up to three passes: two for its
statistics, and one to write the result.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilery import tile
from tilery.codegen.triton.targets import GpuTarget
from tilery.graph.builder import apply
from tilery.graph.operator import Operator, register
from tilery.graph.ops import checks
from tilery.graph.ops.movement import transpose
from tilery.graph.parallel_steps import Launches
from tilery.graph.sizes import size_of
from tilery.graph.types import TensorType
from tilery.ir.expressions import Buffer
from tilery.ir.hints import estimate
from tilery.support.dtypes import as_dtype
from tilery.support.errors import GraphError
from tilery.tile import ConstExpr
from tilery.tile.gpu.layout import padded
from tilery.tile.language.reductions import PIVOT_ELEMENTS
from tilery.tile.launching.operators import TileOperator, has_results
from tilery.tile.launching.placeholders import formula_of

_TILE_ELEMENTS = (8192, 2048, 512)
"""The longest row that is one tile. The first suits a CPU's L1; the others are for chips with less room."""
_BLOCK_ELEMENTS = 16384
"""The least work that is worth a block of its own."""
_OPEN_PART = 128
"""A row of open length is read this many elements at a time, so that a short one wastes little."""
_GPU_TILE, _GPU_ROW_BYTES = 2048, 1 << 16
"""On a GPU: the elements of short rows that make a block, and the longest row that its registers hold."""


@tile.jit
def _wide(x: Any) -> Any:
    return x.to(x.dtype.arithmetic)


@tile.jit
def _affine(values: Any, gamma: Any, beta: Any, start: Any, width: Any) -> Any:
    """values * gamma + beta, for the columns from `start`. Either weight may be None."""
    size = values.shape[-1]
    if gamma is not None:
        values = values * tile.copy_in(tile.global_tensor(gamma, [width]), [start], [size])
    if beta is not None:
        values = values + tile.copy_in(tile.global_tensor(beta, [width]), [start], [size])
    return values


@tile.jit
def _normalised(values: Any, kind: str, epsilon: Any) -> Any:
    if kind == "softmax":
        return tile.softmax(values)
    if kind == "rms_norm":
        return tile.rms_norm(values, 1, epsilon)
    return tile.layer_norm(values, 1, -0.0, epsilon)[0]  # unlike 0.0, adding -0.0 is compiled to nothing


@tile.jit
def _short_rows(
    x_ptr: Any,
    gamma: Any,
    beta: Any,
    out_ptr: Any,
    rows: int,
    width: ConstExpr[int],
    height: ConstExpr[int],
    kind: str,
    epsilon: float,
) -> None:
    """Several whole rows in each tile."""
    x, out = tile.global_tensor(x_ptr, [rows * width]), tile.global_tensor(out_ptr, [rows * width])
    share = tile.ceildiv(tile.ceildiv(rows, height), tile.block_num()) * height
    for row in range(tile.block_idx() * share, min(rows, (tile.block_idx() + 1) * share), height):
        values = _wide(tile.copy_in(x, [row * width], [height * width])).reshape(height, width)
        tile.copy_out(_affine(_normalised(values, kind, epsilon), gamma, beta, 0, width).ravel(), out, [row * width])


@tile.jit(portable=False)
def _rows_on_gpu(
    x_ptr: Any, gamma: Any, beta: Any, out_ptr: Any, rows: int, width: ConstExpr[int], height: ConstExpr[int],
    kind: str, epsilon: float,
) -> None:  # fmt: skip
    """A block has one tile of whole rows, which stays in its registers."""
    x, out = tile.global_tensor(x_ptr, [rows, width]), tile.global_tensor(out_ptr, [rows, width])
    values = _wide(tile.copy_in(x, [tile.block_idx() * height, 0], [height, width]))
    result = _affine(_normalised(values, kind, epsilon), gamma, beta, 0, width)
    tile.copy_out(result, out, [tile.block_idx() * height, 0])


@tile.jit
def _row_mean(x: Any, size: Any, pivot: Any, offset: Any, term: str) -> Any:
    """The mean of a function of x - pivot - offset. The parts add up in float64, since there may be very many."""
    (width,), total = x.shape, tile.cast(0, tile.float64)
    for column in range(0, width, size):
        part = _wide(tile.copy_in(x, [column], [size], pad_value=-math.inf)) - pivot - offset
        if term == "exp":
            total += tile.exp(part).sum()
        else:
            total += tile.where(
                tile.arange(size) < min(size, width - column), part**2 if term == "square" else part, 0
            ).sum()
    return tile.cast(total / width, x.dtype.arithmetic)


@tile.jit
def _long_rows(
    x_ptr: Any,
    gamma: Any,
    beta: Any,
    out_ptr: Any,
    rows: int,
    width: int,
    size: ConstExpr[int],
    kind: str,
    epsilon: float,
) -> None:
    """One row after another, `size` elements at a time."""
    x, out = tile.global_tensor(x_ptr, [rows, width]), tile.global_tensor(out_ptr, [rows, width])
    share = tile.ceildiv(rows, tile.block_num())
    for row in range(tile.block_idx() * share, min(rows, (tile.block_idx() + 1) * share)):
        _long_row(x[row], gamma, beta, out[row], width, size, kind, epsilon)


@tile.jit
def _long_row(x: Any, gamma: Any, beta: Any, out: Any, width: Any, size: Any, kind: str, epsilon: Any) -> None:
    """The pivot is softmax's maximum, or a layer norm's first estimate of the mean, which the offset then corrects."""
    pivot, offset = 0.0, 0.0
    if kind == "softmax":
        pivot = -math.inf
        for column in range(0, width, size):
            pivot = max(pivot, _wide(tile.copy_in(x, [column], [size], pad_value=-math.inf)).max())
    elif kind == "layer_norm":
        pivot = _wide(tile.copy_in(x, [0], [PIVOT_ELEMENTS])).sum() / min(width, PIVOT_ELEMENTS)
        offset = _row_mean(x, size, pivot, 0.0, "plain")
    if kind == "softmax":
        scale = 1 / (_row_mean(x, size, pivot, offset, "exp") * width)
    else:
        scale = tile.rsqrt(_row_mean(x, size, pivot, offset, "square") + epsilon)
    for column in range(0, width, size):
        part = _wide(tile.copy_in(x, [column], [size])) - pivot - offset
        tile.copy_out(
            _affine((tile.exp(part) if kind == "softmax" else part) * scale, gamma, beta, column, width), out, [column]
        )


def _weights_and_output(given: tuple[bool, bool], rest: Sequence[Any]) -> tuple[Any, Any, Any]:
    *weights, out = rest
    gamma, beta = (weights.pop(0) if is_given else None for is_given in given)
    return gamma, beta, out


def _launch_on_gpu(kind: str, epsilon: float, given: tuple[bool, bool], target: GpuTarget, x: Any, *rest: Any) -> None:
    tensors, rows, width = (x, *_weights_and_output(given, rest)), math.prod(x.shape[:-1]), x.shape[-1]
    if not isinstance(width, int) or width * max(4, x.dtype.itemsize) > _GPU_ROW_BYTES:
        size = min(padded(max(_OPEN_PART, estimate(formula_of(width)))), _GPU_ROW_BYTES // 16)
        _long_rows[rows](*tensors, rows, width, size, kind, epsilon)
        return
    height = min(max(1, _GPU_TILE // padded(width)), padded(estimate(formula_of(rows)) // target.multiprocessors))
    warps = max(1, min(height * padded(width) * max(4, x.dtype.itemsize) // 2048, 16))
    _rows_on_gpu[tile.ceildiv(rows, height)](*tensors, rows, width, height, kind, epsilon, num_warps=warps)


def _launch(kind: str, epsilon: float, given: tuple[bool, bool], elements: int, x: Any, *rest: Any) -> None:
    gamma, beta, out = _weights_and_output(given, rest)
    width = x.shape[-1]
    rows = math.prod(x.shape[:-1])
    if not isinstance(width, int):
        blocks = rows // tile.ceildiv(_BLOCK_ELEMENTS, width + _OPEN_PART) + 1
        _long_rows[blocks](x, gamma, beta, out, rows, width, _OPEN_PART, kind, epsilon)
        return
    if width > elements:
        _long_rows[rows](x, gamma, beta, out, rows, width, elements // 2, kind, epsilon)
        return
    height = max(1, min(elements // 4 // width, 32))
    if isinstance(rows, int):  # a height that divides the rows needs no masks
        height = max(each for each in range(1, height + 1) if rows % each == 0)
        blocks = min(rows // height, max(1, x.size // _BLOCK_ELEMENTS))
    else:
        blocks = x.size // (2 * _BLOCK_ELEMENTS) + 1
    _short_rows[blocks](x, gamma, beta, out, rows, width, height, kind, epsilon)


def _operator(kind: str, attrs: dict[str, Any], epsilon: float, given: tuple[bool, bool]) -> Operator:
    def output_type(x: TensorType, *weights: TensorType) -> TensorType:
        if not x.shape or not as_dtype(x.dtype).is_float or len(weights) != sum(given):
            raise GraphError(
                f"takes floats with at least one axis, and {sum(given)} weights; got {x} and {len(weights)}"
            )
        for weight in weights:
            sizes = [*(weight.shape or ()), x.shape[-1]]
            if len(sizes) != 2 or checks.differ(*map(size_of, sizes)):
                raise GraphError(f"gamma and beta need one element for each of the last axis of {x}, got {weight}")
        return x

    choices: list[Callable[..., None]] = [
        partial(_launch, kind, epsilon, given, elements) for elements in _TILE_ELEMENTS
    ]

    def for_gpu(inputs: Sequence[Buffer], outputs: Sequence[Buffer], target: GpuTarget) -> list[Launches]:
        return [
            Launches(partial(_launch_on_gpu, kind, epsilon, given, target), inputs, outputs, when=has_results(outputs))
        ]

    return TileOperator(kind, attrs, output_type, choices, is_built_in=True, for_gpu=for_gpu)


@register("softmax")
def _softmax() -> Operator:
    return _operator("softmax", {}, 0.0, (False, False))


@register("layer_norm")
def _layer_norm(epsilon: Any, gamma: Any, beta: Any) -> Operator:
    attrs = {"epsilon": float(checks.number(epsilon, "epsilon")), "gamma": bool(gamma), "beta": bool(beta)}
    return _operator("layer_norm", attrs, attrs["epsilon"], (bool(gamma), bool(beta)))


@register("rms_norm")
def _rms_norm(epsilon: Any, gamma: Any) -> Operator:
    attrs = {"epsilon": float(checks.number(epsilon, "epsilon")), "gamma": bool(gamma)}
    return _operator("rms_norm", attrs, attrs["epsilon"], (bool(gamma), False))


def softmax(x: Any, axis: int = -1, *, name: str | None = None) -> Any:
    """exp(x) / sum(exp(x)) along an axis."""
    rank, number = len(getattr(x, "shape", None) or ()), checks.integer(axis, "softmax: axis")
    if number == -1 or (rank and number == rank - 1):
        return apply("softmax", [x], {}, name)
    if not -rank <= number < rank:
        raise GraphError(f"softmax: the axis {number} needs an input that has it, got one of rank {rank or 'unknown'}")
    swap = list(range(rank))
    swap[number], swap[-1] = swap[-1], swap[number]
    return transpose(apply("softmax", [transpose(x, swap)], {}, None), swap, name=name)


def layer_norm(x: Any, gamma: Any = None, beta: Any = None, epsilon: float = 1e-5, *, name: str | None = None) -> Any:
    """(x - mean) / sqrt(variance + epsilon) * gamma + beta, along the last axis."""
    attrs = {"epsilon": epsilon, "gamma": gamma is not None, "beta": beta is not None}
    return apply("layer_norm", [each for each in (x, gamma, beta) if each is not None], attrs, name)


def rms_norm(x: Any, gamma: Any = None, epsilon: float = 1e-6, *, name: str | None = None) -> Any:
    """x / sqrt(mean(x²) + epsilon) * gamma, along the last axis."""
    attrs = {"epsilon": epsilon, "gamma": gamma is not None}
    return apply("rms_norm", [each for each in (x, gamma) if each is not None], attrs, name)
