"""Every schedule that a search can propose computes the right result."""

import itertools
import json
from random import Random

import numpy as np
import pytest
import torch
from helpers.harness import check_module, graph_of, integers

import tilery.op as O
from tilery.backends.llvm import Backend
from tilery.schedule.files import plan_from_text
from tilery.schedule.lowering.partition import Partition
from tilery.schedule.scheduler import Scheduler
from tilery.support.target import target_for
from tilery.trials.records import Trial
from tilery.tuning.platforms import CpuPlatform
from tilery.tuning.search import SEARCHES
from tilery.tuning.space import Space


def distances(a, b):
    k = O.reduce_axis(a.shape[1], "k")
    return O.compute((a.shape[0], b.shape[0]), lambda i, j: O.sum(abs(a[i, k] - b[j, k]), k))


def convolved(x, w, stride=1, groups=1):
    x, w = torch.from_numpy(x).permute(0, 3, 1, 2), torch.from_numpy(w).permute(3, 2, 0, 1)
    return torch.nn.functional.conv2d(x, w, None, stride, 1, groups=groups).permute(0, 2, 3, 1).numpy()


W, FILTERS, DEPTHWISE = integers((67, 83)), integers((3, 3, 5, 19)), integers((3, 3, 1, 21))
CASES = {
    "matmul": (O.matmul, [(61, 67), (67, 83)], np.matmul),
    "layer": (lambda x: O.relu(x @ W + W[0]), [(5, 67)], lambda x: np.maximum(x @ W + W[0], 0)),
    "dots": (lambda a, b: O.einsum("ik,jk->ij", a, b), [(3, 259), (37, 259)], lambda a, b: a @ b.T),
    "conv": (lambda x: O.conv2d(x, FILTERS, 2, 1), [(2, 13, 11, 5)], lambda x: convolved(x, FILTERS, 2)),
    "depthwise": (
        lambda x: O.conv2d(x, DEPTHWISE, 1, 1, groups=21),
        [(1, 13, 11, 21)],
        lambda x: convolved(x, DEPTHWISE, groups=21),
    ),
    "user's": (distances, [(23, 41), (29, 41)], lambda a, b: np.abs(a[:, None] - b).sum(2)),
    "row maxima": (lambda x: O.max(x, 1), [(37, 301)], lambda x: x.max(1)),
    "column sums": (lambda x: O.sum(x, 0), [(301, 137)], lambda x: x.sum(0)),
    "transpose": (lambda x: O.transpose(x), [(131, 77)], np.transpose),
    "elementwise": (lambda x, y: x * y + x, [(31, 201), (201,)], lambda x, y: x * y + x),
}  # fmt: skip


def space_of(graph):
    (part,) = [part for part in Partition(graph, {}).parts if not part.folds]
    return part.kernel.node.uid, Space(part, CpuPlatform(target_for()))


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", CASES)
def test_random_points_are_right(name):
    function, shapes, reference = CASES[name]
    inputs = [integers(shape, seed=seed) for seed, shape in enumerate(shapes)]
    backend = Backend(graph_of(function, *inputs))
    uid, space = space_of(backend.graph)
    points = list(itertools.islice(SEARCHES["random"](space, [], Random(name)), 6))
    assert len({point.candidate for point in points}) > 2
    for point in points:
        schedule = Scheduler(backend, [uid]).starting_from({uid: plan_from_text(point.candidate)}).schedule()
        check_module(backend.get_compiler().compile(schedule), inputs, reference(*inputs))


def test_a_prime_size_has_tiles_that_do_not_divide_it():
    space = space_of(graph_of(O.matmul, integers((509, 509)), integers((509, 509))))[1]
    assert len({point.candidate for point in itertools.islice(space, 40)}) > 30
    assert json.loads(space.default.candidate)


def test_the_exhaustive_search_reaches_what_the_random_one_does():
    space = space_of(graph_of(lambda x: x + x, integers((4096,))))[1]
    everything = {space.default.candidate, *(point.candidate for point in space)}
    assert {each.candidate for each in itertools.islice(SEARCHES["random"](space, [], Random(0)), 300)} <= everything


def test_the_cost_model_beats_chance():
    space = space_of(graph_of(O.matmul, integers((509, 509)), integers((509, 509))))[1]

    def best(search, seed):
        """In a made-up world where each decision has one best option."""
        goal, trials = next(SEARCHES["random"](space, [], Random(seed + 100))).values, []
        for point in itertools.islice(SEARCHES[search](space, trials, Random(seed)), 60):
            speedup = 1.1 ** sum((goal.get(name) == value) for name, value in point.values.items())
            speedup /= 1.1 ** sum((goal.get(name) == value) for name, value in space.default.values.items())
            trials.append(Trial("", point.candidate, point.choices, "ok", 1 / speedup, speedup))
        return max(trial.speedup for trial in trials)

    assert sum(best("guided", seed) for seed in range(3)) > sum(best("random", seed) for seed in range(3))
