"""The rows of several files as one sequence."""

import itertools
import math
import os
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.threads import mapped
from tpurec.training.inputs.files.locations import Location, locate, reading
from tpurec.training.inputs.files.sources import DataSource, ParquetIndex, ParquetSource, Piece
from tpurec.training.inputs.files.text import (
    HEAD_BYTES,
    TextIndex,
    TextSource,
    open_bytes,
    read_dialect,
)
from tpurec.training.inputs.names import spellings
from tpurec.training.notes import say


@dataclass(frozen=True)
class Dataset:
    """A range of the rows of several sources, joined in order. Slicing it reads nothing."""

    sources: tuple[DataSource, ...]
    start: int
    stop: int

    @classmethod
    def of(cls, *sources: DataSource) -> "Dataset":
        return cls(sources, 0, sum(source.rows for source in sources))

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, rows: slice) -> "Dataset":
        kept = range(self.start, self.stop)[rows]
        return replace(self, start=kept.start, stop=max(kept.start, kept.stop))

    def local_rows(self) -> "Dataset":
        """This process's rows, when each takes a run of them."""
        return self[slice(*local_range(len(self)))]

    def pieces(self, names: Iterable[str], optional: Container[str] = ()) -> Iterator[Piece]:
        """A file may lack the columns that are `optional`."""
        names, at = list(names), 0
        for source in self.sources:
            start, stop = max(self.start - at, 0), min(self.stop - at, source.rows)
            if start < stop:
                present = (name for name in names if name not in optional or source.has(name))
                yield from source.read(sorted(set(map(source.place, present))), start, stop)
            at += source.rows


def local_range(total: int) -> tuple[int, int]:
    """This process's part of `range(total)`."""
    rank, count = processes.rank(), processes.count()
    return total * rank // count, total * (rank + 1) // count


def open_dataset(
    patterns: Sequence[str | os.PathLike[str]], expected: Collection[str] = ()
) -> Dataset:
    """Counts the files' rows; each process takes some of the files.

    Args:
        expected: names of columns, which help to find the header below a title.
    """
    known = {spelling for name in expected for spelling in spellings(name)}
    with processes.before_exchange():
        locations = locate(patterns)
    # Without their folders, since hosts may have their copies in different ones.
    listing = [(os.path.basename(at.path), at.size) for at in locations]
    listings = processes.gather("list the data", listing)
    if any(other != listings[0] for other in listings):
        raise ValueError(
            f"The processes find {list(map(len, listings))} files, which differ in name or size. "
            "Give all the same files; each takes its share of the rows."
        )
    with processes.before_exchange():
        local = locations[slice(*local_range(len(locations)))]
        opened = list(mapped(lambda location: _scan(location, known), local))
    indices = itertools.chain(*processes.gather("count rows", opened))
    found = list(map(_source, locations, indices))
    sources = [source for source in found if source is not None and source.rows]
    empty = [at.name for at, file in zip(locations, found, strict=True) if not (file and file.rows)]
    if not sources:
        raise ValueError(f"{', '.join(empty)[:400]} has no rows of data.")
    if empty:
        say(f"{len(empty)} file(s) have no rows: {', '.join(empty)[:400]}.")
    if hollow := [source for source in sources if source.hollow_rows]:
        rows = sum(source.hollow_rows for source in hollow)
        say(f"Skipping {rows:,} row(s) whose cells are all empty, the first in {hollow[0].name}.")
    return Dataset.of(*sources)


def open_head(path: str | os.PathLike[str], rows: int) -> Dataset:
    """The first rows of a file, without a pass over the others."""
    location = locate([path])[0]
    source = _source(location, _scan(location, (), rows))
    if source is None or not source.rows:
        raise ValueError(f"{path} has no rows of data.")
    return Dataset.of(source)[:rows]


def _source(location: Location, index: ParquetIndex | TextIndex | None) -> DataSource | None:
    if isinstance(index, ParquetIndex):
        return ParquetSource(location, index)
    return index and TextSource(location, index)


def _scan(
    location: Location, expected: Collection[str], enough: float = math.inf
) -> ParquetIndex | TextIndex | None:
    with reading(location.name):
        with open_bytes(location) as stream:
            head = stream.read(HEAD_BYTES)
        if head.startswith(ParquetSource.MAGIC):
            return ParquetSource.scan(location)
    dialect = read_dialect(head, location.name, expected)
    return dialect and TextSource(location, TextIndex(dialect)).scan(enough)
