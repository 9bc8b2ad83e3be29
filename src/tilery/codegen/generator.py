"""How flat IR becomes machine code."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from tilery.ir.statements import Program
from tilery.passes import pipeline
from tilery.target import Target


class Generator(ABC):
    """Its code defines `tilery_main`, and `tilery_prepare` if the program has one:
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
    def source(self, flat: Program, target: Target) -> str: ...

    @abstractmethod
    def object_code(self, source: str, target: Target) -> bytes: ...

    @abstractmethod
    def assembly(self, source: str, target: Target) -> str: ...

    def stages(self, program: Program, target: Target) -> Iterator[tuple[str, Program]]:
        return pipeline.stages(program, target, portable=self.is_portable)

    def flat(self, program: Program, target: Target) -> Program:
        *_, (_, flat) = self.stages(program, target)
        return flat
