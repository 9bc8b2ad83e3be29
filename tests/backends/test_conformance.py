"""The same problems and schedules on every back end. Each is right, or is refused for a documented reason."""

import os
import random
import re

import ml_dtypes
import numpy as np
import pytest
from helpers import references
from helpers.cases import random_case
from helpers.harness import backend_class, check_module, float_samples, graph_of, integers, normal, ulp_errors
from helpers.schedules import RandomSchedule

import tilery
import tilery.op as O
from tilery.codegen.registry import CPU_BACKENDS
from tilery.graph.builder import elementwise
from tilery.support.dtypes import DTYPES

SEEDS = range(1000, 1000 + int(os.environ.get("TEST_SEEDS", "20")))
LIMITS_OF_TVM = re.compile(
    "buffer_at: TVM|outside every segment|only after the loops|cannot tell which elements|set the tail|inside a write"
    "|outside the whole reduction"
)


@pytest.fixture(params=CPU_BACKENDS)
def backend(request):
    return backend_class(request.param)


def check(backend, function, inputs, expected, tolerance=0):
    check_module(backend(graph_of(function, *inputs)).get_compiler().compile(), inputs, expected, tolerance)


def random_schedule(backend, seed):
    generator = random.Random(seed)
    case = random_case(generator)
    scheduler = backend(case.graph).get_scheduler(default_node="N")
    RandomSchedule(generator, scheduler, case)
    return case, scheduler.schedule()


@pytest.mark.sample(8)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_schedule(backend, seed):
    for attempt in range(seed, seed + 4000, 1000):
        try:
            case, schedule = random_schedule(backend, attempt)
        except tilery.ScheduleError as refusal:
            assert LIMITS_OF_TVM.search(str(refusal))
            continue
        print(case.graph, schedule.source(), sep="\n")
        check_module(schedule.scheduler.backend.get_compiler().compile(schedule), case.inputs, case.expected)
        return
    pytest.fail("four schedules in a row were refused")


@pytest.mark.sample(13)
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_default_schedule(backend, seed):
    case = random_case(random.Random(-seed))
    check_module(backend(case.graph).get_compiler().compile(), case.inputs, case.expected)


@pytest.mark.sample(2)
@pytest.mark.parametrize("size", [48, 37])
def test_every_primitive_that_the_back_end_has(backend, size):
    x, w, bias = integers((size, 40)), integers((64, 40), seed=1), integers((64,))
    graph = graph_of(lambda x, w, bias: O.relu(O.matmul(x, O.transpose(w), name="N") + bias), x, w, bias)
    s = backend(graph).get_scheduler(default_node="N")
    s.tile("i", {"i1": 4})
    s.tile("j", {"j1": 16})
    s.split("k", {"head": 0, "rest": 24})
    s.interchange(["i", "j", "head", "rest"])
    s.parallelize(["i", "j"])
    for segment in ("head", "rest"):
        s.interchange(["k", "i1", "j1"], segment)
        s.unroll({"i1": 4, "k": 3}, segment)
        s.vectorize(["j1"], segment)
    if backend.translator is None or "pack_at" in backend.translator.primitives:
        s.pack_at("j", 0, pad=True)
        s.fuse_producer_at("j", 1)
        s.buffer_at("j")
        s.fuse_consumer_at("j")
    module = s.backend.get_compiler().compile(s.schedule())
    check_module(module, [x, w, bias], np.maximum(x @ w.T + bias, 0))
    assert re.search(r"fmadd\d+ps|fmla\s+v|mulps", module.assembly())


def test_padded_convolution_and_pooling(backend):
    x, w = integers((1, 9, 10, 5)), integers((3, 3, 5, 19), seed=1)
    expected = references.max_pool(references.conv2d(x, w, (2, 1), ((1, 1), (1, 1))), (2, 2), (2, 2), ((0, 0), (0, 0)))
    check(backend, lambda x: O.max_pool2d(O.conv2d(O.pad2d(x, 1), w, (2, 1)), 2), [x], expected)


@pytest.mark.sample(2)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_math_keeps_its_error_bounds_and_special_values(backend, dtype):
    x = np.append(float_samples(dtype)[::40], np.array([0, -0.0, np.inf, -np.inf, np.nan], dtype))
    module = backend(graph_of(lambda x: (O.exp(x), O.log(x), O.tanh(x), O.sqrt(x)), x)).get_compiler().compile()
    with np.errstate(all="ignore"):
        for actual, function in zip(module(x), (np.exp, np.log, np.tanh, np.sqrt), strict=True):
            assert ulp_errors(actual, function(x.astype(np.float64))).max() <= 3


def test_nan_and_signed_zero(backend):
    x = np.array([[np.nan, 1, -0.0, np.inf, -2] * 3, [3, np.nan, -0.0, 1, -1] * 3], "f")

    def function(x):
        return O.max(x, 0), O.relu(x), x * 0, 1 / (x + 0.0), 1 / -x, O.where(x < 1, x, 2.0), O.minimum(x, x * 2)

    with np.errstate(all="ignore"):
        where = np.where(x < 1, x, 2)
        check(
            backend,
            function,
            [x],
            (x.max(0), np.maximum(x, 0), x * 0, 1 / (x + 0), 1 / -x, where, np.minimum(x, x * 2)),
        )


