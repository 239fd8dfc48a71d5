import json

import numpy as np
import pytest
import torch
from torchrec.distributed.planner.types import ParameterConstraints
from torchrec.optim import RowWiseAdagrad
from twins import bags, fuse, plan_as, table

import tpurec
from tpurec.planners.sizing.stacks import MAX_ARRAY_BYTES, build_stacks
from tpurec.planners.spec.buffers import capacity_for
from tpurec.planners.spec.placements import SHARDINGS
from tpurec.planners.spec.topologies import GIB, Topology, slice_topology


@pytest.mark.parametrize(
    ("name", "devices", "gib"),
    [
        ("v4-32", 16, 32),
        ("v5litepod-16", 16, 16),
        ("V5P-32", 16, 95),
        ("v6e-16", 16, 32),
        ("tpu7x-32", 32, 96),
    ],
)
def test_sixteen_chips_of_each_generation(name, devices, gib):
    topology = slice_topology(name)
    assert (topology.num_devices, topology.hbm_bytes) == (devices, gib * GIB)


def test_real_tables_are_balanced_and_stacks_stay_under_the_array_limit(shared_data):
    listed = json.loads((shared_data / "tables" / "mlperf_dlrm_dcnv2.json").read_text())["tables"]
    configs = [table(t["name"], t["num_embeddings"], t["embedding_dim"]) for t in listed]
    plan = tpurec.plan(configs, "v5p-8", optimizer=RowWiseAdagrad)
    stacks = build_stacks(plan.tables, 4)
    assert len(stacks) == 2
    assert all(stack.rows_per_device * 128 * 4 < MAX_ARRAY_BYTES for stack in stacks)
    even_share = sum(t["num_embeddings"] for t in listed) * 129 * 4 / 4
    assert even_share <= plan.devices[0].hbm_bytes < 1.05 * even_share


@pytest.mark.parametrize("devices", [1, 3, 8])
def test_pieces_never_overlap(devices):
    random = np.random.default_rng(devices)
    configs = [
        table(f"t{n}", int(random.integers(1, 50)), int(random.choice([3, 6]))) for n in range(40)
    ]
    constraints = {c.name: ParameterConstraints([random.choice(SHARDINGS)]) for c in configs}
    plan = tpurec.plan(configs, Topology("test", devices, GIB), constraints)
    assert [p.sharding for p in plan.tables] == [c.sharding_types[0] for c in constraints.values()]
    for stack in build_stacks(plan.tables, devices):
        claims = np.zeros((devices, stack.rows_per_device), int)
        for piece in stack.pieces:
            for device, offset in zip(piece.devices, piece.offsets, strict=True):
                assert offset + piece.rows <= stack.rows_per_device
                claims[device, offset : offset + piece.rows] += 1
        assert claims.max() == 1


def test_engines_allocate_what_the_planner_counts():
    configs = [table("a", 101, 5), table("b", 7, 5), table("c", 50, 9)]
    ours = tpurec.EmbeddingBagCollection(configs, plan=plan_as(configs, SHARDINGS[1:4]))
    fuse(torch.optim.Adam, ours)
    ours(bags(f=[[1]]))
    allocated = sum(
        array.nbytes for arrays in ours.store.materialize() for array in arrays.values()
    )
    stacks = build_stacks(plan_as(ours, SHARDINGS[1:4]).tables, 2)
    assert allocated == 2 * sum(stack.bytes_per_device for stack in stacks)


def test_buffers_fit_and_grow_in_few_steps():
    capacity, sizes = 0, set()
    for needed in range(0, 10**5, 37):
        capacity = capacity_for(needed, capacity)
        sizes.add(capacity)
        assert needed <= capacity
    assert len(sizes) <= 6


def test_constraints_are_honoured():
    constraint = ParameterConstraints(["column_wise"], ["fused"], 4, pooling_factors=[20.0])
    plan = tpurec.plan([table(width=10, features="fg")], "v5p-8", {"t": constraint})
    (placement,) = plan.tables
    assert [shard.columns for shard in placement.shards] == [range(4), range(4, 8), range(8, 10)]
    assert len({shard.devices for shard in placement.shards}) == 3
    assert placement.table.pooling_factors == (20, 20)
    assert "column_wise  0, 1, 2" in str(plan)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"topology": "v5p-24"}, "nearest are v5p-16 and v5p-32"),
        ({"topology": "a100"}, "Unknown topology"),
        ({"optimizer": "adadelta"}, "rowwise_adagrad"),
        ({"batch_size": 0}, "batch_size"),
        ({"reserved_bytes": 2**50}, "plan needs"),
        ({"constraints": {"typo": ParameterConstraints()}}, "typo"),
        ({"constraints": {"t": ParameterConstraints(["diagonal"])}}, "diagonal"),
        ({"constraints": {"t": ParameterConstraints(compute_kernels=["key_value"])}}, "only key_v"),
        ({"constraints": {"t": ParameterConstraints(stochastic_rounding=True)}}, "stochastic"),
        ({"constraints": {"t": ParameterConstraints(pooling_factors=[1, 2])}}, "1 feature"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        tpurec.plan([table()], **arguments)


def test_a_plan_that_does_not_fit_says_why():
    with pytest.raises(ValueError, match=r"has 512 MiB.*'t': 768 MiB with its optimizer state"):
        tpurec.plan([table(rows=2**20, width=64)], Topology("one", 1, GIB // 2), optimizer="adam")
    whole = {"t": ParameterConstraints(["table_wise"])}
    with pytest.raises(ValueError, match=r"needs 2.* GiB.* has 1 GiB.*'t'.*Allow row_wise"):
        tpurec.plan([table(rows=2**23, width=64)], Topology("four", 4, GIB), whole)
