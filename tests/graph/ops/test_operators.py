"""The core operators, interpreted and compiled, against NumPy or torch."""

import operator

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import references
from helpers.harness import RUNNABLE_CPUS, check, integers, normal

import tilery.op as O

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
DTYPES = ["float16", ml_dtypes.bfloat16, "float32", "float64", *INTEGERS]


@pytest.mark.cpu
@pytest.mark.sample(7)
@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (509, 1000, 384),
        (200, 300, 1100),
        (1, 1000, 700),
        (8, 770, 300),
        (8, 1024, 100),
        (20, 1024, 300),
        (49, 520, 600),
        (700, 1, 300),
        (300, 3, 200),
    ],
)
def test_matmul_in_each_regime_of_the_default_schedule(m, n, k, cpu):
    a, b, bias = integers((m, k)), integers((k, n), seed=1), integers((n,))
    check(O.matmul, [a, b], a @ b, cpu=cpu)
    check(lambda a, b: O.relu(a @ O.transpose(b) + bias), [a, b.T.copy()], np.maximum(a @ b + bias, 0), cpu=cpu)
    check(lambda a: O.transpose(a) @ O.constant(b), [a.T.copy()], a @ b, cpu=cpu)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)), ((5,), (5, 3)), ((4, 5), (5,)), ((2, 4, 5), (5, 3)), ((4, 5), (2, 5, 3)),
        ((2, 1, 4, 5), (3, 5, 19)), ((12, 64, 32), (12, 32, 64)), ((0, 5), (5, 3)), ((4, 0), (0, 3)), ((1, 1), (1, 1)),
    ],
)  # fmt: skip
def test_matmul_batches_as_numpy_does(left, right):
    a, b = integers(left), integers(right, seed=1)
    check(O.matmul, [a, b], a @ b)


def test_an_empty_reduction_still_gets_its_epilogue():
    bias = integers((20,))
    check(lambda a, b: a @ b + bias, [integers((3, 0)), integers((0, 20))], np.tile(bias, (3, 1)))


