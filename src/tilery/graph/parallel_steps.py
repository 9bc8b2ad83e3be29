"""An opaque operator's work as data-parallel steps, which is the form that a GPU needs.

The steps run one after another, and the elements of each in any order. A buffer that is none of the operator's tensors
is scratch memory. A failed requirement keeps later steps from using the indices that it was about.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tilery.ir.compute.definition import Axis, Compute, axes_over
from tilery.ir.expressions import TRUE, Buffer, Expr, Size
from tilery.support.events import Failure


@dataclass(frozen=True, eq=False, kw_only=True)
class View(Buffer):
    """Another buffer's memory in another shape."""

    base: Buffer


def view(buffer: Buffer, *shape: Size) -> View:
    return View(buffer.name, buffer.dtype, shape, base=base_of(buffer))


def base_of(buffer: Buffer) -> Buffer:
    return buffer.base if isinstance(buffer, View) else buffer


@dataclass(frozen=True, eq=False)
class _Step:
    when: Expr = field(default=TRUE, kw_only=True)
    """A condition on the open sizes, without which it is skipped."""


@dataclass(frozen=True, eq=False)
class Fill(_Step):
    buffer: Buffer
    compute: Compute

    @staticmethod
    def of(buffer: Buffer, element: Callable[..., Expr], when: Expr = TRUE) -> "Fill":
        """`element` takes an index for each of the buffer's axes."""
        axes = axes_over(buffer.shape)
        return Fill(buffer, Compute.of(axes, element(*axes)), when=when)


@dataclass(frozen=True, eq=False)
class Put(_Step):
    """Writes a value at a row-major offset, for each element of the axes where the mask holds."""

    buffer: Buffer
    axes: Sequence[Axis]
    offset: Expr
    value: Expr
    mask: Expr = TRUE
    combine: str | None = None
    """The primitive that atomically joins it to what is there. Without one, equal offsets need equal values."""


class Rule(NamedTuple):
    condition: Expr
    failure: Failure
    values: Sequence[Expr]
    """Up to four integers for the message, counting an open size that it names."""


@dataclass(frozen=True, eq=False)
class Require(_Step):
    """Makes the call raise unless every element of the axes keeps every rule."""

    axes: Sequence[Axis]
    rules: Sequence[Rule]


@dataclass(frozen=True, eq=False)
class RunningTotal(_Step):
    """An inclusive scan of `term` along one axis, for each element of the others. `finish` gives what is written."""

    buffer: Buffer
    others: Sequence[Axis]
    along: Axis
    offset: Expr
    term: Expr
    combine: Callable[[Expr, Expr], Expr]
    finish: Callable[[Expr], Expr] = lambda total: total


@dataclass(frozen=True, eq=False)
class Launches(_Step):
    """Calls a function that launches tile kernels. It takes the tensors that it reads, then those that it writes."""

    launcher: Callable[..., None]
    read: Sequence[Buffer]
    written: Sequence[Buffer]
    is_trusted: bool = True
    """Whether the kernels are known to stay inside their tensors, and so need no bounds checks."""


ParallelStep: TypeAlias = Fill | Put | Require | RunningTotal | Launches
