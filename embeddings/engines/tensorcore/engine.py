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
from tpurec.embeddings.engines.base import Engine, StackUpdate, own_share
from tpurec.embeddings.engines.tensorcore import exchange
from tpurec.embeddings.engines.tensorcore.bucketize import Dealer
from tpurec.embeddings.engines.tensorcore.strategies import (
    Delivery,
    DistinctRows,
    OwnRows,
    PartialSums,
)
from tpurec.embeddings.kernels import cpu, xla
from tpurec.embeddings.kernels.operands import Arrays, Entries, PieceSettings
from tpurec.embeddings.runtime.mesh import on_each_device, platform
from tpurec.embeddings.runtime.targets import Backend
from tpurec.embeddings.storage import NativeStorage
from tpurec.planners.sizing.loads import Load
from tpurec.planners.sizing.stacks import Stack


class TensorCoreEngine(Engine):
    def __init__(self, stack: Stack, mesh: Mesh, backend: Backend, exchange_dtype: str) -> None:
        super().__init__(stack, mesh, backend)
        self.wire = exchange.Wire(backend.ragged, exchange_dtype, platform(mesh) == "cpu")

    def packer(self, query: Query) -> Dealer:
        return Dealer(query, self.stack)

    def describe_buffers(self, load: Load) -> Delivery:
        like, peers = self._on_all_devices, self.stack.peers

        def twins(*shape: int) -> Any:
            return like(*shape) if self.stack.kind.sums_across_shards else None

        at_home, counts = Entries(like(load.entries), like(load.entries)), like(peers)
        if peers == 1:
            return OwnRows(at_home._replace(twins=twins(load.entries)))
        if load.distinct:
            wanted = peers, load.distinct
            return DistinctRows(at_home, like(*wanted), twins(*wanted), counts)
        sent = Entries(like(peers, load.ids), like(peers, load.ids), twins=twins(peers, load.ids))
        return PartialSums(sent, like(peers, load.sums), counts, counts)

    def deliver(self, buffers: Delivery) -> Delivery:
        def on_device(buffers: Delivery) -> Delivery:
            return jax.tree.map(lambda x: x[None], own_share(buffers).deliver(self.wire))

        return on_each_device(on_device, self.mesh)(buffers)

    def lookup(self, weight: jax.Array, buffers: Delivery, rows_per_device: int) -> jax.Array:
        def on_device(weight: jax.Array, buffers: Delivery) -> jax.Array:
            delivery = own_share(buffers)
            sums = self.storages["weight"].pool(weight, *delivery.at_owner(rows_per_device))
            return delivery.to_source(self.wire, sums, rows_per_device)

        return on_each_device(on_device, self.mesh)(weight, buffers)

    def gain_gradients(
        self, weight: jax.Array, buffers: Delivery, gradients: jax.Array
    ) -> jax.Array:
        def on_device(weight: jax.Array, buffers: Delivery, gradients: jax.Array) -> jax.Array:
            read = functools.partial(self.storages["weight"].read, weight)
            return own_share(buffers).gain_gradients(self.wire, read, gradients)[None]

        return on_each_device(on_device, self.mesh)(weight, buffers, gradients)

    def update(
        self,
        arrays: Arrays,
        lookups: Sequence[tuple[Delivery, jax.Array]],
        settings: jax.Array,
        plan: StackUpdate,
        after: Any,
    ) -> Arrays:
        kind, storages = self.stack.kind, self.storages

        def on_device(arrays: Arrays, lookups: Any, pieces: PieceSettings, after: Any) -> Arrays:
            deliveries = [own_share(buffers) for buffers, _ in lookups]
            parts = list(map(self._at_owner, deliveries, (gradients for _, gradients in lookups)))
            entries, gradients = exchange.merge_lookups(parts)
            pieces = own_share(pieces)
            operands = (arrays, entries, gradients, pieces, after)

            def add_twins(values: jax.Array) -> jax.Array:
                split = jnp.split(values, np.cumsum([len(own.rows) for own, _ in parts])[:-1])
                return jnp.concatenate(
                    [d.add_twins(own) for d, own in zip(deliveries, split, strict=True)]
                )

            if kind.sums_across_shards:  # a collective in mid-update, which Numba cannot make
                arrays = xla.update(kind, storages, *operands, add_twins)
            elif isinstance(storages["weight"], NativeStorage):
                arrays = cpu.update(kind, *operands)
            else:
                arrays = xla.update(kind, storages, *operands)
            if plan.every_row:
                return xla.update_untouched(kind, storages, arrays, entries.rows, pieces)
            return arrays

        pieces = self._settings_by_device(settings)
        return on_each_device(on_device, self.mesh)(arrays, lookups, pieces, after)

    def _at_owner(self, delivery: Delivery, gradients: jax.Array) -> tuple[Entries, jax.Array]:
        entries, _ = delivery.at_owner(len(gradients))
        if self.stack.kind.replicated:
            return exchange.share_with_replicas(entries, gradients, self.stack.rows_per_device)
        return entries, delivery.to_owner(self.wire, gradients)
