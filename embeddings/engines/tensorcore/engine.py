"""Tables that the devices' main cores pool and update: the tensorcore and host engines.

The two differ only in their storage, which is device memory or the host's.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tpurec.embeddings.batches import Query
from tpurec.embeddings.engines.base import Engine, StackUpdate, local_block
from tpurec.embeddings.engines.tensorcore import exchange
from tpurec.embeddings.engines.tensorcore.blocks import BlockSums
from tpurec.embeddings.engines.tensorcore.bucketize import Bucketizer
from tpurec.embeddings.engines.tensorcore.strategies import (
    DistinctRows,
    DistStrategy,
    OwnRows,
    PartialSums,
)
from tpurec.embeddings.kernels import cpu, xla
from tpurec.embeddings.kernels.operands import Arrays, Buffer, Entries, PieceSettings
from tpurec.embeddings.runtime.mesh import on_each_device, platform
from tpurec.embeddings.runtime.targets import Backend
from tpurec.embeddings.storage import NativeStorage
from tpurec.planners.sizing.loads import Load
from tpurec.planners.sizing.stacks import Stack


class TensorCoreEngine(Engine[DistStrategy]):
    """A stack that the devices' main cores look up and update."""

    def __init__(self, stack: Stack, mesh: Mesh, backend: Backend, exchange_dtype: str) -> None:
        super().__init__(stack, mesh, backend)
        self.comm = exchange.AllToAll(backend.ragged, exchange_dtype, platform(mesh) == "cpu")

    def packer(self, query: Query) -> Bucketizer:
        return Bucketizer(query, self.stack)

    def describe_buffers(self, load: Load) -> DistStrategy:
        like, peers = self._on_all_devices, self.stack.peers

        def column_groups(*shape: int) -> Buffer | None:
            return like(*shape) if self.stack.kind.sums_across_shards else None

        at_home, counts = Entries(like(load.entries), like(load.entries)), like(peers)
        if peers == 1:
            return OwnRows(at_home._replace(column_groups=column_groups(load.entries)))
        if load.distinct:
            wanted = peers, load.distinct
            return DistinctRows(at_home, like(*wanted), column_groups(*wanted), counts)
        ids = like(peers, load.ids)
        sent = Entries(ids, ids, column_groups=column_groups(peers, load.ids))
        return PartialSums(sent, like(peers, load.sums), counts, counts)

    def input_dist(self, buffers: DistStrategy) -> DistStrategy:
        def on_device(buffers: DistStrategy) -> DistStrategy:
            return jax.tree.map(lambda x: x[None], self._strategy(buffers).input_dist(self.comm))

        return on_each_device(on_device, self.mesh)(buffers)

    def lookup(self, weight: jax.Array, buffers: DistStrategy, rows_per_device: int) -> jax.Array:
        def on_device(weight: jax.Array, buffers: DistStrategy) -> jax.Array:
            strategy, storage = self._strategy(buffers), self.storages["weight"]
            if isinstance(strategy, BlockSums):
                return strategy.look_up(storage.dtype, weight, rows_per_device)
            sums = storage.pool(weight, *strategy.at_owner(rows_per_device))
            return strategy.output_dist(self.comm, sums, rows_per_device)

        return on_each_device(on_device, self.mesh)(weight, buffers)

    def _strategy(self, buffers: DistStrategy) -> DistStrategy:
        """This device's share."""
        own, storage = local_block(buffers), self.storages["weight"]
        if isinstance(own, PartialSums) and BlockSums.suits(own, self.comm, storage):
            return BlockSums(*own)
        return own

    def per_sample_weight_grads(
        self, weight: jax.Array, buffers: DistStrategy, gradients: jax.Array
    ) -> jax.Array:
        def on_device(weight: jax.Array, buffers: DistStrategy, gradients: jax.Array) -> jax.Array:
            strategy, storage = local_block(buffers), self.storages["weight"]
            return strategy.per_sample_weight_grads(self.comm, storage, weight, gradients)[None]

        return on_each_device(on_device, self.mesh)(weight, buffers, gradients)

    def update(
        self,
        arrays: Arrays,
        lookups: Sequence[tuple[DistStrategy, jax.Array]],
        settings: jax.Array,
        plan: StackUpdate,
        after: object,
    ) -> Arrays:
        kind, storages = self.stack.kind, self.storages

        def on_device(arrays: Arrays, lookups: Any, pieces: PieceSettings, after: object) -> Arrays:
            strategies = [self._strategy(buffers) for buffers, _ in lookups]
            parts = list(map(self._at_owner, strategies, (gradients for _, gradients in lookups)))
            entries, gradients = exchange.merge_lookups(parts)
            pieces = local_block(pieces)
            operands = (arrays, entries, gradients, pieces, after)

            def sum_column_shards(values: jax.Array) -> jax.Array:
                split = jnp.split(values, np.cumsum([len(own.rows) for own, _ in parts])[:-1])
                return jnp.concatenate(
                    [d.sum_column_shards(own) for d, own in zip(strategies, split, strict=True)]
                )

            across = sum_column_shards if kind.sums_across_shards else None
            if isinstance(storages["weight"], NativeStorage):
                arrays = cpu.update(kind, *operands, across)
                update_untouched = functools.partial(cpu.update_untouched, kind)
            else:
                arrays = xla.update(kind, storages, *operands, across)
                update_untouched = functools.partial(xla.update_untouched, kind, storages)
            return update_untouched(arrays, entries.rows, pieces) if plan.every_row else arrays

        pieces = self._settings_by_device(settings)
        return on_each_device(on_device, self.mesh)(arrays, lookups, pieces, after)

    def _at_owner(self, strategy: DistStrategy, gradients: jax.Array) -> tuple[Entries, jax.Array]:
        entries, _ = strategy.at_owner(len(gradients))
        if self.stack.kind.replicated:
            return exchange.share_with_replicas(entries, gradients, self.stack.rows_per_device)
        return entries, strategy.output_dist_backward(self.comm, gradients)
