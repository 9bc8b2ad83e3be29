"""Running sums and products, against NumPy and ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers.harness import RUNNABLE_CPUS, check, graph_of, integers, normal
from helpers.models import assert_agrees, model_of
from helpers.operators import check_everywhere

import tilery
import tilery.op as O
from tilery.graph.ops.cumulative import logcumsumexp

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool"]


def scanned(function, x, axis, exclusive=False, reverse=False):
    x = np.moveaxis(x.astype(np.float64), axis, 0)[:: -1 if reverse else 1]
    if exclusive:
        x = np.concatenate([np.full_like(x[:1], function is np.cumprod), x[:-1]])
    return np.moveaxis(function(x, 0)[:: -1 if reverse else 1], 0, axis)


@pytest.mark.parametrize("seed", range(24))
def test_random_scans_take_their_terms_in_order(seed, through_triton):
    random = np.random.default_rng(seed)
    shape = [[5, 300, 3], [7, 9000], [9, 2100], [67, 31, 37], [1, 50_000], [3, 1, 2]][seed % 6]
    shape, name = tuple(map(int, random.permutation(shape))), random.choice(["cumsum", "cumprod"])
    axis, dtype = int(random.integers(-len(shape), len(shape))), random.choice(["float32", "float64"])
    options = {"exclusive": bool(random.integers(2)), "reverse": bool(random.integers(2))}
    x = 1 + normal(shape, dtype) / 100
    expected = scanned(getattr(np, name), x, axis, **options).astype(dtype)
    cpu = RUNNABLE_CPUS[seed % len(RUNNABLE_CPUS)]
    tolerance = through_triton * (1e-12 if dtype == "float64" else 2e-7)  # a GPU joins the terms as a tree
    check(lambda x: getattr(O, name)(x, axis, **options), [x], expected, tolerance, cpu=cpu)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_widen_and_wrap_as_in_numpy(dtype):
    x, narrow = (integers((40, 11), dtype) * 37).astype(dtype), "int8" if dtype == "bool" else dtype
    expected = x.cumsum(0), x.cumprod(1), x.cumsum(), x.cumsum(0, narrow)
    check(lambda x: (O.cumsum(x, 0), O.cumprod(x, 1), O.cumsum(x), O.cumsum(x, 0, narrow)), [x], expected)


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
def test_narrow_floats_round_each_result_once(dtype):
    x = np.ones((5000, 3), dtype)
    check(lambda x: O.cumsum(x, 0), [x], x.astype("float32").cumsum(0).astype(dtype))


@pytest.mark.cpu
def test_a_long_float32_sum_does_not_drift():
    x = np.ones(20_000_000, "float32")
    result = tilery.compile(graph_of(O.cumsum, x))(x)
    np.testing.assert_array_equal(result[999::1000], np.arange(1000, x.size + 1, 1000).astype("float32"))


@pytest.mark.cpu
def test_special_values_spread_only_forwards():
    x = np.array([[-0.0, -0.0, 1, np.inf, 2, -np.inf, 3], [0, 1e200, 1e200, 1, np.nan, 1, 1]])
    with np.errstate(all="ignore"):
        module = check(lambda x: (O.cumsum(x, 1), O.cumprod(x, 1)), [x], (x.cumsum(1), x.cumprod(1)))
    assert np.signbit(module(x)[0][0, :2]).all()


@pytest.mark.parametrize(("shape", "axis"), [((0, 3), 0), ((0, 3), 1), ((2, 0), None), ((), None)])
def test_empty_tensors_and_numbers(shape, axis):
    x = normal(shape)
    check(lambda x: O.cumsum(x, axis, exclusive=bool(shape)), [x], x.cumsum(axis))


def test_mistakes_are_named():
    x = O.tensor((2, 3), "float32")
    with pytest.raises(tilery.GraphError, match=r"cumsum: \(2,\) must be distinct axes of a tensor of shape \(2, 3\)"):
        O.cumsum(x, 2)
    with pytest.raises(tilery.GraphError, match="cumprod: reverse must be True or False, got 'yes'"):
        O.cumprod(x, reverse="yes")


@pytest.mark.parametrize("dtype", ["float", "int32"])
@pytest.mark.parametrize("attributes", ["", "<exclusive=1>", "<reverse=1>", "<exclusive=1, reverse=1>"])
def test_onnx_cumsum(attributes, dtype):
    model = model_of(f"({dtype}[9,70] x) => ({dtype}[9,70] y) {{ y = CumSum{attributes}(x, a) }}", a=np.array(-1))
    assert_agrees(model, integers((9, 70), dtype.replace("float", "float32")), tolerance=0)


def test_logcumsumexp_does_not_overflow():
    x = normal((40, 21)) * 300
    x[:3, 0], x[5:7, 1], x[9, 2] = -np.inf, np.inf, np.nan
    expected = [torch.logcumsumexp(torch.tensor(x), axis).numpy() for axis in (0, 1)]
    check_everywhere(lambda x: (logcumsumexp(x, 0), logcumsumexp(x, 1)), [x], expected, 1e-6)
