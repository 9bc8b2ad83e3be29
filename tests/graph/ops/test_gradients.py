"""The gradient operators, used directly, against torch's autograd."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilery
import tilery.op as O
from tilery.graph.reader import graph_from_text


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


def assert_gives(function, inputs, expected):
    """Compiled, interpreted, and after a round trip through a graph file."""
    arrays = [each.detach().numpy() for each in inputs]
    with O.graph() as builder:
        O.outputs(*function(*(O.tensor(each.shape, each.dtype) for each in arrays)))
    compiled = tilery.compile(graph_from_text(builder.graph.dumps()))(*arrays)
    interpreted = [each.numpy() for each in builder.graph.forward(arrays)]
    for results in (compiled if len(expected) > 1 else [compiled], interpreted):
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted.detach(), 1e-9, 1e-9)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("stride", "padding", "dilation", "groups"), [(1, 1, 1, 1), (3, 2, 2, 2), (2, 0, 1, 4), (1, 3, 1, 1), (4, 0, 1, 1)]
)
def test_convolution(stride, padding, dilation, groups):
    x, w = random(2, 9, 8, 4), random(3, 2, 4 // groups, 4)
    y = F.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), None, stride, padding, dilation, groups).movedim(1, -1)
    gradient, options = random(*y.shape), (stride, padding, dilation, groups)

    def both(gradient, x, w):
        return O.conv_input_gradient(gradient, w, x.shape, *options), O.conv_weight_gradient(
            gradient, x, (3, 2), *options
        )

    assert_gives(both, (gradient, x, w), torch.autograd.grad(y, (x, w), gradient))


def test_a_lookup_with_repeated_and_negative_indices():
    table, indices, gradient = random(5, 3), torch.tensor([[4, 0], [-1, 4]]), random(2, 2, 3)
    expected = torch.autograd.grad(table[indices], table, gradient)
    assert_gives(lambda gradient, indices: [O.take_gradient(gradient, indices, 5)], (gradient, indices), expected)


def test_a_batch_norm():
    x, gradient = random(7, 3), random(7, 3).flip(0)
    scale, shift = (torch.full((1, 3), value, dtype=x.dtype, requires_grad=True) for value in (1, 0))
    mean, rstd = x.mean(0), (x.var(0, correction=0) + 1e-5).rsqrt()
    expected = torch.autograd.grad((x - mean) * rstd * scale + shift, (x, scale, shift), gradient)
    assert_gives(lambda *given: O.norm_gradient(*given, [0]), (gradient, x, mean, rstd), expected)


def test_attention_with_values_of_another_width():
    q, k, v, mask, gradient = random(2, 5, 4), random(2, 70, 4), random(2, 70, 3), random(70).detach(), random(2, 5, 3)

    def gradients(gradient, q, k, v, mask):
        return O.attention_gradient(gradient, q, k, v, *O.attention(q, k, v, mask, logsumexp=True), mask)

    expected = torch.autograd.grad((q @ k.mT / 2 + mask).softmax(-1) @ v, (q, k, v), gradient)
    assert_gives(gradients, (gradient, q, k, v, mask), expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda t: O.conv_input_gradient(t(1, 4, 2), t(3, 2, 2), (1, 6, 6, 2)), "needs one rank"),
        (lambda t: O.conv_input_gradient(t(1, 5, 2), t(3, 2, 2), (1, 6, 2)), "gives the shape"),
        (lambda t: O.conv_weight_gradient(t(1, 5, 2), t(1, 6, 2), [3]), "gives the shape"),
        (lambda t: O.attention_gradient(t(3, 4), t(3, 4), t(5, 4), t(6, 4), t(3, 4), t(3)), "shapes of attention"),
        (lambda t: O.dropout(O.random_key(), t(3), 1.5), "from 0 to 1"),
    ],
)
def test_operands_that_do_not_fit(build, message):
    with pytest.raises(tilery.GraphError, match=message), O.graph():
        build(lambda *shape: O.tensor(shape, "float32"))
