"""Which slice to rent."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tpurec.planners.search import search
from tpurec.planners.spec.buffers import power_of_two
from tpurec.planners.spec.constraints import Constraint
from tpurec.planners.spec.plans import DoesNotFitError, Plan
from tpurec.planners.spec.tables import Table
from tpurec.planners.spec.topologies import Generation


class Offer(NamedTuple):
    """A plan for one slice, with the price of renting that slice."""

    plan: Plan
    dollars_per_hour: float


def smallest_slice(
    generation: Generation,
    tables: Sequence[Table],
    constraints: Mapping[str, Constraint],
    batch_size: int,
    reserved_bytes: int,
) -> Offer | None:
    """The smallest that holds in HBM every table that is not constrained to the host."""
    in_hbm, table_bytes = {}, 0
    for table in tables:
        own = constraints.get(table.path, Constraint())
        engines = tuple(engine for engine in own.engines if engine != "host")
        in_hbm[table.path] = replace(own, engines=engines or own.engines)
        table_bytes += table.nbytes * bool(engines)

    fewest_chips = 0.0
    for chips in sorted(generation.slice_shapes()):
        topology = generation.topology(chips * generation.devices_per_chip)
        # A power of two may fit where its neighbours do not, since only it can use SparseCore.
        is_worth_trying = chips >= fewest_chips or chips == power_of_two(chips)
        if (
            is_worth_trying
            and table_bytes / topology.num_devices + reserved_bytes <= topology.usable_bytes
        ):
            try:
                plan = search(tables, topology, in_hbm, batch_size, reserved_bytes)
                return Offer(plan, round(chips * generation.dollars_per_hour, 2))
            except DoesNotFitError as error:
                fewest_chips = chips * error.overload
    return None
