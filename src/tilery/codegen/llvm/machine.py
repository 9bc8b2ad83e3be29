"""The calls into LLVM: parses a module's text, optimises it, and emits code for a target."""

import re
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tilery.support import forks
from tilery.support.target import Target

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))
NEXT_MODULE = "\n; ---- next module ----\n"
"""Separates several modules in one text. They are linked together."""
NOT_OPTIMISED = "; not optimised\n"
"""As a text's first line, it selects -O0, for the shortest compile time."""
_HEADER = re.compile(r"^target (triple|datalayout) = .*", re.MULTILINE)
_BASELINE_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}


def object_code(text: str, target: Target) -> bytes:
    """An object file of position-independent code, which serves the JIT and a linker alike."""
    with _module(text, target) as (machine, module):
        return bytes(machine.emit_object(module))


def assembly(text: str, target: Target) -> str:
    with _module(text, target) as (machine, module):
        return str(machine.emit_assembly(module))


@cache
def initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


def baseline_cpu(target: Target) -> str:
    """The architecture's most basic CPU, so that the target's features alone decide which instructions appear."""
    return _BASELINE_CPUS.get(target.architecture, target.cpu)


def link_foreign(texts: Sequence[str], symbol: str, target: Target) -> str:
    """Links and optimises another compiler's modules. Their `kernel` is renamed `symbol`; the rest become internal."""
    with _module(NOT_OPTIMISED + NEXT_MODULE.join(texts), target) as (machine, module):
        for value in [*module.functions, *module.global_variables]:
            if not value.is_declaration and value.name != "kernel" and not value.name.startswith("llvm."):
                value.storage_class, value.linkage = "default", "internal"
        module.get_function("kernel").name = symbol
        _optimise(module, machine, with_loops=True)
        return str(module)


@contextmanager
def _module(text: str, target: Target) -> Iterator[tuple[Any, Any]]:
    """The target machine and the linked module. Only the first module is optimised: `link_foreign` did the others."""
    optimise = not text.startswith(NOT_OPTIMISED)
    features = ",".join(f"+{feature}" for feature in sorted(target.features))
    with _ctrl_c_deferred(), forks.postponed(), ExitStack() as owned:
        initialise()
        description = llvm.Target.from_triple(target.triple)
        machine = description.create_target_machine(
            baseline_cpu(target), features, 2 if optimise else 0, "pic", "small"
        )
        owned.enter_context(machine)
        # A context of its own, because a context keeps every type and constant that it has seen.
        context = owned.enter_context(llvm.create_context())
        header = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
        first, *others = (header + _HEADER.sub("", part) for part in text.split(NEXT_MODULE))
        module = owned.enter_context(llvm.parse_assembly(first, context))
        module.verify()
        if optimise:
            _optimise(module, machine, with_loops=False)
        for other in others:
            module.link_in(llvm.parse_assembly(other, context))
        yield machine, module


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Raises KeyboardInterrupt after the block. Inside, it could land in one of llvmlite's finalisers and be lost."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    presses: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: presses.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if presses:
            raise KeyboardInterrupt


def _optimise(module: Any, machine: Any, *, with_loops: bool) -> None:
    """Runs LLVM's pipeline. Tilery's loops are vectorised and unrolled as scheduled, so only foreign ones get those."""
    with llvm.create_pipeline_tuning_options(speed_level=3 if with_loops else 1) as options:
        options.loop_vectorization = options.loop_unrolling = options.loop_interleaving = with_loops
        options.slp_vectorization = False  # it turns int64(x) * 2, for an int16 x, into a shift in 16 bits
        with llvm.create_pass_builder(machine, options) as builder, builder.getModulePassManager() as passes:
            passes.run(module, builder)
            # llvmlite's close() resolves to an empty base method, and would leak the whole pipeline.
            llvm.NewPassManager._dispose(passes)
            passes.detach()
