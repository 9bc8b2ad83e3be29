"""Graphs that update their inputs, against NumPy."""

import ctypes
import pickle
import subprocess

import numpy as np
import pytest
import torch
from helpers.harness import Fenced, backend_class, integers, no_compilation, program

import tilery
import tilery.op as O
from tilery.backends.llvm import Backend
from tilery.rewrites import optimised
from tilery.support.errors import KernelBoundsError

CACHE = (1, 2, 6, 20)


def caching(shape=CACHE, count=2):
    """Two caches, of which the second is written with values that depend on the first."""
    with O.graph("caching") as builder:
        x, start = O.tensor((1, 2, count, 20), "float32", "x"), O.tensor((1,), "int64", "start")
        for name in ("first", "second"):
            cache = O.tensor(shape, "float32", name)
            O.assign(cache, new := O.scatter_slices(cache, start, x))
            x = x + O.sum(new, 2, True)
        O.outputs(x)
    return builder.graph


def by_numpy(x, start, *caches):
    for cache in caches:
        cache[:, :, start[0] : start[0] + x.shape[2]] = x
        x = x + cache.sum(2, keepdims=True)
    return x


def check_steps(run, counts=(2, 2, 2)):
    expected, fenced = [integers(CACHE, seed=seed) for seed in (1, 2)], [Fenced(CACHE, "f4") for _ in range(2)]
    for each, array in zip(fenced, expected, strict=True):
        each.array[...] = array
    for step, count in enumerate(counts):
        given = integers((1, 2, count, 20), seed=step), np.array([sum(counts[:step])])
        np.testing.assert_array_equal(run(*given, *(each.array for each in fenced)), by_numpy(*given, *expected))
        np.testing.assert_array_equal([each.array for each in fenced], expected)
    assert all(each.is_intact() for each in fenced)


def interpreter(graph):
    return lambda *inputs: graph.forward(inputs)[0].numpy()


def arguments(start=0):
    return [integers((1, 2, 2, 20)), np.array([start]), integers(CACHE, seed=1), integers(CACHE, seed=2)]


@pytest.fixture(scope="module")
def module():
    return tilery.compile(caching())


def test_caches_are_updated_where_they_are(module, through_triton):
    check_steps(module)
    check_steps(interpreter(module.graph))
    large = tilery.compile(caching((1, 2, 1 << 16, 20)))
    assert through_triton or large.explain().count("in place") == 2
    assert large.compilation.image.artifact.shared_bytes < 1 << 16


def test_state_survives_files_pickles_and_rewrites(module, tmp_path):
    module.graph.dump(tmp_path / "caching.yaml")
    check_steps(tilery.compile(tilery.load_graph(tmp_path / "caching.yaml")))
    check_steps(pickle.loads(pickle.dumps(module)))
    check_steps(interpreter(optimised(module.graph, uses_winograd=False)))


def test_one_compilation_serves_all_counts_and_capacities():
    module = tilery.compile(caching((1, 2, "capacity", 20), "count"))
    with no_compilation():
        check_steps(module, (3, 1, 0, 2))
        with pytest.raises(KernelBoundsError, match="2 position.* from 5 on do not fit an axis of 6, in 'start"):
            module(*arguments(5))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["c", "tvm", "mlir"])
def test_other_back_ends(name):
    check_steps(backend_class(name)(caching()).get_compiler().compile())


def test_a_full_cache_is_refused_before_any_is_written():
    with O.graph() as builder:
        x, start = O.tensor((1, 2), "float32"), O.tensor((1,), "int32")
        for capacity in (8, 4):
            cache = O.tensor((1, capacity), "float32")
            O.assign(cache, new := O.scatter_slices(cache, start, x, 1))
            x = x + O.sum(new)
    caches = np.zeros((1, 8), "f4"), np.zeros((1, 4), "f4")
    for run in (tilery.compile(builder.graph), interpreter(builder.graph)):
        with pytest.raises(KernelBoundsError, match="the cache is full.* 2 position.* from 3 on .* an axis of 4"):
            run(np.ones((1, 2), "f4"), np.array([3], "i4"), *caches)
        assert not any(cache.any() for cache in caches)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_wrong_index_leaves_the_state_as_it_was(dtype, through_triton):
    with O.graph() as builder:
        counts, indices = O.tensor((5,), dtype), O.tensor((3,), "int64")
        O.assign(counts, O.scatter_elements(counts, indices, np.ones(3, dtype), 0, "add"))
    module, histogram = tilery.compile(builder.graph), np.zeros(5, dtype)
    assert module(histogram, np.array([1, 1, -1])) == () and (through_triton or "in place" in module.explain())
    with pytest.raises(KernelBoundsError, match="the index 5"):
        module(histogram, np.array([0, 2, 5]))
    assert histogram.tolist() == [0, 2, 0, 0, 1]


def put(x, row, value):
    if isinstance(x, np.ndarray):
        return np.concatenate([x[:row], value, x[row + 1 :]])
    return O.scatter_nd(x, np.array([[row]]), value)


HAZARDS = {
    # Each takes two states, and gives an output and their new values. The number says how many scatters are in place.
    "a swap": (0, lambda a, b: (a - b, b, a)),
    "the old value is an output": (1, lambda a, b: (a, put(a, 0, b[:1]), b + 1)),
    "the new value is an output": (1, lambda a, b: ((new := put(a, 0, b[:1])), new, new)),
    "a later node reads the old value": (1, lambda a, b: ((new := put(a, 1, b[:1])), new, a * 2)),
    "one kernel reads both values": (0, lambda a, b: ((new := put(a, 1, b[:1])) - a, new, b)),
    "each takes a row of the other": (2, lambda a, b: (a + b, put(a, 0, b[:1]), put(b, 0, a[:1]))),
    "a chain": (2, lambda a, b: (b, put(put(a, 0, b[:1]), 2, a[:1]), b)),
    "the middle of a chain is kept": (0, lambda a, b: (b, put(half := put(a, 0, b[:1]), 2, b[1:2]), half)),
    "the update of another state": (0, lambda a, b: (a, put(b, 0, a[:1]), put(a, 1, b[:1]))),
}


