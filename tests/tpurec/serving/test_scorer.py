"""`tpurec.Scorer`, against the same weights in stock TorchRec."""

import copy
import gc
import json
import shutil
import sys
from pathlib import Path

import jax
import numba
import numpy as np
import pytest
import torch
import torchrec
from logs import impressions, write_csv
from safetensors.torch import load_file, save_file

import tpurec
from tpurec.embeddings.runtime.mesh import make_mesh
from tpurec.export.runs import export_safetensors
from tpurec.serving.programs import Programs, Size
from tpurec.serving.requests import BadRequest, TooLarge
from tpurec.serving.saved import open_saved
from tpurec.training.inputs.columns.choices import Choices
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.inputs.files.datasets import open_dataset
from tpurec.training.inputs.rows import Rows
from tpurec.training.job import JobSettings, run_job
from tpurec.training.model.models import as_tensors, build_network, table_configs

pytestmark = pytest.mark.xdist_group("scorer")

LOG = impressions(60) | {
    "bought": [n % 3 == 0 for n in range(60)],
    "shop": [3, 17, 250] * 20,
    "tags": [["a", "b", "a"][: n % 4] for n in range(60)],
    "vector": [[n / 7, 0.5] for n in range(60)],
}
FEATURES = {name: LOG[name] for name in LOG if name not in ("clicked", "bought", "sample_weight")}


def as_written(cell):
    return "|".join(map(str, cell)) if isinstance(cell, list) else "" if cell is None else str(cell)


