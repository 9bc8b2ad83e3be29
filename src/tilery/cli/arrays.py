"""Reads and writes the .npy files that the command takes and gives."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from tilery.dtypes import BFLOAT16, Array
from tilery.errors import ArgumentError
from tilery.storage import replacing


def read_array(path: Path, wanted_dtype: str | None) -> Array:
    """Maps the file, so a header that claims more than the file holds costs nothing. Nothing is unpickled."""
    with path.open("rb") as file:
        if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
            raise ArgumentError(f"{path} is not a .npy file; write one array with numpy.save")
    try:
        array = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except Exception as problem:  # NumPy's header parser raises many kinds
        raise ArgumentError(f"{path} is damaged, cut short, or holds objects instead of numbers: {problem}") from None
    # The format has no name for bfloat16: numpy.save writes it as two opaque bytes.
    return array.view(BFLOAT16.numpy) if wanted_dtype == BFLOAT16.name and array.dtype == "V2" else array


def write_arrays(paths: Sequence[Path], arrays: Sequence[Array]) -> None:
    """No file changes until all are written."""
    with ExitStack() as drafts:
        for path, array in zip(paths, arrays, strict=True):
            with drafts.enter_context(replacing(path)).open("wb") as file:
                np.save(file, array)
