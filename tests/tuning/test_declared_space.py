"""`tune` over a user's space. No test depends on which schedule is really the fastest."""

from itertools import islice
from random import Random

import numpy as np
import pytest
from helpers.harness import check_module, graph_of, integers
from helpers.saboteurs import Rigged
from ml_dtypes import bfloat16

import tilery
import tilery.op as O
from tilery.schedule import DescriptSpace
from tilery.schedule.lowering.partition import Partition
from tilery.tuning import Trial
from tilery.tuning.declared_space import DeclaredSpace
from tilery.tuning.search import guided

A, B = integers((12, 6)), integers((6, 16))
SPLIT = "{'i[:cut]': {j: , k: , j#8: vectorize}, 'i[cut:]': {k: , j: vectorize}, constraints: ['cut in {5, 7}']}"
TILES = "{i: , j: , k: , i#rows: unroll, j#columns: vectorize}"


def layer():
    return graph_of(lambda a, b: O.relu(O.matmul(O.flip(a, 0), b, name="C")), A, B)


def test_a_space_is_used_up_and_its_winner_is_what_compile_uses():
    space = DescriptSpace(graph := layer(), SPLIT, node="C")
    result = tilery.tune(graph, 5, executor=Rigged(), search="random", space=space)
    assert sorted((trial.choices["cut"], trial.status) for trial in result.trials) == [(5, "ok"), (7, "ok")]
    module = tilery.compile(layer())
    assert "tuned: 2.00 times" in module.explain() and "segment i[:cut]" in module.explain()
    assert module.assembly() == tilery.compile(graph, schedule=result.schedule).assembly()
    check_module(module, [A, B], np.maximum(A[::-1] @ B, 0))


@pytest.mark.sweep
def test_the_guided_search_climbs_though_every_sample_is_slower_than_the_default():
    graph = graph_of(O.matmul, integers((64, 4)), integers((4, 64)))
    space = DeclaredSpace(DescriptSpace(graph, TILES, partial_tiles=True), Partition(graph, {}).parts)
    trials = {"other": Trial("C", "a plan of another space", {"rows": "many"}, "ok", 1, 9)}
    for point in islice(guided(space, trials.values(), Random(0)), 45):
        distance = abs(point.choices["rows"] - 50) + abs(point.choices["columns"] - 9)
        trials[point.candidate] = Trial("C", point.candidate, point.choices, "ok", 1, 0.4 / (1 + distance / 50))
    speedups = [trial.speedup for trial in trials.values()][1:]
    assert np.median(speedups[-12:]) > np.quantile(speedups[:12], 0.8)


@pytest.mark.sweep
def test_only_the_node_of_the_space_is_tuned_among_others():
    graph = graph_of(lambda a, b: O.matmul(O.matmul(a, b, name="C"), O.transpose(b)), A, B)
    tilery.tune(graph, 2, search="random")
    result = tilery.tune(graph, 14, space=DescriptSpace(graph, TILES, node="C"))
    assert [(trial.kernel, trial.status) for trial in result.trials] == [("C", "ok")] * 14
    check_module(tilery.compile(graph), [A, B], A @ B @ B.T)


@pytest.mark.parametrize(
    ("spec", "node", "message"),
    [
        ("{i: , i#n: }", None, "fused into another node or cannot be tuned; give it one of 'C'"),
        ("{i: fuse_producer=0, j: , k: }", "C", "cannot ask for other fusion"),
        ("{i: , j: , j#n: vectorize, k: }", "C", "must be innermost"),
    ],
)
def test_a_space_that_cannot_work_is_refused_before_any_trial(spec, node, message):
    space = DescriptSpace(graph := layer(), spec, node=node)
    with pytest.raises(tilery.TileryError, match=message):
        tilery.tune(graph, 1, search="random", space=space)
    with pytest.raises(tilery.ArgumentError, match="of the same graph"):
        tilery.tune(layer(), 1, search="random", space=space)


@pytest.mark.parametrize("has_space", [False, True])
def test_a_bfloat16_product_is_tuned_with_or_without_a_space(has_space):
    a, b = A.astype(bfloat16), B.astype(bfloat16)
    graph = graph_of(lambda a, b: O.matmul(a, b, name="C"), a, b)
    result = tilery.tune(graph, 2, executor=Rigged(), space=DescriptSpace(graph, TILES) if has_space else None)
    assert [trial.status for trial in result.trials] == ["ok", "ok"]
    module = tilery.compile(graph, schedule=result.schedule if has_space else None)
    assert ("s.unroll({'i" if has_space else "tuned: ") in module.explain()
    check_module(module, [a, b], (A @ B).astype(bfloat16))