def part(rows, columns=FEATURES):
    return {name: cells[rows] for name, cells in columns.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    data = write_csv(folder / "ads.csv", {name: list(map(as_written, LOG[name])) for name in LOG})
    choices = Choices(("clicked", "bought"), options={"tags": {"pooling": "mean"}})
    run = str(folder / "run")
    run_job(
        JobSettings("mmoe", 2, batch_size=16, devices=1, data=(data,), columns=choices, out=run)
    )
    for name, quantize in {"export": None, "int8": "int8"}.items():
        export_safetensors(run, str(folder / name), quantize, False)
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    config = json.loads((folder / "export" / "config.json").read_text())
    model = build_network(config, torchrec.EmbeddingBagCollection(table_configs(config)))
    model.load_state_dict(load_file(folder / "export" / "model.safetensors"))
    encoding = Encoding.from_json(config["encoding"])
    rows = Rows.join(list(encoding.read(open_dataset([folder / "ads.csv"]))))
    return model(*as_tensors(rows, encoding.features)[:2]).sigmoid().detach().numpy()


@pytest.fixture(scope="module")
def scorer(folder):
    with tpurec.use_devices(2):
        return tpurec.Scorer(folder / "run", max_rows=60, max_ids=800)


def both(result):
    return np.c_[result["probability"], result["probability_bought"]]


def test_every_form_of_a_column_scores_as_in_torchrec(scorer, expected):
    arrays = {"price": np.array(LOG["price"], np.float32), "vector": np.array(LOG["vector"])}
    arrays |= {"user_id": np.array(LOG["user_id"], np.float32), "shop": np.array(LOG["shop"])}
    text = {name.upper(): list(map(as_written, cells)) for name, cells in LOG.items()}
    for columns in (FEATURES, FEATURES | arrays, text):
        np.testing.assert_allclose(both(scorer.score(columns)), expected, atol=1e-6)
    forms = [part(slice(n, n + 4), own) for n in range(0, 60, 12) for own in [FEATURES, text]]
    for form, result in enumerate(scorer.score_batch(list(map(scorer.admit, forms)))):
        np.testing.assert_allclose(both(result), expected[form // 2 * 12 :][:4], atol=1e-6)


def test_a_request_keeps_its_callers_lists_as_they_are(scorer):
    given = part(slice(3)) | {"user_id": [260]}
    before = copy.deepcopy(given)
    scorer.score(given)
    assert given == before


def test_one_users_columns_serve_many_candidates(scorer):
    user = {name: FEATURES[name][2:3] for name in ("user_id", "genres", "vector")}
    repeated = {name: cells * 60 for name, cells in user.items()}
    np.testing.assert_array_equal(*(both(scorer.score(FEATURES | own)) for own in (user, repeated)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"price": [1, "free"]}, "'price', at index 1: expected a plain number"),
        ({"price": [1e39]}, "'price', at index 0"),
        ({"price": [1, 10**400]}, "'price', at index 1"),
        ({"price": [[1], [2]]}, "'price' has .1. where a single value belongs"),
        ({"user_id": [2.0**60]}, "'user_id', at index 0: expected an id with all its digits"),
        ({"user_id": np.float32([2**25])}, "'user_id' has ids that have lost digits"),
        ({"country": ["a", "\ud800"]}, "'country', at index 1: its text is not valid Unicode"),
        ({"tags": [["\ud800"]]}, "'tags', at index 0"),
        ({"tags": [[["a"]]]}, "'tags' has"),
        ({"vector": [[1, 2], [3]]}, "'vector', at index 1: expected a list of 2 numbers"),
        ({"vector": [["x", 2]]}, "'vector', at index 0"),
        ({"country": "Peru"}, "'country' must be a list"),
        ({"country": {"Peru", "Chad"}}, "'country' must be a list"),
        ({"user_id": ["1" * 10**6 + "1.0"]}, "'user_id'"),
        ({"tags": np.zeros((1, 2**24), np.int8)}, "'tags' has 16,777,216 values"),
        ({"vector": [[0] * 801]}, "'vector' has 801 values"),
        ({"country": []}, "'country' has 0 rows"),
        ({"city": [1]}, "no input 'city'"),
        ({"Price": [1]}, "'price' and 'Price' are one column"),
        ({"price": None}, "'price' is missing"),
    ],
)
def test_a_bad_request_is_named_and_spares_its_neighbours(scorer, expected, change, message):
    bad = {name: own for name, own in (part(slice(2)) | change).items() if own is not None}
    with pytest.raises(BadRequest, match=message):
        good = scorer.admit(part(slice(3)))
        first, refused, last = scorer.score_batch([good, scorer.admit(bad), good])
        np.testing.assert_allclose([both(first), both(last)], [expected[:3]] * 2, atol=1e-6)
        raise refused


def test_the_limits_hold_for_shared_values_too(scorer):
    for change in (
        {"price": [1] * 61},
        {"tags": ["a|" * 20]},
        {"country": ["x" * 1000]},
        {"vector": [["1" * 1000, "2"]]},
    ):
        with pytest.raises(TooLarge):
            scorer.admit(
                {name: cells[:1] for name, cells in FEATURES.items()} | {"price": [1] * 60} | change
            )


def test_no_request_compiles_and_unseen_values_are_counted(scorer, caplog):
    def kernels():
        found = (own for own in gc.get_objects() if type(own) is numba.core.registry.CPUDispatcher)
        return sum(len(own.signatures) for own in found)

    before, counted = kernels(), scorer.counts()["country"]
    odd = {"country": ["Curaçao"], "user_id": ["2.6e+02"], "tags": ["a|" * 700]}
    with jax.log_compiles():
        scorer.score(part(slice(1)) | odd)
        assert np.subtract(scorer.counts()["country"], counted).tolist() == [1, 1]
        for rows in (1, 2, 9, 33, 60):
            scorer.score(part(slice(rows)))
    assert (kernels(), caplog.text) == (before, "")


@pytest.mark.parametrize(("name", "devices", "tolerance"), [("export", 3, 1e-6), ("int8", 4, 1e-3)])
@pytest.mark.parametrize("sharding", ["row_wise", "table_wise"])
def test_exports_under_each_sharding(
    folder, expected, monkeypatch, name, devices, tolerance, sharding
):
    allowed = tpurec.serving.tables.Constraint((sharding,), engines=("tensorcore",))
    monkeypatch.setattr("tpurec.serving.tables.ServedTables._ALLOWED", allowed)
    monkeypatch.setattr("tpurec.serving.tables.MAX_STACK_BYTES", 130)
    monkeypatch.setattr(
        "tpurec.serving.tables.even_blocks", lambda rows, _: [range(1), range(1, rows)]
    )
    with tpurec.use_devices(devices):
        scorer = tpurec.Scorer(folder / name, max_rows=8)
    found = both(scorer.score(part(slice(8))))
    np.testing.assert_allclose(found, expected[:8], atol=tolerance)
    stacks = scorer._programs._held[1]
    assert {str(own.dtype) for own in stacks} == {"uint8" if name == "int8" else "float32"}


@pytest.mark.lowered
@pytest.mark.parametrize("name", ["run", "int8"])
def test_it_lowers_for_tpu(folder, name):
    saved, mesh = (
        open_saved(folder / name, False),
        make_mesh(tpurec.describe_tpu("v5e-4", lower_only=True)),
    )
    encoding = Encoding.from_json(saved.config["encoding"])
    programs = Programs(saved, encoding, mesh, Size(64, 1024), "medium")
    assert "reduce_scatter" in programs.lower(programs.sizes[-1]).as_text()


def test_a_damaged_model_is_named(folder, tmp_path):
    def cut(path):
        path.write_bytes(path.read_bytes()[:-3])

    def poison(path):
        save_file(
            {
                key: own.fill_(torch.nan) if "t_shop" in key else own
                for key, own in load_file(path).items()
            },
            path.with_name("new"),
        )
        path.with_name("new").replace(path)

    def forget(path):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"encoding": {}}))

    def mix(path):
        config = json.loads(path.read_text())
        config["encoding"]["vocabularies"].reverse()
        path.write_text(json.dumps(config))

    for n, (name, file, damage) in enumerate(
        [
            ("run", "checkpoints/*/*/model*t_shop*/c/0/0", cut),
            ("export", "model.safetensors", cut),
            ("export", "model.safetensors", poison),
            ("export", "config.json", forget),
            ("export", "config.json", mix),
            ("export", "config.json", Path.unlink),
        ]
    ):
        own = shutil.copytree(folder / name, tmp_path / f"copy{n}")
        damage(max(own.glob(file)))
        with pytest.raises(ValueError, match=f"copy{n}"):
            tpurec.Scorer(own, max_rows=8)


