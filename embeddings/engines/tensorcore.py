"""Tables in device memory, looked up by the device's main cores."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tpurec.embeddings import exchange
from tpurec.embeddings.engines import row_access
from tpurec.embeddings.engines.base import Engine
from tpurec.embeddings.fills import Fill
from tpurec.embeddings.formulas import FORMULAS
from tpurec.embeddings.kernels import cpu, xla
from tpurec.embeddings.kernels.operands import Arrays, Entries, PieceSettings
from tpurec.embeddings.mesh import on_each_device, platform
from tpurec.embeddings.packing import Buffers
from tpurec.planners.stacks import Stack
from tpurec.planners.tables import Slot


def reduces_across_shards(stack: Stack) -> bool:
    return stack.kind.split_columns and FORMULAS[stack.kind.optimizer].num_terms > 0


def _choose_kernels(mesh: Mesh) -> Any:
    choice = os.environ.get("TPUREC_KERNELS", "auto")
    if choice not in ("auto", "xla"):
        raise ValueError(f"TPUREC_KERNELS is {choice!r}; set it to 'auto' or 'xla'.")
    return cpu if choice == "auto" and platform(mesh) == "cpu" else xla


class TensorCoreEngine(Engine):
    def __init__(self, stack: Stack, mesh: Mesh) -> None:
        super().__init__(stack, mesh)
        self._kernels = _choose_kernels(mesh)
        self._starts, self._piece_numbers = row_access.pieces_by_device(stack)

    def allocate(self, slot: Slot) -> jax.Array:
        like = self.describe(slot)
        return _zeros(self._kernels, self.mesh, like.sharding.shard_shape(like.shape), like.dtype)

    def load(self, slot: Slot, tables: Mapping[str, np.ndarray]) -> jax.Array:
        return row_access.load(self.stack, self.describe(slot), self.dtype(slot), tables)

    def fill(self, array: jax.Array, slot: Slot, fills: Mapping[str, Fill]) -> jax.Array:
        return row_access.fill(self.stack, self.mesh, array, self.dtype(slot), fills)

    def read_rows(self, array: jax.Array, slot: Slot, table: str, ids: np.ndarray) -> np.ndarray:
        return row_access.read(self.stack, self.mesh, array, self.dtype(slot), table, ids)

    def write_rows(
        self, array: jax.Array, slot: Slot, table: str, ids: np.ndarray, values: np.ndarray
    ) -> jax.Array:
        return row_access.write(self.stack, self.mesh, array, self.dtype(slot), table, ids, values)

    def deliver(self, buffers: Buffers) -> Buffers:
        def on_device(entries: Entries) -> Entries:
            return jax.tree.map(lambda x: x[None], exchange.send_entries(_own(entries)))

        return buffers._replace(entries=on_each_device(on_device, self.mesh)(buffers.entries))

    def lookup(self, weight: jax.Array, buffers: Buffers, rows_per_device: int) -> jax.Array:
        def on_device(weight: jax.Array, buffers: Buffers) -> jax.Array:
            entries, targets = _own(buffers)
            bags = rows_per_device if targets is None else targets.shape[1]
            merged = exchange.merge_sources(entries, bags)
            sums = self._kernels.pool(self.stack.kind, weight, merged, self.stack.peers * bags)
            return sums if targets is None else exchange.return_sums(sums, targets, rows_per_device)

        return on_each_device(on_device, self.mesh)(weight, buffers)

    def gain_gradients(
        self, weight: jax.Array, buffers: Buffers, gradients: jax.Array
    ) -> jax.Array:
        def on_device(weight: jax.Array, buffers: Buffers, gradients: jax.Array) -> jax.Array:
            entries, gradients = _bag_gradients(_own(buffers), gradients)
            by_entry = xla.gain_gradients(self.stack.kind, weight, entries, gradients)
            return exchange.swap(by_entry.reshape(self.stack.peers, -1))[None]

        return on_each_device(on_device, self.mesh)(weight, buffers, gradients)

    def update(
        self,
        arrays: Arrays,
        lookups: Sequence[tuple[Buffers, jax.Array]],
        settings: jax.Array,
        every_row: bool,
        after: Any,
    ) -> Arrays:
        kind = self.stack.kind

        def on_device(arrays: Arrays, lookups: Any, pieces: PieceSettings, after: Any) -> Arrays:
            lookups, pieces = [(_own(buffers), grads) for buffers, grads in lookups], _own(pieces)
            entries, gradients = exchange.merge_lookups([self._to_apply(*one) for one in lookups])
            operands = (kind, arrays, entries, gradients, pieces, after)
            if reduces_across_shards(self.stack):
                # A collective in mid-update, which only the XLA kernel can make.
                twins = [buffers.entries.twins for buffers, _ in lookups]
                arrays = xla.update(*operands, lambda values: _add_twins(values, twins))
            else:
                arrays = self._kernels.update(*operands)
            return xla.update_untouched(kind, arrays, entries.rows, pieces) if every_row else arrays

        pieces = PieceSettings(jnp.asarray(self._starts), settings[self._piece_numbers])
        return on_each_device(on_device, self.mesh)(arrays, lookups, pieces, after)

    def _to_apply(self, buffers: Buffers, gradients: jax.Array) -> tuple[Entries, jax.Array]:
        if self.stack.kind.replicated:
            return exchange.share_with_replicas(buffers.entries, gradients)
        return _bag_gradients(buffers, gradients)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _zeros(kernels: Any, mesh: Mesh, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    return on_each_device(lambda: kernels.zeros(shape, dtype), mesh)()


def _own(tree: Any) -> Any:
    """Drop the leading axis, of which a device sees one index."""
    return jax.tree.map(lambda array: array[0], tree)


def _bag_gradients(buffers: Buffers, gradients: jax.Array) -> tuple[Entries, jax.Array]:
    entries, targets = buffers
    if targets is not None:
        gradients = exchange.send_gradients(gradients, targets)
    return exchange.merge_sources(entries, len(gradients) // len(entries.rows)), gradients


def _add_twins(values: jax.Array, twins: Sequence[jax.Array]) -> jax.Array:
    by_lookup = jnp.split(values, np.cumsum([numbers.size for numbers in twins])[:-1])
    return jnp.concatenate(list(map(exchange.add_twins, by_lookup, twins)))
