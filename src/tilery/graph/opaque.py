"""Opaque operators: those that bring their own loops, such as tile kernels, and are neither fused nor scheduled."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilery.codegen.device import Device
from tilery.codegen.triton.targets import GpuTarget
from tilery.graph.operator import Definition, Operator
from tilery.graph.parallel_steps import ParallelStep
from tilery.ir import build
from tilery.ir.compute.definition import Compute, axes_over
from tilery.ir.expressions import Buffer, Size
from tilery.ir.statements import Function
from tilery.support.dtypes import DType
from tilery.support.events import Failure
from tilery.support.target import Target


@dataclass(frozen=True)
class LoweringContext:
    """What code that is generated for one node needs to know of the program around it."""

    target: Target
    device: Device
    is_traced: bool
    record: Buffer
    """The status buffer of a call, where a failed run-time check is reported."""
    failures: list[Failure]
    """The errors that the program can raise. An operator appends one for each of its run-time checks."""


@dataclass(frozen=True)
class OpaqueBody:
    """An opaque operator, lowered for one set of types."""

    function: Function
    """Its parameters are the inputs, the outputs and the status record."""
    notes: Sequence[str]
    """Lines for `explain`."""


def only_a_type(shape: Sequence[Size], dtype: DType) -> Compute:
    """A Compute that reads nothing and carries only a shape and a dtype, for an opaque operator's definition."""
    return Compute.of(axes_over(shape), build.const(0, dtype))


class OpaqueOperator(Operator, ABC):
    """An operator whose definition gives only its outputs' types. `body` compiles it, and `forward` interprets it."""

    is_opaque = True

    def __init__(
        self,
        name: str,
        attrs: Mapping[str, Any],
        definition: Definition,
        *,
        is_built_in: bool,
        outputs: int | None = None,
    ) -> None:
        super().__init__(name, attrs, definition, outputs=outputs)
        self.is_built_in = is_built_in
        """Whether it is registered, so that its name and attributes identify it in a graph file and among kernels."""

    @abstractmethod
    def body(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], context: LoweringContext) -> OpaqueBody:
        """Lowers it to a function that reads `inputs` and writes every element of `outputs`."""

    def parallel_steps(
        self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], target: GpuTarget
    ) -> Sequence[ParallelStep] | None:
        """The same work for a GPU. With None, its operands are copied to the host and `body` runs there."""
        return None


class LoopOperator(OpaqueOperator, ABC):
    """A registered opaque operator that is written directly in loop IR. Every back end runs those loops unchanged."""

    def __init__(
        self, name: str, attrs: Mapping[str, Any], definition: Definition, *, outputs: int | None = None
    ) -> None:
        super().__init__(name, attrs, definition, is_built_in=True, outputs=outputs)
