"""The plans that people make by hand, under the planner's own memory and time models."""

import numpy as np

from tpurec.planners.estimates import estimated_plan, make_problem
from tpurec.planners.spec.placements import Placement, Shard


def rules_of_thumb(tables, topology, batch_size):
    """Each rule's plan, or None where it does not fit."""
    count = topology.num_devices
    share = sum(table.nbytes for table in tables) / count

    def place(is_whole, load, engine="tensorcore"):
        """Whole tables go, the heaviest first, to the device with the least load."""
        loads, devices = np.zeros(count), dict.fromkeys(tables, range(count))
        for table in sorted(filter(is_whole, tables), key=load, reverse=True):
            device = int(loads.argmin())
            devices[table] = range(device, device + 1)
            loads[device] += load(table)
        placements = [
            Placement(
                table,
                "table_wise" if is_whole(table) else "row_wise",
                (Shard(range(table.embedding_dim), devices[table]),),
                engine,
            )
            for table in tables
        ]
        try:
            plan = estimated_plan(placements, make_problem(topology, batch_size))
        except ValueError:  # past the limit for one array
            return None
        return plan if plan.hbm_bytes <= topology.usable_bytes else None

    def traffic(table):
        return sum(table.pooling_factors) * table.embedding_dim

    fastest_engine = "sparsecore" if topology.sparsecores else "tensorcore"
    return {
        "all row-wise": place(lambda table: False, traffic, fastest_engine),
        "all table-wise": place(lambda table: True, traffic),
        "greedy by size": place(lambda table: table.nbytes <= share, lambda table: table.nbytes),
    }
