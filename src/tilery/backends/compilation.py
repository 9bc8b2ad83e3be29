"""Connects a graph to the compile driver."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

from tilery.backends.size_options import SizeOptions
from tilery.codegen.cache import Artifact
from tilery.codegen.driver import Compilation
from tilery.codegen.export.interface import Bundle
from tilery.codegen.loader.image import Signature
from tilery.codegen.loader.parameters import Parameter
from tilery.graph.graph import Graph
from tilery.graph.node import Node
from tilery.graph.sizes import formula_text
from tilery.graph.types import buffer_for
from tilery.ir.expressions import Buffer, static, symbols_in
from tilery.ir.statements import Program
from tilery.schedule.lowering.capacity import check_capacity
from tilery.schedule.lowering.graph import LoweredGraph, lower_graph
from tilery.schedule.lowering.translation import Translator
from tilery.schedule.plan import Plan, Tuned
from tilery.support import progress
from tilery.support.dtypes import INT64, as_dtype
from tilery.support.forks import cached_property

_NODES_FOR_PROGRESS_BAR = 40
"""From this many nodes, compiling takes a second or more."""


@dataclass(frozen=True)
class GraphCompilation(Compilation):
    """A graph on its way to machine code, with the schedules and the options that decide that code."""

    graph: Graph
    plans: Mapping[str, Plan] = field(default_factory=dict)
    """The user's schedules, by the uid of the node."""
    translator: Translator | None = None
    tuned: Mapping[str, Tuned] = field(default_factory=dict)
    """The tuner's schedules, by `Part.key`."""
    is_profiled: bool = False
    sizes: SizeOptions = field(default_factory=SizeOptions)

    @property
    def name(self) -> str:
        return self.graph.name

    @cached_property
    def lowered(self) -> LoweredGraph:
        with self.sizes.applied_to(self.graph):
            lowered = lower_graph(
                self.graph,
                self.plans,
                self.generator.usable(self.target),
                self.device,
                is_traced=self.is_traced,
                is_profiled=self.is_profiled,
                translator=self.translator,
                tuned=self.tuned,
            )
        for kernel in lowered.kernels:
            check_capacity(kernel, self.device)
        return lowered

    def structured(self) -> Program:
        return self.lowered.program

    def signature(self) -> Signature:
        graph = self.graph
        state = graph.state
        inputs = [replace(parameter_of(node), is_state=place in state) for place, node in enumerate(graph.inputs_nodes)]
        outputs = list(map(parameter_of, graph.results))
        if self.is_profiled:
            outputs.append(Parameter("laps", INT64, (self.lowered.outputs[-1].size,)))
        constants = [node.array for node in graph.all_nodes if node.array is not None]
        return Signature(inputs, outputs, constants, symbols=graph.symbols)

    def metadata(self) -> Artifact:
        lowered = self.lowered
        places = {buffer: place for place, buffer in enumerate([*lowered.constants, *lowered.derived])}
        derived = [
            (
                step.result.dtype.name,
                list(map(static, step.result.shape)),
                step.recipe,
                [places[each] for each in step.needs],
            )
            for step in lowered.steps
        ]
        conditions = [
            (node, formula_text(condition), [symbol.name for symbol in symbols_in(condition)])
            for condition, node in lowered.conditions.items()
        ]
        bound = [places[each] for each in lowered.bound]
        return Artifact((), derived=derived, bound=bound, failures=lowered.failures, conditions=conditions)

    def front_end_texts(self) -> dict[str, str]:
        return {"graph.txt": str(self.lowered.graph)}

    def cache_key(self) -> str | None:
        """The structure, the schedules and the machine. Names and the constants' values do not change the code."""
        graph, target, translator = self.graph, self.target, self.translator
        if any(node.operator.is_user_defined for node in graph.nodes.values()):
            return None  # a user's operator or tile kernel may have been edited, which only the generated code shows
        plans = [self.plans.get(uid) for uid in graph.nodes]
        tuned = sorted((key, each.plan) for key, each in self.tuned.items() if each.plan)
        machine = (target.l1_bytes, target.l2_bytes, target.threads, self.device, self.is_traced, self.is_profiled)
        # The conditions on open sizes name nodes.
        sizes = graph.symbols and (self.sizes, graph.is_model, [node.given_name for node in graph.all_nodes])
        return repr(
            (translator and (translator.name, translator.version), structure(graph), plans, tuned, machine, sizes)
        )

    def showing_progress(self) -> AbstractContextManager[object]:
        return (
            progress.shown(f"compiling {self.name}")
            if len(self.graph.nodes) >= _NODES_FOR_PROGRESS_BAR
            else nullcontext()
        )

    def bundle(self) -> Bundle:
        """The compiled code with its parameters and constants, as export needs them."""
        graph, artifact = self.graph, self.image.artifact
        inputs, outputs = (
            [buffer_for(node.name, node.type) for node in nodes] for nodes in (graph.inputs_nodes, graph.results)
        )
        constants = {buffer_for(node.name, node.type): node.array for node in graph.all_nodes if node.array is not None}
        derived = [Buffer("packed weights", as_dtype(dtype), tuple(shape)) for dtype, shape, *_ in artifact.derived]
        bound = [[*constants, *derived][place] for place in artifact.bound]
        return Bundle(
            graph.name, self.target, artifact, inputs, outputs, bound, constants, derived, graph.symbols, graph.state
        )


def structure(graph: Graph) -> str:
    """A text of the operators, their types and their edges. It leaves out names, uids and the constants' values."""
    places = {node: place for place, node in enumerate(graph.all_nodes)}
    nodes = [(node.operator.name, node.operator.attrs, node.type.shape, node.type.dtype) for node in graph.all_nodes]
    groups = [graph.inputs_nodes, graph.results, *(node.sources for node in graph.all_nodes)]
    return repr((nodes, [[places[node] for node in group] for group in groups]))


def parameter_of(node: Node) -> Parameter:
    buffer = buffer_for(node.name, node.type)
    if buffer.is_open:
        return Parameter(buffer.name, buffer.dtype, form="any shape")
    return Parameter(buffer.name, buffer.dtype, tuple(map(static, buffer.shape)))
