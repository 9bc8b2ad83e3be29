"""The report of `Module.explain`: each kernel's loops, fusions and memory, and why anything was left slow."""

from collections.abc import Collection, Iterator, Mapping
from textwrap import indent

from tilery.backends.compilation import GraphCompilation
from tilery.codegen.device import Device
from tilery.graph.fused_kernel import FusedKernel
from tilery.graph.node import Node
from tilery.graph.opaque import LoopOperator
from tilery.graph.sizes import dimension_of
from tilery.graph.types import TupleType
from tilery.ir import visit
from tilery.ir.build import index
from tilery.ir.compute import access
from tilery.ir.compute.definition import Axis
from tilery.ir.expressions import ceil_div
from tilery.ir.statements import Allocate
from tilery.runtime.devices import NpuDevice
from tilery.schedule.lowering.capacity import bytes_per_memory, live_buffers, peaks
from tilery.schedule.lowering.kernel import LoweredKernel
from tilery.schedule.lowering.shards import MESH_SPACE
from tilery.schedule.lowering.tails import ANY_SIZE, Span
from tilery.schedule.nest.printer import label, nest_text
from tilery.schedule.nest.tree import Nest
from tilery.schedule.plan import STAGING
from tilery.support.target import KIB, Target


def explain(compilation: GraphCompilation) -> str:
    target, artifact, lowered = compilation.target, compilation.image.artifact, compilation.lowered
    lines = [
        f"{lowered.graph.name} for {target.cpu}: {target.vector_registers} vector registers of "
        f"{8 * target.vector_bytes} bits, L1 {_size(target.l1_bytes)}, L2 {_size(target.l2_bytes)}",
    ]
    if symbols := compilation.graph.symbols:
        likely = compilation.sizes.likely_sizes(compilation.graph)
        lines.append("open sizes, with their hints: " + ", ".join(f"{name} ({likely[name]})" for name in symbols))
        lines += [f"{node} assumes {text}" for node, text, _ in artifact.conditions if "cast(" not in text]
        lines.append("scratch: placed from the sizes of each call")
    else:
        lines.append(
            f"scratch: {_size(artifact.shared_bytes)} for a call and {_size(artifact.worker_bytes)} for each thread"
        )
    if isinstance(device := compilation.device, NpuDevice):
        lines.append(f"on an emulated {device.name} with {device.cores} cores")
    if lowered.derived:
        lines.append(f"packed or folded once from constants: {_size(sum(buffer.nbytes for buffer in lowered.derived))}")
    for number, kernel in enumerate(lowered.kernels):
        lines += [
            "",
            f"kernel {number}: {label(kernel.kernel.node)}"
            + "".join(f", if {dimension_of(size)} <= {values[-1]}" for size, values in kernel.limits.items()),
            indent("\n".join([*_kernel(kernel, target), *_on_chip(kernel, compilation.device)]), "  "),
        ]
    live = {node.uid for node in lowered.graph.all_nodes}
    for node, body in lowered.opaque:
        kind = "own loops" if isinstance(node.operator, LoopOperator) else "tile kernel"
        lines += ["", f"{kind}: {label(node)} ({node.operator.name})", *(f"  {note}" for note in body.notes)]
        lines += [f"  {text}" for text in _outputs(node, live)]
    return "\n".join(lines)


def _outputs(node: Node, live: Collection[str]) -> Iterator[str]:
    """A line for each output of a node that has several. `live` has the uids of the graph's tensors."""
    if isinstance(node.type, TupleType):
        for number, (uid, type_) in enumerate(zip(node.outputs, node.type.members, strict=True)):
            yield f"output {number}: {type_}" + ", written to scratch since nothing reads it" * (uid not in live)


def _size(count: int) -> str:
    if count < KIB:
        return f"{count} B"
    return f"{count / KIB:.4g} KiB" if count < KIB**2 else f"{count / KIB**2:.1f} MiB"


def fused_neighbours(kernel: FusedKernel) -> Iterator[str]:
    for title, nodes in (("fused producers", kernel.producers), ("fused consumers", kernel.consumers)):
        if nodes:
            yield f"{title}: " + ", ".join(f"{label(node)} ({node.operator.name})" for node in nodes)


