"""Lowers a whole graph to a program in structured IR.

`main` calls the kernels in order. What depends only on constants goes into `prepare`, which runs once. Kernels that
differ only in their tensors share one function.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tilery.codegen.device import CPU, Device
from tilery.codegen.passes.trace import log_buffer
from tilery.graph.conditions import noting
from tilery.graph.fused_kernel import FusedKernel
from tilery.graph.graph import Graph
from tilery.graph.node import Node
from tilery.graph.opaque import LoopOperator, LoweringContext, OpaqueBody, OpaqueOperator
from tilery.graph.ops.loops import WhileLoop
from tilery.graph.sizes import symbol_named
from tilery.ir import build, visit
from tilery.ir.expressions import Buffer, Expr, Var
from tilery.ir.hints import estimate
from tilery.ir.printer import anonymous_text
from tilery.ir.statements import Block, Break, Call, Function, Program, Repeat, Service, Statement, branch
from tilery.runtime.devices import SHARED_MEMORY
from tilery.schedule.defaults import default_plan
from tilery.schedule.defaults.summation import summed_accurately
from tilery.schedule.defaults.variants import Variant, default_variants
from tilery.schedule.lowering.capacity import misfit
from tilery.schedule.lowering.guards import describe, size_conditions
from tilery.schedule.lowering.kernel import Limits, LoweredKernel, lower_kernel
from tilery.schedule.lowering.partition import Part, Partition
from tilery.schedule.lowering.preparation import (
    PreparationStep,
    buffers_of,
    prepare_function,
    steps_for,
    with_temporaries,
)
from tilery.schedule.lowering.translation import Translator
from tilery.schedule.lowering.while_loops import ParallelLoopLowering, WhileLoopLowering
from tilery.schedule.plan import Plan, Tuned
from tilery.support import progress
from tilery.support.dtypes import INT64, Array
from tilery.support.errors import CompileError, OpenSizeError, ScheduleError
from tilery.support.events import RECORD_HEADER, Failure
from tilery.support.target import Target

_EXIT = Var("layers")
"""The label of the block that holds all of a call's kernels. Breaking out of it ends the call early."""


@dataclass(frozen=True)
class LoweredGraph:
    """A graph's program, with what the loader, `explain` and the profiler need to know about it."""

    graph: Graph
    program: Program
    kernels: list[LoweredKernel]
    inputs: list[Buffer]
    outputs: list[Buffer]
    bound: list[Buffer]
    """The constants and derived buffers that `main` takes after the inputs and outputs. The loader binds them."""
    constants: dict[Buffer, Array]
    steps: list[PreparationStep]
    opaque: list[tuple[Node, OpaqueBody]]
    failures: list[Failure]
    layers: list[FusedKernel]
    """The kernels that each call runs, in order. Folded ones are not among them."""
    conditions: Mapping[Expr, str]
    """What the program assumes of open sizes, each with the first node that does."""

    @property
    def derived(self) -> list[Buffer]:
        """The buffers that `prepare` computes: folded constants and packed weights."""
        return [step.result for step in self.steps]


def lower_graph(
    graph: Graph,
    plans: Mapping[str, Plan],
    target: Target,
    device: Device = CPU,
    *,
    is_traced: bool = False,
    is_profiled: bool = False,
    translator: Translator | None = None,
    tuned: Mapping[str, Tuned] | None = None,
) -> LoweredGraph:
    """Lowers a graph. Kernels that have neither a plan nor a tuned schedule get the default one.

    `plans` is by uid, and `tuned` by `Part.key`. A profiled program has one more output, which holds the last
    clock reading and then each layer's nanoseconds.
    """
    if translator is not None:
        _check_translatable(graph, device, translator)
    if graph.assignments and device != CPU:
        raise CompileError(f"{graph.name}: a graph that assigns to its inputs is supported only on the CPU")
    target = target if translator is None else target.without_bfloat16()
    context = LoweringContext(target, device, is_traced, Buffer("record", INT64, (len(RECORD_HEADER),)), [])
    partition = Partition(graph, plans, folds_planned=translator is None, machine=target)
    conditions = {} if graph.is_static else size_conditions(graph, partition.graph)
    return _GraphLowering(partition, plans, tuned or {}, context, translator).run(conditions, is_profiled)


@dataclass(frozen=True)
class _OutlinedKernel:
    """A lowered kernel with the calls of its functions, each of which is None if it would do nothing."""

    lowered: LoweredKernel
    packing: dict[Buffer, Call | None]
    running: Call | None


