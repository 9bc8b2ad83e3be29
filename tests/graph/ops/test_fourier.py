"""Fourier transforms, against NumPy and torch."""

import numpy as np
import pytest
import torch
from helpers.harness import check, check_module, no_compilation, normal
from helpers.operators import reloaded

import tilery
import tilery.op as O
from tilery.graph.ops.fourier import dft, stft


def parts(z, dtype="float64"):
    return np.stack([z.real, z.imag] if np.iscomplexobj(z) else [z], -1).astype(dtype)


@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", ["fft", "ifft", "rfft", "irfft"])
@pytest.mark.parametrize(("size", "n"), [(2, None), (30, 7), (5, 16), (400, None), (257, 257), (300, 1028)])
def test_short_composite_and_prime_lengths(size, n, kind):
    z = normal((2, size, 3), "float64") + (0 if kind == "rfft" else 1j * normal((2, size, 3), seed=1))
    options = {"inverse": kind[0] == "i", "onesided": "r" in kind}
    check(lambda x: dft(x, n, 1, **options), [parts(z)], parts(getattr(np.fft, kind)(z, n, 1)), 1e-11)


@pytest.mark.sweep
@pytest.mark.parametrize("length", [1 << 17, 65_537])
def test_a_long_float32_transform_is_accurate(length):
    x = normal((length, 1))
    check(dft, [x], parts(np.fft.fft(x[:, 0].astype(float)), "float32"), 3e-6 * length**0.5)


@pytest.mark.cpu
def test_stft_of_any_number_of_samples():
    window = torch.hann_window(400)
    with O.graph() as builder:
        stft(O.tensor(("B", "T", 1), "float32"), 160, window.numpy())
    module = tilery.compile(reloaded(builder.graph))
    with no_compilation():
        for x in (normal((2, 3001)), normal((1, 400))):
            expected = torch.stft(torch.tensor(x), 400, 160, window=window, center=False, return_complex=True)
            check_module(module, [x[..., None]], parts(expected.mT.numpy(), "float32"), 1e-4)


def test_mistakes_are_named():
    with pytest.raises(tilery.GraphError, match=r"dft: takes floats whose last axis .* of shape \(4, 3\)"):
        dft(O.tensor((4, 3), "float32"))
    with pytest.raises(tilery.GraphError, match=r"stft: the window must be a vector of the frame's length, 4"):
        stft(O.tensor((9, 1), "float32"), 1, np.ones(3), 4)
