"""Compiles torch functions with the back end, and compares them with eager mode."""

import copy

import pytest
import torch
from torch.utils import _pytree as pytree

from tilery.interop.aten import parts

strictly = pytest.mark.filterwarnings("error:Tilery leaves", "ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def modules(monkeypatch):
    """Each module that the back end compiles during the test."""
    compiled, compile = [], parts.compile
    monkeypatch.setattr(
        parts, "compile", lambda *given, **named: compiled.append(compile(*given, **named)) or compiled[-1]
    )
    torch.compiler.reset()
    torch.manual_seed(0)
    return compiled


def compiled(function, **options):
    return torch.compile(function, backend="tilery", fullgraph=True, **options)


def _outcome(function, owner, inputs):
    """The results, the gradients, and the inputs and the model's state afterwards."""
    inputs = copy.deepcopy(inputs)
    results = pytree.tree_leaves(function(*inputs))
    is_model = isinstance(owner, torch.nn.Module)
    leaves = [*inputs, *(owner.parameters() if is_model else ())]
    leaves = [each for each in leaves if isinstance(each, torch.Tensor) and each.requires_grad]
    ends = [each for each in results if isinstance(each, torch.Tensor) and each.requires_grad]
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(each.shape, generator=generator).to(each.dtype) for each in ends]
    gradients = torch.autograd.grad(ends, leaves, weights, allow_unused=True, materialize_grads=True) if ends else ()
    return results, gradients, inputs, owner.state_dict() if is_model else {}


def assert_as_eager(function, *calls, tolerance=2e-5, **options):
    """Each call is a tuple of inputs. The results must have eager mode's strides too."""
    own = copy.deepcopy(function)
    fast = compiled(own, **options)
    for inputs in calls:
        actual, expected = _outcome(fast, own, inputs), _outcome(function, function, inputs)
        torch.testing.assert_close(
            actual[0], expected[0], rtol=tolerance, atol=tolerance, check_stride=True, equal_nan=True
        )
        torch.testing.assert_close(actual[1:], expected[1:], rtol=tolerance, atol=tolerance, equal_nan=True)
