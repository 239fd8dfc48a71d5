"""Exports in safetensors, read by stock TorchRec and by `from_pretrained`."""

import dataclasses
import json

import pytest
import torch
import torchrec
from checkpointed import Ranker, assert_equal_weights, batches, files_limited_to
from safetensors.torch import load_file
from torchrec.inference.modules import quantize_inference_model
from torchrec.quant import embedding_modules as quantised
from twins import bags, numbered, sharded_copy, table

import tpurec

pytestmark = pytest.mark.usefixtures("quick_xla")


def test_a_row_wise_table_is_a_plain_tensor_that_torchrec_loads(tmp_path):
    ours = sharded_copy(torchrec.EmbeddingBagCollection([table(rows=7, init_fn=numbered)]))
    ours(bags(f=[[1]]))
    tpurec.save_pretrained(ours, tmp_path / "out")
    assert {one.name for one in tmp_path.rglob("*")} == {"out", "config.json", "model.safetensors"}
    stock = torchrec.EmbeddingBagCollection([table(rows=7)])
    stock.load_state_dict(load_file(tmp_path / "out" / "model.safetensors"))
    assert torch.equal(stock.embedding_bags.t.weight, torch.arange(7.0)[:, None].expand(7, 4))


def test_no_padding_shows_and_shards_have_an_index(large_tables, tmp_path):
    configs = [table(f"t{width}", 30, width, [f"f{width}"]) for width in (1, 3, 10)]
    stock = Ranker(configs)
    stock.register_buffer("flag", torch.tensor(True))
    stock.head.register_buffer("ids", torch.tensor([2**60 + 1]))
    plan = tpurec.plan(stock, constraints=on_sparsecore(stock))
    ours = tpurec.shard(tpurec.unshard(stock), plan)
    tpurec.save_pretrained(ours, tmp_path, max_shard_bytes=500)
    places = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(places.values())) == 3
    read = {key: load_file(tmp_path / name)[key] for key, name in places.items()}
    torch.testing.assert_close(read, stock.state_dict(), rtol=0, atol=0)
    for value in ours.state_dict().values():
        value.zero_()
    assert_equal_weights(tpurec.from_pretrained(tmp_path, ours), stock)


def on_sparsecore(model):
    constraint = torchrec.distributed.planner.ParameterConstraints(compute_kernels=["sparsecore"])
    return dict.fromkeys(model.tables.embedding_bags, constraint)


def test_int8_tables_serve_in_torchrecs_quantised_collection(tmp_path):
    stock, (batch,) = Ranker([table("t", 8, 4), table("u", 11, 12, "g")]), batches(1)
    tpurec.save_pretrained(sharded_copy(stock), tmp_path, quantize="int8")
    exported, configs = (
        load_file(tmp_path / "model.safetensors"),
        stock.tables._embedding_bag_configs,
    )
    served = quantised.EmbeddingBagCollection(
        [dataclasses.replace(one, data_type=torchrec.DataType.INT8) for one in configs],
        is_weighted=False,
        device=torch.device("cpu"),
        table_name_to_quantized_weights={
            name: exported[f"tables.embedding_bags.{name}.weight"].tensor_split([-4], 1)
            for name in "tu"
        },
    )
    theirs = quantize_inference_model(tpurec.unshard(stock)).tables(batch).values()
    assert torch.equal(served(batch).values(), theirs)
    widened = tpurec.from_pretrained(tmp_path, sharded_copy(Ranker(configs)))
    torch.testing.assert_close(widened.tables(batch).values(), theirs)
    torch.testing.assert_close(widened.state_dict(), stock.state_dict(), rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tpurec.EmbeddingBagCollection(
            [table(pooling=torchrec.PoolingType.MEAN)]
        ).bfloat16(),
        lambda: torchrec.EmbeddingCollection([table(config=torchrec.EmbeddingConfig)]),
    ],
)
def test_a_lone_collection_is_rebuilt(make, tmp_path):
    saved, features = make(), bags(f=[[1, 2], [7]])
    tpurec.save_pretrained(saved, tmp_path, config={"note": "é"})
    loaded = tpurec.from_pretrained(tmp_path)
    assert loaded.config["note"] == "é"
    assert_equal_weights(loaded, saved)
    assert torch.equal(*(values(one(features)["f"]) for one in (loaded, saved)))


def values(result):
    return result if isinstance(result, torch.Tensor) else result.values()


def test_nothing_is_overwritten_unasked_and_a_failure_leaves_the_old_export(tmp_path):
    old, new = Ranker(), Ranker()
    tpurec.save_pretrained(old, tmp_path, max_shard_bytes=1)
    (tmp_path / "README.md").write_text("mine")
    before = sorted(tmp_path.iterdir())
    with pytest.raises(FileExistsError, match="overwrite"):
        tpurec.save_pretrained(new, tmp_path)
    with pytest.raises(FileExistsError, match="is a file"):
        tpurec.save_pretrained(new, tmp_path / "README.md", overwrite=True)
    for path in (tmp_path, tmp_path / "new"):
        with pytest.raises(OSError, match=f"Cannot export to {path}"), files_limited_to(500):
            tpurec.save_pretrained(new, path, overwrite=True)
    assert sorted(tmp_path.iterdir()) == before
    assert_equal_weights(tpurec.from_pretrained(tmp_path, Ranker()), old)
    tpurec.save_pretrained(new, tmp_path, overwrite=True)
    assert {one.name for one in tmp_path.iterdir()} == {
        *("README.md", "config.json", "model.safetensors")
    }


def test_bad_input_is_named(tmp_path):
    model = Ranker()
    model.tables.embedding_bags.u.weight.data[3, 0] = torch.nan
    with pytest.raises(ValueError, match=r"u\.weight has a value that is not finite"):
        tpurec.save_pretrained(model, tmp_path, quantize="int8")
    with pytest.raises(ValueError, match="int4"):
        tpurec.save_pretrained(model, tmp_path, quantize="int4")
    with pytest.raises(FileNotFoundError, match=r"config\.json is missing"):
        tpurec.from_pretrained(tmp_path)
    tpurec.save_pretrained(model, tmp_path)
    with pytest.raises(ValueError, match=r"from_pretrained\(path, model\)"):
        tpurec.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="does not fit"):
        tpurec.from_pretrained(tmp_path, Ranker([table()]))
    for name, content, message in [
        ("model.safetensors", "cut", r"model\.safetensors is damaged"),
        ("config.json", '{"tpurec": {"format_version": 2}}', "format version 2"),
        ("config.json", "{}", r"config\.json is damaged"),
    ]:
        (tmp_path / name).write_text(content)
        with pytest.raises(ValueError, match=message):
            tpurec.from_pretrained(tmp_path, model)
