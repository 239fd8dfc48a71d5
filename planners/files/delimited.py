"""Reads the rows of a table list or of a sample, once through, so that it may be a pipe."""

import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from tpurec.planners.files.dialects import (
    HEAD_BYTES,
    TITLE_ROWS,
    Dialect,
    Hints,
    count_known,
    decode_line,
    read_dialect,
    spelled,
    typed_name,
)
from tpurec.planners.files.documents import field_name
from tpurec.planners.files.rows import split_rows
from tpurec.planners.spec.report import format_bytes


def read_delimited(
    file: BinaryIO, path: Path, known: Collection[str], hints: Hints, limit: int
) -> tuple[list[str], Iterator[tuple[int, dict[str, str]]]]:
    """The columns' names, and each row's line and filled cells by name.

    An empty row, or one that repeats the header, has no cells. At most `limit` bytes are read.
    """
    head = file.read(HEAD_BYTES)
    if not (dialect := _find_dialect(head, str(path), known, hints)):
        return [], iter(())
    titles = list(map(field_name, dialect.titles))
    header = [title if title in known else typed_name(title)[0] for title in titles]
    if not any(header):
        header = [f"column_{place + 1}" for place in range(len(header))]

    def rows() -> Iterator[tuple[int, dict[str, str]]]:
        if repeated := {name for name in header if name and header.count(name) > 1}:
            raise ValueError(f"{path} has the column {min(repeated)!r} twice; keep one.")
        numbered = zip(
            _lines(head[dialect.start :], file, path, limit), itertools.count(dialect.line)
        )
        lines = (decode_line(text, str(path), line).lstrip("\ufeff") for text, line in numbered)
        trusting = not dialect.numeric or dialect.trusted_lines > 0
        split = split_rows(lines, dialect.separator, trusting, dialect.line, len(header), True)
        for line, _, cells, is_closed in split:
            if not is_closed:
                raise ValueError(f"{path}, line {line}: a quote is not closed.")
            if any(cells[len(header) :]):
                raise ValueError(
                    f"{path}, line {line} has {len(cells)} cells, but the header has "
                    f"{len(header)}. Put quotes around a cell that holds the separator, or give "
                    f"--separator if it is not {spelled(dialect.separator)}."
                )
            is_header = list(map(field_name, cells[: len(header)])) == titles
            named = () if is_header else zip(header, cells, strict=False)
            yield line, {name: cell for name, cell in named if name and cell}

    return header, rows()


def _find_dialect(head: bytes, name: str, known: Collection[str], hints: Hints) -> Dialect | None:
    """Only `known` names serve here, so a line with them is the header, whatever it is like."""
    found = read_dialect(head, name, known, hints)
    if found and hints.header is not False and not count_known(found[0].titles, known):
        lines = head.splitlines(keepends=True)
        texts = (text.decode(errors="replace") for text in lines[:TITLE_ROWS])
        hits = [count_known(re.split(r'[\t;,|\x01"]|::', text), known) for text in texts]
        if any(hits):
            start = sum(map(len, lines[: hits.index(max(hits))]))
            untitled = re.sub(rb"[^\r\n]", b" ", head[:start]) + head[start:]
            found = read_dialect(untitled, name, known, replace(hints, header=True))
    return found[0] if found else None


def _lines(rest: bytes, file: BinaryIO, path: Path, limit: int) -> Iterator[bytes]:
    size = HEAD_BYTES
    while fresh := file.read(max(HEAD_BYTES, len(rest))):
        size += len(fresh)
        *lines, rest = (rest + fresh).splitlines(keepends=True)
        yield from lines
        if size > limit:
            raise ValueError(f"The rows of {path} take more than {format_bytes(limit)}, the limit.")
    yield from rest.splitlines(keepends=True)
