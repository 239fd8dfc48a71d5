"""A checkpoint holds logical rows, whatever the plan, the engine and the kernels."""

import copy
import os
from unittest import mock

import orbax.checkpoint as ocp
import pytest
import torch
import torchrec
from checkpointed import assert_equal_weights
from torchrec import DataType
from twins import bags, fuse, plan_as, sharded_copy, table

import tpurec

pytestmark = pytest.mark.usefixtures("quick_xla")


def test_saved_replicated_and_table_wise_loads_row_wise(tmp_path):
    configs = [table("t"), table("u", features="g")]
    stock = torchrec.EmbeddingBagCollection(configs)
    tpurec.save(tmp_path, sharded_copy(stock, ["data_parallel", "table_wise"]))
    loaded = sharded_copy(torchrec.EmbeddingBagCollection(configs), "row_wise")
    tpurec.load(tmp_path, loaded)
    features = bags(f=[[1, 6], [7]], g=[[0], [3]])
    assert torch.equal(loaded(features).values(), stock(features).values())
    assert_equal_weights(loaded, stock)


def trained_stock(dtype=DataType.FP32):
    configs = [table(name, rows, 12, name, data_type=dtype) for name, rows in (("a", 37), ("b", 2))]
    stock = torchrec.EmbeddingBagCollection(configs)
    optimizer = torchrec.optim.RowWiseAdagrad(stock.parameters())
    for state in optimizer.state.values():
        state["sum"] = torch.rand(state["sum"].shape)
    return stock, optimizer


@pytest.mark.parametrize(
    ("devices", "sharding", "options", "kernels", "dtype"),
    [
        (1, "row_wise", {}, "auto", DataType.FP32),
        (3, "row_wise", {}, "auto", DataType.FP16),
        (4, ["table_wise", "data_parallel"], {}, "xla", DataType.FP32),
        (2, "column_wise", {"min_partition": 4}, "auto", DataType.FP32),
        (2, "row_wise", {"compute_kernels": ["sparsecore"]}, "auto", DataType.FP32),
        (2, "row_wise", {"compute_kernels": ["host"]}, "auto", DataType.FP32),
        (2, "row_wise", {}, "pallas", DataType.FP32),
    ],
)
def test_large_tables_pass_in_blocks(
    devices, sharding, options, kernels, dtype, large_tables, tmp_path
):
    stock, optimizer = trained_stock(dtype)
    tpurec.save(tmp_path, stock, optimizer)
    with tpurec.use_devices(devices), mock.patch.dict(os.environ, TPUREC_KERNELS=kernels):
        ours = tpurec.shard(trained_stock(dtype)[0], plan_as(stock, sharding, **options))
        fuse(torchrec.optim.RowWiseAdagrad, ours)
        tpurec.load(tmp_path, ours)
        assert_equal_weights(ours, stock)
        tpurec.save(tmp_path, ours)
    for name, module in stock.embedding_bags.items():
        (arrays,) = tmp_path.glob("arrays-*")
        tree = ocp.PyTreeCheckpointer().restore(arrays)
        assert (tree[f"model.embedding_bags.{name}.weight"] == module.weight.detach().numpy()).all()
        state = optimizer.state[module.weight]["sum"].numpy()
        assert (tree[f"optimizer.embedding_bags.{name}.weight.sum"] == state).all()


def test_many_tables_compile_as_few_programs_as_one(large_tables, compilations, tmp_path):
    configs = [table(f"t{rows}", rows, 3, [f"f{rows}"]) for rows in range(1, 30)]
    stock = torchrec.EmbeddingBagCollection(configs)
    tpurec.save(tmp_path, stock)
    ours = tpurec.EmbeddingBagCollection(configs, plan=plan_as(configs, "table_wise"))
    tpurec.load(tmp_path, ours)
    tpurec.save(tmp_path, ours)
    assert len(compilations) == 3  # to allocate, to hand rows out and to collect them
    back = torchrec.EmbeddingBagCollection(configs)
    tpurec.load(tmp_path, back)
    assert_equal_weights(back, stock)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_tables_keep_their_bits_and_load_into_wider_ones(dtype, tmp_path):
    stock = torchrec.EmbeddingBagCollection([table()]).to(dtype)
    tpurec.save(tmp_path, sharded_copy(stock))
    for own in (dtype, torch.float32):
        loaded = tpurec.EmbeddingBagCollection([table()]).to(own)
        tpurec.load(tmp_path, loaded)
        assert_equal_weights(loaded, copy.deepcopy(stock).to(own))


def test_large_tables_are_planned_for_the_saved_runs_batch(large_tables, tmp_path):
    saved, loaded = (tpurec.EmbeddingBagCollection([table()]) for _ in range(2))
    saved(bags(f=[[1], [2], [3]]))
    tpurec.save(tmp_path, saved)
    tpurec.load(tmp_path, loaded)
    assert loaded.plan.batch_size == saved.plan.batch_size == 3


def test_shared_modules_and_sequence_tables(large_tables, tmp_path):
    def make():
        tables = tpurec.EmbeddingCollection([table("a/b", 30, config=torchrec.EmbeddingConfig)])
        return torch.nn.ModuleDict({"a": tables, "b": tables})

    saved, loaded = make(), make()
    tpurec.save(tmp_path, saved)
    tpurec.load(tmp_path, loaded)
    assert_equal_weights(loaded, saved)
