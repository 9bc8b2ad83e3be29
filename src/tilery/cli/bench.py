"""Measures a module beside NumPy and beside the machine's peak."""

from dataclasses import dataclass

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


def measure(workload: Workload, module: Module, rounds: int) -> Measurement:
    """Checks the module first: a wrong result has no speed."""
    static = module.specialised()
    inputs = random_inputs(static.executable.inputs)
    outputs = [parameter.empty() for parameter in static.executable.outputs]
    executor = module.get_executor(validate=True, parameters=(inputs, outputs))
    if executor.execute():
        raise CompileError(f"the compiled result is wrong: {executor.message}")
    target, threads = static.build.target, get_num_threads()
    peak, peak_operations = _peak_kernel(target, FLOAT64 if outputs[0].dtype == "float64" else FLOAT32, threads)
    peak_inputs = random_inputs(peak.specialised().executable.inputs)
    numpy = workload.numpy or (lambda *arrays: workload.graph.forward(arrays))
    with threadpoolctl.threadpool_limits(threads, "blas"):
        result = race(
            {
                "tilery": lambda: module(*inputs),
                "peak": lambda: peak(*peak_inputs),
                "numpy": lambda: numpy(*inputs),
            },
            rounds,
        )
    giga = operation_count(workload.graph) / 1e9
    # A peak is what the machine can do when nothing disturbs it.
    gflops, peak_gflops = giga / result.seconds("tilery"), peak_operations / 1e9 / min(result.samples["peak"])
    return Measurement(
        cpu=target.cpu,
        threads=threads,
        seconds=result.seconds("tilery"),
        gflops=gflops,
        peak_gflops=peak_gflops,
        share_of_peak=gflops / peak_gflops,
        numpy_seconds=result.seconds("numpy"),
        numpy_gflops=giga / result.seconds("numpy"),
        numpy_method="direct" if workload.numpy else "interpreter",
        speedup_over_numpy=result.speedup("tilery", "numpy"),
    )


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
