"""The items that have a row in the table, with their ids and their popularity."""

import base64
import functools
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tpurec.training.inputs.columns.vocabularies import Vocabulary, pack, unpack
from tpurec.training.next_item.histories import MAX_ITEMS, EventLog, Histories, places_in, runs

NO_ITEM = -1


@dataclass(frozen=True, eq=False)
class Catalogue:
    """For each row: its item's key, which ascend, its id, and its number of training events."""

    keys: np.ndarray
    ids: pa.Array
    counts: np.ndarray

    def __len__(self) -> int:
        return len(self.keys)

    def to_json(self) -> dict[str, str]:
        table, sink = pa.table({"id": self.ids}), pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="zstd")
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write(table)
        ids = base64.b64encode(sink.getvalue()).decode()
        return {"ids": ids, "keys": pack(self.keys, "<i8"), "counts": pack(self.counts, "<u4")}

    @classmethod
    def from_json(cls, saved: dict[str, str]) -> "Catalogue":
        ids = pa.ipc.open_stream(base64.b64decode(saved["ids"])).read_all()["id"].combine_chunks()
        return cls(unpack(saved["keys"], "<i8"), ids, unpack(saved["counts"], "<u4"))

    def encode(self, histories: Histories) -> Histories:
        """With rows in place of keys, and without the events of items that have none."""
        rows = places_in(self.keys, histories.items)
        return replace(histories, items=rows).where(rows != NO_ITEM)

    @functools.cached_property
    def _by_popularity(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows from the most popular on, and each row's place among them."""
        order = np.argsort(-self.counts.astype(np.int64), kind="stable")
        return order, np.argsort(order)

    @functools.cached_property
    def _log_total(self) -> float:
        return float(np.log(self.counts.sum(dtype=np.int64) + len(self)))

    def most_popular(self, histories: Histories, k: int) -> tuple[np.ndarray, np.ndarray]:
        """As `top_k`, for encoded histories. A score is the log of an item's share of events."""
        order, places = self._by_popularity
        owners, had = histories.owners, places[histories.items]
        had = had[np.lexsort((had, owners))]
        # An item that a user has had pushes all from its own rank on down by one place.
        ranks = had - runs(np.zeros(len(histories), np.int64), histories.lengths)
        pushes = np.zeros((len(histories), k + 1), np.int64)
        np.add.at(pushes, (owners, np.minimum(ranks, k)), 1)
        found = np.arange(k) + pushes[:, :k].cumsum(1)
        rows = np.where(found < len(self), order[np.minimum(found, len(self) - 1)], NO_ITEM)
        scores = np.log(self.counts[rows] + 1.0) - self._log_total
        return np.where(rows == NO_ITEM, -np.inf, scores).astype(np.float32), rows


def learn_catalogue(
    log: EventLog,
    min_count: int,
    earlier: tuple[Catalogue, Vocabulary] | None,
    evict_after: int | None,
) -> tuple[Catalogue, Vocabulary]:
    """From the training events alone. After an `earlier` run, its items stay."""
    counts = np.zeros(len(log.item_keys), np.int64)
    for part in log:
        keys, own = np.unique(part.for_training().items, return_counts=True)
        counts[np.searchsorted(log.item_keys, keys)] += own
    before = earlier[1] if earlier else Vocabulary.of(np.empty(0, np.int64))
    grown = before.after(log.item_keys[counts > 0], counts[counts > 0], min_count, evict_after)
    if len(grown.keys) > MAX_ITEMS:
        raise ValueError(f"The limit is {MAX_ITEMS:,} items. Free old ones with --evict-after.")
    places, ids = places_in(log.item_keys, grown.keys), log.item_ids
    counts = np.where(places < 0, 0, counts[places])
    if earlier:
        places = np.where(places < 0, len(ids) + places_in(earlier[0].keys, grown.keys), places)
        ids = pa.concat_arrays([ids, earlier[0].ids])
    return Catalogue(grown.keys, ids.take(places), counts), grown
