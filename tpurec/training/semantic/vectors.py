"""Reads `--item-vectors`: a next-item run's table, or files with an item to a row."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpurec.buckets import as_path
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.threads import mapped
from tpurec.training.inputs.columns import numbers
from tpurec.training.inputs.columns.roles import Dense
from tpurec.training.inputs.files.datasets import open_dataset
from tpurec.training.inputs.files.readings import INFERRED, Reading
from tpurec.training.inputs.files.sources import Cells, DataSource, Piece
from tpurec.training.next_item.catalogue import Catalogue
from tpurec.training.next_item.configs import TABLE, catalogue_of, columns_of, is_semantic
from tpurec.training.next_item.events import EventColumns, id_keys, read_ids
from tpurec.training.next_item.histories import places_in
from tpurec.training.notes import say
from tpurec.training.run_folder.folder import RunFolder
from tpurec.training.settings import NEXT_ITEM, check_task
from tpurec.training.splits import identity_of

MAX_NUMBERS = 2**32

_ID_NAMES = "item", "item_id", "id"
_ROW_NUMBERS = re.compile(r"_*(|index|unnamed[\W_]*0([\W_]\d+)?|(index_)?level_\d+)_*")
_A_LIST = re.compile(r"\s*\[\s*(np\.|[-+]?\d*\.\d*[\s,e])")
_OTHER_FORMATS = ".npy", ".npz", ".pt", ".pkl", ".json", ".jsonl", ".safetensors", ".faiss"


class RunVectors:
    """The item table of a run of SASRec or HSTU."""

    def __init__(self, folder: RunFolder) -> None:
        with processes.together("read the item vectors' run"):
            self._folder, self._run, self._step = folder, folder.read_run(), folder.model_step()
        advice = "For --item-vectors give a run of sasrec or hstu, or a file."
        check_task(self._run["config"], NEXT_ITEM, folder.path, advice)
        if is_semantic(self._run["config"]):
            raise ValueError(f"The run in {folder.path} has no item vectors. {advice}")

    def identity(self) -> dict[str, object]:
        """As that of a file."""
        own = [str(self._folder.path), self._step, self._run["checksum"]]
        return {"rows": [0, 0], "files": [own]}

    def is_of(self, data: dict[str, Any], columns: EventColumns) -> bool:
        """Whether the run had the same events, and so held out the same ones."""
        ours, theirs = (own["files"] for own in (data, self._run["data"]["training"]))
        is_same = [file[1:] for file in ours] == [file[1:] for file in theirs]
        return is_same and columns_of(self._run["config"]) == columns

    def of(self, items: Catalogue) -> np.ndarray:
        from tpurec.checkpoints.loading import open_checkpoint

        rows = places_in(catalogue_of(self._run["config"]).keys, items.keys)
        _check_all_found(rows >= 0, items, str(self._folder.path))
        table = open_checkpoint(self._folder.checkpoint(self._step)).weights[f"{TABLE}.weight"]
        _check_size(*table.shape)
        note = "" if self._folder.read_result() else ", which has not finished"
        say(f"The item vectors are of step {self._step:,} of the run in {self._folder.path}{note}.")
        return table[...].numpy()[rows]


class FileVectors:
    """A column of ids, and either a column of lists or a column for each number."""

    def __init__(self, path: str, item: str, how: Reading = INFERRED) -> None:
        if (
            path.lower().endswith(_OTHER_FORMATS)
            or (as_path(path, "--item-vectors") / "config.json").is_file()
        ):
            raise ValueError(
                f"--item-vectors cannot read {path}. Give a table in CSV or Parquet with an item "
                "to a row, or the --out folder of a run of sasrec or hstu."
            )
        self._path, self._data = path, open_dataset([path], (item, *_ID_NAMES), how)
        source = self._data.sources[0]
        names = [source.names[0]] if source.is_numbered else [item, *_ID_NAMES]
        if (found := next(filter(source.has, names), None)) is None:
            raise ValueError(
                f"{source.name} has no column of ids. Name it {' or '.join(dict.fromkeys(names))}. "
                f"{source.describe()}"
            )
        self._id, self._columns = found, _vector_columns(source, found)
        for other in () if self._columns[0].length else self._data.sources[1:]:
            if unlike := set(_not_ids(other, found)) ^ set(_not_ids(source, found)):
                raise ValueError(
                    f"Only one of {source.name} and {other.name} has the column {min(unlike)}. "
                    "Give all files the same ones."
                )

    def identity(self) -> dict[str, object]:
        return identity_of(self._data)

    def of(self, items: Catalogue) -> np.ndarray:
        names = [column.name for column in self._columns]
        width = self._columns[0].length or len(names)
        _check_size(len(items), width)
        shown = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
        say(f"Reading vectors of {width:,} numbers from {shown}, for the ids in {self._id}.")
        vectors, counts = np.zeros((len(items), width), np.float32), np.zeros(len(items), np.int64)
        for cells, keys, own in mapped(self._parse, self._data.pieces([self._id, *names])):
            known = np.flatnonzero((rows := places_in(items.keys, keys)) >= 0)
            rows, own = rows[known], own[known]
            if (is_empty := np.isnan(own)).any():
                row, place = np.argwhere(is_empty)[0]
                raise cells.error(names[min(place, len(names) - 1)], known[row], "a whole vector")
            vectors[rows[counts[rows] == 0]] = own[counts[rows] == 0]
            if (differs := (vectors[rows] != own).any(1)).any():
                row = known[differs.argmax()]
                raise cells.error(self._id, row, "each item once", "Keep one of its vectors.")
            np.add.at(counts, rows, 1)
        _check_all_found(counts > 0, items, self._path)
        if unused := len(self._data) - int(counts.sum()):
            say(f"{unused:,} vector(s) are of items that training does not have, and get no id.")
        return vectors

    def _parse(self, piece: Piece) -> tuple[Cells, np.ndarray, np.ndarray]:
        cells = _with_points(piece(), self._columns)
        ids = read_ids(cells, self._id, "If that is the header, name the column of ids item.")
        advice = "Remove the columns that are no part of the vectors."
        return cells, id_keys(ids), numbers.dense(cells, self._columns, advice).T


def _not_ids(source: DataSource, ids: str) -> list[str]:
    places = {source.place(name) for name in (ids, *_ID_NAMES) if source.has(name)}
    names = (name for place, name in enumerate(source.names) if place not in places)
    return [name for name in names if not _ROW_NUMBERS.fullmatch(name)]


def _vector_columns(source: DataSource, ids: str) -> list[Dense]:
    others = list(map(Dense, _not_ids(source, ids)))
    places = [source.place(own.name) for own in others] or [0]
    first = _with_points(next(source.read(places, 0, min(source.rows, 100)))(), others)
    lengths = [_list_length(first, own.name) for own in others]
    lists = [replace(own, length=n) for own, n in zip(others, lengths, strict=True) if n > 1]
    rivals = [own.name for own in lists]
    if lists and lengths.count(1) >= max(lengths):  # as with thousands separators in one column
        rivals.append("the columns of single numbers")
    if len(rivals) > 1:
        raise ValueError(
            f"In {source.name}, both {rivals[0]} and {rivals[1]} may be the vectors. Keep one."
        )
    if not lists and len(others) < 2:
        raise ValueError(f"{source.name} has no vectors of 2 or more numbers. {source.describe()}")
    return lists or others


def _list_length(cells: Cells, name: str) -> int:
    """The most numbers in a cell, or 0 if any holds other things."""
    lists = numbers.as_lists(column := cells[name])
    if pa.types.is_nested(lists.type.value_type):
        return 0
    if not (is_bad := numbers.as_numbers(lists.flatten())[1]).any():
        return pc.max(pc.list_value_length(lists)).as_py() or 0
    row = pc.list_parent_indices(lists)[int(is_bad.argmax())].as_py()
    if _A_LIST.match(str(column[row].as_py())):
        advice = "Save the vectors in Parquet, since NumPy cuts long ones short in text."
        raise cells.error(name, row, "a list of finite numbers", advice)
    return 0


def _with_points(cells: Cells, columns: list[Dense]) -> Cells:
    if cells.source.separator != ";":
        return cells
    changed = numbers.with_points({own.name: cells[own.name] for own in columns}, False)
    places = {cells.source.place(name): text for name, text in changed.items()}
    return replace(cells, columns=cells.columns | places)


def _check_size(rows: int, width: int) -> None:
    if rows * width > MAX_NUMBERS:
        raise ValueError(
            f"The item vectors have {rows * width:,} numbers, and the limit is {MAX_NUMBERS:,}. "
            "Give narrower ones, or raise --min-count."
        )


def _check_all_found(is_found: np.ndarray, items: Catalogue, where: str) -> None:
    if not is_found.all():
        raise ValueError(
            f"{where} has no vector for {(~is_found).sum():,} of the {len(items):,} items, such as "
            f"{items.ids[int(is_found.argmin())].as_py()!r:.60}. Give one for each, under the id "
            "that the events have, or remove those events."
        )
