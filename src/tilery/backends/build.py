"""One graph of known sizes on its way to machine code."""

from collections.abc import Mapping
from pathlib import Path

from tilery import config
from tilery.backends.generator import Generator
from tilery.codegen import cache
from tilery.graph.graph import Graph
from tilery.ir.printer import program_text
from tilery.ir.statements import Program
from tilery.passes import pipeline
from tilery.schedule.plan import Plan
from tilery.schedule.program import lower_graph
from tilery.storage import write_whole
from tilery.target import Target


class Build:
    """Only the structured IR and the machine code are kept; the stages between are derived again on demand."""

    def __init__(self, graph: Graph, plans: Mapping[str, Plan], generator: Generator, target: Target) -> None:
        self.target, self._generator = target, generator
        self.lowered = lower_graph(graph, plans, target)
        if (folder := config.dump_folder()) is not None:
            self._dump(folder)
        self.artifact = cache.cached(f"{generator.name}\n{self.structured_text()}", target, self._compile)

    def structured_text(self) -> str:
        return program_text(self.lowered.program)

    def flat(self) -> Program:
        return pipeline.lower(self.lowered.program, self.target)

    def assembly(self) -> str:
        return self._generator.assembly(self._generator.source(self.flat(), self.target), self.target)

    def _compile(self) -> cache.Artifact:
        flat = self.flat()
        code = self._generator.object_code(self._generator.source(flat, self.target), self.target)
        return cache.Artifact(code, flat.shared_bytes, flat.worker_bytes)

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
