"""Signals during a call or a compilation, and forks during another thread's. Each runs in a fresh process."""

import pytest
from helpers.harness import python

SETUP = """
    import os, signal, threading, time, numpy as np, tilery, tilery.op as O
    def chain(layers, size):
        with O.graph() as builder:
            x = y = O.tensor((size, size), "float32")
            for _ in range(layers):
                y = y @ x
        return builder.graph
    def varied(kernels, first=3):
        with O.graph() as builder:
            for size in range(first, first + kernels):
                O.tanh(O.tensor((size, 70), "float32") @ O.constant(np.ones((70, size), "f")))
        return builder.graph
    def press_ctrl_c(after):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
        signal.setitimer(signal.ITIMER_REAL, after)
    def is_interrupted(call):
        try:
            call()
        except KeyboardInterrupt:
            return True
        return False
    def forked(check):
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(0 if check() else 1)
        return os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("backend", ["llvm", "c"])
def test_ctrl_c_stops_a_call_between_kernels(backend):
    code = f"""
    module, x = tilery.compile(chain(300, 1024), backend={backend!r}), np.eye(1024, dtype="f")
    out = np.full_like(x, np.nan)
    press_ctrl_c(0.05)
    print(is_interrupted(lambda: module(x, out=out)), np.isnan(out).all())
    print(tilery.compile(chain(3, 4))(np.eye(4, dtype="f") * 2)[0, 0])
    """
    assert python(SETUP + code).split() == ["True", "True", "16.0"]


def test_a_handler_that_returns_lets_the_call_go_on():
    code = """
    module, x, seen = tilery.compile(chain(60, 1024)), np.eye(1024, dtype="f"), []
    out = np.full_like(x, np.nan)
    signal.signal(signal.SIGALRM, lambda *_: seen.append(np.isnan(out).all()))
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    print((module(x, out=out) == x).all(), *seen)
    """
    assert python(SETUP + code, TILERY_NUM_THREADS=1) == "True True"


def test_ctrl_c_stops_an_evaluator_between_calls():
    code = """
    evaluator = tilery.compile(chain(1, 64)).get_evaluator(number=10**12)
    press_ctrl_c(0.2)
    print(is_interrupted(evaluator.evaluate))
    """
    assert python(SETUP + code) == "True"


def test_ctrl_c_stops_a_compilation_between_kernels(tmp_path):
    code = """
    from tilery.codegen.llvm import machine
    units, compile_unit = [], machine.object_code
    def counted(text, target):
        if not text.startswith(machine.NOT_OPTIMISED):
            units.append(text)
            if len(units) == 1:
                press_ctrl_c(0.001)
        return compile_unit(text, target)
    machine.object_code = counted
    graph = varied(20)
    print(is_interrupted(lambda: tilery.compile(graph)), len(units))
    inputs = [np.zeros(type_.shape, "f") + 1 / 70 for type_ in graph.inputs_types]
    print(all(np.allclose(each, np.tanh(1)) for each in tilery.compile(graph)(*inputs)), len(units) > 3)
    """
    assert python(SETUP + code, TILERY_CACHE_DIR=tmp_path).split() == ["True", "1", "True", "True"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "stage",
    [
        "tilery.schedule.lowering.graph.default_plan",
        "llvmlite.lock",
        "tilery.codegen.loader.shared_runtime.runtime_object_code",
    ],
)
def test_a_child_forked_in_the_middle_of_a_compilation_can_compile(stage, tmp_path):
    """The other thread is held up while it schedules, while it has LLVM's lock, or while it loads the thread pool."""
    code = f"""
    import llvmlite.binding, pkgutil
    arrived = threading.Event()
    def hold_up():
        if threading.current_thread() is not threading.main_thread() and not arrived.is_set():
            arrived.set()
            time.sleep(0.5)
    owner, name = {stage!r}.rsplit(".", 1)
    if owner.startswith("llvmlite"):
        llvmlite.binding.ffi.register_lock_callback(hold_up, lambda: None)
    else:
        original = getattr(module := pkgutil.resolve_name(owner), name)
        setattr(module, name, lambda *given: hold_up() or original(*given))
    def compiles(size):
        return tilery.compile(chain(2, size))(np.eye(size, dtype="f") * 2)[0, 0] == 8
    (other := threading.Thread(target=compiles, args=[5])).start()
    arrived.wait()
    print(forked(lambda: compiles(6)))
    other.join()
    """
    assert python(SETUP + code, TILERY_CACHE_DIR=tmp_path, PYTHONWARNINGS="ignore") == "True"


def test_a_child_forked_while_another_thread_imports_an_extra_can_use_it():
    code = """
    import sys
    def uses_bfloat16():
        return tilery.support.dtypes.as_dtype("bfloat16").numpy.itemsize == 2
    (other := threading.Thread(target=uses_bfloat16)).start()
    while "ml_dtypes" not in sys.modules:
        time.sleep(0)
    print(forked(uses_bfloat16))
    """
    assert python(SETUP + code, PYTHONWARNINGS="ignore") == "True"
