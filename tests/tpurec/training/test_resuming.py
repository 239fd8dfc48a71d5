"""A run's folder, its checkpoints, and what a stopped run resumes to."""

import errno
import json
import os
import resource
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from logs import impressions, write_csv
from safetensors.torch import load_file

import tpurec
from tpurec.embeddings.runtime import processes
from tpurec.training.job import JobSettings, run_job
from tpurec.training.notes import Stopped
from tpurec.training.run_folder.folder import RunFolder
from tpurec.training.runs import open_run

pytestmark = pytest.mark.usefixtures("quick_xla_throughout")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Settings, of 5 steps an epoch, and their result. The model overfits, and stops early."""
    folder = tmp_path_factory.mktemp("unbroken")
    log = impressions(100)
    log["clicked"][40:80] = [1 - label for label in log["clicked"][40:60]] + [0, 1] * 10
    settings = JobSettings(
        "logs:WithDropout",
        epochs=8,
        batch_size=8,
        devices=2,
        data=(str(write_csv(folder / "ads.csv", log)),),
        validation_fraction=0.5,
        validate_every=2,
        patience=6,
        warmup_steps=3,
        decay="linear",
        checkpoint_every=3,
        out=str(folder / "run"),
    )
    return settings, run_job(settings)


@pytest.fixture
def settings(unbroken, tmp_path):
    return replace(unbroken[0], out=str(tmp_path / "run"))


@pytest.fixture
def finished(unbroken, settings):
    shutil.copytree(unbroken[0].out, settings.out)
    return RunFolder(settings.out)


def metrics(result):
    return {
        k: v for k, v in result.items() if k not in ("samples_per_second", "idle_share", "devices")
    }


def after_steps(count, action):
    """A `track` that acts once so many steps are done."""

    def track(items, total, title):
        for done, item in enumerate(items, 1):
            if done == count and title == "Training":
                action()
            yield item

    return track


def test_early_stopping_goes_back_to_the_best_step(unbroken):
    settings, result = unbroken
    folder = RunFolder(settings.out)
    validations = tpurec.checkpoints.read_extra(folder.checkpoint(result["steps"]))["validations"]
    best_step, _ = min(validations, key=lambda pair: pair[1])
    assert result["steps"] == best_step + 6 * 2 < 40
    assert (
        result["model_step"] == open_run(settings.out).step == folder.saved_steps()[0] == best_step
    )
    assert (result["train_rows"], len(folder.saved_steps())) == (80, 3)


def test_a_run_resumes_exactly_after_whatever_stops_it(unbroken, settings, capsys):
    settings, folder = replace(settings, resume=True), RunFolder(settings.out)
    with pytest.raises(Stopped, match="after step 8"):  # which was already running
        run_job(settings, after_steps(7, lambda: os.kill(os.getpid(), signal.SIGTERM)))
    assert "starts from the beginning" in capsys.readouterr().err
    assert (folder.saved_steps()[-2:], open_run(settings.out).step) == ([6, 8], 8)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:  # the manifest is larger than this, and the logs are not
        with pytest.raises(OSError, match=r"Cannot save to .*step-000000(09|10)") as error:
            full = (2000, limits[1])
            run_job(
                settings, after_steps(1, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, full))
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (error.value.errno, folder.saved_steps()[-2:]) == (errno.EFBIG, [6, 8])

    (folder.checkpoint(8) / "checkpoint.json").write_text("{")
    (folder.checkpoints / ".step-00000011.partial").mkdir()
    assert metrics(run_job(settings)) == metrics(unbroken[1])
    assert "step-00000008/checkpoint.json is damaged" in capsys.readouterr().err
    assert not list(folder.checkpoints.glob(".*"))
    weights = [open_run(own.out).model.state_dict() for own in (settings, unbroken[0])]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_save_that_is_asked_for_changes_nothing(unbroken, settings):
    """As under Ray, on the notice of a preemption."""
    settings = replace(settings, keep_checkpoints=99)
    result = run_job(settings, after_steps(7, lambda: processes.announce(processes.Notice.SAVE)))
    assert 8 in RunFolder(settings.out).saved_steps()
    assert metrics(result) == metrics(unbroken[1])


def test_a_mounted_bucket_has_no_folder_renamed(unbroken, settings, tmp_path, monkeypatch):
    mount = SimpleNamespace(fstype="fuse.gcsfuse", mountpoint=str(tmp_path))
    monkeypatch.setattr("psutil.disk_partitions", lambda all: [mount])

    def rename(source, target, rename=os.rename):
        if os.path.isdir(source):
            raise OSError(errno.EMFILE, "Too many open files")  # as gcsfuse does
        rename(source, target)

    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(os, "replace", rename)
    folder = RunFolder(settings.out)
    run_job(replace(settings, max_steps=3))
    run_job(replace(settings, max_steps=7, overwrite=True))
    (folder.checkpoint(7) / "checkpoint.json").write_text("{")
    (folder.checkpoint(99) / "arrays-0123456789ab").mkdir(parents=True)  # of a killed save
    assert metrics(run_job(replace(settings, resume=True))) == metrics(unbroken[1])
    assert folder.saved_steps() == RunFolder(unbroken[0].out).saved_steps()
    assert not folder.checkpoint(99).exists()
    model = open_run(settings.out).model
    tpurec.save_pretrained(model, tmp_path / "export")
    exported = load_file(tmp_path / "export" / "model.safetensors")
    torch.testing.assert_close(exported, dict(tpurec.unshard(model).state_dict()))


def test_a_short_run_goes_on_with_other_devices(unbroken, settings, finished):
    assert run_job(replace(settings, max_steps=3, overwrite=True))["steps"] == 3
    assert finished.saved_steps()[-1] == 3
    result = run_job(replace(settings, resume=True, devices=1))
    assert metrics(result) == pytest.approx(metrics(unbroken[1]), abs=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"resume": False}, "holds a run already"),
        (
            {"batch_size": 4, "seed": 1},
            "--batch-size was 8 and is now 4; --seed was 0 and is now 1",
        ),
        ({"epochs": 9}, "--epochs was 8"),
        ({"test_fraction": 0.3}, "it had 40 training rows, not 35"),
        ({"data": ("other.csv",)}, "the data in other.csv is not what it read from .*ads.csv"),
        ({"max_steps": 2}, "allow 2"),
        ({"out": "."}, "holds other.csv, and no run"),
        ({"out": ".", "resume": False, "overwrite": True}, "holds other.csv, and no run"),
    ],
)
def test_a_run_is_not_changed_by_another_job(settings, finished, monkeypatch, change, message):
    monkeypatch.chdir(finished.path.parent)
    Path("other.csv").write_text(Path(settings.data[0]).read_text().replace(",260,", ",261,", 1))
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    with pytest.raises((ValueError, FileExistsError), match=message):
        run_job(replace(settings, **{"resume": True} | change))
    assert before == {path: path.stat().st_mtime_ns for path in Path().rglob("*")}


def test_a_folder_in_use_of_another_version_or_damaged_is_refused(settings, finished):
    settings = replace(settings, resume=True)
    with finished.locked(), pytest.raises(FileExistsError, match="Another job is running"):
        run_job(settings)
    for step in finished.saved_steps():
        (finished.checkpoint(step) / "checkpoint.json").unlink()
    with pytest.raises(ValueError, match=r"checkpoint\.json is missing.* no whole checkpoint"):
        run_job(settings)
    run = finished.read_run()
    run["config"]["encoding"]["means"][0] += 1
    for document, message in [(run, "is damaged"), ({"format_version": 3}, "Upgrade tpurec")]:
        (finished.path / "run.json").write_text(json.dumps(document))
        with pytest.raises(ValueError, match=message):
            open_run(finished.path)


@pytest.mark.parametrize(
    ("every", "message"), [(1, "predictions are not"), (5, "loss is .* step 2")]
)
def test_weights_that_are_not_finite_reach_no_checkpoint(settings, every, message):
    rates = {"learning_rate": 1e30, "table_learning_rate": 1e30}
    with pytest.raises(FloatingPointError, match=message):
        run_job(replace(settings, checkpoint_every=every, **rates))
    assert RunFolder(settings.out).saved_steps() == []
