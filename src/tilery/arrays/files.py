"""Loads and saves safetensors files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from tilery.arrays.header import METADATA, Entry, lay_out, read_header
from tilery.arrays.interchange import as_stored_array
from tilery.arrays.ndarray import Ndarray
from tilery.arrays.payloads import ingest, would_map, write_payload
from tilery.arrays.shapes import Margins, padded_dims
from tilery.arrays.shards import is_index, model_file, read_index
from tilery.arrays.sources import ClosedFile, MappedFile, OpenFile, Source
from tilery.dtypes import Array, DType, as_stored_dtype
from tilery.errors import ArgumentError, TensorFileError, brief
from tilery.storage import replacing, reserve

MAX_OPEN_SHARDS = 16

FilePath: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor in a file."""

    name: str
    entry: Entry
    source: Source

    @property
    def dtype(self) -> DType:
        if isinstance(self.entry.dtype, str):
            raise TensorFileError(
                f"{self.source.name}: tensor {brief(self.name)} has the dtype {brief(self.entry.dtype)}, "
                "which Tilery cannot represent; the other tensors can still be read"
            )
        return self.entry.dtype

    @property
    def maps(self) -> bool:
        can_map = isinstance(self.source, MappedFile) and not isinstance(self.entry.dtype, str)
        return can_map and would_map(self.dtype, self.entry.dims, self.entry.offset)

    def ingest(self, margins: Margins | None = None) -> Ndarray:
        dims = self.entry.dims if margins is None else padded_dims(self.entry.dims, margins)
        return ingest(self.source, self.entry.offset, self.dtype, dims, margins, isinstance(self.source, MappedFile))[0]


@dataclass(frozen=True)
class Contents:
    """What the headers of a file, or of a model's shards, say."""

    name: str
    tensors: dict[str, Stored]
    metadata: dict[str, str]


class TensorFile(Mapping[str, Ndarray]):
    """Tensors by name, each read when it is first asked for and then kept."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._taken: dict[str, Ndarray] = {}

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._contents.metadata)

    def __getitem__(self, name: str) -> Ndarray:
        if name in self._taken:
            return self._taken[name]
        return self._taken.setdefault(name, self._read(self._contents.tensors[name]))

    def _read(self, stored: Stored) -> Ndarray:
        return stored.ingest()

    def __contains__(self, name: object) -> bool:
        return name in self._contents.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents.tensors)

    def __len__(self) -> int:
        return len(self._contents.tensors)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} tensors from {self._contents.name!r}>"


def load(path: FilePath, mmap: bool = True) -> TensorFile:
    """Opens a safetensors file, an index of shards, or the folder of either, and reads only the headers."""
    return TensorFile(open_contents(path, mmap))


def save(path: FilePath, tensors: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> None:
    """Writes a safetensors file. Whatever happens, `path` is the old file or the whole new one."""
    arrays, strings = named_arrays(tensors, "save"), _checked_metadata({} if metadata is None else metadata)
    with saving(path) as file:
        write_tensors(file, arrays, strings)


def open_contents(path: FilePath, mmap: bool) -> Contents:
    location = _as_path(path)
    file = OpenFile(model_file(location) if location.is_dir() else location)
    if not is_index(file):
        return _contents(file, mmap, keep_open=True)
    index = read_index(file)
    shards: dict[Path, Contents] = {}
    for name, shard in index.shard_of.items():
        if shard not in shards:
            shards[shard] = _contents(_open_shard(shard, file), mmap, keep_open=len(shards) < MAX_OPEN_SHARDS)
        if name not in shards[shard].tensors:
            raise TensorFileError(f"{file.name}: it places tensor {brief(name)} in {shard}, which does not have it")
    metadata = {key: value for shard in shards.values() for key, value in shard.metadata.items()}
    tensors = {name: shards[shard].tensors[name] for name, shard in index.shard_of.items()}
    return Contents(file.name, tensors, metadata | index.metadata)


def _open_shard(shard: Path, index: OpenFile) -> OpenFile:
    try:
        return OpenFile(shard)
    except OSError as problem:
        raise TensorFileError(f"{index.name}: its shard {shard} cannot be opened: {problem.strerror}") from None


def _contents(file: OpenFile, mmap: bool, keep_open: bool) -> Contents:
    header = read_header(file)
    source: Source = file if keep_open else ClosedFile(file)
    if mmap:
        with suppress(OSError):
            source = MappedFile(file)
    tensors = {name: Stored(name, entry, source) for name, entry in header.entries.items()}
    return Contents(file.name, tensors, header.metadata)


def named_arrays(
    tensors: Mapping[str, Any], what: str, view: Callable[[Any, str], Array] = as_stored_array
) -> dict[str, Array]:
    if not isinstance(tensors, Mapping):
        raise ArgumentError(f"{what}: expected a mapping from names to arrays, got {type(tensors).__name__}")
    for name in tensors:
        if not isinstance(name, str) or name == METADATA:
            raise ArgumentError(f"{what}: a tensor's name is a string other than {METADATA!r}, got {brief(name)}")
    return {name: view(value, f"{what}: tensor {brief(name)}") for name, value in tensors.items()}


@contextmanager
def saving(path: FilePath) -> Iterator[BinaryIO]:
    location = _as_path(path)
    if location.is_dir() or location.suffix.lower() == ".json":
        raise ArgumentError(f"{location} is a folder or an index; tensors are saved as one .safetensors file")
    try:
        with replacing(location, durable=True) as draft, draft.open("wb") as file:
            yield file
    except OSError as problem:
        if problem.errno is not None:
            problem.filename = str(location)  # instead of the draft, or of nothing
        raise


def write_tensors(file: BinaryIO, tensors: Mapping[str, Array | Stored], metadata: Mapping[str, str]) -> None:
    entries = {
        name: tensor.entry
        if isinstance(tensor, Stored)
        else Entry(as_stored_dtype(tensor.dtype, name), tensor.shape, tensor.nbytes)
        for name, tensor in tensors.items()
    }
    header, order = lay_out(entries, metadata)
    reserve(file, len(header) + sum(entry.nbytes for entry in entries.values()))
    file.write(header)
    for name in order:
        tensor = tensors[name]
        if isinstance(tensor, Stored):
            for piece in tensor.source.pieces(tensor.entry.offset, tensor.entry.nbytes):
                write_payload(piece, file)
        else:
            write_payload(tensor, file)


def _checked_metadata(metadata: Mapping[str, str]) -> Mapping[str, str]:
    if not isinstance(metadata, Mapping) or not all(
        isinstance(text, str) for pair in metadata.items() for text in pair
    ):
        raise ArgumentError(f"save: metadata must map strings to strings, got {brief(metadata)}")
    return metadata


def _as_path(path: FilePath) -> Path:
    try:
        return Path(os.fsdecode(path))
    except TypeError:
        raise ArgumentError(f"expected a file's path, got {brief(path)}") from None
