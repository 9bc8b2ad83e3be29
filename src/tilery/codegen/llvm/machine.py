"""Runs LLVM: optimises a module's text and assembles it for a target."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tilery.target import Target

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))
_BASELINE_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}


def object_code(text: str, target: Target, *, optimise: bool = True) -> bytes:
    """Position-independent code, which serves the JIT and a linker alike."""
    with _module(text, target, optimise) as (machine, module):
        return bytes(machine.emit_object(module))


def assembly(text: str, target: Target) -> str:
    with _module(text, target, optimise=True) as (machine, module):
        return str(machine.emit_assembly(module))


@cache
def initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


@contextmanager
def _module(text: str, target: Target, optimise: bool) -> Iterator[tuple[Any, Any]]:
    initialise()
    features = ",".join(f"+{feature}" for feature in sorted(target.features))
    cpu = _BASELINE_CPUS.get(target.architecture, target.cpu)
    with ExitStack() as owned:
        description = llvm.Target.from_triple(target.triple)
        machine = description.create_target_machine(cpu, features, 2 if optimise else 0, "pic", "small")
        owned.enter_context(machine)
        # A context of its own, because a context keeps every type and constant that it has seen.
        context = owned.enter_context(llvm.create_context())
        header = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
        module = owned.enter_context(llvm.parse_assembly(header + text, context))
        module.verify()
        if optimise:
            _optimise(module, machine)
        yield machine, module


def _optimise(module: Any, machine: Any) -> None:
    """Loops are already vectorised and unrolled as scheduled, so LLVM must do neither."""
    with llvm.create_pipeline_tuning_options(speed_level=1) as options:
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        with llvm.create_pass_builder(machine, options) as builder, builder.getModulePassManager() as passes:
            passes.run(module, builder)
            # llvmlite's close() resolves to an empty base method, and would leak the whole pipeline.
            llvm.NewPassManager._dispose(passes)
            passes.detach()
