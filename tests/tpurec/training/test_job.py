"""`tpurec train` and `tpurec predict`, against the same training in stock TorchRec."""

import json
import math
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from jobs import train_in_torchrec
from logs import impressions, write_csv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import binary_cross_entropy_with_logits
from torchmetrics.functional.classification import binary_auroc
from twins import plan_as, table

from tpurec.training.job import JobSettings, run_job


@pytest.mark.slow
def test_criteo_reaches_torchrecs_auc(cli, shared_data):
    result = cli("train", "--json", "--data", shared_data / "criteo/criteo.tsv", "--devices", 2)
    assert (result["train_rows"], result["test_rows"], result["devices"]) == (33_625, 8_407, 2)
    assert result["auc"] >= 0.76
    assert result["normalized_entropy"] < 0.87


@pytest.mark.slow
def test_movielens_reaches_the_auc_of_the_same_model_in_torchrec(cli, shared_data):
    path = shared_data / "movielens" / "ratings.csv"
    flags = ("--label", "rating >= 4", "--batch-size", 512, "--devices", 1, "--out", "run")
    result = cli("train", "--json", "--data", path, *flags)
    assert "movieid, userid\n  ignored  timestamp (a time)" in cli.stderr
    logits, rows = train_in_torchrec("run", path, 80_668, 512, [1] * result["steps"])
    expected = binary_auroc(logits, torch.tensor(rows.labels).long()).item()
    assert result["auc"] == pytest.approx(expected, abs=0.002)
    assert result["auc"] > 0.63


def test_weights_lists_and_a_schedule_train_and_predict_as_in_torchrec(cli, tmp_path, quick_xla):
    log = impressions(200)
    write_csv(tmp_path / "ads.csv", log)
    result = cli(
        *("train", "--json", "--data", "ads.csv", "--model", "DeepFM", "--epochs", 2),
        *("--batch-size", 32, "--warmup-steps", 2, "--decay", "cosine", "--devices", 2),
        *("--out", "run", "--profile"),
    )
    factors = [0.5, 1, *((1 + math.cos(math.pi * n / 8)) / 2 for n in range(8))]
    logits, rows = train_in_torchrec("run", "ads.csv", 160, 32, factors)
    losses = binary_cross_entropy_with_logits(logits, torch.tensor(rows.labels), reduction="none")
    expected = np.average(losses, weights=log["sample_weight"][160:])
    assert result["logloss"] == pytest.approx(expected, abs=1e-5)
    assert list(result) == [
        *("train_rows", "test_rows", "steps", "auc", "logloss", "normalized_entropy"),
        *("samples_per_second", "devices"),
    ]

    assert 0 <= json.loads(Path("run/result.json").read_text())["idle_share"] < 1

    board = EventAccumulator("run/tensorboard").Reload()
    rates = [event.value for event in board.Scalars("train/learning_rate")]
    assert rates == pytest.approx(0.002 * np.array(factors))
    assert board.Scalars("test/auc")[0].value == pytest.approx(result["auc"])
    assert list(Path("run/tensorboard").rglob("*.xplane.pb"))
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")

    unlabelled = {
        name.upper(): log[name][160:] for name in ("price", "genres", "user_id", "country")
    }
    pq.write_table(pa.table(unlabelled), "new.parquet")
    cli("predict", "run", "--data", "new.parquet", "ads.csv", "-o", "p.csv", "--batch-size", 50)
    header, *lines = Path("p.csv").read_text().splitlines()
    assert (header, len(lines)) == ("probability", 240)
    for own in (lines[:40], lines[200:]):
        np.testing.assert_allclose(np.float32(own), logits.sigmoid(), atol=1e-5)

    write_csv(tmp_path / "short.csv", {"price": [1], "country": ["Peru"]})
    for flags, message in {
        ("run", "--data", "short.csv", "-o", "p.csv"): "short.csv has no column 'user_id'",
        ("run", "--data", "ads.csv", "-o", "ads.csv"): "would overwrite ads.csv",
        ("run", "--data", "ads.csv", "-o", "no/p.csv"): "folder that exists",
        (".", "--data", "ads.csv", "-o", "p.csv"): "has no run.json",
    }.items():
        with pytest.raises(SystemExit, match=message):
            cli("predict", *flags)
    assert len(Path("p.csv").read_text().splitlines()) == 241


