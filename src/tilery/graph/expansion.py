"""Decomposes operators into simpler nodes before fusion.

Before:  y = einsum("ij,jk,kl->il", a, b, c)
After:   t = einsum("ij,jk->ik", a, b);  y = einsum("ik,kl->il", t, c)

Before:  low, high = min_max(x), defined by two Computes
After:   low = min_max(x, only output=0);  high = min_max(x, only output=1)
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Literal

from tilery.graph.builder import Value, constant, isolated
from tilery.graph.graph import Graph
from tilery.graph.host_operators import HostOperator
from tilery.graph.node import Node, is_tuple, values_of
from tilery.graph.operator import OnlyOutput, Operator
from tilery.graph.tuples import GetTupleElement
from tilery.graph.types import Tensor, members_of
from tilery.support.keywords import formerly
from tilery.support.target import Target

Outputs = Value | tuple[Value, ...]
Machine = Target | Literal["gpu"] | None
"""What to expand for. None is any CPU, with no instructions of its own."""


class ExpandingOperator(Operator, ABC):
    """An operator that runs faster as several kernels than as one loop nest. It is one node in graphs and files.

    Its own definition is compiled where a user schedules the node, or where `steps` returns None.
    """

    def may_expand(self, operands: Sequence[Node]) -> bool:
        """A quick test, which spares most graphs from being copied."""
        return True

    @abstractmethod
    def steps(self, *operands: Value) -> Outputs | None:
        """Builds the same outputs from other operators, or returns None if one nest is best.

        It must neither add, drop nor look into a constant. Compiled code is cached by the given graph's structure, and
        takes that graph's constants.
        """

    def cpu_steps(self, target: Target, *operands: Value) -> Outputs | None:
        return self.steps(*operands)

    def gpu_steps(self, *operands: Value) -> Outputs | None:
        return self.steps(*operands)

    @formerly(inputs="tensors")
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.forward_types([Tensor(tensor).type for tensor in inputs])
        with isolated():
            outputs = self.steps(*map(constant, inputs))
        return super().forward(inputs) if outputs is None else values_of(_as_tuple(outputs))


def expanded(graph: Graph, kept: Collection[str] = (), machine: Machine = None) -> Graph:
    """The graph with each ExpandingOperator replaced by its steps, unless its uid is in `kept`.

    Afterwards only opaque operators have several outputs. The nodes that remain keep their uids.
    """
    if any(map(_may_expand, graph.nodes.values())):
        given, graph = graph, _decomposed(graph, partial(_steps, kept, machine))
        assert _constants(graph) == _constants(given), "an expansion has changed the constants"
    if any(map(_is_separable, graph.nodes.values())):
        graph = _decomposed(graph, _separate_outputs)
    return graph


def _constants(graph: Graph) -> list[str]:
    return [node.uid for node in graph.all_nodes if node.array is not None]


def _decomposed(graph: Graph, decompose: Callable[[Node, list[Value]], Outputs | None]) -> Graph:
    """`decompose` takes a node and its new operands, and returns its new outputs, or None to keep it."""
    new: dict[Node, Value] = {}
    tuples: dict[Node, tuple[Value, ...]] = {}
    with isolated():
        for node in graph.all_nodes:
            if isinstance(node.operator, GetTupleElement) and node.sources[0] in tuples:
                new[node] = tuples[node.sources[0]][node.operator.index]
                continue
            sources = [new[source] for source in node.sources]
            outputs = decompose(node, sources)
            if isinstance(outputs, tuple):
                tuples[node] = outputs
            else:
                new[node] = copy_of(node, sources) if outputs is None else outputs
    return graph.rebuilt(dict(new.items()))


def copy_of(node: Node, sources: Sequence[Node]) -> Value:
    """A copy with the same uid. It gets a new serial, so that it still sorts after its operands."""
    value = Value.typed(node.operator, sources, None, node.type)
    vars(value).update(vars(node), sources=value.sources, serial=value.serial)
    return value


def _may_expand(node: Node) -> bool:
    return isinstance(node.operator, ExpandingOperator) and node.operator.may_expand(node.sources)


def _steps(kept: Collection[str], machine: Machine, node: Node, operands: list[Value]) -> Outputs | None:
    if not isinstance(operator := node.operator, ExpandingOperator) or node.uid in kept:
        return None
    if isinstance(machine, Target):
        outputs = operator.cpu_steps(machine, *operands)
    else:
        outputs = operator.gpu_steps(*operands) if machine == "gpu" else operator.steps(*operands)
    if outputs is None:
        return None
    # Every step takes the node's name, for `explain` and profiles.
    pending: list[Node] = list(_as_tuple(outputs))
    seen: set[Node] = set()
    newest = max((operand.serial for operand in operands), default=-1)  # steps may also read what the operands read
    while pending:
        if (step := pending.pop()) not in seen and step.serial > newest:
            seen.add(step)
            step.name = node.name
            pending += step.sources
    return outputs


def _is_separable(node: Node) -> bool:
    return is_tuple(node) and not node.operator.is_opaque and not isinstance(node.operator, HostOperator)


def _separate_outputs(node: Node, operands: list[Value]) -> Outputs | None:
    """Makes each output a node of its own, so that it is fused, folded, tuned or dropped by itself."""
    if not _is_separable(node):
        return None
    outputs = []
    for index, (uid, type_) in enumerate(zip(node.outputs, members_of(node.type), strict=True)):
        outputs.append(Value.typed(OnlyOutput(node.operator, index), operands, f"{node.name}.{index}", type_))
        outputs[-1].uid = uid
    return tuple(outputs)


def _as_tuple(outputs: Outputs) -> tuple[Value, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