@pytest.mark.sample(4)
@pytest.mark.parametrize("dtype", DTYPES)
def test_matmul_in_every_dtype(dtype):
    a, b = integers((13, 700), dtype), integers((700, 70), dtype, 1)
    result = "int32" if a.itemsize == 1 else dtype
    check(O.matmul, [a, b], (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(result))


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
def test_narrow_floats_accumulate_in_float32(dtype):
    ones = np.ones((3, 8192), dtype)
    check(
        lambda x: (x @ O.transpose(x), O.sum(x, 1)),
        [ones],
        (np.full((3, 3), 8192, dtype), np.full(3, 8192, dtype)),
    )


def test_eight_bit_products_do_not_wrap():
    x, w = np.full((1, 3, 3, 40), 255, np.uint8), np.full((3, 3, 40, 17), -128, np.int8)
    check(O.conv2d, [x, w], np.full((1, 1, 1, 17), -128 * 255 * 360, np.int32))


@pytest.mark.sample(7)
@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    ("shape", "window", "filters", "options"),
    [
        ((1, 56, 56, 64), (3, 3), 64, {"padding": 1}),
        ((2, 7, 7, 400), (3, 3), 130, {"padding": 1}),
        ((1, 61, 59, 3), (7, 7), 64, {"stride": 2, "padding": 3}),
        ((3, 14, 14, 96), (1, 1), 200, {}),
        ((1, 28, 28, 64), (1, 1), 128, {"stride": (2, 2)}),
        ((1, 20, 21, 10), (3, 2), 9, {"stride": (2, 1), "dilation": (2, 3)}),
        ((2, 57, 57, 72), (3, 3), 72, {"padding": 1, "groups": 72}),
        ((1, 15, 15, 8), (5, 5), 24, {"stride": 2, "padding": 2, "groups": 8}),
        ((1, 14, 14, 128), (3, 3), 128, {"padding": 1, "groups": 4}),
        ((1, 9, 9, 40), (3, 3), 1, {"padding": 1}),
        ((1, 4, 4, 32), (4, 4), 50, {}),
    ],
)
def test_conv2d(shape, window, filters, options, constant):
    x, w = integers(shape), integers((*window, shape[3] // options.get("groups", 1), filters), seed=1)
    expected = F.conv2d(
        torch.from_numpy(x).permute(0, 3, 1, 2).double(),
        torch.from_numpy(w).permute(3, 2, 0, 1).double(),
        **options,
    )
    inputs = [x] if constant else [x, w]
    check(lambda x, w=w: O.conv2d(x, w, **options), inputs, expected.permute(0, 2, 3, 1).float().numpy())


def test_conv2d_with_uneven_padding():
    x, w = integers((1, 6, 7, 3)), integers((3, 2, 3, 5), seed=1)
    check(
        lambda x, w: O.conv2d(x, w, padding=(0, 2, 1, 0)),
        [x, w],
        references.conv2d(x, w, padding=((0, 2), (1, 0))),
    )


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
@pytest.mark.parametrize("arguments", [(2,), (3, 2, 1), ((2, 3), (1, 2)), (29,)])
def test_pooling(name, arguments):
    x = normal((2, 29, 29, 70)) - 3
    expected = getattr(F, name)(torch.from_numpy(x).permute(0, 3, 1, 2), *arguments).permute(0, 2, 3, 1).numpy()
    check(lambda x: getattr(O, name)(x, *arguments), [x], expected, 1e-5)


@pytest.mark.parametrize("threshold", [0, 1, -0.5])
def test_relu_is_the_maximum_with_its_threshold(threshold):
    x = np.array([[-2, 0.5, 1, 3, np.nan, -np.inf]] * 7, np.float32)
    check(lambda x: O.relu(x, threshold=threshold), [x], np.maximum(x, threshold))


@pytest.mark.parametrize(
    ("function", "margins"),
    [
        (lambda x: O.pad2d(x, 1, constant_value=9), [(0, 0), (1, 1), (1, 1), (0, 0)]),
        (lambda x: O.pad2d(x, (1, 2), constant_value=9), [(0, 0), (1, 2), (1, 2), (0, 0)]),
        (lambda x: O.pad2d(x, ((1, 2), (3, 0)), constant_value=9), [(0, 0), (1, 2), (3, 0), (0, 0)]),
        (lambda x: O.pad2d(x, (1, 2, 3, 4), (-2, -1), 9), [(0, 0), (0, 0), (1, 2), (3, 4)]),
        (lambda x: O.pad2d(x, {1: (1, 0), -1: (0, 2)}, constant_value=9), [(0, 0), (1, 0), (0, 0), (0, 2)]),
        (lambda x: O.pad(x, 2, 9), [(2, 2)] * 4),
        (lambda x: O.pad(x, (1, 2), 9), [(1, 2)] * 4),
        (lambda x: O.pad(x, [0, 1, (2, 0), 3], 9), [(0, 0), (1, 1), (2, 0), (3, 3)]),
        (lambda x: O.pad(x, {0: 1, -1: (0, 2)}, 9), [(1, 1), (0, 0), (0, 0), (0, 2)]),
    ],
)
def test_every_form_of_padding(function, margins):
    x = normal((2, 3, 4, 19))
    padded = np.pad(x, margins, constant_values=9)
    check(function, [x], padded)
    check(lambda padded: O.unpad(padded, margins), [padded], x)


def test_padding_an_empty_tensor():
    check(lambda x: O.pad(x, 1, 5), [normal((0, 2))], np.full((2, 4), 5, np.float32))


@pytest.mark.sample(6)
@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "bool", ml_dtypes.bfloat16])
@pytest.mark.parametrize("axes", [(), (0, 2, 1), (1, 0, 2), (-1, 0, 1)])
def test_transpose_and_reshape(axes, dtype):
    x = integers((3, 70, 133), dtype)
    moved = x.transpose(axes or None)
    check(lambda x: O.transpose(x, axes), [x], moved)
    check(lambda x: O.reshape(O.transpose(x, axes), (-1, 7)), [x], moved.reshape(-1, 7))


