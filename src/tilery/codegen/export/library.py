"""Links compiled code into a shared library or an executable."""

import sys
import tempfile
from pathlib import Path

from tilery import config
from tilery.codegen.export.interface import Bundle, check_name_is_free, header_text, placed
from tilery.codegen.support import support_code, template
from tilery.codegen.tools import c_compiler, run_tool
from tilery.errors import CompileError
from tilery.storage import replacing, write_whole
from tilery.target import CACHE_LINE, host

_CHECKED_FEATURES = {"sse4.2", "avx", "avx2", "fma", "bmi2", "avx512f", "avx512vl", "avx512bw", "avx512dq"}


def export_library(bundle: Bundle, path: Path, header_path: Path, *, executable: bool) -> None:
    linker = c_compiler("export needs a linker")
    if bundle.target.architecture != host().architecture:
        raise CompileError(f"export: code for {bundle.target.architecture} cannot be linked on {host().architecture}")
    check_name_is_free(bundle.name)
    with tempfile.TemporaryDirectory() as name, replacing(path.absolute()) as draft:
        folder = Path(name)
        (folder / "kernels.o").write_bytes(bundle.artifact.code)
        (folder / "support.o").write_bytes(support_code(bundle.target))
        (folder / "entry.c").write_text(_entry_source(bundle, folder))
        # Workers outlive a dlclose, so the library must stay mapped.
        kind = ["-DTILERY_EXECUTABLE"] if executable else ["-shared", *["-Wl,-z,nodelete"] * (sys.platform == "linux")]
        files = ["entry.c", "kernels.o", "support.o", "-lm"]
        run_tool([*linker, "-O1", "-w", "-fPIC", "-pthread", *kind, *files, "-o", str(draft)], folder=folder)
    threads = "TILERY_NUM_THREADS is read at the first call, which also checks that the CPU has the instructions."
    write_whole(header_path, header_text(bundle, threads).encode())


def _entry_source(bundle: Bundle, folder: Path) -> str:
    """Also writes the constants into `folder`, for the assembler to include."""
    with (folder / "constants.bin").open("wb") as file:
        for array in bundle.constants.values():
            file.write(array.tobytes() + bytes(-array.nbytes % CACHE_LINE))
    derived, derived_bytes = placed(bundle.derived, "tilery_derived")
    places = placed(list(bundle.constants), "tilery_constants")[0] | derived
    arguments = [*bundle.inputs, *bundle.outputs]
    names = [f"argument{place}" for place in range(len(arguments))]
    needed = sorted(bundle.target.features & _CHECKED_FEATURES)
    return template("entry.c").substitute(
        name=bundle.name,
        cpu=bundle.target.cpu,
        supported=" && ".join(f'__builtin_cpu_supports("{feature}")' for feature in needed) or "1",
        max_threads=config.MAX_THREADS,
        shared_bytes=bundle.artifact.shared_bytes,
        worker_bytes=bundle.artifact.worker_bytes,
        derived_bytes=derived_bytes,
        prepares=int(bool(bundle.derived)),
        prepare_buffers=", ".join([*places.values(), "0"]),
        parameters=", ".join(f"void *{name}" for name in names),
        main_buffers=", ".join([*names, *(places[buffer] for buffer in bundle.bound)]),
        input_count=len(bundle.inputs),
        sizes=", ".join(str(buffer.nbytes) for buffer in arguments),
        arguments=", ".join(f"buffers[{place}]" for place in range(len(arguments))),
    )
