"""The search, against an exact solver and against rules of thumb."""

import itertools
import os
import random
from dataclasses import replace

import numpy as np
import pytest
from rules_of_thumb import rules_of_thumb
from scipy.optimize import Bounds, LinearConstraint, milp

from tpurec.planners.estimates import make_problem
from tpurec.planners.files.table_lists import read_table_list
from tpurec.planners.search import search
from tpurec.planners.search.options import options_for
from tpurec.planners.spec.constraints import Constraint
from tpurec.planners.spec.tables import Table
from tpurec.planners.spec.topologies import GIB, slice_topology


def small_case(seed):
    draw = random.Random(seed)
    tables = [
        Table(
            f"t{n}",
            int(10 ** draw.uniform(2, 7.3)),
            draw.choice([16, 64, 128]),
            (draw.choice([1.0, 2.0, 10.0, 40.0]),),
            optimizer="rowwise_adagrad",
            skew=draw.choice([0, 1.05]),
        )
        for n in range(draw.randint(3, 7))
    ]
    topology = slice_topology(draw.choice(["v5e-4", "v4-8", "v5e-8", "v6e-4"]))
    if draw.random() < 0.5:  # so little memory that padding, or the host, matters
        even_share = sum(table.nbytes for table in tables) / topology.num_devices
        usable = int(draw.choice([0.7, 1.3]) * even_share) + GIB // 4
        topology = replace(topology, hbm_bytes=usable, headroom_bytes=0)
    return tables, topology, draw.choice([512, 2048])


def exact_ms(tables, topology, batch_size, table_bytes, with_host):
    """The optimum by HiGHS. A variable says how many shards of an option a group of devices has."""
    problem, count = make_problem(topology, batch_size), topology.num_devices
    options = [
        option
        for table in tables
        for option in options_for(table, Constraint(), problem)
        if with_host or not option.on_host
    ]
    kinds = list(dict.fromkeys(option.kind for option in options))
    groups = [(o, first) for o in options for first in range(0, count, o.owners)]
    names = ["time", *options, *groups, *itertools.product(["used", "MiB"], kinds)]
    index, rows = {name: n for n, name in enumerate(names)}, []

    def require(terms, low, high):
        row = np.zeros(len(names))
        for name, factor in terms:
            row[index[name]] += factor
        rows.append(LinearConstraint(row, low, high))

    for table in tables:
        require([(o, 1) for o in options if o.table is table], 1, 1)
    for option in options:
        require([(option, -option.shards), *((g, 1) for g in groups if g[0] is option)], 0, 0)
        require([(("used", option.kind), 1), (option, -1)], 0, np.inf)
    common = [(o, 1e6 * o.source_seconds) for o in options]
    common += [(("used", kind), 1e6 * problem.stack_seconds(kind)) for kind in kinds]
    for device in range(count):
        here = [g for g in groups if g[1] <= device < g[1] + g[0].owners]
        require([("time", -1), *common, *((g, 1e6 * g[0].owner_seconds) for g in here)], -np.inf, 0)
        for kind in kinds:
            held = [(g, g[0].shard_bytes / 2**20) for g in here if g[0].kind == kind]
            require([(("MiB", kind), -1), *held], -np.inf, 0)
    for on_host, room in ((False, table_bytes), (True, topology.host_bytes)):
        sizes = [(("MiB", kind), 1) for kind in kinds if (kind.engine == "host") == on_host]
        require(sizes, 0, room / 2**20)
    whole = [name != "time" and name not in itertools.product(["MiB"], kinds) for name in names]
    result = milp(np.eye(len(names))[0], integrality=whole, bounds=Bounds(0), constraints=rows)
    assert result.success
    return result.fun / 1e3


@pytest.mark.parametrize("seed", range(int(os.environ.get("TPUREC_EXAMPLES", 16))))
def test_plans_are_near_the_optimum_and_beat_the_rules_of_thumb(seed):
    tables, topology, batch_size = small_case(seed)
    plan = search(tables, topology, None, batch_size)
    table_bytes = topology.usable_bytes - plan.memory.buffers - plan.memory.scratch
    spills = any(placement.engine == "host" for placement in plan.tables)
    optimum = exact_ms(tables, topology, batch_size, table_bytes, spills)
    assert plan.lower_bound_ms <= optimum * 1.0001
    assert optimum * 0.999 <= plan.step_ms <= optimum * 1.03
    for other in rules_of_thumb(tables, topology, batch_size).values():
        assert other is None or plan.step_ms <= other.step_ms * (1 + 1e-9)
    assert search(tables, topology, None, batch_size) == plan


def test_only_the_coldest_tables_spill_and_only_when_they_must():
    heats = {"hot": 50.0, "cold": 1.0, "warm": 10.0, "tiny": 1.0}
    tables = [Table(name, 100 if name == "tiny" else 2**25, 128, (n,)) for name, n in heats.items()]

    def on_host(gib):
        topology = replace(slice_topology("v6e-4"), hbm_bytes=gib * GIB, headroom_bytes=0)
        return [p.table.name for p in search(tables, topology).tables if p.engine == "host"]

    assert [on_host(13), on_host(9), on_host(5)] == [[], ["cold"], ["cold", "warm"]]


def test_tables_that_sparsecore_cannot_hold_go_to_the_main_cores():
    tables = [Table("full", 10**7, 64, (9.0,)), Table("half", 10**7, 64, (9.0,), "float16")]

    def engines(name):
        return [placement.engine for placement in search(tables, slice_topology(name)).tables]

    assert engines("v5p-8") == ["sparsecore", "tensorcore"]
    assert engines("v5p-384") == engines("v5e-4") == ["tensorcore"] * 2


def test_two_thousand_tables_on_a_thousand_chips(shared_data):
    tables = read_table_list(shared_data / "tables" / "nvidia_colossal.json").tables
    plan = search(tables, slice_topology("v5p-2048"), None, 65_536)
    even_share = sum(table.nbytes for table in tables) / 1024
    assert even_share < plan.memory.weights < 1.25 * even_share
    row_wise = {table.path: Constraint(("row_wise",)) for table in tables}
    evenly = search(tables, plan.topology, row_wise, 65_536)
    assert plan.step_ms < min(0.96 * evenly.step_ms, 1.3 * plan.lower_bound_ms)
