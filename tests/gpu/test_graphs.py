"""Graphs, schedules and models on the triton back end."""

import pickle

import numpy as np
import pytest
import torch
from helpers.harness import assert_matches, check_module, graph_of, integers, matmul_backend, normal
from helpers.models import assert_agrees, exported

import tilery
import tilery.op as O
from tilery.backends.triton import Backend
from tilery.backends.triton.replay import CudaGraphs
from tilery.support.errors import KernelBoundsError


def compiled(function, *arrays, **options):
    return tilery.compile(graph_of(function, *arrays), backend="triton", **options)


def layers(x, w):
    for _ in range(3):
        x = O.softmax(O.relu(x @ w) + x)
    return x


def test_a_product_and_its_epilogue_are_one_launch_for_all_sizes():
    w, bias = integers((40, 70), "float16"), integers((70,), "float16")
    with O.graph("linear") as builder:
        O.relu(O.tensor(("n", 40), "float16") @ O.constant(w) + O.constant(bias))
    module = tilery.compile(builder.graph, backend="triton")
    for rows in (1, 0, 33, 150):
        x = integers((rows, 40), "float16")
        check_module(module, [x], np.maximum(x @ w + bias, 0))
    assert module.explain().count("tl.dot(") == module.explain().count("@triton.jit") == 1


@pytest.mark.parametrize(("tf32", "precision"), [(False, "ieee"), (True, "tf32")])
def test_float32_is_exact_unless_tf32_is_allowed(tf32, precision):
    a, b = np.full((32, 32), 1 + 2.0**-20, "float32"), np.eye(32, dtype="float32")
    module = compiled(O.matmul, a, b, tf32=tf32)
    assert f'input_precision="{precision}"' in module.explain()
    assert_matches(module(a, b), a, 1e-3 * tf32)


