"""Eager pooled lookups on CPU devices in several processes, where each table lies in one of them.

The hosts exchange jagged ids and pooled rows as they are, and each runs an `InlineLookup` of its
own tables over everyone's samples. A program would pad, bucketize and copy them all.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tpurec.embeddings.batches import IdBatch, Query, offsets_of
from tpurec.embeddings.engines.base import Engine
from tpurec.embeddings.kernels.cpu.scalars import address_of, kernel, prefetch_bytes
from tpurec.embeddings.kernels.cpu.threads import thread_scratch
from tpurec.embeddings.kernels.operands import Arrays
from tpurec.embeddings.lookup.inline import InlineLookup
from tpurec.embeddings.runtime import processes

_ROWS_AHEAD, _BYTES_AHEAD = 4, 8192
"""The hardware does not prefetch across pages, and a row of the result may fill one."""


class Gathered(NamedTuple):
    """Everyone's ids for this process's tables, and each process's number of samples."""

    batch: IdBatch
    samples: list[int]


def owners_of(query: Query, engines: Sequence[Engine]) -> list[int] | None:
    """The process of each feature's table, if each has one alone."""
    devices_each = engines[0].mesh.size // processes.count()
    holders = {
        table: {device // devices_each for piece in pieces for device in piece.devices}
        for engine in engines
        for table, pieces in engine.stack.pieces_by_table.items()
    }
    owners = [owner for feature in query.features for owner in holders[feature.table]]
    return owners if len(owners) == len(query.features) else None


class TableWiseLookup:
    """A pooled query on stacks that run inline. All processes call its methods together."""

    def __init__(self, query: Query, engines: Sequence[Engine], owners: Sequence[int]) -> None:
        self._query, ranks = query, range(processes.count())
        self._features = [np.flatnonzero(np.equal(owners, rank)) for rank in ranks]
        widths = np.array([feature.embedding_dim for feature in query.features])
        self._columns = [np.stack([query.first_columns[n], widths[n]], 1) for n in self._features]
        """For each owner, its features' first columns in the result, and their widths."""
        self._widths = [int(widths[own].sum()) for own in self._features]
        own = tuple(query.features[index] for index in self._features[processes.rank()])
        self._inline = InlineLookup(replace(query, features=own), engines) if own else None

    def input_dist(self, batch: IdBatch) -> Gathered:
        """Bring checked ids to their owners."""
        purpose = f"look up table {self._query.features[0].table!r}"
        offers = processes.gather(
            purpose, (batch.weights is None, batch.num_samples, *batch.id_counts.tolist())
        )
        processes.refuse_unequal([own[0] for own in offers], "whether their ids have weights")
        sizes = np.array([own[1:] for own in offers])
        own = self._features[processes.rank()]
        counts, samples = sizes[:, 1:][:, own], sizes[:, :1].repeat(len(own), axis=1)
        id_spans = batch.id_spans.tolist()
        bags = [
            (np.diff(batch.offsets), batch.spans.tolist(), samples),
            (batch.ids, id_spans, counts),
        ]
        lengths, ids = self._to_owners(bags)
        weights = None
        if batch.weights is not None:
            (weights,) = self._to_owners([(batch.weights, id_spans, counts)])
        spans = (np.arange(len(own))[:, None] + [0, 1]) * sizes[:, 0].sum()
        return Gathered(IdBatch(ids, offsets_of(lengths), spans, weights), sizes[:, 0].tolist())

    def _to_owners(self, fields: Sequence[tuple[np.ndarray, Any, np.ndarray]]) -> list[np.ndarray]:
        """Each field, by own feature and then by source, in one exchange.

        A field is an array, each feature's span of it, and the sizes [source, own feature].
        """
        rank, nothing = processes.rank(), fields[0][0][:0]
        slices = [
            [values[slice(*spans[feature])] for values, spans, _ in fields for feature in own]
            for own in self._features
        ]
        sizes = np.concatenate([own for _, _, own in fields], axis=1)
        others, kind = [other for other in range(len(slices)) if other != rank], nothing.dtype.type
        counts = [sum(map(len, own)) * (n != rank) for n, own in enumerate(slices)]
        sent = _split(processes.channel().outbox(sum(counts), kind), counts)
        for other in others:
            np.concatenate([nothing, *slices[other]], out=sent[other])
        received = processes.channel().all_to_all(sent, _rooms(sizes.sum(1).tolist(), kind))
        for other in others:
            slices[other] = _split(received[other], sizes[other].tolist())
        in_order = [*itertools.chain(*zip(*slices, strict=True))]
        each = len(in_order) // len(fields)
        return [np.concatenate([nothing, *in_order[n * each :][:each]]) for n in range(len(fields))]

    def look_up(self, arrays: Sequence[Arrays], gathered: Gathered, out: np.ndarray) -> None:
        rank, channel, samples = processes.rank(), processes.channel(), gathered.samples
        width = self._widths[rank]
        pooled = channel.outbox(sum(samples) * width, np.float32).reshape(sum(samples), width)
        if self._inline:
            self._inline.look_up(arrays, gathered.batch, pooled)
        sent = _split(pooled, samples)
        rooms = _rooms([samples[rank] * own for own in self._widths], np.float32)
        rooms[rank] = sent[rank].ravel()
        for columns, block in zip(self._columns, channel.all_to_all(sent, rooms), strict=True):
            _scatter_columns(block, columns, out)

    def update(
        self,
        arrays: Sequence[Arrays],
        gathered: Gathered,
        gradient: np.ndarray,
        settings: Mapping[int, np.ndarray],
    ) -> None:
        """Tables take the mean of the processes' gradients."""
        rank, channel, samples = processes.rank(), processes.channel(), gathered.samples
        width = self._widths[rank]
        whole = thread_scratch(sum(samples) * width, np.float32, "gradient")
        rooms = _split(whole, [own * width for own in samples])
        sizes = [samples[rank] * own * (n != rank) for n, own in enumerate(self._widths)]
        sent = _split(channel.outbox(sum(sizes), np.float32), sizes)
        sent[rank] = rooms[rank]
        for columns, block in zip(self._columns, sent, strict=True):
            _gather_columns(gradient, columns, np.float32(1 / len(sent)), block)
        for room, block in zip(rooms, channel.all_to_all(sent, rooms), strict=True):
            if block is not room:
                room[:] = block
        if self._inline:
            self._inline.update(arrays, gathered.batch, whole.reshape(-1, width), settings)


def _split(array: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [array[start:stop] for start, stop in bounds]


def _rooms(sizes: Sequence[int], dtype: type) -> list[np.ndarray]:
    return _split(thread_scratch(sum(sizes), dtype, "rooms"), sizes)


@kernel
def _scatter_columns(block: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    there = 0
    for row in range(len(out)):
        for index in range(len(columns)):
            source, target = block[there:], out[row, columns[index, 0] :]
            width = columns[index, 1]
            prefetch_bytes(address_of(target) + _ROWS_AHEAD * out.strides[0], 4 * width)
            prefetch_bytes(address_of(source) + _BYTES_AHEAD, 4 * width)
            for at in range(width):
                target[at] = source[at]
            there += width


@kernel
def _gather_columns(matrix: np.ndarray, columns: np.ndarray, scale: float, out: np.ndarray) -> None:
    there = 0
    for row in range(len(matrix)):
        for index in range(len(columns)):
            source, target = matrix[row, columns[index, 0] :], out[there:]
            width = columns[index, 1]
            prefetch_bytes(address_of(source) + _ROWS_AHEAD * matrix.strides[0], 4 * width)
            prefetch_bytes(address_of(target) + _BYTES_AHEAD, 4 * width)
            for at in range(width):
                target[at] = source[at] * scale
            there += width