@pytest.mark.parametrize("case", HAZARDS)
def test_every_reader_sees_the_value_that_it_names(case, through_triton):
    (in_place, function), given = HAZARDS[case], [integers((3, 4), seed=seed) for seed in (1, 2)]
    with O.graph() as builder:
        states = [O.tensor((3, 4), "float32") for _ in given]
        output, *values = function(*states)
        for state, value in zip(states, values, strict=True):
            O.assign(state, value)
        O.outputs(output)
    module = tilery.compile(builder.graph)
    assert through_triton or module.explain().count("in place") == in_place
    for run in (module, interpreter(builder.graph)):
        arrays = [each.copy() for each in given]
        np.testing.assert_array_equal([run(*arrays), *arrays], function(*given))


def test_a_scatter_of_the_state_into_itself():
    with O.graph() as builder:
        x = O.tensor((40, 4), "int32")
        O.assign(x, O.scatter_nd(x, np.arange(40)[::-1, None], x))
    tilery.compile(builder.graph)(array := integers((40, 4), "int32"))
    np.testing.assert_array_equal(array, integers((40, 4), "int32")[::-1])


def test_state_in_a_graph_with_stages():
    with O.graph() as builder:
        total, x = O.tensor((4,), "float32", "total"), O.tensor((4,), "float32")
        O.assign(total, total + x)
        O.outputs(O.compress(x > 0, total))
    module, x = tilery.compile(builder.graph), np.array([1, -1, 2, 0], "f4")
    for run in (module, module.specialised([x, x]), interpreter(builder.graph)):
        total = np.arange(4, dtype="f4")
        assert run(total, x).tolist() == [0, 2] and total.tolist() == [1, 0, 4, 3]
    assert "copied back after the last stage: total" in module.explain()


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda given: read_only(given[2]), "is read-only"),
        (lambda given: np.asfortranarray(given[2]), "is not contiguous"),
        (lambda given: torch.zeros(1, 2, 20, 6).transpose(2, 3), "is not contiguous"),
        (lambda given: given[3], "overlaps another argument"),
        (lambda given: torch.zeros(CACHE, requires_grad=True), "requires grad"),
    ],
)
def test_a_state_is_never_replaced_by_a_copy(module, spoil, problem):
    for run in (module, interpreter(module.graph)):
        given = arguments()
        given[2] = spoil(given)
        with pytest.raises(tilery.ArgumentError, match=rf"input 2 \('first'\) is updated in place, but it {problem}"):
            run(*given)
        np.testing.assert_array_equal(given[3], arguments()[3])


def test_a_state_may_overlap_no_input_or_output(module):
    x, start, first, second = arguments()
    inside = second.ravel()[: x.size].reshape(x.shape)
    for given, out in ((inside, None), (x, inside)):
        with pytest.raises(tilery.ArgumentError, match="'second'.* overlaps another argument"):
            module(given, start, first, second, out=out)


@pytest.mark.parametrize("order", ["C", "F"])  # the second takes the slow path
def test_torch_sees_that_a_state_has_changed(module, order):
    x, start, *caches = arguments()
    tensors, x_tensor = [torch.tensor(each) for each in caches], torch.from_numpy(np.asarray(x, order=order))
    module(x_tensor, start, *tensors)
    by_numpy(x, start, *caches)
    np.testing.assert_array_equal([each.numpy() for each in tensors], caches)
    assert [each._version for each in (x_tensor, *tensors)] == [0, 1, 1]


def test_validation_runs_the_update_once(module):
    given, expected = arguments(), arguments()
    assert module.get_executor(True, (given, [np.empty_like(given[0])])).execute() == 0
    by_numpy(*expected)
    np.testing.assert_array_equal(given[2:], expected[2:])


@pytest.mark.parametrize("format", ["binary", pytest.param("c", marks=pytest.mark.sweep)])
def test_exported(module, tmp_path, format):
    compiler = program("cc")
    module.export(tmp_path / "caching", format)
    if format == "c":
        subprocess.run([compiler, "-shared", "-fPIC", "caching.c", "-o", "caching.so"], cwd=tmp_path, check=True)
    assert "\n    float *state2_first," in (tmp_path / "caching.h").read_text()

    def run(*inputs):
        result = np.empty_like(inputs[0])
        ctypes.CDLL(tmp_path / "caching.so").caching(*(ctypes.c_void_p(each.ctypes.data) for each in (*inputs, result)))
        return result

    check_steps(run)


def test_where_state_cannot_be_kept(tmp_path):
    with pytest.raises(tilery.CompileError, match="only on the CPU"):
        tilery.compile(caching(), device="npu")
    with pytest.raises(tilery.CompileError, match="keeps no state"):
        Backend(caching()).get_compiler(executable=True, dump_file=tmp_path / "caching").compile()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: O.assign(x + 1, x), "the state must be an input"),
        (
            lambda x: O.assign(x, O.sum(x, 0)),
            r"the state's dtype and shape, float32 and \(2, 3\); got float32 and \(3,\)",
        ),
        (lambda x: O.assign(x, x > 0), "got bool"),
        (lambda x: (O.assign(x, x + 1), O.assign(x, x + 2)), "each once; not so to 'x'"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tilery.GraphError, match=message), O.graph():
        mistake(O.tensor((2, 3), "float32", "x"))
