"""The GPU back end, which prints each kernel as Triton. On the device "cpu" it runs them in Triton's interpreter.

    fused kernel ─ defaults or schedules ─► tiling ─ templates ─┐
    opaque operator ─► parallel steps ─ step_grids, or its own ─┴─► tile program ─ tilery.tile.gpu ─► Triton

Read `lowering` first, then `tilings`, `blocks` and `templates`. `module` is what users get: `loading` puts its program
on the GPU, `calls` checks the arguments, and `replay` turns the launches into a CUDA graph. `host` runs the few
operators that have no form for a GPU, and `stored_tilings` finds what the tuner chose.
`widening` keeps half-precision products on the tensor cores.
"""

from collections.abc import Mapping
from typing import Any

from tilery.backends import backend
from tilery.backends.compiler import ModuleRecipe
from tilery.backends.module import Module
from tilery.backends.open_modules import SpecialisingModule
from tilery.backends.triton import schedules
from tilery.backends.triton.lowering import GpuOptions, lower_for_gpu
from tilery.backends.triton.module import GpuModule
from tilery.backends.triton.stored_tilings import stored_choices
from tilery.codegen.device import CPU, Device
from tilery.codegen.triton.targets import H100
from tilery.graph.graph import Graph
from tilery.runtime.devices import as_device
from tilery.runtime.gpu import interpreted
from tilery.runtime.gpu.device import Gpu
from tilery.schedule.plan import Plan
from tilery.schedule.scheduler import Schedule
from tilery.support.errors import CompileError, OpenSizeError

__all__ = ["Backend"]


class Backend(backend.Backend):
    """Prints Triton, for the device "cuda". It needs the extra `gpu`."""

    name = "triton"

    def __init__(self, graph: Graph, *, _tilings: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        """The tuner gives its choices for some nodes, by uid."""
        super().__init__(graph)
        self._tilings = _tilings or {}

    def default_schedule(self, cpu: str = "native") -> Schedule:
        """It has no directives: the default tilings merge axes freely, and `explain` shows them."""
        return self.get_scheduler().schedule()

    def device_for(self, given: Device | str | None) -> Device:
        device = as_device(given)
        if device != CPU and not isinstance(device, Gpu):
            raise CompileError(f"the triton back end makes no code for {device.name}; use the llvm or the c back end")
        return interpreted.gpu_for_host_arrays() if device == CPU else device

    def check_plan(self, plan: Plan) -> None:
        schedules.check_plan(plan)

    def check_plans(self, plans: Mapping[str, Plan]) -> None:
        lower_for_gpu(self.graph, plans, GpuOptions(H100))

    def own_module(self, recipe: ModuleRecipe) -> Module:
        gpu, asked = recipe.device, recipe.options
        assert isinstance(gpu, Gpu)
        tuned = self._tilings
        if asked.tuned is not None:
            tuned = stored_choices(recipe.graph, recipe.sizes, gpu, asked.allows_tf32)
        try:
            module = GpuModule(recipe, recipe.plans, gpu, GpuOptions(gpu.target, asked.allows_tf32, tuned=tuned))
        except OpenSizeError as problem:
            return SpecialisingModule(recipe, str(problem))
        if asked.print_source_ir or asked.print_transformed_ir:
            print("\n".join(kernel.source for kernel in module.kernels))
        if asked.print_assembly:
            print(module.assembly())
        return module
