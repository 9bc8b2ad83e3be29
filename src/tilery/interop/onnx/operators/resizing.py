"""Resize, one axis at a time: each result is a weighted sum of a few entries, chosen at compile time."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

import tilery.op as O
from tilery.dtypes import Array
from tilery.interop.onnx.operators.shapes import taken
from tilery.interop.onnx.table import along, cast, dtype, integers, known, operator, position, require, shape, widened

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _sources(how: str, size: int, count: int, scale: np.floating[Any]) -> Array:
    """Where in the input each result lies, in the precision of `scale`."""
    places = np.arange(count, dtype=scale.dtype)
    centres = (places + 0.5) / scale - 0.5
    exact = scale * size
    conventions: dict[str, Array] = {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + size / 2 * (1 - count / exact),
        "pytorch_half_pixel": centres if count > 1 else np.zeros(count),
        "align_corners": places * (size - 1) / (count - 1) if count > 1 else np.zeros(count),
        "asymmetric": places / scale,
        "tf_half_pixel_for_nn": (places + 0.5) / scale,
    }
    return conventions[how]


def _weights(mode: str, distances: Array, a: float) -> Array:
    if mode == "linear":
        return np.asarray(1 - distances)
    near, far = (
        ((a + 2) * distances - (a + 3)) * distances**2 + 1,
        ((distances - 5) * distances + 8) * distances * a - 4 * a,
    )
    return np.asarray(np.where(distances <= 1, near, far))


@operator("Resize")
def _resize(
    x: Any, roi: Any = None, scales: Any = None, sizes: Any = None, *, opset: int, mode: str, axes: Any = None,
    coordinate_transformation_mode: str = "", cubic_coeff_a: float = 0, exclude_outside: int = 0,
    nearest_mode: str = "",
) -> Any:  # fmt: skip
    require(opset >= 11, "its form before opset 11")
    require(coordinate_transformation_mode != "tf_crop_and_resize", "cropping")
    require(mode == "nearest" or dtype(x).is_float, "interpolating integers")
    rank, counts = len(shape(x)), integers(sizes)
    result = x if mode == "nearest" else widened(x)
    for place, axis in enumerate(position(axis, rank) for axis in integers(axes, range(rank))):
        size = shape(x)[axis]
        # Which entry is the nearest depends on rounding, and torch and ONNX Runtime round to float32.
        scale = np.float32(counts[place] / size if counts else known(scales)[place])
        count = counts[place] if counts else int(scale * size)
        if count == size and scale == 1:
            continue
        precise = np.float64(count / size if counts else scale)
        sources = _sources(coordinate_transformation_mode, size, count, scale if mode == "nearest" else precise)
        if mode == "nearest":
            result = taken(result, axis, _ROUNDINGS[nearest_mode](sources).clip(0, size - 1).astype(np.int64))
            continue
        taps = np.floor(sources) + {"linear": np.arange(2), "cubic": np.arange(-1, 3)}[mode][:, None]
        weights = _weights(mode, abs(taps - sources), cubic_coeff_a)
        if exclude_outside:
            weights *= (taps >= 0) & (taps < size)
            weights /= weights.sum(0)
        pairs = zip(taps.clip(0, size - 1).astype(np.int64), weights.astype(dtype(result).numpy), strict=True)
        result = reduce(O.add, [taken(result, axis, tap) * along(weight, axis, rank) for tap, weight in pairs])
    return cast(result, dtype(x))
