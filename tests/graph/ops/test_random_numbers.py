import numpy as np
import pytest
from helpers.harness import check, graph_of
from scipy import stats

import tilery
import tilery.op as O
from tilery.graph.ops.iteration import loop
from tilery.graph.ops.random_numbers import (
    random_bernoulli,
    random_categorical,
    random_key,
    random_normal,
    random_uniform,
    threefry,
)

KEY = np.array(2024, np.uint64)
LEAST_P_VALUE = 1e-3


def drawn(function):
    return tilery.compile(graph_of(function, KEY))(KEY)


@pytest.mark.parametrize(
    ("key", "counter", "bits"),
    [
        (0, 0, 0x99BA4EFE_6B200159),
        (2**64 - 1, 2**64 - 1, 0xBB002BE7_1CB996FC),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88, 0x483DF7A0_C4923A9C),
    ],
)
def test_the_known_answers_of_threefry_2x32_with_20_rounds(key, counter, bits):
    check(threefry, [np.array(key, np.uint64), np.full(37, counter, np.uint64)], np.full(37, bits, np.uint64))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.sweep)])
def test_the_distributions(dtype):
    shape = (500, 400)
    uniform, normal = drawn(
        lambda key: (random_uniform(key, shape, -1, 3, dtype), random_normal(key, shape, 5, 2, dtype))
    )
    assert uniform.dtype == normal.dtype == dtype and uniform.min() >= -1 and uniform.max() < 3
    assert stats.kstest(uniform.ravel(), stats.uniform(-1, 4).cdf).pvalue > LEAST_P_VALUE
    assert stats.kstest(normal.ravel(), stats.norm(5, 2).cdf).pvalue > LEAST_P_VALUE
    assert stats.binomtest(int((abs(normal - 5) > 6).sum()), normal.size, 2 * stats.norm.sf(3)).pvalue > LEAST_P_VALUE
    for values in (uniform.ravel(), normal.ravel()):
        assert stats.pearsonr(values[1:], values[:-1]).pvalue > LEAST_P_VALUE


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_never_reaches_the_upper_end(dtype):
    unit, shifted = drawn(
        lambda key: (random_uniform(key, 50_000, dtype=dtype), random_uniform(key, 50_000, 8, 9, dtype))
    )
    assert 0.99 < unit.max() < 1 and 8.9 < shifted.max() < 9 and unit.min() == 0


@pytest.mark.sweep
def test_bernoulli_and_categorical_draws():
    chances = np.array([0, 0.1, 0.6, 0.3, 0], "f")
    logits = np.stack([np.log(chances, out=np.full(5, -np.inf, "f"), where=chances > 0) + 500, np.zeros(5, "f")])
    flags, classes = drawn(
        lambda key: (
            random_bernoulli(key, np.tile([*chances, 1], (40_000, 1))),
            random_categorical(key, logits, 40_000),
        )
    )
    np.testing.assert_allclose(flags.mean(0), [*chances, 1], rtol=0.04)
    np.testing.assert_allclose(np.bincount(classes[0], minlength=5) / 40_000, chances, rtol=0.04)
    assert stats.chisquare(np.bincount(classes[1])).pvalue > LEAST_P_VALUE


def test_infinite_logits_share_all_draws():
    assert set(drawn(lambda key: random_categorical(key, np.array([0, np.inf, 9, np.inf], "f"), 100))) == {1, 3}


@pytest.mark.cpu
def test_the_numbers_depend_on_neither_the_threads_nor_the_way_they_are_computed():
    with O.graph() as builder:
        random_uniform(O.tensor((), "uint64"), O.tensor(("N", 0), "bool").shape[0])
    module, before, carrier = tilery.compile(builder.graph), tilery.get_num_threads(), np.empty((100_003, 0), bool)
    expected = builder.graph.forward([KEY, carrier])[0].numpy()
    try:
        for threads in (1, 3):
            tilery.set_num_threads(threads)
            np.testing.assert_array_equal(module(KEY, carrier), expected)
    finally:
        tilery.set_num_threads(before)
    np.testing.assert_array_equal(module(KEY, carrier[:5]), expected[:5])


def test_each_call_and_each_key_gives_new_numbers_and_a_seed_repeats_their_sequence():
    graph = graph_of(lambda: tuple(random_uniform(random_key(seed), 8) for seed in (None, None, 1, 2)))
    first, second = (
        np.array([module() for _ in range(3)]) for module in (tilery.compile(graph), tilery.compile(graph))
    )
    np.testing.assert_array_equal(first[:, 2:], second[:, 2:])
    np.testing.assert_array_equal([graph.forward([])[2] for _ in range(3)], first[:, 2])
    assert len(np.unique([*first.reshape(-1, 8), *second[:, :2].reshape(-1, 8)], axis=0)) == 18


def test_each_step_of_nested_native_loops_gets_a_new_key():
    def inner(_):
        return [], [random_normal(random_key(3), 4)]

    module = tilery.compile(graph_of(lambda: loop(lambda _: ([], loop(inner, [], 5)[1]), [], 6)[1]))
    assert len(np.unique([module(), module()])) == 2 * 6 * 5 * 4
    assert "each step of" not in module.explain()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: random_key(-1), "random_key: seed"),
        (lambda: random_uniform(np.int32(1), 4), "a key is one uint64"),
        (lambda: random_uniform(KEY, 4, 2, 1), "low must not exceed high"),
        (lambda: random_uniform(KEY, 4, -3e38, 3e38), "too wide for float32"),
        (lambda: random_uniform(KEY, 4, 0, 1e6, "float16"), "too wide for float16"),
        (lambda: random_uniform(KEY, 4, dtype="int32"), "must be a float"),
        (lambda: random_normal(KEY, 4, scale=np.inf), "scale must be finite"),
        (lambda: random_categorical(KEY, np.float32(1)), "an axis of classes"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(tilery.GraphError, match=message):
        function()
