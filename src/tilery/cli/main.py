"""The commands. Output is plain text, since it quotes names from users' files."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from tilery import config
from tilery.arrays.files import open_contents
from tilery.backends.backend import Backend
from tilery.backends.module import Module
from tilery.backends.registry import BACKENDS, backend_named
from tilery.backends.validation import random_inputs
from tilery.cli import hardware, inspection
from tilery.cli.arrays import output_files, read_inputs, write_outputs
from tilery.cli.bench import measure, report_text
from tilery.cli.targets import FORMS, workload
from tilery.errors import ArgumentError, TileryError, printable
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
BackendName = Annotated[str, typer.Option("--backend", help=f"One of {', '.join(BACKENDS)}.")]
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
    backend: BackendName = "llvm",
) -> None:
    """Run on arrays, and print or save the outputs."""
    graph = workload(target).graph
    out = out and output_files(graph, out)
    arrays = read_inputs(graph, inputs) if inputs else []
    module = _compile(backend_named(backend)(graph), schedule, threads)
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
    backends: Annotated[str, typer.Option("--backend", help=f"One or more of {','.join(BACKENDS)}.")] = "llvm",
) -> None:
    """Check and time, beside NumPy and the machine's measured FMA peak."""
    work, names = workload(target), [name.strip() for name in backends.split(",")]
    chosen = {name: backend_named(name)(work.graph) for name in names}
    results = measure(work, {name: _compile(backend, schedule, threads) for name, backend in chosen.items()}, rounds)
    if not as_json:
        _say(report_text(target, results))
        return
    described = {name: asdict(result) for name, result in results.items()}
    _say(json.dumps({"target": target, **described[names[0]], "backends": described}))


@app.command()
def explain(
    target: Target,
    asm: Annotated[bool, typer.Option("--asm", help="Also print the assembly.")] = False,
    cpu: Cpu = "native",
    device: Annotated[str, typer.Option(help="An NPU, whose memories the buffers must fit.")] = "cpu",
    schedule: ScheduleFile = None,
    threads: Threads = None,
    backend: BackendName = "llvm",
) -> None:
    """Show each kernel's loops, registers, scratch and tails, and why anything is not vectorised or fused."""
    module = _compile(backend_named(backend)(workload(target).graph), schedule, threads, cpu=cpu, device=device)
    _say(module.explain() + (f"\n\n{module.assembly()}" if asm else ""))


@app.command()
def export(
    target: Target,
    out: Annotated[str | None, typer.Option("--out", "-o", help="A folder, or a path without suffix.")] = None,
    executable: Annotated[bool, typer.Option("--executable", help="Write a program instead of a library.")] = False,
    cpu: Cpu = "native",
    schedule: ScheduleFile = None,
    threads: Threads = None,
    backend: BackendName = "llvm",
    form: Annotated[str, typer.Option("--format", help="binary, or c for source code.")] = "binary",
) -> None:
    """Write a shared library or C source, and a C header, that need neither Python nor Tilery."""
    if executable and form == "c":
        raise ArgumentError("export: --executable makes a binary; choose it or --format c")
    graph = workload(target).graph
    stem = Path(out or "")
    if stem.is_dir() or (out or "").endswith("/"):
        stem /= graph.name
    if stem.suffix in (".so", ".exe", ".c"):
        stem = stem.with_suffix("")
    module = _compile(backend_named(backend)(graph), schedule, threads, cpu=cpu, dump_file=stem, executable=executable)
    if not executable:  # which the compiler has written already
        module.export(format=form)
    _say(f"wrote {f'{stem}.c' if form == 'c' else module.file_name} and {stem}.h")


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


def _compile(backend: Backend, schedule: Path | None, threads: int | None, **options: Any) -> Module:
    if threads is not None:
        set_num_threads(threads)
    compiler = backend.get_compiler(**options)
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
