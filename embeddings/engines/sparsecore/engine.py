"""The sparsecore engine. Off TPU, only the two hardware calls are emulated."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from tpurec.embeddings.batches import Query
from tpurec.embeddings.engines.base import Engine, StackUpdate, local_block
from tpurec.embeddings.engines.sparsecore import calls, emulation, hardware, regrouping
from tpurec.embeddings.engines.sparsecore.calls import GAPS, Call
from tpurec.embeddings.engines.sparsecore.optimizer import row_step
from tpurec.embeddings.engines.sparsecore.packer import SparseCorePacker
from tpurec.embeddings.kernels import xla
from tpurec.embeddings.kernels.operands import PADDING, Arrays, Entries, take
from tpurec.embeddings.optimizers import Settings
from tpurec.embeddings.runtime.mesh import on_each_device, platform
from tpurec.embeddings.runtime.targets import Backend
from tpurec.planners.sizing.loads import Load
from tpurec.planners.sizing.stacks import Stack
from tpurec.planners.spec.buffers import LANES, round_up
from tpurec.planners.spec.sparsecore import distinct_ids_limit
from tpurec.planners.spec.tables import SUMS_OVER_ROW, Slot


class SparseCoreEngine(Engine[Call]):
    """A stack that SparseCores look up and update."""

    def __init__(self, stack: Stack, mesh: Mesh, backend: Backend) -> None:
        super().__init__(stack, mesh, backend)
        self._cores: Any = hardware if platform(mesh) == "tpu" else emulation

    def packer(self, query: Query) -> SparseCorePacker:
        return SparseCorePacker(query, self.stack)

    def describe_buffers(self, load: Load) -> Call:
        cores = self.stack.cores
        sizes = load.feature_shards, load.bags, load.ids, load.distinct
        limits = calls.Limits(cores, cores * self.mesh.size, *sizes)

        def like(size: int, dtype: type = np.int32) -> Any:
            return [self._on_all_devices(size, dtype=dtype)] * load.passes

        size = cores * load.entries
        entries = Entries(like(size), like(size), like(size, dtype=np.float32))
        return Call(entries, like(cores * limits.pointers_per_core), limits)

    def input_dist(self, buffers: Call) -> Call:
        """The cores exchange ids and rows inside each call, so this only stacks the passes."""

        def stack(field: list[jax.Array] | jax.Array) -> jax.Array:
            return jnp.stack(field, axis=1) if isinstance(field, list) else field

        return jax.tree.map(stack, buffers, is_leaf=lambda field: isinstance(field, list))

    def lookup(self, weight: jax.Array, buffers: Call, rows_per_device: int) -> jax.Array:
        def on_device(weight: jax.Array, buffers: Call) -> jax.Array:
            limits = buffers.limits

            def add(call: Call, sums: jax.Array | None) -> jax.Array:
                # Flat, since the compiler would pad a loop's narrow matrix to 128 columns.
                own = self._cores.lookup(call, self._as_matrix("weight", weight)).ravel()
                return own if sums is None else sums + own

            size, width = limits.cores * limits.bags_per_core, self.stack.kind.width
            empty = jnp.zeros(size * width) if buffers.pointers.shape[1] > 1 else None
            sums = _for_each_pass(local_block(buffers), add, empty)
            return sums[: rows_per_device * width].reshape(-1, width)

        return on_each_device(on_device, self.mesh)(weight, buffers)

    def per_sample_weight_grads(
        self, weight: jax.Array, buffers: Call, gradients: jax.Array
    ) -> jax.Array:
        def on_device(weight: jax.Array, buffers: Call, gradients: jax.Array) -> jax.Array:
            def of_pass(call: Call) -> jax.Array:
                # With a bag for each entry, a lookup returns the entries' own rows.
                limits, entries = call.limits, call.entries
                size = len(entries.rows) // limits.cores
                places = jnp.arange(len(entries.rows)) % size
                bags = calls.device_bags(calls.decode(call)[1].bags, limits)
                kept = map(jnp.where, [bags != PADDING] * 3, (entries.rows, places, 1.0), GAPS)
                unpooled = Call(Entries(*kept), call.pointers, replace(limits, bags_per_core=size))
                rows = self._cores.lookup(unpooled, self._as_matrix("weight", weight))
                return (rows * take(gradients, bags)).sum(-1)

            return jax.lax.map(of_pass, local_block(buffers))[None]

        return on_each_device(on_device, self.mesh)(weight, buffers, gradients)

    def plan_update(self, settings: Sequence[Settings]) -> StackUpdate:
        groups, uses_width = defaultdict(list), self.stack.kind.optimizer in SUMS_OVER_ROW
        for number, own in enumerate(settings):
            if own.active:
                groups[own if uses_width else own._replace(width=0)].append(number)
        return super().plan_update(settings)._replace(groups=tuple(map(tuple, groups.values())))

    def update(
        self,
        arrays: Arrays,
        lookups: Sequence[tuple[Call, jax.Array]],
        settings: jax.Array,
        plan: StackUpdate,
        after: object,
    ) -> Arrays:
        def on_device(
            arrays: Arrays, lookups: Any, settings: Any, runs: Any, after: object
        ) -> Arrays:
            arrays, _ = jax.lax.optimization_barrier((arrays, after))
            lookups = [
                (local_block(own), _pad(gradients, own.limits)) for own, gradients in lookups
            ]
            arrays = self._step_touched(arrays, lookups, settings[0], plan.groups)
            if not plan.every_row:
                return arrays
            touched = jnp.concatenate([self._touched(passes) for passes, _ in lookups])
            kind, runs = self.stack.kind, local_block(runs)
            return xla.update_untouched(kind, self.storages, arrays, touched, runs)

        everywhere = jnp.broadcast_to(settings, (self.mesh.size, *settings.shape))
        runs = self._settings_by_device(settings) if plan.every_row else None
        return on_each_device(on_device, self.mesh)(arrays, lookups, everywhere, runs, after)

    def _step_touched(
        self,
        arrays: Arrays,
        lookups: Sequence[tuple[Call, jax.Array]],
        settings: jax.Array,
        groups: Sequence[Sequence[int]],
    ) -> Arrays:
        stack, step = self.stack, row_step(self.stack.kind.optimizer)

        def apply(gradients: jax.Array, piece: int, call: Call, arrays: Arrays) -> Arrays:
            matrices = [self._as_matrix(slot, arrays[slot]) for slot in stack.slots]
            stepped = self._cores.update(call, matrices, gradients, step, settings[piece])
            by_slot = zip(stack.slots, stepped, strict=True)
            return {slot: matrix.reshape(arrays[slot].shape) for slot, matrix in by_slot}

        if len(lookups) == 1 and len(groups[0]) == len(stack.pieces):
            passes, gradients = lookups[0]
            return _for_each_pass(passes, functools.partial(apply, gradients, 0), arrays)
        most_distinct = distinct_ids_limit(stack.kind.width, stack.num_devices, stack.cores)
        merged = regrouping.merge(lookups, most_distinct)
        pieces = xla.piece_of(merged.ids, jnp.array([piece.offsets[0] for piece in stack.pieces]))
        for group in groups:
            chosen = jnp.asarray(np.isin(np.arange(len(stack.pieces)), group))[pieces]
            with_group = functools.partial(apply, merged.gradients, group[0])
            arrays = regrouping.for_each_call(merged, chosen, with_group, arrays)
        return arrays

    def _touched(self, passes: Call) -> jax.Array:
        partitions, entries = jax.vmap(calls.decode)(passes)
        rows = self.stack.rows_per_device
        return calls.rows_asked_here(partitions, entries.rows, passes.limits, rows)

    def _as_matrix(self, slot: Slot, array: jax.Array) -> jax.Array:
        """Packed lines are SparseCore's own layout, so this moves nothing.

        Loops must carry the lines: a matrix that they carry is copied and padded.
        """
        return array.reshape(-1, *self.storages[slot].row_shape)


def _for_each_pass(passes: Call, apply: Callable[[Call, Any], Any], state: Any) -> Any:
    if len(passes.pointers) == 1:
        return apply(local_block(passes), state)
    return jax.lax.scan(lambda state, call: (apply(call, state), None), state, passes)[0]


def _pad(gradients: jax.Array, limits: calls.Limits) -> jax.Array:
    """The gradients with a row for each of the call's bags.

    They come with a sample's features side by side. The TPU compiler takes a minute to lay those
    end to end, unless several samples are first joined into rows of whole vectors.
    """
    width, bags = gradients.shape[1], limits.cores * limits.bags_per_core
    by_sample = gradients.reshape(-1, limits.feature_shards * width)
    together = LANES // math.gcd(LANES, by_sample.shape[1])
    missing = round_up(bags // limits.feature_shards, together) - len(by_sample)
    joined = jnp.pad(by_sample, ((0, missing), (0, 0))).reshape(-1, together * by_sample.shape[1])
    return jax.lax.optimization_barrier(joined).ravel()[: bags * width].reshape(bags, width)