class _GraphLowering:
    def __init__(
        self,
        partition: Partition,
        plans: Mapping[str, Plan],
        tuned: Mapping[str, Tuned],
        context: LoweringContext,
        translator: Translator | None,
    ) -> None:
        self._partition, self._plans, self._tuned = partition, plans, tuned
        self._context, self._translator = context, translator
        self._tensors, self._constants = partition.tensors, partition.constants
        self._invariant = dict.fromkeys(self._constants)
        self._kernels: list[LoweredKernel] = []
        self._opaque: list[tuple[Node, OpaqueBody]] = []
        self._producers: dict[Buffer, Call] = {}
        self._layers: list[tuple[FusedKernel, Block]] = []
        self._bodies: dict[Hashable, OpaqueBody] = {}
        self._serial_forms: dict[Function, Function] = {}
        self._shared_kernels: dict[Hashable, list[_OutlinedKernel]] = {}
        """The variants of the first kernel with each sharing key."""

    def run(self, conditions: dict[Expr, str], is_profiled: bool) -> LoweredGraph:
        graph, context = self._partition.graph, self._context
        self._add_all(progress.steps(self._partition.parts, "scheduling"), conditions)
        inputs, outputs = [self._tensors[node] for node in graph.inputs_nodes], self._partition.outputs
        blocks = [_with_aliases(block, self._partition.aliases) for _, block in self._layers]
        if is_profiled:
            outputs = [*outputs, laps := Buffer("laps", INT64, (len(blocks) + 1,))]
            blocks = _timed(blocks, laps)
        body = _interruptible(blocks, context.record)
        needed = visit.mentions(body)
        bound = [buffer for buffer in self._invariant if buffer in needed]
        steps = steps_for([buffer for buffer in bound if buffer in self._producers], self._producers)
        body = with_temporaries(body, (*inputs, *outputs, *bound, context.record))
        symbols: list[Buffer | Var] = list(map(symbol_named, graph.symbols))
        parameters = (*inputs, *outputs, *bound, *symbols, *[context.record] * (context.record in needed))
        program = Program(
            Function(
                "main", parameters, (Repeat(_EXIT, (*body, Break(_EXIT))),) if len(blocks) > 1 else body, is_driver=True
            ),
            prepare_function(list(self._constants), steps) if steps else None,
            log=log_buffer(context.device.cores) if context.is_traced else None,
            conditions=tuple(conditions),
        )
        layers = [kernel for kernel, _ in self._layers]
        return LoweredGraph(
            graph,
            program,
            self._kernels,
            inputs,
            outputs,
            bound,
            self._constants,
            steps,
            self._opaque,
            context.failures,
            layers,
            conditions,
        )

    def _add_all(self, parts: Iterable[Part], conditions: dict[Expr, str]) -> None:
        for part in parts:
            with naming(node := part.kernel.node), noting() as assumed:
                if isinstance(node.operator, WhileLoop):
                    self._add_loop(part, conditions)
                elif isinstance(node.operator, OpaqueOperator):
                    self._add_opaque(part, node.operator)
                else:
                    self._add(part)
            conditions |= {each: describe(node) for each in assumed if each not in conditions}

    def _add_loop(self, part: Part, conditions: dict[Expr, str]) -> None:
        """Its body's kernels are added like any others, and their calls then become one layer."""
        kernel, first = part.kernel, len(self._layers)
        inputs = [self._tensors[source] for source in kernel.node.sources]
        loop = WhileLoopLowering(kernel.node, inputs, kernel.outputs, context := self._context)
        if kernel.node.operator.attrs["is_parallel"] and context.device == CPU and self._translator is None:
            loop = ParallelLoopLowering(kernel.node, inputs, kernel.outputs, context, self._serial_forms)
        body = Partition(loop.body, {}, given=loop.parameters, weights=part.weights, machine=context.target)
        conditions |= {each: text for each, text in size_conditions(body.graph).items() if each not in conditions}
        self._tensors |= body.tensors
        self._add_all(body.parts, conditions)
        layers = [_with_aliases(block, body.aliases) for _, block in self._layers[first:]]
        self._layers[first:] = [(kernel, loop.around(layers, body.outputs, self._invariant))]
        self._opaque.append((kernel.node, OpaqueBody(Function("loop", (), ()), [f"kernels in a step: {len(layers)}"])))

    def _sharing_key(self, part: Part) -> Hashable:
        """Equal for parts that share one function. A trace numbers each kernel, so in a traced build none do."""
        node = part.kernel.node
        return node if self._context.is_traced else (part.key, part.folds, repr(self._plans.get(node.uid)))

    def _add_opaque(self, part: Part, operator: OpaqueOperator) -> None:
        kernel = part.kernel
        inputs = [self._tensors[source] for source in kernel.node.sources]
        if (key := self._sharing_key(part)) not in self._bodies:
            self._bodies[key] = operator.body(inputs, kernel.outputs, self._context)
        body = self._bodies[key]
        self._opaque.append((kernel.node, body))
        if body.function.body or operator.aliased_operand is None:  # a view runs no code
            arguments = (*inputs, *kernel.outputs, self._context.record)
            self._layers.append((kernel, _call_or_inline(body.function, arguments)))

    def _add(self, part: Part) -> None:
        """Lowers a kernel, or reuses an equal one's code, and adds its calls to `main` or to `prepare`."""
        kernel = part.kernel
        if is_new := (key := self._sharing_key(part)) not in self._shared_kernels:
            self._shared_kernels[key] = self._outlined(self._variants(part))
        variants = self._shared_kernels[key]
        first = variants[0].lowered.kernel
        own = dict(zip((*first.tensors, first.output), (*kernel.tensors, kernel.output), strict=True))
        own |= {buffer: replace(buffer) for each in variants for buffer in each.packing if not is_new}

        def adapted(call: Call | None) -> Call | None:
            return call and Call(call.function, tuple(own.get(buffer, buffer) for buffer in buffers_of(call)))

        made = {own.get(buffer, buffer): adapted(call) for each in variants for buffer, call in each.packing.items()}
        if part.folds:
            made[kernel.output] = adapted(variants[0].running)
        self._producers |= {buffer: call for buffer, call in made.items() if call is not None}
        self._invariant |= dict.fromkeys(made)
        self._kernels += (
            [each.lowered for each in variants] if is_new else [_reusing(kernel, each.lowered) for each in variants]
        )
        choice: Block = ()
        for each in reversed(variants):
            call = adapted(each.running)
            choice = branch(_within(each.lowered.limits), () if call is None else (call,), choice)
        if choice and not part.folds:
            self._layers.append((kernel, choice))

    def _outlined(self, variants: Sequence[LoweredKernel]) -> list[_OutlinedKernel]:
        """Makes functions of a kernel's variants. Those that pack a weight alike share the packed buffer."""
        outlined: list[_OutlinedKernel] = []
        known: dict[Hashable, Buffer] = {}
        for lowered in variants:
            kernel = lowered.kernel
            name = f"{kernel.node.operator.name}{len(self._kernels) + len(outlined)}"
            buffers = [*kernel.tensors, *lowered.packed, kernel.output, self._context.record]
            packing = {buffer: _call(f"{name}_pack", fill, buffers) for buffer, fill in lowered.packed.items()}
            same = {}
            for buffer, call in packing.items() if len(variants) > 1 else ():
                recipe = call and (
                    anonymous_text(call.function),
                    *(each for each in call.arguments if each is not buffer),
                )
                same[buffer] = known.setdefault(recipe, buffer)
            running = _call(name, lowered.body, buffers)
            running = running and Call(running.function, tuple(same.get(each, each) for each in buffers_of(running)))
            packing = {buffer: call for buffer, call in packing.items() if same.get(buffer, buffer) is buffer}
            outlined.append(_OutlinedKernel(lowered, packing, running))
        return outlined

    def _variants(self, part: Part) -> list[LoweredKernel]:
        """Lowers it with the user's plan, else with a tuned one, else with the default."""
        kernel, weights, translator, context = part.kernel, part.weights, self._translator, self._context
        plan, target = self._plans.get(kernel.node.uid), context.target
        if translator is not None and plan is not None:
            return [translator.lower(kernel, plan, context)]
        if translator is not None and not part.folds:
            return [translator.lower_default(kernel, default_plan(kernel, target, ()), context)]
        if plan is not None:  # on an NPU even a constant has to be brought into a local memory
            return [lower_kernel(kernel, plan, target, () if context.device.memory else weights)]
        tuned = self._tuned.get(part.key) if part.is_tunable else None
        if tuned is None and not kernel.is_open:
            return [_with_default_plan(kernel, target, weights, context.device)]
        variants = default_variants(kernel, target, weights)
        # A tuned plan takes the place of the variant for the sizes that it was tuned at.
        likely = next(each for each in variants if all(estimate(size) < own.stop for size, own in each.limits.items()))
        return [
            _with_tuned_plan(part, tuned, target, each)
            if tuned and each is likely
            else lower_kernel(kernel, each.plan, target, weights, each.limits)
            for each in variants
        ]


