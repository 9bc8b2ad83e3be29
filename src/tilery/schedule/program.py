"""Lowers a whole graph: its kernels in order, with everything that depends only on constants done once."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tilery.dtypes import INT64, Array
from tilery.errors import CompileError, ScheduleError
from tilery.events import RECORD_HEADER, Failure
from tilery.graph.fusion import fuse
from tilery.graph.graph import Graph
from tilery.graph.kernel import Kernel
from tilery.graph.node import SOURCE, Node
from tilery.graph.opaque import Body, Host, OpaqueOperator
from tilery.graph.operator import make_operator
from tilery.graph.types import buffer_for
from tilery.ir import visit
from tilery.ir.expressions import Buffer
from tilery.ir.statements import Allocate, Block, Call, Function, Program, Statement
from tilery.passes.trace import log_buffer
from tilery.runtime.devices import SHARED_MEMORY, Device
from tilery.schedule.capacity import misfit
from tilery.schedule.defaults import default_plan
from tilery.schedule.lower import LoweredKernel, lower_kernel
from tilery.schedule.plan import Plan
from tilery.schedule.translation import Translator
from tilery.target import Target


@dataclass(frozen=True)
class LoweredGraph:
    """`main` takes the inputs, the outputs and the `bound` buffers; `prepare`, its constants and the `derived`."""

    graph: Graph
    program: Program
    kernels: list[LoweredKernel]
    inputs: list[Buffer]
    outputs: list[Buffer]
    bound: list[Buffer]
    constants: dict[Buffer, Array]
    derived: list[Buffer]
    opaque: list[tuple[Node, Body]]
    failures: list[Failure]


def lower_graph(
    graph: Graph,
    plans: Mapping[str, Plan],
    target: Target,
    device: Device | None = None,
    *,
    is_traced: bool = False,
    translator: Translator | None = None,
) -> LoweredGraph:
    """`plans` is by uid; every other node gets a default schedule. The graph has only known sizes."""
    if translator is not None:
        _check_translatable(graph, device, translator)
    graph = _with_outputs_of_their_own(graph)
    tensors = {node: buffer_for(node.name, node.type) for node in graph.all_nodes}
    inputs, outputs = ([tensors[node] for node in nodes] for nodes in (graph.inputs_nodes, graph.results))
    constants = {tensors[node]: node.array for node in graph.all_nodes if node.array is not None}
    fixed = dict.fromkeys(constants)
    host = Host(target, device, is_traced, Buffer("record", INT64, (len(RECORD_HEADER),)), [])
    kernels, opaque = [], []
    once: list[Call] = []
    every_time: list[Call] = []
    for number, kernel in enumerate(fuse(graph, tensors, {uid: plan.fusion for uid, plan in plans.items()})):
        if isinstance(operator := kernel.node.operator, OpaqueOperator):
            operands = [*(tensors[source] for source in kernel.node.sources), kernel.output]
            opaque.append((kernel.node, body := operator.body(operands, host)))
            every_time.append(Call(body.function, (*operands, host.record)))
            continue
        folds = kernel.output not in outputs and all(tensor in fixed for tensor in kernel.tensors)
        folds &= translator is None or kernel.node.uid not in plans
        weights = () if folds else fixed
        plan = plans.get(kernel.node.uid)
        if translator is not None and plan is not None:
            lowered = translator.lower(kernel, plan, host)
        elif translator is not None and not folds:
            lowered = translator.lower_default(kernel, default_plan(kernel, target, ()), host)
        elif plan is not None:  # on an NPU even a constant has to be brought into a local memory
            lowered = lower_kernel(kernel, plan, target, () if device else weights)
        else:
            lowered = _by_default(kernel, target, weights, device)
        kernels.append(lowered)
        name = f"{kernel.node.operator.name}{number}"
        buffers = [*kernel.tensors, *lowered.packed, kernel.output, host.record]
        once += _call(f"{name}_pack", lowered.packing, buffers)
        (once if folds else every_time).extend(_call(name, lowered.body, buffers))
        fixed |= dict.fromkeys([*lowered.packed, *([kernel.output] if folds else [])])
    needed = visit.mentions(tuple(every_time))
    bound = [buffer for buffer in fixed if buffer in needed]
    derived = [buffer for buffer in bound if buffer not in constants]
    main = _sequence("main", [*inputs, *outputs, *bound, *[host.record] * (host.record in needed)], every_time)
    prepare = _sequence("prepare", [*constants, *derived], once) if derived else None
    program = Program(main, prepare, log=log_buffer(device.cores) if device and is_traced else None)
    return LoweredGraph(graph, program, kernels, inputs, outputs, bound, constants, derived, opaque, host.failures)


def _check_translatable(graph: Graph, device: Device | None, translator: Translator) -> None:
    kernels = [node.name for node in graph.nodes.values() if isinstance(node.operator, OpaqueOperator)]
    if kernels or device is not None:
        lack = f"compiles no tile kernel, such as {kernels[0]!r}" if kernels else "compiles for the CPU alone"
        raise CompileError(f"the {translator.name} back end {lack}; use the llvm or the c back end")


def _by_default(kernel: Kernel, target: Target, weights: Collection[Buffer], device: Device | None) -> LoweredKernel:
    """Its buffers go into the nearest memory that holds them."""
    plan = default_plan(kernel, target, weights)
    attempts = (
        lower_kernel(kernel, plan.staged_in(mtype), target, weights) for mtype in (None, SHARED_MEMORY, "global")
    )
    return next(lowered for lowered in attempts if misfit(lowered, device) is None)


def default_plans(graph: Graph, target: Target, translator: Translator | None = None) -> dict[str, Plan]:
    """By uid, for the node that each kernel's loops belong to."""
    if not graph.is_static:
        raise ScheduleError("default schedules depend on sizes and dtypes, and this graph leaves some open")
    plans = {
        kernel.kernel.node.uid: kernel.plan for kernel in lower_graph(graph, {}, target, translator=translator).kernels
    }
    return {uid: plan for uid, plan in plans.items() if uid in graph.nodes}


def _with_outputs_of_their_own(graph: Graph) -> Graph:
    """With a copy for each output that is an input, a constant or another output."""
    results: list[Node] = []
    for node in graph.results:
        shared = node.operator is SOURCE or node in results
        results.append(
            Node(make_operator("reshape", {"shape": node.type.shape}), [node], node.name) if shared else node
        )
    return graph if results == graph.results else Graph(graph.name, graph.inputs_nodes, results)


def _call(name: str, body: Block, buffers: Sequence[Buffer]) -> list[Call]:
    touched = visit.mentions(body)
    parameters = tuple(buffer for buffer in buffers if buffer in touched)
    return [Call(Function(name, parameters, body), parameters)] if body else []


def _sequence(name: str, parameters: Sequence[Buffer], calls: Sequence[Call]) -> Function:
    """A function that makes the calls, allocating each intermediate just before its first use."""
    known = set(parameters)
    body: list[Statement] = []
    for call in calls:
        body += [*(Allocate(buffer) for buffer in dict.fromkeys(call.arguments) if buffer not in known), call]
        known.update(call.arguments)
    return Function(name, tuple(parameters), tuple(body))
