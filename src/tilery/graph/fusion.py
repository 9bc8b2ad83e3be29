"""Operator fusion: partitions a graph into kernels, each of which is one loop nest.

Before:  t = exp(x);  s = sum(t, 1);  y = s + 1        three kernels
After:   y = sum(exp(x), 1) + 1                        one

There are two kinds. An elementwise producer is inlined into its consumers, unless that would recompute it. A reduction
takes an elementwise consumer as its epilogue. Legality and profit follow from access patterns, not operators' names.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilery.graph.constant_analysis import ConstantAnalysis
from tilery.graph.deferred_inlining import KernelInProgress
from tilery.graph.fused_kernel import FusedKernel
from tilery.graph.graph import Graph
from tilery.graph.node import Node
from tilery.graph.opaque import only_a_type
from tilery.graph.operator import OnlyOutput
from tilery.graph.types import buffer_for, members_of
from tilery.ir import build, visit
from tilery.ir.compute import access
from tilery.ir.compute.definition import Compute, volume
from tilery.ir.expressions import TRUE, Buffer, Load, Size
from tilery.ir.hints import estimate
from tilery.support.errors import ScheduleError

MAX_FUSED_NODES = 64
MAX_FUSED_OPERATIONS = 4096
MAX_JOINED_READS = 8
"""An inlined concatenation makes one masked load for each of its operands. A kernel may have this many of them."""


@dataclass(frozen=True)
class FusionRequest:
    """The fusions that a user's schedule asks for. No others are applied to that node, so it runs as scheduled."""

    inline: frozenset[int] = frozenset()
    """The positions of the operands whose producers are inlined."""
    stage: frozenset[int] = frozenset()
    """The positions of those whose producers are computed into a buffer, inside one of its loops."""
    consumer: bool = False
    """Whether its consumer becomes its epilogue."""
    yields: bool = False
    """Whether it has no directives, so that another node's request may fuse it."""


def fuse(graph: Graph, tensors: Mapping[Node, Buffer], requests: Mapping[str, FusionRequest]) -> list[FusedKernel]:
    """The kernels in execution order. `tensors` has each tensor's buffer, and `requests` is by the node's uid."""
    return _Fusion(graph, tensors, requests).run()


def _is_elementwise_in(kernel: FusedKernel, loads: Iterable[Load], tensor: Buffer) -> bool:
    """Whether a kernel with these loads is elementwise in the tensor: element n of its output reads only element n."""
    compute = kernel.compute
    if compute.reducer is not None or tensor.elements != kernel.output.elements:
        return False
    own = build.ravel(compute.output_indices, compute.shape)
    return all(load.mask is TRUE and access.same_offset(load.offset, own) for load in loads if load.buffer is tensor)


def _reads_per_element(reader: KernelInProgress, tensor: Buffer) -> float:
    """How often, on average, the reader loads each element of the tensor: the factor that inlining recomputes by."""
    compute = reader.start.compute
    reads: Size = 0
    for part, axes in ((reader.value, compute.axes), (reader.epilogue, compute.parallel_axes)):
        reads += len({load.offset for load in part.loads if load.buffer is tensor}) * volume(axes)
    return estimate(reads) / max(1, estimate(tensor.elements))


def _can_widen(reader: KernelInProgress, weights: FusedKernel) -> bool:
    """Whether the reader can take narrow weights at little cost.

    It can if it reads each once, if it is a matrix product, which packs, or if it is a lookup, which waits for memory.
    """
    compute = reader.start.compute
    moving = {axis for axis in compute.parallel_axes if axis.extent != 1}
    is_product = compute.is_float_sum and not any(moving <= load.reads for load in visit.loads(compute.value))
    offsets = [load.offset for load in reader.loads if load.buffer is weights.output]
    is_lookup = all(map(visit.loads, offsets))
    return is_product or is_lookup or _reads_per_element(reader, weights.output) <= 1


def _is_row_lookup(kernel: FusedKernel) -> bool:
    """Whether it copies contiguous rows from places that come from data."""
    compute = kernel.resolved
    gathers = [load for load in compute.loads if visit.loads(load.offset)]
    return bool(gathers and compute.axes) and all(
        access.exact_stride(load.offset, compute.axes[-1]) == 1 for load in gathers
    )


def _non_affine_reads(loads: Iterable[Load]) -> int:
    return sum(not access.is_affine(load.offset) for load in loads)


def _masked_reads(loads: Iterable[Load]) -> int:
    return sum(load.mask is not TRUE for load in loads)


