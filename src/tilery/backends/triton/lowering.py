"""Lowers a graph to launches. Each fused kernel fills a template, and each opaque operator brings its steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilery.backends.triton import defaults, schedules, step_grids, templates
from tilery.backends.triton.tilings import Tiling
from tilery.backends.triton.widening import WidenedTensors
from tilery.codegen.triton.kernel import TritonKernel
from tilery.codegen.triton.targets import GpuTarget
from tilery.graph.conditions import noting
from tilery.graph.fused_kernel import FusedKernel
from tilery.graph.graph import Graph
from tilery.graph.node import Node
from tilery.graph.opaque import OpaqueOperator
from tilery.graph.parallel_steps import Fill, Launches, ParallelStep, Put, Require, RunningTotal, base_of
from tilery.ir import build, visit
from tilery.ir.compute.definition import volume
from tilery.ir.expressions import FALSE, Buffer, Expr, Var
from tilery.schedule.lowering.graph import naming
from tilery.schedule.lowering.guards import describe, size_conditions
from tilery.schedule.lowering.partition import Part, Partition
from tilery.schedule.plan import Plan
from tilery.support import progress
from tilery.support.dtypes import INT32
from tilery.support.errors import KernelBoundsError
from tilery.support.events import ERRORS, Failure
from tilery.tile.gpu.lower import Assumptions, lower
from tilery.tile.launching.operators import recorded
from tilery.tile.program.analysis import buffers_read, loads_in
from tilery.tile.program.steps import Branch, Check, Exit, Grid, Let, Multiply, Step, TileProgram, Write, walk
from tilery.tile.program.verifier import verify

FAILED = Buffer("failed", INT32, ())
"""Set by a failed check. The later kernels of that call which could do harm then do nothing."""


@dataclass(frozen=True)
class KernelLaunch:
    kernel: TritonKernel
    arguments: tuple[Buffer | Var, ...]
    """The graph's tensors, scratch buffers and open sizes."""
    blocks: Expr
    origin: FusedKernel | None
    note: str = ""


@dataclass(frozen=True)
class HostStep:
    """An operator that has no form for a GPU."""

    origin: FusedKernel
    arguments: tuple[Buffer, ...]
    """Its inputs, and then its outputs."""


@dataclass(frozen=True)
class GpuOptions:
    target: GpuTarget
    allows_tf32: bool = False
    has_small_symbols: bool = True
    tuned: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The choices for some kernels, by the uid of the node."""


@dataclass(frozen=True)
class GpuProgram:
    partition: Partition
    preparation: Sequence[KernelLaunch]
    """Constant folding, which runs once."""
    steps: Sequence[KernelLaunch | HostStep]
    conditions: Mapping[Expr, str]
    """What it assumes of open sizes, each with the first node that does."""

    @property
    def layers(self) -> list[FusedKernel]:
        """The kernels of a call, in order."""
        return [part.kernel for part in self.partition.parts if not part.folds]


def lower_for_gpu(graph: Graph, plans: Mapping[str, Plan], options: GpuOptions) -> GpuProgram:
    partition = Partition(graph, plans, machine="gpu")
    conditions = {} if graph.is_static else size_conditions(graph, partition.graph)
    lowering = _GraphLowering(partition, plans, options)
    preparation: list[Any] = []
    steps: list[KernelLaunch | HostStep] = []
    for part in progress.steps(partition.parts, "printing"):
        with naming(part.kernel.node), noting() as assumed:
            (preparation if part.folds else steps).extend(lowering.part(part))
        conditions |= {each: describe(part.kernel.node) for each in assumed if each not in conditions}
    if lowering.has_checks:
        steps[:0] = _GraphLowering(partition, {}, options).step(Fill.of(FAILED, lambda: build.const(0, INT32)), None)
    return GpuProgram(partition, preparation, steps, conditions)


class _GraphLowering:
    def __init__(self, partition: Partition, plans: Mapping[str, Plan], options: GpuOptions) -> None:
        self._partition, self._plans, self._options = partition, plans, options
        self._state = {partition.tensors[partition.graph.inputs_nodes[place]] for place in partition.graph.state}
        self._updated = set(partition.aliases.values())
        self._widened = WidenedTensors()
        self.has_checks = False

    def part(self, part: Part) -> Iterator[KernelLaunch | HostStep]:
        kernel, node = part.kernel, part.kernel.node
        if not isinstance(node.operator, OpaqueOperator):
            if self._memory_of(kernel.output) not in self._updated:
                self._widened.note(kernel.output, kernel.resolved)
            yield from self._fill(Fill(kernel.output, self._widened.narrowed(kernel.resolved)), kernel, part)
            return
        inputs = [self._partition.tensors[source] for source in node.sources]
        steps = node.operator.parallel_steps(inputs, kernel.outputs, self._options.target)
        if steps is None:
            yield HostStep(kernel, tuple(map(self._memory_of, (*inputs, *kernel.outputs))))
        for step in steps or ():
            yield from self.step(step, kernel)

    def step(self, step: ParallelStep, origin: FusedKernel | None) -> Iterator[KernelLaunch]:
        target, failures = self._options.target, list[Failure]()
        match step:
            case _ if step.when is FALSE:
                pass
            case Fill():
                yield from self._fill(step, origin, None)
            case Put() if volume(step.axes) != 0:
                yield self._launch(step_grids.put_grid(step, target), step.when, origin)
            case Require() if volume(step.axes) != 0:
                grid = step_grids.require_grid(step, target, failures)
                yield self._launch(grid, step.when, origin, "checks", failures)
            case RunningTotal() if step.buffer.elements != 0:
                yield self._launch(step_grids.running_total_grid(step), step.when, origin)
            case Launches():
                name = origin.node.operator.name if origin else ""
                program, flat = recorded(name, step.launcher, step.read, step.written, failures)
                tensors = dict(zip(flat, (*step.read, *step.written), strict=True))
                program = _with_tf32(program) if self._options.allows_tf32 else program
                for grid in (_without_bounds_checks(program) if step.is_trusted else program).grids:
                    if grid.count.high > 0:
                        yield self._launch(grid, step.when, origin, "a tile kernel", failures, tensors)

    def _fill(self, step: Fill, origin: FusedKernel | None, part: Part | None) -> Iterator[KernelLaunch]:
        compute, options = step.compute, self._options
        plan = self._plans.get(part.kernel.node.uid) if part else None
        tiling = schedules.tiling_for(part.kernel, plan, allows_tf32=options.allows_tf32) if part and plan else None
        if volume(compute.parallel_axes) == 0:
            return
        if compute.reduces_nothing:
            compute, tiling = compute.of_nothing(compute.parallel_axes), None
        if tiling is None:
            tiling = defaults.candidates(compute, options.target, allows_tf32=options.allows_tf32)[0]
            if part is not None and tiling.accepts(choices := options.tuned.get(part.kernel.node.uid, {})):
                tiling = tiling.with_choices(choices)
        yield from self._tiled(tiling, step, origin)

    def _tiled(self, tiling: Tiling, step: Fill, origin: FusedKernel | None) -> Iterator[KernelLaunch]:
        if tiling.parts == 1:
            yield self._launch(templates.grid_for(tiling, step.buffer), step.when, origin, str(tiling))
            return
        first, partials, joining = templates.split(tiling)
        yield self._launch(templates.grid_for(first, partials), step.when, origin, str(tiling))
        yield from self._tiled(replace(defaults.candidates(joining, self._options.target)[0], parts=1), step, origin)

    def _memory_of(self, buffer: Buffer) -> Buffer:
        return self._partition.aliases.get(base := base_of(buffer), base)

    def _launch(
        self,
        grid: Grid,
        when: Expr,
        origin: FusedKernel | None,
        note: str = "",
        failures: Sequence[Failure] = (),
        tensors: Mapping[Buffer, Buffer] | None = None,
    ) -> KernelLaunch:
        """`tensors` has the tensor for each of the grid's arrays, unless they are the same."""
        arrays = {each: self._memory_of((tensors or {}).get(each, each)) for each in _arrays_of(grid)}
        written = {step.buffer for step in walk(grid.body) if isinstance(step, Write)}
        program = TileProgram((*arrays, FAILED) if FAILED not in arrays else tuple(arrays), (grid,), tuple(failures))
        if any(isinstance(step, Check) for step in program.steps):
            program, self.has_checks = _noting_failures(program), True
        elif self.has_checks and (_follows_indices(grid) or any(arrays[each] in self._state for each in written)):
            program = _unless_failed(program)
        verify(program)
        # Kernels that differ only in their tensors then have the same text, and are compiled once.
        names = {each: "out" if each in written else "x" for each in arrays if each is not FAILED}
        assumptions = Assumptions(has_small_symbols=self._options.has_small_symbols)
        lowered = lower(program, program.grids[0], _name_of(origin), assumptions, names)
        arguments = tuple(arrays.get(each, each) if isinstance(each, Buffer) else each for each in lowered.parameters)
        return KernelLaunch(lowered.kernel, arguments, build.select(when, grid.count, 0), origin, note)


