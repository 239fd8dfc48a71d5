"""Checks every engine against the reference on the devices present, and times it."""

import importlib.metadata
import platform
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tpurec.embeddings.batches import IdBatch
from tpurec.embeddings.formulas import Settings
from tpurec.embeddings.mesh import make_mesh, topology_of, why_no_sparsecore_library
from tpurec.embeddings.storage import use_kernels
from tpurec.embeddings.store import TableStore
from tpurec.embeddings.trials.reference import ReferenceTables
from tpurec.embeddings.trials.timing import Track, random_batch, step_milliseconds
from tpurec.embeddings.verification import query_of
from tpurec.planners import sparsecore
from tpurec.planners.constraints import Constraint
from tpurec.planners.plans import Plan
from tpurec.planners.search import search
from tpurec.planners.tables import Table
from tpurec.planners.topologies import Topology

_TOLERANCE = 3e-4
"""Rounding reaches 1e-4 in a sum of 8,192 rows, and one lost id there gives about 1e-2."""

_PACKAGES = ("tpurec", "jax", "jaxlib", "libtpu", "jax-tpu-embedding", "numba", "torch", "torchrec")


class Check(NamedTuple):
    """Two steps on two tables. `sharding` holds for the engines that have a choice."""

    name: str
    optimizer: str
    width: int
    pooling_factor: float
    sharding: str = "row_wise"
    rows: int = 997
    weighted: bool = False
    lookups: int = 1
    learning_rates: tuple[float, float] = (0.1, 0.1)


_CHECKS = (
    Check("row-wise Adagrad, width 16", "rowwise_adagrad", 16, 2),
    Check("SGD, weights, long bags, width 100", "sgd", 100, 12, "table_wise", weighted=True),
    Check("Adam, two lookups, two rates", "adam", 128, 2, lookups=2, learning_rates=(0.1, 0.03)),
)
_SPLIT_BATCH = Check("a batch in several passes", "rowwise_adagrad", 8, 1, rows=2**18)


@dataclass(frozen=True)
class Result:
    """`status` is "ok", "FAILED" or "skipped". `error` is relative to the largest value."""

    engine: str
    kernels: str
    check: str
    status: str
    error: float | None = None
    step_ms: float | None = None
    note: str = ""


def environment() -> dict[str, str]:
    installed = {
        own.name.lower().replace("_", "-"): own.version
        for own in importlib.metadata.distributions()
    }
    mesh = make_mesh()
    return {
        "devices": f"{mesh.size} x {mesh.devices.flat[0].device_kind} ({topology_of(mesh).name})",
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "packages": ", ".join(f"{name} {installed.get(name, 'missing')}" for name in _PACKAGES),
    }


def run_checks(track: Track) -> list[Result]:
    topology = topology_of(make_mesh())
    engines = [
        ("sparsecore", "auto"),
        ("tensorcore", "pallas"),
        ("tensorcore", "xla"),
        ("host", "xla"),
    ]
    if topology.generation == "cpu":
        engines.insert(1, ("tensorcore", "auto"))
    runs = [
        (engine, kernels, check)
        for engine, kernels in engines
        for check in (*_CHECKS, *[_SPLIT_BATCH] * (engine == "sparsecore"), None)
    ]
    return [_run(topology, *run) for run in track(runs, len(runs), "Checking")]


