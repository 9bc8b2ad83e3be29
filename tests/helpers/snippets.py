"""Follows a page of the docs in the current folder. It needs only Tilery, so it can check an installation."""

import io
import linecache
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

_SNIPPET = re.compile(r"```(python|sh)\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


def follow(page, has_torch=True):
    scope = {"__name__": "__main__"}
    for language, code, shown in _SNIPPET.findall(page.read_text(encoding="utf-8")):
        if not has_torch and "import torch" in code:
            continue
        printed = _python(code, scope, f"<{page.name} {len(code)}>") if language == "python" else _commands(code)
        if shown:  # the lanes are those of the machine that the page was written on
            assert re.sub(r"\d+ lanes", "", printed) == re.sub(r"\d+ lanes", "", shown), printed


def _python(code, scope, cell):
    linecache.cache[cell] = (len(code), None, code.splitlines(keepends=True), cell)  # as in a notebook
    with redirect_stdout(io.StringIO()) as printed:
        exec(compile(code, cell, "exec"), scope)
    return printed.getvalue()


def _commands(code):
    printed = ""
    for program, *arguments in (shlex.split(line, comments=True) for line in code.splitlines()):
        if program != "make":  # CI runs those itself
            installed = Path(sys.executable).with_name(Path(program).name)
            printed += subprocess.check_output([installed, *arguments], encoding="utf-8")
    return printed


if __name__ == "__main__":
    for name in sys.argv[1:]:
        follow(Path(name), has_torch=False)
