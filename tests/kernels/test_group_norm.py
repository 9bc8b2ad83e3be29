import numpy as np
import pytest
from helpers.harness import check, graph_of, normal

import tilery
import tilery.op as O
from tilery.kernels.group_norm import group_normalised
from tilery.rewrites import optimised


def normalised(x, groups):
    rows = x.astype(np.float64).reshape(len(x), groups, -1)
    centred = rows - rows.mean(-1, keepdims=True)
    return (centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)).reshape(x.shape).astype(x.dtype)


@pytest.mark.parametrize(("shape", "groups"), [((2, 6, 5, 7), 3), ((1, 4, 37, 31), 2), ((3, 8), 2), ((1, 5, 9), 5)])
@pytest.mark.parametrize("mean", [0, 1e4])
def test_channels_first(shape, groups, mean):
    x = normal(shape) + np.float32(mean)
    check(lambda x: group_normalised(x, groups, 1e-5)[0], [x], normalised(x, groups), 1e-6)


@pytest.mark.parametrize(("channels", "groups"), [(6, 3), (160, 16), (70, 1), (7, 7)])
@pytest.mark.parametrize("is_open", [False, True])
def test_a_channels_last_tensor_is_not_transposed(channels, groups, is_open):
    x = normal((2, 5, 7, channels)) + np.arange(channels, dtype="float32") // (channels // groups) * 1000
    with O.graph() as builder:
        given = O.tensor(("N", "H", "W", channels) if is_open else x.shape, "float32")
        O.transpose(group_normalised(O.transpose(given, (0, 3, 1, 2)), groups, 1e-5)[0], (0, 2, 3, 1))
    graph = optimised(builder.graph, uses_winograd=False)
    (statistics,) = [node for node in graph.nodes.values() if node.operator.name == "group_statistics"]
    assert statistics.sources[0].is_input
    expected = normalised(x.transpose(0, 3, 1, 2), groups).transpose(0, 2, 3, 1)
    np.testing.assert_allclose(tilery.compile(graph)(x), expected, 0, 1e-6)


def test_nan_stays_in_its_group():
    x = normal((1, 4, 6))
    x[0, 3, 2] = np.nan
    check(lambda x: group_normalised(x, 2, 1e-5)[0], [x], normalised(x, 2), 1e-6)


def test_the_groups_must_divide_the_channels():
    with pytest.raises(tilery.GraphError, match="must divide the 5 channels, got 2"):
        graph_of(lambda x: group_normalised(x, 2, 1e-5)[0], normal((1, 5, 3)))


def channels_last(x, groups):
    graph = graph_of(
        lambda x: O.transpose(group_normalised(O.transpose(x, (0, 3, 1, 2)), groups, 1e-5)[0], (0, 2, 3, 1)), x
    )
    return optimised(graph, uses_winograd=False), normalised(x.transpose(0, 3, 1, 2), groups).transpose(0, 2, 3, 1)


@pytest.mark.cpu
@pytest.mark.parametrize(("channels", "groups"), [(12, 3), (4096, 1)])
def test_an_npu_takes_any_number_of_channels(channels, groups):
    graph, expected = channels_last(x := normal((2, 2, 3, channels)), groups)
    np.testing.assert_allclose(tilery.compile(graph, device="npu")(tilery.runtime.tensor(x)).numpy(), expected, 0, 1e-5)


@pytest.mark.large
def test_float64_keeps_its_digits_if_the_first_element_is_far_out():
    x = normal((1, 128, 128, 4), "float64")
    x[0, 0, 0, 0] = 1e3
    graph, expected = channels_last(x, 1)
    np.testing.assert_allclose(tilery.compile(graph)(x), expected, 1e-13, 1e-14)
    np.testing.assert_allclose(
        tilery.compile(graph_of(lambda x: group_normalised(x, 1, 1e-5)[0], x))(x), expected, 1e-13, 1e-14
    )
