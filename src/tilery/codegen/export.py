"""Links compiled code into a shared library or an executable that needs neither Python nor Tilery."""

import ctypes
import ctypes.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

from tilery import config
from tilery.codegen.cache import Artifact
from tilery.codegen.support import support_code
from tilery.dtypes import Array
from tilery.errors import CompileError, brief
from tilery.ir.expressions import Buffer
from tilery.storage import replacing, write_whole
from tilery.target import CACHE_LINE, Target, host

MAX_SYMBOL_LENGTH = 200
_CHECKED_FEATURES = {"sse4.2", "avx", "avx2", "fma", "bmi2", "avx512f", "avx512vl", "avx512bw", "avx512dq"}

_KEYWORDS = """
    alignas alignof asm auto bool break case catch char class const constexpr continue default delete do double
    else enum explicit export extern false float for friend goto if inline int long mutable namespace new nullptr
    operator private protected public register restrict return short signed sizeof static static_assert struct
    switch template this thread_local throw true try typedef typename typeof union unsigned using virtual void
    volatile while and and_eq bitand bitor compl not not_eq or or_eq xor xor_eq
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Bundle:
    """A compiled program with its data. `main` takes inputs, outputs and `bound`; `prepare`, the other two."""

    name: str
    target: Target
    artifact: Artifact
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    bound: Sequence[Buffer]
    constants: Mapping[Buffer, Array]
    derived: Sequence[Buffer]


def check_symbol(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or name in _KEYWORDS or len(name) > MAX_SYMBOL_LENGTH:
        raise CompileError(
            f"the graph's name becomes its symbol, so it must be a C identifier of at most {MAX_SYMBOL_LENGTH} "
            f"characters; got {brief(name)}. Use letters, digits and underscores, and no keyword"
        )


def export(bundle: Bundle, path: Path, header_path: Path, *, executable: bool) -> None:
    linker = _linker()
    if bundle.target.architecture != host().architecture:
        raise CompileError(f"export: code for {bundle.target.architecture} cannot be linked on {host().architecture}")
    _check_name_is_free(bundle.name)
    with tempfile.TemporaryDirectory() as name, replacing(path.absolute()) as draft:
        folder = Path(name)
        (folder / "kernels.o").write_bytes(bundle.artifact.code)
        (folder / "support.o").write_bytes(support_code(bundle.target))
        (folder / "entry.c").write_text(_entry_source(bundle, folder))
        # Workers outlive a dlclose, so the library must stay mapped.
        kind = ["-DTILERY_EXECUTABLE"] if executable else ["-shared", *["-Wl,-z,nodelete"] * (sys.platform == "linux")]
        command = [
            *linker,
            "-O1",
            "-w",
            "-fPIC",
            "-pthread",
            *kind,
            "entry.c",
            "kernels.o",
            "support.o",
            "-lm",
            "-o",
            str(draft),
        ]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            raise CompileError(f"export: {linker[0]} failed to link {bundle.name!r}:\n{result.stderr[-2000:]}")
    write_whole(header_path, header_text(bundle).encode())


def _linker() -> list[str]:
    given = shlex.split(os.environ.get("CC", ""))
    for command in [given] if given else (["cc"], ["gcc"], ["clang"]):
        if found := shutil.which(command[0]):
            return [str(Path(found).absolute()), *command[1:]]
    problem = "CC names none that exists" if given else "none of cc, gcc and clang is on PATH"
    raise CompileError(
        f"export needs a linker, and {problem}. "
        "Install a C toolchain, or set CC. Compiling and running in Python need none"
    )


def _check_name_is_free(name: str) -> None:
    """A library that defined one of the C library's symbols would replace it for the whole process."""
    libraries = [ctypes.CDLL(ctypes.util.find_library(library)) for library in ("c", "m")]
    if name == "main" or name.startswith(("tilery_", "__")) or any(hasattr(each, name) for each in libraries):
        raise CompileError(f"export: the name {name!r} is taken by C or by Tilery; give the graph another")


def _parameters(bundle: Bundle) -> list[tuple[str, Buffer]]:
    """Each parameter's declaration. The prefix keeps a tensor's name from meaning anything else in C."""
    return [
        (f"{qualifier}{buffer.dtype.c_name} *{role}{place}{_suffix(buffer.name)}", buffer)
        for role, qualifier, buffers in (("input", "const ", bundle.inputs), ("output", "", bundle.outputs))
        for place, buffer in enumerate(buffers)
    ]


def _suffix(name: str) -> str:
    return f"_{name}" if re.fullmatch(r"[A-Za-z]\w{0,40}", name, re.ASCII) else ""


def header_text(bundle: Bundle) -> str:
    parameters = _parameters(bundle)
    lines = [
        f"    {declaration}{',' * (place < len(parameters) - 1)}  /* {buffer.dtype}{list(buffer.shape)} */"
        for place, (declaration, buffer) in enumerate(parameters)
    ]
    return _template("header.h").substitute(name=bundle.name, cpu=bundle.target.cpu, parameters="\n".join(lines))


def _entry_source(bundle: Bundle, folder: Path) -> str:
    """Also writes the constants into `folder`, for the assembler to include."""
    places: dict[Buffer, str] = {}
    with (folder / "constants.bin").open("wb") as file:
        for buffer, array in bundle.constants.items():
            places[buffer] = f"tilery_constants + {file.tell()}"
            file.write(array.tobytes() + bytes(-array.nbytes % CACHE_LINE))
    derived_bytes = 0
    for buffer in bundle.derived:
        places[buffer] = f"tilery_derived + {derived_bytes}"
        derived_bytes += buffer.nbytes + -buffer.nbytes % CACHE_LINE
    arguments = [*bundle.inputs, *bundle.outputs]
    names = [f"argument{place}" for place in range(len(arguments))]
    needed = sorted(bundle.target.features & _CHECKED_FEATURES)
    return _template("entry.c").substitute(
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


def _template(name: str) -> Template:
    return Template((Path(__file__).with_name("support") / f"{name}.in").read_text())
