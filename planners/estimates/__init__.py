"""The memory and time models.

Placements and a batch size come in, and a `Plan` with its estimates goes out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tpurec.planners.estimates import calibration, costs
from tpurec.planners.estimates.memory import estimate_memory, loaded_stacks
from tpurec.planners.sizing.loads import Load
from tpurec.planners.sizing.stacks import Stack, StackKind, stack_kind
from tpurec.planners.spec.buffers import samples_per_device
from tpurec.planners.spec.placements import Placement
from tpurec.planners.spec.plans import DeviceMemory, Plan
from tpurec.planners.spec.tables import DTYPE_BYTES, Table, row_bytes
from tpurec.planners.spec.topologies import Topology


@dataclass(frozen=True)
class Problem:
    """What is given besides the tables. `prices` are seconds for each unit of `costs.Work`."""

    topology: Topology
    batch_size: int
    prices: np.ndarray
    exchange_dtype: str = "float32"
    factors: costs.Factors = field(default_factory=dict)

    @property
    def samples(self) -> int:
        return samples_per_device(self.batch_size, self.topology.num_devices)

    def shard_work(self, table: Table, kind: StackKind, owners: int) -> np.ndarray:
        """Two rows of `costs.Work`: for every device, and for each owner."""
        devices, itemsize = self.topology.num_devices, DTYPE_BYTES[self.exchange_dtype]
        return np.array(costs.shard_work(table, kind, owners, devices, self.samples, itemsize))

    def stack_seconds(self, kind: StackKind) -> float:
        return float(self.prices @ costs.stack_work(kind, self.topology.num_devices))


def make_problem(topology: Topology, batch_size: int, exchange_dtype: str = "float32") -> Problem:
    factors = calibration.load_factors(topology.generation)
    prices = costs.prices(topology, factors)
    return Problem(topology, batch_size, prices, exchange_dtype, factors)


def work_by_device(
    placements: Sequence[Placement],
    problem: Problem,
    stacks: Sequence[tuple[Stack, Load]] | None = None,
) -> np.ndarray:
    """A row of `costs.Work` for each device. `stacks` spare the work of finding them again."""
    count = problem.topology.num_devices
    # Differences from one device to the next, so that a range takes two additions.
    steps = np.zeros((count + 1, len(costs.Work._fields)))
    kinds = [stack_kind(placement) for placement in placements]
    for kind in dict.fromkeys(kinds):
        steps[0] += costs.stack_work(kind, count)
    for stack, load in stacks or loaded_stacks(placements, problem.topology, problem.samples):
        steps[0] += costs.passes_work(stack, load)
    for placement, kind in zip(placements, kinds, strict=True):
        for shard in placement.shards:
            as_source, as_owner = problem.shard_work(placement.table, kind, len(shard.devices))
            steps[0] += as_source
            steps[shard.devices.start] += as_owner
            steps[shard.devices.stop] -= as_owner
    return np.cumsum(steps[:count], axis=0)


def estimated_plan(
    placements: Sequence[Placement], problem: Problem, reserved_bytes: int = 0
) -> Plan:
    topology = problem.topology
    stacks = list(loaded_stacks(placements, topology, problem.samples))
    memory, host_bytes = estimate_memory(
        placements, stacks, topology, problem.samples, reserved_bytes
    )
    milliseconds = 1e3 * work_by_device(placements, problem, stacks) @ problem.prices
    held = np.zeros(topology.num_devices, np.int64)
    for placement in placements:
        table = placement.table
        for shard in placement.shards if placement.engine != "host" else ():
            size = row_bytes(len(shard.columns), table.dtype, table.optimizer)
            held[shard.devices.start : shard.devices.stop] += (
                placement.rows_per_device(shard) * size
            )
    devices = tuple(
        DeviceMemory(memory.total, host_bytes, *own)
        for own in zip(held.tolist(), milliseconds.tolist(), strict=True)
    )
    return Plan(
        topology,
        tuple(placements),
        devices,
        float(milliseconds.max()),
        problem.exchange_dtype,
        problem.batch_size,
        memory,
        calibrated=bool(problem.factors),
    )


def estimate(
    placements: Sequence[Placement], topology: Topology, batch_size: int
) -> tuple[int, float]:
    """The bytes on the fullest device, and the slowest one's milliseconds in the tables."""
    plan = estimated_plan(placements, make_problem(topology, batch_size))
    return plan.hbm_bytes, plan.step_ms
