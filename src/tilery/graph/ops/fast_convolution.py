"""Chooses among Winograd's algorithms for a convolution, and builds it from their transforms.

Before:  conv2d(x, w)
After:   winograd_results(for each entry of a patch, a matrix product of winograd_patches(x) with the transformed w)
"""

from tilery.graph.builder import Value, apply
from tilery.graph.ops.composition import is_constant, shape_of, typed
from tilery.graph.ops.contraction import einsum, matmul
from tilery.graph.ops.movement import reshape
from tilery.graph.ops.quantised_operands import is_widened
from tilery.graph.ops.winograd import ALGORITHMS, Algorithm
from tilery.graph.sizes import size_of
from tilery.ir.expressions import ceil_div
from tilery.ir.hints import estimate

_FEWEST_CHANNELS = 32
"""With fewer input or output channels, the transforms cost more than the products save."""
_ROWS_PER_FETCH = 20
"""Fetching a weight from memory takes as long as multiplying it with this many rows."""
_TRANSFORM_COST = 11
"""Transforming, storing and loading one number takes as long as this many multiplications."""
_MOST_SHARE = 0.95
"""An algorithm must take less than this share of the direct one's time, to be worth its memory and its rounding."""


def fastest_algorithm(convolution: Value) -> Algorithm | None:
    """For a conv2d node, by a cost model. None if it is better computed directly."""
    (x, w), attrs = map(typed, convolution.sources), convolution.operator.attrs
    *window, channels, filters = shape_of(w)
    applies = (
        (attrs["dilation"], attrs["groups"], window) == ((1, 1), 1, [3, 3])
        and x.type.dtype == w.type.dtype == "float32"
        and is_constant(w)
        and not is_widened(w)
    )
    if not applies or min(channels, filters) < _FEWEST_CHANNELS:
        return None
    batch, *plane, _ = shape_of(convolution)
    images, (height, width) = batch if isinstance(batch, int) else 1, (estimate(size_of(size)) for size in plane)

    def cost(algorithm: Algorithm) -> float:
        tiles = images * ceil_div(height, algorithm.tile) * ceil_div(width, algorithm.tile)
        transforms = tiles * _TRANSFORM_COST * (1 / channels + 1 / filters)
        return float(algorithm.patch**2 * (max(tiles, _ROWS_PER_FETCH) + transforms))

    best = min((each for each in ALGORITHMS if attrs["stride"] == (each.stride,) * 2), key=cost, default=None)
    return best if best and cost(best) < _MOST_SHARE * 9 * max(images * height * width, _ROWS_PER_FETCH) else None


def by_winograd(convolution: Value) -> Value | None:
    """What a conv2d node computes, by the `fastest_algorithm` if there is one."""
    if (algorithm := fastest_algorithm(convolution)) is None:
        return None
    (x, w), (_, *plane, filters), name = convolution.sources, shape_of(convolution), convolution.name
    patches = apply(
        "winograd_patches", [x], {"padding": convolution.operator.attrs["padding"], **algorithm.attrs}, name
    )
    weights = matmul(algorithm.filter_matrix, reshape(w, (9, -1)))
    weights = reshape(weights, (algorithm.patch, algorithm.patch, -1, filters))
    products = einsum("bhwpqc,pqcf->bhwpqf", patches, weights, name=name)
    return apply("winograd_results", [products], {"plane": plane, **algorithm.attrs}, None)
