"""Tile kernels as graph operators, and the `@operator` decorator that makes one.

The operator's function is run with its launches intercepted. To compile, they are recorded into one tile program, with
placeholders for the tensors. In `Graph.forward` they go to the tile interpreter.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce, wraps
from typing import Any

import numpy as np

from tilery.arrays.memory import bytes_of
from tilery.codegen.triton.targets import GpuTarget
from tilery.graph import builder
from tilery.graph.opaque import LoweringContext, OpaqueBody, OpaqueOperator, only_a_type
from tilery.graph.operator import signature_of
from tilery.graph.parallel_steps import Launches, ParallelStep
from tilery.graph.types import Tensor, TensorType, buffer_for, type_of
from tilery.ir import build
from tilery.ir.compute.definition import Compute
from tilery.ir.expressions import FALSE, SHARED, Buffer, Expr
from tilery.ir.statements import Allocate, Function, branch
from tilery.support.dtypes import Array, as_dtype
from tilery.support.errors import GraphError, KernelError, OpenSizeError, brief
from tilery.support.events import Failure
from tilery.support.keywords import formerly
from tilery.tile.cpu.lower import lower
from tilery.tile.frontend.captures import Captures
from tilery.tile.frontend.control_tree import ControlTree
from tilery.tile.frontend.recorder import Recorder
from tilery.tile.frontend.statements import record_launch
from tilery.tile.language.source import UnsupportedError
from tilery.tile.language.values import GlobalAddress, PlainValue
from tilery.tile.launching.arguments import Arguments
from tilery.tile.launching.interpreter import addresses_of, interpret_blocks
from tilery.tile.launching.kernel import Kernel, intercepting_launches
from tilery.tile.launching.placeholders import Placeholder, RunTimeSize
from tilery.tile.program.capacity import check_fit, misfit, peaks
from tilery.tile.program.steps import TileProgram

Launcher = Callable[..., None]
"""A function that takes an operator's inputs and then its outputs, and launches tile kernels on them."""
OutputType = Callable[..., TensorType | tuple[TensorType, ...]]
"""Takes the inputs' types. It returns the output's type, or a tuple with one for each output."""
GpuSteps = Callable[[Sequence[Buffer], Sequence[Buffer], GpuTarget], Sequence[ParallelStep]]
"""An operator's `parallel_steps`."""