def _name_of(origin: FusedKernel | None) -> str:
    if origin is None:
        return "clear_failed"
    nodes: list[Node] = [origin.node] if origin.compute.reducer is None else [origin.node, *origin.consumers[-1:]]
    return "_".join([*(node.operator.name for node in nodes), "kernel"])


def _arrays_of(grid: Grid) -> list[Buffer]:
    """In an order that depends only on the code: those that it reads, and then those that it writes."""
    steps = list(walk(grid.body))
    read = [load.buffer for load in loads_in(steps)]
    written = [step.buffer for step in steps if isinstance(step, Write)]
    return [each for each in dict.fromkeys([*read, *written]) if each.space == "global"]


def _follows_indices(grid: Grid) -> bool:
    """Whether data may decide an address."""
    steps = list(walk(grid.body))
    offsets = [
        *(load.offset for load in loads_in(steps) if load.buffer.space == "global"),
        *(step.offset for step in steps if isinstance(step, Write)),
    ]
    loads_integers = any(isinstance(step, Let) and step.value.dtype.is_integer and buffers_read(step) for step in steps)
    return loads_integers or bool(visit.loads(*offsets))


def _without_bounds_checks(program: TileProgram) -> TileProgram:
    is_dropped = [ERRORS[failure[0]] is KernelBoundsError for failure in program.failures]
    return program.rewritten(lambda step: None if isinstance(step, Check) and is_dropped[step.failure] else step)


def _with_tf32(program: TileProgram) -> TileProgram:
    return program.rewritten(lambda step: replace(step, allows_tf32=True) if isinstance(step, Multiply) else step)


def _noting_failures(program: TileProgram) -> TileProgram:
    def noted(step: Step) -> Step:
        if not isinstance(step, Check) or step.condition is FALSE:
            return step
        note = Write(FAILED, (), (), build.index(0), build.const(1, INT32))
        return Branch(step.condition ^ True, (note, replace(step, condition=FALSE)), ())

    return program.rewritten(noted)


def _unless_failed(program: TileProgram) -> TileProgram:
    (grid,), has_failed = program.grids, Var("has_failed", INT32)
    guard = Let(has_failed, FAILED[()]), Branch(build.op("ne", has_failed, 0), (Exit(),), ())
    return replace(program, grids=(replace(grid, body=(*guard, *grid.body)),))
