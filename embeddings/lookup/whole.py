"""All rows of a table as one array in a program, for a model that computes with them, in plain XLA.

The ids are dealt in turn to the devices, as those of a row-wise table are. So its rows, their
gradient and their update stay on their devices. Those of any other table are exchanged.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from tpurec.embeddings.engines.base import Engine
from tpurec.embeddings.kernels import xla
from tpurec.embeddings.kernels.operands import PADDING, Arrays, take
from tpurec.embeddings.kernels.rounding import decode
from tpurec.embeddings.optimizers import Settings
from tpurec.embeddings.runtime.mesh import AXIS, on_each_device
from tpurec.planners.sizing.stacks import Piece
from tpurec.planners.spec.tables import Slot


@dataclass(frozen=True)
class WholeTable:
    """Its array has `owners` runs of `run_length` rows, and id 0 starts run `first_run`."""

    engine: Engine
    table: str
    num_rows: int

    @property
    def _pieces(self) -> list[Piece]:
        return self.engine.stack.pieces_by_table[self.table]

    @property
    def stays(self) -> bool:
        """Whether each device's part of the array is its own shard."""
        stack, (piece, *others) = self.engine.stack, self._pieces
        return not others and stack.owners(piece) == stack.num_devices * stack.cores

    @property
    def owners(self) -> int:
        return self.engine.stack.num_devices * (self.engine.stack.cores if self.stays else 1)

    @property
    def run_length(self) -> int:
        return -(-self.num_rows // self.owners)

    @property
    def first_run(self) -> int:
        is_stacked = self.stays and self.engine.stack.kind.on_sparsecore
        return self._pieces[0].offsets[0] % self.owners if is_stacked else 0

    def places(self, ids: jax.Array) -> jax.Array:
        """Their rows in the array. `PADDING` stays out of range."""
        within, run = jnp.divmod(ids, self.owners)
        place = (run + self.first_run) % self.owners * self.run_length + within
        return jnp.where(ids == PADDING, PADDING, place)

    def read(self, weight: jax.Array) -> jax.Array:
        """In float32. Rows past the last id are zeros."""
        stored = on_each_device(lambda own: self._take("weight", own), self.engine.mesh)(weight)
        return decode(stored, self.engine.stack.kind.dtype)

    def update(self, arrays: Arrays, gradient: jax.Array, settings: jax.Array) -> Arrays:
        """One optimizer step for every row. `settings` is a row of `Settings`."""

        def on_device(arrays: Arrays, gradient: jax.Array, settings: jax.Array) -> Arrays:
            own, kind = Settings(*settings.T[..., None]), self.engine.stack.kind
            before = {slot: self._take(slot, array) for slot, array in arrays.items()}
            rows = jax.lax.axis_index(AXIS) * len(gradient) + jnp.arange(len(gradient))
            after = xla.step_rows(kind, rows, before, gradient, own, lambda sums: sums)
            is_active = own.active[0, 0] > 0
            return {slot: self._put(slot, arrays[slot], after[slot], is_active) for slot in arrays}

        everywhere = jnp.tile(settings, (self.engine.mesh.size, 1))
        return on_each_device(on_device, self.engine.mesh)(arrays, gradient, everywhere)

    def _runs(self, piece: Piece) -> Iterator[tuple[jax.Array, jax.Array]]:
        """The rows and the ids of each of this device's runs of a shard, with padding last."""
        stack, owners = self.engine.stack, self.engine.stack.owners(piece)
        devices, starts = stack.runs(piece)
        known = np.full((stack.num_devices * stack.cores, 2), (0, self.num_rows), np.int32)
        cores = starts // (stack.rows_per_device // stack.cores)
        known[devices * stack.cores + cores] = np.c_[starts, np.arange(len(starts)) % owners]
        steps = jnp.arange(-(-self.num_rows // owners))
        for core in range(stack.cores):
            start, first = jnp.asarray(known)[jax.lax.axis_index(AXIS) * stack.cores + core]
            is_real = steps < -((first - self.num_rows) // owners)
            rows, ids = start + steps, first + owners * steps
            yield jnp.where(is_real, rows, PADDING), jnp.where(is_real, ids, PADDING)

    def _take(self, slot: Slot, array: jax.Array) -> jax.Array:
        """This device's part, in the stored bits."""
        storage, shards = self.engine.storages[slot], []
        for piece in self._pieces if storage.row_shape else self._pieces[:1]:
            rows, ids = map(jnp.concatenate, zip(*self._runs(piece), strict=True))
            own = storage.take(array, rows)
            shards.append(own[:, : len(piece.columns)] if storage.row_shape else own)
            if not self.stays:
                shards[-1] = self._dealt(shards[-1], ids)
        return jnp.concatenate(shards, -1)

    def _dealt(self, own: jax.Array, ids: jax.Array) -> jax.Array:
        blank = jnp.zeros((self.owners * self.run_length, *own.shape[1:]), own.dtype)
        spread = blank.at[self.places(ids)].set(own, mode="drop")
        if self.engine.stack.kind.replicated:
            return spread.reshape(self.owners, -1, *own.shape[1:])[jax.lax.axis_index(AXIS)]
        return jax.lax.psum_scatter(spread, AXIS, tiled=True)

    def _put(
        self, slot: Slot, array: jax.Array, part: jax.Array, is_active: jax.Array
    ) -> jax.Array:
        storage = self.engine.storages[slot]
        whole = part if self.stays else jax.lax.all_gather(part, AXIS, tiled=True)
        for piece in self._pieces:
            for core, (rows, ids) in enumerate(self._runs(piece)):
                if self.stays:
                    values = whole[core * len(rows) : (core + 1) * len(rows)]
                else:
                    values = take(whole, self.places(ids))
                if storage.row_shape:
                    values = values[:, piece.columns.start : piece.columns.stop]
                    values = jnp.pad(values, ((0, 0), (0, storage.width - values.shape[1])))
                array = storage.put(array, jnp.where(is_active, rows, PADDING), values)
        return array
