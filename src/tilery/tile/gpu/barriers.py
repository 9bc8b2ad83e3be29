"""Orders a block's accesses to global memory.

A kernel's steps happen one after another, but a block's threads do not wait for each other, and which thread holds an
element may differ from step to step. So a barrier goes between two accesses of one array unless both only read it.
"""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace

from tilery.ir.expressions import Buffer
from tilery.tile.program.analysis import buffers_read
from tilery.tile.program.steps import Body, Write, walk


@dataclass(frozen=True)
class Accesses:
    """What a block may have read and written since its last barrier."""

    changing: Collection[Buffer]
    """The arrays whose contents may change. Reads of the others need no order."""
    may_overlap: bool
    read: frozenset[Hashable] = frozenset()
    written: frozenset[Hashable] = frozenset()

    def _classes(self, arrays: Collection[Buffer]) -> frozenset[Hashable]:
        return frozenset(None if self.may_overlap else each for each in arrays if each in self.changing)

    def conflict_with(self, read: Collection[Buffer], written: Collection[Buffer]) -> bool:
        return bool(self.written & self._classes([*read, *written]) or self.read & self._classes(written))

    def after(self, read: Collection[Buffer], written: Collection[Buffer]) -> "Accesses":
        return replace(self, read=self.read | self._classes(read), written=self.written | self._classes(written))

    def after_barrier(self) -> "Accesses":
        return Accesses(self.changing, self.may_overlap)

    def after_any_of(self, body: Body) -> "Accesses":
        """At the start of a loop's body, which may follow an earlier iteration."""
        steps = list(walk(body))
        read = {buffer for step in steps for buffer in buffers_read(step)}
        return self.after(read, [step.buffer for step in steps if isinstance(step, Write)])

    def __or__(self, other: "Accesses") -> "Accesses":
        return replace(self, read=self.read | other.read, written=self.written | other.written)
