"""`tpurec plan` and `tpurec size`."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import stablehlo
from checkpointed import files_limited_to

import tpurec
from tpurec.cli.main import main

TABLES = [
    {"name": "user", "num_embeddings": 40_000_000, "embedding_dim": 128},
    {"name": "item", "num_embeddings": 5000, "embedding_dim": 16}
    | {"feature_names": ["seen", "bought"], "pooling_factors": [30, 2.5]},
]
HEADER = "name,num_embeddings,embedding_dim,feature_names,pooling_factors\n"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that has tables.json. Gives stdout, or raises the message."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tables.json").write_text(json.dumps({"tables": TABLES}))

    def run(*arguments, **files):
        for name, text in files.items():
            (tmp_path / name.replace("_", ".")).write_bytes(text.encode())
        monkeypatch.setattr(sys, "argv", ["tpurec", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        if stop.value.code:
            raise ValueError(stop.value.code)
        return capsys.readouterr().out

    return run


def plan_json(cli, source="tables.json", *flags, **files):
    return json.loads(cli("plan", source, "--topology", "v6e-4", "--json", *flags, **files))


def test_the_plan_is_printed_saved_and_drawn(cli, tmp_path):
    flags = ["--topology", "v5p-32", "--batch-size", 4096, "--optimizer", "adam"]
    text = cli("plan", "tables.json", *flags, "-o", "plan.json", "--html", "plan.html")
    plan = tpurec.Plan.load("plan.json")
    assert text == f"{plan}\n"
    assert (plan.batch_size, plan.tables[0].engine) == (4096, "sparsecore")
    assert plan.memory.optimizer_state == 2 * plan.memory.weights
    for expected in ("user   The next best", "0-15 ", "above a lower bound", "not calibrated"):
        assert expected in text
    page = (tmp_path / "plan.html").read_text()
    assert "sparsecore" in page
    assert not any(word in page for word in ("<script", "<link", "http", "url("))


@pytest.mark.parametrize("flag", ["--output", "--html"])
def test_a_failed_write_leaves_the_earlier_file(cli, tmp_path, flag):
    with pytest.raises(ValueError, match="Cannot write old"), files_limited_to(100):
        plan_json(cli, "tables.json", flag, "old", old="earlier")
    assert (tmp_path / "old").read_text() == "earlier"
    assert {entry.name for entry in tmp_path.iterdir()} == {"old", "tables.json"}


def test_a_link_is_written_through(cli, tmp_path):
    (tmp_path / "link").symlink_to("plan.json")
    assert plan_json(cli, "tables.json", "-o", "link") == json.loads(
        (tmp_path / "plan.json").read_text()
    )


def test_names_stay_text(cli, tmp_path):
    tables = json.dumps([TABLES[0] | {"name": "<img src=x>\x1b[2J"}])
    text = cli("plan", "t.json", "--topology", "v6e-4", "--html", "p.html", t_json=tables)
    assert "\x1b" not in text
    assert "<img" not in (tmp_path / "p.html").read_text()


SAME_TABLES = {
    "plain csv": ("t_csv", HEADER + "user,40000000,128,,\nitem,5000,16,seen bought,30 2.5\n"),
    "spreadsheet": (
        "t_csv",
        "\ufeffTables;;;;\r\n\r\nName;Num Embeddings;EMBEDDING_DIM;Feature names;Pooling factors"
        '\r\nuser;40.000.000;128.0\r\n;;;;\r\nitem;"5,000";16;"seen, bought";[30, 2.5]\r\n',
    ),
    "colons": (
        "t_dat",
        (HEADER + "user,40000000,128,,\nitem,5000,16,seen bought,30 2.5\n").replace(",", "::"),
    ),
    "aliases": (
        "t_yaml",
        "- &user {name: user, num_embeddings: 040000000, embedding_dim: 0x80, skew: ~}\n"
        "- {<<: *user, name: item, num_embeddings: 5000, embedding_dim: 16, pooled: on,\n"
        "   feature_names: [seen, bought], pooling_factors: [30, 2.5]}\n",
    ),
    "yaml": (
        "t_yaml",
        "- {name: user, num_embeddings: 4e7, embedding_dim: 128, pooling: sum}\n"
        "- name: item\n  num_embeddings: 5_000\n  embedding_dim: 16\n  data_type: FP32\n"
        "  feature_names: [seen, bought]\n  pooling_factors: [30, 2.5]\n",
    ),
}


@pytest.mark.parametrize("form", SAME_TABLES)
def test_every_form_of_a_table_list_gives_the_same_plan(cli, form):
    name, text = SAME_TABLES[form]
    assert plan_json(cli, name.replace("_", "."), **{name: text}) == plan_json(cli)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "a,7.000,8", "line 2.*ambiguous"),
        (HEADER + "a,7,8.5", "whole number"),
        (HEADER + "a,0,8", "num_embeddings=0"),
        (HEADER + 'a,7,8,f,"2,5"', "dot for decimals"),
        (HEADER.replace(",", ";") + "a;7;8;;2,5", "one number or two"),
        (HEADER + "a,7,8,f,-1", "pooling_factors"),
        (HEADER + "a,7,8,f,1,2", "6 cells"),
        (HEADER + "a,7,8\na,7,8", "2 tables named 'a'"),
        (HEADER + "a,7,8\nTotal,7,8", "line 3 may be a table or a sum"),
        (HEADER + "a,7", "embedding_dim is missing"),
        (
            "name,num_embeddings,embedding_dim,pooling_factor\na,7,8,9",
            "'pooling_factor' is unknown",
        ),
        ("rows,columns\n7,8", "lists no tables"),
    ],
)
def test_a_bad_table_list_is_refused_with_its_place(cli, text, message):
    with pytest.raises(ValueError, match=f"t.csv.*{message}"):
        plan_json(cli, "t.csv", t_csv=text)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--reserve", "40GiB"], "plan needs"),
        (["--reserve", "lots"], "--reserve is"),
        (["-o", "tables.json"], "overwrite"),
        (["--html", "nowhere/p.html"], "folder that exists"),
        (["--separator", ";"], "there is none"),
        (["--separator", '"'], "without a quote"),
        (["--sample", "/dev/zero"], "no line end"),
        (["--sample", "tables.json"], "no rows under a column named after a feature"),
    ],
)
def test_bad_flags(cli, flags, message):
    with pytest.raises(ValueError, match=message):
        plan_json(cli, "tables.json", *flags)


@pytest.mark.parametrize("name", ["no", "1.10", "2024-01-05", "1:30", "007"])
def test_yaml_scalars_stay_as_typed(cli, name):
    text = f"- {{name: {name}, num_embeddings: 0100, embedding_dim: 4}}"
    (table,) = plan_json(cli, "t.yaml", t_yaml=text)["tables"]
    assert (table["name"], table["num_embeddings"]) == (name, 100)


def test_aliases_and_endless_input_meet_a_limit(cli, tmp_path):
    nested = "".join(f"- &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9))
    for text in (f"- &a0 x\n{nested}", "&a [*a]"):
        with pytest.raises(ValueError, match=r"aliases written out .* 64 MiB"):
            plan_json(cli, "t.yaml", t_yaml=text)
    for name in ("z.json", "z.csv"):
        (tmp_path / name).symlink_to("/dev/zero")
        with pytest.raises(ValueError, match="larger than 64 MiB"):
            plan_json(cli, name)
    with pytest.raises(ValueError, match="larger than 256 MiB"):
        tpurec.Plan.load("z.json")


def test_an_error_shows_names_escaped(cli):
    with pytest.raises(ValueError, match=r"Error: \\x1b\[2J.csv lists no tables"):
        plan_json(cli, "\x1b[2J.csv", **{"\x1b[2J_csv": "a,b"})


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("seen\n1 2\n3 4\n", []),
        ("seen\n1|2\n3,4\n", []),
        ("user:token\tseen:token_seq\n1\t1 2\n2\t3 4\n", []),
        ("user~seen\n1~1 2\n2~3,4\n", ["--separator", "~"]),
    ],
)
def test_a_sample_in_other_dialects(cli, text, flags):
    plan = plan_json(cli, "tables.json", "--sample", "s.txt", *flags, s_txt=text)
    assert plan["tables"][1]["pooling_factors"] == [2, 2.5]


def test_constraints_in_the_list_and_a_custom_topology(cli):
    tables = json.dumps([TABLES[1] | {"sharding_types": ["column_wise"], "min_partition": 4}])
    files = {"t_json": tables, "box_yaml": "num_devices: 6\nhbm_bytes: 2 GiB"}
    plan = json.loads(cli("plan", "t.json", "--topology", "box.yaml", "--json", **files))
    assert (plan["topology"]["name"], plan["topology"]["hbm_bytes"]) == ("box", 2**31)
    assert len({tuple(shard["devices"]) for shard in plan["tables"][0]["shards"]}) == 4


def test_a_model_is_planned_without_allocating_it(cli):
    source = (
        "import torch, torchrec\n"
        "def build():\n"
        "    print('building')\n"
        "    config = torchrec.EmbeddingBagConfig(10**9, 16, name='t', feature_names=['f'])\n"
        "    tables = torchrec.EmbeddingBagCollection([config])\n"
        "    return torch.nn.Sequential(tables, torch.nn.Linear(1000, 1000, bias=False))\n"
    )
    plan = plan_json(cli, "ranker:build", ranker_py=source)
    assert plan["tables"][0]["num_embeddings"] == 10**9
    assert plan["estimate"]["memory"]["reserved"] == 16 * 10**6
    with pytest.raises(ValueError, match="no function 'make'"):
        plan_json(cli, "ranker.py:make")


RANKER = """
import torch
from torch import nn
class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.head = nn.Embedding(10**9, 16), nn.Linear(32, 1000, bias=False)
        self.users = nn.Embedding.from_pretrained(torch.zeros(10**8, 16), freeze=False)
        self.register_buffer("first", torch.tensor([1, 2, 3]))
    def forward(self, batch):
        history = self.items(batch["history"] + self.first).sum(1)
        return self.head(torch.cat([history, self.users(batch["user"])], 1)).relu().mean()
