"""Builds graphs from functions, and runs modules so that a stray access or an unwritten element shows."""

import ctypes
import mmap
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import tilery
import tilery.op as O
from tilery.backends.backend import backend_named
from tilery.backends.llvm import Backend
from tilery.codegen.loader.image import Image
from tilery.codegen.registry import BACKENDS
from tilery.runtime.gpu import interpreted
from tilery.support.target import target_for

GUARD = 0xA5
RUNNABLE_CPUS = ["native", *(cpu for cpu in ("x86-64", "haswell") if target_for(cpu).is_runnable)]
_libc = ctypes.CDLL(None)


def graph_of(function, *arrays, name="test"):
    with O.graph(name) as builder:
        results = function(*(O.tensor(array.shape, array.dtype) for array in arrays))
        O.outputs(*(results if isinstance(results, tuple) else (results,)))
    return builder.graph


def matmul_backend(m=40, n=24, k=16, dtype="float32"):
    with O.graph("matmul") as builder:
        O.matmul(O.tensor((m, k), dtype, name="A"), O.tensor((k, n), dtype, name="B"), name="C")
    return Backend(builder.graph)


def integers(shape, dtype="float32", seed=0):
    """Small whole numbers: sums of their products are exact, in any order."""
    low = 0 if np.dtype(dtype).kind in "ub" else -3
    return np.random.default_rng([seed, *shape]).integers(low, 4, shape).astype(dtype)


def normal(shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def float_samples(dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    bits = random.integers(0, 256, 60_000 * info.bits // 8, np.uint8).view(dtype)
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    edges = np.log([info.max, info.tiny, info.smallest_subnormal])[:, None] + np.linspace(-2, 2, 2001)
    parts = [
        bits[~np.isnan(bits)],
        special,
        edges.ravel(),
        *(random.uniform(-end, end, 60_000) for end in (2, 7, 100)),
    ]
    return np.concatenate([np.asarray(part, dtype) for part in parts])


def ulp_errors(actual, exact):
    """In units in the last place, less those of a reference that is no more precise. Specials and signs must match."""
    rounded = exact.astype(actual.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    assert (np.signbit(actual) == np.signbit(rounded))[finite].all()
    errors = np.where(finite, np.abs(actual - exact) / np.spacing(np.abs(rounded)), 0)
    return errors - 2 * (exact.itemsize == actual.itemsize)


class Fenced:
    """An array that ends at an inaccessible page and has guard bytes before it."""

    def __init__(self, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        usable = (size // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), np.uint8)
        assert _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + usable), mmap.PAGESIZE, 0) == 0
        memory[:usable] = GUARD
        self._before = memory[: usable - size]
        self.array = memory[usable - size : usable].view(dtype).reshape(shape)

    def is_intact(self):
        return bool((self._before == GUARD).all())


def assert_matches(actual, expected, tolerance=0):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if tolerance:
        np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), tolerance, tolerance)
    elif actual.dtype.kind in "iub":
        np.testing.assert_array_equal(actual, expected)
    else:
        np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))


def check_module(module, inputs, expected, tolerance=0):
    expected = [np.asarray(each) for each in (expected if isinstance(expected, tuple) else (expected,))]
    sources = [Fenced(array.shape, array.dtype) for array in inputs]
    results = [Fenced(array.shape, array.dtype) for array in expected]
    for fenced, array in zip(sources, inputs, strict=True):
        fenced.array[...] = array
    for fenced, array in zip(results, expected, strict=True):
        fenced.array[...] = ~array if array.dtype.kind in "iub" else np.nan
    module(*(fenced.array for fenced in sources), out=tuple(fenced.array for fenced in results))
    for fenced, array in zip(results, expected, strict=True):
        assert_matches(fenced.array, array, tolerance)
    for fenced, array in zip(sources, inputs, strict=True):
        assert fenced.array.tobytes() == array.tobytes()
    assert all(fenced.is_intact() for fenced in (*sources, *results))


def check(function, inputs, expected, tolerance=0, cpu="native"):
    """The interpreter and the default schedule must both give what an independent reference gave."""
    graph = graph_of(function, *inputs)
    references = expected if isinstance(expected, tuple) else (expected,)
    for tensor, reference in zip(graph.forward([tilery.Tensor(array) for array in inputs]), references, strict=True):
        assert_matches(tensor.numpy(), np.asarray(reference), tolerance)
    module = Backend(graph).get_compiler(cpu=cpu).compile()
    check_module(module, inputs, expected, tolerance)
    return module


def python(code, *, wait=True, **environment):
    """Runs code in a fresh process and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    settings = os.environ | {name: str(value) for name, value in environment.items()}
    process = subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return finished(process) if wait else process


def finished(process):
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output.strip()


def skip_outside_ci(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def backend_class(name):
    """Skips if its compiler is not installed."""
    backend = backend_named(name)
    try:
        assert (backend.translator or BACKENDS[name].generator).version
    except tilery.CompileError as problem:
        skip_outside_ci(str(problem))
    return backend


def needs_tritons_interpreter():
    """A GPU's torch may come with a Triton whose interpreter is too old."""
    try:
        interpreted._interpreter()
    except tilery.CompileError as problem:
        skip_outside_ci(str(problem))


def program(name):
    return shutil.which(name) or skip_outside_ci(f"{name} is not on PATH")


def downloaded(repository, name="model.safetensors"):
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, name)
    except OSError as problem:
        return skip_outside_ci(f"{name} of {repository} cannot be downloaded: {problem}")


@contextmanager
def no_compilation():
    """Fails if anything in the block is compiled, or even loaded from the disk cache."""
    with mock.patch.object(Image, "load_code", side_effect=AssertionError("something was compiled")):
        yield
