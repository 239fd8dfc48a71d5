"""Decides which values of a sparse column get a row, in a first run and in those that go on."""

import base64
import functools
from dataclasses import dataclass, replace

import numpy as np

from tpurec.embeddings.runtime import processes
from tpurec.training.inputs.columns.roles import Sparse
from tpurec.training.inputs.columns.tallies import Tally
from tpurec.training.notes import say

MAX_DISTINCT = 2_000_000
"""A column with more values is hashed into so many rows, which bounds the memory for counting."""

MAX_GROWN = 20_000_000
"""The limit for a column that has a vocabulary already, which hashing would throw away."""

MAX_RARE = 500_000
"""The most values without a row whose counts a run hands on, for each column."""

MIN_MARKED, MAX_MARKED = 100, 2**27
"""Of so many buckets, a run notes which training has reached. Fewer cannot spare row 0."""

MAX_AGE = 2**16 - 1

_DTYPES = {"ages": "<u2", "rare": "<i8", "rare_counts": "<u4", "rare_ages": "<u2"}


def pack(values: np.ndarray, dtype: str) -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()


def unpack(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The `keys` of a column's rows 1 and up, ascending, and what the next run must know.

    An age is the number of runs since the value was last seen. `rare` are the keys that have not
    been counted often enough for a row.
    """

    keys: np.ndarray
    ages: np.ndarray
    rare: np.ndarray
    rare_counts: np.ndarray
    rare_ages: np.ndarray

    @classmethod
    def of(cls, keys: np.ndarray, history: dict[str, str] | None = None) -> "Vocabulary":
        """Runs of format 1 have no history."""
        if history:
            return cls(keys, *(unpack(history[name], dtype) for name, dtype in _DTYPES.items()))
        return cls(keys, np.zeros(len(keys), np.int64), *np.empty((3, 0), np.int64))

    def history(self) -> dict[str, str]:
        return {name: pack(getattr(self, name), dtype) for name, dtype in _DTYPES.items()}

    def after(
        self, seen: np.ndarray, counts: np.ndarray, min_count: int, evict_after: int | None
    ) -> "Vocabulary":
        """After one more run, which has `seen` these distinct keys, in ascending order."""
        keys, places = seen, np.arange(len(seen))
        if len(self.keys) or len(self.rare):
            keys, places = np.unique(np.r_[self.keys, self.rare, seen], return_inverse=True)
        held, rare, fresh = np.split(places, np.cumsum([len(self.keys), len(self.rare)]))
        totals, ages = np.zeros((2, len(keys)), np.int64)
        totals[held], totals[rare] = min_count, self.rare_counts
        totals[fresh] += counts
        ages[held], ages[rare] = self.ages, self.rare_ages
        ages = np.minimum(ages + 1, MAX_AGE)
        ages[fresh] = 0
        is_kept = ages < (evict_after or MAX_AGE + 1)
        has_row = is_kept & (totals >= min_count)
        rare = np.flatnonzero(is_kept & ~has_row)
        if len(rare) > MAX_RARE:
            rare = np.sort(rare[np.lexsort((-totals[rare], ages[rare]))[:MAX_RARE]])
        return Vocabulary(keys[has_row], ages[has_row], keys[rare], totals[rare], ages[rare])


def most_distinct(earlier: Vocabulary | None) -> int:
    return MAX_DISTINCT if earlier is None else MAX_GROWN


def as_marks(bits: np.ndarray, buckets: int) -> np.ndarray:
    """Whether training has reached each bucket."""
    return np.unpackbits(bits.view(np.uint8), count=buckets, bitorder="little").view(bool)


def learn_buckets(local: np.ndarray | None, earlier: Vocabulary | None) -> Vocabulary:
    """For a hashed column: this process's marks become bits, in place of keys."""
    empty = Vocabulary.of(np.empty(0, np.int64))
    if local is None or (earlier and not len(earlier.keys)):
        return empty
    bits = np.packbits(np.pad(local, (0, -len(local) % 64)), bitorder="little").view("<i8")
    shares = [*processes.gather("mark buckets", bits), earlier.keys if earlier else bits]
    return replace(empty, keys=functools.reduce(np.bitwise_or, shares))


def learn_vocabulary(
    column: Sparse, local: Tally | None, earlier: Vocabulary | None, evict_after: int | None
) -> tuple[Sparse, Vocabulary]:
    """`local` counts this process's values, and is `None` if they were too many."""
    empty = Vocabulary.of(np.empty(0, np.int64))
    shares = processes.gather("count values", local.totals() if local else None)
    tally = Tally(1, np.int64)
    for share in filter(None, shares):
        tally.add(*share)
    keys, counts = tally.totals()
    if all(shares) and len(keys) <= most_distinct(earlier):
        grown = (earlier or empty).after(keys, counts[:, 0], column.min_count, evict_after)
        if len(grown.keys) <= most_distinct(earlier):
            return column, grown
    if earlier is not None:
        raise ValueError(
            f"{column.name} has grown past {MAX_GROWN:,} values, the limit. Free old ones with "
            "--evict-after, train on fewer files at a time, or start anew with --hash-buckets."
        )
    say(f"{column.name} has over {MAX_DISTINCT:,} values, so it is hashed into that many rows.")
    return replace(column, buckets=MAX_DISTINCT), empty
