"""Kills, full disks, damage and misuse: each is named, and nothing good is lost."""

import contextlib
import copy
import errno
import json
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch
from checkpointed import Ranker, assert_equal_weights, batches, files_limited_to
from torch import nn
from twins import eager_step, fuse, sharded_copy, table

import tpurec
from tpurec.checkpoints import DamagedCheckpoint, read_extra

pytestmark = pytest.mark.usefixtures("quick_xla")


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[data.index(b"shape") + 8 if file.name == "zarr.json" else len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-3]), flip_a_bit]
)
def test_damage_to_any_file_is_named_before_the_model_changes(damage, large_tables, tmp_path):
    saved = Ranker([table(rows=40)])
    nn.init.zeros_(saved.head.bias)  # which a lost file must not pass for
    tpurec.save(tmp_path, saved)
    model = sharded_copy(Ranker([table(rows=40)]))
    before = tpurec.unshard(model)
    assert len(files(tmp_path)) == 10
    for file in files(tmp_path):
        whole = file.read_bytes()
        damage(file)
        with pytest.raises(DamagedCheckpoint) as error:
            tpurec.load(tmp_path, model)
        named = file.parent if file.name == "zarr.json" else file
        assert str(named) in str(error.value)
        file.write_bytes(whole)
    assert_equal_weights(model, before)


@contextlib.contextmanager
def photographing(folder, into):
    """Copies `folder` whenever it has changed between two lines, as a kill there would leave it."""
    seen = []

    def on_line(frame, event, argument):
        with contextlib.suppress(OSError):  # a file came or went meanwhile
            if (state := files(folder)) not in seen:
                shutil.copytree(folder, into / "unfinished", dirs_exist_ok=True)
                (into / "unfinished").rename(into / str(len(seen)))
                seen.append(state)
        shutil.rmtree(into / "unfinished", ignore_errors=True)
        return on_line

    def on_call(frame, event, argument):
        watched = ("checkpoints/folders.py", "checkpoints/writing.py")
        return on_line if frame.f_code.co_filename.endswith(watched) else None

    previous = sys.gettrace()
    threading.settrace(on_call)
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)
        threading.settrace(None)


@pytest.mark.parametrize("replacing", [False, True])
def test_a_kill_at_any_moment_leaves_a_whole_checkpoint_or_none(replacing, tmp_path):
    models, live = [nn.Linear(2, 2), nn.Linear(2, 2)], tmp_path / "live"
    live.mkdir()
    if replacing:
        tpurec.save(live / "c", models[0], extra={"model": 0})
    with photographing(live, tmp_path / "moments"):
        tpurec.save(live / "c", models[1], extra={"model": 1}, wait=False).wait()
    found = []
    for moment in (tmp_path / "moments").iterdir():
        loaded, path = nn.Linear(2, 2), moment / "c"
        found.append(tpurec.load(path, loaded)["model"] if path.exists() else None)
        if path.exists():
            assert_equal_weights(loaded, models[found[-1]])
        tpurec.save(path, loaded)
        assert len(files(moment)) == len(files(live))  # what the kill left is gone
    assert set(found) == {0 if replacing else None, 1}
    assert len(found) > 3


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("room", [10, 3_000, 20_000], ids=["tree", "chunk", "manifest"])
def test_a_full_disk_is_named_and_spares_the_last_checkpoint(room, wait, tmp_path):
    good, newer = (sharded_copy(Ranker([table(rows=500)])) for _ in range(2))
    tpurec.save(tmp_path / "c", good)
    before = files(tmp_path)
    for path in (tmp_path / "c", tmp_path / "new"):
        with (
            pytest.raises(OSError, match=f"Cannot save to {path}") as error,
            files_limited_to(room),
        ):
            tpurec.save(path, newer, extra={"notes": "x" * 30_000}, wait=wait).wait()
        assert error.value.errno == errno.EFBIG
    assert files(tmp_path) == before
    tpurec.load(tmp_path / "c", newer)
    assert_equal_weights(newer, good)


def test_a_save_that_nobody_waits_for_is_finished_by_the_next_call(tmp_path):
    model = nn.Linear(2, 2)
    for step in range(2):
        tpurec.save(tmp_path, model, extra={"step": step}, wait=False)
    assert tpurec.load(tmp_path, model) == read_extra(tmp_path) == {"step": 1}


