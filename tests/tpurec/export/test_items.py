"""The export of a next-item run, and FAISS's search in it."""

import json

import faiss
import numpy as np
import plays
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import tpurec
from tpurec.export import items, tables

pytestmark = [pytest.mark.usefixtures("quick_xla"), pytest.mark.xdist_group("item_vectors")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return plays.trained(tmp_path_factory.mktemp("items"), "hstu")


def test_faiss_finds_what_recommend_does(run, cli):
    cli("export", run, "-o", "out")
    model, index = tpurec.from_pretrained("out"), faiss.read_index("out/model.items.faiss")
    ids = pq.read_table("out/model.items.parquet")["item"].to_pylist()
    assert sorted(ids) == sorted(plays.SONGS) and isinstance(index, faiss.IndexFlatIP)
    histories = plays.drawn(12, 20, 1)
    expected = plays.recommended(run, histories, 5)
    for user, history in histories.items():
        query, had = plays.query(model, ids, history)
        (scores,), (rows,) = index.search(query.numpy(), 5 + len(had))
        is_new = ~np.isin(rows, had)
        assert [ids[row] for row in rows[is_new][:5]] == expected[user][0]
        np.testing.assert_allclose(scores[is_new][:5], expected[user][1], atol=1e-5)


def test_both_files_get_the_table_in_blocks(run, cli, tmp_path, large_tables, monkeypatch):
    def noted(table, blocks_of=tables.blocks_of):
        for block in blocks_of(table):
            lengths.append(len(block))
            yield block

    lengths = []
    for module in (tables, items):
        monkeypatch.setattr(module, "blocks_of", noted)
    cli("export", run, "-o", "out", "--devices", 2)
    assert max(lengths) == 8 and sum(lengths) == 2 * len(plays.SONGS)
    own = faiss.IndexFlatIP(8)
    own.add(load_file("out/model.safetensors")["items.weight"].numpy())
    assert (tmp_path / "out/model.items.faiss").read_bytes() == faiss.serialize_index(own).tobytes()


def test_the_item_files_come_and_go_with_their_export(run, cli, tmp_path, monkeypatch):
    def contents():
        return {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}

    def cut_short(ids):
        yield b"PAR1"
        raise OSError("The disk is full.")

    tpurec.save_pretrained(torch.nn.Linear(2, 1), tmp_path / "out")
    (tmp_path / "out/items.parquet").write_text("the user's")
    before = contents()
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="disk is full"):
        patch.setattr(items, "as_parquet", cut_short)
        cli("export", run, "-o", "out", "--overwrite")
    assert contents() == before
    cli("export", run, "-o", "out", "--overwrite")
    assert contents().keys() - before.keys() == {"model.items.faiss", "model.items.parquet"}
    tpurec.save_pretrained(torch.nn.Linear(2, 1), tmp_path / "out", overwrite=True)
    assert contents().keys() == before.keys()


def test_a_damaged_config_is_named(run, cli, tmp_path):
    cli("export", run, "-o", "out")
    path = tmp_path / "out/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model": "other"}))
    with pytest.raises(ValueError, match=r"config\.json is damaged.*other"):
        tpurec.from_pretrained("out")


@pytest.mark.parametrize("flag", ["--quantize int8", "--format litert"])
def test_what_is_only_for_ranking_is_refused_by_name(run, cli, tmp_path, flag):
    with pytest.raises(SystemExit, match=f"next-item. {flag} is only for ranking"):
        cli("export", run, "-o", "out", *flag.split())
    assert not (tmp_path / "out").exists()
