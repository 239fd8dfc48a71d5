"""Works out from its start how a text file is written: its separator, titles and header.

The planner and the training job both read by what is found here. The sniffers of csv and CleverCSV
know only separators of one character, and no title lines.
"""

import codecs
import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tpurec.planners.files.documents import field_name
from tpurec.planners.files.rows import BLANKS, NUMBER, Row, is_quoted_well, split_rows

HEAD_BYTES = 2**20
MAX_SEPARATOR = 16
TEXT, NUMBERS_OR_GAPS, NUMBERS = range(3)

_FIRST_SEPARATORS = ("\t", ";", ",", "|")
SEPARATORS = ("\x01", "\t", "::", ";", ",", "|")
"""Those that are looked for, beside spaces. The first wins a tie."""

_WORDS = {"tab": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_HEAD_LINES, _HEAD_ROWS, TITLE_ROWS = 2000, 300, 50
_TRUSTED_LINES = 16
_VALUE = re.compile(r"[-+]?[.,]*\d[\d.,]*(e[-+]?\d+)?|[0-9a-f]{8}|true|false|yes|no")
_MISSING = re.compile(r"|#?n/?a|nan|null|none|\\n|[-?]|-?inf")
_TYPED = re.compile(r"(.+):(token|token_seq|float|float_seq)")
_PAIR = r"\s+(qid|0|[1-9]\d*):(\d+:)?[-+]?[\d.]+([eE][-+]?\d+)?"
_TIMES = re.compile(r"\S+(\s+[012]?\d(:[0-5]\d){1,2})+")
_LIBSVM = re.compile(rf"([-+]?[\d.]+)?({_PAIR})+\s*(#.*)?")


@dataclass(frozen=True)
class Hints:
    """What the user says about text files. What is `None` is inferred.

    `first_rules` infers as release 0.1 did, so that the columns of its runs keep their names.
    """

    separator: str | None = None
    header: bool | None = None
    first_rules: bool = False

    @classmethod
    def from_flags(cls, separator: str | None, header: bool | None) -> "Hints":
        """The separator may be spelled as a shell cannot easily give it, such as `\\t` or `tab`."""
        if separator is None:
            return cls(None, header)
        escape = r"\\(t|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[0-7]{1,3})"
        text = re.sub(escape, lambda own: codecs.decode(own[0], "unicode_escape"), separator)
        if not 0 < len(text) <= MAX_SEPARATOR or re.search(r'["\r\n\ud800-\udfff]', text):
            raise ValueError(
                f"--separator is {separator[:40]!r}; give 1 to {MAX_SEPARATOR} characters, without "
                "a quote or a line end."
            )
        return cls(_WORDS.get(text.lower(), text), header)


NO_HINTS = Hints()


class Dialect(NamedTuple):
    """How a text file is written, and the byte and line at which its data begins.

    Args:
        titles: one for each column, empty where there is no header.
        header: its text, if a row that repeats it cannot be data.
        fewest: a row has from so many to `len(titles)` cells.
        numeric: what each column holds in the first rows: `TEXT`, `NUMBERS_OR_GAPS` or `NUMBERS`.
            It tells rows from the lines of a quoted cell, and is empty if quotes are trusted.
        notes: the guesses that the user should hear of.
        is_libsvm: a line is a label and pairs such as `3:1`, and not cells under titles.
        trusted_lines: a quoted cell with up to so many line ends is one, whatever they look like.
    """

    separator: str
    titles: list[str]
    header: str
    fewest: int
    numeric: list[int]
    start: int
    line: int
    notes: list[str]
    is_libsvm: bool = False
    trusted_lines: int = 0


def read_dialect(
    head: bytes, name: str, known: Collection[str], hints: Hints
) -> tuple[Dialect, list[list[str]]] | None:
    """The dialect and the first rows of data, or `None` for a file without text.

    Args:
        head: the file's first `HEAD_BYTES`.
        known: names of columns, which help to find the separator and the header.
    """
    body = head.removeprefix(codecs.BOM_UTF8)
    raw = body.splitlines(keepends=True)
    raw = raw[: min(_HEAD_LINES, len(raw) - (len(head) >= HEAD_BYTES))]
    starts = list(itertools.accumulate(map(len, raw), initial=len(head) - len(body)))
    lines = [decode_line(text, name, number) for number, text in enumerate(raw, 1)]
    if not raw and body:
        raise ValueError(f"{name} has no line end in its first MiB, so it is not a table.")
    may_be_libsvm = not (hints.separator or hints.header or hints.first_rules)
    if may_be_libsvm and (line := _first_libsvm_line(lines)):
        return Dialect(BLANKS, [], "", 1, [], starts[line - 1], line, [], is_libsvm=True), []

    separator, rows, notes = _choose_separator(lines, known, hints)
    if not rows:
        if len(head) < HEAD_BYTES and len(raw) < _HEAD_LINES:
            return None
        raise ValueError(f"{name} has only empty rows in its first {len(raw):,} lines.")
    # Editors strip trailing tabs, but then from every line; otherwise a short line is damaged.
    ends = (row.text.rstrip("\r\n")[-1] for row in rows)
    is_stripped = separator == "\t" and "\t" not in ends
    cells = [
        [own.strip('"') for own in row.cells] if '"' in row.text else row.cells for row in rows
    ]
    width = max(map(len, cells)) if is_stripped else _commonest(rows)
    header, first = _place_header(cells, width, known, hints)
    data, titles, text = cells[first:], [""] * width, ""
    if header is not None:
        titles, text = _fit(cells[header], data, width), rows[header].text.rstrip("\r\n")
        if len(titles) == width - 1 and _has_index(text, rows[first:], width):
            titles = ["", *titles]
            notes.append("the header has one name fewer than a row, so column 1 is a row index")
        if len(titles) < 8 and all(map(NUMBER.fullmatch, titles)):
            text = ""
        if is_numbering([field_name(title) for title in titles if title]):
            titles = [""] * len(titles)
            if not hints.header and not text:
                notes.append("the first row numbers the columns; if it is data, give --no-header")
    if skipped := first if header is None else header:
        notes.append(f"the first {skipped} line(s) with text are a title, and are left out")
    line = rows[first].line if first < len(rows) else _line_after(rows[-1])
    fewest = min(len(titles), max(2, 3 * len(titles) // 8)) if is_stripped else len(titles)
    sure = [own for own, row in zip(data, rows[first:], strict=True) if not _is_torn(row)]
    numeric = [_content(sure, place) for place in range(len(titles))]
    # Without numbers nothing tells rows from prose, so any quoted cell must do as proof.
    is_prose = not any(numeric) and separator != "\t" and any(map(_has_quoted_cell, rows))
    if is_prose or _is_all_quoted(rows[header or 0], separator):
        numeric = []
    dialect = Dialect(separator, titles, text, fewest, numeric, starts[line - 1], line, notes)
    return dialect._replace(trusted_lines=_TRUSTED_LINES * is_quoted_well(lines, separator)), data


def decode_line(text: bytes, name: str, line: int) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError:
        raise ValueError(
            f"{name}, line {line} is not UTF-8 text. Save it as UTF-8 or Parquet. Data for "
            "training may be compressed, if its name ends in .gz, .bz2, .zst or .lz4."
        ) from None


def typed_name(title: str) -> tuple[str, str | None]:
    """The column's name, and its type in a header of RecBole's, such as `user_id:token`."""
    typed = _TYPED.fullmatch(name := field_name(title))
    return (typed[1], typed[2]) if typed else (name, None)


def count_known(cells: list[str], known: Collection[str]) -> int:
    """How many of the cells are `known` names."""
    return sum(field_name(cell) in known or typed_name(cell)[0] in known for cell in set(cells))


def is_numbering(names: Sequence[str]) -> bool:
    """A header such as 0, 1, 2 or _c0, _c1, _c2, which a table without one gets when saved."""
    found = [re.fullmatch(r"(?:_c?)?([0-9]{1,9})", name) for name in names]
    numbers = [int(match[1]) if match else -1 for match in found]
    return len(names) > 3 and numbers in (list(range(len(names))), list(range(1, len(names) + 1)))


def spelled(separator: str) -> str:
    """For a message."""
    return "spaces" if separator == BLANKS else repr(separator)


def _first_libsvm_line(lines: list[str]) -> int | None:
    """Comments may come before it. A line of a label alone says nothing, and 9:30 is no pair."""
    if not any(":" in text for text in lines[:_HEAD_ROWS]):
        return None
    texts = {n: text.strip() for n, text in enumerate(lines[:_HEAD_ROWS], 1)}
    texts = {n: text for n, text in texts.items() if text and not text.startswith("#")}
    telling = [" " * (":" in text.split()[0]) + text for text in texts.values()]
    found = [bool(_LIBSVM.fullmatch(text)) for text in telling if not NUMBER.fullmatch(text)]
    if not found or all(map(_TIMES.fullmatch, telling)):
        return None
    return min(texts) if found[0] and 2 * sum(found) > len(found) else None


class _Evidence(NamedTuple):
    """For a separator: the known names in a header, the rows it splits, and those split alike."""

    names: int
    split: int
    alike: int


def _choose_separator(
    lines: list[str], known: Collection[str], hints: Hints
) -> tuple[str, list[Row], list[str]]:
    text = "".join(lines)
    marks = [own for own in SEPARATORS if own in text] or ["\t"]
    if hints.separator:
        has_runs = hints.separator == " " and re.search(r"  |\t|^ | \r?$", text, re.MULTILINE)
        marks = [BLANKS, " "] if has_runs else [hints.separator]
    rows = {own: _head_rows(lines, own, hints) for own in marks}
    if marks == ["\t"] and " " not in text:  # as in Criteo's logs
        return "\t", rows["\t"], []
    found = {own: _evidence(rows[own], known) for own in marks}
    first = [own for own in _FIRST_SEPARATORS if own in found and found[own].split]
    if hints.separator or (hints.first_rules and first):
        best = max(marks if hints.separator else first, key=lambda own: found[own][1:])
        return best, rows[best], []

    # One known name proves little, since a list such as view|click has one too.
    # The lines of quoted cells would count as more rows for a wrong separator.
    quoted = {own: bool(found[own].split) and is_quoted_well(lines, own) for own in marks}
    best = max(marks, key=lambda own: (found[own].names > 1, quoted[own], *found[own][1:]))
    if found[best].names or quoted[best]:
        return best, rows[best], []
    whole = _head_rows(lines, "\t", hints)
    if whole and field_name(whole[0].text.strip().strip('"')) in known:  # a lone column's header
        return "\t", whole, []
    rows |= {own: _head_rows(lines, own, hints) for own in (BLANKS, " ")}
    found |= {own: _evidence(rows[own], known) for own in (BLANKS, " ")}
    blank = max((BLANKS, " "), key=lambda own: found[own].alike)
    # Text and times hold spaces too, so spaces must do clearly better.
    alike = found[best].split if best == "\t" else found[best].alike
    is_regular = 2 * found[blank].alike >= len(rows[blank])
    is_named = found[blank].names and found[blank].split > found[best].split
    if is_regular and (is_named or alike < 0.8 * found[blank].alike):
        return blank, rows[blank], []
    if best in ("\x01", "\t", "|") or not found[best].split:
        return best, rows[best], []
    # Decimal commas split rows as evenly as the semicolons between them do.
    rivals = [own for own in marks if own != "|" and found[own].alike >= 0.9 * found[best].alike]
    best = max(rivals, key=lambda own: (found[own].names, *_likeness_to_data(rows[own])))
    choices = " or ".join(map(spelled, rivals))
    note = f"the separator could be {choices}, and {spelled(best)} is taken; else give --separator"
    return best, rows[best], [note] * (len(rivals) > 1 and not found[best].names)


def _head_rows(lines: list[str], separator: str, hints: Hints) -> list[Row]:
    trusting = hints.first_rules or is_quoted_well(lines, separator)
    filled = (row for row in split_rows(lines, separator, trusting) if any(row.cells))
    return list(itertools.islice(filled, _HEAD_ROWS))


def _evidence(rows: list[Row], known: Collection[str]) -> _Evidence:
    split = [row for row in rows if len(row.cells) > 1 and row.is_closed]
    width = _commonest(split)
    tops = (row.cells for row in split[:TITLE_ROWS] if len(row.cells) >= width - 1)
    names = max(
        (count_known(own, known) for own in itertools.takewhile(_is_wordy, tops)), default=0
    )
    return _Evidence(names, len(split), sum(len(row.cells) == width for row in split))


def _is_wordy(cells: list[str]) -> bool:
    return 2 * sum(bool(_VALUE.fullmatch(cell.lower())) for cell in cells) <= len(cells)


def _likeness_to_data(rows: list[Row]) -> tuple[bool, float]:
    """Whether the first or the last column could be a label, and the share of numbers."""
    has_label = any({row.cells[end] for row in rows[1:]} == {"0", "1"} for end in (0, -1))
    cells = [cell for row in rows for cell in row.cells if cell]
    return has_label, sum(bool(NUMBER.fullmatch(cell)) for cell in cells) / max(1, len(cells))


def _commonest(rows: list[Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (width > 1, counts[width], width), default=1)


def _content(rows: list[list[str]], place: int) -> int:
    cells = [row[place] if place < len(row) else "" for row in rows[:TITLE_ROWS]]
    found = set()
    for cell in set(cells):
        if not (is_number := NUMBER.fullmatch(cell)) and not _MISSING.fullmatch(cell.lower()):
            return TEXT
        found.add(bool(is_number))
    return TEXT if True not in found else NUMBERS_OR_GAPS if False in found else NUMBERS


def _is_torn(row: Row) -> bool:
    """It may be a line of a quoted cell, and no row."""
    return bool(row.text.count('"') % 2)


def _is_all_quoted(row: Row, separator: str) -> bool:
    return row.text.rstrip() == separator.replace(BLANKS, " ").join(f'"{own}"' for own in row.cells)


def _has_quoted_cell(row: Row) -> bool:
    return len(row.text.splitlines()) == 1 and row.text.count('"') > "".join(row.cells).count('"')


def _place_header(
    rows: list[list[str]], width: int, known: Collection[str], hints: Hints
) -> tuple[int | None, int]:
    """The header's row and the first of data."""
    # A spreadsheet may save many empty columns after the last.
    used = max(n for n in range(width) if not n or any(any(row[n : n + 1]) for row in rows)) + 1
    header, first = _find_header(rows, width, width if hints.first_rules else used, known)
    if hints.header is False:
        return None, next((n for n, row in enumerate(rows[:first]) if 2 * len(row) > width), first)
    if header is None and hints.header:
        header = first if first < len(rows) else 0
    elif header is None and not hints.first_rules:
        if _has_numbers_for_names(rows[first:], known):
            return first, first + 1
        # A row with many gaps is no title, if it has numbers where the later rows have them.
        places = [place for place in range(width) if first and _content(rows[first:], place)]
        for index, row in enumerate(rows[:first]):
            filled = [row[place] for place in places if len(row) == width and row[place]]
            if filled and all(map(NUMBER.fullmatch, filled)):
                return None, index
    return header, first if header is None else header + 1


def _find_header(
    rows: list[list[str]], width: int, used: int, known: Collection[str]
) -> tuple[int | None, int]:
    """A row that looks like data is, even if damaged. The columns after `used` are empty."""
    headers: dict[int, tuple[int, int]] = {}
    data = []
    for index, row in enumerate(rows[:TITLE_ROWS]):
        filled = [cell for cell in row if cell]
        values = sum(bool(_VALUE.fullmatch(cell.lower())) for cell in filled)
        hits, is_wide = count_known(filled, known), 2 * len(filled) > used
        if not headers and len(filled) >= width - 1 and is_numbering(list(map(field_name, filled))):
            return index, index + 1
        if is_wide and values <= len(filled) // (4 if hits else 40):
            headers[index] = (min(hits, 1), len(filled))
            if hits and len(filled) >= max(3, width - 1):
                break
        elif row[0] in ("0", "1") or values >= max(3, min(len(filled) / 2, 13)):
            data.append(index)
            break
        elif is_wide and len(row) == width:
            data.append(index)
            if any(hit for hit, _ in headers.values()) or len(filled) == width > 2:
                break
    if not headers:
        return None, data[0] if data else min(len(rows), TITLE_ROWS)
    header = max(headers, key=headers.__getitem__)
    return header, header + 1


def _has_numbers_for_names(rows: list[list[str]], known: Collection[str]) -> bool:
    """The first row's cells all differ, and a known name, or several words, stand over numbers.

    Words may be gaps, as in `1,unknown,missing`, so with them no cell may come again below.
    """
    top = rows[0] if rows else []
    if len(set(top)) < len(top) or not all(top[1:-1]):
        return False
    over = [cell for place, cell in enumerate(top) if _content(rows[1:], place)]
    words = [own for own in map(str.lower, over) if not _VALUE.fullmatch(own)]
    is_worded = sum(not _MISSING.fullmatch(word) for word in words) > 1
    pairs = (pair for row in rows[1:] if row != top for pair in zip(top, row, strict=False))
    return bool(count_known(over, known)) or (is_worded and not any(a and a == b for a, b in pairs))


def _fit(header: list[str], data: list[list[str]], width: int) -> list[str]:
    """A separator may close the header, the rows, or both."""
    if len(header) == width + 1 and not header[-1]:
        return header[:-1]
    if len(header) == width - 1 and not any(row[-1] for row in data if len(row) == width):
        return [*header, ""]
    return header


def _has_index(header: str, rows: list[Row], width: int) -> bool:
    """R leaves its row names unnamed. They differ, and are whole numbers or quoted as names are."""
    full = [row for row in rows if len(row.cells) == width]
    fit = (row for row in full if row.text[0] == header[0] == '"' or row.cells[0].isdigit())
    names = {row.cells[0] for row in fit}
    return len(names) == len(full) > 0.9 * len(rows)


def _line_after(row: Row) -> int:
    return row.line + len(row.text.encode().splitlines())
