"""Packed parameters must never go stale."""

import gc
import weakref

import pytest
import torch
from helpers.torch_compile import compiled, modules, strictly  # noqa: F401
from torch import nn, randn

pytestmark = strictly
X = randn(6, 8)


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4)).eval()


def assert_current(fast, model):
    with torch.no_grad():
        torch.testing.assert_close(fast(X), model(X))


def step(model, **options):
    model(X).square().sum().backward()
    torch.optim.Adam(model.parameters(), 0.1, **options).step()


def update_statistics(model):
    model.train()(X)
    model.eval()


CHANGES = {
    "a step": step,
    "a fused step": lambda model: step(model, fused=True),
    "load_state_dict": lambda model: model.load_state_dict(network().state_dict()),
    "assignment": lambda model: model.load_state_dict(network().state_dict(), assign=True),
    "new data": lambda model: setattr(model[0].weight, "data", randn(16, 8)),
    "a write to data": lambda model: model[0].weight.data.mul_(0.9),
    "one element": lambda model: model[3].weight.detach()[1, 3].add_(9),
    "running statistics": update_statistics,
}


@pytest.mark.sample(3)
@pytest.mark.parametrize("change", CHANGES)
def test_they_are_packed_once_and_again_after_a_change(change, modules):  # noqa: F811
    fast = compiled(model := network())
    for count in (1, 2):
        for _ in range(3):
            assert_current(fast, model)
        assert [len(module.graph.inputs) for module in modules] == [1] * count
        CHANGES[change](model)


def test_weights_that_keep_changing_are_passed_until_they_settle(modules):  # noqa: F811
    fast = compiled(model := network())
    for _ in range(12):
        assert_current(fast, model)
        step(model)
    assert [len(module.graph.inputs) > 1 for module in modules] == [False, False, True]
    for _ in range(12):
        assert_current(fast, model)
    assert [len(module.graph.inputs) > 1 for module in modules[3:]] == [False]


def test_models_of_one_class_keep_their_own_and_are_freed(modules):  # noqa: F811
    function, models = compiled(lambda model, x: model(x)), [network() for _ in range(3)]
    for model in models * 3:
        assert_current(lambda x, model=model: function(model, x), model)
    assert len(modules) == 3
    alive = weakref.ref(modules[2])
    del model, models[2], modules[2]
    gc.collect()
    assert alive() is None


def test_a_buffer_that_the_model_writes_is_no_constant():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.count = nn.Buffer(torch.zeros(()))

        def forward(self, x):
            return x * self.count.add_(1)

    fast = compiled(Counter())
    assert [fast(torch.ones(())).item() for _ in range(3)] == [1, 2, 3]


def test_inference_mode():
    with torch.inference_mode():
        fast = compiled(model := network())
        assert_current(fast, model)
        model.load_state_dict(network().state_dict())
        assert_current(fast, model)


def test_one_row_of_a_buffer_that_was_made_in_inference_mode(modules):  # noqa: F811
    model = network()
    with torch.inference_mode():
        model[1].running_mean = torch.zeros(16)
        fast = compiled(model)
        for _ in range(2):
            assert_current(fast, model)
            model[1].running_mean[2] += 1
    assert [len(module.graph.inputs) for module in modules] == [2]  # the other weights are packed


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_fused_step_that_changes_a_few_rows(is_traced, modules):  # noqa: F811
    table, other = nn.Embedding(100, 8), network()
    model = lambda x: x @ nn.functional.normalize(table.weight).T  # noqa: E731
    fast = compiled(model)
    assert_current(fast, model)
    step(other, fused=True)
    assert_current(fast, model)
    assert len(modules) == 1
    table(torch.tensor([5, 7])).sum().backward()
    optimiser = torch.optim.Adam(table.parameters(), 0.1, fused=True)
    torch.compile(lambda: optimiser.step(), backend="eager", disable=not is_traced)()
    assert_current(fast, model)


def test_a_compiled_step():
    fast = compiled(model := nn.Linear(8, 4))
    assert_current(fast, model)
    model(X).sum().backward()
    torch.compile(torch.optim.SGD(model.parameters(), 0.1).step, backend="tilery")()
    assert_current(fast, model)
