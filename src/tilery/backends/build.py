"""One graph of known sizes on its way to machine code."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from tilery import config
from tilery.backends.generator import Generator
from tilery.codegen import cache
from tilery.dtypes import as_dtype
from tilery.graph.graph import Graph
from tilery.graph.types import buffer_for
from tilery.ir.expressions import Buffer, static
from tilery.ir.printer import program_text
from tilery.ir.statements import Program
from tilery.passes import pipeline
from tilery.schedule.plan import Plan
from tilery.schedule.program import LoweredGraph, lower_graph
from tilery.storage import write_whole
from tilery.target import Target


class Build:
    """The cache is asked before anything is lowered, since lowering takes longer than the rest of a hit."""

    def __init__(self, graph: Graph, plans: Mapping[str, Plan], generator: Generator, target: Target) -> None:
        self.graph, self.target, self._plans, self._generator = graph, target, plans, generator
        if (folder := config.dump_folder()) is not None:
            self._dump(folder)
        self.artifact = cache.cached(self._description(), target, self._compile)
        self.inputs = [buffer_for(node.name, node.type) for node in graph.inputs_nodes]
        self.outputs = [buffer_for(node.name, node.type) for node in graph.results]
        self.constants = {
            buffer_for(node.name, node.type): node.array for node in graph.all_nodes if node.array is not None
        }
        self.derived = [
            Buffer("packed weights", as_dtype(dtype), tuple(shape)) for dtype, shape in self.artifact.derived
        ]
        fixed = [*self.constants, *self.derived]
        self.bound = [fixed[place] for place in self.artifact.bound]

    def _description(self) -> str:
        """All that the code depends on. Names and the constants' values are not among it."""
        graph, target = self.graph, self.target
        places = {node: place for place, node in enumerate(graph.all_nodes)}
        nodes = [
            (
                node.operator.name,
                node.operator.attrs,
                node.type.shape,
                node.type.dtype,
                self._plans.get(node.uid),
            )
            for node in graph.all_nodes
        ]
        groups = [graph.inputs_nodes, graph.results, *(node.sources for node in graph.all_nodes)]
        edges = [[places[node] for node in group] for group in groups]
        return repr((self._generator.name, nodes, edges, target.l1_bytes, target.l2_bytes, target.threads))

    @cached_property
    def lowered(self) -> LoweredGraph:
        return lower_graph(self.graph, self._plans, self.target)

    def structured_text(self) -> str:
        return program_text(self.lowered.program)

    def flat(self) -> Program:
        return pipeline.lower(self.lowered.program, self.target)

    def assembly(self) -> str:
        return self._generator.assembly(self._generator.source(self.flat(), self.target), self.target)

    def _compile(self) -> cache.Artifact:
        flat = self.flat()
        code = self._generator.object_code(self._generator.source(flat, self.target), self.target)
        lowered = self.lowered
        places = {buffer: place for place, buffer in enumerate([*lowered.constants, *lowered.derived])}
        derived = [(buffer.dtype.name, list(map(static, buffer.shape))) for buffer in lowered.derived]
        bound = [places[buffer] for buffer in lowered.bound]
        return cache.Artifact(code, flat.shared_bytes, flat.worker_bytes, derived, bound)

    def _dump(self, folder: Path) -> None:
        stages = list(pipeline.stages(self.lowered.program, self.target))
        source = self._generator.source(stages[-1][1], self.target)
        texts = {
            "graph.txt": str(self.lowered.graph),
            **{f"{name}.txt": program_text(program) for name, program in stages},
            f"source{self._generator.source_suffix}": source,
            "assembly.s": self._generator.assembly(source, self.target),
        }
        for number, (name, text) in enumerate(texts.items()):
            write_whole(folder / f"{self.lowered.graph.name}.{number:02}.{name}", f"{text}\n".encode())
