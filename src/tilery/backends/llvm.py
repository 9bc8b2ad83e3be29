"""The LLVM back end, which needs no system compiler."""

from tilery.backends import backend
from tilery.codegen.llvm.generator import LLVM

__all__ = ["Backend"]


class Backend(backend.Backend):
    generator = LLVM