@pytest.mark.sample(4)
@pytest.mark.parametrize("dtype", DTYPES)
def test_arithmetic_in_every_dtype(dtype):
    a, b = integers((5, 1, 70), dtype), integers((4, 70), dtype, 1)
    with np.errstate(all="ignore"):
        quotient = a // b if np.dtype(dtype).kind in "iu" else a / b
    expected = (a + b, a - b, a * b, quotient, np.maximum(a, b), np.minimum(a, b), np.where(a < b, a, b))

    def function(a, b):
        return (
            O.add(a, b),
            O.sub(a, b),
            O.mul(a, b),
            O.div(a, b),
            O.maximum(a, b),
            O.minimum(a, b),
            O.where(a < b, a, b),
        )

    check(function, [a, b], expected)


def test_integer_division_floors_and_never_traps():
    a, b = np.array([-7, 7, -7, 5, -(2**31)] * 5, np.int32), np.array([2, -2, -2, 0, -1] * 5, np.int32)
    expected = np.array([-4, -4, 3, 0, -(2**31)] * 5, np.int32), np.array([1, -1, -1, 0, 0] * 5, np.int32)
    check(lambda a, b: (a // b, a % b), [a, b], expected)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq", "ne"])
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_python_operators_promote_as_numpy_does(name, dtype):
    apply, x, other = getattr(operator, name), integers((3, 20), dtype) * 2 + 1, integers((20,), "uint8") + 1
    expected = apply(x, 3), apply(2.5, x), apply(x, other), apply(other, x)
    check(lambda x, y: (apply(x, 3), apply(2.5, x), apply(x, y), apply(other, x)), [x, other], expected)


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "tanh", "erf", "sigmoid", "gelu"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("float32", 1e-6), ("float64", 1e-14)])
def test_unary_functions(name, dtype, tolerance):
    x = normal((7, 33), dtype) * 3
    expected = (F.gelu if name == "gelu" else getattr(torch, name))(torch.from_numpy(x).double()).numpy().astype(dtype)
    check(getattr(O, name), [x], expected, tolerance)


def test_powers():
    x = np.abs(integers((20,)))
    check(lambda x: (x**2, x**5, x**0.5), [x], (x**2, x**5, np.sqrt(x)))


def test_casts_between_all_dtypes():
    targets = [*DTYPES, "bool"]
    for source in targets:
        x = np.abs(integers((37,))).astype(source)
        check(
            lambda x: tuple(O.cast(x, dtype) for dtype in targets),
            [x],
            tuple(x.astype(np.float64).astype(dtype) for dtype in targets),
        )


@pytest.mark.sample(23)
@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), 1, ()])
@pytest.mark.parametrize(("dtype", "keepdims"), [("float32", False), ("int8", True), ("bool", False)])
def test_reductions(name, axis, dtype, keepdims):
    x = integers((5, 67, 300), dtype)
    if name in ("max", "min"):  # among small random integers, every long row would have the same extreme
        is_rare = normal(x.shape) > 2.8
        x = np.where(is_rare, x, np.array(dtype == "bool" and name == "min", dtype))
        x[-1, -1, -1] = (name == "max") if dtype == "bool" else 9 if name == "max" else -9
    check(
        lambda x: getattr(O, name)(x, axis, keepdims),
        [x],
        getattr(np, name)(x, axis, keepdims=keepdims),
        1e-6,
    )


def test_extremes_propagate_nan_and_are_not_padded_with_zero():
    x = -np.abs(normal((4, 37))) - 1
    x[1, 36] = x[2, 0] = np.nan
    check(lambda x: (O.max(x, 1), O.min(-x, 1), O.max(x, 0)), [x], (x.max(1), (-x).min(1), x.max(0)))


