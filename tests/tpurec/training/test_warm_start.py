"""`--init-from`: what a run takes over, and the rows that values gain and give back."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from logs import impressions, write_csv
from real_logs import chain
from twins import plan_as, table

import tpurec
from tpurec.training.inputs.columns.choices import Choices
from tpurec.training.inputs.columns.keys import keys_of
from tpurec.training.inputs.columns.vocabularies import Vocabulary
from tpurec.training.inputs.files.datasets import open_dataset
from tpurec.training.inputs.files.spans import Spans
from tpurec.training.job import JobSettings, run_job
from tpurec.training.loop.trainer import Trainer
from tpurec.training.runs import open_run


def day(path, users, seed=0):
    log = impressions(8 * len(users), seed) | {"user_id": users * 8}
    return (str(write_csv(path, log)),)


@pytest.fixture(scope="module")
def yesterday(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yesterday")
    data, out = day(folder / "1.csv", list("abcdef")), str(folder / "run")
    settings = JobSettings("dcn", batch_size=16, devices=2, data=data, test=data, out=out)
    run_job(replace(settings, embedding_dim=4))
    return replace(settings, model=None, embedding_dim=None, init_from=out, out=None)


def users_rows(run, users):
    """The weights and the optimizer's state."""
    keys = run.encoding.vocabularies[run.encoding.features.index("user_id")].tolist()
    own = keys_of(Spans.of(pa.array(users)), "loose")
    rows = [keys.index(key) + 1 if key in keys else 0 for key in own]
    weight = run.model.sparse_arch.embedding_bag_collection.embedding_bags["t_user_id"].weight
    return weight[:][rows], tpurec.fused_optimizer(run.model).state[weight]["sum"][:][rows]


def test_known_values_keep_their_rows_and_new_ones_start_as_unseen(yesterday, tmp_path, quick_xla):
    """With no learning, what the new run saves is what it was given."""
    data = day(tmp_path / "2.csv", list("cxdyz"), 1)
    still = {"learning_rate": 0, "table_learning_rate": 0, "max_steps": 1}
    names = ["t_country", "t_user_id", "t_genres"]
    plan = plan_as([table(name, rows=3, width=4) for name in names], "row_wise")
    out = str(tmp_path / "run")
    run_job(replace(yesterday, data=data, out=out, evict_after=1, plan=plan, **still))
    old, new = open_run(yesterday.init_from), open_run(out)
    assert (new.config["model"], new.encoding.table_sizes[1]) == ("dcn", 6)
    for users in (["c", "d", "?"], ["x", "y", "z"]):
        torch.testing.assert_close(users_rows(new, users)[0], users_rows(old, users)[0])
    assert (users_rows(new, ["c", "d"])[1] >= users_rows(old, ["c", "d"])[1]).all()
    torch.testing.assert_close(new.model.over_arch.state_dict(), old.model.over_arch.state_dict())
    np.testing.assert_array_equal(new.encoding.means, old.encoding.means)


def test_the_same_rows_again_are_a_second_epoch(yesterday, tmp_path, quick_xla):
    """With one batch to an epoch, the shuffle cannot differ. Both optimizers must go on."""
    choices = Choices(options={name: {"dropout": 0} for name in ("country", "user_id", "genres")})
    first = replace(yesterday, init_from=None, batch_size=48, columns=choices)
    run_job(replace(first, epochs=2, out=str(tmp_path / "a")))
    chained = run_job(replace(first, epochs=2, init_from=str(tmp_path / "a")))
    assert chained["logloss"] == pytest.approx(run_job(replace(first, epochs=4))["logloss"], 1e-5)


def test_it_resumes_with_or_without_a_checkpoint(yesterday, tmp_path, monkeypatch, quick_xla):
    start = shutil.copytree(yesterday.init_from, tmp_path / "start")
    today = replace(yesterday, data=day(tmp_path / "2.csv", list("cxdyz")), init_from=str(start))
    expected = run_job(today)["logloss"]
    today = replace(today, out=str(tmp_path / "run"), resume=True)
    with monkeypatch.context() as killed, pytest.raises(ZeroDivisionError):
        killed.setattr(Trainer, "train", lambda *_: 1 / 0)
        run_job(today)
    run_job(replace(today, max_steps=1))
    shutil.rmtree(start)
    assert run_job(today)["logloss"] == expected
    with pytest.raises(ValueError, match='--init-from was "given" and is now not given'):
        run_job(replace(today, init_from=None))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "dlrm"}, "its --model is dcn"),
        ({"embedding_dim": 16}, "its --embedding-dim is 4"),
        ({"columns": Choices(label="price>3")}, "its labels are clicked"),
        ({"columns": Choices(ignore=("country",))}, "uses country, so it cannot be in --ignore"),
        ({"columns": Choices(transform="none")}, "the transform of its price is log"),
        ({"columns": Choices(sparse=("country",))}, "its --sparse is country,user_id,genres"),
        ({"columns": Choices(hash_buckets=9)}, "the buckets of its country is None"),
        ({"columns": Choices(options={"x": {"buckets": 9}})}, "it has no feature x"),
        ({"init_from": "nowhere"}, "nowhere has no run.json"),
        ({"init_from": "a", "out": "./a"}, "an --out of its own"),
    ],
)
def test_another_model_or_other_columns_are_refused(yesterday, change, message):
    with pytest.raises(ValueError, match=message):
        run_job(replace(yesterday, **change))


