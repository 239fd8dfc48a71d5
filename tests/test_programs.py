"""The command line and the benchmarks, run as a user runs them."""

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


@pytest.mark.slow
def test_the_speed_benchmark_runs():
    tiny = ["--rows", 100, "--tables", 2, "--batch-size", 8, "--steps", 1]
    assert succeed(ROOT / "benchmarks" / "speed.py", *tiny).count("x** |") == 3
