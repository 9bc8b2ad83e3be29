"""`assign`, which declares an input as state: the caller's array holds a new value when the call returns.

The graph stays pure. Every node that reads the input sees its old value, and `schedule/lowering/in_place.py` finds
where the new one can be computed in the same memory.
"""

from collections.abc import Sequence
from typing import Any

from tilery.codegen.triton.targets import GpuTarget
from tilery.graph.builder import apply, required_builder
from tilery.graph.node import Node
from tilery.graph.opaque import LoopOperator, LoweringContext, OpaqueBody, only_a_type
from tilery.graph.operator import register
from tilery.graph.ops import checks
from tilery.graph.ops.checks import shape_text
from tilery.graph.ops.tasks import parallel_chunks, thread_count
from tilery.graph.parallel_steps import Fill, ParallelStep
from tilery.graph.types import Tensor
from tilery.ir import build
from tilery.ir.compute.definition import Compute
from tilery.ir.expressions import Buffer, Expr
from tilery.ir.statements import Block, Function, Store, loop
from tilery.support.errors import GraphError, brief
from tilery.support.keywords import formerly


@register("assign")
class _Assign(LoopOperator):
    is_assignment = True
    aliased_operand = 0

    def __init__(self) -> None:
        super().__init__("assign", {}, self._define)

    @staticmethod
    def _define(state: Buffer, value: Buffer) -> Compute:
        is_alike = value.dtype is state.dtype and len(value.shape) == len(state.shape)
        if not is_alike or any(map(checks.differ, state.shape, value.shape)):
            raise GraphError(
                f"the value must have the state's dtype and shape, {state.dtype} and {shape_text(state)}; "
                f"got {value.dtype} and {shape_text(value)}"
            )
        return only_a_type(state.shape, state.dtype)

    @formerly(inputs="tensors")
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.forward_types([Tensor(tensor).type for tensor in inputs])
        return [Tensor(inputs[1])]

    def parallel_steps(
        self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], target: GpuTarget
    ) -> list[ParallelStep]:
        return [Fill(outputs[0], Compute.reading(inputs[1]))]

    def body(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], context: LoweringContext) -> OpaqueBody:
        old, value, new = (Buffer(each.name, each.dtype, (each.elements,)) for each in (*inputs, *outputs))
        lanes = context.target.lanes(new.dtype)

        def copy(start: Expr, length: Expr) -> Block:
            step = build.counter("element", length)
            return loop(step, length, (Store(new, (start + step,), value[start + step]),), "vector", lanes)

        steps = parallel_chunks(new.elements, thread_count(2 * new.elements // lanes, context.target), copy)
        return OpaqueBody(Function(self.name, (old, value, new, context.record), steps), ["copies the whole value"])


def assign(state: Any, value: Any, *, name: str | None = None) -> None:
    """Makes each call leave `value` in the array that it was given for the input `state`.

    Inside the graph `state` keeps its old value. If `value` is a scatter into `state`, only the updates are written.
    """
    required_builder("assign")
    if not isinstance(state, Node) or not state.is_input or state.const:
        raise GraphError(f"assign: the state must be an input, made by tensor() and not const; got {brief(state, 200)}")
    apply("assign", [state, value], {}, name)
