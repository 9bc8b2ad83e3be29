"""The subcommands. Output is plain text, since it quotes names from users' files."""

import json
import sys
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from tilery.arrays.files import open_contents
from tilery.backends.backend import Backend, backend_named
from tilery.backends.compilation import parameter_of
from tilery.backends.compiling import backend_for, compile_with
from tilery.backends.module import Module
from tilery.backends.triton.module import GpuModule
from tilery.backends.validation import random_inputs
from tilery.cli import hardware, inspection
from tilery.cli.arrays import output_files, read_inputs, write_outputs
from tilery.cli.bench import measure, measure_on_gpu, report_text
from tilery.cli.profiling import profile, profile_text
from tilery.cli.targets import FORMS, Workload, open_sizes, workload
from tilery.cli.tuning import fastest_sample_text, result_text, showing_progress
from tilery.codegen.loader.shared_runtime import set_num_threads
from tilery.codegen.registry import BACKENDS
from tilery.runtime.devices import as_device
from tilery.schedule import DescriptSpace
from tilery.schedule.scheduler import Schedule
from tilery.support import config
from tilery.support.atomic_files import write_whole
from tilery.support.errors import (
    ArgumentError,
    GraphError,
    ScheduleError,
    TileryError,
    UnsupportedModelError,
    printable,
)
from tilery.tuning import RayExecutor, plots, tuner
from tilery.tuning.search import SEARCHES
from tilery.tuning.tuner import DEFAULT_SECONDS

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

