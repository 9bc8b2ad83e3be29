"""torch's own samples, values and gradients, for each entry of the table. See `helpers.torch_samples`."""

import json

import pytest
import torch
from helpers import torch_samples
from helpers.torch_compile import assert_as_eager, compiled

from tilery.interop.aten.table import OPERATORS

pytestmark = pytest.mark.filterwarnings("ignore")
PINNED = json.loads(torch_samples.PINNED.read_text())
WITHOUT_SAMPLES = """
__lshift__ __rshift__ empty_permuted empty_strided true_divide
_transformer_encoder_layer_fwd native_dropout rand.default rand_like.default randn.default randn_like.default
_scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention.default
"""
"""They are tested below, or in `test_models` and `test_meaning`."""


def test_every_entry_has_samples():
    missing = [
        name.removeprefix("aten.") for name in OPERATORS.keys() - PINNED.keys() if not name.startswith("tilery.")
    ]
    assert sorted(missing) == sorted(WITHOUT_SAMPLES.split())


def test_entries_without_samples():
    def function(x):
        spaces = torch.empty_permuted((2, 3), (1, 0)), torch.empty_strided((2, 3), (1, 2))
        return x << 3, x >> 1, torch.ops.aten.true_divide.Tensor(x, x + 9), *(each.copy_(x) for each in spaces)

    assert_as_eager(function, (torch.arange(-3, 3).view(2, 3),), options={"fallback": False})


def test_random_entries():
    def function(x):
        return torch.rand(x.shape), torch.rand_like(x), torch.randn(x.shape), torch.randn_like(x)

    draws = torch.stack(compiled(function, options={"fallback": False})(torch.empty(20_000)))
    torch.testing.assert_close(draws.mean(1), torch.tensor([0.5, 0.5, 0, 0]), atol=0.03, rtol=0)
    torch.testing.assert_close(draws.cov(), torch.tensor([1 / 12, 1 / 12, 1, 1]).diag(), atol=0.03, rtol=0)


@pytest.mark.sweep
@pytest.mark.parametrize("entry", PINNED)
def test_an_entry(entry):
    for name, dtype, number in PINNED[entry]:
        used, _ = torch_samples.check(name, torch_samples.samples(name, dtype, number + 1)[number])
        assert entry in used


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_the_attention_that_torch_picks_on_a_gpu(kind, causal):
    """A CPU has no kernel for these, but they can be traced."""
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention")
    q, k, v = torch.randn(3, 2, 4, 16, 8)
    bias = None if causal or kind == "flash" else torch.randn(2, 4, 16, 16)
    further = () if kind == "flash" else (bias, False)
    fast = torch.compile(lambda: operator(q, k, v, *further, 0.0, causal, scale=0.3)[0] + 0, backend="tilery")
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, scale=0.3)
    torch.testing.assert_close(fast(), expected)
