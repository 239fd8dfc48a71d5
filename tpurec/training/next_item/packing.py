"""Packs histories into rows of one length, and gives a run's batches as a function of the step."""

import math
import os
from collections.abc import Iterable, Iterator

import numpy as np

from tpurec.embeddings.runtime.kernel_cache import cached_njit
from tpurec.training.inputs.files.datasets import local_range
from tpurec.training.next_item.catalogue import NO_ITEM
from tpurec.training.next_item.histories import Histories, Scratch, runs

EVENT = np.dtype([("item", "i4"), ("position", "i4"), ("time", "f4"), ("target", "i4")])
"""A place in a row. Its time counts from position 0, so that 32 bits are enough."""

_ROW_MULTIPLE = 8


def blank(rows: int, length: int) -> np.ndarray:
    padding = np.zeros((rows, length), EVENT)
    padding["target"] = NO_ITEM
    return padding


def pack_latest(histories: Histories, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The last `length` events of histories that are not empty, and where in the rows each ends."""
    lengths = np.minimum(histories.lengths, length)
    rows, places = _pack(histories, histories.ends - lengths, lengths, length, False)
    return rows, places + lengths - 1


def pack_pairs(
    histories: Histories, length: int, holds_targets: bool = False
) -> tuple[np.ndarray, int]:
    """Each event with the next as its target, and the number of windows that they make.

    A long history is cut into windows from its end on. If one `holds_targets`, it is longer by its
    last target, and the field of targets stays empty.
    """
    pairs = np.maximum(histories.lengths - 1, 0)
    counts = -(-pairs // length)
    passed = length * runs(np.zeros(len(counts), np.int64), counts)
    lengths = np.minimum(np.repeat(pairs, counts) - passed, length)
    starts = np.repeat(histories.ends - 1, counts) - passed - lengths
    sizes = lengths + holds_targets, length + holds_targets
    return _pack(histories, starts, *sizes, not holds_targets)[0], len(lengths)


def _pack(
    histories: Histories, starts: np.ndarray, lengths: np.ndarray, length: int, has_targets: bool
) -> tuple[np.ndarray, np.ndarray]:
    places = _best_fit(lengths, np.argsort(-lengths, kind="stable"), length)
    rows = blank(places.max(initial=-1) // length + 1, length)
    flat, at, events = rows.reshape(-1), runs(places, lengths), runs(starts, lengths)
    firsts = np.repeat(starts, lengths)
    flat["item"][at], flat["position"][at] = histories.items[events], events - firsts
    flat["time"][at] = histories.times[events] - histories.times[firsts]
    if has_targets:
        flat["target"][at] = histories.items[events + 1]
    return rows, places


@cached_njit()
def _best_fit(lengths: np.ndarray, order: np.ndarray, length: int) -> np.ndarray:
    """Where each window begins. In this `order`, each takes the fullest row that has room."""
    places = np.empty(len(lengths), np.int64)
    tops, below, count = np.full(length + 1, -1), np.empty(len(lengths), np.int64), 0
    for window in order:
        room = lengths[window]
        while room < length and tops[room] < 0:  # a stack of rows for each amount of room
            room += 1
        if room == length:
            row, count = count, count + 1
        else:
            row = tops[room]
            tops[room] = below[row]
        places[window], left = row * length + length - room, room - lengths[window]
        below[row], tops[left] = tops[left], row
    return places


class PackedBatches:
    """The training rows, in a scratch file. A batch has about `batch_size` windows, and each epoch
    has every row once. The batches are the same for any number of processes."""

    def __init__(
        self,
        parts: Iterable[Histories],
        length: int,
        batch_size: int,
        seed: int,
        holds_targets: bool = False,
    ) -> None:
        self._scratch, self._length, self._seed = Scratch(), length + holds_targets, seed
        self.count = self.windows = 0
        for part in parts:
            rows, windows = pack_pairs(part, length, holds_targets)
            self._scratch.append(rows[np.random.default_rng(seed).permutation(len(rows))].tobytes())
            self.count, self.windows = self.count + len(rows), self.windows + windows
        wanted = min(self.count, math.ceil(batch_size * self.count / max(self.windows, 1))) or 1
        multiple = min(_ROW_MULTIPLE, 2 ** math.ceil(math.log2(wanted)))  # for several devices
        self.rows = math.ceil(wanted / multiple) * multiple
        self.steps_per_epoch = math.ceil(self.count / self.rows)

    def read(self, steps: range) -> Iterator[np.ndarray]:
        """This process's share of each batch. A batch that has fewer rows is filled up."""
        (low, high), size = local_range(self.rows), self._length * EVENT.itemsize
        for step in steps:
            epoch, done = divmod(step, self.steps_per_epoch)
            start, stop = (n * self.count // self.steps_per_epoch for n in (done, done + 1))
            stride, first = self._order(epoch)
            batch = blank(high - low, self._length)
            for place, number in enumerate(range(start, stop)[low:high]):
                at = (first + number * stride) % self.count * size
                batch[place] = np.frombuffer(os.pread(self._scratch.file.fileno(), size, at), EVENT)
            yield batch

    def _order(self, epoch: int) -> tuple[int, int]:
        """The rows lie shuffled, so a stride that reaches them all is as good as a permutation."""
        random = np.random.default_rng([epoch, self._seed])
        while True:
            stride, first = random.integers(1, self.count + 1, 2).tolist()
            if math.gcd(stride, self.count) == 1:
                return stride, first
