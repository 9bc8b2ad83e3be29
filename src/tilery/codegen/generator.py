"""The interface of a code generator, which prints flat IR as source text and compiles that to object files."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from tilery.codegen.passes import pipeline
from tilery.ir.statements import Program
from tilery.support import progress
from tilery.support.target import Target


class Generator(ABC):
    """The generated code defines `tilery_main`, and `tilery_prepare` and `tilery_measure` if the program has them:
    `void entry(void **buffers, void *scratch, void *workers)`.
    """

    name: str
    source_suffix: str
    is_portable = False
    """Whether it needs the IR spelled out in the operations that C has."""

    @property
    @abstractmethod
    def version(self) -> str:
        """Of the compiler behind it. Raises, saying what to install, if there is none."""

    @abstractmethod
    def sources(self, flat: Program, target: Target) -> list[str]:
        """The program as one or more compilation units."""

    @abstractmethod
    def object_file(self, source: str, target: Target) -> bytes: ...

    @abstractmethod
    def unit_assembly(self, source: str, target: Target) -> str: ...

    def object_files(self, sources: Sequence[str], target: Target) -> list[bytes]:
        """Between units, Ctrl-C stops it and another thread's `fork` goes ahead."""
        return [self.object_file(source, target) for source in progress.steps(sources, "machine code")]

    def assembly(self, sources: Sequence[str], target: Target) -> str:
        return "".join(self.unit_assembly(source, target) for source in sources)

    def usable(self, target: Target) -> Target:
        """The target to lower for: it has only the special instructions that this generator can select."""
        return target.without_bfloat16() if self.is_portable else target

    def stages(self, program: Program, target: Target) -> Iterator[tuple[str, Program]]:
        return pipeline.stages(program, target, portable=self.is_portable)

    def flat(self, program: Program, target: Target) -> Program:
        return pipeline.lower(program, target, portable=self.is_portable)
