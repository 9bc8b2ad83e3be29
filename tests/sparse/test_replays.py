"""A call that comes again is replayed. Whatever changes afterwards must still show in its result."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from tilery import gnn, scatter
from tilery.kernels.sparse.graphs import Csr
from tilery.sparse import launches
from tilery.support.errors import KernelBoundsError
from tilery.tile.launching.warm import WarmLaunch

NODES, EDGES = 6, 15


class Case:
    """Sums rows of `x` into the nodes, in one of the ways that can be replayed."""

    def __init__(self, name):
        generator = torch.Generator().manual_seed(0)
        self.sources = torch.randint(NODES, (EDGES,), generator=generator)
        self.targets = torch.randint(NODES, (EDGES,), generator=generator).sort().values
        self.name, self.ptr = name, gnn.ind2ptr(self.targets, NODES)
        self.graph = gnn.Adjacency.from_edge_index(torch.stack([self.sources, self.targets]), NODES)
        self.x = torch.randn(NODES if name in ("spmm", "adjacency") else EDGES, 4, generator=generator)

    def __call__(self, x):
        if self.name == "scatter":
            return scatter.scatter(x, self.targets, 0, dim_size=NODES)
        if self.name == "segments":
            return scatter.segment_csr(x, self.ptr)
        return gnn.spmm(self.ptr, self.sources, x) if self.name == "spmm" else self.graph.spmm(x)

    def expected(self, x):
        messages = x[self.sources] if len(x) == NODES else x
        return x.new_zeros(NODES, 4).index_add(0, self.targets, messages)

    def warm(self, x=None):
        for _ in range(4):
            self(self.x if x is None else x)
        return self


@pytest.fixture(params=["spmm", "adjacency", "scatter", "segments"])
def case(request):
    for replays in (Csr.replays, launches.scatters, launches.segmentations, launches.gathers):
        replays.clear()
    return Case(request.param).warm()


def test_a_warm_call_goes_straight_to_the_code(case, monkeypatch):
    monkeypatch.setattr(WarmLaunch, "__call__", None)
    first, second = case(case.x), case(case.x * 2)
    torch.testing.assert_close((first, second), (case.expected(case.x), case.expected(case.x * 2)))


@pytest.mark.parametrize(
    "change",
    [torch.Tensor.double, torch.Tensor._neg_view, lambda x: x.T.contiguous().T, lambda x: torch.cat([x, x])[len(x) :]],
)
def test_another_form_of_the_same_shape_is_not_mistaken(case, change):
    torch.testing.assert_close(case(change(case.x)), case.expected(change(case.x)))


def test_gradients_are_kept_after_a_replay_without_them(case):
    leaf, gradient = case.x.clone().requires_grad_(), torch.randn(NODES, 4)
    with torch.no_grad():
        assert not case.warm(leaf)(leaf).requires_grad
    for _ in range(5):
        actual, expected = (torch.autograd.grad(each(leaf), leaf, gradient) for each in (case, case.expected))
        torch.testing.assert_close(actual, expected)


def test_the_gradient_of_a_maximum_is_kept_too():
    leaf, index = torch.tensor([[1.0], [3.0]], requires_grad=True), torch.tensor([0, 0])
    ptr, sources = torch.tensor([0, 2]), torch.tensor([0, 1])
    for call in (
        lambda: scatter.scatter(leaf, index, 0, None, 1, "max"),
        lambda: gnn.spmm(ptr, sources, leaf, reduce="max"),
    ):
        with torch.no_grad():
            assert [call().item() for _ in range(4)] == [3] * 4
        assert torch.autograd.grad(call(), leaf)[0].tolist() == [[0], [1]]


def test_transforms_and_modes_still_see_the_call(case):
    batch = torch.stack([case.x, case.x + 1])
    torch.testing.assert_close(torch.vmap(case)(batch), torch.stack([case.expected(each) for each in batch]))
    seen = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    with Watching():
        case(case.x)
    assert any("tilery" in name for name in seen)


def test_a_tangent_is_not_dropped(case):
    with forward_ad.dual_level():
        try:
            result = case(forward_ad.make_dual(case.x, case.x))
        except (RuntimeError, ValueError):  # refusing is right too
            return
        torch.testing.assert_close(forward_ad.unpack_dual(result).tangent, case.expected(case.x))


def test_it_holds_no_tensor(case):
    x = case.x.double()
    alive = [weakref.ref(x), *(weakref.ref(case(x)) for _ in range(4))]
    del x
    gc.collect()
    assert [each() for each in alive] == [None] * 5


@pytest.mark.parametrize("value", [-1, EDGES + 1, 1 << 40])
@pytest.mark.parametrize(
    ("name", "array"), [("spmm", "sources"), ("spmm", "ptr"), ("scatter", "targets"), ("segments", "ptr")]
)
def test_indices_are_checked_on_every_call(name, array, value):
    case = Case(name).warm()
    getattr(case, array).numpy()[2] = value
    with pytest.raises(KernelBoundsError, match=f"has {value} at position 2"):
        case(case.x)


def test_one_tensor_in_two_roles_is_not_recorded():
    both, x = torch.tensor([0, 1, 2]), torch.tensor([[1.0], [10.0], [100.0]])
    for _ in range(4):
        assert gnn.spmm(both, both, x).tolist() == [[1], [10]]
    assert gnn.spmm(both, torch.tensor([2, 2, 0]), x).tolist() == [[100], [100]]


def test_a_row_that_grows_long_is_still_joined_from_its_pieces():
    src, ptr = torch.ones(4000, 64), torch.arange(0, 4001, 4)
    for _ in range(4):
        assert scatter.segment_csr(src, ptr).eq(4).all()
    ptr[1:] = 4000
    for _ in range(4):
        assert scatter.segment_csr(src, ptr)[:, 0].tolist() == [4000] + [0] * 999


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_index_is_an_error_after_a_replay_too():
    case = Case("scatter").warm()
    with pytest.raises((RuntimeError, ValueError)):
        scatter.scatter(case.x, torch.nested.nested_tensor([case.targets, case.targets]), 0, dim_size=NODES)
