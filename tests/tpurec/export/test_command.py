"""`tpurec export` on a small run."""

import json
import os
import sys
from unittest import mock

import jax
import numpy as np
import pytest
import torch
import torchrec
from safetensors.torch import load_file
from torchrec.models.dlrm import DLRM
from twins import bags
from typer.testing import CliRunner

import tpurec
from tpurec.cli.main import app
from tpurec.training.inputs.columns.encodings import Encoding
from tpurec.training.runs import open_run

pytestmark = pytest.mark.usefixtures("quick_xla")

DENSE = torch.tensor([[0.5], [-1.0]])
FEATURES = bags(site=[[1], [2]], tags=[[1, 3], []])


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    rows = [f'{n % 2},{n / 7},s{n % 3},"[""a{n % 4}"", ""b""]"' for n in range(80)]
    (folder / "log.csv").write_text("\n".join(["label,price,site,tags", *rows]))
    flags = ["--data", folder / "log.csv", "--max-steps", 1, "--devices", 1]
    jax.config.update("jax_disable_most_optimizations", True)
    with mock.patch.dict(os.environ):  # which --devices changes
        command("train", *flags, "--out", folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def logits(run):
    return tpurec.unshard(open_run(run).model)(DENSE, FEATURES).detach()


def test_stock_torchrec_rebuilds_the_model_from_the_two_files(run, logits, tmp_path):
    assert command("export", run, "-o", tmp_path).stdout == ""
    config = json.loads((tmp_path / "config.json").read_text())
    tables = [
        torchrec.EmbeddingBagConfig(
            **one | {"pooling": torchrec.PoolingType(one["pooling"].upper())}
        )
        for one in config["tables"]
    ]
    stock = DLRM(
        torchrec.EmbeddingBagCollection(tables), config["num_dense"], **config["arguments"]
    )
    stock.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(stock(DENSE, FEATURES), logits)
    with pytest.raises(FileExistsError, match="--overwrite"):
        command("export", run, "-o", tmp_path)


def test_from_pretrained_rebuilds_it_with_its_encoding(run, logits, tmp_path):
    command("export", run, "-o", tmp_path, "--quantize", "int8")
    model = tpurec.from_pretrained(tmp_path)
    assert not model.training
    assert Encoding.from_json(model.config["encoding"]).features == ["site", "tags"]
    torch.testing.assert_close(model(DENSE, FEATURES), logits, rtol=0, atol=1e-3)


def test_code_that_a_config_names_is_imported_only_if_trusted(run, tmp_path, monkeypatch):
    command("export", run, "-o", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model": "exported_net:build"}))
    (tmp_path / "exported_net.py").write_text(
        "from torchrec.models.dlrm import DLRM\n"
        f"def build(tables, dense): return DLRM(tables, dense, **{config['arguments']})"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=r"exported_net:build.*trust_code=True"):
        tpurec.from_pretrained(tmp_path)
    assert "exported_net" not in sys.modules
    assert type(tpurec.from_pretrained(tmp_path, trust_code=True)) is DLRM


def test_the_litert_file_gives_probabilities_and_holds_the_config(run, logits, tmp_path):
    litert = pytest.importorskip("ai_edge_litert.interpreter", reason="needs the litert extra")
    path = tmp_path / "model.tflite"
    assert command("export", run, "-o", path, "--batch-size", 2, "--bag-size", 3).stdout == ""
    results = litert.Interpreter(str(path)).get_signature_runner()(
        dense_features=DENSE.numpy(),
        site=np.int32([[1], [2]]),
        tags=np.int32([[1, 3, -1], [-1, -1, -1]]),
    )
    np.testing.assert_allclose(results["probability"], logits.sigmoid()[:, 0], atol=1e-6)
    assert json.dumps(open_run(run).config).encode() in path.read_bytes()


def test_bad_flags_are_named(run, tmp_path):
    for flags, message in [
        ([tmp_path, "-o", tmp_path / "out"], "has no run.json"),
        ([run, "-o", tmp_path, "--bag-size", 2], "for --format litert"),
        ([run, "-o", tmp_path, "--format", "litert"], "is a folder"),
        ([run, "-o", run, "--overwrite"], "the run's own folder"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            command("export", *flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("platforms", ["", "tpu,cpu"])
def test_an_export_keeps_off_a_pod_s_chips(platforms, run, tmp_path, monkeypatch, large_tables):
    """There it would wait for all the other hosts."""
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    monkeypatch.setattr("tpurec.cluster.init", lambda: pytest.fail("It would join the pod."))
    command("export", run, "-o", tmp_path / "model")
    assert os.environ["JAX_PLATFORMS"] == "cpu"
    monkeypatch.setattr("tpurec.embeddings.runtime.mesh.host_memory_bytes", lambda: 64)
    with pytest.raises(ValueError, match=r"this host's memory.* JAX_PLATFORMS=tpu"):
        command("export", run, "-o", tmp_path / "other")


def test_an_unknown_task_is_named_and_not_taken_for_the_users_code(run, tmp_path):
    command("export", run, "-o", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"task": "rerank", "model": "new"}))
    for load in (tpurec.from_pretrained, tpurec.Scorer):
        with pytest.raises(ValueError, match=r"task is 'rerank'.*upgrade tpurec"):
            load(tmp_path)