class _Fusion:
    """A greedy pass in reverse topological order. Each node joins the kernels that read it, or starts a new one."""

    def __init__(self, graph: Graph, tensors: Mapping[Node, Buffer], requests: Mapping[str, FusionRequest]) -> None:
        self._requests = {node: requests[uid] for uid, node in graph.nodes.items() if uid in requests}
        self._requests |= {node: FusionRequest() for node in graph.nodes.values() if node.operator.is_opaque}
        self._outputs = {*graph.outputs_nodes, *graph.assignments}
        readings = {node: Compute.reading(tensor) for node, tensor in tensors.items()}
        by_uid = {node.uid: tensor for node, tensor in tensors.items()}
        self._unfused = {
            node: _kernel_of(node, readings, _output_buffers(node, by_uid)) for node in graph.nodes.values()
        }
        self._constants = ConstantAnalysis(graph.all_nodes, self._unfused)
        self._wanting_epilogues = {tensors[node] for node, request in self._requests.items() if request.consumer}
        self._kernels: dict[Node, KernelInProgress] = {}
        """Keyed by the last node of each kernel, whose position in the graph is where the kernel runs."""
        self._readers: dict[Buffer, dict[Node, None]] = {}
        self._kept_in_memory: dict[Node, set[Buffer]] = {}
        """For each scheduled node: the tensors that it has not asked to have inlined."""
        self._epilogues = self._find_epilogues()

    def run(self) -> list[FusedKernel]:
        for node, unfused in reversed(self._unfused.items()):
            readers = [reader for output in unfused.outputs for reader in self._readers.get(output, ())]
            request = self._requests.get(node)
            if not readers and node not in self._outputs:  # dead, or already fused by request
                if request and not request.yields and not node.operator.is_opaque:
                    raise ScheduleError(
                        f"{node.name!r} has directives, but its consumer fuses it as a producer and "
                        "then gives it no loops of its own; drop either those directives or that fusion"
                    )
                continue
            kernel = self._with_requested_producers(unfused, request) if request else unfused
            if request:
                fixed = [source for place, source in enumerate(kernel.sources) if place not in request.inline]
                self._kept_in_memory[node] = {buffer for source in fixed for buffer in source.buffers}
            if request and not request.consumer:
                self._install(node, KernelInProgress.of(kernel))
            elif request or kernel.compute.reducer:
                self._fuse_consumer(kernel, readers)
            else:
                self._fuse_as_producer(kernel, readers)
        return [each.kernel for each in reversed(self._kernels.values())]

    def _find_epilogues(self) -> set[Node]:
        """The nodes that can be a reduction's epilogue, which is cheaper than inlining them into their consumers."""
        found: set[Node] = set()
        stored = self._outputs.union(*(node.sources for node in self._unfused if node.operator.is_opaque))
        for node, kernel in self._unfused.items():
            for source in dict.fromkeys(node.sources):
                if source in self._unfused and source not in stored:
                    request = self._requests.get(source)
                    offers = request.consumer if request else self._unfused[source].compute.reducer or source in found
                    if offers and _is_elementwise_in(kernel, kernel.resolved.loads, self._unfused[source].output):
                        found.add(node)
        return found

    def _install(self, place: Node, kernel: KernelInProgress) -> None:
        """Adds or replaces the kernel that runs at the position of a node, and updates the readers of each tensor."""
        for tensor in self._kernels[place].tensors if place in self._kernels else ():
            del self._readers[tensor][place]
        self._kernels[place] = kernel
        for tensor in kernel.tensors:
            self._readers.setdefault(tensor, {})[place] = None

    def _leave_unfused(self, kernel: FusedKernel, readers: list[Node], reason: str) -> None:
        """Makes it a kernel of its own, and notes the reason for `explain`."""
        if readers:
            names = ", ".join(repr(self._kernels[reader].start.node.name) for reader in readers[:3])
            kernel = replace(kernel, notes=(f"not fused with {names}: {reason}",))
        self._install(kernel.node, KernelInProgress.of(kernel))

    def _with_requested_producers(self, kernel: FusedKernel, request: FusionRequest) -> FusedKernel:
        sources = list(kernel.sources)
        wanted = sorted(request.inline | request.stage)
        for place in wanted:
            if (producer := kernel.node.sources[place]) not in self._unfused:
                raise ScheduleError(
                    f"input {place} of {kernel.node.name!r} ({producer.name!r}) has no producer that can be fused"
                )
            sources[place] = self._unfused[producer].resolved
        producers = tuple(dict.fromkeys(kernel.node.sources[place] for place in wanted))
        return replace(kernel, sources=tuple(sources), producers=producers)

    def _fuse_consumer(self, kernel: FusedKernel, readers: list[Node]) -> None:
        """Makes its consumer its epilogue, if that is possible."""
        reason = self._why_no_consumer(kernel, readers)
        if reason is None:
            self._install(readers[0], KernelInProgress.of(kernel.with_consumer(self._kernels[readers[0]].kernel)))
        elif kernel.node in self._requests:
            raise ScheduleError(f"fuse_consumer_at: the consumer of {kernel.node.name!r} cannot be fused: {reason}")
        else:
            self._leave_unfused(kernel, readers, reason)

    def _why_no_consumer(self, kernel: FusedKernel, readers: list[Node]) -> str | None:
        if kernel.node in self._outputs:
            return "its own result is an output of the graph"
        if len(readers) > 1:
            return f"{len(readers)} kernels read its result"
        reader, asked = self._kernels[readers[0]], kernel.node in self._requests
        consumer = reader.start
        if (request := self._requests.get(consumer.node)) and not (asked and request.yields):
            return f"{consumer.node.name!r} runs as it was scheduled"
        if not _is_elementwise_in(consumer, reader.loads, kernel.output):
            return f"{consumer.node.name!r} is not elementwise in its result"
        if not asked and self._constants.is_constant(kernel.node) and not self._constants.is_constant(readers[0]):
            return "it is folded"
        if not asked and not self._wanting_epilogues.isdisjoint(reader.tensors):
            return "a scheduled node fuses that consumer"
        return None

    def _fuse_as_producer(self, kernel: FusedKernel, readers: list[Node]) -> None:
        """Inlines it into all of its readers, or into none."""
        is_data_movement = access.arithmetic_cost(kernel.resolved.finished(kernel.resolved.value)) == 0
        widens = kernel.node in self._constants.widening and all(
            _can_widen(self._kernels[each], kernel) for each in readers
        )
        is_data_movement |= widens
        reason = None
        if kernel.node in self._outputs:
            reason = "its result is an output of the graph"
        elif kernel.node.operator.is_fusion_barrier:
            reason = "it is faster to store its result once"
        elif len(readers) > 1 and (not is_data_movement or self._joins_for_reductions(kernel, readers)):
            reason = f"{len(readers)} kernels read its result"
        fused = {}
        for place in readers:
            if reason is None and kernel.output in self._kept_in_memory.get(self._kernels[place].start.node, ()):
                reason = f"{self._kernels[place].start.node.name!r} runs as it was scheduled"
            if reason is None:
                fused[place] = self._kernels[place].with_producer(kernel)
                reason = self._why_not_inline(kernel, self._kernels[place], fused[place], is_data_movement, widens)
        if reason is not None:
            self._leave_unfused(kernel, readers, reason)
            return
        for place, combined in fused.items():
            self._install(place, combined)

    def _joins_for_reductions(self, kernel: FusedKernel, readers: list[Node]) -> bool:
        """Whether it is a concatenation that several reductions read, each of which would pay for its masks."""
        reductions = sum(self._kernels[each].start.compute.reducer is not None for each in readers)
        return reductions > 1 and _masked_reads(kernel.resolved.loads) > 1

    def _why_not_inline(
        self,
        producer: FusedKernel,
        reader: KernelInProgress,
        fused: KernelInProgress,
        is_data_movement: bool,
        widens: bool,
    ) -> str | None:
        start = reader.start
        is_wider = all(each.dtype.size < producer.output.dtype.size for each in producer.operands[:1])
        if (
            producer.node in self._epilogues
            and not is_wider
            and not _is_elementwise_in(start, reader.loads, producer.output)
        ):
            return "it is cheaper on the accumulator of the reduction before it"
        if len(fused.producers) + len(start.consumers) > MAX_FUSED_NODES or fused.operations > MAX_FUSED_OPERATIONS:
            return "that kernel is as large as a kernel may be"
        if not is_data_movement and (reads := _reads_per_element(reader, producer.output)) > 1:
            return f"each element would be computed {reads:.3g} times"
        if _masked_reads(producer.resolved.loads) > 1 and (reads := _masked_reads(fused.loads)) > MAX_JOINED_READS:
            return f"each element would be looked for in {reads} places"
        before, after = set(reader.value.loads), set(fused.value.loads)
        # A lookup's rows are read as well by an elementwise consumer as by a kernel of its own.
        is_lookup = (
            start.compute.reducer is None
            and _is_row_lookup(producer)
            and _is_elementwise_in(start, reader.loads, producer.output)
        )
        if not (widens or is_lookup) and _non_affine_reads(after - before) > _non_affine_reads(before - after):
            return "reading through it would take index divisions, which do not vectorise well"
        return None


def _output_buffers(node: Node, tensors: Mapping[str, Buffer]) -> list[Buffer]:
    """An opaque operator also writes the outputs that nothing reads. Those get buffers here, which become scratch."""
    return [
        tensors[uid] if uid in tensors else buffer_for(f"{node.name}.{index}", type_)
        for index, (uid, type_) in enumerate(zip(node.outputs, members_of(node.type), strict=True))
    ]


def _kernel_of(node: Node, readings: Mapping[Node, Compute], outputs: Sequence[Buffer]) -> FusedKernel:
    """The node's kernel with nothing fused into it."""
    operands = tuple(buffer_for(source.name, source.type) for source in node.sources)
    compute, sources = node.operator.define(operands), [readings[source] for source in node.sources]
    if isinstance(node.operator, OnlyOutput):  # it must not keep alive the operands that only the other outputs read
        read = set(compute.buffers)
        sources = [
            source if operand in read else only_a_type(operand.shape, operand.dtype)
            for operand, source in zip(operands, sources, strict=True)
        ]
    return FusedKernel(node, compute, operands, tuple(sources), outputs[0], further_outputs=tuple(outputs[1:]))
