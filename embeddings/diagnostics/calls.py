"""Tiny cases that compare each of a TPU's own calls with plain XLA, on the devices present.

Each returns pairs of this process's results: the call's, and the reference's. All processes run a
case together.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh

from tpurec.embeddings.batches import query_of
from tpurec.embeddings.diagnostics.reference import MOMENTS, random_batch
from tpurec.embeddings.engines.tensorcore.exchange import AllToAll
from tpurec.embeddings.kernels.operands import PADDING, Entries
from tpurec.embeddings.kernels.rounding import storage_dtype
from tpurec.embeddings.lookup.layout import Lookup, TableLayout
from tpurec.embeddings.optimizers import Settings
from tpurec.embeddings.runtime import global_arrays
from tpurec.embeddings.runtime.mesh import on_each_device, platform
from tpurec.embeddings.runtime.targets import PLAIN_XLA
from tpurec.embeddings.storage import Storage
from tpurec.embeddings.storage.packed import PallasStorage
from tpurec.planners.spec.buffers import EXCHANGE_UNIT, LANES
from tpurec.planners.spec.placements import Placement, Shard
from tpurec.planners.spec.plans import Plan
from tpurec.planners.spec.tables import OPTIMIZER_STATE, Slot, Table
from tpurec.planners.spec.topologies import Topology

Pairs = list[tuple[np.ndarray, np.ndarray]]


def ragged_exchange(mesh: Mesh, dtype: str) -> Pairs:
    """Ids and rows, of which each device sends each other none, some or all."""
    generator, peers, size = np.random.default_rng(0), mesh.size, 2 * EXCHANGE_UNIT
    counts = generator.integers(size + 1, size=(peers, peers), dtype=np.int32)
    counts[0, 0], counts[-1, 0] = 0, size

    def exchange(comm: AllToAll) -> Callable[[jax.Array], object]:
        def on_device(counts: jax.Array) -> object:
            places = np.arange(size)
            is_used = places < counts[0][:, None]
            ids = (counts[0][:, None] + places + np.arange(peers)[:, None]) % 251 * is_used
            (both,) = comm.both_ways(counts[0])
            rows = ids.reshape(-1, 1) * np.array([1, -2, 4], np.float32)
            # Where nothing arrives the padding must stay, which zeros would not show.
            sent = jax.numpy.where(is_used, ids, 255)
            return comm.send(sent, both, 255), comm.rows_to_owners(rows, both)

        return on_device

    comms = AllToAll(True, dtype, platform(mesh) == "cpu"), AllToAll(False, dtype)
    return list(zip(*(_run(exchange(comm), mesh, counts) for comm in comms), strict=True))


def pallas_kernels(mesh: Mesh, width: int, dtype: str) -> Pairs:
    """Pooling, writing and gathering rows that share lines, over more than one block of a grid."""
    generator, rows = np.random.default_rng(0), 3 * LANES
    values, new = (
        np.asarray(generator.integers(-64, 64, (rows, width)) / 64, jax.numpy.dtype(dtype))
        for _ in range(2)
    )
    is_used = np.arange(rows) < rows - 40
    ids, bags, written = (
        np.where(is_used, own, PADDING).astype(np.int32)
        for own in (
            generator.integers(rows, size=rows),
            np.sort(generator.integers(100, size=rows)),
            np.sort(generator.permutation(rows)[: is_used.sum()]).take(range(rows), mode="clip"),
        )
    )
    entries = Entries(ids, bags, generator.random(rows, np.float32))

    def use(storage: Storage) -> list[np.ndarray]:
        def on_device(
            array: jax.Array, entries: Entries, written: jax.Array, new: jax.Array
        ) -> object:
            pooled = storage.pool(array, entries, 100)
            # The update is in place, so it must follow the lookup, as it does in a step.
            array, pooled = jax.lax.optimization_barrier((array, pooled))
            return pooled, storage.read(storage.put(array, written, new), entries.rows)

        bits = storage_dtype(dtype)
        own = storage.arrange(values.view(bits)), entries, written, new.view(bits)
        return _run(on_device, mesh, *jax.tree.map(lambda x: np.concatenate([x] * mesh.size), own))

    storages = (kind(mesh, rows, (width,), dtype) for kind in (PallasStorage, Storage))
    return list(zip(*map(use, storages), strict=True))


def sparsecore_calls(mesh: Mesh, width: int, optimizer: str, cores: int) -> Pairs:
    """A lookup, its weights' gradients, a plain update, and one that is regrouped on the device."""
    generator, size, devices = np.random.default_rng(0), 4 * mesh.size, range(mesh.size)
    rows = 4 * cores * mesh.size + 1
    tables = [Table(name, rows, width, (3.0,), optimizer=optimizer) for name in "ab"]
    query, (first, second) = query_of(tables), (random_batch(tables, size, generator) for _ in "ab")
    first.ids[1::4] = first.ids[:-1:4]  # so that some bags have a row twice
    first = replace(first, weights=generator.random(len(first.ids), np.float32))
    gradient = generator.standard_normal((size, query.width), np.float32)
    widths: dict[Slot, int] = {"weight": width}
    widths |= {
        slot: 1 if extent == "row" else width for slot, extent in OPTIMIZER_STATE[optimizer].items()
    }
    start = {
        slot: {table.name: generator.random((rows, own), np.float32) for table in tables}
        for slot, own in widths.items()
    }
    usual = Settings(active=1, lr=0.5, l2=0.01, decay=0.01, eps=0.01, width=width, **MOMENTS)

    def train(engine_name: str) -> list[np.ndarray]:
        shards = (Shard(range(width), devices),)
        placements = tuple(Placement(table, "row_wise", shards, engine_name) for table in tables)
        plan = Plan(Topology("check", mesh.size, 1, sparsecores=cores), placements)
        layout = TableLayout(plan, tables, mesh, lambda stack: PLAIN_XLA)
        (engine,), router = layout.engines, layout.router(query)
        arrays = [{slot: engine.load(slot, own) for slot, own in start.items()}]
        weighted, plain = router.pack(first, with_positions=True), router.pack(second)
        results = [global_arrays.local_part(layout.lookup(arrays, weighted))]
        results.append(layout.weight_gradients(arrays, Lookup(query, first, weighted), gradient))
        arrays = layout.update(arrays, [(plain, gradient)], {"a": usual, "b": usual})
        lookups = [(weighted, gradient), (plain, gradient)]
        arrays = layout.update(arrays, lookups, {"a": usual, "b": usual._replace(lr=0.25)})
        return results + [
            engine.read_rows(arrays[0][slot], slot, table.name, np.arange(rows))
            for slot in widths
            for table in tables
        ]

    return list(zip(train("sparsecore"), train("tensorcore"), strict=True))


def _run(on_device: Callable[..., object], mesh: Mesh, *operands: object) -> list[np.ndarray]:
    results = jax.jit(on_each_device(on_device, mesh))(*global_arrays.split(operands, mesh))
    return list(map(global_arrays.local_part, results))
