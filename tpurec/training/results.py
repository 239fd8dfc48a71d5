"""The CSV file that `tpurec predict` or `tpurec recommend` writes."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from tpurec.buckets import AnyPath, BucketPath
from tpurec.training.inputs.columns.numbers import NUMBER
from tpurec.training.inputs.files.locations import locate
from tpurec.training.notes import say

_FORMULA = r"^\s*[-+=@]"


class CsvCells:
    """Makes cells of users' text. Unless it is kept `verbatim`, no spreadsheet will run it."""

    def __init__(self, verbatim: bool) -> None:
        self._verbatim, self._escaped = verbatim, 0

    def of(self, text: pa.Array) -> pa.Array:
        """Arrow's own writer would put every id in quotes."""
        text = text.cast(pa.string()).fill_null("")
        if not self._verbatim:
            is_number = pc.match_substring_regex(text, rf"(?i)^\s*({NUMBER}|-)\s*$")
            is_formula = pc.and_not(pc.match_substring_regex(text, _FORMULA), is_number)
            self._escaped += is_formula.true_count
            text = pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
        return pc.if_else(pc.match_substring_regex(text, r'[",;\t\r\n]'), quoted, text)

    def tell(self, kind: str) -> None:
        if self._escaped:
            say(
                f"Put ' before {self._escaped:,} {kind} that a spreadsheet would run as formulas. "
                "For a file that only programs read, give --verbatim."
            )


def as_lines(columns: list[pa.Array]) -> bytes:
    rows = pc.binary_join_element_wise(*columns, ",").to_pylist()
    return "".join(f"{row}\n" for row in rows).encode()


def check_output(output: AnyPath, directory: AnyPath, patterns: Sequence[str]) -> None:
    if isinstance(output, Path) and not output.parent.is_dir():
        raise ValueError(f"Cannot write {output}. Give a path in a folder that exists.")
    if output.exists() and (not output.is_file() or output.parent == Path("/dev")):
        raise ValueError(f"Cannot write {output}, which is not a plain file.")
    inputs: list[AnyPath] = [
        BucketPath(*file.path.split("/", 1)) if file.is_remote else Path(file.path)
        for file in locate(patterns)
    ]
    beside_the_run = directory.iterdir() if directory.is_dir() else []
    inputs += [file for file in beside_the_run if file.name.endswith(".json")]
    if output.resolve() in {path.resolve() for path in inputs}:
        raise ValueError(f"-o would overwrite {output}, which is read. Choose another name.")
