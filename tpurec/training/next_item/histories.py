"""Sorts an event log into each user's history, with one part of the users in memory at a time."""

import functools
import itertools
import math
import pickle
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tpurec.embeddings.runtime.threads import mapped
from tpurec.files import writing
from tpurec.training.inputs.columns.keys import table_rows
from tpurec.training.inputs.files.datasets import Dataset
from tpurec.training.inputs.files.sources import Piece
from tpurec.training.next_item.events import (
    EventColumns,
    Times,
    check_one_unit,
    check_order_is_kept,
    first_of_each_size,
    id_keys,
    read_ids,
    read_times,
)

PART_EVENTS = 2**20
MAX_EVENTS, MAX_ITEMS = 2**32, 50_000_000

HELD_OUT = 2
"""A user's last item is the test, and the one before it validates."""


@dataclass(frozen=True)
class Histories:
    """Some users' events, one user after the other, and each in order of time."""

    users: pa.Array
    lengths: np.ndarray
    items: np.ndarray
    times: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    @functools.cached_property
    def ends(self) -> np.ndarray:
        return np.cumsum(self.lengths)

    @property
    def owners(self) -> np.ndarray:
        """Each event's user."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def take(self, users: np.ndarray) -> "Histories":
        lengths = self.lengths[users]
        events = runs(self.ends[users] - lengths, lengths)
        return Histories(self.users.take(users), lengths, self.items[events], self.times[events])

    def where(self, is_kept: np.ndarray) -> "Histories":
        """Without the other events. All users stay."""
        lengths = np.bincount(self.owners[is_kept], minlength=len(self))
        return Histories(self.users, lengths, self.items[is_kept], self.times[is_kept])

    def without_last(self, counts: np.ndarray | int) -> "Histories":
        return self.where(np.arange(len(self.items)) < np.repeat(self.ends - counts, self.lengths))

    def without_repeats(self) -> "Histories":
        """An item counts where a user first has it, as only new items are recommended."""
        owners = self.owners
        order = np.lexsort((self.items, owners))
        is_first = np.ones(len(order), bool)
        is_first[order[1:]] = (np.diff(self.items[order]) != 0) | (np.diff(owners) != 0)
        return self.where(is_first)

    def for_training(self) -> "Histories":
        """A user with too few events to be scored gives all of them."""
        return self.without_last(HELD_OUT * (self.lengths > HELD_OUT))


def runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges of these starts and lengths, joined."""
    return np.arange(lengths.sum()) + np.repeat(starts - np.cumsum(lengths) + lengths, lengths)


