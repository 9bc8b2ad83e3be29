"""What a back end lacks is an error that says what to do."""

import ctypes
import subprocess
from importlib import metadata

import numpy as np
import pytest
from helpers.harness import backend_class, graph_of, integers, matmul_backend, program
from helpers.kernels import kernel_from

import tilery
import tilery.op as O
from tilery.backends import tvm


@pytest.fixture(params=["tvm", "mlir"])
def name(request):
    backend_class(request.param)
    return request.param


def scheduler(name):
    return backend_class(name)(matmul_backend().graph).get_scheduler()


@pytest.mark.parametrize(
    ("name", "primitive", "arguments"),
    [
        *((name, "prefetch_at", ("k", 0)) for name in ("tvm", "mlir")),
        *((name, "vectorize_reduction", ("k",)) for name in ("tvm", "mlir")),
        *((name, "sum_in_blocks", ()) for name in ("tvm", "mlir")),
        *((name, "define_memory_mesh", ({"m": 2},)) for name in ("tvm", "mlir")),
        ("mlir", "pack_at", ("k", 0)),
        ("mlir", "buffer_at", ("i",)),
    ],
)
def test_a_missing_primitive_raises_at_the_call_and_in_another_back_ends_schedule(name, primitive, arguments):
    with pytest.raises(tilery.ScheduleError, match=f"{primitive}: the {name} back end lacks it"):
        getattr(scheduler(name), primitive)(*arguments)
    s = scheduler("llvm")
    getattr(s, primitive)(*arguments)
    with pytest.raises(tilery.ScheduleError, match=f"the {name} back end lacks it"):
        tilery.compile(s.backend.graph, backend=name, schedule=s.schedule())


@pytest.mark.needs("tvm")
def test_what_tvm_cannot_follow_raises_in_schedule():
    s = scheduler("tvm")
    s.split("k", {"head": 0, "rest": 5})
    s.interchange(["head", "rest"])
    s.buffer_at("i", root="rest")
    with pytest.raises(tilery.ScheduleError, match="buffer_at: TVM cannot"):
        s.schedule()


@pytest.mark.needs("tvm")
def test_tvm_does_not_ignore_a_fusion_under_an_outermost_reduction():
    graph = graph_of(lambda a, b: O.relu(O.matmul(a, b, name="N")), integers((8, 26)), integers((26, 16)))
    s = backend_class("tvm")(graph).get_scheduler(default_node="N")
    s.interchange(["k", "i", "j"])
    s.fuse_consumer_at("j")
    with pytest.raises(tilery.ScheduleError, match="outside the whole reduction"):
        s.schedule()


def test_tile_kernels_and_devices_need_llvm_or_c(name):
    x = integers((4, 8))
    with pytest.raises(tilery.CompileError, match="compiles no tile kernel"):
        tilery.compile(graph_of(O.softmax, x), backend=name)
    with pytest.raises(tilery.CompileError, match="for the CPU alone"):
        tilery.compile(graph_of(O.relu, x), backend=name, device="npu")
    with pytest.raises(tilery.ArgumentError, match="'llvm', 'c', 'triton', not"):
        kernel_from("def kernel(): pass", backend=name)


@pytest.mark.parametrize(
    ("name", "remedy"), [("c", "Install GCC or Clang"), ("mlir", "mlir-19-tools"), ("tvm", "extra 'tvm'")]
)
def test_a_missing_compiler_says_what_to_install(name, remedy, monkeypatch, tmp_path):
    def absent(package):
        raise metadata.PackageNotFoundError(package)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("MLIR_OPT", raising=False)
    monkeypatch.setattr(metadata, "version", absent)
    monkeypatch.setattr(tvm.Backend, "translator", type(tvm.Backend.translator)())
    with pytest.raises(tilery.CompileError, match=remedy):
        tilery.compile(matmul_backend().graph, backend=name)


def test_a_malformed_compiler_command_names_its_variable(monkeypatch):
    monkeypatch.setenv("CC", '"gcc')
    with pytest.raises(tilery.CompileError, match="CC cannot be read as a command"):
        tilery.compile(matmul_backend().graph, backend="c")


def test_the_source_is_the_compilers_own(name, capsys):
    s = scheduler(name)
    s.tile("j", {"j1": 8})
    s.interchange(["i", "j", "k", "j1"])
    s.vectorize(["j1"])
    s.backend.get_compiler(print_source_ir=True).compile(s.schedule())
    expected = {"tvm": ["T.vectorized"], "mlir": ["linalg.generic", "transform.structured.vectorize"]}[name]
    printed = capsys.readouterr().out
    assert all(text in printed for text in expected)


def test_an_exported_library_needs_neither_compilers_runtime(name, tmp_path):
    program("cc")
    a, b, c = integers((200, 96)), integers((96, 130)), np.empty((200, 130), "f")
    tilery.compile(graph_of(O.matmul, a, b, name="product"), backend=name).export(tmp_path / "product")
    needed = subprocess.check_output([program("nm"), "-Du", tmp_path / "product.so"], text=True)
    assert "TVM" not in needed and "kmpc" not in needed
    ctypes.CDLL(str(tmp_path / "product.so")).product(*(ctypes.c_void_p(each.ctypes.data) for each in (a, b, c)))
    np.testing.assert_array_equal(c, a @ b)
