"""The commands. Output is plain text, since it quotes names from users' files."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from tilery import config
from tilery.arrays.files import open_contents
from tilery.backends.llvm import Backend
from tilery.backends.module import Module
from tilery.backends.validation import random_inputs
from tilery.cli import hardware, inspection
from tilery.cli.arrays import output_files, read_inputs, write_outputs
from tilery.cli.bench import measure
from tilery.cli.targets import FORMS, workload
from tilery.errors import TileryError, printable
from tilery.graph.graph import Graph
from tilery.runtime.native import set_num_threads
from tilery.schedule.scheduler import Schedule

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Target = Annotated[
    str,
    typer.Argument(metavar="TARGET", help=f"A graph file, or one of {FORMS}. A shorthand may end in :DTYPE."),
]
ScheduleFile = Annotated[
    Path | None, typer.Option("--schedule", help="A schedule saved as JSON, instead of the default.")
]
Threads = Annotated[int | None, typer.Option("--threads", "-t", help="Instead of TILERY_NUM_THREADS, or every core.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Cpu = Annotated[str, typer.Option("--cpu", help="An LLVM CPU name, such as haswell or neoverse-n1.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        _say(f"tilery {config.VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Compile, run, time and export tensor programs, and look into tensor files."""


@app.command()
def run(
    target: Target,
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(help="Safetensors files with inputs by name, and a .npy file for each other; else random."),
    ] = None,
    out: Annotated[
        list[Path] | None, typer.Option("--out", "-o", help="A .npy file for each output, or one .safetensors file.")
    ] = None,
    schedule: ScheduleFile = None,
    threads: Threads = None,
) -> None:
    """Run on arrays, and print or save the outputs."""
    graph = workload(target).graph
    out = out and output_files(graph, out)
    arrays = read_inputs(graph, inputs) if inputs else []
    module = _compile(graph, schedule, threads)
    if not inputs:
        arrays = random_inputs(module.specialised().executable.inputs)
        if arrays:
            _say("no input files: running on random inputs", error=True)
    returned = module(*arrays)
    results = returned if isinstance(returned, tuple) else (returned,)
    if out:
        write_outputs(graph, out, results)
    for place, (node, result) in enumerate(zip(graph.results, results, strict=True)):
        content = f" written to {out[place]}" if out else f"\n{np.array2string(result, threshold=100)}"
        _say(f"{node.name!r}: {result.dtype}{list(result.shape)}{content}")


@app.command()
def bench(
    target: Target,
    as_json: AsJson = False,
    rounds: Annotated[int, typer.Option(min=1, help="Interleaved rounds, of which the median counts.")] = 9,
    schedule: ScheduleFile = None,
    threads: Threads = None,
) -> None:
    """Check and time, beside NumPy and the machine's measured FMA peak."""
    work = workload(target)
    result = measure(work, _compile(work.graph, schedule, threads), rounds)
    if as_json:
        _say(json.dumps({"target": target, **asdict(result)}))
        return
    peer = "NumPy" if result.numpy_method == "direct" else "NumPy interpreter"
    _say(
        f"{target} on {result.cpu}, {result.threads} thread{'s' * (result.threads > 1)}; the result is checked\n"
        f"{'Tilery':<18}{result.seconds * 1e3:10.4f} ms {result.gflops:8.1f} GFLOP/s   "
        f"{result.share_of_peak:.0%} of the FMA peak of {result.peak_gflops:.1f}\n"
        f"{peer:<18}{result.numpy_seconds * 1e3:10.4f} ms {result.numpy_gflops:8.1f} GFLOP/s   "
        f"Tilery is {result.speedup_over_numpy:.2f} times as fast"
    )


@app.command()
def explain(
    target: Target,
    asm: Annotated[bool, typer.Option("--asm", help="Also print the assembly.")] = False,
    cpu: Cpu = "native",
    device: Annotated[str, typer.Option(help="An NPU, whose memories the buffers must fit.")] = "cpu",
    schedule: ScheduleFile = None,
    threads: Threads = None,
) -> None:
    """Show each kernel's loops, registers, scratch and tails, and why anything is not vectorised or fused."""
    module = _compile(workload(target).graph, schedule, threads, cpu, device=device)
    _say(module.explain() + (f"\n\n{module.assembly()}" if asm else ""))


@app.command()
def export(
    target: Target,
    out: Annotated[str | None, typer.Option("--out", "-o", help="A folder, or a path without suffix.")] = None,
    executable: Annotated[bool, typer.Option("--executable", help="Write a program instead of a library.")] = False,
    cpu: Cpu = "native",
    schedule: ScheduleFile = None,
    threads: Threads = None,
) -> None:
    """Write a shared library and a C header that need neither Python nor Tilery."""
    graph = workload(target).graph
    stem = Path(out or "")
    if stem.is_dir() or (out or "").endswith("/"):
        stem /= graph.name
    if stem.suffix in (".so", ".exe"):
        stem = stem.with_suffix("")
    module = _compile(graph, schedule, threads, cpu, stem, executable)
    _say(f"wrote {module.file_name} and {stem}.h")


@app.command()
def inspect(
    file: Annotated[Path, typer.Argument(help="A safetensors file, an index of shards, or the folder of either.")],
    tensor: Annotated[str | None, typer.Argument(help="Show this tensor, and count its NaNs and infinities.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the tensors of a file, or look into one."""
    contents = open_contents(file, mmap=True)
    if tensor is None:
        _say(json.dumps(inspection.file_report(contents)) if as_json else inspection.file_text(contents))
    elif as_json:
        _say(json.dumps(inspection.tensor_report(contents, tensor)))
    else:
        _say(inspection.tensor_text(contents, tensor))


@app.command()
def devices(as_json: AsJson = False) -> None:
    """List this CPU as it was detected, and the NPUs that can be emulated."""
    _say(json.dumps(hardware.report()) if as_json else hardware.text())


def _compile(
    graph: Graph,
    schedule: Path | None,
    threads: int | None,
    cpu: str = "native",
    stem: Path | None = None,
    executable: bool = False,
    device: str = "cpu",
) -> Module:
    if threads is not None:
        set_num_threads(threads)
    backend = Backend(graph)
    compiler = backend.get_compiler(stem is not None and not executable, executable, stem, cpu=cpu, device=device)
    return compiler.compile(None if schedule is None else Schedule.from_json(schedule.read_bytes(), backend))


def _say(text: str, *, error: bool = False) -> None:
    """Prints with control characters escaped, so that a name cannot drive the terminal."""
    plain = printable(text, keep="\n\t")
    stream = sys.stderr if error else sys.stdout
    print(
        plain.encode(stream.encoding or "utf-8", "backslashreplace").decode(stream.encoding or "utf-8"),
        file=stream,
    )


def main() -> None:
    try:
        app(prog_name="tilery")
    except (TileryError, OSError, MemoryError) as problem:
        message = str(problem) or "out of memory"
        if isinstance(problem, OSError) and problem.filename:
            message = f"{problem.filename2 or problem.filename}: {problem.strerror}"
        _say(f"error: {message}", error=True)
        sys.exit(1)
