"""The Pallas kernels in interpret mode."""

import jax
import numpy as np
import pytest
import torch
from jax.experimental.pallas import tpu as pltpu
from torchrec import DataType
from twins import assert_close, fuse, loss_of, plan_as, random_bags, table, weight_of

import tpurec
from tpurec.embeddings.kernels.operands import PADDING, Entries
from tpurec.embeddings.kernels.pallas.lines import Lines
from tpurec.embeddings.kernels.pallas.reading import gather_rows, pool_rows
from tpurec.embeddings.kernels.pallas.writing import update_rows

ROWS = 128

# This interpreter delays each DMA until it is waited for, and fills fresh memory with NaN.
LIKE_A_TPU = pltpu.InterpretParams(dma_execution_mode="on_wait", uninitialized_memory="nan")

pytestmark = pytest.mark.usefixtures("quick_xla")


def padded(values):
    return np.append(values, [PADDING] * 3).astype(np.int32)


@pytest.mark.parametrize(
    ("width", "count", "interpret"),
    [(1, 70, True), (16, 70, True), (200, 70, True), (256, 70, True), (100, 18, LIKE_A_TPU)],
    ids=["1", "16", "200", "256", "100 with delayed DMA"],
)
def test_kernels_match_numpy_across_blocks(width, count, interpret, monkeypatch):
    monkeypatch.setattr("tpurec.embeddings.kernels.pallas.lines._LINES_IN_FLIGHT", 8)
    random, lines = np.random.default_rng(width), Lines(width, interpret)
    matrix = random.standard_normal((ROWS, width), np.float32)
    packed = matrix.reshape(-1, 128).copy()
    rows, bags = random.integers(ROWS, size=count), -np.sort(-random.integers(6, size=count))
    per_sample_weights = random.standard_normal(count + 3, np.float32)
    neighbours = np.sort(ROWS - 1 - random.permutation(count + 9)[:count])
    values = random.standard_normal((count + 3, width), np.float32)

    @jax.jit
    def run(packed):
        return (
            gather_rows(lines, packed, padded(rows)),
            pool_rows(lines, packed, Entries(padded(rows), padded(bags), per_sample_weights), 8),
            update_rows(lines, packed, padded(neighbours), values),
        )

    gathered, pooled, updated = run(packed)
    np.testing.assert_array_equal(gathered, np.pad(matrix[rows], ((0, 3), (0, 0))))
    sums = np.zeros((8, width))
    np.add.at(sums, bags, matrix[rows] * per_sample_weights[:count, None])
    np.testing.assert_allclose(pooled, sums, atol=1e-5)
    matrix[neighbours] = values[:count]
    np.testing.assert_array_equal(updated.reshape(ROWS, width), matrix)


def test_packed_half_precision_tables_equal_plain_ones(large_tables, monkeypatch):
    configs = [table(rows=300, width=5, data_type=DataType.FP16)]
    features, weights = random_bags(rows=300), []
    for kernels in ("pallas", "xla"):
        monkeypatch.setenv("TPUREC_KERNELS", kernels)
        torch.manual_seed(1)
        ours = tpurec.EmbeddingBagCollection(configs, plan=plan_as(configs, "row_wise"))
        fuse(torch.optim.Adagrad, ours, lr=0.1)
        with torch.no_grad():
            weight_of(ours)[torch.tensor([7, 3])] = torch.tensor([[1.0], [2.0]]).half()
        loss_of(ours, features).backward()
        weights.append(weight_of(ours).detach().clone())
    assert_close(*weights, atol=0)
