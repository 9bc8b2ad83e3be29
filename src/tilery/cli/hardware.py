"""What `tilery devices` says, as data and as text."""

from dataclasses import asdict
from typing import Any

from tilery.arrays.rendering import aligned
from tilery.codegen.triton.targets import has_triton
from tilery.runtime.devices import DEFAULT_DEVICE, MEMORIES, PROFILES
from tilery.runtime.gpu.cuda import all_gpus, why_no_gpu
from tilery.support import config
from tilery.support.errors import install_extra
from tilery.support.target import KIB, host


def report() -> dict[str, Any]:
    cpu = host()
    return {
        "cpu": {
            **{"name": cpu.cpu, "architecture": cpu.architecture, "cores": config.available_cores()},
            **{"vector_bits": 8 * cpu.vector_bytes, "l1_bytes": cpu.l1_bytes, "l2_bytes": cpu.l2_bytes},
        },
        "gpus": [{"name": gpu.name, "model": gpu.model, **asdict(gpu.target)} for gpu in all_gpus()],
        "npus": [
            {"name": each.name, "arch": each.arch, "cols": each.cols, "cores": each.cores, "memory": each.memory}
            for each in PROFILES.values()
        ],
    }


def text() -> str:
    cpu = host()
    rows = [("name", "arch", "cols", "cores", *MEMORIES)] + [
        (each.name, each.arch, *map(str, (each.cols, each.cores, *each.memory_kib))) for each in PROFILES.values()
    ]
    return "\n".join(
        [
            f"cpu: {cpu.cpu} ({cpu.architecture}), {config.available_cores()} cores, {8 * cpu.vector_bytes}-bit "
            f"vectors, L1 {cpu.l1_bytes // KIB} KiB, L2 {cpu.l2_bytes // KIB} KiB",
            "",
            *_gpu_lines(),
            "",
            f"NPUs, all emulated on this CPU; {DEFAULT_DEVICE.name} is the default.",
            "Memories are KiB for each core, and L1 for each column.",
            *aligned(rows, "<<" + ">" * (len(rows[0]) - 2)),
        ]
    )


def _gpu_lines() -> list[str]:
    lines = [
        f"{gpu.name}: {gpu.model} ({gpu.target.architecture}), {gpu.target.multiprocessors} multiprocessors, "
        f"{gpu.target.shared_bytes // KIB} KiB of shared memory for a block"
        for gpu in all_gpus()
    ]
    if lines and not has_triton():
        lines.append(f"Using a GPU needs Triton; {install_extra('gpu')}")
    return lines or [f"no GPU: {why_no_gpu()}"]
