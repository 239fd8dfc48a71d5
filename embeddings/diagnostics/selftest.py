"""Checks every engine against the reference on the devices present, and times it."""

import platform
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tpurec.embeddings.batches import IdBatch, Query, query_of
from tpurec.embeddings.diagnostics.first_use import version_of
from tpurec.embeddings.diagnostics.reference import (
    MOMENTS,
    TOLERANCE,
    ReferenceTables,
    largest_error,
    random_batch,
)
from tpurec.embeddings.diagnostics.timing import Track, step_milliseconds
from tpurec.embeddings.lookup.layout import Lookup
from tpurec.embeddings.optimizers import Settings
from tpurec.embeddings.runtime import global_arrays, processes
from tpurec.embeddings.runtime.mesh import make_mesh, topology_of, why_no_sparsecore_library
from tpurec.embeddings.runtime.targets import (
    PLAIN_XLA,
    Backend,
    choose_backend,
    exchange_switch,
    kernels_switch,
    target_of,
    use_backend,
)
from tpurec.embeddings.store import TableStore
from tpurec.planners.search import search
from tpurec.planners.spec import sparsecore
from tpurec.planners.spec.constraints import Constraint
from tpurec.planners.spec.plans import Plan
from tpurec.planners.spec.tables import Table
from tpurec.planners.spec.topologies import Topology

_PACKAGES = ("tpurec", "jax", "jaxlib", "libtpu", "jax-tpu-embedding", "numba", "torch", "torchrec")

_Pairs = list[tuple[np.ndarray, np.ndarray]]
"""Results, each with the reference's."""


class Scenario(NamedTuple):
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
    Scenario("row-wise Adagrad, width 16", "rowwise_adagrad", 16, 2),
    Scenario("SGD, weights, long bags, width 100", "sgd", 100, 12, "table_wise", weighted=True),
    Scenario("Adam, two lookups, two rates", "adam", 128, 2, lookups=2, learning_rates=(0.1, 0.03)),
)
_ELEMENTWISE = Scenario("Adagrad, width 16", "adagrad", 16, 2)
"""If SparseCore passes this and fails row-wise Adagrad, the fault lies in tpurec's own call."""

_SPLIT_BATCH = Scenario("a batch in several passes", "rowwise_adagrad", 8, 1, rows=2**18)


@dataclass(frozen=True)
class Result:
    """The outcome of a check: "ok", "FAILED" or "skipped". `error` is relative to the largest."""

    engine: str
    kernels: str
    check: str
    status: str
    error: float | None = None
    step_ms: float | None = None
    note: str = ""
    switch: str = ""
    """After a failure, the setting that does without what failed."""


class _Subject(NamedTuple):
    """An engine with at most one of a TPU's own calls, so that a failure points to that one."""

    engine: str
    kernels: str
    backend: Backend = PLAIN_XLA
    switch: str = ""
    is_emulated: bool = False
    why_skipped: str | None = None
    is_inline: bool = False
    """Whether the caller runs the kernels, as in an eager step on CPU, and not a program."""


def environment() -> dict[str, str]:
    mesh = make_mesh()
    return {
        "devices": f"{mesh.size} x {mesh.devices.flat[0].device_kind} ({topology_of(mesh).name})",
        "processes": str(processes.count()),
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "packages": ", ".join(f"{name} {version_of(name)}" for name in _PACKAGES),
    }


def run_checks(track: Track) -> list[Result]:
    """All processes call this together, and get the same results."""
    topology = topology_of(make_mesh())
    runs = [(subject, check) for subject in _subjects(topology) for check in _checks_of(subject)]
    return [_run(topology, *run) for run in track(runs, len(runs), "Checking")]


def _checks_of(subject: _Subject) -> list[Scenario | None]:
    if subject.is_inline:  # an update after several lookups is a program's
        return [*(check for check in _CHECKS if check.lookups == 1), _ELEMENTWISE]
    return [*_CHECKS, *[_ELEMENTWISE, _SPLIT_BATCH] * (subject.engine == "sparsecore"), None]


def _subjects(topology: Topology) -> list[_Subject]:
    mesh = make_mesh()
    target = target_of(mesh)
    is_off_tpu, is_cpu = target.platform != "tpu", target.platform == "cpu"
    no_ragged = exchange_switch() == "padded" or not (is_cpu or choose_backend(mesh).ragged)
    on_numba = _Subject("tensorcore", "numba", Backend("numba", False), "TPUREC_KERNELS=xla")
    inline = on_numba._replace(kernels="numba, eager", is_inline=True)
    if exchange_switch() != "auto" and mesh.size > 1:
        inline = inline._replace(why_skipped="TPUREC_EXCHANGE asks for programs.")
    return [
        _Subject(
            "sparsecore",
            "emulated" if is_off_tpu else "hardware",
            switch="TPUREC_SPARSECORE=0",
            why_skipped=_why_no_sparsecore(topology),
        ),
        *[on_numba] * is_cpu,
        _Subject(
            "tensorcore",
            "pallas" + ", interpreted" * is_off_tpu,
            Backend("pallas", False),
            "TPUREC_KERNELS=xla",
            is_off_tpu,
            "TPUREC_KERNELS is xla." if kernels_switch() == "xla" else None,
        ),
        _Subject("tensorcore", "xla"),
        _Subject(
            "tensorcore",
            "xla, ragged exchange" + " emulated" * is_cpu,
            Backend("xla", True),
            "TPUREC_EXCHANGE=padded",
            is_cpu,
            "The exchange is padded here." if no_ragged else None,
        ),
        *[inline] * is_cpu,
        _Subject("host", "xla"),
    ]


