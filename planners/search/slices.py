"""Which slice to rent."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tpurec.planners.search import search
from tpurec.planners.spec.buffers import power_of_two
from tpurec.planners.spec.constraints import Constraint
from tpurec.planners.spec.plans import DoesNotFitError, Plan
from tpurec.planners.spec.steps import StepEstimate, TowerCost
from tpurec.planners.spec.tables import Table
from tpurec.planners.spec.topologies import Generation

LARGER_SLICES = 3
"""How many are offered after a generation's smallest."""


class Offer(NamedTuple):
    """A plan for one slice, with the price of renting that slice."""

    plan: Plan
    dollars_per_hour: float

    @property
    def step(self) -> StepEstimate:
        assert self.plan.whole_step
        return self.plan.whole_step

    @property
    def dollars_per_billion_samples(self) -> float:
        return 1e9 / self.step.samples_per_second / 3600 * self.dollars_per_hour


def offers(
    generation: Generation,
    tables: Sequence[Table],
    constraints: Mapping[str, Constraint],
    batch_size: int,
    reserved_bytes: int,
    tower: TowerCost | None = None,
) -> list[Offer]:
    """Slices that hold in HBM every table that is not constrained to the host, from the smallest.

    A larger one has a power of two of chips, and no more devices than the batch has samples.
    """
    in_hbm, table_bytes = {}, 0
    for table in tables:
        own = constraints.get(table.path, Constraint())
        engines = tuple(engine for engine in own.engines if engine != "host")
        in_hbm[table.path] = replace(own, engines=engines or own.engines)
        table_bytes += table.nbytes * bool(engines)

    found: list[Offer] = []
    fewest_chips = 0.0
    for chips in sorted(generation.slice_shapes()):
        topology = generation.topology(devices := chips * generation.devices_per_chip)
        if len(found) > LARGER_SLICES or (found and devices > batch_size):
            break
        # A power of two may fit where its neighbours do not, since only it can use SparseCore.
        may_be_smallest = chips >= fewest_chips and not found
        is_even = not (tower and batch_size % devices)
        is_worth_trying = chips == power_of_two(chips) or (may_be_smallest and is_even)
        reserve = reserved_bytes + (tower.memory(batch_size, devices).total if tower else 0)
        if is_worth_trying and table_bytes / devices + reserve <= topology.usable_bytes:
            try:
                plan = search(tables, topology, in_hbm, batch_size, reserved_bytes, tower=tower)
                found.append(Offer(plan, round(chips * generation.dollars_per_hour, 2)))
            except DoesNotFitError as error:
                fewest_chips = chips * error.overload
    return found
