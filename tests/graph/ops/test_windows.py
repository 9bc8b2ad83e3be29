"""Convolution and pooling over any number of spatial axes, against torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.harness import check, graph_of, integers, normal
from helpers.operators import check_everywhere

import tilery
import tilery.op as O

SHAPES = [(2, 23, 6), (1, 9, 12, 6), (2, 5, 6, 7, 6)]


def with_torch(name, x, *arguments, **options):
    function = getattr(F, f"{name}{x.ndim - 2}d")
    return function(torch.tensor(x).movedim(-1, 1), *arguments, **options).movedim(1, -1).numpy()


def filters_first(w):
    return torch.tensor(w).movedim((-1, -2), (0, 1))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.large
def test_conv(shape):
    rank = len(shape) - 2
    x, w = integers(shape), integers((*(2, 3, 2)[:rank], 3, 10), seed=1)
    options = [{}, {"stride": 2, "padding": 1}, {"stride": (3, 1, 2)[:rank], "dilation": 2, "padding": 3}]
    expected = [with_torch("conv", x, filters_first(w), groups=2, **each) for each in options]
    check_everywhere(
        lambda x, w: tuple(O.conv(x, w, groups=2, **each) for each in options), [x, w], expected, through_c=rank == 3
    )


@pytest.mark.parametrize(("padding", "margins"), [("same", [(1, 2), (0, 1)]), ("same_lower", [(2, 1), (1, 0)])])
def test_same_padding_puts_the_odd_pixel_where_it_is_told(padding, margins):
    x, w = integers((1, 9, 12, 2)), integers((4, 3, 2, 5), seed=1)
    padded = np.pad(x, [(0, 0), *margins, (0, 0)])
    lowest = np.pad(x, [(0, 0), *margins, (0, 0)], constant_values=-np.inf)
    expected = with_torch("conv", padded, filters_first(w), stride=2), with_torch("max_pool", lowest, (4, 3), 2)
    check_everywhere(
        lambda x, w: (O.conv(x, w, 2, padding), O.max_pool(x, (4, 3), 2, padding)), [x, w], expected, through_c=False
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_pooling(shape):
    x, windows = normal(shape) - 3, [(2,), (4, 3, 2)]
    largest = [((3, 2, 1), {}), *((each, {"ceil_mode": True}) for each in [*windows, (2, 2, 1, 3)])]
    means = [
        (each, {"ceil_mode": ceil, "count_include_pad": counts})
        for each in windows
        for ceil, counts in ((False, True), (True, True), (True, False))
    ]
    calls = [("max_pool", *each) for each in largest] + [("avg_pool", *each) for each in means]
    expected = [with_torch(name, x, *arguments, **options) for name, arguments, options in calls]

    def function(x):
        return tuple(getattr(O, name)(x, *arguments, **options) for name, arguments, options in calls)

    check_everywhere(function, [x], expected, 1e-6, through_c=len(shape) == 3)


def test_a_dilated_average_counts_the_taps_inside_the_input():
    x = np.arange(1, 6, dtype="int8").reshape(1, 5, 1)
    expected = np.array([2, 3, 3, 3, 4], "float64").reshape(x.shape)
    check(lambda x: O.avg_pool(x, 3, 1, 2, 2, count_include_pad=False), [x], expected)


def test_images_and_sequences_get_the_operators_that_the_rewrites_know():
    x, w = normal((1, 8, 8, 3)), normal((3, 3, 3, 4))
    graph = graph_of(lambda x, w: (O.conv(x, w, 2, "same"), O.conv(x[0], w[0]), O.max_pool(x, 3, ceil_mode=True)), x, w)
    names = [node.operator.name for node in graph.nodes.values()]
    assert [name for name in names if name not in ("slice", "reshape")] == ["conv2d", "conv2d", "max_pool2d"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, w: O.conv(x, w[0]), "conv: the input is .* of the same rank"),
        (lambda x, w: O.conv(x, w, groups=2), r"conv: the input's channels must be groups \(2\) times"),
        (lambda x, w: O.conv(x, w, (1, 2, 3)), "conv: stride must be an int, or one for each of 2 spatial axes"),
        (lambda x, w: O.conv(x, w, dilation=3), "conv: .* must fit the padded input: it spans 7x7"),
        (lambda x, w: O.conv(x, w, padding="full"), "conv: padding must be one of 'same', 'same_lower', got 'full'"),
        (lambda x, w: O.max_pool(x, 0), "max_pool: kernel_size must be a whole number from 1"),
        (lambda x, w: O.max_pool(x[0, 0], 2), r"max_pool: the input must be \[batch, spatial axes..., channels\]"),
        (lambda x, w: O.avg_pool(x, 6), "avg_pool: .*must fit the padded input"),
        (lambda x, w: O.avg_pool(x, 2, ceil_mode="yes"), "ceil_mode must be True or False"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tilery.GraphError, match=message):
        mistake(O.tensor((1, 5, 5, 4), "float32"), O.tensor((3, 3, 4, 8), "float32"))
