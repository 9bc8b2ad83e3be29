"""Tensors that move between host and NPU, and the runtime that runs kernels on them. The NPU is emulated.

The interface follows MLIR-AIE's host runtime. Read `tensors` and `coherence` for the data; then `devices`, `host`,
`emulator` and `sequencer` for running a kernel; then `kernels`, `image_files` and `instructions` for its files.
The rest are helpers: `factories`, `tensor_class`, `transport` and `ranges` for tensors; `tracing`, `trace_carrier` and
`word_files` for traces; `results`, `closeness` and `arguments` for host programs. `gpu` has the GPUs.
It may import `codegen` and the layers below, but never `ir`.
"""

from tilery.runtime.closeness import bfloat16_safe_allclose
from tilery.runtime.coherence import COHERENCE_GRANULE, Storage
from tilery.runtime.devices import (
    NPU1,
    NPU2,
    NPU1Col1,
    NPU1Col2,
    NPU1Col3,
    NPU2Col1,
    NPU2Col2,
    NPU2Col3,
    NPU2Col4,
    NPU2Col5,
    NPU2Col6,
    NPU2Col7,
    NpuDevice,
    from_name,
    get_current_device,
    set_current_device,
)  # fmt: skip
from tilery.runtime.emulator import DefaultNPURuntime, Emulator, default_runtime
from tilery.runtime.host import HostRuntime, KernelHandle
from tilery.runtime.kernels import NPUKernel
from tilery.runtime.results import KernelResult
from tilery.runtime.tensor_class import arange, full, ones, rand, randint, set_tensor_class, tensor, zeros, zeros_like
from tilery.runtime.tensors import CPUOnlyTensor, NpuTensor
from tilery.runtime.tracing import TraceConfig
from tilery.runtime.transport import Transport
from tilery.support.errors import HostRuntimeError

# MLIR-AIE's names
Device = NpuDevice
Tensor = NpuTensor

__all__ = [
    "Device", "from_name", "set_current_device", "get_current_device",
    "NPU1", "NPU1Col1", "NPU1Col2", "NPU1Col3",
    "NPU2", "NPU2Col1", "NPU2Col2", "NPU2Col3", "NPU2Col4", "NPU2Col5", "NPU2Col6", "NPU2Col7",
    "NpuTensor", "Tensor", "CPUOnlyTensor", "Storage", "Transport", "COHERENCE_GRANULE", "set_tensor_class",
    "tensor", "zeros", "zeros_like", "ones", "full", "rand", "randint", "arange", "bfloat16_safe_allclose",
    "HostRuntime", "Emulator", "default_runtime", "NPUKernel", "KernelHandle", "KernelResult", "HostRuntimeError",
    "DefaultNPURuntime", "TraceConfig",
]  # fmt: skip
