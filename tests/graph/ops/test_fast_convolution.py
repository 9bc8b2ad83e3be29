import numpy as np
import pytest
from helpers.harness import check, graph_of, normal

import tilery
import tilery.op as O
from tilery.graph.reader import graph_from_text


def convolved(x, w, stride, padding):
    padded = np.pad(x.astype(np.float64), [(0, 0), *padding, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[:2], (1, 2))[:, ::stride, ::stride]
    return np.einsum("bhwcrs,rscf->bhwf", windows, w, optimize=True)


def patch_side(graph):
    sides = [node.type.shape[3] for node in graph.nodes.values() if node.operator.name == "winograd_patches"]
    return sides[0] if sides else None


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "stride", "padding", "side"),
    [
        ((1, 17, 18, 32), 1, [(1, 1), (0, 2)], 6),
        ((6, 7, 7, 33), 1, [(1, 1), (1, 1)], 6),
        ((1, 7, 7, 64), 1, [(1, 1), (1, 1)], 4),
        ((1, 27, 24, 128), 2, [(1, 1), (0, 1)], 5),
        ((1, 4, 4, 64), 1, [(1, 1), (1, 1)], None),
        ((1, 20, 20, 8), 1, [(1, 1), (1, 1)], None),
    ],
)
def test_each_algorithm_is_chosen_for_its_sizes_and_is_right(shape, stride, padding, side):
    x, w = normal(shape), normal((3, 3, shape[-1], shape[-1] + 3)) / np.float32(3 * shape[-1] ** 0.5)

    def layer(x):
        return O.conv2d(x, w, stride, padding, winograd=True, name="y")

    graph = graph_of(layer, x)
    assert (patch_side(graph), [node.name for node in graph.outputs_nodes]) == (side, ["y"])
    check(layer, [x], convolved(x, w, stride, padding).astype(np.float32), 1e-4)


def test_it_is_direct_unless_asked_and_for_weights_that_change():
    x, w = normal((1, 16, 16, 32)), normal((3, 3, 32, 32))
    assert patch_side(graph_of(lambda x: O.conv2d(x, w), x)) is None
    assert patch_side(graph_of(lambda x, w: O.conv2d(x, w * 2, winograd=True), x, w)) is None


@pytest.mark.large
@pytest.mark.parametrize("stride", [1, 2])
def test_open_sizes_and_a_graph_file(stride):
    w = normal((3, 3, 128, 128)) / 34
    with O.graph() as builder:
        O.conv2d(O.tensor(("N", "H", "W", 128), "float32"), w, stride, 1, winograd=True)
    module = tilery.compile(graph := graph_from_text(builder.graph.dumps()))
    assert patch_side(graph)
    for x in map(normal, [(1, 1, 1, 128), (2, 9, 6, 128)]):
        np.testing.assert_allclose(module(x), convolved(x, w, stride, [(1, 1)] * 2), 0, 1e-4)
