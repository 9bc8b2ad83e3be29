"""Extracts one fused kernel from its graph, as a small graph that a worker process can compile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilery.backends.compilation import parameter_of
from tilery.backends.validation import random_inputs
from tilery.graph.graph import Graph
from tilery.graph.node import SOURCE, Node
from tilery.graph.reader import graph_from_text
from tilery.schedule.lowering.partition import Part, Partition
from tilery.support.dtypes import Array

_MAX_KEPT_ELEMENTS = 256
"""A larger constant gets random values. Small ones, such as exponents and divisors, can affect the code."""


@dataclass(frozen=True)
class ExtractedKernel:
    """A kernel as text, so that it can be pickled and hashed. `key` is the hash of what it computes."""

    key: str
    text: str
    """A graph file, whose `const` inputs stand for weights."""
    is_model: bool
    has_words: bool = False

    @staticmethod
    def of(part: Part, partition: Partition, *, is_model: bool) -> ExtractedKernel:
        kernel = part.kernel
        inside = sorted({kernel.node, *kernel.producers, *kernel.consumers}, key=lambda node: node.serial)
        copies: dict[Node, Node] = {}
        for node in inside:
            for source in (each for each in node.sources if each not in copies):
                is_kept = source.array is not None and source.array.size <= _MAX_KEPT_ELEMENTS
                is_weight = partition.tensors[source] in part.weights
                array = source.array if is_kept else None
                copies[source] = Node(SOURCE, declared=source.type, array=array, const=is_weight)
            copies[node] = Node(node.operator, [copies[source] for source in node.sources])
        inputs = [node for node in copies.values() if node.is_input]
        text = Graph("kernel", inputs, [copies[inside[-1]]]).dumps()
        return ExtractedKernel(part.key, text, is_model, bool(kernel.node.operator.attrs.get("words")))

    def graph(self, *, positive: bool = False) -> Graph:
        """The kernel as a graph, with random weights."""
        graph = graph_from_text(self.text)
        weights = [node for node in graph.inputs_nodes if node.const]
        for node, array in zip(weights, self.random(weights, seed=1, positive=positive), strict=True):
            node.array = array
        return Graph(graph.name, [node for node in graph.inputs_nodes if not node.const], graph.results)

    def random(self, nodes: Sequence[Node], *, seed: int, positive: bool) -> list[Array]:
        """Random values for these nodes."""
        arrays = random_inputs(list(map(parameter_of, nodes)), seed, for_model=self.is_model or positive)
        if self.has_words:  # a float32 may be a pair of bfloat16, and both must be of moderate size
            for words in (array.view(np.uint32) for array in arrays if array.dtype == np.float32):
                words[...] = words & 0xFFFF0000 | np.roll(words, 1) >> 16
        return [np.abs(array, out=array) for array in arrays] if positive else arrays
