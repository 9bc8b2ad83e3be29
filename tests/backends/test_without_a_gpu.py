"""What is said when a GPU or Triton is missing."""

import sys
from types import SimpleNamespace

import pytest
import torch
from helpers.harness import matmul_backend
from typer.testing import CliRunner

import tilery
from tilery.cli.main import app
from tilery.runtime.gpu import cuda


@pytest.fixture
def machine(monkeypatch):
    def with_only(*, gpus, triton):
        properties = SimpleNamespace(
            name="Test GPU",
            major=8,
            minor=9,
            multi_processor_count=58,
            warp_size=32,
            shared_memory_per_block_optin=101376,
        )
        monkeypatch.setitem(sys.modules, "triton", SimpleNamespace() if triton else None)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        monkeypatch.setattr(cuda, "_described", cuda._described.__wrapped__)

    return with_only


@pytest.mark.parametrize(("gpus", "triton"), [(0, True), (1, False), (0, False)])
def test_the_error_names_what_is_missing(machine, gpus, triton):
    machine(gpus=gpus, triton=triton)
    with pytest.raises(tilery.CompileError) as error:
        tilery.compile(matmul_backend().graph, device="cuda")
    assert ("there is no GPU" in str(error.value), "needs Triton" in str(error.value)) == (not gpus, not triton)


@pytest.mark.parametrize("command", ["run", "bench", "explain", "tune"])
def test_the_commands_say_so_too(machine, command):
    machine(gpus=0, triton=True)
    result = CliRunner().invoke(app, [command, "matmul:4x4x4", "--device", "cuda"])
    assert isinstance(result.exception, tilery.CompileError) and "there is no GPU" in str(result.exception)


def test_a_gpu_that_does_not_exist_and_a_back_end_that_cannot_use_one(machine):
    machine(gpus=1, triton=True)
    with pytest.raises(tilery.ArgumentError, match="no GPU 'cuda:1'; torch finds 1"):
        tilery.compile(matmul_backend().graph, device="cuda:1")
    with pytest.raises(tilery.CompileError, match="the c back end makes no code for a GPU"):
        tilery.compile(matmul_backend().graph, device="cuda:0", backend="c")


@pytest.mark.parametrize(("gpus", "line"), [(0, "no GPU: torch finds none"), (2, "cuda:1: Test GPU (sm_89), 58 multi")])
def test_devices_lists_the_gpus(machine, gpus, line):
    machine(gpus=gpus, triton=False)
    assert line in CliRunner().invoke(app, ["devices"]).stdout
