"""The C back end, which builds readable C11 with the system's compiler."""

from tilery.backends import backend
from tilery.codegen.c.generator import C

__all__ = ["Backend"]


class Backend(backend.Backend):
    generator = C
