"""A user's kernel inside a compiled function, under each kind of back end."""

import pytest
import torch

from tilery import tile
from tilery.tile import ConstExpr

BACKENDS = ["tilery", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("eager", "aot_eager", "inductor"))]
pytestmark = pytest.mark.filterwarnings("error:Tilery leaves", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


@tile.jit
def double(x):
    return x * 2


@tile.jit
def axpy(x, y, out, size: int, a: float, block: ConstExpr[int] = 32, then: ConstExpr = None):
    at, shape = [tile.block_idx() * block], [block]
    values = a * tile.copy_in(tile.global_tensor(x, [size]), at, shape) + tile.copy_in(
        tile.global_tensor(y, [size]), at, shape
    )
    tile.copy_out(values if then is None else then(values), tile.global_tensor(out, [size]), at)


@pytest.mark.parametrize("backend", BACKENDS)
def test_sizes_and_floats_may_change(backend):
    def function(x, a):
        out = torch.empty_like(x)
        axpy[tile.ceildiv(x.numel(), 16)](x.sin(), x, out, x.numel(), a, block=16, then=double)
        return out + 1

    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for size in range(20, 140, 10):  # more than Dynamo would compile one by one
        x, a = torch.randn(size), size / 7
        torch.testing.assert_close(compiled(x, a), 2 * (a * x.sin() + x) + 1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_write_to_a_view_of_an_input_is_seen(backend):
    def function(x, kept):
        axpy[1](x, kept[1], kept[1], 8, 2.0)
        return kept.sum()

    x, kept = torch.arange(8.0), torch.ones(3, 8)
    assert torch.compile(function, backend=backend, fullgraph=True)(x, kept) == 24 + 56
    assert kept.sum(1).tolist() == [8, 64, 8]


@pytest.mark.parametrize("backend", BACKENDS)
def test_in_an_autograd_function(backend):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            axpy[1](x, x, out := torch.empty_like(x), x.numel(), 2.0)
            return out

        @staticmethod
        def backward(ctx, gradient):
            gradient = gradient.contiguous()
            axpy[1](gradient, gradient, out := torch.empty_like(gradient), gradient.numel(), 2.0)
            return out

    x = torch.randn(9, requires_grad=True)
    torch.compile(lambda x: Triple.apply(x).square().sum(), backend=backend, fullgraph=True)(x).backward()
    torch.testing.assert_close(x.grad, 18 * x.detach())


@tile.jit
def fill_then_copy(filled, source, out):
    tile.copy_out(tile.full([4], 7.0, tile.float32), tile.global_tensor(filled, [4]), [0])
    tile.copy_out(tile.copy_in(tile.global_tensor(source, [4]), [0], [4]), tile.global_tensor(out, [4]), [0])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_kernel_reads_what_it_wrote_through_another_argument(backend, mode):
    def function(x):
        same, shifted, out = x + 1, x + 2, torch.zeros(3, 4)
        fill_then_copy[1](same, same, out[0])
        fill_then_copy[1](shifted[2:], shifted[:4], out[1])
        fill_then_copy[1](x[:4], x[1:], out[2])
        return same, shifted, out, x

    with mode():
        compiled = torch.compile(function, backend=backend, fullgraph=True)
        torch.testing.assert_close(compiled(torch.arange(6.0)), function(torch.arange(6.0)))


def test_each_kernel_gets_its_own_code():
    @tile.jit
    def negate(x, y, out, size: int, a: float):
        tile.copy_out(-tile.copy_in(tile.global_tensor(x, [size]), [0], [4]), tile.global_tensor(out, [size]), [0])

    @torch.compile(backend="aot_eager", fullgraph=True)
    def function(kernel, x):
        kernel[1](x, x, out := torch.empty(4), 4, 1.0)
        return out

    assert [function(kernel, torch.ones(4))[0] for kernel in (axpy, negate, axpy)] == [2, -1, 2]


@pytest.mark.sweep
def test_a_tuned_kernel_whose_grid_depends_on_its_config():
    tuned = tile.autotune([{"block": 16}, {"block": 64}], key=["size"])(axpy)

    def function(x):
        tuned[lambda given: tile.ceildiv(given["size"], given["block"])](x, x, out := torch.empty(200), 200, 3.0)
        return out

    x = torch.randn(200)
    torch.testing.assert_close(torch.compile(function, backend="tilery", fullgraph=True)(x), 4 * x)
    assert tuned.best_config in tuned.configs
