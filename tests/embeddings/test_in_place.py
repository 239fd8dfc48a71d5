"""No update copies a table, on the kernels of either kind."""

import pytest
import torch
from torchrec import DataType
from torchrec.optim import RowWiseAdagrad
from twins import bags, fuse, loss_of, plan_as, table

import tpurec

ROWS, WIDTH = 2**21, 32


def linear_loss(tables, features):
    """Its gradient does not depend on the lookup, so XLA is free to update first."""
    return tables(features).values().sum()


@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize(
    ("kind", "fused", "sharding", "data_type"),
    [
        (RowWiseAdagrad, True, "row_wise", DataType.FP32),
        (RowWiseAdagrad, True, "column_wise", DataType.BF16),
        (torch.optim.Adam, True, "data_parallel", DataType.FP16),
        (torch.optim.Adam, False, "row_wise", DataType.FP32),
    ],
)
def test_no_temporary_is_table_sized(kind, fused, sharding, data_type, kernels, monkeypatch):
    monkeypatch.setenv("TPUREC_KERNELS", kernels)
    configs = [table(rows=ROWS, width=WIDTH, data_type=data_type)]
    ours = tpurec.EmbeddingBagCollection(configs, plan=plan_as(configs, sharding))
    if fused:
        fuse(kind, ours)
    step = tpurec.compile(ours, None if fused else kind(ours.parameters()), loss_fn=linear_loss)
    memory = step.lower(bags(f=[[1, 2], [3]])).compile().memory_analysis()
    smallest_array = ROWS * WIDTH * 2 // 2
    assert memory.alias_size_in_bytes >= smallest_array
    assert memory.temp_size_in_bytes < smallest_array / 4


def test_column_shards_on_cpu_keep_no_row_for_each_id():
    configs, ids = [table(rows=1000, width=256)], torch.randint(1000, (64, 100))
    ours = tpurec.EmbeddingBagCollection(configs, plan=plan_as(configs, "column_wise"))
    fuse(RowWiseAdagrad, ours)
    step = tpurec.compile(ours, loss_fn=linear_loss)
    memory = step.lower(bags(f=ids.tolist())).compile().memory_analysis()
    assert memory.temp_size_in_bytes < ids.numel() * 128 * 4 / 2


@pytest.mark.parametrize("exchange", ["auto", "padded"])
def test_eager_steps_keep_the_same_buffers(exchange, monkeypatch):
    monkeypatch.setenv("TPUREC_EXCHANGE", exchange)
    ours = tpurec.EmbeddingBagCollection([table(rows=1000)])
    fuse(RowWiseAdagrad, ours)
    addresses = set()
    loss_of(ours, bags(f=[[1]])).backward()  # may leave the host's memory that was loaded
    for _ in range(3):
        loss_of(ours, bags(f=[[1, 2], [3]])).backward()
        ours.state_dict()["embedding_bags.t.weight"].sum()
        (arrays,) = ours.store.materialize()
        addresses |= {
            s.data.unsafe_buffer_pointer() for a in arrays.values() for s in a.addressable_shards
        }
    assert len(addresses) == 4  # weights and state, on two devices