TargetName = Annotated[
    str,
    typer.Argument(
        metavar="TARGET", help=f"A graph file, an .onnx file, or one of {FORMS}. A shorthand may end in :DTYPE."
    ),
]
ScheduleFile = Annotated[
    Path | None, typer.Option("--schedule", help="A schedule saved as JSON, instead of the default.")
]
Threads = Annotated[int | None, typer.Option("--threads", "-t", help="Instead of TILERY_NUM_THREADS, or every core.")]
BackendName = Annotated[str, typer.Option("--backend", help=f"One of {', '.join(BACKENDS)}. A GPU gets triton.")]
DeviceName = Annotated[str, typer.Option("--device", help="cpu, or a GPU such as cuda or cuda:1.")]
Tf32 = Annotated[bool, typer.Option("--tf32", help="Let a GPU round the operands of float32 products to TF32.")]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", help="For a model: INPUT=1x3x224x224, or SYMBOL=8. It may be repeated.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Untuned = Annotated[bool, typer.Option("--untuned", help="Use default schedules, whatever tuning has found.")]
CpuName = Annotated[str, typer.Option("--cpu", help="An LLVM CPU name, such as haswell or neoverse-n1.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        _say(f"tilery {config.VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Compile, run, time, tune and export tensor programs, and look into tensor files."""


@app.command()
def run(
    target: TargetName,
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(help="Safetensors files with inputs by name, and a .npy file for each other; else random."),
    ] = None,
    out: Annotated[
        list[Path] | None, typer.Option("--out", "-o", help="A .npy file for each output, or one .safetensors file.")
    ] = None,
    shapes: Shapes = None,
    schedule: ScheduleFile = None,
    threads: Threads = None,
    backend: BackendName = "llvm",
    device: DeviceName = "cpu",
    tf32: Tf32 = False,
) -> None:
    """Run on arrays, and print or save the outputs."""
    kind = _backend(backend, device, takes_npu=False)
    graph = (_workload if inputs else _sized_workload)(target, shapes, kind).graph
    graph = graph.without_state()  # no input file changes: each state's new value is a further output
    out = out and output_files(graph, out)
    arrays = read_inputs(graph, inputs) if inputs else []
    module = _compile(kind(graph), schedule, threads, device=device, tf32=tf32)
    if not inputs:
        parameters = list(map(parameter_of, module.specialised().graph.inputs_nodes))
        arrays = random_inputs(parameters, for_model=graph.is_model)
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
    target: TargetName,
    as_json: AsJson = False,
    by_layer: Annotated[bool, typer.Option("--profile", help="Also show the time of each layer.")] = False,
    rounds: Annotated[int, typer.Option(min=1, help="Interleaved rounds, of which the median counts.")] = 9,
    shapes: Shapes = None,
    schedule: ScheduleFile = None,
    threads: Threads = None,
    backends: Annotated[str, typer.Option("--backend", help=f"One or more of {','.join(BACKENDS)}.")] = "llvm",
    untuned: Untuned = False,
    device: DeviceName = "cpu",
    tf32: Tf32 = False,
) -> None:
    """Check and time, on the CPU beside NumPy and the machine's measured FMA peak."""
    kinds = [_backend(name.strip(), device, takes_npu=False) for name in backends.split(",")]
    if len(kinds) > 1 and any(kind.name == "triton" for kind in kinds):
        raise ArgumentError("bench: the triton back end has a clock of its own, so it is timed alone")
    work = _sized_workload(target, shapes, kinds[0])
    tuned = not untuned and len(set(kinds)) == 1  # back ends are compared on one schedule
    modules = {
        kind.name: _compile(kind(work.graph), schedule, threads, tuned=tuned, device=device, tf32=tf32)
        for kind in kinds
    }
    if isinstance(first := modules[kinds[0].name].specialised(), GpuModule):
        measured = measure_on_gpu(work, first, rounds)
        text, report = measured.text(target), {"target": target, **asdict(measured)}
    else:
        results = measure(work, modules, rounds)
        described = {name: asdict(result) for name, result in results.items()}
        text, report = (
            report_text(target, results),
            {"target": target, **described[kinds[0].name], "backends": described},
        )
    layers = (
        profile(first, random_inputs(first.executable.inputs, for_model=work.graph.is_model), rounds)
        if by_layer
        else []
    )
    if not as_json:
        _say(text + (f"\n\n{profile_text(layers)}" if by_layer else ""))
        return
    _say(json.dumps(report | ({"layers": list(map(asdict, layers))} if by_layer else {})))


@app.command()
def tune(
    target: TargetName,
    trials: Annotated[int | None, typer.Option(min=0, help="Stop after this many new trials.")] = None,
    seconds: Annotated[float | None, typer.Option(help="Stop after about this long; by default a minute.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the search.")] = 0,
    search: Annotated[str, typer.Option(help=f"One of {', '.join(SEARCHES)}.")] = "guided",
    database: Annotated[Path | None, typer.Option(help="Keep the trials in this SQLite file.")] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", dir_okay=False, help="Write the schedule as JSON.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the search and a roofline, as .png, .svg or .pdf.")] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run the trials on this Ray cluster.")] = None,
    spec: Annotated[Path | None, typer.Option("--space", help="Try only the schedules of this YAML spec.")] = None,
    node: Annotated[str | None, typer.Option(help="The node that the spec is for; by default the output.")] = None,
    shapes: Shapes = None,
    threads: Threads = None,
    backend: BackendName = "llvm",
    device: DeviceName = "cpu",
    tf32: Tf32 = False,
) -> None:
    """Search for faster schedules, which the other commands and tilery.compile then use."""
    if node is not None and spec is None:
        raise ArgumentError("--node says which node a --space is for, so it needs one")
    kind = _backend(backend, device, takes_npu=False)
    if kind.name == "triton" and (out or plot or ray or spec):
        raise ArgumentError("--out, --plot, --ray and --space are for the CPU; a GPU's tilings stay in the database")
    graph = _sized_workload(target, shapes, kind).graph
    space = None if spec is None else DescriptSpace(graph, spec.read_bytes(), node=node)
    if threads is not None:
        set_num_threads(threads)
    if plot is not None:
        plots.check_drawable(plot)
    if trials is None and seconds is None:
        seconds = DEFAULT_SECONDS
    try:
        with RayExecutor(ray) if ray else nullcontext() as executor, showing_progress(trials, seconds) as on_trial:
            for node, reason in executor.left_out.items() if executor else ():
                _say(f"node {node[:8]} is not used: {reason}", error=True)
            result = tuner.tune(
                graph, trials, seconds, seed, database, executor,
                search=search, on_trial=on_trial, space=space, backend=kind.name, device=device, tf32=tf32,
            )  # fmt: skip
    except KeyboardInterrupt:
        _say("stopped. The trials are kept: run it again to go on, or with --trials 0 to choose among them", error=True)
        raise typer.Exit(130) from None
    _say(result_text(target, result))
    if space is not None:
        _say(fastest_sample_text(result))
    if out is not None:
        write_whole(out, f"{result.schedule.to_json()}\n".encode())
    if plot is not None:
        plots.draw(result, plot)


@app.command()
def explain(
    target: TargetName,
    asm: Annotated[bool, typer.Option("--asm", help="Also print the assembly.")] = False,
    cpu: CpuName = "native",
    device: Annotated[
        str, typer.Option(help="A GPU such as cuda, or an NPU, whose memories the buffers must fit.")
    ] = "cpu",
    shapes: Shapes = None,
    schedule: ScheduleFile = None,
    threads: Threads = None,
    backend: BackendName = "llvm",
    untuned: Untuned = False,
    tf32: Tf32 = False,
) -> None:
    """Show each kernel's loops, registers, scratch and tails, and why anything is not vectorised or fused.

    For a GPU it shows each launch, with its Triton source.
    """
    graph = _workload(target, shapes, kind := _backend(backend, device, takes_npu=True)).graph
    if reason := graph.why_specialised:
        _say(f"it is compiled for each new set of sizes, because of this:\n  {reason}", error=True)
    if reason or schedule or kind.translator or as_device(device).memory:
        graph = _sized_workload(target, shapes, kind).graph
    module = _compile(kind(graph), schedule, threads, tuned=not untuned, cpu=cpu, device=device, tf32=tf32)
    _say(module.explain() + (f"\n\n{module.assembly()}" if asm else ""))


@app.command()
def export(
    target: TargetName,
    out: Annotated[str | None, typer.Option("--out", "-o", help="A folder, or a path without suffix.")] = None,
    executable: Annotated[bool, typer.Option("--executable", help="Write a program instead of a library.")] = False,
    cpu: CpuName = "native",
    shapes: Shapes = None,
    schedule: ScheduleFile = None,
    threads: Threads = None,
    backend: BackendName = "llvm",
    form: Annotated[str, typer.Option("--format", help="binary, or c for source code.")] = "binary",
) -> None:
    """Write a shared library or C source, and a C header, that need neither Python nor Tilery."""
    if executable and form == "c":
        raise ArgumentError("export: --executable makes a binary; choose it or --format c")
    graph = workload(target, shapes or ()).graph
    if graph.is_model and (executable or graph.why_specialised) and (symbols := open_sizes(graph)):
        remedy = " ".join(f"--shape {name}=N" for name in symbols)
        raise ArgumentError(f"export needs every size: {graph.why_specialised or 'it is an executable'}; give {remedy}")
    stem = Path(out or "")
    if stem.is_dir() or (out or "").endswith("/"):
        stem /= graph.name
    if stem.suffix in (".so", ".exe", ".c"):
        stem = stem.with_suffix("")
    module = _compile(backend_named(backend)(graph), schedule, threads, cpu=cpu, dump_file=stem, executable=executable)
    if not executable:  # which the compiler has written already
        module.export(format=form)
    files = f"{stem}.c" if form == "c" else module.file_name + f", {stem}.safetensors" * graph.is_model
    _say(f"wrote {files} and {stem}.h")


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
    """List this CPU as it was detected, the GPUs, and the NPUs that can be emulated."""
    _say(json.dumps(hardware.report()) if as_json else hardware.text())


def _backend(name: str, device: str, *, takes_npu: bool) -> type[Backend]:
    """It fails for a missing GPU before a large model is read."""
    if (found := as_device(device)).memory and not takes_npu:
        raise ArgumentError(f"--device is cpu or a GPU here; {found.name} is emulated, and only explain takes it")
    return backend_for(found, name)


def _workload(target: str, shapes: list[str] | None, backend: type[Backend]) -> Workload:
    """Tensor cores do a direct convolution faster than Winograd's."""
    return workload(target, shapes or (), uses_winograd=backend.name != "triton")


def _sized_workload(target: str, shapes: list[str] | None, backend: type[Backend]) -> Workload:
    """The target, with 1 for each size that a model leaves open."""
    work = _workload(target, shapes, backend)
    if not work.graph.is_model or not (assumed := [f"{name}=1" for name in open_sizes(work.graph)]):
        return work
    _say(f"assuming {', '.join(assumed)}; --shape sets other sizes", error=True)
    try:
        return _workload(target, [*(shapes or ()), *assumed], backend)
    except UnsupportedModelError:
        raise
    except GraphError as problem:
        raise GraphError(f"the assumed sizes may be too small; give --shape. {problem}") from None


def _compile(
    backend: Backend, schedule: Path | None, threads: int | None, *, tuned: bool = True, **options: Any
) -> Module:
    if threads is not None:
        set_num_threads(threads)
    try:
        given = None if schedule is None else Schedule.from_json(schedule.read_bytes(), backend)
    except ScheduleError as problem:
        raise ScheduleError(f"{schedule}: {problem}") from None
    return compile_with(backend.get_compiler(**options), given, tuned=tuned)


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
