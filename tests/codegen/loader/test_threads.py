"""The thread pool, each time in a fresh process."""

import pytest
from helpers.harness import python

import tilery

SETUP = """
    import os, sys, threading, numpy as np, tilery, tilery.op as O
    def build(size=160):
        with O.graph() as builder:
            O.matmul(O.tensor((size, size), "float32"), O.tensor((size, size), "float32"))
        return tilery.compile(builder.graph)
    def right(module, seed=0, calls=1):
        x = np.random.default_rng(seed).integers(-3, 4, (160, 160))
        expected, x = x @ x, x.astype("f")
        return all((module(x, x) == expected).all() for _ in range(calls))
    def threads():
        return len(os.listdir("/proc/self/task"))
"""
on_linux = pytest.mark.skipif("sys.platform != 'linux'", reason="counts threads through /proc")


@pytest.mark.parametrize("shared", ["build()", "None"])
def test_eight_threads_make_the_first_call_together(shared):
    code = f"""
    module, barrier, results = {shared}, threading.Barrier(8), []
    def caller(seed):
        barrier.wait()
        results.append(right(module or build(), seed, 200))
    callers = [threading.Thread(target=caller, args=[seed]) for seed in range(8)]
    [each.start() for each in callers], [each.join() for each in callers]
    print(results.count(True))
    """
    assert python(SETUP + code, TILERY_NUM_THREADS=3) == "8"


@on_linux
def test_the_thread_count_follows_its_settings():
    code = """
    module, before = build(), threads()
    for count in (None, 3, 1, 2):
        if count:
            tilery.set_num_threads(count)
        print(tilery.get_num_threads(), right(module, calls=50), threads() - before, end="; ")
    """
    assert python(SETUP + code, TILERY_NUM_THREADS=2).startswith("2 True 1; 3 True ")


@on_linux
def test_idle_workers_sleep():
    code = """
    import time
    right(build())
    def sleeping():
        others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
        return others and all(open(f"/proc/self/task/{each}/stat").read().split()[2] == "S" for each in others)
    print(any(sleeping() or time.sleep(0.05) for _ in range(400)))
    """
    assert python(SETUP + code, TILERY_NUM_THREADS=2, OPENBLAS_NUM_THREADS=1) == "True"


@pytest.mark.sweep
@on_linux
@pytest.mark.parametrize(
    ("before", "module"),
    [
        ("module = build(); right(module)", "module"),
        ("import torch; torch.ones(1 << 20).exp(); module = build(); right(module)", "module"),
        ("import torch; torch.ones(1 << 20).exp()", "build()"),
    ],
)
def test_a_forked_child_gets_workers_of_its_own(before, module):
    code = f"""
    {before}
    if not (child := os.fork()):
        os._exit(0 if right({module}, calls=20) and threads() >= 2 else 1)
    print(os.waitpid(child, 0)[1], right(build()))
    """
    assert python(SETUP + code, TILERY_NUM_THREADS=2, OMP_NUM_THREADS=2, PYTHONWARNINGS="ignore") == "0 True"


@on_linux
@pytest.mark.needs("torch")
def test_beside_torch_it_shares_torchs_threads():
    code = """
    import torch
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()
    before = threads()
    print(right(build(), calls=20), threads() - before)
    """
    assert python(SETUP + code, TILERY_NUM_THREADS=2) == "True 0"


def test_a_call_releases_the_gil():
    """With no switching by time, the other thread can only run if the call lets it."""
    code = """
    module, x, started, ran = build(1024), np.ones((1024, 1024), "f"), threading.Event(), []
    out = module(x, x)
    sys.setswitchinterval(1000)
    threading.Thread(target=lambda: started.wait() and ran.append(True)).start()
    started.set()
    print(any(module(x, x, out=out) is out and ran for _ in range(500)))
    """
    assert python(SETUP + code, TILERY_NUM_THREADS=1) == "True"


@pytest.mark.parametrize("count", [0, -1, 2.0, True, "2", 257])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises(tilery.ArgumentError, match="from 1 to 256"):
        tilery.set_num_threads(count)
    assert tilery.get_num_threads() == 3


def test_a_bad_setting_is_named():
    code = """
    try:
        build()
    except tilery.ArgumentError as error:
        print(error)
    """
    assert python(SETUP + code, TILERY_NUM_THREADS="many").startswith("TILERY_NUM_THREADS must be")