def _run(topology: Topology, engine: str, kernels: str, check: Check | None) -> Result:
    """With no `check`, the engine is timed."""
    names = {"auto": "numba", "pallas": "pallas" if topology.is_tpu else "pallas, interpreted"}
    shown = names.get(kernels, kernels)
    if engine == "sparsecore":
        shown = "hardware" if topology.is_tpu else "emulated"
    result = Result(engine, shown, check.name if check else "time", "ok")
    if engine == "sparsecore" and (reason := _why_no_sparsecore(topology)):
        return replace(result, status="skipped", note=reason)
    if check is None and kernels == "pallas" and not topology.is_tpu:
        return replace(result, status="skipped", note="An interpreter's time means nothing.")
    try:
        with use_kernels(kernels):
            if check is None:
                tables = [
                    Table(f"t{n}", 2**16, 64, (8.0,), optimizer="rowwise_adagrad") for n in range(4)
                ]
                plan = _plan(tables, topology, engine, "row_wise", 512 * topology.num_devices)
                note = f"4 tables of 65,536 x 64, batch {plan.batch_size:,}, 8 ids a bag"
                return replace(result, step_ms=step_milliseconds(plan), note=note)
            error = _largest_error(topology, engine, check)
    except Exception as failure:  # the report is of most use when something breaks
        note = " ".join(f"{type(failure).__name__}: {failure}".split())
        return replace(result, status="FAILED", note=note[:400])
    if np.isnan(error):
        return replace(result, status="FAILED", note="The results hold NaN.")
    return replace(result, status="ok" if error <= _TOLERANCE else "FAILED", error=error)


def _why_no_sparsecore(topology: Topology) -> str | None:
    reason = sparsecore.obstacle(Table("", 1, 1), 1, topology.num_devices)
    if topology.is_tpu and not topology.sparsecores:
        reason = f"cannot be used on {topology.name}"
    return why_no_sparsecore_library() or (reason and f"SparseCore {reason}.")


def _plan(tables: list[Table], topology: Topology, engine: str, sharding: str, size: int) -> Plan:
    constraint = Constraint(
        ("row_wise" if engine == "sparsecore" else sharding,), engines=(engine,)
    )
    return search(tables, topology, {table.path: constraint for table in tables}, size)


def _largest_error(topology: Topology, engine: str, check: Check) -> float:
    generator, size = np.random.default_rng(0), 8 * topology.num_devices + 3
    factors = (check.pooling_factor, 1.0)
    tables = [
        Table(f"t{n}", check.rows + n, check.width, factors[: n + 1], optimizer=check.optimizer)
        for n in range(2)
    ]
    store = TableStore(tables, _plan(tables, topology, engine, check.sharding, size))
    reference, query = ReferenceTables(tables, generator), query_of(tables)
    for name, weights in reference.weights.items():
        store.write(name, "weight", range(len(weights)), weights)
    moments = {"m_keep": 0.9, "m_gain": 0.1, "v_keep": 0.99, "v_gain": 0.01}
    settings = {
        table.name: Settings(active=1, lr=lr, eps=0.01, width=check.width, **moments)
        for table, lr in zip(tables, check.learning_rates, strict=True)
    }
    layout, pairs = store.layout(), []
    for _ in range(2):
        batches = [_batch(tables, size, check, generator) for _ in range(check.lookups)]
        packed = [layout.router(query).pack(batch) for batch in batches]
        for batch, own in zip(batches, packed, strict=True):
            result = np.asarray(layout.lookup(store.arrays, own))[:size]
            pairs.append((result, reference.lookup(query, batch)))
        gradients = generator.standard_normal((check.lookups, size, query.width), np.float32)
        store.update(list(zip(packed, gradients, strict=True)), settings)
        reference.update(query, list(zip(batches, gradients, strict=True)), settings)
    for name, weights in reference.weights.items():
        pairs.append((store.read(name, "weight", range(len(weights))), weights))
    return float(
        np.max([np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs])
    )


def _batch(tables: list[Table], size: int, check: Check, generator: np.random.Generator) -> IdBatch:
    batch = random_batch(tables, size, generator)
    if check.weighted:
        return replace(batch, weights=generator.random(len(batch.ids), np.float32))
    if check is not _SPLIT_BATCH:
        return batch
    # The first bag gets more distinct ids than one call takes, all owned by one core.
    partitions = make_mesh().size * (
        topology_of(make_mesh()).sparsecores or sparsecore.EMULATED_CORES
    )
    crowd = np.arange(0, check.rows, partitions)[: 2 * sparsecore.MAX_DISTINCT_IDS]
    return replace(
        batch, ids=np.append(crowd, batch.ids), offsets=np.append(0, batch.offsets[1:] + len(crowd))
    )
