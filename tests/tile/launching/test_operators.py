"""`@tile.operator` with several outputs."""

import ctypes
import math
import subprocess
from collections import Counter

import numpy as np
import pytest
from helpers.harness import assert_matches, backend_class, check, check_module, graph_of, integers, normal, program

import tilery
import tilery.op as O
import tilery.runtime as R
from tilery import TensorType, tile
from tilery.cli.profiling import profile

X = normal((12, 24))


@tile.jit
def _top1(x, values, indices, rows: int, width: tile.ConstExpr[int]):
    row = tile.copy_in(tile.global_tensor(x, [rows, width]), [tile.block_idx(), 0], [1, width], pad_value=-math.inf)
    tile.copy_out(row.max(1), tile.global_tensor(values, [rows]), [tile.block_idx()])
    tile.copy_out(tile.argmax(row, 1), tile.global_tensor(indices, [rows]), [tile.block_idx()])


def _top1_types(x):
    return TensorType(x.shape[:1], x.dtype), TensorType(x.shape[:1], "int64")


def _launch_top1(x, values, indices):
    _top1[x.shape[0]](x, values, indices, *x.shape)


top1 = tile.operator(_top1_types)(_launch_top1)


@tile.jit
def _means(x, mean, rows: int, width: tile.ConstExpr[int]):
    row = tile.copy_in(tile.global_tensor(x, [rows, width]), [tile.block_idx(), 0], [1, width])
    tile.copy_out(row.sum(1) / width, tile.global_tensor(mean, [rows]), [tile.block_idx()])


@tile.jit
def _normalise(x, mean, out, rstd, rows: int, width: tile.ConstExpr[int], epsilon: float):
    row = tile.block_idx()
    centred = tile.copy_in(tile.global_tensor(x, [rows, width]), [row, 0], [1, width])
    centred = centred - tile.copy_in(tile.global_tensor(mean, [rows]), [row])
    scale = tile.rsqrt((centred * centred).sum() / width + epsilon)
    tile.copy_out(centred * scale, tile.global_tensor(out, [rows, width]), [row, 0])
    tile.copy_out(scale, tile.global_tensor(rstd, [rows]), [row])


@tile.operator(lambda x, epsilon: (x, *[TensorType(x.shape[:1], x.dtype)] * 2))
def layer_norm(x, out, mean, rstd, epsilon):
    """Its second launch reads an output of the first, so that one is needed even where the graph ignores it."""
    _means[x.shape[0]](x, mean, *x.shape)
    _normalise[x.shape[0]](x, mean, out, rstd, *x.shape, epsilon)


def numpy_top1(x):
    return x.max(1), x.argmax(1)


def numpy_layer_norm(x, epsilon):
    rstd = 1 / np.sqrt(x.var(1) + epsilon)
    return (x - x.mean(1, keepdims=True)) * rstd[:, None], x.mean(1), rstd


def operators(module):
    return [kernel.node.operator.name for kernel in module.compilation.lowered.layers]


@pytest.mark.parametrize("backend", ["llvm", "c"])
def test_outputs_of_different_dtypes(backend):
    module = backend_class(backend)(graph_of(top1, X)).get_compiler().compile()
    check_module(module, [X], numpy_top1(X))
    assert module.get_executor(validate=True).execute() == 0


@pytest.mark.cpu
@pytest.mark.parametrize("used", [(0, 1, 2), (0,), (2,), (2, 0, 2)])
def test_outputs_may_be_dead_reordered_or_returned_twice(used):
    def pick(outputs):
        return tuple(outputs[number] for number in used)

    module = check(lambda x: pick(layer_norm(x, epsilon=0.5)), [X], pick(numpy_layer_norm(X, 0.5)), 1e-5)
    assert operators(module).count("layer_norm") == 1
    assert module.explain().count("written to scratch since nothing reads it") == 3 - len(set(used))


def test_it_runs_once_in_the_interpreter_and_is_recorded_once():
    calls = []
    counted = tile.operator(_top1_types)(lambda *tensors: calls.append(_launch_top1(*tensors)))
    graph = graph_of(counted, X)
    graph.forward([X])
    assert len(calls) == 1
    tilery.compile(graph)
    assert len(calls) == 2


def test_the_consumers_of_each_output_fuse_as_usual():
    def network(x):
        values, indices = top1(x + 1)
        return O.sum(values * values + values), indices * 2 + 1

    x = integers(X.shape)
    values, indices = numpy_top1(x + 1)
    module = check(network, [x], ((values * values + values).sum(), indices * 2 + 1))
    assert operators(module) == ["add", "_launch_top1", "sum", "add"]
    assert [layer.operators for layer in profile(module, [x], 1)][1:3] == [["_launch_top1"], ["sum", "mul", "add"]]


