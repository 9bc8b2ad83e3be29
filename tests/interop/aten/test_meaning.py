"""What a torch program means must survive compiling: types, views, writes, layouts, sizes and errors."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers.torch_compile import assert_as_eager, compiled, modules, strictly  # noqa: F401
from torch import nn, randn

from tilery.codegen.loader.executable import Executable

pytestmark = strictly


def leaf(*shape):
    return randn(shape, requires_grad=True)


@pytest.mark.sweep
def test_it_needs_no_import_and_no_compiler():
    code = "import torch; print(torch.compile(lambda x: (x * 2).sum(), backend='tilery')(torch.ones(3)).item())"
    assert (
        subprocess.check_output([sys.executable, "-c", code], env={"PATH": "", "PYTHONPATH": ":".join(sys.path)})
        == b"6.0\n"
    )


def test_type_promotion():
    def function(byte, half, long, flag, scalar):
        return (
            byte + 200, byte * 1.5, byte + long, long / 2, long // -3, long % -3, half * scalar, half + long,
            long * scalar, flag + flag, flag * 2, flag.sum(), byte.sum(), half > 0.1, long == 2.5,
            (-half * 9).to(torch.uint8), torch.where(flag, byte, 1.5), long.exp(), long**2, 2**long.abs(),
            byte.to(torch.int8) >> 1, long.clamp(-0.5, 2),
        )  # fmt: skip

    half, long = torch.tensor([0.1, 2.5, -7], dtype=torch.float16), torch.tensor([-4, 2, 7])
    byte, scalar = torch.tensor([0, 100, 255], dtype=torch.uint8), torch.tensor(1.0001, dtype=torch.float64)
    assert_as_eager(function, (byte, half, long, long > 0, scalar))


def test_tensors_without_axes_or_elements():
    def function(one, none):
        return (
            one * 2,
            one.sum(0),
            one.softmax(0),
            none + one,
            none.sum(0),
            none.T @ none,
            torch.cat([none, none + 1]),
            none.mean(),
        )

    assert_as_eager(function, (leaf(), leaf(0, 3)))


def test_views_share_what_they_would():
    def function(x):
        y = x + 1
        return x[1:, ::2], y, y.T, y[0], (x * 2).view(-1), (x * 3)[:, 1], x.clone(), y.clone()

    x = randn(3, 4)
    assert_as_eager(function, (x,), (leaf(3, 4),))
    part, y, transposed, row, _, _, x_copy, y_copy = compiled(function)(x)
    part.fill_(5), y.zero_()
    assert x[1, 0] == 5 != x_copy[1, 0]
    assert not transposed.any() and not row.any() and y_copy.all()


def test_writes_to_inputs_and_to_slices():
    def function(x, cache, place):
        x.mul_(2)
        cache[:, place] = x[:, :2]
        cache[0, 1:3] += 1
        y = x.cos()
        y[1:, ::2] = x[:-1, 1::2]
        return y + cache.sum()

    assert_as_eager(function, (randn(3, 4), randn(3, 6), torch.tensor([4, -1])))


def test_a_result_may_be_changed_in_place_before_the_backward_pass():
    layer, x = nn.Linear(4, 5), leaf(2, 3, 4)
    gradients = [torch.autograd.grad(each(x).mul_(2).relu_().sum(), x) for each in (compiled(layer), layer)]
    torch.testing.assert_close(*gradients)


def test_permuted_inputs_are_not_copied(monkeypatch):
    monkeypatch.setattr(Executable, "call", None)  # the path that copies
    image = randn(2, 8, 5, 6).contiguous(memory_format=torch.channels_last)
    assert_as_eager(
        lambda x, w, m: (F.conv2d(x, w).relu(), F.adaptive_avg_pool2d(x, 1) + x, m @ m.T, m * 2),
        (image, randn(4, 8, 3, 3), randn(5, 7).T),
    )


def test_inputs_with_gaps_or_repeats():
    function, inputs = lambda a, b: (a * b).sum(1), (randn(6, 10)[1:5, ::2], randn(5).expand(4, 5))
    torch.testing.assert_close(compiled(function)(*inputs), function(*inputs))


def test_a_gradient_in_another_layout_each_time():
    x = leaf(4, 4)
    function = compiled(lambda x: x.sin())
    for gradient in (randn(4, 4), randn(4, 4).T, randn(4).expand(4, 4)):
        torch.testing.assert_close(torch.autograd.grad(function(x), x, gradient)[0], gradient * x.cos())


def test_autocast():
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.GELU(), nn.Linear(6, 16), nn.LayerNorm(16), nn.Softmax(-1))
    with torch.autocast("cpu", torch.bfloat16):
        assert_as_eager(model, (leaf(2, 3, 8),), tolerance=3e-2)
        with torch.no_grad():
            assert_as_eager(model, (randn(2, 3, 8),), tolerance=3e-2)


@pytest.mark.sweep
def test_one_module_serves_all_sizes(modules):  # noqa: F811
    def function(x, w, n):
        y = (x @ w)[:, 1:].flatten(0, 1).softmax(-1) * x.shape[1] ** -0.5
        return y + torch.arange(len(y))[:, None] + n, torch.cat([x, x[:, -1:]], 1).mean(1)

    calls = [(leaf(batch, length, 4), leaf(4, 8), n) for batch, length, n in ((2, 5, 3), (3, 9, -4), (7, 6, 100))]
    assert_as_eager(function, *calls, dynamic=True)
    assert len(modules) <= 3  # the backward pass, and the forward one, which Python's arithmetic on a size may divide
    assert all(type(module).__name__ == "DynamicModule" for module in modules)


@pytest.mark.sweep
def test_resizing_and_cutting_at_any_size():
    def function(x):
        return (
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, scale_factor=1.5, mode="linear"),
            F.pad(x, (1, 7 - x.shape[-1])),
        )

    assert_as_eager(function, (leaf(2, 3, 5),), (leaf(2, 3, 9),), dynamic=True)


@pytest.mark.parametrize(
    ("function", "index", "error", "message"),
    [
        (lambda x, i: F.embedding(i, x), -1, IndexError, "index out of range in self"),
        (lambda x, i: x[i] + 1, 4, IndexError, "index 4 is out of bounds"),
        (lambda x, i: x.gather(0, i[:, None]), -2, RuntimeError, "index -2 is out of bounds"),
        (lambda x, i: x.long() // i, 0, RuntimeError, "ZeroDivisionError"),
    ],
)
def test_bad_values_raise_as_in_eager_mode(function, index, error, message):
    fast, x = compiled(function), randn(4, 2)
    with pytest.raises(error, match=message):
        fast(x, torch.tensor([1, index]))
    torch.testing.assert_close(fast(x, torch.tensor([1, 2])), function(x, torch.tensor([1, 2])))


def test_dropout_follows_the_seed_and_its_gradient_the_mask():
    function, x = (
        compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25), torch.rand_like(x))),
        torch.ones(20_000, requires_grad=True),
    )
    runs = [(torch.manual_seed(seed), function(x), function(x))[1:] for seed in (1, 1, 2)]
    (first, second, uniform), later = runs[0]
    torch.testing.assert_close(runs[0], runs[1], rtol=0, atol=0)
    for other in (second, later[0], runs[2][0][0]):
        assert ((first == 0) & (other == 0)).float().mean().item() == pytest.approx(1 / 16, abs=0.01)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert uniform.mean().item() == pytest.approx(0.5, abs=0.01)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first.detach())


def test_it_uses_no_more_threads_than_torch(monkeypatch):
    limits = []
    monkeypatch.setattr(Executable, "limit_threads", lambda _, count: limits.append(count))
    function, before = compiled(lambda x: x + 1), torch.get_num_threads()
    for count in (1, 3, before):
        torch.set_num_threads(count)
        function(torch.ones(4))
    assert limits[:2] == [1, 3]


def test_a_subtracted_logarithm_that_is_no_log_softmax():
    assert_as_eager(lambda x, y: (x - (y * y).log(), x - y.log(), x - y.exp().sum(0).log()), (randn(3, 3), randn(3, 3)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_a_channels_last_global_average(dynamic):
    images = [randn(size, 4, 5, 6).contiguous(memory_format=torch.channels_last).requires_grad_() for size in (2, 3)]
    assert_as_eager(lambda x: F.adaptive_avg_pool2d(x * 2, 1).flatten(1), *zip(images), dynamic=dynamic)


def test_a_strided_view_that_replaces_all_of_a_permuted_tensor():
    assert_as_eager(lambda x, part: x.as_strided_scatter(part, (4, 3), (1, 4)) + 1, (randn(2, 6).T, randn(4, 3)))


def test_a_softmax_of_nothing_but_masks_is_still_nan():
    mask = torch.zeros(1, 6, 6).index_fill(1, torch.tensor(2), -torch.inf)
    assert_as_eager(lambda q, mask: (q.bmm(q.mT) + mask).softmax(-1).bmm(q), (randn(1, 6, 8), mask))
