"""Scatters, against loops in Python and ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from helpers.harness import RUNNABLE_CPUS, Fenced, check, graph_of, integers, normal
from helpers.models import assert_agrees, model_of
from helpers.operators import check_everywhere

import tilery
import tilery.op as O
from tilery.support.errors import KernelBoundsError

REDUCTIONS = {None: lambda old, new: new, "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
DTYPES = ["bool", "int8", "uint16", "int32", "uint64", "float16", ml_dtypes.bfloat16, "float32", "float64"]


def by_elements(x, indices, updates, axis, reduction):
    """One step along the axis at a time, in which no two updates meet."""
    result, indices, updates = (np.moveaxis(each, axis, 0) for each in (x.copy(), indices, updates))
    others = np.indices(indices.shape[1:], sparse=True)
    for index, update in zip(indices, updates, strict=True):
        result[(index, *others)] = REDUCTIONS[reduction](result[(index, *others)], update)
    return np.moveaxis(result, 0, axis)


def by_slices(x, indices, updates, reduction):
    result = x.copy()
    for place in np.ndindex(indices.shape[:-1]):
        result[tuple(indices[place])] = REDUCTIONS[reduction](result[tuple(indices[place])], updates[place])
    return result


@pytest.mark.sample(8)
@pytest.mark.parametrize("seed", range(25))
def test_random_scatters_of_elements(seed):
    random, reduction = np.random.default_rng(seed), list(REDUCTIONS)[seed // 5]
    shape = tuple(map(int, random.permutation([[900], [40, 700], [3, 200, 130], [1, 5, 2], [2, 9, 30, 40]][seed % 5])))
    axis = int(random.integers(-len(shape), len(shape)))
    counts = [size if seed % 2 else int(random.integers(size // 2, size)) + 1 for size in shape]
    counts[axis] = int(random.integers(1, 2 * shape[axis] + 1))
    indices = random.integers(-shape[axis], shape[axis], counts, random.choice(["int16", "int32", "int64"]))
    inputs = [normal(shape), indices, normal(tuple(counts), seed=1)]
    check(lambda *xs: O.scatter_elements(*xs, axis, reduction), inputs, by_elements(*inputs, axis, reduction))


@pytest.mark.parametrize("seed", range(25))
def test_random_scatters_of_slices(seed):
    random, reduction = np.random.default_rng(seed), list(REDUCTIONS)[seed // 5]
    shape = [(900,), (301, 333), (7, 5, 3), (13, 21, 70), (40_000, 2)][seed % 5]
    depth, rows = int(random.integers(seed % 5 != 2, len(shape) + 1)), [(), (200,), (9, 17)][seed % 3]
    sizes = np.array(shape[:depth], int)
    inputs = [normal(shape), random.integers(-sizes, sizes, (*rows, depth)), normal((*rows, *shape[depth:]), seed=1)]
    cpu = RUNNABLE_CPUS[seed % len(RUNNABLE_CPUS)]
    check(lambda *xs: O.scatter_nd(*xs, reduction), inputs, by_slices(*inputs, reduction), cpu=cpu)


@pytest.mark.sample(3)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_reduction_in_every_dtype(dtype):
    x, updates, rows = integers((3, 19), dtype), integers((4, 19), dtype, 1), np.array([[2], [0], [2], [2]], "uint8")
    if x.dtype.kind not in "iub":
        x[0, :2], updates[0, 3], updates[3, 4] = np.nan, np.nan, np.nan
    with np.errstate(all="ignore"):
        expected = tuple(by_slices(x, rows, updates, each) for each in REDUCTIONS)
    check(lambda *xs: tuple(O.scatter_nd(*xs, each) for each in REDUCTIONS), [x, rows, updates], expected)
    inputs = [x, np.tile(rows, 19), updates]
    check(lambda *xs: tuple(O.scatter_elements(*xs, 0, each) for each in REDUCTIONS), inputs, expected)


def test_narrow_floats_round_once():
    inputs = [np.zeros(2, "float16"), np.ones(4096, "int64"), np.ones(4096, "float16")]
    check(lambda *xs: O.scatter_elements(*xs, reduction="add"), inputs, np.array([0, 4096], "float16"))


@pytest.mark.parametrize(("size", "count"), [(4, 0), (0, 0)])
def test_no_updates(size, count):
    x, updates = normal((size, 3)), normal((count, 3))
    check(O.scatter_elements, [x, np.zeros((count, 3), "int64"), updates], x)
    check(O.scatter_nd, [x, np.zeros((count, 1), "int64"), updates], x)


@pytest.mark.parametrize("wrong", [300, -301, 2**62, -(2**63)])
@pytest.mark.parametrize(("function", "columns"), [(O.scatter_elements, 200), (O.scatter_nd, 1)])
def test_an_index_out_of_range_raises_and_writes_nothing_outside(function, columns, wrong):
    x, indices, updates = normal((300, 200)), np.zeros((250, columns), "int64"), normal((250, 200))
    graph, out = graph_of(lambda *xs: function(*xs, name="write"), x, indices, updates), Fenced(x.shape, x.dtype)
    module, indices[7, 0] = tilery.compile(graph), wrong
    message = f"index {wrong} at position {7 * columns} is out of range for a size of 300, in 'write'"
    for call in (lambda *xs: module(*xs, out=out.array), lambda *xs: graph.forward(xs)):
        with pytest.raises(KernelBoundsError, match=message):
            call(x, indices, updates)
    assert out.is_intact()


def test_slices_are_written_from_each_samples_start():
    x, starts, updates = normal((2, 3, 7, 4)), np.array([1, 4], "int32"), normal((2, 3, 3, 4))
    expected = [x.copy() for _ in range(3)]
    for sample, start in enumerate(starts):
        expected[0][sample, :, start : start + 3] = expected[1][sample, :, :3] = updates[sample]
        expected[2][sample][:, (np.arange(3) + start + 2) % 7] = updates[sample]

    def function(x, starts, updates):
        plain = O.scatter_slices(x, starts, updates), O.scatter_slices(x, None, updates)
        return *plain, O.scatter_slices(x, starts + 2, updates, 2, "wrap")

    check_everywhere(function, [x, starts, updates], expected)
    with pytest.raises(KernelBoundsError, match="3 position.* from 5 on do not fit an axis of 7, in 'scatter_slices'"):
        tilery.compile(graph_of(O.scatter_slices, x, starts, updates))(x, starts + 1, updates)


def test_each_coordinate_has_its_own_range():
    inputs = normal((9, 2)), np.array([[8, 1], [0, 2]]), normal((2,))
    with pytest.raises(KernelBoundsError, match="index 2 at position 3 is out of range for a size of 2"):
        tilery.compile(graph_of(O.scatter_nd, *inputs))(*inputs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, i: O.scatter_elements(x, i, x, reduction="sum"), "reduction must be None, 'add'"),
        (lambda x, i: O.scatter_elements(x, x, x), "indices must be integers"),
        (lambda x, i: O.scatter_elements(x, i, i), "updates must have the dtype of x, float32"),
        (lambda x, i: O.scatter_elements(x, i, x), "may be longer only along axis 0"),
        (lambda x, i: O.scatter_elements(x, i, x, 1), r"updates must have the shape \(2, 4\)"),
        (lambda x, i: O.scatter_nd(x, i, x), "a number up to the rank of x"),
        (lambda x, i: O.scatter_slices(x, None, x), "scatter_slices: the axis must not be the batch's"),
        (lambda x, i: O.scatter_slices(x, i, x, 1), r"starts must have the shape \(2,\)"),
        (lambda x, i: O.scatter_slices(x, None, x, 1, "clip"), "mode must be one of 'raise', 'wrap'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tilery.GraphError, match=message):
        call(O.tensor((2, 3), "float32"), O.tensor((2, 4), "int64"))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_onnx_reductions(reduction):
    text = f"""(float[6,5] x, int64[9,5] i, int64[9,1] rows, float[9,5] u) => (float[6,5] y, float[6,5] z) {{
        y = ScatterElements<reduction="{reduction}">(x, i, u)
        z = ScatterND<reduction="{reduction}">(x, rows, u)
    }}"""
    indices = integers((9, 5), "int64")
    assert_agrees(model_of(text, 18), normal((6, 5)), indices, indices[:, :1].copy(), normal((9, 5)), tolerance=0)


def test_onnx_scatter_of_old_opsets():
    model = model_of("(float[2,5] x, int64[2,3] i, float[2,3] u) => (float[2,5] y) { y = Scatter<axis=1>(x, i, u) }", 9)
    assert_agrees(model, normal((2, 5)), np.array([[4, 0, 1], [2, 3, 0]]), normal((2, 3)), tolerance=0)


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 4]), ("circular", [6, 12])])
def test_onnx_tensor_scatter(mode, starts):
    text = (
        f'(float[2,3,7,4] c, float[2,3,3,4] u, int64[2] s) => (float y) {{ y = TensorScatter<mode="{mode}">(c, u, s) }}'
    )
    inputs = normal((2, 3, 7, 4)), normal((2, 3, 3, 4)), np.array(starts)
    assert_agrees(model_of(text, 24), *inputs, tolerance=0)


@pytest.mark.parametrize(("dtype", "expected"), [("float", [100.25, 7, -1.5]), ("int8", [100, 7, -2])])
def test_onnx_mean(dtype, expected):
    text = f"""({dtype}[3] x, int64[4] i, {dtype}[4] u) => ({dtype}[3] y) {{
        y = ScatterElements<reduction="mean">(x, i, u)
    }}"""
    module, kind = tilery.compile(tilery.from_onnx(model_of(text, 29))), dtype.replace("float", "float32")
    result = module(np.array([101, 7, 0], kind), np.array([0, 0, -1, 0]), np.array([100, 100, -3, 100], kind))
    assert result.tolist() == expected
