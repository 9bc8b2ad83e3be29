"""Checks each line of the porting guide's section on XTC."""

import ctypes
import math
import shutil
import warnings
from importlib import import_module

import numpy as np
import pytest
from helpers.harness import assert_matches, check_module, graph_of, integers, matmul_backend, skip_outside_ci
from helpers.porting import assert_each_line_is_checked, difference

import tilery
import tilery.op as O
from tilery.backends import mlir
from tilery.support.documents import write_yaml

A, B = integers((12, 6)), integers((6, 8))


def xtc(path):
    tilery.compat.install("xtc")
    return import_module(f"xtc.{path}")


def backend(name="mlir", **options):
    return xtc(f"backends.{name}").Backend(matmul_backend(12, 8, 6).graph, **options)


def strategy(spec, *constraints, **options):
    return xtc("search.strategies").Strategy_Descript(matmul_backend(12, 8, 6).graph, spec, constraints, **options)


@difference("Absent are")
@pytest.mark.parametrize(
    "path",
    [
        *("backends.jir", "runtimes.accelerator", "artifacts", "schedules.ttile", "search.optimizers", "cli"),
        *("utils.cpu", "schedules.parsing", "backends.mlir.MlirNodeBackend"),
    ],
)
def test_what_is_absent(path):
    with pytest.raises(ModuleNotFoundError):
        xtc(path)


@difference("`external_at`")
def test_what_is_refused():
    X = xtc("graphs.xtc.op")
    X.tensor((2, 3), "float32", layout=[0, 1], device=None)
    for call, message in [
        (lambda: backend().get_scheduler().external_at("i", "kernel"), "cannot call 'kernel'"),
        (lambda: backend("tvm").get_compiler(ar_lib=True), "ar_lib is not supported"),
        (lambda: X.tensor((2, 3), "float32", device="gpu"), "accelerators"),
        (lambda: X.relu(X.tensor(), device="gpu"), "accelerators"),
        (lambda: X.tensor((2, 3), "float32", layout=[1, 0]), "row-major"),
    ]:
        with pytest.raises(tilery.TileryError, match=message):
            call()


@difference("compiles with LLVM and warns")
def test_llvm_stands_in_for_a_compiler_that_cannot_follow_or_is_missing(monkeypatch):
    s = (theirs := backend()).get_scheduler()
    s.pack_at("i", 0)
    with pytest.warns(UserWarning, match="compiled by llvm, not mlir"):
        check_module(theirs.get_compiler().compile(s.schedule()), [A, B], A @ B)
    with pytest.raises(tilery.ScheduleError, match="the mlir back end lacks it"):
        mlir.Backend(theirs.graph).get_scheduler().pack_at("i", 0)

    def missing():
        raise tilery.CompileError("no mlir-opt")

    monkeypatch.setattr(mlir.tools, "version", missing)
    with pytest.warns(UserWarning, match="not mlir: no mlir-opt"):
        check_module(theirs.get_compiler().compile(), [A, B], A @ B)
    with pytest.raises(tilery.CompileError, match="no mlir-opt"):
        mlir.Backend(theirs.graph).get_compiler().compile()


