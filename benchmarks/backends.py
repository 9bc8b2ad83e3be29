"""One schedule through every back end, and through XTC if XTC_PYTHON names a Python that has `xtc-tools[default]`."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import tilery
import tilery.op as O
from benchmarks import gemm
from benchmarks.gemm_schedule import schedule_by_hand
from benchmarks.report import Call, Contest, compare, console, graph_of, random
from tilery.backends.backend import backend_named
from tilery.codegen.registry import CPU_BACKENDS


def c_against_llvm() -> None:
    def contests() -> Iterator[Contest]:
        for shape in gemm.SHAPES:
            own, peer = (gemm.product(*shape, partial(tilery.compile, backend=name)) for name in ("c", "llvm"))
            arguments, keywords = own.tilery.args, own.tilery.keywords
            yield Contest(
                own.name, own.tilery, {"llvm": partial(peer.tilery.func, *arguments, **keywords)}, own.operations
            )

    compare("GEMM through the C back end, M×N×K", contests, rounds=9)


def _own(name: str, packs: bool, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> Call:
    backend = backend_named(name)(graph_of(O.matmul, a, b))
    scheduler = backend.get_scheduler()
    schedule_by_hand(scheduler, packs=packs)
    return partial(backend.get_compiler().compile(scheduler.schedule()), a, b, out=c)


def _xtc(name: str, packs: bool, folder: Path, result: np.ndarray, stack: ExitStack) -> Call:
    """In a process of its own, since it needs another TVM. It works on the same memory."""
    command = [os.environ["XTC_PYTHON"], "-m", "benchmarks.xtc_server", name, str(int(packs)), str(folder)]
    server = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0))

    def call() -> np.ndarray:
        server.stdin.write(b"!")
        assert server.stdout.read(1) == b"!"
        return result

    return call


def _contests() -> Iterator[Contest]:
    for size in (768, 509):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            a, b, c = (np.lib.format.open_memmap(folder / f"{name}.npy", "w+", "f", (size, size)) for name in "abc")
            a[...], b[...] = random(2, size, size)
            for name in list(CPU_BACKENDS)[1:]:
                packs = name != "mlir"
                peers = {"llvm": _own("llvm", packs, a, b, c)}
                if name != "c" and "XTC_PYTHON" in os.environ:
                    peers, beside = {"XTC": _xtc(name, packs, folder, c, stack)}, peers
                else:
                    beside = {}
                yield Contest(f"{size}³ {name}", _own(name, packs, a, b, c), peers, 2 * size**3, beside)


def one_schedule() -> None:
    if "XTC_PYTHON" not in os.environ:
        console.print("XTC_PYTHON is not set: every back end is against llvm")
    compare("A 6×16 tile, with B packed where the back end can", _contests, [1], rounds=21)