def test_a_newer_format_is_refused_and_kept(tmp_path):
    tpurec.save(tmp_path, nn.Linear(2, 2))
    manifest = tmp_path / "checkpoint.json"
    manifest.write_text(json.dumps({"format_version": 2}))
    for call in (tpurec.load, tpurec.save):
        with pytest.raises(ValueError, match=r"checkpoint\.json has format version 2.*Upgrade"):
            call(tmp_path, nn.Linear(2, 2))


@pytest.mark.parametrize("name", ["notes.txt", "checkpoint.json"])
def test_other_files_are_never_overwritten(name, tmp_path):
    (tmp_path / name).write_text("mine")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(FileExistsError, match=name):
            tpurec.save(path, nn.Linear(2, 2))
    assert [file.read_text() for file in files(tmp_path)] == ["mine"]


def test_what_cannot_be_saved_is_named_and_nothing_is_written(tmp_path):
    model = nn.Linear(2, 2)
    with_function = torch.optim.SGD([{"params": model.parameters(), "hook": print}])
    for arguments, options, message in [
        ((model.state_dict(),), {}, "the model itself"),
        ((model, {}), {}, "Expected an optimizer"),
        ((model,), {"extra": {"a": torch.ones(1)}}, "JSON"),
        ((model, with_function), {}, "weight.hook, which is a builtin"),
        ((model, torch.optim.SGD([nn.Parameter(torch.ones(3))])), {}, "not the model's"),
        ((model, [torch.optim.SGD(model.parameters()) for _ in "ab"]), {}, "two optimizers"),
        ((nn.Linear(2, 2, device="meta"),), {}, "weight, which is on the meta device"),
    ]:
        with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
            tpurec.save(tmp_path / "c", *arguments, **options)
    with pytest.raises(ValueError, match="local path, or a gs:// URI"):
        tpurec.save("ftp://", model)
    with pytest.raises(FileNotFoundError, match="no checkpoint at"):
        tpurec.load(tmp_path / "c", model)
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    saved = Ranker()
    groups = [{"params": [saved.head.weight], "lr": 0.5}, {"params": [saved.head.bias]}]
    tpurec.save(tmp_path, saved, torch.optim.Adam(groups))

    def refuse(message, model, make_optimizer=lambda model: None):
        before = copy.deepcopy(model)
        with pytest.raises(ValueError, match=message):
            tpurec.load(tmp_path, model, make_optimizer(model))
        assert_equal_weights(model, before)

    other_rows = sharded_copy(Ranker([table("t", 9), table("u", 11)]))
    refuse(r"t\.weight \(saved \(8, 4\), here \(9, 4\)\)", other_rows)
    refuse(r"lacks .*v\.weight\. The model has no .*u\.weight", Ranker([table("t"), table("v")]))
    model = sharded_copy(Ranker())
    refuse("no optimizer state for tables", model, lambda m: torch.optim.Adam(m.parameters()))
    refuse("torch.Adam, but has torch.SGD", model, lambda m: torch.optim.SGD(m.head.parameters()))
    refuse("different optimizer settings", model, lambda m: torch.optim.Adam(m.head.parameters()))
    model.head.register_load_state_dict_pre_hook(lambda _, state, *rest: state.pop("head.bias", 0))
    before = model.head.weight.clone()
    with pytest.raises(ValueError, match=r"lacks head\.bias"):
        tpurec.load(tmp_path, model)
    assert torch.equal(model.head.weight, before)


def test_a_fused_optimizer_that_gets_no_state_is_announced(tmp_path):
    tpurec.save(tmp_path, Ranker())
    model = sharded_copy(Ranker())
    fuse(torch.optim.Adagrad, model.tables)
    with pytest.warns(UserWarning, match="no optimizer state for tables.embedding_bags.t.weight"):
        tpurec.load(tmp_path, model)


def as_first_released():
    """The model in `format_1`, and with `tpurec.save` the program that wrote it."""
    torch.manual_seed(0)
    model = Ranker()
    fuse(torch.optim.Adagrad, model.tables, lr=0.1)
    optimizer = torch.optim.Adam(model.head.parameters(), 0.05, (0.8, 0.9))
    eager_step(model, optimizer, batches(1)[0])
    return model, optimizer


def test_a_stored_checkpoint_of_format_1_still_loads():
    stock, model = as_first_released(), sharded_copy(Ranker())
    fuse(torch.optim.Adagrad, model.tables)
    optimizer = torch.optim.Adam(model.head.parameters())
    assert tpurec.load(Path(__file__).parent / "format_1", model, optimizer) == {"step": 1}
    for pair in (stock, (model, optimizer)):
        eager_step(*pair, batches(2)[1])
    torch.testing.assert_close(model.state_dict(), stock[0].state_dict())
