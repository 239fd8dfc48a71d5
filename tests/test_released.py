"""What each release stored must open, and what it offered must stay."""

import inspect
import json
import pickle
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchrec
import typer.main
from torch import nn
from torchrec.optim import RowWiseAdagrad
from twins import bags, fuse, table

import tpurec
from tpurec.cli.main import app

RELEASED = Path(__file__).parents[2] / "shared" / "released"
BATCH = {"ad": [[3, 22], [3]], "geo": [[0], [8, 1]]}
ENTRIES = {"checkpoint", "tables", "tables-int8", "whole-module.pt", "plan.json", "run"}
ENTRIES |= {"run-export", "clicks.csv", "expected.json", "interface.json"}


@pytest.fixture(params=sorted(own.name for own in RELEASED.glob("*/")) or [None])
def release(request, tmp_path):
    if request.param is None:
        pytest.skip("needs the released files in ../shared/released")
    return shutil.copytree(RELEASED / request.param, tmp_path / "release")


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_text())


def new_tables(**options):
    geo = table("geo", 9, 4, ["geo"], pooling=torchrec.PoolingType.MEAN)
    return tpurec.EmbeddingBagCollection([table("ads", 23, 6, ["ad"]), geo], **options)


def assert_pools(tables, expected, atol=1e-6):
    pooled = tables(bags(**BATCH)).values()
    torch.testing.assert_close(pooled, torch.tensor(expected["pooled"]), rtol=0, atol=atol)


def test_no_entry_is_left_out(release):
    assert {entry.name for entry in release.iterdir()} == ENTRIES


def test_a_checkpoint_trains_on(release, expected):
    model = nn.ModuleDict({"tables": new_tables(), "head": nn.Linear(10, 1)})
    fuse(RowWiseAdagrad, model.tables, lr=0.1)
    optimizer = torch.optim.Adam(model.head.parameters(), lr=0.01)
    assert tpurec.load(release / "checkpoint", model, optimizer) == {"step": 3}
    for right in expected["next_losses"]:
        optimizer.zero_grad()
        loss = (model.head(model.tables(bags(**BATCH)).values()) - 1).square().mean()
        loss.backward()
        optimizer.step()
        assert loss.item() == pytest.approx(right, rel=1e-5)


@pytest.mark.parametrize(("name", "atol"), [("tables", 1e-6), ("tables-int8", 5e-3)])
def test_exported_tables(release, expected, name, atol):
    assert_pools(tpurec.from_pretrained(release / name), expected, atol)


def test_a_pickled_collection_looks_up_and_trains(release, expected):
    tables = torch.load(release / "whole-module.pt", weights_only=False)
    assert type(tables) is tpurec.EmbeddingBagCollection
    assert_pools(tables, expected)
    before = tables.state_dict()["embedding_bags.ads.weight"].clone()
    tables(bags(**BATCH)).values().sum().backward()
    moved = (tables.state_dict()["embedding_bags.ads.weight"] != before).any(1)
    assert moved.nonzero().ravel().tolist() == [3, 22]


def test_a_plan_places_tables(release, expected):
    plan = tpurec.Plan.load(release / "plan.json")
    assert json.loads(json.dumps(plan.to_dict())) == json.loads((release / "plan.json").read_text())
    assert_pools(tpurec.from_pretrained(release / "tables", new_tables(plan=plan)), expected)


def test_a_run_predicts_as_its_export_does_and_resumes(release, expected, cli):
    run, data = release / "run", release / "clicks.csv"
    cli("predict", run, "--data", data, "-o", "p.csv")
    assert np.loadtxt("p.csv", skiprows=1)[:20] == pytest.approx(expected["probabilities"], 1e-5)
    exported = tpurec.from_pretrained(release / "run-export")
    kept = pkgutil.resolve_name("tpurec.training.runs.open_run")(run).model
    torch.testing.assert_close(*(list(m.state_dict().values()) for m in (exported, kept)))
    flags = ["--batch-size", 32, "--embedding-dim", 4, "--epochs", 3, "--resume", "--json"]
    result = cli("train", "--data", data, "--out", run, *flags)
    assert result["logloss"] == pytest.approx(expected["resumed_logloss"], 1e-5)


def test_names_take_the_arguments_that_they_took(release):
    for name, before in json.loads((release / "interface.json").read_text())["names"].items():
        found = pkgutil.resolve_name(name.replace(":", "."))
        if inspect.isclass(found) and issubclass(found, Exception):
            continue
        now = [
            [own.name, own.kind.name, own.default is not own.empty]
            for own in inspect.signature(found).parameters.values()
        ]
        by_place = [own for own in before if own[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[: len(by_place)] == by_place, name
        assert all(own in now for own in before), name
        assert all(own in before or own[2] for own in now), name


def test_commands_take_the_flags_that_they_took(release):
    commands = typer.main.get_command(app).commands
    for name, flags in json.loads((release / "interface.json").read_text())["flags"].items():
        assert set(flags) <= {flag for own in commands[name].params for flag in own.opts}


def test_pickled_settings_name_the_columns_choices_by_their_released_path():
    settings = tpurec.JobSettings()
    saved = pickle.dumps(settings, 0).replace(b"inputs.columns.choices", b"inputs.choices")
    assert b"inputs.choices" in saved and pickle.loads(saved) == settings