def test_data_without_sparse_columns_in_several_files_with_a_plan(cli, tmp_path, quick_xla):
    for name, rows in {"a": 6, "b": 4, "test": 3}.items():
        write_csv(tmp_path / name, {"x": [n % 2 for n in range(rows)], "y": ([0, 1] * 3)[:rows]})
    plan_as([table("t_constant", rows=1, width=16)], "data_parallel").save("plan.json")
    flags = ("--test", "test", "b", "--plan", "plan.json", "--devices", 2, "--epochs", 30)
    result = cli("train", "--json", "--data", "a", "b", "--data", "a", "--batch-size", 16, *flags)
    assert (result["train_rows"], result["test_rows"], result["steps"]) == (16, 7, 30)
    assert result["auc"] == 1


def test_the_signal_of_the_generated_log_is_learned():
    result = run_job(JobSettings("dcn", 1, 150, 100, 0, devices=1, test_fraction=0.04))
    assert (result["steps"], result["test_rows"]) == (150, 2000)
    assert result["auc"] > 0.75


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.tsv", "Cannot read missing.tsv"),
        ("--data .", "Is a directory"),
        ("--test missing.tsv", "Cannot read missing.tsv"),
        ("--plan missing.json", "missing.json"),
        ("--columns missing.yaml", "missing.yaml"),
        ("--test-fraction 1", "between 0 and 1"),
        ("--test a --test-fraction 0.1", "not both"),
        ("--batch-size 0", "batch-size"),
        ("clicks.tsv", "--data"),
        ("--model wide", "choose dlrm, dcn, deepfm, mmoe, or give module:function"),
        ("--model logs:impressions", "logs:impressions gave no model"),
        ("--model nowhere.py:build", "nowhere.py"),
        ("--learning-rate nan", "--learning-rate is nan"),
        ("--decay-steps 5", "needs --decay"),
        ("--decay linear --decay-steps 5 --warmup-steps 5", "must be fewer"),
        ("--resume", "--resume needs --out"),
        ("--out file:///run", "must be a local path, or a gs:// URI"),
    ],
)
def test_bad_flags_give_a_message(cli, flags, message):
    with pytest.raises(SystemExit, match=message):
        cli("train", "--json", *flags.split())


@pytest.mark.parametrize(
    ("chip", "flags", "expected"),
    [("0", [], "highest"), ("v5e", [], "medium"), ("v5e", ["--precision", "HIGH"], "high")],
)
def test_the_precision_is_medium_on_a_tpu_unless_it_is_given(
    chip, flags, expected, cli, tmp_path, monkeypatch, quick_xla
):
    variables = {"TPUREC_EMULATE": chip, "TPUREC_KERNELS": "xla", "TPUREC_EXCHANGE": "padded"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    used, choose = [], jax.default_matmul_precision
    monkeypatch.setattr(jax, "default_matmul_precision", lambda x: used.append(x) or choose(x))
    flags = ["--data", write_csv(tmp_path / "a.csv", impressions(20)), "--devices", 1, *flags]
    for command in (["train", "--out", "run"], ["predict", "run", "-o", "p.csv"]):
        used.clear()
        cli(*command, *flags)
        assert set(used) == {expected.replace("medium", "default")}
        assert torch.get_float32_matmul_precision() == "highest"
        with pytest.raises(SystemExit, match=r"--precision .*'bf16'"):
            cli(*command, *flags, "--precision", "bf16")
