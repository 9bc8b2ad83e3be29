"""Runs the suites named on the command line, or all of them."""

import sys

import numpy as np
import threadpoolctl
import torch

from benchmarks import (
    backends,
    compilation,
    convolution,
    detection,
    gemm,
    generation,
    graph_layers,
    models,
    npu,
    open_sizes,
    operators,
    overheads,
    quantised,
    scaling,
    sequences,
    sparse,
    tiles,
    torch_compile,
    tuning,
    weights,
)
from benchmarks.report import console, private_tuning_database
from tilery.support.target import host

SUITES = {
    "gemm": gemm.default_schedules,
    "bfloat16": gemm.bfloat16_products,
    "hand": gemm.hand_schedule,
    "fused": gemm.fused_layers,
    "conv": convolution.resnet50,
    "operators": operators.breadth,
    "backends": backends.one_schedule,
    "c": backends.c_against_llvm,
    "models": models.run,
    "sequences": sequences.run,
    "torch-inference": torch_compile.inference,
    "torch-training": torch_compile.training,
    "torch-cold": torch_compile.cold_starts,
    "torch-calls": torch_compile.calls,
    "streams": open_sizes.streams,
    "open": open_sizes.against_specialised,
    "footprint": open_sizes.footprint,
    "quantised": quantised.run,
    "generation": generation.run,
    "detection": detection.run,
    "scaling": scaling.run,
    "compilation": compilation.run,
    "overheads": overheads.run,
    "weights": weights.run,
    "npu": npu.run,
    "tiles": tiles.elementwise,
    "rows": tiles.rows,
    "blocks": tiles.blocks,
    "triton": tiles.from_triton,
    "launches": tiles.launches,
    "segments": sparse.segments,
    "spmm": sparse.spmm,
    "scatter": sparse.scatters,
    "calls": sparse.small_calls,
    "training": graph_layers.training,
    "tuning": tuning.against_defaults,
}

if unknown := [name for name in sys.argv[1:] if name not in SUITES]:
    sys.exit(f"unknown suite {unknown[0]!r}; the suites are {', '.join(SUITES)}")
blas = [
    f"{each['internal_api']} {each['version']} ({each.get('architecture')})"
    for each in threadpoolctl.threadpool_info()
    if each["user_api"] == "blas"
]
console.print(f"{host().cpu}; NumPy {np.__version__} with {', '.join(blas)}; torch {torch.__version__}")
for name in sys.argv[1:] or SUITES:
    with private_tuning_database():
        SUITES[name]()