def test_a_column_that_the_log_has_lost_counts_as_empty_if_asked(yesterday, tmp_path, capsys):
    log = {name: cells for name, cells in impressions(40).items() if name != "country"}
    today = replace(yesterday, data=(write_csv(tmp_path / "2.csv", log),))
    with pytest.raises(ValueError, match="give --ignore country to count it as empty"):
        run_job(today)
    assert run_job(replace(today, columns=Choices(ignore=("country",))))["steps"] == 3
    assert "the column country is missing from 1 file(s)" in capsys.readouterr().err


@pytest.mark.parametrize("evict_after", [None, 1, 3])
def test_values_are_counted_and_evicted_over_many_runs(evict_after):
    random, vocabulary = np.random.default_rng(0), Vocabulary.of(np.empty(0, np.int64))
    counts, last_seen = {}, {}
    for run in range(30):
        seen, times = np.unique(random.integers(-30, 30, 25), return_counts=True)
        for key, count in zip(seen.tolist(), times, strict=True):
            counts[key], last_seen[key] = counts.get(key, 0) + count, run
        counts = {key: n for key, n in counts.items() if run - last_seen[key] < (evict_after or 99)}
        vocabulary = vocabulary.after(seen, times, 3, evict_after)
        vocabulary = Vocabulary.of(vocabulary.keys, json.loads(json.dumps(vocabulary.history())))
        assert vocabulary.keys.tolist() == sorted(key for key in counts if counts[key] >= 3)


def test_a_run_of_the_first_release_can_be_started_from(cli, shared_data, quick_xla):
    released = shared_data.parent / "released" / "88a3d01"
    flags = ["--data", released / "clicks.csv", "--init-from", released / "run", "--out", "run"]
    cli("train", *flags, "--learning-rate", 0, "--table-learning-rate", 0, "--devices", 2)
    assert "0 new value(s) get rows, and 0 give theirs back" in cli.stderr
    cli("predict", "run", "--data", released / "clicks.csv", "-o", "p.csv")
    expected = json.loads((released / "expected.json").read_text())["probabilities"]
    np.testing.assert_allclose(np.loadtxt("p.csv", skiprows=1)[:20], expected, atol=1e-6)


@pytest.mark.slow
def test_a_chain_over_ten_periods_matches_one_run_over_all(shared_data, tmp_path, quick_xla):
    with tpurec.use_devices(1):
        whole, chained = chain(shared_data / "movielens" / "ratings.csv", tmp_path)
    assert chained > whole - 0.01 > 0.67


def test_buckets_that_no_run_has_reached_share_a_row(yesterday, tmp_path, cli, quick_xla):
    flags = ["--hash-buckets", 999, "--devices", 1, "--test", *yesterday.data]
    cli("train", "--data", *yesterday.data, "--out", "a", *flags)
    still = ["--learning-rate", 0, "--table-learning-rate", 0, "--init-from", "a", "--out", "b"]
    cli("train", "--data", *day(tmp_path / "2.csv", list("cxy")), *flags, *still)
    assert "2 new value(s) get rows, and 0 give theirs back" in cli.stderr
    data = open_dataset(day(tmp_path / "3.csv", list("abcxyz")))
    runs = open_run("a"), open_run("b")
    old, new = (next(run.encoding.read(data)).ids[:6, 1] for run in runs)
    assert (old.astype(bool).tolist(), new.astype(bool).sum()) == ([True] * 3 + [False] * 3, 5)
    weights = [run.model.sparse_arch.embedding_bag_collection.embedding_bags for run in runs]
    torch.testing.assert_close(
        *(own["t_user_id"].weight[:][rows] for own, rows in zip(weights, (old, new), strict=True))
    )


def test_a_label_may_go_by_another_of_its_names(cli, tmp_path, quick_xla):
    (tmp_path / "a.libfm").write_text("1 3:1 7:1\n-1 4:1 8:1\n" * 10)
    cli("train", "--data", "a.libfm", "--out", "a", "--devices", 1)
    cli("train", "--data", "a.libfm", "--init-from", "a", "--label", "column_1", "--devices", 1)
    assert "label    label\n  dense    none" in cli.stderr
