"""The back ends by name, and `compile`."""

from importlib import import_module

from tilery.backends.backend import Backend
from tilery.backends.module import Module
from tilery.errors import ArgumentError, brief, choices
from tilery.graph.graph import Graph
from tilery.runtime.devices import Device
from tilery.schedule.scheduler import Schedule

BACKENDS = ("llvm", "c", "tvm", "mlir")


def backend_named(name: str) -> type[Backend]:
    if not isinstance(name, str) or name not in BACKENDS:
        raise ArgumentError(f"unknown backend {brief(name)}; the back ends are {choices(BACKENDS)}")
    found: type[Backend] = import_module(f"tilery.backends.{name}").Backend
    return found


def compile(
    graph: Graph, *, backend: str = "llvm", schedule: Schedule | None = None, device: Device | str | None = None
) -> Module:
    """Compiles a graph into a function on arrays. Nodes that `schedule` leaves out get default schedules.

    On a `device` other than "cpu", such as "npu", it takes and returns NpuTensors.
    """
    return backend_named(backend)(graph).get_compiler(device=device).compile(schedule)
