"""Several labels, AUC by group, the warnings about a result, and `predict --keep`."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from jobs import train_in_torchrec
from logs import impressions, write_csv
from torch.nn.functional import binary_cross_entropy_with_logits
from torchmetrics.functional.classification import binary_auroc

import tpurec
from tpurec.training.model.models import as_tensors
from tpurec.training.runs import open_run
from tpurec.training.scoring.doubts import doubt_metrics
from tpurec.training.scoring.groups import GroupedScores


def auc_by_pairs(groups, logits, labels, weights):
    each, totals = [], []
    for group in set(groups.tolist()):
        clicks, others = ((groups == group) & (labels == own) for own in (1, 0))
        if (pairs := np.outer(weights[clicks], weights[others])).sum():
            in_order = (np.sign(logits[clicks][:, None] - logits[others]) + 1) / 2
            each.append((pairs * in_order).sum() / pairs.sum())
            totals.append(weights[groups == group].sum())
    return np.average(each, weights=totals) if each else None


@pytest.mark.parametrize("seed", range(20))
def test_auc_by_group_counts_the_pairs_in_order(seed):
    random, scores = np.random.default_rng(seed), GroupedScores()
    columns = [random.integers(high, size=1 + 5 * seed) for high in (9, 4, 2, 3)]
    columns[1:] = [own.astype(np.float32) for own in columns[1:]]
    for part in (slice(3), slice(3, None)):
        scores.add(*(own[part] for own in columns))
    assert scores.auc() == pytest.approx(auc_by_pairs(*columns))


@pytest.mark.parametrize("model", ["mmoe", "dlrm", "deepfm"])
def test_two_labels_train_predict_and_export_as_in_torchrec(cli, tmp_path, model, quick_xla):
    log = impressions(200)
    log["Bought"] = [int(user > 600 and n % 3 > 0) for n, user in enumerate(log["user_id"])]
    write_csv(tmp_path / "ads.csv", log)
    result = cli(
        *("train", "--json", "--data", "ads.csv", "--model", model, "--batch-size", 32),
        *("--label", "clicked", "--label", "Bought", "--group-by", "Country"),
        *("--devices", 2, "--out", "run"),
    )
    logits, rows = train_in_torchrec("run", "ads.csv", 160, 32, [1] * 5)
    losses = binary_cross_entropy_with_logits(logits, torch.tensor(rows.labels), reduction="none")
    groups = np.array(list(map(str, log["country"][160:])))
    assert list(result["tasks"]) == ["clicked", "Bought"]
    for index, (name, metrics) in enumerate(result["tasks"].items()):
        own = logits[:, index].numpy(), np.array(log[name][160:]), rows.weights
        assert metrics["logloss"] == pytest.approx(np.average(losses[:, index], None, own[2]), 1e-4)
        assert metrics["auc"] == pytest.approx(auc_by_pairs(np.zeros(40), *own))
        assert metrics["gauc"] == pytest.approx(auc_by_pairs(groups, *own))
    assert all(result[key] == result["tasks"]["clicked"][key] for key in ("auc", "logloss", "gauc"))
    assert "5 step(s) are too few" in cli.stderr

    cli("predict", "run", "--data", "ads.csv", "-o", "p.csv", "--keep", "request_id")
    assert Path("p.csv").read_text().startswith("request_id,probability,probability_Bought\n1000,")
    predicted = np.loadtxt("p.csv", delimiter=",", skiprows=161)
    np.testing.assert_allclose(predicted[:, 1:], logits.sigmoid(), atol=1e-5)
    cli("export", "run", "-o", "export")
    inputs = as_tensors(rows, open_run("run").encoding.features)[:2]
    torch.testing.assert_close(tpurec.from_pretrained("export")(*inputs), logits, atol=1e-4, rtol=0)


def test_labels_that_cannot_be_trained(cli, tmp_path):
    write_csv(tmp_path / "ads.csv", impressions(20))
    for flags, message in {
        "--label clicked --label CLICKED": "'clicked' is given twice",
        "--label clicked --label user_id>0 --model logs:WithDropout": "each of 2 labels",
        "--group-by city": "no column 'city'",
    }.items():
        with pytest.raises(SystemExit, match=message):
            cli("train", "--data", "ads.csv", *flags.split())


def test_kept_columns_stay_text_and_in_order(cli, tmp_path, quick_xla):
    notes = ["007", "-5", 'a "b", c\nd', "", "=1+1", "@x"] * 5
    write_csv(tmp_path / "ads.csv", impressions(30) | {"=Note": notes})
    cli("train", "--data", "ads.csv", "--ignore", "=note", "--out", "run", "--min-count", 2)
    flags = ["predict", "run", "--data", "ads.csv", "-o", "p.csv", "--batch-size", 7, "--keep"]
    cli(*flags, "=note, clicked")
    with Path("p.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=Note", "clicked", "probability"]
    assert [row[0] for row in rows] == [*notes[:4], "'=1+1", "'@x"] * 5
    assert "Put ' before 11 kept cell(s)" in cli.stderr
    cli(*flags, "=note", "--verbatim")
    with Path("p.csv").open(newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["=Note", *notes]
    with pytest.raises(SystemExit, match="no column 'city'"):
        cli(*flags, "city")
    write_csv(tmp_path / "ads.csv", impressions(30) | {"user_id": range(1, 31)})
    cli(*flags, "")
    assert "unseen or rare in training in user_id (100%)" in cli.stderr


@pytest.mark.parametrize(
    ("auc", "entropy", "steps", "doubt"),
    [
        (None, None, 500, "one class in all test rows"),
        (1.0, 0.01, 500, "a leak"),
        (0.6, 0.9, 19, "too few"),
        (0.5, 1.02, 150, "too few"),
        (0.7, 0.9, 150, None),
        (0.5, 1.02, None, None),
    ],
)
def test_a_result_that_means_nothing_says_so(auc, entropy, steps, doubt):
    doubts = doubt_metrics({"y": {"auc": auc, "normalized_entropy": entropy}}, 1000, steps)
    assert [doubt in own for own in doubts] == [True] * bool(doubt)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--hash-buckets", 100_000]])
def test_a_new_user_scores_like_the_average(cli, tmp_path, flags):
    random = np.random.default_rng(0)
    users, ads = random.integers(200, size=30_000), random.integers(20, size=30_000)
    logits = random.normal(size=200)[users] + random.normal(size=20)[ads] - 3
    labels = random.logistic(size=30_000) < logits
    write_csv(tmp_path / "log.csv", {"label": labels, "user_id": users, "ad_id": ads})
    write_csv(tmp_path / "new.csv", {"user_id": users + 200, "ad_id": ads})
    cli("train", "--data", "log.csv", "--epochs", 2, "--devices", 1, "--out", "run", *flags)
    cli("predict", "run", "--data", "new.csv", "-o", "p.csv")
    predicted = np.loadtxt("p.csv", skiprows=1)
    assert predicted.mean() == pytest.approx(labels.mean(), rel=0.3)
    assert binary_auroc(torch.tensor(predicted), torch.tensor(labels)) > 0.6
