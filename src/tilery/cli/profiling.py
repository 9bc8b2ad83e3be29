"""Times each layer of a module, while the others run around it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilery.backends.module import Module
from tilery.backends.triton.module import GpuModule
from tilery.support.dtypes import Array
from tilery.tuning.platforms import native_layer_timer


@dataclass(frozen=True)
class Layer:
    name: str
    operators: list[str]
    """Its own first, and then those that are fused into it."""
    shape: list[int]
    seconds: float


def profile(module: Module, inputs: Sequence[Array], rounds: int) -> list[Layer]:
    if isinstance(module, GpuModule):
        kernels, timer = module.program.layers, module.executable_for(inputs).layer_seconds
    else:
        compilation = replace(module.compilation, is_profiled=True)
        kernels, timer = list(compilation.lowered.layers), native_layer_timer(compilation.image)
    laps = np.median([timer(inputs) for _ in range(rounds + 1)][1:], axis=0)
    return [
        Layer(
            kernel.node.name,
            [node.operator.name for node in (kernel.node, *kernel.producers, *kernel.consumers)],
            [int(size) for size in kernel.output.shape],  # type: ignore[arg-type]
            float(seconds),
        )
        for kernel, seconds in zip(kernels, laps, strict=True)
    ]


def profile_text(layers: Sequence[Layer]) -> str:
    total = sum(layer.seconds for layer in layers) or 1
    by_operator: Counter[str] = Counter()
    names = ["+".join(dict.fromkeys(layer.operators)) for layer in layers]
    width = max(map(len, ["operators", *names]))
    lines = [f"{'ms':>9} {'share':>6}  {'operators':<{width}} {'result':<20} layer"]
    for layer, operators in zip(layers, names, strict=True):
        by_operator[layer.operators[0]] += layer.seconds  # type: ignore[assignment]
        shape = "×".join(map(str, layer.shape))
        lines.append(
            f"{layer.seconds * 1e3:9.3f} {layer.seconds / total:6.1%}  {operators:<{width}} {shape:<20} {layer.name!r}"
        )
    sums = [f"{seconds * 1e3:9.3f} {seconds / total:6.1%}  every {name}" for name, seconds in by_operator.most_common()]
    return "\n".join([*lines, "", *sums])