def test_a_tail_does_not_turn_infinity_into_nan():
    a, b = np.full((7, 19), np.inf, np.float32), np.ones((19, 21), np.float32)
    check(
        lambda a, b: (a @ b, O.einsum("ik,ik->i", a, a)),
        [a, b],
        (np.full((7, 21), np.inf, "f"), np.full(7, np.inf, "f")),
    )


def test_a_long_sum_stays_accurate():
    x = np.full(1 << 23, 0.1, np.float32)
    check(O.sum, [x], np.float32(x.sum(dtype=np.float64)), 1e-5)


def test_scalars_and_empty_tensors():
    scalar, empty = np.array(-2, np.float32), normal((0, 3))
    expected = np.maximum(scalar, 0), scalar * empty, empty.sum(0), empty.sum(1), scalar.reshape(1, 1)
    check(
        lambda s, e: (O.relu(s), s * e, O.sum(e, 0), O.sum(e, 1), O.reshape(s, (1, 1))),
        [scalar, empty],
        expected,
    )


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        ("ik,kj->ji", [(30, 20), (20, 40)]),
        ("bhqd,bhkd->bhqk", [(2, 3, 33, 16), (2, 3, 35, 16)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 6)]),
        ("ii", [(9, 9)]),
        ("ii->i", [(9, 9)]),
        ("i,j", [(9,), (20,)]),
        ("ab,bc,cd->ad", [(5, 6), (6, 7), (7, 18)]),
        ("abkl, klc -> cab", [(4, 5, 6, 7), (6, 7, 8)]),
        ("ij,ij->j", [(5, 1), (5, 20)]),
    ],
)
def test_einsum(spec, shapes):
    arrays = [integers(shape, seed=place) for place, shape in enumerate(shapes)]
    check(lambda *xs: O.einsum(spec, *xs), arrays, np.einsum(spec, *arrays))


def test_a_users_operator_with_a_reduction_and_an_epilogue():
    a, b, k = normal((50, 30)), normal((70, 30), seed=1), O.reduce_axis(30)

    def distances(a, b):
        return O.compute((50, 70), lambda i, j: O.sqrt(O.sum((a[i, k] - b[j, k]) * (a[i, k] - b[j, k]), axis=k)))

    check(distances, [a, b], np.linalg.norm(a[:, None] - b, axis=2), 1e-5)


def test_a_users_operator_with_conditions_on_indices():
    x = normal((20, 20))

    def function(x):
        return O.compute((20, 20), lambda i, j: O.where(i == j, i, O.where((j > 0) & (i > j), x[i, j - 1], 0)))

    shifted = np.tril(np.pad(x, ((0, 0), (1, 0)))[:, :-1], -1)
    check(function, [x], shifted + np.diag(np.arange(20, dtype=np.float32)))


def test_an_index_from_data_never_leaves_its_tensor():
    table, rows = normal((4, 20)), np.array([2, -1, 4, 2**62, -(2**63), 0])
    expected = np.where((rows >= 0) & (rows < 4), table[rows.clip(0, 3)].T, 0)
    check(lambda table, rows: O.compute((20, 6), lambda j, i: table[rows[i], j]), [table, rows], expected)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        ("ij,jk,kl->il", [(9, 8), (8, 7), (7, 10)]),
        ("...ij,kk,jk,kl,m->l...i", [(2, 1, 9, 8), (7, 7), (1, 7), (7, 10), (3,)]),
        ("i,j,k->", [(9,), (8,), (7,)]),
    ],
)
def test_a_chain_of_products_runs_two_operands_at_a_time(spec, shapes, dtype):
    arrays = [integers(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    expected = np.einsum(spec, *(each.astype("int32") for each in arrays)).astype(dtype.replace("int8", "int32"))
    module = check(lambda *xs: O.einsum(spec, *xs), arrays, expected)
    assert {len(each.operands) for each in module.specialised().compilation.lowered.layers if each.compute.reducer} == {
        2
    }
