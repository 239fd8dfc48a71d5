"""`tpurec.Recommender`: what `tpurec serve` does with a next-item model, with no server."""

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from tpurec.generative import check_installed
from tpurec.serving.events import HistoryColumns
from tpurec.serving.limits import MAX_HISTORIES, MAX_IDS
from tpurec.serving.loading import Source, loading
from tpurec.serving.programs import Size
from tpurec.serving.requests import (
    BadRequest,
    Extent,
    Request,
    Result,
    Values,
    check_batch,
    lone_answer,
)
from tpurec.serving.retrieval import RetrievalPrograms
from tpurec.training.next_item.catalogue import NO_ITEM, Catalogue
from tpurec.training.next_item.configs import catalogue_of, codes_of, is_semantic
from tpurec.training.next_item.events import id_keys
from tpurec.training.next_item.histories import Histories
from tpurec.training.settings import NEXT_ITEM

if TYPE_CHECKING:
    from tpurec.serving.semantic import SemanticPrograms

_IDS_AT_ONCE = 2**18


class Recommender:
    """A run of `tpurec train --task next-item`, or its export, that finds a history's next items.

    Making one loads the model, and compiles every size of batch. No later call compiles.

    Args:
        path: a local path, or a gs:// URI.
        max_rows: the most histories of a batch.
        max_ids: the most events of a batch, and so of a history.
        precision: of matrix products, as in `tpurec recommend`.

    Example:
        >>> from pathlib import Path
        >>> import tpurec
        >>> from tpurec.training.job import run_job
        >>> events = (f"{user},{song}\\n" for user in "abc" for song in "vwxyz")
        >>> _ = Path("plays.csv").write_text("user,song\\n" + "".join(events))
        >>> columns = {"task": "next-item", "user": "user", "item": "song"}
        >>> _ = run_job(tpurec.JobSettings(data=("plays.csv",), **columns, max_steps=1, out="run"))
        >>> tpurec.Recommender("run", max_rows=8).recommend({"song": ["v", "x"]})["item"].tolist()
        ['w']
    """

    def __init__(
        self,
        path: Source,
        *,
        max_rows: int = MAX_HISTORIES,
        max_ids: int = MAX_IDS,
        precision: str | None = None,
    ) -> None:
        self.max_rows, self.max_ids, self.extent = max_rows, max_ids, Extent(max_ids, True)
        self.datatypes = {"item": "BYTES", "score": "FP32", "popular": "BOOL"}
        self._counts, self._lock = np.zeros(2, np.int64), threading.Lock()
        largest = Size(max_rows, max_ids)
        # With trust, so that any ranking model is refused for its task. No code is imported.
        with loading(path, NEXT_ITEM, True, largest, precision) as (saved, mesh, precision):
            self._items = _checked_catalogue(saved.config)
            self._columns = HistoryColumns(saved.config, self.extent)
            self._columns.warm_up()
            self._programs = _programs_for(saved.config)(saved, mesh, largest, precision)
            self._programs.prepare()
            self._warm_up()
        self.inputs, self.outputs = self._columns.inputs, list(self.datatypes)

    def _warm_up(self) -> None:
        """Load the kernels that reading can need, and sort the items by popularity."""
        for items in ([], [""], ["1.0"], [self._items.ids[0].as_py()]):
            self.score_batch([Request([[1], items], 1, len(items))])
        self._counts[:] = 0

    def recommend(
        self, history: Mapping[str, Values], k: int | None = None
    ) -> dict[str, np.ndarray]:
        """The best `item`s, their `score`s, and whether they are only the most `popular` ones.

        Args:
            history: the item column by its name and any time column, with a value for each event.
            k: the number of items, which is 10 unless it is given here or in `history`.
        """
        columns, name = dict(history), self._columns.k_name
        if k is not None and name in columns:
            raise BadRequest(f"The input {name!r} is also given as an argument; keep one.")
        request = self.admit(columns if k is None else columns | {name: [k]})
        return lone_answer(self.score_batch([request]))

    def admit(self, columns: Mapping[str, Values]) -> Request:
        """Check the names and the size of a request, so that it can join a batch."""
        return self._columns.admit(dict(columns))

    def score_batch(self, requests: Sequence[Request]) -> list[Result]:
        """A result or an error for each. Together they must keep to `max_rows` and `max_ids`."""
        check_batch(requests, self.max_rows, self.max_ids)
        results: dict[int, Result] = {}
        events = {}
        for index, request in enumerate(requests):
            try:
                events[index] = self._columns.read(request)
            except BadRequest as error:
                results[index] = BadRequest(str(error))  # without the frames, which hold the batch
        if events:
            items, times = map(np.concatenate, zip(*events.values(), strict=True))
            lengths = np.array([requests[index].ids for index in events])
            histories = Histories(pa.nulls(len(events)), lengths, items, times).without_repeats()
            ks = [requests[index].columns[0][0] for index in events]
            results |= zip(events, self._recommend(histories, ks), strict=True)
        return [results[index] for index in range(len(requests))]

    def counts(self) -> dict[str, tuple[int, int]]:
        """For the item column, the events without repeats, and those whose item has no row."""
        events, unseen = self._counts.tolist()
        return {self.inputs[0].name: (events, unseen)}

    def _recommend(self, histories: Histories, ks: list[int]) -> list[Result]:
        known, most = self._items.encode(histories), min(max(ks), len(self._items))
        scores, rows = self._items.most_popular(known, most)
        with self._lock:  # two programs with collectives must not overlap
            if len(warm := np.flatnonzero(known.lengths)):
                best = self._programs.best(known.take(warm), np.array(ks)[warm], most)
                scores[warm], rows[warm] = best
            self._counts += len(histories.items), len(histories.items) - len(known.items)
        results: list[Result] = []
        for user, k in enumerate(ks):
            found = rows[user, :k][rows[user, :k] != NO_ITEM]
            ids = self._items.ids.take(found).to_numpy(zero_copy_only=False)
            is_popular = known.lengths[user : user + 1] == 0
            results.append({"item": ids, "score": scores[user, : len(ids)], "popular": is_popular})
        return results


def _programs_for(config: dict[str, Any]) -> "type[RetrievalPrograms | SemanticPrograms]":
    if not is_semantic(config):
        return RetrievalPrograms
    check_installed()
    from tpurec.serving.semantic import SemanticPrograms

    return SemanticPrograms


def _checked_catalogue(config: dict[str, Any]) -> Catalogue:
    """An export's config has no checksum, and a damaged catalogue would give wrong items."""
    items = catalogue_of(config)
    rows = len(codes_of(config)) if is_semantic(config) else config["tables"][0]["num_embeddings"]
    if {len(items.keys), len(items.ids), len(items.counts)} != {rows}:
        raise ValueError("its items and its table differ in size")
    parts = (slice(start, start + _IDS_AT_ONCE) for start in range(0, len(items), _IDS_AT_ONCE))
    if not all(np.array_equal(id_keys(items.ids[part]), items.keys[part]) for part in parts):
        raise ValueError("its items' ids and their keys differ")
    return items
