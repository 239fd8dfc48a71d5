import json

import pytest
from twins import bags, numbered, plan_as, table

import tpurec
from tpurec.planners.spec.placements import SHARDINGS

# Only the fields that format 1 promises. Every later release must open it.
FORMAT_1 = {
    "format_version": 1,
    "topology": {"name": "cpu-2", "num_devices": 2, "hbm_bytes": 2**30},
    "tables": [
        {
            "name": "t",
            "num_embeddings": 8,
            "embedding_dim": 4,
            "engine": "tensorcore",
            "sharding": "grid_shard",
            "shards": [
                {"columns": [0, 3], "devices": [0, 2]},
                {"columns": [3, 4], "devices": [1, 2]},
            ],
        }
    ],
    "devices": [{"hbm_bytes": 0, "host_bytes": 0}] * 2,
    "estimate": {"step_ms": 0.0},
}


def test_a_plan_survives_its_file(tmp_path):
    plan = plan_as([table(name) for name in SHARDINGS], SHARDINGS)
    plan.save(tmp_path / "plan.json")
    assert tpurec.Plan.load(tmp_path / "plan.json") == plan
    saved = json.loads((tmp_path / "plan.json").read_text())
    assert saved.keys() >= FORMAT_1.keys()
    assert saved["tables"][0].keys() >= FORMAT_1["tables"][0].keys()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_written_plan_builds(tmp_path, encoding):
    (tmp_path / "plan.json").write_text(json.dumps(FORMAT_1), encoding)
    plan = tpurec.Plan.load(tmp_path / "plan.json")
    ours = tpurec.EmbeddingBagCollection([table(init_fn=numbered)], plan=plan)
    assert ours(bags(f=[[5]])).values().tolist() == [[5.0] * 4]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "Upgrade"),
        ('"engine"', '"motor"', "lacks the field 'engine'"),
        ("tensorcore", "abacus", "engine 'abacus'"),
        ("grid_shard", "column_wise", "has one device"),
        ("grid_shard", "row_wise", "takes one"),
        ("[3, 4]", "[2, 4]", r"\[0, 3\], \[3, 4\]"),
        ("[1, 2]", "[1, 3]", r"devices \[1, 3\]"),
        ('"num_embeddings": 8', '"num_embeddings": 0', "num_embeddings=0"),
        ('"num_devices": 2', '"num_devices": "2"', "not a valid plan"),
        ("}}", "", "not a valid plan"),
    ],
)
def test_a_damaged_plan_is_refused_by_name(tmp_path, old, new, message):
    (tmp_path / "plan.json").write_text(json.dumps(FORMAT_1).replace(old, new))
    with pytest.raises(ValueError, match=f"plan.json.*{message}"):
        tpurec.Plan.load(tmp_path / "plan.json")
