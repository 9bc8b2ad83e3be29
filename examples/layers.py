"""Compiles, checks and times layers of ResNet-50 and BERT with default schedules, beside NumPy."""

import time

from rich.console import Console
from rich.table import Table

import tilery
from tilery.cli.bench import measure
from tilery.cli.targets import workload

LAYERS = {
    "ResNet stem 7×7": "conv2d:1x224x224x3x64x7x7:stride=2:padding=3",
    "ResNet 3×3 at 56²": "conv2d:1x56x56x64x64x3x3:padding=1",
    "ResNet 1×1 at 28²": "conv2d:1x28x28x512x128x1x1",
    "ResNet 3×3 at 14²": "conv2d:1x14x14x256x256x3x3:padding=1",
    "ResNet 3×3 at 7²": "conv2d:1x7x7x512x512x3x3:padding=1",
    "ResNet classifier": "linear:1x1000x2048",
    "BERT projection": "linear:128x768x768",
    "BERT attention": "batch_matmul:12x128x128x64",
    "BERT expand": "linear:128x3072x768",
    "BERT contract": "linear:128x768x3072",
}


def main() -> None:
    console = Console()
    table = Table("layer", caption="Every result is checked against the interpreter before it is timed.")
    for heading in ("compile s", "ms", "GFLOP/s", "of peak", "× NumPy"):
        table.add_column(heading, justify="right")
    for name, shorthand in LAYERS.items():
        with console.status(name):
            layer = workload(shorthand)
            start = time.perf_counter()
            module = tilery.compile(layer.graph)
            compiled = time.perf_counter() - start
            result = measure(layer, {"llvm": module}, rounds=5)["llvm"]
        figures = f"{compiled:.2f} {result.seconds * 1e3:.3f} {result.gflops:.0f} {result.share_of_peak:.0%}"
        table.add_row(name, *figures.split(), f"{result.speedup_over_numpy:.2f}")
    table.title = f"float32 on {result.cpu}, {result.threads} threads"
    console.print(table)


if __name__ == "__main__":
    main()