def _run(topology: Topology, subject: _Subject, check: Scenario | None) -> Result:
    """With no `check`, the engine is timed."""
    result = Result(subject.engine, subject.kernels, check.name if check else "time", "ok")
    failed = replace(result, status="FAILED", switch=subject.switch)
    if subject.why_skipped:
        return replace(result, status="skipped", note=subject.why_skipped)
    if check is None and subject.is_emulated:
        return replace(result, status="skipped", note="An emulation's time means nothing.")
    try:
        with use_backend(subject.backend), processes.before_exchange():
            if check is None:
                tables = [
                    Table(f"t{n}", 2**16, 64, (8.0,), optimizer="rowwise_adagrad") for n in range(4)
                ]
                size = 512 * topology.num_devices
                plan = _plan(tables, topology, subject.engine, "row_wise", size)
                note = f"4 tables of 65,536 x 64, batch {size:,}, 8 ids a bag"
                return replace(result, step_ms=step_milliseconds(plan), note=note)
            own = _largest_error(topology, subject, check)
            error = float(np.max(processes.gather("compare errors", own)))
    except ConnectionError:
        raise
    except Exception as failure:  # the report is of most use when something breaks
        return replace(failed, note=" ".join(f"{type(failure).__name__}: {failure}".split())[:400])
    if np.isnan(error):
        return replace(failed, note="The results hold NaN.")
    return replace(result if error <= TOLERANCE else failed, error=error)


def _why_no_sparsecore(topology: Topology) -> str | None:
    reason = sparsecore.obstacle(Table("", 1, 1), 1, topology.num_devices)
    if sparsecore.is_switched_off():
        return "TPUREC_SPARSECORE is 0."
    if topology.is_tpu and not topology.sparsecores:
        reason = f"cannot be used on {topology.name}"
    return why_no_sparsecore_library() or (reason and f"SparseCore {reason}.")


def _plan(tables: list[Table], topology: Topology, engine: str, sharding: str, size: int) -> Plan:
    constraint = Constraint(
        ("row_wise" if engine == "sparsecore" else sharding,), engines=(engine,)
    )
    return search(tables, topology, {table.path: constraint for table in tables}, size)


def _largest_error(topology: Topology, subject: _Subject, check: Scenario) -> float:
    generator, size = np.random.default_rng(0), 8 * topology.num_devices + 3
    factors = (check.pooling_factor, 1.0)
    tables = [
        Table(f"t{n}", check.rows + n, check.width, factors[: n + 1], optimizer=check.optimizer)
        for n in range(2)
    ]
    sharding = "table_wise" if subject.is_inline and processes.count() > 1 else check.sharding
    store = TableStore(tables, _plan(tables, topology, subject.engine, sharding, size))
    reference, query = ReferenceTables(tables, generator), query_of(tables)
    for name, weights in reference.weights.items():
        store.write(name, "weight", range(len(weights)), weights)
    settings = {
        table.name: Settings(active=1, lr=lr, eps=0.01, width=check.width, **MOMENTS)
        for table, lr in zip(tables, check.learning_rates, strict=True)
    }
    step, pairs = _step_inline if subject.is_inline else _step_by_program, []
    count = processes.count() if subject.is_inline else check.lookups
    for _ in range(2):
        batches = [_batch(tables, size, check, generator) for _ in range(count)]
        gradients = generator.standard_normal((count, size, query.width), np.float32)
        pairs += step(store, reference, query, list(zip(batches, gradients, strict=True)), settings)
    for name, weights in reference.weights.items():
        pairs.append((store.read(name, "weight", range(len(weights))), weights))
    return largest_error(pairs)


def _step_by_program(
    store: TableStore,
    reference: ReferenceTables,
    query: Query,
    lookups: list[tuple[IdBatch, np.ndarray]],
    settings: dict[str, Settings],
) -> _Pairs:
    layout, pairs, packed = store.layout(), [], []
    for batch, gradient in lookups:
        own = layout.router(query).pack(batch, batch.weights is not None)
        packed.append((own, gradient))
        # Each host compares the rows of its own devices, which shows a mesh in the wrong order.
        result = global_arrays.local_part(layout.lookup(store.materialize(), own))
        expected = reference.lookup(query, batch)[processes.rank() * len(result) :]
        if len(expected):
            pairs.append((result[: len(expected)], expected[: len(result)]))
        if batch.weights is not None:
            lookup = Lookup(query, batch, own)
            share = layout.weight_gradients(store.materialize(), lookup, gradient)
            whole = np.sum(processes.gather("add up gradients", share), axis=0)
            pairs.append((whole, reference.weight_gradients(query, batch, gradient)))
    store.update(packed, settings)
    reference.update(query, lookups, settings)
    return pairs


def _step_inline(
    store: TableStore,
    reference: ReferenceTables,
    query: Query,
    shares: list[tuple[IdBatch, np.ndarray]],
    settings: dict[str, Settings],
) -> _Pairs:
    """Each process takes one of `shares`, and the tables take the mean of their gradients."""
    layout, arrays = store.layout(), store.materialize()
    batch, gradient = shares[processes.rank()]
    lookup = layout.prepare_inline(query, replace(batch, is_global=False))
    if lookup is None:
        raise NotImplementedError("This lookup would take a program.")
    pairs = [(layout.look_up_inline(arrays, lookup), reference.lookup(query, batch))]
    if not layout.update_inline(arrays, lookup, gradient, settings):
        raise NotImplementedError("This update would take a program.")
    reference.update(query, [(ids, own / len(shares)) for ids, own in shares], settings)
    return pairs


def _batch(
    tables: list[Table], size: int, check: Scenario, generator: np.random.Generator
) -> IdBatch:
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
