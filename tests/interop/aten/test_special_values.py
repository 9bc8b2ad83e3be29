"""Infinities, NaN, zeros and extremes, which torch's samples leave out."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers.torch_compile import compiled, modules, strictly  # noqa: F401

pytestmark = strictly
SIZES = [0.0, 1e-30, 1e-3, 0.5, 1, 1.5, 2, 2.5, 3, 25, 100, 1e10, 3e38, math.inf]
VALUES = torch.tensor([*SIZES, *(-size for size in SIZES), math.nan])
UNARY = """
abs neg reciprocal sqrt rsqrt floor ceil trunc round exp exp2 expm1 log log2 log1p log10 erf sin cos tan sinh cosh tanh
asin acos atan asinh acosh atanh sign signbit sigmoid relu isnan isinf logical_not nan_to_num frac square
"""
ACTIVATIONS = "leaky_relu silu mish hardsigmoid hardswish hardtanh relu6 elu selu softplus logsigmoid softsign"
BINARY = "add sub mul div maximum minimum fmax fmin pow atan2 logaddexp fmod remainder copysign eq ne lt ge logical_xor"


def assert_same(functions, *inputs):
    results = compiled(lambda *given: {name: function(*given) for name, function in functions.items()})(*inputs)
    wrong = {}
    for name, function in functions.items():
        expected = function(*(each.double() if each.is_floating_point() else each for each in inputs))
        own, eager = results[name], function(*inputs)
        is_right = own.isclose(eager, 1e-5, 1e-6, True) | own.isclose(expected.to(own.dtype), 1e-5, 1e-6, True)
        if not is_right.all():
            wrong[name] = [each[~is_right][:4].tolist() for each in (*inputs, own, eager) if each.shape == own.shape]
    assert not wrong


def test_functions_of_one_value():
    functions = {name: getattr(torch, name) for name in UNARY.split()} | {
        name: getattr(F, name) for name in ACTIVATIONS.split()
    }
    assert_same(functions | {f"power {n}": lambda x, n=n: x**n for n in (0, 0.5, -0.5, 2, 3, -1, 1.5)}, VALUES)


def test_functions_of_two():
    pairs = torch.cartesian_prod(VALUES, VALUES).T.contiguous()
    assert_same(
        {name: getattr(torch, name) for name in BINARY.split()} | {"clamp": lambda x, y: x.clamp(y, y * 2)}, *pairs
    )


@pytest.mark.sweep
def test_rows():
    rows = torch.cartesian_prod(*[torch.tensor([0, 1, -2, math.inf, -math.inf, math.nan])] * 4)
    names = ["sum", "amax", "amin", "argmax", "argmin", "softmax", "log_softmax", "logsumexp", "cumsum", "var", "any"]
    functions = {name: lambda x, name=name: getattr(torch, name)(x, 1) for name in names}
    functions["sort"] = lambda x: x.sort(dim=1, stable=True, descending=True)[1]
    functions["max"] = lambda x: x.max(1)[1]
    functions["pool"] = lambda x: F.max_pool2d(x.view(-1, 1, 2, 2), 2)
    assert_same(functions, rows)
