"""The LLVM back end, which needs no system compiler."""

from tilery.backends import backend
from tilery.backends.generator import Generator
from tilery.codegen.llvm import emit, machine

__all__ = ["Backend"]


class Backend(backend.Backend):
    @property
    def generator(self) -> Generator:
        return Generator("llvm", ".ll", emit.module_text, machine.object_code, machine.assembly)