@pytest.mark.sample(5)
@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint16"])
def test_integers_wrap(backend, dtype):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, limits.max, 0, 1, 7, limits.max - 3, limits.min + 2] * 3, dtype)
    expected = (x * x + x, x + x > x, x - 1, x.astype(np.int64) * 2)
    check(backend, lambda x: (x * x + x, x + x > x, x - 1, O.cast(x, "int64") * 2), [x], expected)


def test_floats_are_not_taken_for_real_numbers(backend):
    x, y = np.array([1.3, 2.7, 1e30, np.inf, np.nan] * 4, "f"), np.ones(20, "f")

    def function(x, y, where=O.where):
        three_ways = where(x < 1, y, where(x >= 1, y + y, -y))
        return (x + 12582912.0) - 12582912.0, (x + y) - x, x - x, (x < 1) | (x >= 1), three_ways

    with np.errstate(all="ignore"):
        check(backend, function, [x, y], function(x, y, np.where))


@pytest.mark.sample(4)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_exact_operators_on_every_pair_of_special_values(backend, dtype):
    dtype = DTYPES[dtype]
    ends = [np.inf, -np.inf, np.nan, -0.0, 2.5, -7] if dtype.is_float else [dtype.lowest, dtype.highest]
    values = np.array([0, 1, 2, 5, *ends, *[-1] * (dtype.kind == "signed")], dtype.numpy)
    x, y = np.meshgrid(values, values)
    names = ["add", "maximum", "minimum", "equal", "not_equal", "less"]
    names += ["bitwise_xor"] * (not dtype.is_float) + ["floor_divide", "mod"] * (dtype.kind != "bool")

    def function(x, y):
        return *(elementwise(name, [x, y], None) for name in names), O.max(x, 0), O.min(y, 0), O.pad(x, 1) + O.pad(y, 1)

    with np.errstate(all="ignore"):
        expected = *(getattr(np, name)(x, y) for name in names), x.max(0), y.min(0), np.pad(x + y, 1)
    check(backend, function, [x, y], expected)


def test_casts_saturate_and_round(backend):
    x = np.array([np.nan, 1e20, -1e20, 127.9, -128.9, 2.5, -0.5, 0, 65520, 1.00390625, 300], "f")
    bytes_ = np.array([0, 127, -128, 127, -128, 2, 0, 0, 127, 1, 127], "int8")
    with np.errstate(over="ignore"):
        expected = bytes_, x != 0, x.astype("float16"), x.astype(ml_dtypes.bfloat16)
    check(backend, lambda x: tuple(O.cast(x, name) for name in ("int8", "bool", "float16", "bfloat16")), [x], expected)


def test_bools_scalars_and_empty_tensors(backend):
    flags, scale, empty = integers((3, 21), "bool"), normal(()), normal((0, 4))

    def function(flags, scale, empty):
        return O.min(flags, 0), O.where(flags, scale, 1.0), scale * scale, O.sum(empty, 0), O.pad(empty, 1, 5)

    expected = flags.min(0), np.where(flags, scale, 1), scale * scale, empty.sum(0), np.pad(empty, 1, constant_values=5)
    check(backend, function, [flags, scale, empty], expected)


def test_symbolic_sizes_and_any_number_of_threads(backend):
    w = integers((64, 96))
    with O.graph("layer") as builder:
        O.tensor(("n", 64), "float32") @ w
    module = backend(builder.graph).get_compiler().compile()
    for rows, threads in ((200, 1), (200, 7), (3, 2)):
        tilery.set_num_threads(threads)
        check_module(module, [x := integers((rows, 64))], x @ w)


@pytest.mark.parametrize("name", ["llvm", "c", "tvm"])
def test_a_write_buffer_under_threads_with_tails_on_both_axes(name):
    a, b = integers((53, 71)), integers((71, 150))
    s = backend_class(name)(graph_of(O.matmul, a, b)).get_scheduler()
    s.tile("j", {"j1": 16})
    s.tile("i", {"i1": 4})
    s.interchange(["j", "i", "k", "i1", "j1"])
    s.buffer_at("i")
    s.vectorize(["j1"])
    s.parallelize(["j"])
    check_module(s.backend.get_compiler().compile(s.schedule()), [a, b], a @ b)


@pytest.mark.parametrize("name", ["llvm", "c", "tvm"])
def test_a_fused_producer_that_keeps_its_reduced_axis_and_has_an_epilogue(name):
    x = integers((12, 16))
    s = backend_class(name)(graph_of(lambda x: x - O.mean(x, 1, keepdims=True), x)).get_scheduler()
    s.tile("i", {"i1": 4})
    s.fuse_producer_at("i", 1)
    check_module(s.backend.get_compiler().compile(s.schedule()), [x], x - x.mean(1, keepdims=True))
