"""Eager lookups and updates on a lone CPU device, where the caller runs the kernels itself.

There is nothing to exchange, so XLA would add only a compilation for each size of batch, and a
hand-over between threads that takes as long as a small batch's work.
"""

from collections.abc import Sequence

import numpy as np

from tpurec.embeddings.engines.base import Engine, StackUpdate
from tpurec.embeddings.kernels import cpu
from tpurec.embeddings.kernels.cpu.threads import openmp_team
from tpurec.embeddings.kernels.operands import (
    PADDING,
    Arrays,
    Entries,
    PieceSettings,
    aligned_array,
)
from tpurec.embeddings.lookup.router import ByStack, PackedBatch
from tpurec.embeddings.storage import NativeStorage


def suits(engines: Sequence[Engine]) -> bool:
    return all(
        engine.mesh.size == 1
        and isinstance(engine.storages["weight"], NativeStorage)
        and not (engine.stack.kind.on_sparsecore or engine.stack.kind.sums_across_shards)
        for engine in engines
    )


def can_update(
    lookups: Sequence[tuple[PackedBatch, object]], updates: Sequence[StackUpdate]
) -> bool:
    is_one_on_host = len(lookups) == 1 and isinstance(lookups[0][1], np.ndarray)
    return is_one_on_host and not any(update.every_row for update in updates)


def look_up(engines: Sequence[Engine], arrays: Sequence[Arrays], batch: PackedBatch) -> np.ndarray:
    """The result, without padding."""
    pooled, team = {}, openmp_team()
    for number, feature_shards in batch.router.feature_shards.items():
        kind, weight = engines[number].stack.kind, cpu.memory_of(arrays[number]["weight"])
        sums = aligned_array((batch.size * feature_shards, kind.width), np.float32)
        cpu.pool_into(sums, kind.dtype, weight, _entries(batch, number), team)
        pooled[number] = sums.reshape(batch.size, feature_shards * kind.width)
    return np.ascontiguousarray(batch.router.assemble(pooled))


def update(
    engines: Sequence[Engine],
    arrays: Sequence[Arrays],
    batch: PackedBatch,
    gradient: np.ndarray,
    settings: ByStack[np.ndarray],
) -> None:
    """Writes into `arrays`. Nobody else can hold them, since any other update consumes them."""
    gradients, team = batch.router.split(gradient), openmp_team()
    for number in settings.keys() & gradients.keys():
        engine, own = engines[number], np.ascontiguousarray(gradients[number])
        views = {slot: cpu.memory_of(array) for slot, array in arrays[number].items()}
        pieces = PieceSettings(engine.runs.starts[0], settings[number][engine.runs.pieces[0]])
        cpu.update_in_place(engine.stack.kind, views, _entries(batch, number), own, pieces, team)


def _entries(batch: PackedBatch, number: int) -> Entries:
    rows, bags, weights, _ = batch.buffers[number].entries
    used = rows[0].searchsorted(PADDING)  # which comes last
    return Entries(rows[0, :used], bags[0, :used], None if weights is None else weights[0, :used])