@difference("only steer XTC's pipelines")
@pytest.mark.filterwarnings("ignore:.*is compiled by llvm")
def test_options_without_effect(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        skip_outside_ci("export needs a C toolchain, and cc is not on PATH")
    monkeypatch.chdir(tmp_path)
    options = {"save_temps": True, "bare_ptr": False, "always_vectorize": True}
    module = backend(always_vectorize=True).get_compiler(shared_lib=True, dump_file="m", **options).compile()
    assert module.assembly() == backend().get_compiler().compile().assembly()
    assert sorted(path.name for path in tmp_path.iterdir() if path.suffix != ".sqlite") == ["m.h", "m.so"]
    result = np.empty((12, 8), "float32")
    ctypes.CDLL(tmp_path / module.file_name).matmul(*(ctypes.c_void_p(each.ctypes.data) for each in (A, B, result)))
    assert_matches(result, A @ B)
    for name in options:
        with pytest.raises(TypeError, match=name):
            matmul_backend().get_compiler(**{name: True})


@difference("Printed IR")
@pytest.mark.filterwarnings("ignore:.*is compiled by llvm")
def test_what_is_printed(capsys):
    schedule = (theirs := backend()).get_scheduler().schedule()
    theirs.get_compiler(print_source_ir=True).compile(schedule)
    assert "def main(A: float32[12, 6]" in capsys.readouterr().out and str(schedule).startswith("for i in range(12):")
    assert str(theirs.graph.outputs_nodes[0]).endswith("'C' : 12x8xfloat32")


@difference("none is ignored")
def test_mistakes_raise_the_errors_of_tilery():
    X, errors = xtc("graphs.xtc.op"), xtc("schedules.exceptions")
    with pytest.raises(tilery.ScheduleError, match="has no producer"):
        backend().get_scheduler().fuse_producer_at("i", 0)
    with pytest.raises(tilery.GraphError):
        X.matmul(X.tensor((2, 3), "float32"), X.tensor((4, 5), "float32"))
    assert {getattr(errors, f"Schedule{kind}Error") for kind in ("Parse", "Interpret", "Validation")} == {
        tilery.ScheduleError
    }


@difference("`flat_matmul`")
def test_a_matmul_above_rank_two(tmp_path):
    a, b = integers((2, 1, 3)), integers((1, 3, 4))
    own, theirs = graph_of(O.matmul, a, b), graph_of(xtc("graphs.xtc.op").matmul, a, b)
    document = {key: value for key, value in own.to_dict().items() if key != "version"} | {"ops_version": "abc"}
    (tmp_path / "graph.yaml").write_text(write_yaml(document))
    check_module(tilery.compile(own), [a, b], a @ b)
    for graph in (theirs, tilery.load_graph(tmp_path / "graph.yaml")):
        assert graph.outputs_nodes[0].operator.name == "flat_matmul"
        check_module(tilery.compile(graph), [a, b], a[:, 0] @ b[0])


@difference("a nested graph")
def test_nested_graphs_and_outputs():
    def outputs(op, names_one):
        x = op.tensor((2,), "float32")
        with op.graph() as outer:
            with op.graph():
                op.relu(x, name="inner")
            op.relu(first := op.relu(x, name="first"), name="last")
            if names_one:
                op.outputs(first)
        return [node.name for node in outer.graph.outputs_nodes]

    assert (outputs(O, False), outputs(O, True)) == (["last"], ["first"])
    X = xtc("graphs.xtc.op")
    assert (outputs(X, False), outputs(X, True)) == (["inner", "last"], ["first", "inner", "last"])


@difference("a dimension for each axis")
def test_the_names_of_dimensions():
    X = xtc("graphs.xtc.op")
    x = X.tensor((2, 3, 4, 5), "float32")
    dims = ["".join(each(x).operation.dims) for each in (X.transpose, X.pad, X.unpad, X.pad2d)]
    assert dims == ["ijkl", "ijkl", "ijkl", "bhwc"]


@difference("8-bit integers")
def test_types():
    X = xtc("graphs.xtc.op")
    assert X.matmul(X.tensor((2, 2), "int8"), X.tensor((2, 2), "int8")).dtype == "int32" and X.type().ndim is None


@difference("Validation uses")
def test_validation():
    seen = []

    def passes(depth):
        def slightly_off(a, b, c):
            seen.append(a)
            c[...] = a.astype("float64") @ b + 2e-5

        module = matmul_backend(2, 2, depth).get_compiler().compile()
        return module.get_executor(validate=True, reference_impl=slightly_off).execute() == 0

    assert not passes(2) and passes(4000)
    assert seen[-1].min() < 0 < seen[-1].max() and len(np.unique(seen[-1])) > 1000


@difference("`pmu_counters`")
def test_an_event_that_cannot_be_counted():
    evaluator = matmul_backend().get_compiler().compile().get_evaluator(min_repeat_ms=0, pmu_counters=["gpu.cycles"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results, code, message = evaluator.evaluate()
    assert (results, code, [str(each.message) for each in caught]) == ([-1], 0, [message]) and "gpu.cycles" in message


@difference("needs no solver package")
def test_the_samples_of_a_spec():
    space = strategy("{i: , j: , k: , i#a: , j#b: , k#c: , i#d: }", partial_tiles=True)
    assert list(space.sample(5, 1)) == list(space.sample(5, 1)) != list(space.sample(5, 2))
    assert len(list(space.exhaustive())) == math.comb(13, 2) * 8 * 6
    split = strategy("{j: , k: , 'i[:cut]': , 'i[cut:]': }", "cut != 4")
    assert [each["cut"] for each in split.exhaustive()] == [1, 2, 3, *range(5, 12)]
    for sample, message in [({}, "needs a value"), ({"cut": 4}, "does not hold")]:
        with pytest.raises(tilery.ScheduleError, match=message):
            split.generate(backend().get_scheduler(), sample)


@difference("parsed, never run")
def test_a_spec_is_not_python():
    with pytest.raises(tilery.ScheduleError, match=r"got '2\*2'"):
        xtc("schedules.descript").descript_scheduler(
            backend().get_scheduler(), "C", [*"ijk"], "{i: unroll=2*2, j: , k: }"
        )
    with pytest.raises(tilery.ScheduleError, match="calls 'cost'"):
        strategy("{i: , j: , k: , i#rows: }", "cost(rows) < 4")


def test_each_line_of_the_guide_is_checked():
    assert_each_line_is_checked("XTC", globals())
