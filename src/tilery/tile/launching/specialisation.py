"""Specialises a kernel: records its tile program for one set of dtypes and constants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Literal

from tilery.codegen.device import Device
from tilery.codegen.loader.image import Signature
from tilery.codegen.loader.parameters import Parameter
from tilery.ir import build
from tilery.ir.expressions import SHARED, Buffer, Var
from tilery.support.dtypes import FLOAT64, INDEX, INT64, MAX_ELEMENTS
from tilery.support.events import ERRORS
from tilery.support.forks import cached_property
from tilery.tile.frontend.captures import Captures
from tilery.tile.frontend.recorder import Recorder
from tilery.tile.frontend.statements import record_launch
from tilery.tile.language.function import TileFunction
from tilery.tile.language.values import GlobalAddress, PlainValue
from tilery.tile.launching.arguments import Arguments
from tilery.tile.program.analysis import buffers_read
from tilery.tile.program.capacity import Peak, check_fit, peaks
from tilery.tile.program.steps import MAX_BLOCKS, Check


class Specialisation:
    """A kernel's tile program, and how a launch's arguments map to its parameters.

    Arguments are identified by `place`, the position of their parameter. `order` lists them as the compiled code takes
    them: the numbers, the arrays that it only reads, and those that it writes.
    """

    def __init__(
        self,
        kernel: TileFunction,
        arguments: Arguments,
        *,
        may_overlap: bool,
        only_checks: bool = False,
    ) -> None:
        self.name, self.captures = kernel.python.__name__, Captures()
        self.may_overlap, self._names, self._only_checks = may_overlap, arguments.names, only_checks
        self.without_axes = arguments.without_axes
        self._grid = Var("blocks", low=1, high=MAX_BLOCKS)
        self.numbers = {place: _variable_for(arguments, place) for place in arguments.numbers}
        self._record(kernel, arguments)
        if not may_overlap and any(write.atomic for write in self.program.writes):
            self.may_overlap = True  # what other threads change must be read anew, as if it overlapped
            self._record(kernel, arguments)
        self.order = [*self.numbers, *(place for place in self._arrays if place not in self.written), *self.written]
        self.pick: Callable[[Sequence[Any]], Any] = (
            itemgetter(-1, *self.order) if self.order else lambda given: (given[-1],)
        )
        """Picks the compiled code's arguments from a tuple of the launch's arguments and then its number of blocks."""

    def _record(self, kernel: TileFunction, arguments: Arguments) -> None:
        space = SHARED if self.may_overlap else "global"
        self._arrays = {
            place: Buffer(kernel.parameters[place], arguments.dtype(place), (MAX_ELEMENTS,), space)
            for place in arguments.arrays
        }
        self.sizes = {array: Var(f"{array.name}_size", low=0, high=MAX_ELEMENTS) for array in self._arrays.values()}
        values = dict(arguments.constants)
        values |= {
            place: GlobalAddress(buffer, build.index(0), self.sizes[buffer]) for place, buffer in self._arrays.items()
        }
        values |= {
            place: PlainValue(each if each.dtype is INDEX else build.cast(each, arguments.dtype(place)), is_weak=True)
            for place, each in self.numbers.items()
        }
        parameters: list[Buffer | Var] = [
            self._grid,
            *self._arrays.values(),
            *self.sizes.values(),
            *self.numbers.values(),
        ]
        recorder = Recorder(parameters, [], only_checks=self._only_checks)
        grid, given = arguments.for_kernel(values, self._grid)
        self.control_tree = record_launch(kernel, self._grid, grid, given, recorder, self.captures)
        self.program, self.is_complete = recorder.finish(), not recorder.skipped
        is_kept = [issubclass(ERRORS[failure[0]], kernel.checked_errors) for failure in self.program.failures]
        if not all(is_kept):
            self.program = self.program.rewritten(
                lambda step: None if isinstance(step, Check) and not is_kept[step.failure] else step
            )
        changed = {write.buffer for write in self.program.writes}
        self.written = [place for place, buffer in self._arrays.items() if buffer in changed]

    @cached_property
    def read(self) -> list[int]:
        """The places of the arrays that it loads from or updates atomically."""
        buffers = {write.buffer for write in self.program.writes if write.atomic}
        buffers.update(*map(buffers_read, self.program.steps))
        return [place for place, buffer in self._arrays.items() if buffer in buffers]

    @cached_property
    def needs(self) -> dict[str, Peak]:
        """The peak of live tiles in each memory."""
        return peaks(self.program)

    @property
    def code_parameters(self) -> list[Buffer | Var]:
        """What the compiled code takes: the number of blocks, then the arguments in `order`."""
        return [
            self._grid,
            *(self.numbers[place] if place in self.numbers else self._arrays[place] for place in self.order),
        ]

    def check_fit(self, device: Device) -> None:
        if device.memory:
            check_fit(self.name, self.program, self.needs, device)

    def _parameter(self, place: int) -> Parameter:
        if place in self.numbers:
            return Parameter(
                self._names[place], FLOAT64 if self.numbers[place].dtype.is_float else INT64, form="scalar"
            )
        form: Literal["array", "any shape"] = "array" if place in self.without_axes else "any shape"
        return Parameter(self._names[place], self._arrays[place].dtype, form=form)

    def signature(self) -> Signature:
        parameters = [Parameter("blocks", INT64, form="scalar"), *map(self._parameter, self.order)]
        split = len(parameters) - len(self.written)
        return Signature(parameters[:split], parameters[split:], may_overlap=self.may_overlap)


def _variable_for(arguments: Arguments, place: int) -> Var:
    if place in arguments.bounds:
        low, high = arguments.bounds[place]
        return Var(arguments.names[place], low=low, high=high)
    return Var(arguments.names[place], FLOAT64 if arguments.dtype(place).is_float else INT64)
