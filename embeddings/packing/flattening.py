"""Lists, for each source of a batch, the entries that it asks of one stack."""

import abc
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tpurec.embeddings.batches import IdBatch, Query, list_bags, mean_weight, row_of_id
from tpurec.embeddings.kernels.cpu.threads import run_on_ranges, thread_scratch
from tpurec.embeddings.kernels.operands import PADDING, Entries, aligned_array
from tpurec.embeddings.packing.capacities import Capacities
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.kernel_cache import cached_njit
from tpurec.planners.sizing.stacks import Piece, Stack

host_kernel = cached_njit(error_model="numpy")

ENTRY_COST = 8
"""A pass that does not vectorise takes as long for an entry as adding so many elements."""

_UNUSED: dict[type, np.ndarray] = {own: np.empty((0, 0), own) for own in (np.int32, np.float32)}
_ROUTE_FIELDS = (
    "feature",
    "limit",
    "mean",
    "feature_shard",
    "first_shard",
    "first_owner",
    "owners",
)
_ROUTE = np.dtype([(field, np.int64) for field in _ROUTE_FIELDS])


class Flat(NamedTuple):
    """Arrays indexed [source, position], of which each source fills the first `used`.

    An entry's bag is one of its source's pooled rows, its row lies on device `owners`, and
    `id_positions` is its place among the batch's ids.
    """

    entries: Entries
    owners: np.ndarray  # empty if every device has every row
    id_positions: np.ndarray | None
    used: np.ndarray


class Packer(abc.ABC):
    """The host's side of one query on one stack. Each process packs for its own devices.

    A source is a device, or one of its SparseCores.

    A source's pooled rows are laid out [sample, feature shard]. That is one column shard of one
    feature when pooled, and one column shard of any feature otherwise.
    """

    def __init__(self, query: Query, stack: Stack) -> None:
        self.query, self.stack = query, stack
        self.own_devices = stack.num_devices // processes.count()
        self.feature_shards: dict[int, tuple[int, Piece]] = {}
        routes: list[tuple[int, ...]] = []
        offsets = []
        for index, feature in enumerate(query.features):
            for shard, piece in enumerate(stack.pieces_by_table.get(feature.table, ())):
                feature_shard = len(routes) if query.pooled else shard
                self.feature_shards[feature_shard] = (index, piece)
                owners = piece.devices if stack.bucketizes_ids else range(1)
                limit, first = feature.num_embeddings, shard == 0
                route = index, limit, feature.mean, feature_shard, first, owners.start, len(owners)
                routes.append(route)
                offsets.append(np.pad(piece.offsets, (0, stack.num_devices - len(piece.offsets))))
        self._routes = np.array(routes, _ROUTE)
        self._offsets = np.array(offsets, np.int64)
        self._has_means = bool(self._routes["mean"].any())

    @abc.abstractmethod
    def pack(
        self, batch: IdBatch, samples: int, capacities: Capacities, with_positions: bool
    ) -> tuple[object, np.ndarray | None]:
        """The engine's buffers for `samples` result rows a device, and the `id_positions`.

        Every array of the buffers has own devices on its first axis. The entries' weights, their
        gradients and the `id_positions` all have one layout.
        """

    def _bags(self, batch: IdBatch, samples: int) -> tuple[np.ndarray, ...]:
        """Their offsets, each feature's span and first row, and the sources' bounds."""
        first = processes.rank() * self.own_devices if batch.is_global else 0
        bounds = _source_bounds(first, self.own_devices, self.stack.cores, samples)
        if self.query.pooled:
            offsets, spans = batch.offsets, batch.spans
        else:
            offsets, spans = np.arange(len(batch.ids) + 1), batch.id_spans
        return offsets, spans, batch.first_rows(self.query), bounds

    def flatten(
        self,
        batch: IdBatch,
        samples: int,
        with_positions: bool,
        fit: Callable[[int], int] | None = None,
    ) -> Flat:
        """`fit` gives the arrays' length, from the most entries that a source may have.

        Without it they are scratch, which this thread's next call overwrites.
        """
        stack, feature_shards = self.stack, len(self.feature_shards)
        bags = self._bags(batch, samples)
        most = _most_entries(bags, self._routes)
        shape = (len(bags[-1]) - 1, fit(most) if fit else most)

        def buffer(name: str, wanted: bool = True, dtype: type = np.int32) -> np.ndarray:
            if not wanted:
                return _UNUSED[dtype]
            if fit:
                return aligned_array(shape, dtype)
            return thread_scratch(shape[0] * shape[1], dtype, name).reshape(shape)

        weights = buffer("weights", batch.weights is not None or self._has_means, np.float32)
        rows, targets, owners = (
            buffer("rows"),
            buffer("bags"),
            buffer("owners", stack.bucketizes_ids),
        )
        id_positions = buffer("id_positions", with_positions)
        column_groups = buffer("column_groups", stack.kind.sums_across_shards)
        # SparseCore's preprocessor wants the bags in order, so all bags of a sample go together.
        run = 1 if stack.kind.on_sparsecore and feature_shards > 1 else samples
        rule = self.query.out_of_range
        used = np.empty(shape[0], np.int64)
        work = functools.partial(
            _flatten,
            batch.ids,
            np.empty(0, np.float32) if batch.weights is None else batch.weights,
            bags,
            self._routes,
            self._offsets,
            (run, feature_shards, rule == "wrap", rule == "raise"),
            (rows, targets, column_groups, id_positions, owners),
            weights,
            used,
        )
        run_on_ranges(work, len(used), rows.size * (ENTRY_COST if stack.bucketizes_ids else 1))
        kept = [x if len(x) else None for x in (weights, column_groups, id_positions)]
        return Flat(Entries(rows, targets, kept[0], kept[1]), owners, kept[2], used)


