"""`tpurec train --model semantic`, and what is done with its run."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from cluster import Cluster
from engine_servers import serving, vllm
from events import browsing, by_user, write_events
from jobs import run_until_interrupted
from safetensors import safe_open
from semantic_ids import TransformersSearch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tpurec
from tpurec.export.runs import export_safetensors
from tpurec.generative.client import Client
from tpurec.training.job import JobSettings, run_job
from tpurec.training.next_item.configs import codes_of
from tpurec.training.recommendation import recommend_files
from tpurec.training.run_folder.folder import RunFolder
from tpurec.training.runs import open_run

ROWS = browsing(users=120)
SCORED = {user: [item for item, _ in own] for user, own in by_user(ROWS).items() if len(own) > 2}
TINY = {"model": "semantic", "embedding_dim": 16, "layers": 1, "max_history": 2, "batch_size": 32}
TINY |= {"task": "next-item", "user": "user", "item": "item", "max_steps": 60, "beams": 10}
TINY |= {"validate_every": 30, "learning_rate": 0.02, "dropout": 0.05}

pytestmark = [pytest.mark.xdist_group("semantic"), pytest.mark.usefixtures("quick_xla_throughout")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("semantic")
    data = (write_events(folder / "events.csv", ROWS),)
    settings = JobSettings(data=data, out=str(folder / "run"), devices=2, **TINY)
    return settings, run_job(settings)


@pytest.fixture(scope="module")
def recommended(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recommended")
    rows = [(user, item, 0) for user, own in SCORED.items() for item in own[:-1]]
    recommend_files(trained[0].out, [write_events(folder / "past.csv", rows)], folder / "next.csv")
    return read(folder / "next.csv")


@pytest.fixture(scope="module")
def export(trained, tmp_path_factory):
    export_safetensors(trained[0].out, str(path := tmp_path_factory.mktemp("export")), None, False)
    return path


def read(path):
    with open(path, newline="") as file:
        rows = list(csv.reader(file))[1:]
    return by_user((user, item, float(score)) for user, _, item, score in rows)


def assert_same(found, expected):
    assert [item for item, _ in found] == [item for item, _ in expected]
    np.testing.assert_allclose([own for _, own in found], [own for _, own in expected], atol=1e-4)


def test_the_metrics_can_be_counted_again_from_recommend_s_file(trained, recommended):
    result, ranks = trained[1], []
    for user, had in SCORED.items():
        items = [item for item, _ in recommended[user]]
        assert len(set(items) - set(had[:-1])) == 10
        ranks += [items.index(had[-1]) + 1] if had[-1] in items else []
    assert result["mrr@10"] == pytest.approx(sum(1 / rank for rank in ranks) / len(SCORED))
    assert result["ndcg@10"] > 2 * result["popular"]["ndcg@10"] > 0


def test_transformers_loads_the_export_and_finds_the_same_items(export, recommended):
    model, problems = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    assert not any(problems.values())
    ids, tokens, _ = pq.read_table(export / "model.items.parquet").to_pydict().values()
    histories = [[ids.index(item) for item in had[:-1]] for had in SCORED.values()]
    found = TransformersSearch(model, tokens, TINY["max_history"])(histories, 10)
    for user, own in zip(SCORED, found, strict=True):
        assert_same(recommended[user], [(ids[row], score) for row, score in own])
    torch.testing.assert_close(tpurec.from_pretrained(export).state_dict(), model.state_dict())


def test_the_tokenizer_spells_the_codes_and_refuses_other_text(export):
    tokenizer = AutoTokenizer.from_pretrained(export)
    assert tokenizer("<a_1><b_0><c_7> <a_2>").input_ids == [1, 8, 23, 2]
    assert tokenizer.decode([1, 8, 23]) == "<a_1><b_0><c_7>"
    assert tokenizer.eos_token_id == len(tokenizer) - 1 == 24
    with pytest.raises(Exception, match="WordLevel"):
        tokenizer("i1")


def test_sglang_s_file_holds_all_items_and_is_not_listed_among_the_weights(export):
    with safe_open(export / "trie_output_head.safetensors", "np") as file:
        trie, metadata = {key: file.get_tensor(key) for key in file.offset_keys()}, file.metadata()
    sizes = {"codebook_size": "8", "num_codebooks": "3"}
    assert metadata == {"format_version": "1", "token_start": "0", **sizes}
    paths = trie["root_token_ids"][:, None]
    for level in (1, 2):
        parents = paths.repeat(np.diff(trie[f"level{level}_offsets"]), 0)
        paths = np.c_[parents, 8 * level + trie[f"level{level}_token_ids"]]
    tokens = pq.read_table(export / "model.items.parquet")["tokens"].to_pylist()
    assert paths.tolist() == sorted(tokens)
    index = json.loads((export / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == {"model.safetensors"}


def test_the_export_is_served(export, recommended):
    recommender = tpurec.Recommender(export, max_rows=8)
    users = list(SCORED)[:6]
    asked = [{"item": SCORED[user][:-1]} for user in users]
    asked += [{"item": ["i1"], "k": [1000]}, {"item": ["unknown"]}]
    *results, wide, cold = recommender.score_batch(list(map(recommender.admit, asked)))
    for user, own in zip(users, results, strict=True):
        assert_same(list(zip(own["item"], own["score"], strict=True)), recommended[user])
    assert sorted(wide["item"]) == sorted(f"i{item}" for item in range(40) if item != 1)
    assert cold["popular"] and len(cold["item"]) == 10


def test_the_client_finds_the_same_items_with_the_export(export, recommended):
    model = AutoModelForCausalLM.from_pretrained(export).requires_grad_(False)
    held = SimpleNamespace(model=model)
    held.logprobs = lambda prompts: model(torch.tensor(prompts)).logits[:, -1].log_softmax(-1)
    with serving(vllm(held)) as server:
        client = Client(export, server.url)
        for user in list(SCORED)[:10]:
            own = client.recommend(SCORED[user][:-1])
            assert_same(list(zip(own["item"], own["score"], strict=True)), recommended[user])


def test_another_model_exported_over_it_leaves_no_trie(trained, export, cli):
    shutil.copytree(export, "export")
    cli("export", RunFolder(trained[0].out).item_vectors_run, "-o", "export", "--overwrite")
    assert {path.name for path in Path("export").glob("*.safetensors*")} == {"model.safetensors"}
    assert not list(Path("export").glob("tokenizer*"))
    assert type(tpurec.from_pretrained("export")).__name__ == "SASRec"


def test_a_run_with_given_vectors_resumes_exactly_and_only_with_them(trained, tmp_path):
    vectors = str(RunFolder(trained[0].out).item_vectors_run)
    settings = replace(trained[0], out=str(tmp_path / "run"), item_vectors=vectors)
    run_until_interrupted(settings, 40)
    (other := tmp_path / "other.csv").write_text("item,x,y\ni1,1,2\n")
    with pytest.raises(ValueError, match=r"the data in .*other\.csv is not what it read"):
        run_job(replace(settings, resume=True, item_vectors=str(other)))
    run_job(replace(settings, resume=True))
    ours, expected = (open_run(own.out).model.state_dict() for own in (settings, trained[0]))
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--beams 5", "--beams needs --model semantic"),
        ("--model semantic --beams 1001", "the limit is 1,000"),
        ("--model semantic --max-history 1025", "the limit is 1,024"),
        ("--model semantic --embedding-dim 100000", "Lower --embedding-dim"),
        ("--model semantic --codebook-size 3", "--codebook-size of 4 or more"),
        ("--model semantic --item-vectors RUN --negatives 5", "--negatives is for the SASRec"),
        ("--model semantic --item-vectors RUN", "has no item vectors"),
        ("--model semantic --init-from RUN", "--init-from is not for --model semantic"),
        ("--init-from RUN", "--init-from is not for --model semantic"),
    ],
)
def test_a_job_that_cannot_work_is_refused(trained, cli, flags, message):
    columns = "--task next-item --user user --item item"
    words = [trained[0].out if word == "RUN" else word for word in f"{columns} {flags}".split()]
    with pytest.raises(SystemExit, match=message):
        cli("train", "--data", *trained[0].data, *words)


def test_a_stop_while_sasrec_trains_leaves_a_run_that_only_flags_go_on_with_or_replace(
    trained, tmp_path, monkeypatch, capsys
):
    shutil.copytree(trained[0].out, tmp_path / "run")
    settings, folder = replace(trained[0], out=str(tmp_path / "run")), RunFolder(tmp_path / "run")

    def stop(self, track):
        raise KeyboardInterrupt

    def stopped(**changes):
        with pytest.raises(KeyboardInterrupt):
            run_job(replace(settings, **changes))

    monkeypatch.setattr("tpurec.training.loop.trainer.Trainer.train", stop)
    data = (write_events(tmp_path / "fewer.csv", ROWS[:-1]),)
    stopped(overwrite=True, data=data, item_vectors=str(folder.item_vectors_run))
    assert "had other files or columns" in capsys.readouterr().err
    assert folder.has_run() and folder.has_item_vectors_run()
    stopped(overwrite=True, seed=1)
    assert not folder.has_run()
    with pytest.raises(FileExistsError, match="holds a run already"):
        run_job(settings)
    with pytest.raises(ValueError, match="--seed was 1"):
        run_job(replace(settings, resume=True))
    stopped(resume=True, seed=1)
    stopped(overwrite=True, model="sasrec", beams=None)
    assert folder.has_run() and not folder.item_vectors_run.exists()


def test_an_export_with_another_s_ids_is_refused(export, tmp_path):
    file = shutil.copytree(export, tmp_path / "copy") / "model.run.json"
    file.write_text(file.read_text().replace('"beams": 10', '"beams": 0'))
    with pytest.raises(ValueError, match="does not belong to its config"):
        tpurec.Recommender(file.parent)


def test_without_the_extra_the_message_names_it(trained, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    for call in (lambda: run_job(replace(trained[0], out=None)), lambda: open_run(trained[0].out)):
        with pytest.raises(ImportError, match=r"tpurec\[generative\]"):
            call()


PROGRAM = """
import sys, jax
from tpurec.cli import main

jax.config.update("jax_disable_most_optimizations", True)
main.main()
"""


@pytest.mark.slow
def test_two_processes_give_the_result_of_one(cli, tmp_path):
    settings = TINY | {"max_steps": 6, "data": write_events(tmp_path / "events.csv", ROWS)}
    flags = [
        word for name, own in settings.items() for word in (f"--{name.replace('_', '-')}", own)
    ]
    with Cluster(
        "-c", PROGRAM, "train", *flags, "--json", "--out", tmp_path / "two", devices=1
    ) as two:
        vectors = tmp_path / "two" / "item-vectors-run"
        first, _ = two.wait()
    assert not first.returncode, first.stderr
    one = cli("train", *flags, "--json", "--out", tmp_path / "one", "--item-vectors", vectors)
    assert json.loads(first.stdout)["ndcg@10"] == pytest.approx(one["ndcg@10"])
    codes = (codes_of(RunFolder(tmp_path / out).read_run()["config"]) for out in ("one", "two"))
    np.testing.assert_array_equal(*codes)
