"""Writes the Python function that stands for an ATen graph: it calls the compiled parts, and torch between them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from tilery.interop.aten.metadata import Order, fake_of, inverse, is_dense, memory_order, symbols_in
from tilery.interop.aten.partitioning import Kind, Partition
from tilery.interop.aten.parts import Part, PartOptions, PartSource
from tilery.interop.aten.translation import known_at_compile_time


@dataclass(frozen=True)
class Roles:
    """What AOTAutograd says of a graph's inputs and outputs."""

    weights: frozenset[int] = frozenset()
    """The positions of the parameters and buffers that may be packed."""
    first_saved: int | None = None
    """From this position on, the outputs go only to the backward graph, and so may have any layout."""
    is_backward: bool = False


def program_of(module: GraphModule, partition: Partition, roles: Roles, options: PartOptions) -> Callable[..., Any]:
    return _Writer(module, partition, roles, options).function()


def _in_order(tensor: Any, order: Order) -> Any:
    """A saved tensor in the layout that it was traced with, on which torch's views depend. It may be None."""
    return None if tensor is None else tensor.permute(order).contiguous().permute(inverse(order))


class _Writer:
    def __init__(self, module: GraphModule, partition: Partition, roles: Roles, options: PartOptions) -> None:
        self._module, self._partition, self._roles, self._options = module, partition, roles, options
        self._graph = Graph()
        self._copies: dict[Node, Node] = {}
        self._inputs: dict[Node, Node] = {}
        """The arguments as they come, which parts take in any layout."""
        self._output = module.graph.output_node()
        self._placeholders = module.graph.find_nodes(op="placeholder")

    def function(self) -> Callable[..., Any]:
        partition = self._partition
        self._copies = {node: self._graph.placeholder(node.name) for node in self._placeholders}
        self._inputs = dict(self._copies)
        for node in self._placeholders if self._roles.is_backward else ():
            fake = fake_of(node)
            is_strided = isinstance(fake, torch.Tensor) and fake.layout == torch.strided
            if is_strided and self._is_read_by_torch(node) and is_dense(fake):
                self._copies[node] = self._call(_in_order, self._copies[node], memory_order(fake))
        for stage in range(max(partition.stages.values(), default=0) + 1):
            nodes = [node for node in partition.nodes if partition.stages[node] == stage]
            for node in nodes:
                if partition.kinds[node] is Kind.TORCH:
                    self._copy_of(node)
            if compiled := [node for node in nodes if partition.kinds[node] is Kind.COMPILED]:
                self._call_part(compiled)
        self._graph.output(map_arg(self._output.args[0], self._copy_of))
        forward: Callable[..., Any] = GraphModule(self._module, self._graph).forward
        return forward

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Node:
        return self._graph.call_function(function, arguments)

    def _copy_of(self, node: Node) -> Node:
        """Views and numbers are written where they are first needed."""
        if node not in self._copies:
            assert self._partition.kinds[node] is not Kind.COMPILED
            self._copies[node] = self._graph.node_copy(node, self._copy_of)
        return self._copies[node]

    def _is_read_by_torch(self, node: Node) -> bool:
        return any(map(self._partition.runs_in_torch, node.users))

    def _call_part(self, compiled: list[Node]) -> None:
        partition, own = self._partition, set(compiled)
        inputs: set[Node] = set()
        for node in reversed(partition.nodes):
            for source in node.all_input_nodes if node in own else ():
                if partition.kinds[source] is Kind.VIEW:
                    own.add(source)
                elif source not in own and known_at_compile_time(fake_of(source)) is None:
                    inputs.add(source)
        nodes, operands = ([node for node in partition.nodes if node in group] for group in (own, inputs))
        outputs = [node for node in compiled if isinstance(fake_of(node), torch.Tensor) and self._is_needed(node, own)]
        symbols = symbols_in([fake_of(each) for node in nodes for each in (node, *node.all_input_nodes)])
        weights = {self._placeholders[place] for place in self._roles.weights}
        weights = {node for node in weights if not symbols_in(fake_of(node))}
        part = Part(
            PartSource(
                nodes, operands, outputs, symbols, partition.hints,
                weights=[place for place, node in enumerate(operands) if node in weights],
                free_outputs={node for node in outputs if self._is_only_saved(node)},
                options=self._options,
            )
        )  # fmt: skip
        given = [self._inputs.get(node) or self._copy_of(node) for node in operands]
        results = self._call(part.function(), tuple(given), tuple(map(self._symbol, symbols)))
        self._copies |= {node: self._call(operator.getitem, results, place) for place, node in enumerate(outputs)}

    def _is_needed(self, node: Node, part: set[Node]) -> bool:
        """Whether anything outside its part reads it, directly or through views."""
        partition = self._partition
        for user in node.users:
            kind = partition.kinds.get(user)
            if kind is None or partition.runs_in_torch(user):
                return True
            if (kind is Kind.COMPILED and user not in part) or (kind is Kind.VIEW and self._is_needed(user, part)):
                return True
        return False

    def _is_only_saved(self, node: Node) -> bool:
        returned = self._output.args[0][: self._roles.first_saved]
        return self._roles.first_saved is not None and node not in returned and not self._is_read_by_torch(node)

    def _symbol(self, name: str) -> Node:
        source, axis = self._partition.symbol_sources[name]
        return self._copy_of(source) if axis is None else self._graph.call_method("size", (self._copy_of(source), axis))
