"""`tpurec train --task next-item` and `tpurec recommend`."""

import csv
import json
import math
import random
import re
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from cluster import Cluster
from events import browsing, by_user, write_events
from jobs import run_until_interrupted
from stablehlo import Program

import tpurec
from tpurec import checkpoints
from tpurec.training.inputs.columns.choices import Choices
from tpurec.training.job import JobSettings, run_job
from tpurec.training.next_item.configs import catalogue_of, columns_of
from tpurec.training.next_item.data import EventData
from tpurec.training.next_item.model import as_inputs, build_trainable, next_item_loss
from tpurec.training.next_item.packing import blank
from tpurec.training.run_folder.folder import RunFolder
from tpurec.training.runs import open_run
from tpurec.training.warm_start import EarlierRun

ROWS = [*browsing(users=120), ("odd", "i1", 1), ("odd", "i2", 2), ("odd", "never trained", 3)]
TINY = {"model": "hstu", "embedding_dim": 8, "layers": 1, "max_history": 6, "batch_size": 16}
TINY |= {"task": "next-item", "user": "user", "item": "item", "time": "at", "epochs": 8}
TINY |= {"validate_every": 20, "learning_rate": 0.02, "table_learning_rate": 0.1}

pytestmark = pytest.mark.usefixtures("quick_xla_throughout")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("next_item")
    data = (write_events(folder / "events.csv", ROWS),)
    settings = JobSettings(data=data, out=str(folder / "run"), devices=2, **TINY)
    return settings, run_job(settings)


def flags_of(settings):
    return [word for name in TINY for word in (f"--{name.replace('_', '-')}", settings[name])]


def read(path):
    with open(path, newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["user", "rank", "item", "score"]
    return by_user(rows)


def curve(out):
    folder = RunFolder(out)
    saved = checkpoints.read_extra(folder.checkpoint(folder.saved_steps()[-1]))
    return [loss for _, loss in saved["losses"] + saved["validations"]]


def test_the_metrics_can_be_counted_again_from_recommend_s_file(trained, cli):
    settings, result = trained
    scored = {user: own for user, own in by_user(ROWS).items() if len(own) > 2}
    write_events("past.csv", [(user, *own) for user in scored for own in scored[user][:-1]])
    cli("recommend", settings.out, "--data", "past.csv", "-o", "next.csv")
    found = read("next.csv")
    assert list(found) == list(scored)
    ranks = [
        int(rank) for user in scored for rank, item, _ in found[user] if item == scored[user][-1][0]
    ]
    assert result["hr@10"] == pytest.approx(len(ranks) / len(scored))
    assert result["mrr@10"] == pytest.approx(sum(1 / rank for rank in ranks) / len(scored))
    gains = sum(1 / math.log2(rank + 1) for rank in ranks)
    assert result["ndcg@10"] == pytest.approx(gains / len(scored))
    assert result["ndcg@10"] > 2 * result["popular"]["ndcg@10"] > 0
    counts = [result[name] for name in ("users", "items", "test_users", "unseen_test_items")]
    assert counts == [121, 41, len(scored), 1]


def test_recommendations_are_eager_torch_s_best_new_items(trained, cli, monkeypatch):
    monkeypatch.setattr("tpurec.training.next_item.retrieval._RESULTS", 40)  # several groups
    long = [("=a,b", f"i{item}", 1_700_000_000 + item**3) for item in range(35)]
    rows = [*ROWS[:40], *long, ("=a,b", "unknown", 1_800_000_000), ("new", "N/A", 5)]
    write_events("past.csv", random.Random(0).sample(rows, len(rows)), ("Who", "ITEM", "at"))
    cli("recommend", trained[0].out, "--data", "past.csv", "-o", "next.csv", "--user", "who")
    for note in ("2 event(s) have an item", "1 user(s) have no item", "1 user(s) get fewer"):
        assert note in cli.stderr
    assert "N/A counts as an id in item" in cli.stderr
    found, run = read("next.csv"), open_run(trained[0].out)
    found["=a,b"] = found.pop("'=a,b")
    model, items = tpurec.unshard(run.model), catalogue_of(run.config)
    ids = items.ids.to_pylist()
    assert found.pop("new")[0][1] == ids[items.counts.argmax()]
    for user, own in found.items():
        had, times = zip(
            *((ids.index(item), at) for item, at in by_user(rows)[user] if item in ids), strict=True
        )
        query = model(torch.tensor([had[-6:]]), times=torch.tensor([times[-6:]]))[0, -1]
        scores = (model.items.weight @ query).index_fill(0, torch.tensor(had), -math.inf)
        scores, best = scores.topk(min(10, len(ids) - len(had)))
        assert [item for _, item, _ in own] == [ids[row] for row in best]
        assert [float(score) for *_, score in own] == pytest.approx(scores.tolist(), abs=1e-4)


def test_a_run_knows_neither_its_test_items_nor_the_order_of_its_file_nor_that_it_broke_off(
    trained, tmp_path
):
    rows = []
    for user, own in by_user(ROWS).items():
        last = [(f"secret of {user}", own[-1][1] + 99)] if len(own) > 2 else own[-1:]
        rows += [(user, *event) for event in own[:-1] + last]
    data = (write_events(tmp_path / "other.csv", random.Random(0).sample(rows, len(rows))),)
    settings = replace(trained[0], data=data, out=str(tmp_path / "run"), checkpoint_every=25)
    run_until_interrupted(settings, 30)
    result = run_job(replace(settings, resume=True))
    assert (result["hr@10"], result["unseen_test_items"]) == (0, result["test_users"])
    assert curve(settings.out) == curve(trained[0].out)
    ours, expected = (open_run(own.out).model.state_dict() for own in (settings, trained[0]))
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)