@contextmanager
def naming(node: Node) -> Iterator[None]:
    """Names the node that cannot be lowered for open sizes."""
    try:
        yield
    except OpenSizeError as problem:
        raise OpenSizeError(f"{describe(node)}: {problem}") from None


def _within(limits: Limits) -> Expr:
    return build.all_of(build.index(extent) <= values[-1] for extent, values in limits.items())


def _call_or_inline(function: Function, arguments: tuple[Buffer, ...]) -> Block:
    """A call of the function. A driver is inlined instead, since it may have thousands of parameters."""
    if not function.is_driver:
        return (Call(function, arguments),)
    given = dict(zip(function.parameters, arguments, strict=True))
    return tuple(
        Call(each.function, tuple(given.get(own, own) for own in each.arguments)) if isinstance(each, Call) else each
        for each in function.body
    )


def _with_aliases(layer: Block, aliases: Mapping[Buffer, Buffer]) -> Block:
    """Passes each tensor that shares another's memory as that one, which keeps it alive for as long as both."""

    def redirected(statement: Statement) -> Block:
        if not isinstance(statement, Call):
            return (statement,)
        arguments = (aliases.get(each, each) if isinstance(each, Buffer) else each for each in statement.arguments)
        return (Call(statement.function, tuple(arguments)),)

    return visit.rewrite_statements(layer, redirected) if aliases else layer


