"""RoIAlign (He et al., 2017): pools bilinear samples from regions of channels-last images into grids of bins.

The number of samples may depend on a region's size, so it is an opaque operator. Vector lanes take the channels.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tilery.graph.builder import Value, apply
from tilery.graph.conditions import holds
from tilery.graph.opaque import LoopOperator, LoweringContext, OpaqueBody, only_a_type
from tilery.graph.operator import register
from tilery.graph.ops import checks
from tilery.graph.ops.checks import shape_text
from tilery.graph.ops.composition import composite, dtype_of, named, shape_of, typed, widened, with_dtype
from tilery.graph.ops.indices import checked_indices
from tilery.graph.ops.tasks import most, parallel_for, tasks_for, thread_count
from tilery.graph.types import Tensor
from tilery.ir import build
from tilery.ir.compute.definition import Compute
from tilery.ir.expressions import Buffer, Expr, Size, Var
from tilery.ir.statements import Assign, Block, Function, Store, branch, loop
from tilery.support.dtypes import FLOAT32, FLOAT64, INDEX, INT64, Array
from tilery.support.errors import GraphError
from tilery.support.keywords import formerly

_CYCLES_PER_RESULT = 2
_MAX_SAMPLES = 1 << 24
"""Along one axis of a bin. A larger number has no exact float32."""
_MARGIN = 3
"""Samples outside the image are 0. Only this many of them are visited on each side, so a huge region costs no more."""


class _Samples(NamedTuple):
    """The samples of one bin along one axis."""

    total: Expr
    counter: Var
    visited: Expr
    is_inside: Expr
    taps: Sequence[tuple[Expr, Expr]]
    """The index and the weight of each of the two neighbours."""


@register("roi_align")
class _RoiAlign(LoopOperator):
    def __init__(self, output_size: Any, spatial_scale: Any, sampling_ratio: Any, aligned: Any, mode: Any) -> None:
        self._bins, self._ratio = (
            checks.pair(output_size, "output_size", 1),
            checks.integer(sampling_ratio, "sampling_ratio", 0),
        )
        self._scale, self._aligned = (
            float(checks.number(spatial_scale, "spatial_scale")),
            checks.flag(aligned, "aligned"),
        )
        self._is_max = checks.option(mode, "mode", ("avg", "max")) == "max"
        attrs = {"output_size": self._bins, "spatial_scale": self._scale, "sampling_ratio": self._ratio}
        super().__init__("roi_align", attrs | {"aligned": self._aligned, "mode": mode}, self._define)

    def _define(self, x: Buffer, boxes: Buffer, images: Buffer) -> Compute:
        ranks = [len(each.shape) for each in (x, boxes, images)]
        if ranks != [4, 2, 1] or any(map(checks.differ, boxes.shape, (*images.shape, 4))):
            raise GraphError(
                "x is NHWC, the boxes are [regions, 4] and their images [regions]; "
                f"got {shape_text(x)}, {shape_text(boxes)} and {shape_text(images)}"
            )
        if x.dtype not in (FLOAT32, FLOAT64) or boxes.dtype is not x.dtype or images.dtype is not INT64:
            raise GraphError(f"takes floats and boxes of their dtype, got {x.dtype} and {boxes.dtype}")
        if not all(holds(size > 0) for size in x.shape[1:3]):
            raise GraphError(f"the images must not be empty, got {shape_text(x)}")
        return only_a_type([*images.shape, *self._bins, x.shape[3]], x.dtype)

    @formerly(inputs="tensors")
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.forward_types([Tensor(tensor).type for tensor in inputs])
        x, boxes, images = (Tensor(tensor).numpy() for tensor in inputs)
        result = np.zeros((len(boxes), *self._bins, x.shape[3]), x.dtype)
        for region, *place in np.ndindex(result.shape[:3]):
            (down, rows, row_weights), (across, columns, column_weights) = (
                self._taps(boxes[region, 1 - axis :: 2], place[axis], self._bins[axis], x.shape[1 + axis])
                for axis in (0, 1)
            )
            weights = np.outer(row_weights, column_weights)[..., None]
            is_inside = np.outer(row_weights >= 0, column_weights >= 0)[..., None]
            terms = np.where(is_inside, x[images[region]][np.ix_(rows, columns)] * weights, 0)
            if terms.size:
                result[(region, *place)] = terms.max((0, 1)) if self._is_max else terms.sum((0, 1)) / (down * across)
        return [Tensor(result)]

    def _taps(self, ends: Array, number: int, bins: int, size: int) -> tuple[int, Array, Array]:
        """For the interpreter: the number of a bin's samples, and their neighbours' indices and weights, or -1."""
        with np.errstate(all="ignore"):
            start, end = ends * self._scale - 0.5 * self._aligned
            width = (end - start if self._aligned else np.maximum(end - start, 1)) / bins
            total = self._ratio or int(np.clip(np.nan_to_num(np.ceil(width)), 0, _MAX_SAMPLES))
            places = start + number * width + (np.arange(total, dtype=ends.dtype) + 0.5) * width / total
        is_inside = (places >= -1) & (places <= size)
        places = np.clip(places[is_inside], 0, size - 1)
        low, outside = places.astype(int), np.ones(int(not is_inside.all()), int)
        indices = np.concatenate([low, np.minimum(low + 1, size - 1), 0 * outside])
        return total, indices, np.concatenate([1 - (places - low), places - low, -outside])

    def _samples(self, ends: Sequence[Expr], number: Expr, bins: int, size: Size) -> _Samples:
        start, end = (each * self._scale - 0.5 * self._aligned for each in ends)
        dtype = start.dtype
        width = (end - start if self._aligned else build.op("max", end - start, 1)) / bins
        start += build.cast(number, dtype) * width
        if self._ratio:
            first, total = build.index(0), build.index(self._ratio)
            visited = total
        else:  # samples are more than half a pixel apart
            total = _clamped(build.cast(build.op("ceil", width), INDEX), _MAX_SAMPLES)
            before = build.cast((-1 - start) / width * build.cast(total, dtype) - _MARGIN, INDEX)
            first = _clamped(before, build.op("max", total - 1, 0))
            visited = build.op("min", total - first, 2 * (size + 1 + _MARGIN))
        counter = build.counter("sample", visited)
        place = start + (build.cast(first + counter, dtype) + 0.5) * width / build.cast(total, dtype)
        is_inside = (place >= -1) & (place <= build.cast(build.index(size), dtype))
        place = build.op("min", build.op("max", place, 0), build.cast(build.index(size - 1), dtype))
        low = _clamped(build.cast(place, INDEX), size - 1)
        fraction = place - build.cast(low, dtype)
        taps = [(low, 1 - fraction), (build.op("min", low + 1, size - 1), fraction)]
        return _Samples(total, counter, visited, is_inside, taps)

    def body(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], context: LoweringContext) -> OpaqueBody:
        parameters = [Buffer(each.name, each.dtype, each.shape) for each in (*inputs, *outputs)]
        x, boxes, images, result = parameters
        channels, column = build.index(x.shape[3]), build.counter("bin", self._bins[1])
        channel = build.counter("channel", channels)
        lanes = min(context.target.lanes(x.dtype), 1 << max(1, most(channels) - 1).bit_length())

        def pool(task: Expr) -> Block:
            region, row = task // self._bins[0], task % self._bins[0]
            down, across = (
                self._samples([boxes[region, 1 - axis], boxes[region, 3 - axis]], number, self._bins[axis], size)
                for axis, (number, size) in enumerate(zip((row, column), x.shape[1:3], strict=True))
            )
            own, count = (region, row, column, channel), down.total * across.total

            def assign(value: Expr) -> Block:
                return loop(channel, channels, (Store(result, own, value),), "vector", lanes)

            # What is the same for all channels is held in variables, outside their loop.
            image = _clamped(build.cast(images[region], INDEX), x.shape[0] - 1)
            held: list[Assign] = []
            terms = []
            for (i, first), (j, second) in product(down.taps, across.taps):
                pixel, weight = Var("pixel", low=0), Var("weight", x.dtype)
                held += Assign(pixel, build.ravel([image, i, j], x.shape[:3])), Assign(weight, first * second)
                terms.append(weight * x[(*build.unravel(pixel, x.shape[:3]), channel)])
            primitive = "max" if self._is_max else "add"
            sample = reduce(lambda a, b: build.op(primitive, a, b), terms)
            step = branch(
                down.is_inside & across.is_inside,
                (*held, *assign(build.op(primitive, result[own], sample))),
                assign(build.op("max", result[own], 0)) if self._is_max else (),
            )
            start = build.select(count > 0, build.const(x.dtype.lowest if self._is_max else 0, x.dtype), 0)
            steps = (
                *assign(start),
                *loop(down.counter, down.visited, loop(across.counter, across.visited, step)),
                *(() if self._is_max else assign(result[own] * (1 / build.cast(build.op("max", count, 1), x.dtype)))),
            )
            return loop(column, build.index(self._bins[1]), steps)

        tasks = tasks_for(thread_count(_CYCLES_PER_RESULT * result.elements, context.target))
        steps = branch(build.index(x.elements) > 0, parallel_for("row", result.shape[0] * self._bins[0], tasks, pool))
        return OpaqueBody(Function(self.name, (*parameters, context.record), steps), ())


def _clamped(index: Expr, highest: Size) -> Expr:
    return build.op("min", build.op("max", index, 0), highest)


@composite
def roi_align(
    x: Any,
    boxes: Any,
    batch_indices: Any,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = False,
    mode: str = "avg",
    *,
    name: str | None = None,
) -> Value:
    """Pools each box (x1, y1, x2, y2) of the NHWC image that its index names, to [boxes, *output_size, C].

    A bin has `sampling_ratio` samples along each axis, or for 0 one for each pixel. `aligned` puts a pixel's centre
    at a half. The mode "max" is ONNX's: the largest of the samples' weighted neighbours.
    """
    x, boxes = typed(x), typed(boxes)
    if not dtype_of(x).is_float or len(shape_of(x)) != 4:
        raise GraphError(f"x must be an NHWC tensor of floats, got {x.dtype} of shape {x.shape}")
    images = checked_indices(typed(batch_indices), shape_of(x)[0], name or "roi_align")
    attrs = {"output_size": output_size, "spatial_scale": spatial_scale, "sampling_ratio": sampling_ratio}
    operands = [widened(x), with_dtype(boxes, dtype_of(x).arithmetic), images]
    pooled = apply("roi_align", operands, attrs | {"aligned": aligned, "mode": mode}, None)
    return named(with_dtype(pooled, dtype_of(x)), name)
