import pickle
from functools import partial

import numpy as np
import pytest
from helpers.harness import assert_matches, backend_class, check, graph_of, integers, no_compilation, normal, python

import tilery
import tilery.op as O
from tilery.graph.ops import loops
from tilery.graph.ops.iteration import loop, scan
from tilery.support.errors import KernelBoundsError, KernelError


def is_native(module):
    return "runs in stages" not in module.explain()


def recurrence(x, w):
    (last,), (rows,) = scan(
        lambda h, item: ((h := O.tanh(h @ w + item),), (h * 2,)), [O.full(x.shape[1:], 0.5, x.dtype)], [x]
    )
    return last, rows


def recurrence_in_numpy(x, w):
    h, rows = np.full(x.shape[1:], 0.5, x.dtype), np.empty_like(x)
    for step, item in enumerate(x):
        h = np.tanh(h @ w + item)
        rows[step] = h * 2
    return h, rows


@pytest.mark.cpu
def test_a_scan_is_one_native_program_for_all_sizes_and_packs_its_weights_once():
    w = normal((40, 40)) / 6
    with O.graph() as builder:
        recurrence(O.tensor(("T", "B", 40), "float32"), w)
    module = tilery.compile(builder.graph)
    assert is_native(module) and "packed once" in module.explain()
    with no_compilation():
        for shape in [(5, 3, 40), (1, 1, 40), (0, 2, 40), (3, 0, 40), (20, 300, 40)]:
            for result, expected in zip(module(x := normal(shape)), recurrence_in_numpy(x, w), strict=True):
                assert_matches(result, expected, 1e-4)


@pytest.mark.parametrize("backend", ["c", pytest.param("tvm", marks=pytest.mark.sweep)])
def test_other_back_ends_run_a_loop(backend):
    x, w = normal((4, 2, 8)), normal((8, 8))
    module = backend_class(backend)(graph_of(recurrence, x, w)).get_compiler().compile()
    assert_matches(module(x, w)[1], recurrence_in_numpy(x, w)[1], 1e-4)


def test_a_reversed_scan_keeps_each_row_with_its_item():
    x = integers((6, 3))

    def suffix_sums(x):
        return scan(lambda total, item: ([total + item], [total + item]), [np.zeros(3, "f")], [x], reverse=True)[1]

    check(suffix_sums, [x], np.cumsum(x[::-1], 0)[::-1])


def test_carried_values_may_swap_stay_or_be_replaced_by_an_outer_one():
    a, b, c, outer = (integers((5,), seed=seed) for seed in range(4))

    def function(a, b, c, outer):
        last, stacks = loop(lambda step, a, b, c, d: ((b, a + b, c, outer), (a, a, step, outer)), [a, b, c, c], 3)
        return *last, *stacks

    firsts = np.stack([a, b, a + b])
    check(
        function,
        [a, b, c, outer],
        (a + 2 * b, 2 * a + 3 * b, c, outer, firsts, firsts, np.arange(3), np.stack([outer] * 3)),
    )


def test_nested_loops_read_the_values_around_them():
    def function(x):
        def outer(i, total):
            (inner,), _ = loop(lambda j, own: ([own + x * O.cast(i * j, "float32")], []), [total], i)
            return [inner], [inner]

        return loop(outer, [x], 5)[1]

    x = integers((7,))
    expected = np.cumsum([x * sum(i * j for j in range(i)) for i in range(5)], 0) + x
    assert is_native(check(function, [x], expected))


