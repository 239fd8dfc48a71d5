"""Compiled by libtpu for a described slice. Nothing here runs on a TPU."""

import pytest
from mlperf import count_calls, lower_step

pytestmark = pytest.mark.libtpu

LIKE_MLPERF = [
    {"name": f"t{n}", "num_embeddings": rows, "embedding_dim": 128}
    | {"feature_names": [f"f{n}"], "pooling_factors": [factor]}
    for n, (rows, factor) in enumerate([(40_000_000, 3), (30_000_000, 27), (17_295, 1), (3, 1)])
]


@pytest.mark.parametrize("name", ["v5p-8", "v6e-4", "tpu7x-8", "v5e-4", "v4-8"])
def test_a_small_mlperf_step_compiles_with_its_tables_updated_in_place(name):
    lowered, plan = lower_step(LIKE_MLPERF, name, 256, ([128], [16, 1], 1, 8))
    compiled = lowered.compile()
    memory = compiled.memory_analysis()
    tables = sum(own.table.nbytes for own in plan.tables) / plan.topology.num_devices
    assert tables <= memory.alias_size_in_bytes < 1.01 * tables
    assert memory.temp_size_in_bytes < 0.02 * tables
    calls = count_calls(compiled.as_text())
    if plan.topology.sparsecores:
        assert calls == {"sparsecore": 2, "pallas": 0, "ragged": 0}
    else:
        # One stack, whatever its tables: pool, gather and update; ids, rows and gradients.
        assert calls == {"sparsecore": 0, "pallas": 3, "ragged": 3}
