"""The report of `Module.explain` for a GPU."""

from collections.abc import Iterator
from textwrap import indent

from tilery.backends.explain import fused_neighbours
from tilery.backends.size_options import SizeOptions
from tilery.backends.triton.lowering import GpuProgram, HostStep, KernelLaunch
from tilery.codegen.triton.kernel import TritonKernel
from tilery.graph.graph import Graph
from tilery.graph.sizes import formula_text
from tilery.runtime.gpu.device import Gpu
from tilery.schedule.nest.printer import label
from tilery.support.errors import brief


def explain(graph: Graph, sizes: SizeOptions, program: GpuProgram, gpu: Gpu) -> str:
    lines = [f"{graph.name} for {gpu.model} ({gpu.target.architecture}): {gpu.target.multiprocessors} multiprocessors"]
    if graph.symbols:
        likely = sizes.likely_sizes(graph)
        lines.append("open sizes, with their hints: " + ", ".join(f"{name} ({likely[name]})" for name in graph.symbols))
    if program.preparation:
        lines.append(f"launches that fold constants, once: {len(program.preparation)}")
    first_use: dict[TritonKernel, int] = {}
    for number, step in enumerate(program.steps):
        title = (
            "clears the flag for failed checks"
            if step.origin is None
            else f"{label(step.origin.node)} ({step.origin.node.operator.name})"
        )
        if isinstance(step, HostStep):
            lines += [
                "",
                f"step {number}: {title}",
                "  on the host: its tensors are copied there and back, and no CUDA graph is used",
            ]
            continue
        lines += ["", f"launch {number}: {title}", *(f"  {line}" for line in _launch(step))]
        is_first = first_use.setdefault(step.kernel, number) == number
        lines.append(
            "\n" + indent(step.kernel.source, "    ").rstrip()
            if is_first
            else f"  it runs the code of launch {first_use[step.kernel]}"
        )
    return "\n".join(lines)


def _launch(step: KernelLaunch) -> Iterator[str]:
    kernel = step.kernel
    yield from filter(None, [step.note])
    yield f"blocks: {formula_text(step.blocks)}, warps: {kernel.warps}, stages: up to {kernel.stages}"
    pairs = zip(kernel.parameters, step.arguments, strict=False)
    yield "arguments: " + ", ".join(f"{parameter.name}={brief(argument.name)}" for parameter, argument in pairs)
    if step.origin is not None:
        yield from fused_neighbours(step.origin)
        yield from step.origin.notes
