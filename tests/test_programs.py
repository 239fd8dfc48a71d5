"""The command line, the examples, the benchmarks and the docs' code, run as a user runs them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from twins import plan_as, table

ROOT = Path(__file__).parents[1]


def run(*arguments, cwd=None):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False)


def succeed(*arguments):
    result = run(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def train(*flags):
    return json.loads(succeed("-m", "tpurec", "train", "--json", *flags))


def test_criteo_reaches_torchrecs_auc(shared_data):
    result = train("--data", shared_data / "criteo" / "criteo.tsv", "--devices", 2)
    assert (result["train_rows"], result["test_rows"], result["devices"]) == (33_625, 8_407, 2)
    assert result["auc"] >= 0.76
    assert result["normalized_entropy"] < 0.87


def test_the_built_in_signal_is_learned():
    result = train("--model", "dcn", "--max-steps", 150, "--batch-size", 100, "--devices", 1)
    assert result["steps"] == 150
    assert result["auc"] > 0.75


def test_several_files_a_test_file_and_a_plan(tmp_path):
    for name, rows in {"a": 6, "b": 4, "test": 3}.items():
        lines = ("\t".join([str(row % 2), *[str(row)] * 13, *["ff"] * 26]) for row in range(rows))
        (tmp_path / name).write_text("\n".join(lines))
    configs = [table(f"t_cat_{column}", rows=2, width=16) for column in range(26)]
    plan_as(configs, "data_parallel").save(tmp_path / "plan.json")
    result = train(
        *("--data", tmp_path / "a", tmp_path / "b", "--test", tmp_path / "test"),
        *("--plan", tmp_path / "plan.json", "--devices", 2, "--epochs", 2),
    )
    assert (result["train_rows"], result["test_rows"], result["steps"]) == (10, 3, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "missing.tsv"], "Cannot read missing.tsv"),
        (["--data", "."], "Is a directory"),
        (["--test", "missing.tsv"], "Cannot read missing.tsv"),
        (["--plan", "missing.json"], "missing.json"),
        (["--test-fraction", "1"], "between 0 and 1"),
        (["--test", "a", "--test-fraction", "0.1"], "not both"),
        (["--batch-size", "0"], "batch-size"),
        (["clicks.tsv"], "--data"),
    ],
)
def test_bad_flags_give_a_message_and_no_traceback(flags, message, tmp_path):
    result = run("-m", "tpurec", "train", "--json", *flags, cwd=tmp_path)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout == ""


def test_help_and_plans_load_neither_torch_nor_jax():
    code = "import sys, tpurec.cli.main; tpurec.Plan; print({'torch', 'jax'} & set(sys.modules))"
    assert succeed("-c", code).strip() == "set()"


def test_the_example_learns():
    output = succeed(ROOT / "examples" / "one_import.py")
    eager, compiled = map(float, re.findall(r"steps: ([\d.]+)", output))
    assert compiled < 0.05 < eager


def test_the_speed_benchmark_runs():
    tiny = ["--rows", 100, "--tables", 2, "--batch-size", 8, "--steps", 1]
    assert succeed(ROOT / "benchmarks" / "speed.py", *tiny).count("x the faster peer") == 2


@pytest.mark.parametrize("page", sorted((ROOT / "docs").glob("*.md")), ids=lambda path: path.name)
def test_the_docs_links_and_code_work(page, tmp_path, monkeypatch):
    text = page.read_text()
    for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / target).exists()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TPUREC_EMULATE", "1")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
