"""`CudaGpu` over a model of torch.cuda, in which launches wait in a queue until something synchronises."""

import gc
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers.harness import graph_of, integers, needs_tritons_interpreter

import tilery
import tilery.op as O
from tilery.codegen.triton.kernel import STATUS_WORDS
from tilery.codegen.triton.targets import H100
from tilery.runtime.gpu import cuda
from tilery.support.errors import KernelBoundsError


class Driver:
    def __init__(self):
        self.queue, self.recording, self.replays, self.tensors = [], None, 0, []

    def compiled(self, gpu, kernel, alignment):
        from tilery.codegen.triton.interpreter import interpret

        driver = self

        class Compiled:
            def __getitem__(self, grid):
                def launch(*arguments, stream):
                    assert stream == 7 and alignment == kernel.alignment_of(arguments)
                    launches = driver.queue if driver.recording is None else driver.recording
                    launches.append(partial(interpret, kernel, grid[0], arguments))

                return launch

        return Compiled()

    def synchronize(self, device=None):
        while self.queue:
            self.queue.pop(0)()

    def graph(self):
        launches = []

        def begin(capture_error_mode):
            assert not gc.isenabled()
            self.recording = launches

        def replay():
            self.replays += 1
            self.queue += launches

        return SimpleNamespace(capture_begin=begin, capture_end=lambda: setattr(self, "recording", None), replay=replay)


@pytest.fixture
def driver(monkeypatch):
    needs_tritons_interpreter()
    model, empty = Driver(), cuda.CudaGpu.empty
    replacements = {
        "device": nullcontext, "stream": nullcontext, "Stream": int, "CUDAGraph": model.graph,
        "synchronize": model.synchronize, "is_current_stream_capturing": lambda: model.recording is not None,
    }  # fmt: skip
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 7, raising=False)
    monkeypatch.setattr(torch, "zeros", lambda size, **_: torch.from_numpy(np.zeros(STATUS_WORDS, "int64")))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    # A GPU's allocator reuses memory in the stream's order; here nothing is freed instead.
    monkeypatch.setattr(cuda.CudaGpu, "empty", lambda *given: model.tensors.append(empty(*given)) or model.tensors[-1])
    monkeypatch.setattr(cuda.atexit, "register", lambda function: setattr(model, "at_exit", function))
    monkeypatch.setattr(cuda, "_raising_on_synchronise", cuda._raising_on_synchronise.__wrapped__)
    monkeypatch.setattr(cuda, "_compiled", model.compiled)
    monkeypatch.setattr(cuda, "_statuses", {})
    model.gpu = cuda.CudaGpu("cpu", "a model", H100, 0)
    return model


@pytest.fixture
def look_up(driver):
    table, rows = integers((5, 8)), np.array([0, 9])
    module = tilery.compile(graph_of(lambda table, rows: O.take(table, rows, 0), table, rows), device=driver.gpu)
    return partial(module, torch.tensor(table), torch.tensor(rows))


def test_a_failed_check_raises_at_the_next_synchronisation_and_only_once(look_up):
    look_up()
    with pytest.raises(KernelBoundsError, match="the index 9"):
        torch.cuda.synchronize()
    torch.cuda.synchronize()


def test_or_at_once_if_that_is_asked_for(look_up, monkeypatch):
    monkeypatch.setenv("TILERY_CHECK", "1")
    with pytest.raises(KernelBoundsError, match="the index 9"):
        look_up()


def test_or_at_the_next_call_or_the_exit(look_up, driver):
    look_up()
    driver.synchronize()
    with pytest.raises(KernelBoundsError):
        look_up()
    look_up()
    with pytest.raises(KernelBoundsError):
        driver.at_exit()


def test_a_model_is_replayed_as_one_graph(driver):
    x = integers((4, 4))
    module = tilery.compile(graph_of(lambda x: x @ x @ x @ x @ x, x), device=driver.gpu)
    given, out = torch.tensor(x), torch.empty(4, 4)
    for step in range(8):
        module(given.copy_(torch.tensor(x + step % 2)), out=out)
        driver.synchronize()
        np.testing.assert_array_equal(out, np.linalg.matrix_power(x + step % 2, 5))
    assert driver.replays >= 3 and gc.isenabled()
