"""Reads JSON, YAML and delimited text as people save them."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

from tpurec.planners.spec.report import format_bytes

MAX_DOCUMENT_BYTES = 2**26

_SEPARATORS = "\t;,|"
_TITLE_LINES = 50
_GROUPED = re.compile(r"[1-9]\d{0,2}(([,_' \u00a0\u202f\u2019]\d{3})+(\.0+)?|(\.\d{3}){2,})")
_PLAIN = re.compile(r"[-+]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})(e[-+]?\d{1,2})?", re.IGNORECASE)
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_SIZE = re.compile(r"(.*?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def check_size(path: Path) -> None:
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise ValueError(f"{path} is larger than {format_bytes(MAX_DOCUMENT_BYTES)}, the limit.")


def is_structured(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".yaml", ".yml")


def read_structured(path: Path) -> Any:
    check_size(path)
    load = json.loads if path.suffix.lower() == ".json" else yaml.safe_load
    try:
        return load(path.read_bytes())
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not valid {path.suffix[1:].upper()}: {error}") from None


def field_name(text: object) -> str:
    """`Num Embeddings` is `num_embeddings`."""
    return re.sub(r"[\s_-]+", "_", str(text).strip().lower())


def read_delimited(
    path: Path, is_header: Callable[[Collection[str]], bool]
) -> Iterator[tuple[int, dict[str, str]]]:
    """The line number and the cells, by `field_name`, of each row below the header that has any.

    The header is the first line that `is_header` accepts, and it settles the separator.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for first_line, line in zip(range(1, _TITLE_LINES), file, strict=False):
                splits = ((own, next(csv.reader([line], delimiter=own), [])) for own in _SEPARATORS)
                separator, cells = max(splits, key=lambda split: len(split[1]))
                header = list(map(field_name, cells))
                if is_header(header):
                    rows = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
                    yield from _rows(path, header, rows, first_line)
                    return
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Unpack it, or save it as UTF-8.") from None
    except csv.Error as error:
        raise ValueError(f"{path} is not valid CSV: {error}.") from None


def _rows(
    path: Path, header: list[str], rows: Any, header_line: int
) -> Iterator[tuple[int, dict[str, str]]]:
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise ValueError(f"{path} has the column {min(repeated)!r} twice; keep one.")
    for row in rows:
        cells, line = [cell.strip() for cell in row], header_line + rows.line_num
        if any(cells[len(header) :]):
            raise ValueError(
                f"{path}, line {line} has {len(cells)} cells, but the header has {len(header)}. "
                "Put quotes around a cell that holds the separator."
            )
        if row and list(map(field_name, cells[: len(header)])) != header:
            yield (
                line,
                {name: cell for name, cell in zip(header, cells, strict=False) if name and cell},
            )


def as_list(value: Any) -> list[Any]:
    """A list as it is, a single value, or a cell such as `a b`, `1;30` or `["a", "b"]`."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    return [item for item in re.split(r"""[\s,;|\[\]()"']+""", value) if item]


def as_number(value: Any, name: str) -> Decimal:
    text = str(value).strip()
    if _GROUPED.fullmatch(text):
        text = re.sub(r"\D", "", re.sub(r"\.0+$", "", text) if text.count(".") == 1 else text)
    if not _PLAIN.fullmatch(text):
        raise ValueError(f"{name} is {str(value)[:40]!r}; write a number such as 4300 or 2.5.")
    return Decimal(text)


def as_whole_number(value: Any, name: str) -> int:
    number = as_number(value, name)
    if isinstance(value, str) and _AMBIGUOUS.fullmatch(value.strip()):
        raise ValueError(f"{name} is {value!r}, in which the dot is ambiguous; write only digits.")
    if number != number.to_integral_value():
        raise ValueError(f"{name} is {value!r}; write a whole number.")
    return int(number)


def as_bytes(value: Any, name: str) -> int:
    """A size such as 1000000, `2 GiB` or `500MB`."""
    number, prefix, binary = _SIZE.fullmatch(str(value).strip()).groups()  # type: ignore[union-attr]
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(as_number(number, name) * (1024 if binary else 1000) ** power)


def as_bool(value: Any, name: str) -> bool:
    words = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
    if str(value).strip().lower() not in words:
        raise ValueError(f"{name} is {value!r}; write true or false.")
    return words[str(value).strip().lower()]