def _timed(layers: Sequence[Block], laps: Buffer) -> list[Block]:
    """Adds a reading of the clock before the first layer and after each."""
    marks = [Service("lap", laps, (build.index(number),)) for number in range(laps.size)]
    return [(*marks[: number == 0], *layer, marks[number + 1]) for number, layer in enumerate(layers)]


def _interruptible(layers: Sequence[Block], record: Buffer) -> Block:
    """The layers in order, with a poll between them, so that Ctrl-C or a failed check skips the rest."""
    between = (Service("poll", record, ()), *branch(build.op("ne", record[0], 0), (Break(_EXIT),)))
    return tuple(statement for number, layer in enumerate(layers) for statement in (*between * bool(number), *layer))


def _with_tuned_plan(part: Part, tuned: Tuned, target: Target, default: Variant) -> LoweredKernel:
    """Falls back to the default plan, since a stored one that cannot be lowered must not stop a program."""
    kernel, note, limits, lowered = part.kernel, tuned.note, default.limits, None
    try:
        lowered = tuned.plan and lower_kernel(
            kernel, summed_accurately(tuned.plan, kernel), target, part.weights, limits
        )
    except ScheduleError as problem:
        note = f"its stored schedule is not used: {problem}"
    lowered = lowered or lower_kernel(kernel, default.plan, target, part.weights, limits)
    return replace(lowered, kernel=replace(lowered.kernel, notes=(note, *kernel.notes)), is_tuned=True)


def _reusing(kernel: FusedKernel, first: LoweredKernel) -> LoweredKernel:
    """The kernel as another user of the code of `first`."""
    noted = replace(kernel, notes=(f"it runs the code of {first.kernel.node.name!r}", *kernel.notes))
    return replace(first, kernel=noted)


def _check_translatable(graph: Graph, device: Device, translator: Translator) -> None:
    opaque = [node for node in graph.nodes.values() if isinstance(node.operator, OpaqueOperator)]
    kernels = [node.name for node in opaque if not isinstance(node.operator, LoopOperator)]
    if kernels or translator.name not in device.backends:
        lack = f"compiles no tile kernel, such as {kernels[0]!r}" if kernels else "compiles for the CPU alone"
        raise CompileError(f"the {translator.name} back end {lack}; use the llvm or the c back end")


def _with_default_plan(
    kernel: FusedKernel, target: Target, weights: Collection[Buffer], device: Device
) -> LoweredKernel:
    """Its staging buffers go into the nearest memory of the device that can hold them."""
    plan = default_plan(kernel, target, weights)
    attempts = (
        lower_kernel(kernel, plan.staged_in(mtype), target, weights) for mtype in (None, SHARED_MEMORY, "global")
    )
    return next(lowered for lowered in attempts if misfit(lowered, device) is None)


def default_plans(
    graph: Graph, target: Target, translator: Translator | None = None, tuned: Mapping[str, Tuned] | None = None
) -> dict[str, Plan]:
    """The plan that each kernel gets without a user's schedule, by the uid of the node that its loops belong to.

    Of a kernel with variants it is the tuned one, or else the last. Any plan is right for any size.
    """
    if reason := graph.why_specialised or graph.why_staged:
        raise ScheduleError(f"this graph has no one default schedule: {reason}")
    if translator is not None and not graph.is_static:
        raise ScheduleError(
            f"the {translator.name} back end's default schedules need sizes, and this graph has open ones"
        )
    kernels = lower_graph(graph, {}, target, translator=translator, tuned=tuned).kernels
    chosen = [*kernels, *(kernel for kernel in kernels if kernel.is_tuned)]
    return {uid: kernel.plan for kernel in chosen if (uid := kernel.kernel.node.uid) in graph.nodes}


def _call(name: str, body: Block, buffers: Sequence[Buffer]) -> Call | None:
    """Outlines the body as a function of the buffers that it uses, and returns a call of it. None if it is empty."""
    touched = visit.mentions(body)
    parameters = tuple(buffer for buffer in buffers if buffer in touched)
    return Call(Function(name, parameters, body), parameters) if body else None
