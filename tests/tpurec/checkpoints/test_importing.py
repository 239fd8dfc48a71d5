"""Checkpoints that PyTorch and TorchRec wrote."""

import argparse
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from checkpointed import Ranker, assert_equal_weights, batches
from torch.distributed.checkpoint.state_dict import get_state_dict
from torchrec.optim.keyed import KeyedOptimizerWrapper
from twins import assert_close, assert_same_weights, eager_step, fuse, sharded_copy

import tpurec
from tpurec.checkpoints import DamagedCheckpoint

pytestmark = [
    pytest.mark.usefixtures("quick_xla"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]


def as_folder(saved, path):
    dcp.save(saved, checkpoint_id=path)


def prefixed(state):
    return {f"module._orig_mod.{key}": value for key, value in state.items()}


@pytest.mark.parametrize("write", [torch.save, as_folder])
@pytest.mark.parametrize("arrange", [dict, prefixed, lambda state: {"a": {"b": prefixed(state)}}])
def test_weights_are_found_under_keys_and_prefixes(write, arrange, tmp_path):
    stock, ours = Ranker(), sharded_copy(Ranker())
    write(arrange(stock.state_dict()), tmp_path / "c")
    tpurec.load(tmp_path / "c", ours)
    assert_equal_weights(ours, stock)


def keyed(model, optimizer):
    return KeyedOptimizerWrapper(dict(model.named_parameters()), lambda _: optimizer)


def with_groups(wrapper):
    wrapper.save_param_groups(True)
    return wrapper.state_dict()


@pytest.mark.parametrize("write", [torch.save, as_folder])
@pytest.mark.parametrize(
    "state_of",
    [
        lambda model, optimizer: optimizer.state_dict(),
        lambda model, optimizer: get_state_dict(model, optimizer)[1],
        lambda model, optimizer: with_groups(keyed(model, optimizer)),
    ],
    ids=["by position", "by name", "keyed"],
)
def test_training_goes_on_with_the_files_optimizer_state(write, state_of, tmp_path):
    stock, ours, (first, second) = Ranker(), sharded_copy(Ranker()), batches(2)
    theirs = torch.optim.Adagrad(stock.parameters(), 0.1, lr_decay=0.5)
    eager_step(stock, theirs, first)
    write({"model": stock.state_dict(), "opt": state_of(stock, theirs), "epoch": 3}, tmp_path / "c")
    optimizer = torch.optim.Adagrad(ours.parameters())
    assert tpurec.load(tmp_path / "c", ours, optimizer) == {"epoch": 3}
    eager_step(stock, theirs, second)
    eager_step(ours, optimizer, second)
    assert_same_weights(ours, stock)


def test_state_for_another_optimizer_is_announced_and_left_out(tmp_path):
    stock, ours = Ranker(), sharded_copy(Ranker())
    theirs = keyed(stock, torch.optim.Adagrad(stock.parameters(), initial_accumulator_value=1))
    torch.save([stock.state_dict(), theirs.state_dict()], tmp_path / "c")
    fuse(torchrec.optim.RowWiseAdagrad, ours.tables)
    optimizer = torch.optim.Adam(ours.head.parameters())
    with pytest.warns(UserWarning, match="state for tables.*head.bias was not loaded"):
        tpurec.load(tmp_path / "c", ours, optimizer)
    assert_equal_weights(ours, stock)
    assert not optimizer.state
    assert not any(state["sum"].any() for state in ours.tables.fused_optimizer.state.values())


def test_fbgemms_adam_has_moments_but_no_count(tmp_path):
    stock, ours = Ranker(), sharded_copy(Ranker())
    first, second, key = torch.rand(8, 4), torch.rand(8), "tables.embedding_bags.t.weight"
    state = {key: {"t.momentum1": first, "t.exp_avg_sq": second}}
    torch.save({"model": stock.state_dict(), "optimizer": {"state": state}}, tmp_path / "c")
    fuse(torchrec.optim.PartialRowWiseAdam, ours.tables)
    with pytest.warns(UserWarning, match="no step count for .*t.weight.*no optimizer state for"):
        tpurec.load(tmp_path / "c", ours)
    expected = {"exp_avg": first, "exp_avg_sq": second[:, None], "step": torch.tensor(0.0)}
    assert_close(tpurec.fused_optimizer(ours).state_dict()["state"][key], expected)


def test_two_state_dicts_that_fit_need_a_key(tmp_path):
    averaged, ours = Ranker(), sharded_copy(Ranker())
    torch.save({"model": Ranker().state_dict(), "ema": averaged.state_dict()}, tmp_path / "c")
    with pytest.raises(ValueError, match=r"under \['model', 'ema'\]. Choose one with key="):
        tpurec.load(tmp_path / "c", ours)
    tpurec.load(tmp_path / "c", ours, key="ema")
    assert_equal_weights(ours, averaged)


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_pickled_code_is_run(tmp_path):
    stock, ours, sign = Ranker(), Ranker(), MakesAFile(tmp_path / "ran")
    saved = {"model": stock.state_dict(), "flags": argparse.Namespace(), "sign": sign}
    torch.save(saved, tmp_path / "file")
    with pytest.raises(ValueError, match=r"pickled argparse\.Namespace"):
        tpurec.load(tmp_path / "file", ours)
    as_folder(saved, tmp_path / "folder")
    tpurec.load(tmp_path / "folder", ours)
    assert_equal_weights(ours, stock)
    (tmp_path / "folder" / ".metadata").write_bytes(pickle.dumps(sign))
    with pytest.raises(ValueError, match=r"pickled _?io\.open"):
        tpurec.load(tmp_path / "folder", ours)
    assert not sign.path.exists()


@pytest.mark.parametrize(("write", "name"), [(torch.save, ""), (as_folder, "__0_0.distcp")])
def test_damage_is_named(write, name, tmp_path):
    stock, ours = Ranker(), Ranker()
    write(stock.state_dict(), tmp_path / "c")
    file, row = tmp_path / "c" / name, stock.tables.embedding_bags.u.weight[3].detach().numpy()
    whole = file.read_bytes()
    for damaged in (whole[: len(whole) // 2], whole.replace(row.tobytes(), bytes(16)), b"a,b\n"):
        file.write_bytes(damaged)
        with pytest.raises(DamagedCheckpoint, match=f"{file} is damaged"):
            tpurec.load(tmp_path / "c", ours)
    assert not torch.equal(ours.head.weight, stock.head.weight)