def build():
    return Ranker(), {"history": torch.randint(10**8, (2, 3)), "user": torch.ones(2).long()}
def wrong():
    return Ranker(), {}
"""


def test_a_model_with_an_example_batch_is_planned_with_its_tower(cli):
    flags = "--batch-size", 4096, "--dense-optimizer", "sgd", "--reserve", "1GiB"
    plan = plan_json(cli, "ranker.py:build", *flags, ranker_py=RANKER)
    estimate, memory = plan["estimate"], plan["estimate"]["tower"]["memory"]
    assert [own["pooling_factors"] for own in plan["tables"]] == [[3], [1]]
    assert (memory["gradients"], memory["optimizer_state"]) == (128_000, 0)
    assert memory["activations"] >= 4 * 1024 * 1000
    assert estimate["memory"]["reserved"] == sum(memory.values()) + 2**30
    slowest = max(estimate["host_ms"], estimate["step_ms"] + estimate["tower_ms"])
    assert estimate["samples_per_second"] == pytest.approx(4096e3 / slowest)
    assert "tower_ms" in json.loads(cli("size", "ranker.py:build", "--json"))["slices"][0]
    with pytest.raises(ValueError, match="cannot be captured with its example batch"):
        plan_json(cli, "ranker.py:wrong")
    with pytest.raises(ValueError, match="--dense-optimizer is for a tower"):
        plan_json(cli, "tables.json", "--dense-optimizer", "sgd")


def test_size_prices_larger_slices_too_and_marks_the_cheapest(cli):
    found = json.loads(cli("size", "tables.json", "--batch-size", 65_536, "--json"))
    every = found["slices"] + found["larger_slices"]
    assert len(every) == 4 * len(found["slices"]) == 20
    for own in every:
        hours = 1e9 / own["samples_per_second"] / 3600
        assert own["dollars_per_billion_samples"] == pytest.approx(hours * own["dollars_per_hour"])
    best = min(every, key=lambda own: own["dollars_per_billion_samples"])["topology"]
    assert [own["topology"] for own in every if own["cheapest"]] == [found["cheapest"]] == [best]
    lines = cli("size", "tables.json", "--batch-size", 65_536).splitlines()
    assert [line.split()[0] for line in lines if line.endswith("cheapest")] == [best]


def test_a_sample_gives_pooling_factors_and_skew(cli, tmp_path):
    random = np.random.default_rng(0)
    chances = np.arange(1, 5001) ** -1.2
    columns = {
        "Seen": random.choice(5000, (3000, 4), p=chances / chances.sum()).tolist(),
        "bought": [[0]] * 1500 + [[]] * 1500,
        "user": random.integers(4 * 10**7, size=3000).tolist(),
    }
    pq.write_table(pa.table(columns), tmp_path / "s.parquet")
    rows = [columns, *zip(*columns.values(), strict=True)]
    text = "\n".join("\t".join(map(str, row)) for row in rows)
    plan = plan_json(cli, "tables.json", "--sample", "s.parquet")
    assert plan == plan_json(cli, "tables.json", "--sample", "s.tsv", s_tsv=text)
    user, item = plan["tables"]
    assert (user["pooling_factors"], item["pooling_factors"]) == ([1], [4, 0.5])
    assert user["skew"] < 0.5
    assert item["skew"] == pytest.approx(1.2, abs=0.1)


def test_size_names_the_smallest_slice_of_each_generation(cli, shared_data):
    tables = shared_data / "tables" / "mlperf_dlrm_dcnv2.json"
    slices = json.loads(cli("size", tables, "--optimizer", "adagrad", "--json"))["slices"]
    prices = {own["topology"]: own["dollars_per_hour"] for own in slices}
    assert prices == {"v4-16": 25.76, "v5e-16": 19.2, "v5p-8": 16.8, "v6e-8": 21.6, "tpu7x-8": 48}


def test_planning_loads_neither_torch_nor_jax(cli):
    code = (
        "import sys, tpurec.cli.main as cli\n"
        "cli.app('plan tables.json --topology v5p-8 --html p'.split(), standalone_mode=False)\n"
        "cli.app('size tables.json'.split(), standalone_mode=False)\n"
        "print({'torch', 'jax'} & set(sys.modules))"
    )
    output = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert output.stdout.endswith("set()\n")


@pytest.mark.lowered
@pytest.mark.parametrize(
    ("name", "call"), [("v5p-32", stablehlo.UPDATE), ("v4-8", stablehlo.PALLAS)]
)
def test_the_plan_s_programs_are_lowered_without_libtpu(name, call, cli, tmp_path):
    plan = json.loads(cli("plan", "tables.json", "--topology", name, "--json", "--stablehlo", "a"))
    program = stablehlo.Program((tmp_path / "a").read_text())
    assert f"mhlo.num_partitions = {plan['topology']['num_devices']} " in program.text
    assert program.counts[call]
    assert sum(np.prod(own.shape) for own in program.donated) >= 40_000_000 * 128


def test_only_a_slice_is_lowered_for_and_no_input_is_overwritten(cli):
    files = {"mine_json": '{"num_devices": 2, "hbm_bytes": "64 GiB"}'}
    with pytest.raises(ValueError, match="--stablehlo lowers for a TPU slice"):
        cli("plan", "tables.json", "--topology", "mine.json", "--stablehlo", "a", **files)
    with pytest.raises(ValueError, match=r"tables\.json"):
        cli("plan", "tables.json", "--topology", "v4-8", "--stablehlo", "tables.json")