@functools.lru_cache(maxsize=256)
def _source_bounds(first_device: int, devices: int, cores: int, samples: int) -> np.ndarray:
    """Where each source's samples start, and where the last one's end."""
    within = np.minimum(np.arange(cores) * -(-samples // cores), samples)
    starts = (np.arange(devices)[:, None] * samples + within).ravel()
    return np.append(starts, devices * samples) + first_device * samples


@host_kernel
def _most_entries(bags: tuple[np.ndarray, ...], routes: np.ndarray) -> int:
    offsets, spans, first_rows, bounds = bags
    most = 0
    for source in range(len(bounds) - 1):  # loops, since array functions take long to compile
        count = 0
        for index in range(len(routes)):
            feature = routes[index]["feature"]
            first, last, shift = (
                spans[feature, 0],
                spans[feature, 1],
                spans[feature, 0] - first_rows[feature],
            )
            count += offsets[min(max(shift + bounds[source + 1], first), last)]
            count -= offsets[min(max(shift + bounds[source], first), last)]
        most = max(most, count)
    return most


@host_kernel
def _flatten(
    ids: np.ndarray,
    weights: np.ndarray,
    bags: tuple[np.ndarray, ...],
    routes: np.ndarray,
    row_offsets: np.ndarray,
    settings: tuple[int, int, bool, bool],
    buffers: tuple[np.ndarray, ...],
    entry_weights: np.ndarray,
    used: np.ndarray,
    first_source: int,
    last_source: int,
) -> None:
    offsets, spans, first_rows, bounds = bags
    run, feature_shards, wrap, all_in_range = settings
    rows, targets, column_groups, id_positions, owners = buffers
    extras = len(entry_weights) + len(column_groups) + len(id_positions) + len(owners)
    only_rows = all_in_range and not extras
    for source in range(first_source, last_source):
        place = group = first_group = 0
        for first in range(bounds[source], bounds[source + 1], run):
            last = min(first + run, bounds[source + 1])
            for index in range(len(routes)):
                route = routes[index]
                feature, limit = route["feature"], route["limit"]
                first_group = group if route["first_shard"] else first_group
                group = first_group
                shift = spans[feature, 0] - first_rows[feature]
                start, stop = (
                    max(shift + first, spans[feature, 0]),
                    min(shift + last, spans[feature, 1]),
                )
                first_target = route["feature_shard"] - (shift + bounds[source]) * feature_shards
                if only_rows and start < stop:  # the usual case, in loops that vectorise
                    own, offset = ids[offsets[start] : offsets[stop]], row_offsets[index, 0]
                    own_rows, own_targets = rows[source, place:], targets[source, place:]
                    for at in range(len(own)):
                        own_rows[at] = own[at] + offset
                    list_bags(offsets, start, stop, first_target, feature_shards, own_targets)
                    place += len(own)
                    continue
                for bag in range(start, stop):
                    target = first_target + bag * feature_shards
                    scale = np.float32(1)
                    if route["mean"]:
                        kept = 0
                        for at in range(offsets[bag], offsets[bag + 1]):
                            kept += row_of_id(ids[at], limit, wrap)[1]
                        scale = np.float32(mean_weight(kept))
                    for at in range(offsets[bag], offsets[bag + 1]):
                        row, is_kept = row_of_id(ids[np.uintp(at)], limit, wrap)
                        if not is_kept:
                            continue
                        rank, here = 0, np.uintp(place)
                        if route["owners"] > 1:
                            row, rank = divmod(row, route["owners"])
                        rows[source, here] = row + row_offsets[index, rank]
                        targets[source, here] = target
                        if len(owners):
                            owners[source, here] = route["first_owner"] + rank
                        if len(entry_weights):
                            entry_weights[source, here] = (
                                scale * weights[at] if len(weights) else scale
                            )
                        if len(column_groups):
                            column_groups[source, here] = group
                        if len(id_positions):
                            id_positions[source, here] = at
                        place, group = place + 1, group + 1
        used[source] = place
        for buffer in (rows, targets, column_groups, id_positions):
            if len(buffer):
                buffer[source, place:] = PADDING
        if len(entry_weights):
            entry_weights[source, place:] = 0