def test_going_on_from_a_run_keeps_old_rows_and_starts_new_ones_at_zero(trained, cli):
    today = [(user, item.replace("i3", "j3"), at) for user, item, at in ROWS]
    flags = ["train", "--task", "next-item", "--data", write_events("today.csv", today)]
    flags += ["--init-from", trained[0].out, "--max-steps", 1, "--out", "run", "--evict-after", 1]
    with pytest.raises(SystemExit, match="its --max-history is 6"):
        cli(*flags, "--max-history", 7)
    cli(*flags, "--learning-rate", 0, "--table-learning-rate", 0, "--negatives", 5)
    assert "11 new item(s) get rows, and 11 give theirs back" in cli.stderr
    before, after = (
        dict(zip(catalogue_of(run.config).ids.to_pylist(), run.model.items.weight, strict=True))
        for run in map(open_run, (trained[0].out, "run"))
    )
    assert after.keys() == {item.replace("i3", "j3") for item in before}
    for item, row in after.items():
        assert torch.equal(row, before.get(item, torch.zeros(8)))


def test_later_runs_keep_the_min_count_and_may_do_without_times(trained):
    def after(run, **changes):
        earlier = run and EarlierRun(RunFolder("earlier"), run, 1)
        settings = replace(trained[0], model="sasrec", init_from=run and "earlier", **changes)
        data = EventData(settings, None, earlier)
        return data.begin() | {"reading": data.reading.to_json()}

    first = after(None, columns=Choices(min_count=1000))
    third = after(after(first, time=None), time="")
    assert (len(catalogue_of(third["config"])), columns_of(third["config"]).time) == (0, None)
    assert len(catalogue_of(after(third, columns=Choices(min_count=2))["config"])) == 40


def test_weights_that_are_not_finite_are_not_saved(trained, tmp_path):
    data = (write_events(tmp_path / "events.csv", [*ROWS, ("lone", "rare", 1)]),)
    settings = replace(trained[0], data=data, out=str(tmp_path / "run"), max_steps=1)
    with pytest.raises(FloatingPointError, match="not finite"):
        run_job(replace(settings, table_learning_rate=1e38, columns=Choices(min_count=2)))
    assert not RunFolder(settings.out).saved_steps()


def test_a_large_catalogue_gets_a_sampled_softmax_and_training_stops_early(cli, monkeypatch):
    monkeypatch.setattr("tpurec.training.next_item.task.MAX_FULL_SOFTMAX", 39)
    monkeypatch.setattr("tpurec.training.next_item.task.NEGATIVES", 16)
    flags = flags_of(TINY | {"model": "SASRec", "epochs": 500})
    result = cli("train", "--data", write_events("events.csv", ROWS), *flags, "--json")
    assert "over 16 sampled items of the 40" in cli.stderr
    assert f"Going back to step {result['steps'] - 5 * 20:,}" in cli.stderr
    assert result["hr@10"] > 0.8 > 0.5 > result["popular"]["hr@10"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--user user", "--user needs --task next-item"),
        ("--model hstu", "--model hstu needs --task next-item"),
        ("--task next-item --user user", "needs --user and --item"),
        ("--task next-item --user user --item USER", "must name different columns"),
        ("--task next-item --user user --item ad", "has no column 'ad'"),
        ("--task next-item --user at --item item", "No user has 3 different items"),
        ("--task next-item --model dcn", "choose sasrec, hstu or semantic"),
        ("--task next-item --label at", "--label is for --task ranking"),
        ("--task next-item --test-fraction 0.1", "--test-fraction is for --task ranking"),
        ("--task next-item --dropout 1", "less than 1"),
        ("--task next-item --max-history 9000", "the limit is 8,192"),
        ("--task next-item --user user --item item", "No user has two items to train on"),
    ],
)
def test_a_job_that_cannot_work_is_refused(cli, flags, message):
    data = write_events("events.csv", [("u", f"i{at}", at) for at in range(3)])
    with pytest.raises(SystemExit, match=message):
        cli("train", "--data", data, *flags.split())