def collatz(n, stacks):
    def step(_, n, count):
        return (O.where(n % 2 == 0, n // 2, 3 * n + 1), count + 1), [n] * stacks

    (_, count), rows = loop(step, [n, np.int64(0)], condition=lambda n, _: n != 1)
    return count, *rows


def test_a_condition_ends_a_native_loop():
    module = check(lambda n: collatz(n, False), [np.array(27)], np.array(111))
    assert is_native(module) and module(np.array(1)) == 0


def test_rows_whose_number_depends_on_data_are_collected_in_chunks():
    graph = graph_of(
        lambda n, x: loop(lambda step, y: ([y + 1], [y, step]), [x], n)[1], np.array(0), np.zeros(300, "f")
    )
    module, x = tilery.compile(graph), integers((300,))
    assert "while_loop" in module.explain()
    with no_compilation():
        for count in (0, -2, 1, 867, 868, 869, 2000):
            rows, steps = module(np.array(count), x)
            assert_matches(steps, np.arange(count))
            assert_matches(rows, x + np.arange(count, dtype="f")[:, None])
    assert graph.forward([np.array(3), x])[1].numpy().tolist() == [0, 1, 2]


def growing(x, count):
    w = integers((2, 2))
    (grown,), (sums,) = loop(lambda _, rows: ([O.concatenate([rows, rows[-1:] @ w])], [O.sum(rows, 0)]), [x], count)
    return grown * 2, sums


def growing_in_numpy(x, count):
    sums = []
    for _ in range(count):
        sums.append(x.sum(0))
        x = np.concatenate([x, x[-1:] @ integers((2, 2))])
    return x * 2, np.array(sums, "f").reshape(-1, 2)


def test_a_carried_value_may_grow():
    x = integers((1, 2), seed=1)
    module = check(growing, [x, np.array(4)], growing_in_numpy(x, 4))
    with no_compilation():
        for count in (0, 1, 6):
            for result, expected in zip(module(x, np.array(count)), growing_in_numpy(x, count), strict=True):
                assert_matches(result, expected)


def test_data_may_decide_sizes_and_branches_in_a_body():
    def step(total, row):
        kept = O.compress(row > 0, row)
        return [O.cond(O.size(kept) > 1, total + O.sum(kept), total - 100)], [O.size(kept)]

    x = np.array([[1, 2, -1], [-1, 5, -1], [3, 3, 3]], "f")
    graph = graph_of(lambda x: sum(scan(step, [np.float32(0)], [x]), ()), x)
    assert graph.results[1].type.shape == (3,)
    for results in (tilery.compile(graph)(x), map(np.asarray, graph.forward([x]))):
        assert [each.tolist() for each in results] == [-88, [2, 1, 3]]


def test_cheap_branches_become_selects_unless_one_could_fail():
    def total(x, indices, read):
        def step(total, index):
            return [O.cond(index < 3, total + read(x, index), total * 2)], []

        return scan(step, [np.float32(0)], [indices])[0]

    x, indices = np.array([1, 10, 100], "f"), np.array([2, 9, 1])
    assert is_native(check(partial(total, read=lambda x, _: O.sum(x)), [x, indices], np.float32(333)))
    assert not is_native(check(partial(total, read=O.take), [x, indices], np.float32(210)))


def test_rows_of_unequal_shapes_are_refused():
    x = np.array([[1, 2], [1, -1]], "f")
    module = tilery.compile(graph_of(lambda x: scan(lambda row: ([], [O.compress(row > 0, row)]), [], [x])[1], x))
    assert module(abs(x)).shape == (2, 2)
    with pytest.raises(tilery.ArgumentError, match=r"must have one shape in all steps, got \(2,\) and \(1,\)"):
        module(x)


@pytest.mark.sweep
def test_loops_survive_graph_files_and_pickles(tmp_path):
    x, w = normal((3, 2, 4)), normal((4, 4))
    with O.graph() as builder:
        rows = recurrence(O.tensor(("T", "B", 4), "float32"), w)[1]
        O.outputs(rows, *growing(O.tensor(("N", 2), "float32"), O.size(rows, 0)))
    builder.graph.dump(tmp_path / "loops.yaml")
    loaded = pickle.loads(pickle.dumps(tilery.load_graph(tmp_path / "loops.yaml")))
    expected = recurrence_in_numpy(x, w)[1], *growing_in_numpy(y := integers((2, 2)), 3)
    for result, reference in zip(tilery.compile(loaded)(x, y), expected, strict=True):
        assert_matches(result, reference, 1e-5)


def test_a_failed_check_ends_a_loop_but_not_one_of_no_steps():
    def function(x, index, count):
        return loop(lambda _, total: ([total + O.take(x, index)], []), [np.float32(0)], count)[0]

    x = np.ones(3, "f")
    module = tilery.compile(graph_of(function, x, np.array(0), np.array(0)))
    assert (module(x, np.array(2), np.array(5)), module(x, np.array(7), np.array(0))) == (5, 0)
    with pytest.raises(KernelBoundsError, match="the index 7"):
        module(x, np.array(7), np.array(2**62))


def test_a_loop_may_reach_the_limit_but_not_pass_it():
    def function(count):
        return loop(lambda _, total: ([total + 2], []), [np.int64(0)], count, name="counting")[0]

    module = tilery.compile(graph_of(function, np.array(0)))
    assert module(np.array(10_000_000)) == 20_000_000
    with pytest.raises(KernelError, match="counting: a loop may take at most 10,000,000 steps"):
        module(np.array(10_000_001))


@pytest.mark.sweep
def test_an_endless_loop_that_stacks_rows_ends_with_an_error():
    with pytest.raises(KernelError, match="at most 10,000,000 steps"):
        tilery.compile(graph_of(lambda n: collatz(n, True), np.array(0)))(np.array(0))


def test_a_loop_that_python_runs_has_a_limit_too(monkeypatch):
    monkeypatch.setattr(loops, "MAX_HOST_STEPS", 50)
    x = np.zeros((1, 2), "f")
    with pytest.raises(KernelError, match="at most 50 steps"):
        tilery.compile(graph_of(growing, x, np.array(0)))(x, np.array(2**62))


def test_an_endless_loop_does_not_use_up_the_memory(monkeypatch):
    monkeypatch.setattr(loops, "MAX_STACKED_BYTES", 100_000)
    with pytest.raises(KernelError, match="may stack at most 100,000 bytes"):
        tilery.compile(graph_of(lambda n: collatz(n, True), np.array(0)))(np.array(0))


@pytest.mark.sweep
def test_a_signal_interrupts_a_loop():
    code = """
        import signal, numpy as np, tilery, tilery.op as O
        from tilery.graph.ops.iteration import loop

        with O.graph() as builder:
            x = O.tensor((512, 512), "float32")
            loop(lambda _, y: ([y @ x], []), [x], 1_000_000)
        module = tilery.compile(builder.graph)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            module(np.zeros((512, 512), "float32"))
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert "interrupted" in python(code)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: loop(lambda _, y: ([y], []), [x]), "needs a count or a condition"),
        (lambda x: loop(lambda _, y: ([y], []), [x], 10**8), "at most 10,000,000 steps, got a count of 100,000,000"),
        (lambda x: loop(lambda _, y: ([y], []), [x], -1), "the count"),
        (lambda x: loop(lambda _, y: ([y], []), [x], x), "the count must be an integer"),
        (lambda x: loop(lambda _, y: ([y], []), x, 2), "must be a tuple or a list"),
        (lambda x: loop(lambda _, y: y, [x], 2), "must return a pair"),
        (lambda x: loop(lambda _, y: ([y, y], []), [x], 2), "takes 1 carried values, but returns 2"),
        (lambda x: loop(lambda _, y: ([y > 0], []), [x], 2), "carried value 0, 4xfloat32, but gives 4xbool"),
        (lambda x: loop(lambda _, y: ([y], []), [x], condition=lambda y: y > 0), "must have one element"),
        (lambda x: loop(lambda _, y: (O.assign(x, y) or [y], []), [x], 2), "cannot assign"),
        (
            lambda x, kept=[]: loop(lambda _, y: (kept.append(y) or [y], []), [x], 2) and -kept.pop(),
            "of a loop's body outside",
        ),
        (lambda x: scan(lambda y, _: ([y[1:]], []), [x], [x]), "4xfloat32, but gives 3xfloat32"),
        (lambda x: scan(lambda a, b: ([], [a + b]), [], [x, x[1:]]), r"must have 4 items, got the shape \(3,\)"),
        (lambda x: scan(lambda a: ([], [a]), [], [x[0]]), "at least one axis"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(tilery.GraphError, match=message), O.graph():
        function(O.tensor((4,), "float32"))
