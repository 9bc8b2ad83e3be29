"""The conditions under which a timing is valid: the CPU, the thread count and the compiler."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from tilery.codegen.llvm.machine import LLVM_VERSION
from tilery.codegen.triton.targets import installed_triton
from tilery.support import config
from tilery.support.target import KIB, Target, host


@dataclass(frozen=True)
class Conditions:
    """With the computation, the key of the tuning database's rows."""

    cpu: str
    threads: int
    compiler: str

    @staticmethod
    def of(target: Target) -> Conditions:
        """The conditions when that target's code runs on this machine."""
        cpu = this_cpu() if target.features == host().features else f"{this_cpu()} as {target.cpu}"
        return Conditions(cpu, target.threads, this_compiler())

    @staticmethod
    def of_gpu(model: str, allows_tf32: bool = False) -> Conditions:
        return Conditions(
            model + " with TF32" * allows_tf32, 1, f"Tilery {config.VERSION}, Triton {installed_triton().__version__}"
        )


def this_cpu() -> str:
    """Describes this CPU by its name, its cache sizes and a hash of its features.

    The name alone is not enough: LLVM gives one to chips with different caches, and a virtual machine may hide
    instructions.
    """
    machine = host()
    features = hashlib.sha256(" ".join(sorted(machine.features)).encode()).hexdigest()[:8]
    return f"{machine.cpu} {machine.l1_bytes // KIB}K/{machine.l2_bytes // KIB}K {features}"


def this_compiler() -> str:
    return f"Tilery {config.VERSION}, LLVM {LLVM_VERSION}"