def test_a_constant_operand():
    check(lambda x: top1(X)[0] + top1(x)[0], [-X], X.max(1) - X.min(1))


def test_it_is_dropped_if_no_output_is_read():
    assert operators(check(lambda x: (top1(x), -x)[1], [X], -X)) == ["neg"]


def test_it_runs_unless_all_outputs_are_empty():
    def launch(x, values, indices, nothing):
        _launch_top1(x, values, indices)

    with_empty = tile.operator(lambda x: (*_top1_types(x), TensorType((0,), "int8")))(launch)
    for x in (X, X[:0]):
        check(with_empty, [x], (*numpy_top1(x), np.empty(0, "int8")))


@pytest.mark.parametrize("type_", [TensorType(("N", 24), "float32"), TensorType()], ids=["symbolic", "untyped"])
def test_open_types_are_specialised_for_each_call(type_):
    with O.graph() as builder:
        values, indices = tile.operator(_top1_types, outputs=2)(_launch_top1)(O.tensor(type_))
        O.outputs(indices, values - 1)
    assert indices.type == (TensorType(("N",), "int64") if type_.is_known else TensorType())
    module = tilery.compile(builder.graph)
    for x in (X, X[:5]):
        check_module(module, [x], (x.argmax(1), x.max(1) - 1))


def test_on_an_npu_one_traced_launch_writes_both_outputs(tmp_path):
    module, trace = tilery.compile(graph_of(top1, X), device="npu"), R.TraceConfig(1 << 16, tmp_path / "trace")
    exported = R.zeros(12), R.zeros(12, dtype="int64")
    module.export_npu(tmp_path, trace)(R.tensor(X), *exported)
    for outputs in (module(R.tensor(X)), exported):
        for output, expected in zip(outputs, numpy_top1(X), strict=True):
            assert_matches(output.numpy(), expected)
    events = Counter(event["name"] for event in trace.trace_to_json()["traceEvents"] if "dur" in event)
    assert (events["copy_in"], events["copy_out"]) == (12, 24)


@pytest.mark.parametrize("format", ["binary", "c"])
def test_exported_with_a_dead_output(format, tmp_path):
    compiler = program("cc")
    graph = graph_of(lambda x: layer_norm(x, epsilon=0.5, name="norm")[::2], X, name="net")
    tilery.compile(graph).export(tmp_path / "net", format=format)
    if format == "c":
        subprocess.run([compiler, "-shared", "-fPIC", "net.c", "-lm", "-o", "net.so"], cwd=tmp_path, check=True)
    expected = numpy_layer_norm(X, 0.5)[::2]
    outputs = [np.full_like(each, np.nan) for each in expected]
    ctypes.CDLL(tmp_path / "net.so").net(*(ctypes.c_void_p(each.ctypes.data) for each in (X, *outputs)))
    for output, reference in zip(outputs, expected, strict=True):
        assert_matches(output, reference, 1e-5)


def test_validation_notices_an_output_that_is_left_unwritten():
    forgetful = tile.operator(lambda x: (TensorType(x.shape[:1], x.dtype),) * 2)(
        lambda x, mean, _: _means[x.shape[0]](x, mean, *x.shape)
    )
    _, code, message = tilery.compile(graph_of(forgetful, X)).get_evaluator(validate=True).evaluate()
    assert code != 0 and "output 1 differs" in message


@pytest.mark.parametrize(
    ("types", "keywords", "message"),
    [
        (lambda x: (), {}, r"needs a TensorType with a shape and a dtype, got \(\)"),
        (lambda x: (x, None), {}, "needs a TensorType with a shape and a dtype, got None"),
        (lambda x: (x, x, x), {}, r"must take 1 input\(s\) and then 3 output\(s\)"),
        (_top1_types, {"outputs": 3}, "declares outputs=3, but has 2"),
    ],
)
def test_a_mistake_is_named_at_the_call(types, keywords, message):
    with pytest.raises(tilery.GraphError, match=f"_launch_top1: .*{message}"):
        tile.operator(types, **keywords)(_launch_top1)(X)


def test_it_may_not_write_an_input():
    backwards = tile.operator(lambda x, y: (x, y))(lambda x, y, out, mean: _means[12](out, y, 12, 24))
    with pytest.raises(tile.KernelError, match="may write only its outputs"):
        tilery.compile(graph_of(backwards, X, X[:, 0]))
