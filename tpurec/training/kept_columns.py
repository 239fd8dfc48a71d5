"""Copies columns of the input to the predictions' CSV, for `tpurec predict --keep`."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from tpurec.training.inputs.columns.numbers import NUMBER
from tpurec.training.inputs.files.datasets import Dataset
from tpurec.training.inputs.files.sources import as_text
from tpurec.training.inputs.names import column_name

_FORMULA = r"^\s*[-+=@]"


class KeptColumns:
    """Some columns of `data`, which are handed out in order as cells of a CSV file.

    `escaped` counts the cells that a spreadsheet would have run as formulas. None is changed
    if they are kept `verbatim`.
    """

    def __init__(
        self, data: Dataset, names: Sequence[str], taken: Sequence[str], verbatim: bool
    ) -> None:
        self._verbatim = verbatim
        self._names, self.escaped = list(dict.fromkeys(map(column_name, names))), 0
        if clashes := set(self._names).intersection(map(column_name, taken)):
            raise ValueError(f"--keep names {min(clashes)}, like a prediction. Rename that column.")
        for source in data.sources:
            for name in self._names:
                source.place(name)
        first = data.sources[0]
        self.titles = [first.titles[first.place(name)] or name for name in self._names]
        self._pieces = data.pieces(self._names)
        self._held = [pa.array([], pa.string())] * len(self._names)

    def take(self, count: int) -> list[pa.Array]:
        parts = [[held] for held in self._held]
        while parts and sum(map(len, parts[0])) < count:
            cells = next(self._pieces)()
            for own, name in zip(parts, self._names, strict=True):
                own.append(self.as_cells(as_text(cells[name])))
        joined = list(map(pa.concat_arrays, parts))
        self._held = [column[count:] for column in joined]
        return [column[:count] for column in joined]

    def as_cells(self, text: pa.Array) -> pa.Array:
        """Arrow's own writer would put every id in quotes."""
        text = text.fill_null("")
        if not self._verbatim:
            is_number = pc.match_substring_regex(text, rf"(?i)^\s*({NUMBER}|-)\s*$")
            is_formula = pc.and_not(pc.match_substring_regex(text, _FORMULA), is_number)
            self.escaped += is_formula.true_count
            text = pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
        return pc.if_else(pc.match_substring_regex(text, r'[",;\t\r\n]'), quoted, text)
