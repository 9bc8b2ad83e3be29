"""What `torch.compile(model, backend="tilery")` calls. torch finds it through the package's entry point."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, partial
from typing import Any

from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule

from tilery.interop.aten import operators  # noqa: F401 (importing fills the table)
from tilery.interop.aten.partitioning import Partition
from tilery.interop.aten.parts import PartOptions
from tilery.interop.aten.program import Roles, program_of
from tilery.interop.aten.table import aten, entry_for
from tilery.support.errors import ArgumentError, UnsupportedModelError, brief, choices

_MORE_DECOMPOSED = (
    "_adaptive_avg_pool2d", "addmv", "dist",
    "upsample_bicubic2d", "upsample_bilinear2d", "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d",
    "upsample_trilinear3d",
)  # fmt: skip
"""Beyond those that lead to torch's core operators."""


@dataclass(frozen=True)
class Options:
    fallback: bool = True
    """Whether an operator outside the table runs in torch, or is an error."""
    winograd: bool = True
    """As for `from_onnx`. It applies to packed weights, on a CPU."""
    triton: bool = False
    """Whether tensors on the CPU get a GPU's code too, in Triton's interpreter."""


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compiles a graph that Dynamo has captured, and its backward graph when that is first needed."""
    if mode is not None:
        raise ArgumentError(f"torch.compile: the tilery back end has no modes, got {brief(mode)}")
    compiler = _Compiler(_checked(options or {}))
    compiled: Callable[..., Any] = aot_autograd(
        inference_compiler=partial(compiler.compile, "inference"),
        fw_compiler=partial(compiler.compile, "forward"),
        bw_compiler=partial(compiler.compile, "backward"),
        decompositions=_decompositions(),
        partition_fn=min_cut_rematerialization_partition,
    )(module, inputs)
    return compiled


def _checked(options: Mapping[str, Any]) -> Options:
    known = [each.name for each in fields(Options)]
    for name, value in options.items():
        if name not in known:
            raise ArgumentError(f"torch.compile: unknown option {brief(name)}; tilery's are {choices(known)}")
        if not isinstance(value, bool):
            raise ArgumentError(f"torch.compile: the option {name} is True or False, got {brief(value)}")
    return Options(**options)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    more = get_decompositions([getattr(aten, name) for name in _MORE_DECOMPOSED])
    rules = {**_core_aten_decompositions_post_autograd(), **more}
    return {operator: rule for operator, rule in rules.items() if entry_for(operator) is None}


class _Compiler:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._reported: set[str] = set()

    def compile(self, kind: str, module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        partition = Partition(module.graph)
        self._report(partition.fallbacks, kind)
        roles = Roles(is_backward=kind == "backward")
        backend = "triton" if self._options.triton or partition.device.type == "cuda" else "llvm"
        if kind != "backward":
            metadata = TracingContext.get().fw_metadata
            if kind == "forward":
                roles = Roles(first_saved=metadata.num_forward)
            elif backend == "llvm":  # a GPU packs no weights
                roles = Roles(
                    weights=frozenset(metadata.static_input_indices) - {*metadata.mutated_inp_runtime_indices}
                )
        run = program_of(
            module,
            partition,
            roles,
            PartOptions(backend, partition.device, self._options.winograd and backend == "llvm"),
        )

        def call(arguments: list[Any]) -> Any:
            return run(*arguments)

        call._boxed_call = True  # type: ignore[attr-defined]
        return call

    def _report(self, fallbacks: Mapping[str, str], kind: str) -> None:
        lines = [f"\n  {name}: {reason}" for name, reason in fallbacks.items() if name not in self._reported]
        where = " of the backward pass" * (kind == "backward")
        if lines and not self._options.fallback:
            raise UnsupportedModelError(
                f"fallback is off, and Tilery cannot compile these operators{where}:{''.join(lines)}"
            )
        if lines:
            warnings.warn(f"Tilery leaves these operators{where} to torch:{''.join(lines)}", stacklevel=1)
        self._reported.update(fallbacks)  # not after an error: torch may swallow that, and compile the graph again
