"""The back ends by name, and `compile`."""

from tilery.backends import llvm
from tilery.backends.backend import Backend
from tilery.backends.module import Module
from tilery.errors import ArgumentError, brief, choices
from tilery.graph.graph import Graph
from tilery.runtime.devices import Device
from tilery.schedule.scheduler import Schedule

BACKENDS: dict[str, type[Backend]] = {"llvm": llvm.Backend}


def compile(
    graph: Graph, *, backend: str = "llvm", schedule: Schedule | None = None, device: Device | str | None = None
) -> Module:
    """Compiles a graph into a function on arrays. Nodes that `schedule` leaves out get default schedules.

    On a `device` other than "cpu", such as "npu", it takes and returns NpuTensors.
    """
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ArgumentError(f"compile: unknown backend {brief(backend)}; the back ends are {choices(BACKENDS)}")
    return BACKENDS[backend](graph).get_compiler(device=device).compile(schedule)
