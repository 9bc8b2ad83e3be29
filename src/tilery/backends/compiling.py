"""`tilery.compile`, which goes from a graph to a module in one call, with any schedules in the tuning database."""

from collections.abc import Mapping
from typing import Any

from tilery.backends.backend import Backend, backend_named
from tilery.backends.compiler import Compiler
from tilery.backends.module import Module
from tilery.backends.stored_plans import stored_plans
from tilery.codegen.device import Device
from tilery.graph.graph import Graph
from tilery.runtime.devices import as_device
from tilery.schedule.scheduler import Schedule


def compile(
    graph: Graph,
    *,
    backend: str = "llvm",
    schedule: Schedule | None = None,
    device: Device | str | None = None,
    tuned: bool = True,
    hints: Mapping[str, int] | None = None,
    bounds: Mapping[str, int | tuple[int, int]] | None = None,
    tf32: bool = False,
) -> Module:
    """Compiles a graph into a function on arrays. Nodes that `schedule` leaves out get default schedules.

    With no schedule it uses what `tune` has found for this machine, unless `tuned` is false.
    On the `device` "npu" it takes and returns NpuTensors. On "cuda" it takes torch tensors there, or host arrays, and
    `tf32` lets it round the operands of float32 products. There the default `backend` stands for "triton".

    One module serves all values of the graph's symbols. `hints` gives their likely values, for which schedules are
    chosen. `bounds` gives their greatest values, or (least, greatest); a call outside those raises.
    """
    place = as_device(device)
    compiler = backend_for(place, backend)(graph).get_compiler(device=place, tf32=tf32)
    return compile_with(compiler, schedule, tuned=tuned, hints=hints, bounds=bounds)


def backend_for(device: Device, name: str) -> type[Backend]:
    """The default, "llvm", stands for the first back end that can compile for the device."""
    return backend_named(next(iter(device.backends)) if name == "llvm" else name)


def compile_with(compiler: Compiler, schedule: Schedule | None, *, tuned: bool, **sizes: Any) -> Module:
    return (compiler.consulting(stored_plans) if tuned and schedule is None else compiler).compile(schedule, **sizes)
