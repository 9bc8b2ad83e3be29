"""Divides a graph into kernels, and finds those that constant folding can run ahead of any call."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tilery.graph.expansion import Machine, expanded
from tilery.graph.fused_kernel import FusedKernel
from tilery.graph.fusion import fuse
from tilery.graph.graph import Graph
from tilery.graph.node import SOURCE, Node, is_tuple
from tilery.graph.operator import make_operator
from tilery.graph.types import buffer_for
from tilery.ir.expressions import Buffer
from tilery.schedule.lowering.identity import identity
from tilery.schedule.lowering.in_place import updates_of, with_updates_in_place
from tilery.schedule.plan import Plan
from tilery.support.errors import ScheduleError
from tilery.support.forks import cached_property


@dataclass(frozen=True)
class Part:
    """A kernel of a partition, with what is known of it before it is scheduled."""

    kernel: FusedKernel
    weights: frozenset[Buffer]
    """The tensors that it reads which are constant, and so can be packed once."""
    folds: bool
    """Whether it reads only constants, and so is folded: run once, when the module is loaded."""

    @property
    def is_opaque(self) -> bool:
        return self.kernel.node.operator.is_opaque

    @property
    def is_tunable(self) -> bool:
        """The tuner's workers rebuild a kernel from its operators' names, and know only Tilery's own."""
        kernel = self.kernel
        is_known = not any(
            node.operator.is_user_defined for node in (kernel.node, *kernel.producers, *kernel.consumers)
        )
        return is_known and not self.is_opaque and not self.folds and kernel.output.elements != 0

    @cached_property
    def key(self) -> str:
        """A structural hash: equal for parts that compute the same, in any graph and any process."""
        return hashlib.sha256(repr(identity(self.kernel, self.weights)).encode()).hexdigest()


class Partition:
    """A graph after expansion and fusion: a buffer for each tensor, and the kernels."""

    def __init__(
        self,
        graph: Graph,
        plans: Mapping[str, Plan],
        *,
        folds_planned: bool = True,
        given: Sequence[Buffer] = (),
        weights: Collection[Buffer] = (),
        machine: Machine = None,
    ) -> None:
        """A loop's body is `given` the buffers of its inputs, and those among `weights` are constant."""
        _check_schedulable(graph, plans)
        steps = expanded(graph, plans, machine)
        self.graph = graph = _with_distinct_outputs(steps)
        self.copies = graph.nodes.keys() - steps.nodes.keys()
        """The uids of the nodes that only give an output memory of its own."""
        self.tensors = {node: buffer_for(node.name, node.type) for node in graph.all_nodes if not is_tuple(node)}
        self.tensors |= zip(graph.inputs_nodes, given, strict=False)
        self.outputs = [self.tensors[node] for node in graph.results]
        self.constants = {self.tensors[node]: node.array for node in graph.all_nodes if node.array is not None}
        self.parts: list[Part] = []
        """In execution order."""
        self.aliases: dict[Buffer, Buffer] = {}
        """For each tensor that has no memory of its own, the one whose memory it shares."""
        fixed, outputs = {*self.constants, *weights}, set(self.outputs)
        kernels = fuse(graph, self.tensors, {uid: plan.fusion for uid, plan in plans.items()})
        for kernel in with_updates_in_place(kernels, self.tensors):
            if (place := kernel.node.operator.aliased_operand) is not None:
                source = self.tensors[kernel.node.sources[place]]
                self.aliases[kernel.output] = self.aliases.get(source, source)
            folds = (
                not kernel.node.operator.is_opaque
                and kernel.output not in outputs
                and not kernel.is_open
                and kernel.output.size > 0
                and fixed.issuperset(kernel.tensors)
                and (folds_planned or kernel.node.uid not in plans)
            )
            self.parts.append(Part(kernel, frozenset(() if folds else fixed.intersection(kernel.tensors)), folds))
            if folds:
                fixed.add(kernel.output)


def _check_schedulable(graph: Graph, plans: Mapping[str, Plan]) -> None:
    for uid, node in graph.nodes.items():
        if is_tuple(node) and uid in plans and plans[uid].directives:
            raise ScheduleError(f"{node.name!r} has a loop nest for each of its outputs, and takes no directives")


def _with_distinct_outputs(graph: Graph) -> Graph:
    """Inserts a copy for each output that is also an input, a constant, a state's update or an earlier output.

    The caller passes a separate array for each output, and some kernel must write it. An input that is assigned to
    another is copied too, since it may be overwritten first.
    """
    results: list[Node] = []
    seen = {node for assignment in graph.assignments for node in updates_of(assignment)}
    for node in graph.results:
        shared = node.operator is SOURCE or node in seen
        seen.add(node)
        results.append(_copied(node) if shared else node)
    assignments = [
        Node(node.operator, [state, _copied(value)], node.name) if _may_be_an_input(value) else node
        for node in graph.assignments
        for state, value in [node.sources]
    ]
    if (results, assignments) == (graph.results, graph.assignments):
        return graph
    return Graph(graph.name, graph.inputs_nodes, results, assignments=assignments)


def _may_be_an_input(node: Node) -> bool:
    return node.is_input or node.operator.aliased_operand is not None


def _copied(node: Node) -> Node:
    return Node(make_operator("reshape", {"shape": node.type.shape}), [node], node.name)
