"""Fits the prices of the planner's time model to measured steps."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from tpurec.embeddings.diagnostics.timing import Track, step_milliseconds
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import make_mesh, topology_of
from tpurec.embeddings.runtime.targets import target_of
from tpurec.planners.estimates import costs, make_problem, work_by_device
from tpurec.planners.search import search
from tpurec.planners.spec.constraints import Constraint
from tpurec.planners.spec.plans import Plan
from tpurec.planners.spec.sparsecore import obstacle
from tpurec.planners.spec.tables import Table
from tpurec.planners.spec.topologies import Topology

NUM_PLANS = 32

_PULL_TO_ASSUMED = 0.1
"""Keeps a price that the timings say little about near its assumed value."""


@dataclass(frozen=True)
class Fit:
    """A fitted time model. `factors` multiply the assumed prices; errors are relative medians."""

    generation: str
    factors: dict[str, float]
    plans: int
    error_before: float
    error_after: float


def fit_time_model(track: Track) -> Fit:
    """All processes call this together, and get the same fit."""
    target = target_of(make_mesh())
    if target.tpu_kind and target.platform != "tpu":
        raise ValueError("An emulation's times say nothing of a TPU. Unset TPUREC_EMULATE.")
    topology = processes.from_first("share a topology", topology_of(make_mesh()))
    generator = random.Random(0)
    plans = [_trial_plan(topology, number, generator) for number in range(NUM_PLANS)]
    return fit(plans, [step_milliseconds(plan) for plan in track(plans, len(plans), "Timing")])


def _trial_plan(topology: Topology, number: int, generator: random.Random) -> Plan:
    """Plans differ widely in width, ids and sharding, so that each price shows in some."""
    optimizer = generator.choice(["sgd", "rowwise_adagrad"])
    widths = generator.sample([8, 32, 64, 128], generator.choice([1, 1, 2]))
    factor, rows = generator.choice([1.0, 4.0, 16.0]), generator.choice([1000, 100_000])
    tables = [
        Table(f"t{n}", rows, widths[n % len(widths)], (factor,), optimizer=optimizer)
        for n in range(generator.choice([2, 4, 8]))
    ]
    engine = ("tensorcore", "sparsecore", "tensorcore", "host")[number % 4]
    if engine == "sparsecore" and (
        not topology.sparsecores or obstacle(tables[0], 1, topology.num_devices)
    ):
        engine = "tensorcore"
    shardings = (
        ["row_wise", "table_wise", "data_parallel"] if engine == "tensorcore" else ["row_wise"]
    )
    constraint = Constraint((generator.choice(shardings),), engines=(engine,))
    batch_size = topology.num_devices * generator.choice([32, 256, 1024, 2048])
    return search(tables, topology, {table.path: constraint for table in tables}, batch_size)


def fit(plans: Sequence[Plan], measured_ms: Sequence[float]) -> Fit:
    """Least squares on logarithms, so that short and long steps count alike."""
    topology = plans[0].topology
    work = np.array([work_by_device(p.tables, make_problem(topology, p.batch_size)) for p in plans])
    assumed_ms = 1e3 * work * costs.prices(topology)

    def log_errors(log_factors: np.ndarray) -> np.ndarray:
        return np.log((assumed_ms @ np.exp(log_factors)).max(axis=1) / measured_ms)

    def median_error(log_factors: np.ndarray) -> float:
        return float(np.median(np.abs(np.expm1(log_errors(log_factors)))))

    start = np.zeros(len(costs.Work._fields))
    best = least_squares(lambda x: np.append(log_errors(x), _PULL_TO_ASSUMED * x), start).x
    factors = dict(zip(costs.Work._fields, np.exp(best).tolist(), strict=True))
    return Fit(topology.generation, factors, len(plans), median_error(start), median_error(best))
