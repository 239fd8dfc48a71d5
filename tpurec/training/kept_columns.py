"""Copies columns of the input to the predictions' CSV, for `tpurec predict --keep`."""

from collections.abc import Sequence

import pyarrow as pa

from tpurec.training.inputs.files.datasets import Dataset
from tpurec.training.inputs.files.sources import as_text
from tpurec.training.inputs.names import column_name
from tpurec.training.results import CsvCells


class KeptColumns:
    """Some columns of `data`, which are handed out in order as cells of a CSV file."""

    def __init__(
        self, data: Dataset, names: Sequence[str], taken: Sequence[str], cells: CsvCells
    ) -> None:
        self._names, self._cells = list(dict.fromkeys(map(column_name, names))), cells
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
                own.append(self._cells.of(as_text(cells[name])))
        joined = list(map(pa.concat_arrays, parts))
        self._held = [column[count:] for column in joined]
        return [column[:count] for column in joined]
