"""Checkpoints between one process and two, and from TorchRec's own two."""

import shutil
from pathlib import Path

import pytest
import torch
import torchrec
from checkpointed import Ranker, assert_equal_weights
from cluster import run_cluster
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from twins import fuse, table

import tpurec

CONFIGS = [table("t", 70, 8), table("u", 11, 8, "g"), table("v", 33, 8, "h")]


def fused_model(configs=CONFIGS):
    model = tpurec.shard(Ranker(configs))
    fuse(torchrec.optim.RowWiseAdagrad, model.tables)
    return model


def sums_of(model):
    state = tpurec.fused_optimizer(model).state_dict()["state"]
    return {key: one["sum"] for key, one in state.items()}


@pytest.mark.slow
def test_two_processes_load_what_one_saved_and_save_what_one_loads(
    tmp_path, monkeypatch, quick_xla
):
    monkeypatch.setattr("tpurec.embeddings.store._BLOCK_ELEMENTS", 64)
    saved = fused_model()
    for sums in sums_of(saved).values():
        sums.uniform_()
    tpurec.save(tmp_path / "from_one", saved)
    shutil.copytree(tmp_path / "from_one", tmp_path / "damaged")
    next((tmp_path / "damaged").glob("*/model.*.t.weight/c/1/0")).write_bytes(b"cut")

    printed = run_cluster(Path(__file__).with_name("in_two_processes.py"), tmp_path)

    rows_seen = [int(text.split()[-1]) for text in printed]
    assert sum(rows_seen) == 70 and min(rows_seen) > 20
    for name, extra in (("small", {"rank": 0}), ("large", None)):
        loaded = fused_model()
        assert tpurec.load(tmp_path / name, loaded) == extra
        assert_equal_weights(loaded, saved)
        torch.testing.assert_close(sums_of(loaded), sums_of(saved), rtol=0, atol=0)
    assert len(list((tmp_path / "large").iterdir())) == 2  # the failed save left nothing
    assert_equal_weights(tpurec.from_pretrained(tmp_path / "export", Ranker(CONFIGS)), saved)

    key, rows = "tables.embedding_bags.t.weight", torch.arange(99)
    weights, sums = saved.state_dict()[key][...], sums_of(saved)[key][...]
    further, sources = rows[70:, None].expand(-1, 8), rows % 2 * rows // 2
    for name, expected in {
        "grown": (torch.cat([weights, further]), torch.cat([sums, torch.zeros(29, 1)])),
        "moved": (weights[sources], sums[sources] * (rows[:, None] % 2)),
    }.items():
        longer = fused_model([table("t", 99, 8), *CONFIGS[1:]])
        tpurec.load(tmp_path / name, longer)
        torch.testing.assert_close((longer.state_dict()[key], sums_of(longer)[key]), expected)

    dcp_to_torch_save(tmp_path / "torchrec", tmp_path / "whole.pt")
    theirs, imported = torch.load(tmp_path / "whole.pt"), fused_model()
    # Split by columns, FBGEMM keeps a sum for each shard of a row.
    with pytest.warns(UserWarning, match=r"state for tables\.embedding_bags\.v\.weight was not"):
        tpurec.load(tmp_path / "torchrec", imported)
    torch.testing.assert_close(imported.state_dict(), theirs["model"], rtol=0, atol=0)
    for name in "tu":
        key = f"tables.embedding_bags.{name}.weight"
        sums = theirs["optimizer"]["state"][key][f"{name}.momentum1"]
        assert sums.any() and torch.equal(sums_of(imported)[key][:, 0], sums)
