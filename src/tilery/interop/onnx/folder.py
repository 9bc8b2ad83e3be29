"""The files of one model. Large ones are mapped, so that no weight is in memory before it is packed."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilery.arrays.mapping import map_bytes
from tilery.dtypes import Array
from tilery.errors import GraphError, brief

MAPPED_BYTES = 1 << 24
"""A smaller file is read whole, and may then change."""
OWN_FILE = "\0"
"""As a location, the model's own file. No real file can have that name."""


@dataclass(frozen=True)
class _File:
    path: Path
    content: Array
    state: tuple[int, ...]
    touched: int
    """Unlike the time of modification, this cannot be set back."""

    @property
    def is_mapped(self) -> bool:
        return len(self.content) >= MAPPED_BYTES


def _state(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class Folder:
    """Without a path it is that of a model in memory, which has no files."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._files: dict[str, _File] = {}

    @property
    def locations(self) -> list[str]:
        """Of the files that have been read."""
        return list(self._files)

    def content(self, location: str) -> Array:
        if location not in self._files:
            with (path := self._path_of(location)).open("rb") as file:
                status = os.fstat(file.fileno())
                if status.st_size < MAPPED_BYTES:
                    content = np.frombuffer(file.read(), np.uint8)
                else:
                    content = map_bytes(file.fileno(), 0, status.st_size, read_only=True)
            self._files[location] = _File(path, content, _state(status), status.st_ctime_ns)
        return self._files[location].content

    def fingerprint(self, location: str) -> object:
        """Changes when the file does. A small one can be rewritten within one tick of the clock, so it is hashed."""
        content, file = self.content(location), self._files[location]
        return (
            (str(file.path), file.state, file.touched) if file.is_mapped else hashlib.sha256(content.data).hexdigest()
        )

    def place_of(self, array: Array) -> tuple[str, int] | None:
        """The location and offset of a view of a mapped file."""
        for location, file in self._files.items():
            if file.is_mapped and 0 <= (offset := array.ctypes.data - file.content.ctypes.data) < len(file.content):
                return location, offset
        return None

    def check_unchanged(self) -> None:
        """A file that was replaced or deleted lives on in its mapping; one that was written over does not."""
        for file in self._files.values():
            now = _state(file.path.stat()) if file.is_mapped and file.path.exists() else file.state
            if now != file.state and now[:2] == file.state[:2]:
                raise GraphError(f"{file.path} has changed since it was imported; import it again")

    def _path_of(self, location: str) -> Path:
        if self.path is None:
            raise GraphError(
                f"its data are in the file {brief(location)}, so give the model's path and not a ModelProto"
            )
        if location == OWN_FILE:
            return self.path
        given, folder = Path(location.replace("\0", "")), self.path.parent.resolve()
        path = (folder / given).resolve()
        # A download cache links each file of a model to one store, so the store counts as its folder too.
        is_inside = path.is_relative_to(folder) or path.parent == self.path.resolve().parent
        if not is_inside or given.is_absolute() or ".." in given.parts:
            raise GraphError(f"its data file {brief(location)} is outside the model's folder")
        if not path.is_file():
            raise GraphError(f"its data file {brief(location)} is missing from {folder}")
        return path
