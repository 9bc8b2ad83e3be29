"""Runs an operator that has no form for a GPU on the host, as a graph of its own."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tilery.backends import llvm
from tilery.graph.builder import isolated, tensor
from tilery.graph.expansion import copy_of
from tilery.graph.graph import Graph
from tilery.graph.host_operators import symbols_of
from tilery.graph.node import Node, is_tuple
from tilery.graph.sizes import OpenSize
from tilery.graph.tuples import GetTupleElement
from tilery.graph.types import members_of
from tilery.support.dtypes import Array

HostFunction = Callable[[Sequence[Array], Mapping[str, int]], Sequence[Array]]
"""Takes a node's operands and the symbols' values, and gives all its outputs."""


def compiled_for_host(node: Node) -> HostFunction:
    symbols = list(dict.fromkeys(symbol for each in (node, *node.sources) for symbol in symbols_of(each)))
    with isolated():
        inputs = [tensor(source.type) for source in node.sources]
        carriers = [tensor((OpenSize.of(symbol), 0), "bool") for symbol in symbols]
        result = copy_of(node, inputs)
        count = len(members_of(node.type))
        results = (
            [Node(GetTupleElement(place), [result], None) for place in range(count)] if is_tuple(node) else [result]
        )
    module = llvm.Backend(Graph(node.operator.name, [*carriers, *inputs], results)).get_compiler().compile()

    def run(operands: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[Array]:
        found = module(*(np.empty((sizes[symbol.name], 0), bool) for symbol in symbols), *operands)
        return found if isinstance(found, tuple) else (found,)

    return run
