"""The registry of back ends, which graphs, tile kernels and the command all choose from."""

from dataclasses import dataclass

from tilery.codegen.c.generator import C
from tilery.codegen.generator import Generator
from tilery.codegen.llvm.generator import LLVM


@dataclass(frozen=True)
class BackendEntry:
    generator: Generator
    """What turns its flat IR into object files."""
    schedules_loops: bool = False
    """Whether another compiler makes its loops, from a graph's kernels. It then takes no tile kernel."""
    prints_triton: bool = False
    """Whether its kernels are for a GPU. Its generator then serves only the operators that are left to the host."""


BACKENDS = {
    "llvm": BackendEntry(LLVM),
    "c": BackendEntry(C),
    "tvm": BackendEntry(LLVM, schedules_loops=True),
    "mlir": BackendEntry(LLVM, schedules_loops=True),
    "triton": BackendEntry(LLVM, prints_triton=True),
}
"""Each has a module of the same name in `tilery.backends`, with the class that users see."""

CPU_BACKENDS = tuple(name for name, entry in BACKENDS.items() if not entry.prints_triton)

TILE_BACKENDS = tuple(name for name, entry in BACKENDS.items() if not entry.schedules_loops)
"""Those that compile tile kernels."""

LOOP_IR_BACKENDS = tuple(name for name in CPU_BACKENDS if name in TILE_BACKENDS)
"""Those that take finished loops, and so compile any program."""
