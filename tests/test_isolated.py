"""Runs each file of tests/isolated in a network namespace that has only loopback."""

from pathlib import Path

import pytest
from cluster import run_isolated

FILES = sorted(Path(__file__).with_name("isolated").glob("test_*.py"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
@pytest.mark.slow
def test_in_isolation(file, request, tmp_path):
    if "criteo" in file.name:
        request.getfixturevalue("shared_data")
    flags = ["-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
    env = {"TPUREC_TESTS_ISOLATED": "1"}
    printed = run_isolated(
        "-m", "pytest", file, *flags, "--basetemp", tmp_path, env=env, timeout=1200
    )
    assert " passed" in printed and "skipped" not in printed