class Scratch:
    """A file without a name, so that not even a killed job leaves it behind."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.raw.close)

    def append(self, content: bytes) -> int:
        """Returns where it begins."""
        with writing(Path(tempfile.gettempdir()), "write scratch files in TMPDIR, which is"):
            start = self.file.seek(0, 2)
            self.file.write(content)
            self.file.flush()
        return start

    def put(self, value: object) -> int:
        return self.append(pickle.dumps(value))

    def get(self, start: int) -> Any:
        self.file.seek(start)
        return pickle.load(self.file)


class EventLog:
    """The histories in some files. Their items are keys, which `item_keys` lists in order.

    Users come in an order that follows from their ids alone or, with `as_listed`, within each part
    as they first appear. Events of equal time keep the order of the files.
    """

    def __init__(self, data: Dataset, columns: EventColumns, as_listed: bool = False) -> None:
        if len(data) > MAX_EVENTS:
            raise ValueError(f"The limit is {MAX_EVENTS:,} events. Give fewer files.")
        for source in data.sources:
            if len(set(map(source.place, columns.names))) < len(columns.names):
                raise ValueError("--user, --item and --time must name different columns.")
        self.item_keys, self.item_ids = np.empty(0, np.int64), pa.array([], pa.large_string())
        self.events, self.latest = len(data), 0.0
        self.users = self.scored_users = self.repeats = self.ties = 0
        self._columns, self._as_listed, self._sorted = columns, as_listed, Scratch()
        count, dealt = math.ceil(len(data) / PART_EVENTS), Scratch()
        starts = np.array([self._deal(chunk, count, dealt) for chunk in self._chunks(data)])
        parts = (pa.concat_batches(list(map(dealt.get, own))) for own in starts.T)
        self._starts = [self._sorted.put(self._sort(part)) for part in parts if len(part)]

    def __iter__(self) -> Iterator[Histories]:
        return map(self._sorted.get, self._starts)

    def _chunks(self, data: Dataset) -> Iterator[pa.RecordBatch]:
        held, size, time_sizes = [], 0, dict[int, str]()
        for events, own in mapped(self._parse, data.pieces(self._columns.names)):
            held.append(events)
            time_sizes = own | time_sizes
            if (size := size + len(events)) >= PART_EVENTS:
                yield pa.concat_batches(held)
                held, size = [], 0
        check_one_unit(time_sizes)
        if held:
            yield pa.concat_batches(held)

    def _parse(self, piece: Piece) -> tuple[pa.RecordBatch, dict[int, str]]:
        cells, (user, item, time) = piece(), self._columns
        users, items = read_ids(cells, user), read_ids(cells, item)
        times, sizes = Times(*np.zeros((2, len(users)))), {}
        if time is not None:
            times = read_times(cells, time)
            check_order_is_kept(cells, time)
            sizes = first_of_each_size(cells, time, times)
        # Mixed, so that the first users are a random sample.
        user_keys = table_rows(id_keys(users)[None], [2**63 - 1], [np.empty(0)]).ravel()
        ids = {"user": users.cast(pa.large_string()), "item": items.cast(pa.large_string())}
        keys = {"user_key": user_keys, "item_key": id_keys(items)}
        return pa.record_batch(ids | keys | times._asdict()), sizes

    def _deal(self, chunk: pa.RecordBatch, count: int, dealt: Scratch) -> np.ndarray:
        """Returns where the chunk's events of each part begin."""
        self._note_items(chunk["item_key"].to_numpy(), chunk["item"])
        parts, chunk = chunk["user_key"].to_numpy() % count, chunk.drop_columns(["item"])
        order = np.argsort(parts, kind="stable")
        bounds = itertools.pairwise(np.searchsorted(parts[order], np.arange(count + 1)))
        return np.array([dealt.put(chunk.take(order[start:stop])) for start, stop in bounds])

    def _note_items(self, keys: np.ndarray, ids: pa.Array) -> None:
        keys, firsts = np.unique(keys, return_index=True)
        if not (is_new := places_in(self.item_keys, keys) < 0).any():
            return
        keys = np.r_[self.item_keys, keys[is_new]]
        if len(keys) > MAX_ITEMS:
            raise ValueError(f"The limit is {MAX_ITEMS:,} items. Check --item, or give fewer.")
        order = np.argsort(keys, kind="stable")
        self.item_keys = keys[order]
        self.item_ids = pa.concat_arrays([self.item_ids, ids.take(firsts[is_new])]).take(order)

    def _sort(self, events: pa.RecordBatch) -> Histories:
        keys, items, whole, fraction = (
            events[name].to_numpy() for name in ("user_key", "item_key", "whole", "fraction")
        )
        _, firsts, owners = np.unique(keys, return_index=True, return_inverse=True)
        order = np.lexsort((fraction, whole, owners))
        times, users = (whole + fraction)[order], events["user"].take(firsts)
        histories = Histories(users, np.bincount(owners), items[order], times).without_repeats()
        self.users += len(histories)
        self.scored_users += int((histories.lengths > HELD_OUT).sum())
        self.repeats += len(events) - len(histories.items)
        if self._columns.time is not None:
            is_tied = [np.diff(own[order]) == 0 for own in (owners, whole, fraction)]
            self.ties += int(np.all(is_tied, axis=0).sum())
            self.latest = max(self.latest, float(np.abs(times).max()))
        return histories.take(np.argsort(firsts)) if self._as_listed else histories

    def describe(self) -> str:
        lines = [f"They are events of {self.users:,} users and {len(self.item_keys):,} items."]
        if self.repeats:
            lines.append(f"{self.repeats:,} repeat an item of their user, and are left out.")
        if self.ties:
            lines.append(f"{self.ties:,} have the time of the one before, and keep their order.")
        return " ".join(lines)


def places_in(known: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each key is among those `known`, which ascend, or -1."""
    after = np.searchsorted(known, keys, side="right")
    return np.where(known[after - 1] == keys, after - 1, -1) if len(known) else after - 1