def _kernel(lowered: LoweredKernel, target: Target) -> Iterator[str]:
    kernel = lowered.kernel
    yield nest_text(kernel.node, lowered.nest)
    yield from fused_neighbours(kernel)
    yield "directives:" + ("".join(f"\n  s.{each.source()}" for each in lowered.plan.directives) or " none")
    yield from _memory(lowered, target)
    yield from (f"packed once: {_size(buffer.nbytes)}, laid out as {list(buffer.shape)}" for buffer in lowered.packed)
    spans = {axis: Span.whole(axis.extent, lowered.limits.get(axis.extent, ANY_SIZE)) for axis in lowered.nest.axes}
    tails = list(dict.fromkeys(_tails(lowered.nest, spans)))
    yield f"tail kernels: {'; '.join(tails) or 'none'}"
    yield from kernel.notes
    yield from _why_slow(lowered)


def _memory(lowered: LoweredKernel, target: Target) -> Iterator[str]:
    """The accumulator registers and the scratch buffers that the kernel uses."""
    lanes = max((loop.width for loop in lowered.nest.all_loops() if loop.kind == "vector"), default=1)
    buffers = [statement.buffer for statement in visit.statements(lowered.body) if isinstance(statement, Allocate)]
    accumulators = [buffer for buffer in buffers if buffer.space == "register"]
    if accumulators:
        tile = max(accumulators, key=lambda buffer: buffer.size)
        count = ceil_div(tile.size, lanes)
        spills = "; they will spill" if count >= target.vector_registers else ""
        shape = "×".join(map(str, tile.shape)) or "1"
        yield f"registers: {count} of {target.vector_registers} accumulate a {shape} tile{spills}"
    else:
        yield "registers: no accumulators"
    sizes = {buffer: "an open size" if buffer.is_open else _size(buffer.nbytes) for buffer in buffers}
    described = [
        f"{sizes[buffer]} for {buffer.name!r}, laid out as {list(buffer.shape)}"
        for buffer in buffers
        if buffer.space != "register"
    ]
    yield from (f"scratch: {text}" for text in dict.fromkeys(described))


def _on_chip(lowered: LoweredKernel, device: Device) -> Iterator[str]:
    """What it takes of a mesh's memories, and of an NPU's."""
    mesh = lowered.mesh
    if mesh.memories:
        live = (
            sum(bytes_per_memory(buffer, mesh) for buffer in buffers if buffer.space == MESH_SPACE)
            for buffers in live_buffers(lowered.body)
        )
        yield (
            f"mesh: {mesh.processor_count} processors and {mesh.memory_count} memories; "
            f"shards take {max(live, default=0):,} bytes per memory"
        )
    if isinstance(device, NpuDevice):
        for memory, (needed, _) in peaks(lowered, device).items():
            yield f"{memory}: {needed:,} of {device.memory[memory]:,} bytes"


def _tails(nest: Nest, outer: Mapping[Axis, Span]) -> Iterator[str]:
    """The remainders that get code of their own. `outer` has the extents that each axis can have here."""
    spans = dict(outer)
    for loop in nest.loops:
        span = spans[loop.axis]
        if loop.is_straight_line and loop.trips > 1 and span.is_open:
            yield f"{loop.name} of any size below {loop.extent}"
        elif loop.is_straight_line and loop.trips > 1:
            yield from (
                f"{loop.name} of {size} instead of {loop.extent}" for size in sorted(span.sizes) if size != loop.extent
            )
        spans[loop.axis] = span.tile(loop.step, index(0))
    for segment in nest.segments:
        yield from _tails(
            segment.body, spans | {segment.axis: spans[segment.axis].segment(segment.start, segment.stop)}
        )


def _why_slow(lowered: LoweredKernel) -> Iterator[str]:
    """The reasons why it is not vectorised, reads with a stride, or runs on one thread."""
    loops = list(lowered.nest.all_loops())
    compute = lowered.kernel.resolved
    vectors = [loop for loop in loops if loop.kind == "vector"]
    if not vectors:
        asked = lowered.plan.named("vectorize") + lowered.plan.named("vectorize_reduction")
        trivial = asked or all(loop.trips <= 1 for loop in loops)
        yield "not vectorised: " + (
            "its innermost loops have one iteration" if trivial else "its schedule has no vectorize"
        )
    staged = {action["input_idx"] for name in STAGING for action in lowered.plan.named(name)}
    for axis in dict.fromkeys(loop.axis for loop in vectors):
        for place, source in enumerate(lowered.kernel.node.sources):
            reads = [lowered.kernel.resolve(load) for load in lowered.kernel.accesses(place)]
            if place not in staged and any(access.strides(read, axis) - {1} for read in reads):
                yield f"{label(source)} is not contiguous along the vector loop, so it is gathered or transposed"
    if not any(loop.is_threaded and loop.trips > 1 for loop in loops):
        single = all(axis.extent == 1 for axis in compute.parallel_axes)
        yield "on one thread: " + (
            "it has one result" if single else "too little work for threads, or no parallelize in its schedule"
        )
