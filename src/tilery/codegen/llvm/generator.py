"""The generator that needs no system compiler."""

from tilery.codegen.generator import Generator
from tilery.codegen.llvm import emit, machine
from tilery.ir.statements import Program
from tilery.target import Target


class LlvmGenerator(Generator):
    name, source_suffix, version = "llvm", ".ll", machine.LLVM_VERSION

    def source(self, flat: Program, target: Target) -> str:
        return emit.module_text(flat, target)

    def object_code(self, source: str, target: Target) -> bytes:
        return machine.object_code(source, target)

    def assembly(self, source: str, target: Target) -> str:
        return machine.assembly(source, target)


LLVM = LlvmGenerator()
