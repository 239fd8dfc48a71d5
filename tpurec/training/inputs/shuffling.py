"""The shuffled batches of a run, as a function of the step and of nothing else.

The rows are cut into a few runs, the streams. Each is read in order and shuffled window by window,
and fills fixed places of every batch. A process takes a range of a batch's places, so it reads only
the streams that fill those, and the batches are the same for any number of processes.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tpurec.embeddings.runtime.threads import prefetched
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.inputs.columns.parsing import pieces_of
from tpurec.training.inputs.files.datasets import Dataset, local_range
from tpurec.training.inputs.rows import Cursor, Rows

STREAMS = 8
MAX_STREAMS = 512
"""Each keeps a thread and a file open."""

SHUFFLE_ROWS = 2**18


@dataclass(frozen=True)
class ShuffledBatches:
    """The batches of a run. Each epoch has every row once, and its last batch is the remainder."""

    data: Dataset
    encoding: Encoding
    batch_size: int
    seed: int
    streams: int = STREAMS
    shuffle_rows: int = SHUFFLE_ROWS

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.data) / self.batch_size)

    def size_of(self, step: int) -> int:
        """The rows of the global batch. Steps count from 0."""
        return min(self.batch_size, len(self.data) - step % self.steps_per_epoch * self.batch_size)

    def read(self, steps: range) -> Iterator[Rows]:
        """This process's share of the batches of `steps`."""
        streams, (low, high) = min(self.streams, self.batch_size), local_range(self.batch_size)
        bounds = [self.batch_size * stream // streams for stream in range(streams + 1)]
        cursors = {
            (first, last): Cursor(prefetched(self._windows(first, last, steps)))
            for first, last in itertools.pairwise(bounds)
            if max(first, low) < min(last, high)
        }
        for step in steps:
            size, parts = self.size_of(step), []
            for (first, last), cursor in cursors.items():
                places = (first, max(first, low), min(last, high), last)
                start, local_start, local_stop, stop = (
                    at * size // self.batch_size for at in places
                )
                cursor.take(local_start - start)
                parts += cursor.take(local_stop - local_start)
                cursor.take(stop - local_stop)
            yield Rows.join(parts or [self.encoding.blank(0)])

    def _windows(self, first: int, last: int, steps: range) -> Iterator[Rows]:
        """The rows of the stream that fills places `first` to `last`."""
        whole, rest = divmod(len(self.data), self.batch_size)
        start, stop = (at * whole + at * rest // self.batch_size for at in (first, last))
        stream, size = self.data[start:stop], max(1, self.shuffle_rows // self.streams)
        first_epoch, done = divmod(steps.start, self.steps_per_epoch)
        first_window, passed = divmod(done * (last - first), size)
        for epoch in range(first_epoch, math.ceil(steps.stop / self.steps_per_epoch)):
            rows = stream[first_window * size :]
            cursor = Cursor(map(self.encoding.encode, pieces_of(rows, self.encoding.columns)))
            for number, window in enumerate(cursor.runs(len(rows), size), first_window):
                random = np.random.default_rng([epoch, first, number, self.seed])
                window = window[random.permutation(len(window))]
                window, passed = self.encoding.drop_out(window, random)[passed:], 0
                if len(window):
                    yield window
            first_window = passed = 0
