"""The rows of several files as one sequence."""

import itertools
import math
import os
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.threads import mapped
from tpurec.planners.files.dialects import HEAD_BYTES, Hints
from tpurec.training.inputs.files.libsvm import LibsvmSource, learn_layout
from tpurec.training.inputs.files.listings import list_files
from tpurec.training.inputs.files.locations import Location, reading
from tpurec.training.inputs.files.readings import INFERRED, Reading
from tpurec.training.inputs.files.sources import DataSource, ParquetIndex, ParquetSource, Piece
from tpurec.training.inputs.files.text import (
    TO_TRUST_QUOTES,
    TextIndex,
    TextSource,
    open_bytes,
    read_start,
)
from tpurec.training.inputs.names import spellings
from tpurec.training.notes import say


@dataclass(frozen=True)
class Dataset:
    """A range of the rows of several sources, joined in order. Slicing it reads nothing.

    `reading` gives other files the same columns.
    """

    sources: tuple[DataSource, ...]
    start: int
    stop: int
    reading: Reading = INFERRED

    @classmethod
    def of(cls, *sources: DataSource) -> "Dataset":
        return cls(sources, 0, sum(source.rows for source in sources))

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, rows: slice) -> "Dataset":
        kept = range(self.start, self.stop)[rows]
        return replace(self, start=kept.start, stop=max(kept.start, kept.stop))

    def describe(self) -> str:
        return f"{len(self):,} rows from {len(self.sources):,} file(s)"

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
    patterns: Sequence[str | os.PathLike[str]],
    expected: Collection[str] = (),
    how: Reading = INFERRED,
) -> Dataset:
    """Counts the files' rows; each process takes some of the files.

    Args:
        expected: names of columns, which help to find the header below a title.
    """
    known = {spelling for name in expected for spelling in spellings(name)}
    with processes.before_exchange():
        locations = list_files(patterns, how)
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
        opened = list(mapped(lambda location: _scan(location, known, how), local))
    indices = list(itertools.chain(*processes.gather("count rows", opened)))
    files = [(at, own) for at, own in zip(locations, indices, strict=True) if own and own.rows]
    empty = [at.name for at, own in zip(locations, indices, strict=True) if not (own and own.rows)]
    if not files:
        raise ValueError(f"{', '.join(empty)[:400]} has no rows of data.")
    if how.is_unchecked:
        say("This run is from release 0.1, so its files give the rows that they gave then.")
    if empty:
        say(f"{len(empty)} file(s) have no rows: {', '.join(empty)[:400]}.")
    _tell_oddities({at.name: own for at, own in files if isinstance(own, TextIndex)})
    return _join(files, how)


def open_head(path: str | os.PathLike[str], rows: int, hints: Hints) -> Dataset:
    """The first rows of a file, without a pass over the others."""
    location = list_files([path], how := Reading(hints))[0]
    if not (index := _scan(location, (), how, rows)) or not index.rows:
        raise ValueError(f"{path} has no rows of data.")
    return _join([(location, index)], how)[:rows]


def check_flags_apply(
    opened: Iterable[Dataset], separator: str | None, header: bool | None
) -> None:
    has_text = any(source.separator for data in opened for source in data.sources)
    if (separator, header) != (None, None) and not has_text:
        raise ValueError(
            "--separator, --header and --no-header are for text files, and the data has none. "
            "Leave them out."
        )


def _tell_oddities(texts: dict[str, TextIndex]) -> None:
    """Each kind once, with the first file that has it."""
    odd = {name: index.oddities for name, index in texts.items()}
    for kind, counts in {
        "whose cells are all empty": {name: own.hollow for name, own in odd.items() if own.hollow},
        "that repeat the header": {name: own.headers for name, own in odd.items() if own.headers},
    }.items():
        if counts:
            rows = sum(counts.values())
            say(f"Skipping {rows:,} row(s) {kind}, the first in {next(iter(counts))}.")
    for name in [name for name, own in odd.items() if own.strays][:1]:
        say(
            f"{sum(own.strays for own in odd.values()):,} row(s) have a stray quote, which is read "
            f"as text. The first is in {name}, line {odd[name].first_stray_line}. "
            f"{TO_TRUST_QUOTES}"
        )
    guesses: dict[str, list[str]] = {}
    for name, index in texts.items():
        for note in index.dialect.notes:
            guesses.setdefault(note, []).append(name)
    for note, names in guesses.items():
        say(f"In {names[0]}{f' and {len(names) - 1:,} more' * (len(names) > 1)}, {note}.")


def _join(files: list[tuple[Location, ParquetIndex | TextIndex]], how: Reading) -> Dataset:
    texts = (
        TextSource(at, own)
        for at, own in files
        if isinstance(own, TextIndex) and own.dialect.is_libsvm
    )
    if not how.layout and (unlearned := list(texts)):
        how = replace(how, layout=learn_layout(unlearned))
    return replace(Dataset.of(*(_source(*own, how) for own in files)), reading=how)


def _source(location: Location, index: ParquetIndex | TextIndex, how: Reading) -> DataSource:
    if isinstance(index, ParquetIndex):
        return ParquetSource(location, index)
    if index.dialect.is_libsvm and how.layout:
        return LibsvmSource(location, index, how.layout)
    return TextSource(location, index)


def _scan(
    location: Location, expected: Collection[str], how: Reading, enough: float = math.inf
) -> ParquetIndex | TextIndex | None:
    with reading(location.name):
        with open_bytes(location) as stream:
            head = stream.read(HEAD_BYTES)
        if head.startswith(ParquetSource.MAGIC):
            return ParquetSource.scan(location)
    start = read_start(head, location.name, expected, how.hints, not how.is_unchecked)
    return start and TextSource(location, start).scan(enough)
