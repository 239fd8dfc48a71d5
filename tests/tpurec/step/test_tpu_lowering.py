"""Whole steps, lowered for TPU slices. This needs no libtpu, and compiles nothing."""

import math

import pytest
import torch
from mlperf import lower_step
from stablehlo import LOOKUP, PALLAS, RAGGED, UPDATE, Program
from torchrec.optim import RowWiseAdagrad
from twins import dlrm, dlrm_batch, fuse, tables_of

import tpurec

pytestmark = pytest.mark.lowered

# The sizes that MLPerf's DLRM-DCNv2 benchmark specifies.
ROWS = [
    *(40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956),
    *(405_282, 10, 2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152),
    *(12_973, 108, 36),
]
BAGS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
MLPERF = [
    {"name": f"t{n}", "num_embeddings": rows, "embedding_dim": 128}
    | {"feature_names": [f"f{n}"], "pooling_factors": [bag]}
    for n, (rows, bag) in enumerate(zip(ROWS, BAGS, strict=True))
]


@pytest.fixture
def precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("name", ["v5p-32", "v6e-16", "tpu7x-32", "v5e-16", "v4-32"])
def test_the_whole_mlperf_step(name, precision):
    precision("medium")
    lowered, plan = lower_step(MLPERF, name, 65_536, lower_only=True)
    program, devices = Program(lowered.as_text()), plan.topology.num_devices
    assert f"mhlo.num_partitions = {devices} " in program.text
    assert program.precisions == {"DEFAULT"}
    assert set(program.counts) <= {LOOKUP, UPDATE, PALLAS, RAGGED}

    # All that is trained is donated: the tables as planned, and the tower with Adagrad's sums.
    tower = 2 * 16_044_545
    donated = sum(math.prod(own.shape) for own in program.donated) - tower
    assert 4 * donated == pytest.approx(
        devices * (plan.memory.weights + plan.memory.optimizer_state), 1e-4
    )
    assert donated >= 129 * sum(ROWS)

    stacks = sum(len(own.shape) == 1 and own.shape[0] > 4096 for own in program.donated)
    on_sparsecore = program.counts[UPDATE]
    assert program.counts[LOOKUP] == on_sparsecore == bool(plan.topology.sparsecores)
    assert program.counts[PALLAS] == 3 * (stacks - on_sparsecore)
    for call in program.named(LOOKUP):
        tables = sum(own.engine == "sparsecore" for own in plan.tables)
        assert call.results[0].shape == (65_536 // devices * tables, 128)
    if not on_sparsecore:
        assert program.counts[RAGGED] in range(3, 3 * stacks + 1, 3)


@pytest.mark.parametrize(
    ("setting", "expected"), [("highest", "HIGHEST"), ("high", "HIGH"), ("medium", "DEFAULT")]
)
def test_matrix_products_follow_torchs_precision(setting, expected, precision):
    precision(setting)
    with tpurec.use_devices(tpurec.describe_tpu("v5p-8", lower_only=True)):
        model = dlrm(rows=(2000, 800, 100), width=16, collection=tpurec.EmbeddingBagCollection)
    fuse(RowWiseAdagrad, tables_of(model), lr=0.05)
    step = tpurec.compile(model, torch.optim.Adam(model.parameters()))
    assert Program(step.lower(dlrm_batch(64)).as_text()).precisions == {expected}
    with pytest.raises(ValueError, match="only described"):
        step(dlrm_batch(64))