@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 2)])
def test_a_convolution_is_an_implicit_gemm(stride, groups):
    x, w = integers((2, 9, 8, 32), "float16"), integers((3, 3, 32 // groups, 40), "float16")
    module = compiled(lambda x, w: O.relu(O.conv(x, w, stride=stride, padding=1, groups=groups)), x, w)
    given = torch.tensor(x).float().movedim(-1, 1), torch.tensor(w).float().permute(3, 2, 0, 1)
    expected = torch.conv2d(*given, None, stride, 1, 1, groups).relu().movedim(1, -1)
    check_module(module, [x, w], expected.half().numpy())
    assert "contraction" in module.explain() and len(module.kernels) == 1


def test_a_long_sum_of_few_results_is_split():
    a, b = integers((16, 9000)), integers((9000, 16))
    module = compiled(lambda a, b: (a @ b + 1, O.sum(a)), a, b)
    check_module(module, [a, b], (a @ b + 1, a.sum()))
    assert module.explain().count("summed in") == 2


def test_tensors_of_the_device_stay_there_and_replays_follow_them(device):
    x, w = normal((5, 16)), normal((16, 16))
    module, reference = compiled(layers, x, w, device=device), tilery.compile(graph_of(layers, x, w))
    weights, kept = torch.tensor(w, device=device), []
    for step in range(7):
        kept.append((given := torch.tensor(x + step, device=device), module(given, weights)))
    for given, result in kept:
        assert str(result.device) == device
        np.testing.assert_allclose(result.cpu(), reference(given.cpu().numpy(), w), 1e-4, 1e-6)
    out = torch.zeros(16, 5, device=device).T
    assert module(kept[0][0], weights, out=out) is out and torch.equal(out, kept[0][1])
    with pytest.raises(tilery.ArgumentError, match=r"input 1.*16, 16"):
        module(kept[0][0], weights[:8])


def test_a_replay_captures_addresses_that_come_again_and_stages_those_that_move(gpu):
    captures, launches = [], []

    class Recorder:
        def captured(self, launch_all):
            captures.append(len(launches))
            return launch_all

    def launch_all(tensors):
        launches.append(tensors[0].data_ptr())
        tensors[1].copy_(tensors[0] + 1)

    replay, out = CudaGraphs(Recorder(), launch_all, {0: "input", 1: "output"}), torch.zeros(3)
    inputs = [torch.full((3,), float(number)) for number in range(6)]
    for x in [inputs[0]] * 5 + inputs[1:]:
        replay.run([x, out])
        assert torch.equal(out, x + 1)
    assert captures == [3, 8] and len(set(launches)) == 2


def test_a_bad_index_raises_and_the_next_call_works():
    table, rows = integers((5, 8)), np.array([0, 4, 2])
    module = compiled(lambda table, rows: O.take(table, rows, 0) * 2, table, rows)
    with pytest.raises(KernelBoundsError, match="1000000000"):
        module(table, np.array([0, 10**9, 2]))
    assert_matches(module(table, rows), table[rows] * 2)


def test_a_module_is_pickled_but_not_exported(tmp_path):
    module = compiled(O.relu, x := integers((9,)))
    assert_matches(pickle.loads(pickle.dumps(module))(x), np.maximum(x, 0))
    with pytest.raises(tilery.CompileError, match="cannot be exported"):
        module.export(tmp_path / "relu")


def tiled_product():
    backend = Backend(matmul_backend(100, 48, 70).graph)
    s = backend.get_scheduler()
    for axis, size in [("i", 32), ("j", 16), ("k", 32)]:
        s.tile(axis, {f"{axis}1": size})
    return backend, s


@pytest.mark.parametrize(("parallel", "blocks"), [(["i", "j"], 12), (["i"], 4)])
def test_a_hand_schedules_parallel_loops_are_blocks(parallel, blocks):
    backend, s = tiled_product()
    s.interchange(["i", "j", "k", "i1", "k1", "j1"])
    s.parallelize(parallel)
    s.vectorize(["j1"])
    module, a, b = backend.get_compiler().compile(s.schedule()), integers((100, 70)), integers((70, 48))
    check_module(module, [a, b], a @ b)
    assert "32 of i × 16 of j × 32 of k" in module.explain() and f"blocks: {blocks}," in module.explain()


@pytest.mark.parametrize(
    ("directive", "message"),
    [
        (lambda s: s.pack_at("k", 1), "pack_at: it has no meaning on a GPU"),
        (lambda s: s.buffer_at("j"), "buffer_at: it has no meaning on a GPU"),
        (lambda s: s.interchange(["k", "i", "j", "i1", "k1", "j1"]), "'i' cannot be inside 'k'"),
    ],
)
def test_a_directive_with_no_meaning_raises(directive, message):
    backend, s = tiled_product()
    with pytest.raises(tilery.ScheduleError, match=message):
        directive(s)
        backend.get_compiler().compile(s.schedule())


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = torch.nn.Embedding(50, 32), torch.nn.LayerNorm(32)
        self.project, self.mix = torch.nn.Linear(32, 96), torch.nn.Conv1d(32, 16, 3, padding=1)

    def forward(self, tokens):
        q, k, v = self.project(x := self.embedding(tokens)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return torch.nn.functional.gelu(self.mix(self.norm(x + attended).transpose(1, 2))).mean(-1)


def test_an_onnx_model_of_open_sizes(tmp_path):
    torch.manual_seed(0)
    names = {"input_names": ["tokens"], "dynamic_axes": {"tokens": {0: "batch", 1: "length"}}}
    path = exported(Encoder(), [np.ones((2, 7), "int64")], tmp_path / "encoder.onnx", **names)
    module = tilery.compile(tilery.from_onnx(path), backend="triton")
    for shape in [(1, 5), (3, 21)]:
        assert_agrees(path, np.random.default_rng(0).integers(0, 50, shape), module=module)
    assert "attention_kernel" in module.explain() and "on the host" not in module.explain()


def test_tuning_stores_tilings_that_compile_uses(monkeypatch):
    from tilery.trials.records import Winner
    from tilery.tuning.tasks import TuningTask

    def with_the_last_trial(task):
        """A clock decides no test."""
        (*_, last) = task.trials
        return Winner(last.candidate, last.choices, 2.0, len(task.trials))

    monkeypatch.setattr(TuningTask, "conclude", with_the_last_trial)
    graph = matmul_backend(40, 24, 64, "float16").graph
    result = tilery.tune(graph, trials=3, search="random", backend="triton")
    assert [trial.status for trial in result.trials] == ["ok"] * 3
    a, b = integers((40, 64), "float16"), integers((64, 24), "float16")
    check_module(module := tilery.compile(graph, backend="triton"), [a, b], a @ b)
    assert "tuned" in module.explain()
    for other in ({"tuned": False}, {"tf32": True}):
        assert "tuned" not in tilery.compile(graph, backend="triton", **other).explain()


def test_a_graph_of_several_kernels_is_tuned_by_their_shares():
    graph = graph_of(lambda x, w: O.sum(O.softmax(x @ w), 0), normal((20, 16)), normal((16, 16)))
    result = tilery.tune(graph, trials=2, search="exhaustive", backend="triton")
    assert [trial.status for trial in result.trials] == ["ok"] * 2
    assert result.kernels and all(0 < kernel.share < 1 for kernel in result.kernels)
