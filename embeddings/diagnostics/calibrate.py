"""Fits the prices of the planner's time model to measured steps."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from tpurec.embeddings.diagnostics.timing import Track
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import make_mesh, topology_of
from tpurec.embeddings.runtime.targets import target_of
from tpurec.planners.estimates import costs, make_problem, work_by_device
from tpurec.planners.estimates.whole_step import host_work, tower_work
from tpurec.planners.search import search
from tpurec.planners.spec.constraints import Constraint
from tpurec.planners.spec.plans import Plan
from tpurec.planners.spec.sparsecore import obstacle
from tpurec.planners.spec.steps import TowerCost
from tpurec.planners.spec.tables import Table
from tpurec.planners.spec.topologies import Topology

NUM_PLANS = 48

Trial = tuple[Plan, Sequence[int]]
"""A plan, and the widths of a tower's layers."""

_AT_ONCE = 12

_SHARDINGS = ("row_wise", "table_wise", "data_parallel", "column_wise")
_TOWERS = ([1], [1], [1], [16] * 8, [128, 128, 1], [2048, 1], [512, 512, 256, 1])

_PULL_TO_ASSUMED = 0.1
"""Keeps a price that the timings say little about near its assumed value."""


class Timing(NamedTuple):
    """A whole step of a plan and a tower, and the part in which the host checks and packs ids."""

    plan: Plan
    tower: TowerCost
    packing_ms: float
    whole_ms: float


@dataclass(frozen=True)
class Fit:
    """A fitted time model. `factors` multiply the assumed prices; errors are relative medians."""

    generation: str
    factors: dict[str, float]
    plans: int
    error_before: float
    error_after: float


def fit_time_model(track: Track, time_steps: Callable[[Sequence[Trial]], list[Timing]]) -> Fit:
    """All processes call this together, and get the same fit.

    Args:
        time_steps: times some trials, which take turns.
    """
    target = target_of(make_mesh())
    if target.tpu_kind and target.platform != "tpu":
        raise ValueError("An emulation's times say nothing of a TPU. Unset TPUREC_EMULATE.")
    topology = processes.from_first("share a topology", topology_of(make_mesh()))
    generator = random.Random(0)
    plans = [_trial_plan(topology, number, generator) for number in range(NUM_PLANS)]
    trials = [(plan, generator.choice(_TOWERS)) for plan in plans]
    groups = [trials[start : start + _AT_ONCE] for start in range(0, len(trials), _AT_ONCE)]
    return fit([own for group in track(groups, len(groups), "Timing") for own in time_steps(group)])


def _trial_plan(topology: Topology, number: int, generator: random.Random) -> Plan:
    """Plans differ widely in width, ids and sharding, so that each price shows in some."""
    optimizer = generator.choice(["sgd", "rowwise_adagrad", "rowwise_adagrad"])
    widths = generator.sample([8, 32, 64, 128], generator.choice([1, 1, 2]))
    factor, rows = generator.choice([1.0, 4.0, 16.0, 16.0]), generator.choice([1000, 100_000])
    tables = [
        Table(f"t{n}", rows, widths[n % len(widths)], (factor,), optimizer=optimizer)
        for n in range(generator.choice([2, 4, 8]))
    ]
    engine = ("tensorcore", "sparsecore", "tensorcore", "sparsecore", "tensorcore", "host")[
        number % 6
    ]
    if engine == "sparsecore" and (
        not topology.sparsecores or obstacle(tables[0], 1, topology.num_devices)
    ):
        engine = "tensorcore"
    shardings = ["row_wise"]
    if engine == "tensorcore":
        shardings = [_SHARDINGS[number // 6 % 4], generator.choice(_SHARDINGS)]
    constraints = {
        table.path: Constraint((shardings[n % len(shardings)],), engines=(engine,))
        for n, table in enumerate(tables)
    }
    batch_size = topology.num_devices * generator.choice([32, 256, 1024, 1024, 2048])
    return search(tables, topology, constraints, batch_size)


def fit(timings: Sequence[Timing]) -> Fit:
    """Least squares on logarithms, so that short and long steps count alike."""
    assumed_ms = np.array([assumed_milliseconds(own.plan, own.tower) for own in timings])
    packs = np.isin(costs.PRICED, costs.HostWork._fields[1:])
    whole_ms, packing_ms = np.transpose([(own.whole_ms, own.packing_ms) for own in timings])

    def log_errors(log_factors: np.ndarray) -> np.ndarray:
        return np.log((assumed_ms @ np.exp(log_factors)).max(axis=1) / whole_ms)

    def residuals(log_factors: np.ndarray) -> np.ndarray:
        packing = np.log(assumed_ms[:, 0] @ (packs * np.exp(log_factors)) / packing_ms)
        return np.concatenate(
            [log_errors(log_factors), packing / 2, _PULL_TO_ASSUMED * log_factors]
        )

    def median_error(log_factors: np.ndarray) -> float:
        return float(np.median(np.abs(np.expm1(log_errors(log_factors)))))

    start = np.zeros(len(costs.PRICED))
    best = least_squares(residuals, start, loss="soft_l1", f_scale=0.2).x
    factors = dict(zip(costs.PRICED, np.exp(best).tolist(), strict=True))
    generation = timings[0].plan.topology.generation
    return Fit(generation, factors, len(timings), median_error(start), median_error(best))


def assumed_milliseconds(plan: Plan, tower: TowerCost) -> np.ndarray:
    """For each device, those of each kind of work in `costs.PRICED`, before any calibration."""
    topology, problem = plan.topology, make_problem(plan.topology, plan.batch_size)
    tables = work_by_device(plan.tables, problem) * costs.prices(topology)
    others = np.append(
        np.multiply(tower_work(tower, problem), costs.tower_prices(topology)),
        np.multiply(host_work(plan, tower, problem), costs.host_prices(topology)),
    )
    return 1e3 * np.hstack([tables, np.tile(others, (len(tables), 1))])