class TileOperator(OpaqueOperator):
    """A graph operator that launches tile kernels. It uses the first of its launchers whose tiles fit the device."""

    def __init__(
        self,
        name: str,
        attrs: Mapping[str, Any],
        output_type: OutputType,
        choices: Sequence[Launcher],
        *,
        is_built_in: bool = False,
        outputs: int | None = None,
        for_gpu: GpuSteps | None = None,
    ) -> None:
        """Without `for_gpu`, a GPU runs the first launcher."""

        def define(*inputs: Buffer) -> Compute | tuple[Compute, ...]:
            declared = output_type(*(type_of(each.shape, each.dtype) for each in inputs))
            is_tuple = isinstance(declared, tuple) and bool(declared)
            computes = tuple(map(_of_type, declared if isinstance(declared, tuple) and is_tuple else [declared]))
            if not is_built_in:
                _check_arity(choices[0], len(inputs), len(computes))
            return computes if is_tuple else computes[0]

        super().__init__(name, attrs, define, is_built_in=is_built_in, outputs=outputs)
        self._choices, self._for_gpu = choices, for_gpu

    def workspace(self, operands: Sequence[Buffer]) -> list[Buffer]:
        """The scratch tensors through which its launches pass data. A launcher takes them after the outputs."""
        return []

    @formerly(inputs="tensors")
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = [Tensor(tensor) for tensor in inputs]
        outputs = list(map(_poisoned, self.forward_types([value.type for value in values])))
        arrays = [np.array(value.numpy(), order="C") for value in values]
        scratch = self.workspace([buffer_for("operand", value.type) for value in values])
        if any(output.size for output in outputs):
            with intercepting_launches(_interpret):
                self._choices[0](*arrays, *outputs, *(_poisoned(type_of(each.shape, each.dtype)) for each in scratch))
        return list(map(Tensor, outputs))

    def body(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], context: LoweringContext) -> OpaqueBody:
        written = [*outputs, *self.workspace(inputs)]
        for launcher in self._choices if has_results(outputs) is not FALSE else [lambda *_: None]:
            program, buffers = recorded(self.name, launcher, inputs, written, context.failures)
            if any(write.atomic for write in program.writes):
                program, buffers = recorded(self.name, launcher, inputs, written, context.failures, SHARED)
            if not context.device.memory or misfit(program, peaks(program), context.device) is None:
                break
        else:
            check_fit(self.name, program, peaks(program), context.device)
        lowered = lower(program, context.target, context.record, {}, is_traced=context.is_traced)
        notes = [f"{memory}: {peak.nbytes} bytes of live tiles" for memory, peak in peaks(program).items()]
        parameters, scratch = buffers[: len(inputs) + len(outputs)], buffers[len(inputs) + len(outputs) :]
        steps = (*map(Allocate, scratch), *branch(has_results(outputs), lowered.body))
        return OpaqueBody(
            Function(self.name, (*parameters, context.record), steps),
            [*notes, *(f"stored: {each}" for each in lowered.stored)],
        )

    def parallel_steps(
        self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], target: GpuTarget
    ) -> Sequence[ParallelStep]:
        if self._for_gpu is not None:
            return self._for_gpu(inputs, outputs, target)
        written = [*outputs, *self.workspace(inputs)]
        return [Launches(self._choices[0], inputs, written, self.is_built_in, when=has_results(outputs))]


def recorded(
    name: str,
    launcher: Launcher,
    read: Sequence[Buffer],
    written: Sequence[Buffer],
    failures: list[Failure],
    space: str = "global",
) -> tuple[TileProgram, list[Buffer]]:
    """Records the launches as one tile program, on flat buffers in `space`, which it returns too."""
    tensors = [*read, *written]
    buffers = [Buffer(each.name, each.dtype, (each.elements,), space) for each in tensors]
    recorder = Recorder(buffers, failures)
    placeholders = [
        Placeholder(
            GlobalAddress(buffer, build.index(0), build.index(buffer.elements)),
            tuple(map(RunTimeSize.of, tensor.shape)),
        )
        for buffer, tensor in zip(buffers, tensors, strict=True)
    ]
    try:
        with intercepting_launches(partial(_record, recorder)):
            launcher(*placeholders)
    except Exception as problem:  # the user's function may fail in any way on a size that is no number
        if not any(each.is_open for each in tensors):
            raise
        raise OpenSizeError(str(problem).partition("\n")[0]) from problem
    program = recorder.finish()
    if any(write.buffer not in buffers[len(read) :] for write in program.writes):
        raise KernelError(f"{name}: a graph's operator may write only its outputs")
    return program, buffers


def has_results(outputs: Sequence[Buffer]) -> Expr:
    return reduce(Expr.__or__, [build.index(output.elements) > 0 for output in outputs])


class _UsersOperator(TileOperator):
    """Made by a function that `@operator` has decorated. It is pickled by that function's name."""

    def __init__(self, decorated: Any, attrs: Mapping[str, Any]) -> None:
        output_type, launcher = partial(decorated.output_type, **attrs), partial(decorated.__wrapped__, **attrs)
        super().__init__(decorated.__name__, attrs, output_type, [launcher], outputs=decorated.outputs)
        self._decorated = decorated

    def __reduce__(self) -> tuple[Any, ...]:
        return _UsersOperator, (self._decorated, dict(self.attrs))


def _of_type(declared: object) -> Compute:
    if not isinstance(declared, TensorType) or not declared.is_known:
        raise GraphError(f"its output needs a TensorType with a shape and a dtype, got {brief(declared)}")
    output = buffer_for("output", declared)
    return only_a_type(output.shape, output.dtype)


