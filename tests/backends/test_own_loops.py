"""Scans, scatters and transposed convolutions on every back end, on the NPU, in files and as exported C."""

import ctypes
import subprocess

import numpy as np
import pytest
import torch
from helpers.harness import assert_matches, backend_class, check_module, graph_of, integers, program

import tilery
import tilery.op as O
import tilery.runtime as R
from tilery.codegen.registry import CPU_BACKENDS

WEIGHTS = integers((3, 5, 9))


def network(x, indices, rows):
    upsampled = O.relu(O.conv_transpose(O.cumsum(x, 1, reverse=True), WEIGHTS, 2, 1))
    return upsampled, O.scatter_elements(x, indices, x * 2, 1, "add"), O.scatter_nd(x, rows, -x, "max")


def case(batch, length):
    x, indices = integers((batch, length, 5)), np.abs(integers((batch, length, 5), "int64"))
    rows = np.zeros((batch, 1), "int32")
    running = torch.from_numpy(x[:, ::-1].cumsum(1)[:, ::-1].copy())
    upsampled = torch.conv_transpose1d(running.mT, torch.from_numpy(WEIGHTS).permute(1, 2, 0), None, 2, 1).relu().mT
    added = torch.from_numpy(x).scatter_add(1, torch.from_numpy(indices), torch.from_numpy(x * 2))
    greatest = np.concatenate([np.maximum(x[:1], (-x).max(0)), x[1:]])
    return [x, indices, rows], (upsampled.contiguous().numpy(), added.numpy(), greatest)


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", CPU_BACKENDS)
def test_every_back_end(name):
    inputs, expected = case(3, 21)
    module = backend_class(name)(graph_of(network, *inputs)).get_compiler().compile()
    check_module(module, inputs, expected)
    assert module.get_executor(validate=True, parameters=(inputs, list(map(np.empty_like, expected)))).execute() == 0


def test_on_an_npu():
    inputs, expected = case(3, 21)
    results = tilery.compile(graph_of(network, *inputs), device="npu")(*map(R.tensor, inputs))
    for result, reference in zip(results, expected, strict=True):
        assert_matches(result.numpy(), reference)


def test_symbolic_sizes_in_a_graph_file(tmp_path):
    with O.graph("open") as builder:
        sizes = ("B", "N", 5)
        O.outputs(*network(O.tensor(sizes, "float32"), O.tensor(sizes, "int64"), O.tensor(("B", 1), "int32")))
    builder.graph.dump(tmp_path / "open.yaml")
    graph = tilery.load_graph(tmp_path / "open.yaml")
    assert graph.dumps() == builder.graph.dumps()
    module = tilery.compile(graph)
    for batch, length in ((1, 4), (2, 30)):
        check_module(module, *case(batch, length))


def test_exported_c(tmp_path):
    inputs, expected = case(3, 21)
    tilery.compile(graph_of(network, *inputs, name="net")).export(tmp_path / "net", format="c")
    options = ["-std=c11", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-shared", "-fPIC"]
    subprocess.run([program("gcc"), *options, "net.c", "-o", "net.so", "-lm"], cwd=tmp_path, check=True)
    results = list(map(np.empty_like, expected))
    ctypes.CDLL(str(tmp_path / "net.so")).net(*(ctypes.c_void_p(each.ctypes.data) for each in (*inputs, *results)))
    for result, reference in zip(results, expected, strict=True):
        assert_matches(result, reference)
