"""Measures a module beside NumPy and beside the machine's peak."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import threadpoolctl

import tilery.op as O
from tilery.backends.llvm import Backend
from tilery.backends.module import Module
from tilery.backends.validation import random_inputs
from tilery.cli.targets import Workload, operation_count
from tilery.dtypes import FLOAT32, FLOAT64, DType
from tilery.errors import CompileError
from tilery.runtime.native import get_num_threads
from tilery.runtime.timing import race
from tilery.target import Target

_PEAK_STEPS = 100_000


@dataclass(frozen=True)
class Measurement:
    cpu: str
    threads: int
    seconds: float
    gflops: float
    peak_gflops: float
    share_of_peak: float
    numpy_seconds: float
    numpy_gflops: float
    numpy_method: str
    speedup_over_numpy: float


def measure(workload: Workload, modules: Mapping[str, Module], rounds: int) -> dict[str, Measurement]:
    """By back end. It checks each module first: a wrong result has no speed."""
    static = next(iter(modules.values())).specialised()
    inputs = random_inputs(static.executable.inputs)
    outputs = [parameter.empty() for parameter in static.executable.outputs]
    for name, module in modules.items():
        executor = module.get_executor(validate=True, parameters=(inputs, outputs))
        if executor.execute():
            raise CompileError(f"the result of the {name} back end is wrong: {executor.message}")
    target, threads = static.build.target, get_num_threads()
    peak, peak_operations = _peak_kernel(target, FLOAT64 if outputs[0].dtype == "float64" else FLOAT32, threads)
    peak_inputs = random_inputs(peak.specialised().executable.inputs)
    numpy = workload.numpy or (lambda *arrays: workload.graph.forward(arrays))
    own = {name: partial(module, *inputs) for name, module in modules.items()}
    with threadpoolctl.threadpool_limits(threads, "blas"):
        result = race({**own, "peak": partial(peak, *peak_inputs), "numpy": partial(numpy, *inputs)}, rounds)
    # A peak is what the machine can do when nothing disturbs it.
    giga, peak_gflops = operation_count(workload.graph) / 1e9, peak_operations / 1e9 / min(result.samples["peak"])
    return {
        name: Measurement(
            cpu=target.cpu,
            threads=threads,
            seconds=result.seconds(name),
            gflops=giga / result.seconds(name),
            peak_gflops=peak_gflops,
            share_of_peak=giga / result.seconds(name) / peak_gflops,
            numpy_seconds=result.seconds("numpy"),
            numpy_gflops=giga / result.seconds("numpy"),
            numpy_method="direct" if workload.numpy else "interpreter",
            speedup_over_numpy=result.speedup(name, "numpy"),
        )
        for name in modules
    }


def report_text(target: str, results: Mapping[str, Measurement]) -> str:
    first, *others = results.values()
    lines = [f"{target} on {first.cpu}, {first.threads} thread{'s' * (first.threads > 1)}; the result is checked"]
    for name, result in results.items():
        label = f"Tilery ({name})" if others or name != "llvm" else "Tilery"
        lines.append(
            f"{label:<18}{result.seconds * 1e3:10.4f} ms {result.gflops:8.1f} GFLOP/s   "
            f"{result.share_of_peak:.0%} of the FMA peak of {result.peak_gflops:.1f}"
        )
    peer = "NumPy" if first.numpy_method == "direct" else "NumPy interpreter"
    ratios = ", ".join(f"{result.speedup_over_numpy:.2f}" for result in results.values())
    times = f"{peer:<18}{first.numpy_seconds * 1e3:10.4f} ms {first.numpy_gflops:8.1f} GFLOP/s"
    return "\n".join([*lines, f"{times}   Tilery is {ratios} times as fast"])


def _peak_kernel(target: Target, dtype: DType, threads: int) -> tuple[Module, int]:
    """Twelve independent FMA chains for each thread, with no memory traffic; and its operation count."""
    lanes, k = target.lanes(dtype), O.reduce_axis(_PEAK_STEPS, "k")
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
    return backend.get_compiler(cpu=target.cpu).compile(s.schedule()), 2 * threads * 12 * lanes * _PEAK_STEPS