def _check_arity(launcher: Launcher, inputs: int, outputs: int) -> None:
    try:
        signature_of(launcher, follow_wrapped=False).bind(*[None] * (inputs + outputs))
    except TypeError as detail:
        raise GraphError(f"its function must take {inputs} input(s) and then {outputs} output(s): {detail}") from None


def _poisoned(type_: TensorType) -> Array:
    """An array of NaN or all ones, so that an unwritten element shows, as it would in compiled code."""
    array = np.empty(tuple(map(int, type_.shape or ())), as_dtype(type_.dtype).numpy)
    bytes_of(array)[:] = 1 if array.dtype == bool else 0xFF
    return array


def _record(recorder: Recorder, kernel: Kernel, blocks: int, arguments: Arguments) -> None:
    """Appends a launch to the operator's tile program."""
    if arguments.arrays:
        raise KernelError(
            f"{kernel.python.__name__}: in a graph a kernel takes only the operator's tensors; make arrays its inputs"
        )
    addresses = {place: each.address for place, each in arguments.placeholders.items()}
    _record_at(addresses, recorder, kernel, blocks, arguments)


def _interpret(kernel: Kernel, blocks: int, arguments: Arguments) -> None:
    """Interprets a launch. It is recorded first, so that its scalars get the dtypes that compiled code gives them."""
    addresses, control_tree = addresses_of(arguments), None
    with suppress(UnsupportedError):
        recorder = Recorder([each.buffer for each in addresses.values()], [], only_checks=True)
        control_tree = _record_at(addresses, recorder, kernel, blocks, arguments)
    interpret_blocks(kernel, blocks, arguments, control_tree)


def _record_at(
    addresses: dict[int, GlobalAddress],
    recorder: Recorder,
    kernel: Kernel,
    blocks: int | RunTimeSize,
    arguments: Arguments,
) -> ControlTree:
    """Records a launch whose tensor arguments are at these addresses, which are keyed by position."""
    values = {place: _with_scalars(each) for place, each in arguments.constants.items()} | addresses
    for place, number in arguments.numbers.items():
        is_index = type(number) is int and abs(number) < 1 << 60
        values[place] = PlainValue(
            build.index(int(number)) if is_index else build.const(number, arguments.dtype(place)), is_weak=True
        )
    count = build.op("max", blocks.formula, 0) if isinstance(blocks, RunTimeSize) else build.index(blocks)
    control_tree = record_launch(kernel, count, *arguments.for_kernel(values, count), recorder, Captures())
    recorder.grids[-1] = replace(recorder.grids[-1], hints=arguments.hints)
    return control_tree


def _with_scalars(constant: Any) -> Any:
    """An argument with a run-time scalar for each open size in it."""
    if isinstance(constant, RunTimeSize):
        return PlainValue(constant.formula, is_weak=True)
    return type(constant)(map(_with_scalars, constant)) if type(constant) in (tuple, list) else constant


def operator(output_type: OutputType, *, outputs: int | None = None) -> Callable[[Launcher], Callable[..., Any]]:
    """Makes a graph operator of `def f(*inputs, *outputs, **attributes)`, which launches kernels that fill the outputs.

    `output_type` gets the inputs' TensorTypes and the attributes. It returns a TensorType, or a tuple of them for an
    operator that returns a tuple. `outputs` is the length of that tuple, and is needed only for untyped inputs.
    The function sees only shapes and dtypes.
    """

    def decorate(launcher: Launcher) -> Callable[..., Any]:
        @wraps(launcher)
        def apply(*inputs: Any, name: str | None = None, **attrs: Any) -> Any:
            return builder.apply_operator(_UsersOperator(apply, attrs), inputs, name)

        vars(apply).update(output_type=output_type, outputs=outputs)
        return apply

    return decorate
