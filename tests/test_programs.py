"""The command line, the examples, the benchmarks and the docs' code, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*arguments, cwd=None):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False)


def succeed(*arguments):
    result = run(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_reading_benchmark_runs_without_torch_or_jax(tmp_path):
    code = (
        "import sys, pathlib, reading, tpurec.training.job\n"
        f"path = reading.write_rows(pathlib.Path({str(tmp_path / 'rows')!r}), 300)\n"
        "print(reading.with_tpurec(path), {'torch', 'jax'} & set(sys.modules))"
    )
    assert run("-c", code, cwd=ROOT / "benchmarks").stdout == "300 set()\n"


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
