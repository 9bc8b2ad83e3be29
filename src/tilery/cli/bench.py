"""Measures a module: on the CPU beside NumPy and the machine's peak, and on a GPU by the device's clock."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module, util
from statistics import median
from timeit import timeit

import numpy as np
import threadpoolctl

from tilery.backends.module import Module
from tilery.backends.triton.module import GpuModule
from tilery.backends.validation import Reference, first_mismatch, random_inputs
from tilery.cli.targets import NumpyVersion, Workload
from tilery.codegen.loader.shared_runtime import get_num_threads
from tilery.codegen.loader.timing import Race, race
from tilery.support.dtypes import FLOAT32, FLOAT64, Array
from tilery.support.errors import CompileError
from tilery.tuning.roofline import arithmetic_probe, operation_count

_PEERS = {"direct": "NumPy", "interpreter": "NumPy interpreter", "onnxruntime": "ONNX Runtime"}
_MOST_QUEUED_CALLS = 20
_MODEL_TOLERANCE = 1e-3
"""Of an output's largest value; for a narrow float, its square root."""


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


@dataclass(frozen=True)
class GpuMeasurement:
    gpu: str
    seconds: float
    """Of the device, for one of many calls in a row."""
    gflops: float
    latency_seconds: float
    """From a call on tensors that are on the GPU until its results are ready."""

    def text(self, target: str) -> str:
        return (
            f"{target} on {self.gpu}; the result is checked\n"
            f"{'on the device':<18}{self.seconds * 1e3:10.4f} ms {self.gflops:8.1f} GFLOP/s\n"
            f"{'call and wait':<18}{self.latency_seconds * 1e3:10.4f} ms"
        )


def measure_on_gpu(workload: Workload, module: GpuModule, rounds: int) -> GpuMeasurement:
    gpu, executable = module.gpu, module.executable_for(None)
    inputs = random_inputs(executable.inputs, for_model=workload.graph.is_model)
    _check({"triton": module}, inputs, _peer(workload)[1])
    tensors, outputs = list(map(gpu.upload, inputs)), [parameter.empty() for parameter in executable.outputs]

    def call_and_wait() -> None:
        executable.on_tensors(tensors)
        gpu.synchronise()

    latency = race({"call": call_and_wait}, rounds).seconds("call")
    calls = max(1, min(_MOST_QUEUED_CALLS, int(0.01 / latency)))
    seconds = median(executable.time(inputs, outputs, calls) for _ in range(rounds)) / calls
    return GpuMeasurement(gpu.model, seconds, operation_count(workload.graph.nodes.values()) / 1e9 / seconds, latency)


def _check(modules: Mapping[str, Module], inputs: list[Array], peer: NumpyVersion) -> None:
    for name, module in modules.items():
        if problem := _mismatch(module, inputs, peer):
            raise CompileError(f"the result of the {name} back end is wrong: {problem}")


def measure(workload: Workload, modules: Mapping[str, Module], rounds: int) -> dict[str, Measurement]:
    """By back end. It checks each module first: a wrong result has no speed."""
    static = next(iter(modules.values())).specialised()
    inputs = random_inputs(static.executable.inputs, for_model=workload.graph.is_model)
    method, numpy = _peer(workload)
    _check(modules, inputs, numpy)
    target, threads = static.compilation.target, get_num_threads()
    peak, peak_operations = arithmetic_probe(
        target, FLOAT64 if static.executable.outputs[0].dtype is FLOAT64 else FLOAT32
    )
    own = {name: partial(module, *inputs) for name, module in modules.items()}
    with threadpoolctl.threadpool_limits(threads, "blas"):
        is_slow = workload.graph.is_model and method == "interpreter"
        peers = {} if is_slow else {"numpy": partial(numpy, *inputs)}
        result = race({**own, "peak": peak, **peers}, rounds)
        if is_slow:
            result = Race({**result.samples, "numpy": [timeit(partial(numpy, *inputs), number=1)] * rounds})
    # A peak is what the machine can do when nothing disturbs it.
    giga, peak_gflops = (
        operation_count(workload.graph.nodes.values()) / 1e9,
        peak_operations / 1e9 / min(result.samples["peak"]),
    )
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
            numpy_method=method,
            speedup_over_numpy=result.speedup(name, "numpy"),
        )
        for name in modules
    }


def _peer(workload: Workload) -> tuple[str, NumpyVersion]:
    if workload.numpy is not None:
        return "direct", workload.numpy
    if workload.model_file is None or util.find_spec("onnxruntime") is None:
        return "interpreter", lambda *arrays: workload.graph.forward(arrays)
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = get_num_threads(), 4
    try:
        session = runtime.InferenceSession(workload.model_file, options)
    except Exception:  # its errors share no base, and a model that it lacks something for is still ours to time
        return _peer(Workload(workload.graph))
    names = [node.name for node in workload.graph.inputs_nodes]
    return "onnxruntime", lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def _mismatch(module: Module, inputs: list[Array], peer: NumpyVersion) -> str | None:
    """Measuring a tolerance takes three runs of the interpreter, which is too slow for a whole model."""
    outputs = [parameter.empty() for parameter in module.executable_for(None).outputs]
    executor = module.get_executor(validate=not module.graph.is_model, parameters=(inputs, outputs))
    if executor.execute() or not module.graph.is_model:
        return executor.message
    references = []
    for expected in map(np.asarray, peer(*inputs)):
        scale = np.abs(np.nan_to_num(expected.astype(np.float64), posinf=0, neginf=0)).max(initial=0)
        share = _MODEL_TOLERANCE ** (0.5 if expected.itemsize < 4 else 1) * (expected.dtype.kind not in "iub")
        references.append(Reference(expected, np.full(expected.shape, scale * share)))
    return first_mismatch(references, outputs)


def report_text(target: str, results: Mapping[str, Measurement]) -> str:
    first, *others = results.values()
    lines = [f"{target} on {first.cpu}, {first.threads} thread{'s' * (first.threads > 1)}; the result is checked"]
    for name, result in results.items():
        label = f"Tilery ({name})" if others or name != "llvm" else "Tilery"
        lines.append(
            f"{label:<18}{result.seconds * 1e3:10.4f} ms {result.gflops:8.1f} GFLOP/s   "
            f"{result.share_of_peak:.0%} of the FMA peak of {result.peak_gflops:.1f}"
        )
    peer = _PEERS[first.numpy_method]
    ratios = ", ".join(f"{result.speedup_over_numpy:.2f}" for result in results.values())
    times = f"{peer:<18}{first.numpy_seconds * 1e3:10.4f} ms {first.numpy_gflops:8.1f} GFLOP/s"
    return "\n".join([*lines, f"{times}   Tilery is {ratios} times as fast"])
