"""The state of the Triton function that is being printed."""

import math
from collections.abc import Collection, Sequence

from tilery.codegen.triton.syntax import Code, Lines, Names, constant, infix, shape_text
from tilery.ir.compute.definition import Axis
from tilery.ir.expressions import Buffer, Var, static
from tilery.support.dtypes import BOOL, INT32
from tilery.support.errors import KernelError
from tilery.tile.gpu.barriers import Accesses
from tilery.tile.gpu.layout import MAX_TILE_ELEMENTS, held_shape, padded


class Function:
    def __init__(self, name: str, accesses: Accesses, *, is_synchronising: bool) -> None:
        self.lines = Lines(Names())
        self.name, self.accesses = self.lines.names.fresh(name), accesses
        self.is_synchronising = is_synchronising
        """Whether a block looks at what other blocks' atomics do, so that the order of memory matters between them."""
        self.contended: set[Buffer] = set()
        """The arrays that atomics update."""
        self.values: dict[Var | Buffer, Code] = {}
        """The name of each scalar, tile and array in scope."""
        self.arrays: set[Buffer] = set()
        self.zero_padded: set[Buffer] = set()
        """The tiles whose padding is known to be 0."""
        self.running: Code | None = None
        """Triton cannot return from a loop. Inside one that may end the block, this masks all accesses to memory."""
        self.formulas: list[str] = []
        """The functions that scans and atomics are given."""
        self.largest_tile = 0
        """In bytes."""
        self._lanes: dict[tuple[int, int, int], str] = {}

    def note_tile(self, shape: Sequence[int], element_bytes: int) -> None:
        if (elements := math.prod(held_shape(shape))) > MAX_TILE_ELEMENTS:
            raise KernelError(
                f"{self.name}: on a GPU a tile has at most {MAX_TILE_ELEMENTS:,} elements, counting each size as the "
                f"next power of two; {list(shape)} has {elements:,}"
            )
        self.largest_tile = max(self.largest_tile, elements * element_bytes)

    def lanes(self, axis: Axis, axes: Sequence[Axis]) -> Code:
        """The positions along one of a step's held axes."""
        if axis not in axes:
            return constant(0, INT32)
        key = size, place, rank = padded(axis.extent), axes.index(axis), len(axes)
        if key not in self._lanes:
            kind = {(0, 1): "lanes", (0, 2): "rows", (1, 2): "columns"}.get((place, rank), f"axis{place}_")
            self._lanes[key] = self.lines.names.fresh(f"{kind}{size}")
            self.lines.opening.append(f"{self._lanes[key]} = tl.arange(0, {size}){subscript([axis], axes)}")
        return Code(self._lanes[key], INT32, frozenset([axis]))

    def outside_padding(self, wanted: Collection[Var], axes: Sequence[Axis]) -> list[Code]:
        """A condition for each of the wanted axes that has padding."""
        short = [axis for axis in axes if axis in wanted and padded(axis.extent) != axis.extent]
        return [infix("<", self.lanes(axis, axes), constant(static(axis.extent), INT32), BOOL) for axis in short]

    def order_accesses(self, read: Collection[Buffer], written: Collection[Buffer] = ()) -> None:
        if self.accesses.conflict_with(read, written):
            self.barrier()
        self.accesses = self.accesses.after(read, written)

    def barrier(self) -> None:
        self.lines.add("tl.debug_barrier()")
        self.accesses = self.accesses.after_barrier()


def subscript(own: Collection[Axis], axes: Sequence[Axis]) -> str:
    """What gives a tensor over some of the axes a size of 1 on the others."""
    return f"[{', '.join(':' if axis in own else 'None' for axis in axes)}]" if 0 < len(own) < len(axes) else ""


def spread(code: Code, axes: Sequence[Axis]) -> Code:
    """The value broadcast over all the axes."""
    if code.axes.issuperset(axes):
        return code
    shape = shape_text(held_shape(axis.extent for axis in axes))
    is_constant = code.text.startswith("tl.full((), ") and code.text.count("(") == 2 + code.text.count("float(")
    text = code.text.replace("()", shape, 1) if is_constant else f"tl.broadcast_to({code.text}, {shape})"
    return Code(text, code.dtype, frozenset(axes))
