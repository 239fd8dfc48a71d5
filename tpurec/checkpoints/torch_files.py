"""Reads what `torch.save` and `torch.distributed.checkpoint` write, without running its pickles.

Tensors are mapped into memory, so only the rows that are asked for are read.
"""

import contextlib
import functools
import io
import math
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint import metadata

from tpurec.checkpoints.contents import DamagedCheckpoint, RowIndex, SavedArray
from tpurec.compat.state_dicts import load_metadata, offset_in_file

DCP_METADATA = ".metadata"

Checks = list[Callable[[], object]]


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except Exception as error:  # a broken pickle can raise anything
        if named := re.search(r"GLOBAL (\S+) ", str(error)):
            raise ValueError(
                f"{file} holds a pickled {named[1]}, and tpurec runs no code from a checkpoint. "
                "Save state_dict()s of plain tensors and numbers; save sharded ones with "
                "torch.distributed.checkpoint."
            ) from None
        reason = "" if isinstance(error, pickle.UnpicklingError) else f" ({error})"
        raise DamagedCheckpoint(f"{file} is damaged, or is not a checkpoint{reason}.") from None


class _Window(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, file: io.BufferedReader, start: int, length: int) -> None:
        self._file, self._start, self._length, self._at = file, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._length)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._at)
        count = self._file.readinto(memoryview(buffer)[: max(0, self._length - self._at)])
        self._at += count
        return count


class _Span(NamedTuple):
    """The bytes of one `torch.save`."""

    file: Path
    start: int
    length: int

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        with _reading(self.file), self.file.open("rb") as whole:
            yield _Window(whole, self.start, self.length)

    def check(self) -> None:
        with self.open() as stream, zipfile.ZipFile(stream) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # torch can be told to write none
                    with archive.open(entry) as data:
                        while data.read(2**22):
                            pass

    def mapped(self) -> torch.Tensor:
        with self.open() as stream:
            like = torch.load(stream, "meta", weights_only=True)
            storage = like.untyped_storage()
            if not storage.nbytes():
                return torch.empty_like(like, device="cpu")
            start = self.start + offset_in_file(storage)
            data = torch.from_numpy(np.memmap(self.file, np.uint8, "c", start, storage.nbytes()))
        return data.view(like.dtype).as_strided(like.shape, like.stride(), like.storage_offset())


def read_file(file: Path) -> tuple[object, Checks]:
    with _reading(file):
        is_zip = zipfile.is_zipfile(file)  # torch's older format cannot be mapped
        saved = torch.load(file, "cpu", weights_only=True, mmap=is_zip)
    return saved, [_Span(file, 0, file.stat().st_size).check] if is_zip else []


@dataclass(eq=False)
class _ShardedArray(SavedArray):
    """A tensor that was saved in shards. Each has its place in the whole, and its bytes."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    shards: list[tuple[metadata.ChunkStorageMetadata, _Span]]

    def __getitem__(self, rows: RowIndex) -> torch.Tensor:
        if not self.shape:
            return self.shards[0][1].mapped().clone()
        start, stop, _ = (slice(None) if rows is ... else rows).indices(self.shape[0])
        values = torch.empty((stop - start, *self.shape[1:]), dtype=self.dtype, device="cpu")
        for place, span in self.shards:
            bounds = zip(place.offsets, place.sizes, strict=True)
            top, *others = (slice(at, at + n) for at, n in bounds)
            low, high = max(start, top.start), min(stop, top.stop)
            if low < high:
                overlap = span.mapped()[low - top.start : high - top.start]
                values[low - start : high - start, *others] = overlap
        return values


def read_folder(folder: Path) -> tuple[object, Checks]:
    """The nested dicts that were saved. Lists come back as dicts by position."""
    with _reading(folder / DCP_METADATA):
        index = load_metadata((folder / DCP_METADATA).read_bytes())
        places = index.storage_data
        spans = {
            key: _Span(folder / Path(place.relative_path).name, place.offset, place.length)
            for key, place in places.items()
        }
    if any(place.transform_descriptors for place in places.values()):
        raise NotImplementedError(
            f"{folder} was saved with extensions, such as compression. Convert it with "
            "torch.distributed.checkpoint.format_utils.dcp_to_torch_save, and load that file."
        )
    saved: dict[object, Any] = {}
    for name, entry in index.state_dict_metadata.items():
        *parents, last = (index.planner_data or {}).get(name, (name,))
        inner = functools.reduce(lambda node, key: node.setdefault(key, {}), parents, saved)
        with _reading(folder / DCP_METADATA):
            if isinstance(entry, metadata.TensorStorageMetadata):
                inner[last] = _sharded_array(name, entry, spans)
                continue
            span = spans[metadata.MetadataIndex(name)]
        with span.open() as stream, contextlib.suppress(pickle.UnpicklingError):
            inner[last] = torch.load(stream, "cpu", weights_only=True)  # other objects are left out
    return saved, [span.check for span in spans.values()]


def _sharded_array(
    name: str, entry: metadata.TensorStorageMetadata, spans: dict[metadata.MetadataIndex, _Span]
) -> _ShardedArray:
    shards = {chunk.offsets: chunk for chunk in entry.chunks if math.prod(chunk.sizes)}
    if sum(math.prod(chunk.sizes) for chunk in shards.values()) != math.prod(entry.size):
        raise ValueError(f"its shards do not add up to {name}")
    saved = [(chunk, spans[metadata.MetadataIndex(name, at)]) for at, chunk in shards.items()]
    return _ShardedArray(tuple(entry.size), entry.properties.dtype, saved)
