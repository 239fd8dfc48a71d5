"""Sorts a batch's ids, on the host, into the buffers that each device sends to each owner."""

from typing import Any, NamedTuple

import numba
import numpy as np

from tpurec.embeddings.batches import IdBatch, Query
from tpurec.embeddings.kernels.operands import PADDING, Entries
from tpurec.planners.buffers import partial_sums_per_peer
from tpurec.planners.stacks import Piece, Stack

_ROUTE = np.dtype(
    [
        (field, np.int64)
        for field in ("read", "limit", "mean", "lane", "first_shard", "first_owner", "owners")
    ]
)


class Buffers(NamedTuple):
    """One stack's share of a batch. Arrays are indexed [source device, owner, position].

    An owner returns one partial sum for each bag, and `targets` names the source's pooled row
    that each is added to. Without an exchange the bags are those rows already.
    """

    entries: Entries
    targets: Any = None


class Packer:
    """Packs batches of one query for one stack.

    A device's pooled rows are laid out [sample, lane]. A lane is one column shard of one read
    when pooled, and one column shard of any read otherwise.
    """

    def __init__(self, query: Query, stack: Stack, needs_twins: bool) -> None:
        self.query, self.stack, self._needs_twins = query, stack, needs_twins
        self.lanes: dict[int, tuple[int, Piece]] = {}
        routes: list[tuple[int, ...]] = []
        offsets = []
        for index, read in enumerate(query.reads):
            for shard, piece in enumerate(stack.pieces_by_table.get(read.table, ())):
                lane = len(routes) if query.pooled else shard
                self.lanes[lane] = (index, piece)
                owners = range(1) if stack.kind.replicated else piece.devices
                limit, first = read.num_embeddings, shard == 0
                routes.append((index, limit, read.mean, lane, first, owners.start, len(owners)))
                offsets.append(np.pad(piece.offsets, (0, stack.num_devices - len(piece.offsets))))
        self._routes = np.array(routes, _ROUTE)
        self._offsets = np.array(offsets, np.int64)

    def pack(
        self, batch: IdBatch, samples: int, capacity: int, with_origins: bool
    ) -> tuple[Buffers, np.ndarray | None, int]:
        """The buffers, each entry's place in `batch.ids`, and the capacity that was needed.

        If that exceeds `capacity`, the buffers are incomplete and must be packed again.
        """
        stack, lanes = self.stack, len(self.lanes)

        def buffer(wanted: bool, dtype: Any = np.int32, size: int = capacity) -> np.ndarray:
            return _aligned((stack.num_devices * wanted, stack.peers, size), dtype)

        has_gains = batch.weights is not None or bool(self._routes["mean"].any())
        rows, bags, gains = buffer(True), buffer(True), buffer(has_gains, np.float32)
        twins, origins = buffer(self._needs_twins), buffer(with_origins)
        targets = buffer(stack.peers > 1, size=partial_sums_per_peer(capacity, samples * lanes))
        if self.query.pooled:
            offsets, spans = batch.offsets, batch.spans
        else:
            offsets, spans = np.arange(len(batch.ids) + 1), batch.id_spans
        needed = _pack(
            batch.ids,
            np.empty(0, np.float32) if batch.weights is None else batch.weights,
            offsets,
            spans,
            batch.first_rows(self.query),
            self._routes,
            self._offsets,
            (samples, lanes, self.query.out_of_range == "wrap", self.query.out_of_range == "raise"),
            (rows, bags, twins, origins, targets),
            gains,
        )
        kept = [array if len(array) else None for array in (gains, twins, targets, origins)]
        return Buffers(Entries(rows, bags, kept[0], kept[1]), kept[2]), kept[3], needed


def _aligned(shape: tuple[int, int, int], dtype: Any) -> np.ndarray:
    """XLA on CPU reads an array in place only if it starts on a 64-byte boundary."""
    size = shape[0] * shape[1] * shape[2]
    spacious = np.empty(size + 16, dtype)
    start = -spacious.ctypes.data % 64 // 4
    return spacious[start : start + size].reshape(shape)


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _pack(
    ids: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    spans: np.ndarray,
    first_samples: np.ndarray,
    routes: np.ndarray,
    row_offsets: np.ndarray,
    settings: tuple[int, int, bool, bool],
    buffers: tuple[np.ndarray, ...],
    gains: np.ndarray,
) -> int:
    samples, lanes, wrap, all_in_range = settings
    rows, bags, twins, origins, targets = buffers
    sources, peers, capacity = rows.shape
    only_rows = all_in_range and peers == 1 and not len(gains) + len(twins) + len(origins)
    needed = 0
    for source in range(sources):
        used, sums, last_target = np.zeros((3, peers), np.int64)
        last_target[:] = -1
        twin = first_twin = 0
        for index in range(len(routes)):
            route = routes[index]
            read, limit, owners = route["read"], route["limit"], route["owners"]
            first_twin = twin if route["first_shard"] else first_twin
            twin = first_twin
            shift = spans[read, 0] - first_samples[read] + source * samples
            for bag in range(max(shift, spans[read, 0]), min(shift + samples, spans[read, 1])):
                target = (bag - shift) * lanes + route["lane"]
                if only_rows:  # the usual case on one device, in a loop that vectorises
                    own, start = ids[offsets[bag] : offsets[bag + 1]], used[0]
                    used[0] += len(own)
                    for at in range(len(own) if used[0] <= capacity else 0):
                        rows[source, 0, np.uintp(start + at)] = own[at] + row_offsets[index, 0]
                        bags[source, 0, np.uintp(start + at)] = target
                    continue
                kept = 1
                if route["mean"]:
                    kept = 0
                    for at in range(offsets[bag], offsets[bag + 1]):
                        kept += 1 if wrap or 0 <= ids[at] < limit else 0
                scale = np.float32(1) / np.float32(kept)
                for at in range(offsets[bag], offsets[bag + 1]):
                    row = ids[np.uintp(at)]
                    if not 0 <= row < limit:
                        if not wrap:
                            continue
                        row %= limit
                    rank = 0
                    if owners > 1:
                        row, rank = divmod(row, owners)
                    owner = np.uintp(route["first_owner"] + rank)
                    place = np.uintp(used[owner])
                    used[owner] += 1
                    twin += 1
                    if place >= capacity:
                        continue
                    rows[source, owner, place] = row + row_offsets[index, rank]
                    if len(targets):
                        if last_target[owner] != target:
                            last_target[owner] = targets[source, owner, sums[owner]] = target
                            sums[owner] += 1
                        bags[source, owner, place] = sums[owner] - 1
                    else:
                        bags[source, owner, place] = target
                    if len(gains):
                        gains[source, owner, place] = scale * weights[at] if len(weights) else scale
                    if len(twins):
                        twins[source, owner, place] = twin - 1
                    if len(origins):
                        origins[source, owner, place] = at
        for peer in range(peers):
            needed = max(needed, used[peer])
            for buffer in (rows, bags, twins, origins):
                if len(buffer):
                    buffer[source, peer, used[peer] :] = PADDING
            if len(gains):
                gains[source, peer, used[peer] :] = 0
            if len(targets):
                targets[source, peer, sums[peer] :] = PADDING
    return needed