def test_a_models_own_code_is_imported_only_if_trusted(cli, tmp_path, quick_xla):
    log = {"clicked": [0, 1] * 10, "price": [n / 3 for n in range(20)]}
    write_csv(tmp_path / "a.csv", log)
    cli("train", "--data", "a.csv", "--model", "logs:WithDropout", "--out", "run", "--devices", 1)
    cli("predict", "run", "--data", "a.csv", "-o", "p.csv")
    with pytest.raises(ValueError, match="give --trust-code"):
        tpurec.Scorer("run")
    found = tpurec.Scorer("run", trust_code=True, max_rows=8).score(part(slice(8), log))
    np.testing.assert_allclose(found["probability"], np.loadtxt("p.csv", skiprows=1)[:8], atol=1e-6)


OWN = """
import torch
from shift import SHIFT

class Model(torch.nn.Module):
    def __init__(self, tables, num_dense):
        super().__init__()
        self.tables, self.layer = tables, torch.nn.Linear(num_dense, 1)

    def forward(self, dense, sparse):
        pooled = self.tables(sparse).values().sum(1, keepdim=True)
        return self.layer(dense) + pooled + SHIFT + {more}
"""


def test_each_version_is_built_by_its_own_code(cli, tmp_path, quick_xla, monkeypatch, capsys):
    def write(folder, shift, more="0"):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "shift.py").write_text(f"SHIFT = {shift}")
        (tmp_path / folder / "served_ranker.py").write_text(OWN.format(more=more))

    def logit(folder):
        run["config"]["model"] = f"{tmp_path / folder}/served_ranker.py:Model"
        Path("run/run.json").write_text(json.dumps(run))
        found = tpurec.Scorer("run", trust_code=True, max_rows=8).score(part(slice(1), log))
        return torch.tensor(found["probability"]).logit().item()

    monkeypatch.setattr("sys.path", list(sys.path))
    log = {"clicked": [0, 1] * 10, "price": [n / 3 for n in range(20)], "tags": ["a|b", "c"] * 10}
    write_csv(tmp_path / "a.csv", log)
    write("a", 0)
    write("b", 1)
    cli(
        "train",
        "--data",
        "a.csv",
        "--model",
        "a/served_ranker.py:Model",
        "--out",
        "run",
        "--devices",
        1,
    )
    run = json.loads(Path("run/run.json").read_text())
    first = logit("a")
    assert logit("b") == pytest.approx(first + 1, abs=1e-4)
    write("a", -1.5)
    Path("run/result.json").unlink()
    assert logit("a") == pytest.approx(first - 1.5, abs=1e-4)
    assert "has not finished" in capsys.readouterr().err
    for more in ("dense.mean()", "pooled.mean(0)"):
        write("a", 0, more)
        with pytest.raises(ValueError, match="depends on the other rows of its batch"):
            logit("a")
    with pytest.raises(ValueError, match="another module is named json"):
        Path("json.py").touch()
        build_network(run["config"] | {"model": "json.py:loads"}, None)
