"""Random numbers from a counter-based generator.

Element n of a tensor is the counter n, encrypted with a key. That is an elementwise formula, so it is vectorised and
fused like any other, and no schedule or thread count changes a number. All state is in the key, which `random_key`
makes anew in each call.
"""

import math
from typing import Any

import numpy as np

from tilery.graph.builder import Value, apply, constant
from tilery.graph.operator import Operator, register
from tilery.graph.ops import checks
from tilery.graph.ops.composition import composite, dtype_of, named, shape_of, typed, with_dtype, with_shape
from tilery.graph.ops.creation import iota
from tilery.graph.ops.cumulative import cumsum
from tilery.graph.ops.elementwise import cos, exp, log, minimum, sqrt, where
from tilery.graph.ops.movement import expand_dims
from tilery.graph.ops.reduction import max_, sum_
from tilery.graph.ops.threefry import random_words
from tilery.ir import build
from tilery.ir.compute.definition import Compute, axes_over
from tilery.ir.expressions import Buffer
from tilery.support.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT64, DType, as_dtype
from tilery.support.errors import GraphError
from tilery.support.integer_checks import whole_number


@register("threefry")
def _threefry() -> Operator:
    def define(key: Buffer, counters: Buffer) -> Compute:
        if key.dtype is not UINT64 or key.shape:
            raise GraphError(f"a key is one uint64, as random_key gives; got {key.dtype}{checks.shape_text(key)}")
        if not counters.dtype.is_integer:
            raise GraphError(f"the counters must be integers, got {counters.dtype}")
        axes = axes_over(counters.shape)
        low, high = random_words(key[()], build.cast(counters[axes], UINT64))
        return Compute.of(axes, build.cast(low, UINT64) | (build.cast(high, UINT64) << 32))

    return Operator("threefry", {}, define)


def threefry(key: Any, counters: Any) -> Value:
    """64 random bits for each counter, as uint64. Those of one counter serve as a further, independent key."""
    return apply("threefry", [key, counters], {}, None)


@composite
def random_key(seed: int | None = None, *, name: str | None = None) -> Value:
    """A uint64 that is new in each call. With a seed, every module of the graph goes through the same sequence."""
    nonce: Value = apply("nonce", [], {"is_random": seed is None}, None)
    if seed is None:
        return named(nonce, name)
    seed = whole_number(seed, "seed", 0, 2**64 - 1, GraphError)
    return named(threefry(constant(np.uint64(seed)), nonce), name)


def _float_dtype(dtype: Any) -> DType:
    if not (result := as_dtype(dtype)).is_float:
        raise GraphError(f"the dtype must be a float, got {result}")
    return result


def _finite(value: Any, what: str) -> float:
    if not math.isfinite(number := checks.number(value, what)):
        raise GraphError(f"{what} must be finite, got {number}")
    return float(number)


def _fraction(bits: Value, dtype: DType) -> Value:
    """The highest bits as a number from 0 to below 1. It takes as many as `dtype` holds exactly."""
    digits = dtype.fraction_bits + 1
    whole = with_dtype(bits >> (64 - digits), INT64 if digits > 31 else INT32)
    fraction: Value = with_dtype(whole, dtype.arithmetic) * 2.0**-digits
    return fraction


@composite
def random_uniform(
    key: Any, shape: Any, low: float = 0, high: float = 1, dtype: Any = "float32", *, name: str | None = None
) -> Value:
    """Numbers from `low` to below `high`. The same key gives the same numbers."""
    sizes, element = checks.sizes(shape), _float_dtype(dtype)
    if (low := _finite(low, "low")) > (high := _finite(high, "high")):
        raise GraphError(f"low must not exceed high, got {low} and {high}")
    with np.errstate(over="ignore"):
        ends, width = np.array([high, low], element.numpy), np.array(high - low, element.arithmetic.numpy)
    if not (np.isfinite(ends).all() and np.isfinite(width)):
        raise GraphError(f"the range from {low} to {high} is too wide for {element}")
    values = _fraction(threefry(key, iota(math.prod(sizes))), element)
    if (low, high) != (0, 1):  # rounding could reach `high`
        values = minimum(values * (high - low) + low, float(np.nextafter(*ends)))
    return named(with_shape(with_dtype(values, element), sizes), name)


@composite
def random_normal(
    key: Any, shape: Any, mean: float = 0, scale: float = 1, dtype: Any = "float32", *, name: str | None = None
) -> Value:
    """Normal numbers with the standard deviation `scale`, by the Box-Muller transform."""
    sizes, element = checks.sizes(shape), _float_dtype(dtype)
    counters, wide = iota(math.prod(sizes)), element.arithmetic
    bits = threefry(key, counters)
    more_bits = bits << 32 if wide is FLOAT32 else threefry(key, -1 - counters)
    radius = sqrt(-2 * log(1 - _fraction(bits, wide)))
    values = radius * cos(2 * math.pi * _fraction(more_bits, wide))
    values = values * _finite(scale, "scale") + _finite(mean, "mean")
    return named(with_shape(with_dtype(values, element), sizes), name)


@composite
def random_bernoulli(key: Any, probabilities: Any, *, name: str | None = None) -> Value:
    """Bools, each of which is true with its probability."""
    wide = _float_dtype(dtype_of(probabilities := typed(probabilities)).name).arithmetic
    return named(random_uniform(key, shape_of(probabilities), dtype=wide) < with_dtype(probabilities, wide), name)


@composite
def random_categorical(key: Any, logits: Any, count: Any = 1, *, name: str | None = None) -> Value:
    """Draws `count` int64 indices into the last axis, with replacement, in proportion to exp(logits).

    It inverts the cumulative distribution. The draws take the place of the last axis.
    """
    _float_dtype((logits := typed(logits)).dtype)
    if not (sizes := shape_of(logits)):
        raise GraphError("the logits need an axis of classes")
    wide = with_dtype(logits, FLOAT64)
    peak = max_(wide, -1, True)
    cumulative = cumsum(where(wide == peak, 1, exp(wide - peak)), -1)  # an infinite peak less itself is NaN
    thresholds = random_uniform(key, [*sizes[:-1], count], dtype=FLOAT64) * cumulative[..., -1:]
    return named(sum_(expand_dims(cumulative, -2) <= expand_dims(thresholds, -1), -1), name)


@composite
def dropout(key: Any, x: Any, probability: float) -> tuple[Value, Value]:
    """x with elements zeroed at that rate and the others scaled to keep the mean; and which were kept, as bools."""
    dtype = _float_dtype((x := typed(x)).dtype)
    if not 0 <= (rate := _finite(probability, "the probability")) <= 1:
        raise GraphError(f"the probability must be from 0 to 1, got {rate}")
    is_kept = random_uniform(key, shape_of(x)) >= rate
    factors = with_dtype(is_kept, dtype.arithmetic) * (1 / (1 - rate) if rate < 1 else 0)
    return with_dtype(with_dtype(x, dtype.arithmetic) * factors, dtype), is_kept
