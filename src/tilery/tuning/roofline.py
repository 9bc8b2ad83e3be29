"""What a machine can do at best, and how much work an operator is."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import tilery.op as O
from tilery.backends.llvm import Backend
from tilery.backends.validation import random_inputs
from tilery.compute import access
from tilery.compute.definition import volume
from tilery.dtypes import DType
from tilery.graph.node import Node
from tilery.ir.expressions import static
from tilery.schedule.draft import own_compute
from tilery.schedule.scheduler import Schedule
from tilery.target import Target

_PEAK_STEPS = 100_000
_STREAM_SHAPE = (1 << 14, 1 << 12)
"""256 MiB of float32, which is more than a cache holds."""

Probe = tuple[Callable[[], object], int]
"""A call to time, and the operations or bytes of one."""


def operation_count(nodes: Iterable[Node]) -> int:
    """Two for each term of a sum of products, and one for each step of any other operator that calculates."""
    total = 0
    for compute in map(own_compute, nodes):
        reduces, calculates = compute.reducer is not None, access.arithmetic_cost(compute.value) > 0
        total += static(volume(compute.axes)) * (reduces + calculates)
    return total


def arithmetic_probe(target: Target, dtype: DType) -> Probe:
    """Twelve independent FMA chains for each thread, with no memory traffic."""
    threads, lanes, k = target.threads, target.lanes(dtype), O.reduce_axis(_PEAK_STEPS, "k")
    with O.graph("peak") as builder:
        x = O.tensor((lanes,), dtype)
        start = O.tensor((threads, 12, lanes), dtype)
        O.compute((threads, 12, lanes), lambda t, i, j: O.sum(start[t, i, j] * x[j], k))
    backend = Backend(builder.graph)
    s = backend.get_scheduler()
    s.interchange(["t", "k", "i", "j"])
    s.parallelize(["t"])
    s.unroll({"i": 12})
    s.vectorize(["j"])
    return _call(backend, target, s.schedule()), 2 * threads * 12 * lanes * _PEAK_STEPS


def memory_probe(target: Target) -> Probe:
    with O.graph("stream") as builder:
        O.sum(O.tensor(_STREAM_SHAPE, "float32"), 1)
    return _call(Backend(builder.graph), target, None), 4 * math.prod(_STREAM_SHAPE)


def _call(backend: Backend, target: Target, schedule: Schedule | None) -> Callable[[], object]:
    module = backend.get_compiler(cpu=target.cpu).compile(schedule)
    return partial(module, *random_inputs(module.specialised().executable.inputs))