def test_a_run_is_refused_for_the_other_task_and_for_times_in_another_unit(trained, cli):
    shutil.copytree(trained[0].out, "run")
    data = write_events("events.csv", [(user, item, 1000 * at) for user, item, at in ROWS])
    for command, message in {
        "predict run -o out.csv": "Use tpurec recommend",
        "train --init-from run": "is of --task next-item",
        "train --out run --resume": "is of --task next-item",
        "recommend run -o out.csv": "Give them in the same unit",
        "recommend run -o out.csv --time=": "has learned from times",
        "recommend run -o out.csv -k 0": "give 1 to",
        "recommend run -o events.csv": "would overwrite",
    }.items():
        with pytest.raises(SystemExit, match=message):
            cli(*command.split(), "--data", data)
    assert not Path("out.csv").exists()


@pytest.mark.lowered
@pytest.mark.parametrize(("items", "negatives"), [(12_000, 0), (10_000_000, 1024)])
def test_the_step_lowers_for_v5p(trained, items, negatives):
    config = RunFolder(trained[0].out).read_run()["config"]
    config["tables"][0] |= {"num_embeddings": items, "embedding_dim": 64}
    config["model"], rows = "hstu" if negatives else "sasrec", blank(16, 6)
    with tpurec.use_devices(tpurec.describe_tpu("v5p-8", lower_only=True)):
        step = tpurec.compile(*build_trainable(config, None), loss_fn=next_item_loss)
    sample = (torch.arange(negatives), torch.zeros(negatives)) if negatives else ()
    lowered = step.lower(as_inputs(rows, config), torch.zeros(16, 6, dtype=torch.int32), *sample)
    donated = Program(lowered.as_text()).donated
    assert max(math.prod(own.shape) for own in donated) >= 64 * items


PROGRAM = """
import os, signal, sys, jax
from tpurec.cli import main, train

jax.config.update("jax_disable_most_optimizations", True)
folder, data, flags = sys.argv[1], sys.argv[2], sys.argv[3:]

def run(*words):
    sys.argv[1:] = [*words, "--data", data]
    try:
        main.main()
    except SystemExit as stop:
        assert not stop.code, stop

def killed(items, total, title):
    for done, item in enumerate(items):
        if done == 13 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        yield item

run(*flags, "--out", f"{folder}/whole")
run("recommend", f"{folder}/whole", "-o", f"{folder}/two.csv")
train.track = killed
run(*flags, "--out", f"{folder}/broken", "--checkpoint-every", "5")
"""


@pytest.mark.slow
@pytest.mark.parametrize("negatives", [0, 16])
def test_two_processes_give_the_curve_of_one(cli, tmp_path, negatives):
    data = write_events(tmp_path / "events.csv", ROWS)
    flags = ["train", *flags_of(TINY | {"validate_every": 9}), "--negatives", negatives, "--json"]
    flags += ["--max-steps", 18]  # rounding grows tenfold in a dozen steps
    with Cluster("-c", PROGRAM, tmp_path, data, *flags, devices=1) as cluster:
        expected = cli(*flags, "--data", data, "--devices", 1, "--out", "one")
        first, second = cluster.wait()
    assert second.returncode == -signal.SIGKILL, first.stderr
    assert json.loads(first.stdout)["ndcg@10"] == pytest.approx(expected["ndcg@10"])
    cli(*flags, "--data", data, "--devices", 2, "--out", "broken", "--resume")
    assert re.search("Resuming after step (5|9|10)", cli.stderr)
    for out in ("whole", "broken"):
        np.testing.assert_allclose(curve(out), curve("one"), atol=1e-4)
    cli("recommend", "whole", "--data", data, "-o", "one.csv")
    one, two = (
        {u: [x[1] for x in own] for u, own in read(f).items()} for f in ("one.csv", "two.csv")
    )
    assert one == two
