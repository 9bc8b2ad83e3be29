"""Under each of torch's tracers, modes and transforms, a result is right or the call raises."""

import pytest
import torch
from helpers.harness import graph_of
from torch import func
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import tilery
from tilery import gnn, tile
from tilery import scatter as S

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning", "ignore:There is a performance drop"
)

EXAMPLE, X = torch.randn(2, 6, 3, generator=torch.Generator().manual_seed(0))
EXAMPLE_INDEX, INDEX = torch.tensor([[0, 1, 4, 0, 2, 2], [1, 1, 0, 3, 0, 2]])


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, index):
        return self.function(x, index)


def with_make_fx(**options):
    return lambda function: make_fx(lambda x, index: function(x, index), **options)(EXAMPLE, EXAMPLE_INDEX)


TRANSFORMS = {
    "make_fx": with_make_fx(),
    "fake": with_make_fx(tracing_mode="fake"),
    "symbolic": with_make_fx(tracing_mode="symbolic"),
    "pre-dispatch": with_make_fx(pre_dispatch=True),
    "jit.trace": lambda function: torch.jit.trace(Wrapper(function), (EXAMPLE, EXAMPLE_INDEX), check_trace=False),
    "export": lambda function: torch.export.export(Wrapper(function), (EXAMPLE, EXAMPLE_INDEX)).module(),
    "functionalize": func.functionalize,
    "vmap": lambda function: lambda x, index: func.vmap(function, (0, None))(torch.stack([EXAMPLE, x]), index)[1],
}


def graph_operators(x, index):
    nodes = x.shape[0]
    adjacency = gnn.Adjacency.from_edge_index(torch.stack([index.flip(0), index]), nodes)
    largest = S.scatter(x, index, 0, dim_size=nodes, reduce="max")
    return largest + S.scatter(x, index, 0, out=2 * x) + adjacency.spmm(x, "mul", rhs=x[:, 0])


def plain_torch(x, index):
    largest = torch.zeros_like(x).scatter_reduce(0, index[:, None].expand_as(x), x, "amax", include_self=False)
    return (largest + 2 * x).index_add(0, index, x + x[index.flip(0)] * x[:, :1])


@tile.jit
def double(source, target):
    values = tile.copy_in(tile.global_tensor(source, [18]), [0], [18])
    tile.copy_out(values * 2, tile.global_tensor(target, [18]), [0])


@pytest.fixture(params=["module", "kernel"])
def compiled_code(request):
    module = tilery.compile(graph_of(lambda x: x * 2, X.numpy()))

    def function(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        if request.param == "module":
            module(x, out=out)
        else:
            double[1](x, out)
        return out

    function(X, INDEX)  # A warm launch must notice the tracer too.
    return function


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_graph_operators_follow_their_inputs(name):
    x = X.clone().requires_grad_(name != "functionalize")
    results = [function(x, INDEX) for function in (TRANSFORMS[name](graph_operators), plain_torch)]
    torch.testing.assert_close(*results)
    if x.requires_grad:
        torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), x) for each in results))


def test_symbolic_sizes_stay_symbols():
    x, index = torch.cat([X, EXAMPLE]), torch.cat([INDEX, EXAMPLE_INDEX + 6])
    torch.testing.assert_close(TRANSFORMS["symbolic"](graph_operators)(x, index), plain_torch(x, index))


def test_a_trace_does_not_assume_that_its_index_is_broadcast():
    traced = make_fx(lambda x, index: S.scatter_sum(x, index, 0, dim_size=6))(EXAMPLE, INDEX[:, None].expand(6, 3))
    index = torch.stack([INDEX, EXAMPLE_INDEX, INDEX], 1)
    torch.testing.assert_close(traced(X, index), torch.zeros(6, 3).scatter_add(0, index, X))


def test_a_size_that_jit_trace_fixed_is_checked():
    traced = TRANSFORMS["jit.trace"](lambda x, index: S.scatter_sum(x, index, 0))
    with pytest.raises(RuntimeError, match="fixed a size at 5, but these inputs need 4"):
        traced(X, INDEX)


def test_no_tangent_is_dropped_behind_vmap_or_in_a_trace():
    for function in (TRANSFORMS["vmap"](graph_operators), TRANSFORMS["make_fx"](graph_operators)):
        with pytest.raises((tilery.TileryError, RuntimeError), match="forward-mode|_unpack_dual"):
            func.jvp(lambda x, function=function: function(x, INDEX), (X,), (EXAMPLE,))


def test_an_adjacency_keeps_nothing_fake():
    adjacency, x = gnn.Adjacency.from_edge_index(torch.stack([INDEX, EXAMPLE_INDEX]), 6), X.clone().requires_grad_()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert adjacency.spmm(mode.from_tensor(x)).shape == (6, 3)
    adjacency.spmm(x).sum().backward()
    assert x.grad[:, 0].tolist() == INDEX.bincount(minlength=6).tolist()


@pytest.mark.parametrize("name", TRANSFORMS)
def test_compiled_code_refuses_to_become_a_constant(name, compiled_code):
    with pytest.raises(tilery.ArgumentError, match="cannot be read as an array"):
        TRANSFORMS[name](compiled_code)(X, INDEX)


def test_compiled_code_runs_where_nothing_is_recorded(compiled_code):
    for mode in (FlopCounterMode(display=False), torch.device("cpu")):
        with mode:
            torch.testing.assert_close(compiled_code(X, INDEX), 2 * X)
    operator = torch.library.custom_op("tests::double", compiled_code, mutates_args=())
    torch.testing.assert_close(TRANSFORMS["make_fx"](operator)(X, INDEX), 2 * X)


def test_compiled_code_refuses_a_tangent(compiled_code):
    with pytest.raises(tilery.ArgumentError, match="forward-mode gradient would be lost"):
        func.jvp(lambda x: compiled_code(x, INDEX), (X,), (EXAMPLE,))


@pytest.mark.cpu
def test_a_module_inside_an_autograd_function_is_one_step_to_torch():
    module = tilery.compile(graph_of(lambda x: x + x, X.numpy()))

    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return module(x, out=torch.empty_like(x))

        @staticmethod
        def setup_context(context, inputs, output):
            pass

        @staticmethod
        def jvp(context, tangent):
            return 2 * tangent

    torch.testing.assert_close(torch.jit.trace(lambda x: Doubled.apply(x), EXAMPLE)(X), 2 * X)
    torch.testing.assert_close(func.jvp(Doubled.apply, (X,), (EXAMPLE,)), (2 * X, 2 * EXAMPLE))
