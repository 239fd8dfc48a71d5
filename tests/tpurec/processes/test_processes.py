import re
import signal
from pathlib import Path

import pytest
from cluster import Cluster

import tpurec
from tpurec.embeddings.runtime import processes

CASES = Path(__file__).with_name("cases.py")


@pytest.fixture(scope="module")
def results():
    """All cases run in one pair of processes, since starting those is much of the time."""
    with Cluster(CASES, env={"TPUREC_EMULATE": "1"}) as cluster:
        return cluster.wait()


@pytest.mark.slow
@pytest.mark.xdist_group("cases")
@pytest.mark.parametrize("name", re.findall(r"@case\ndef (\w+)", CASES.read_text()))
def test_in_two_processes(name, results):
    errors = "".join(result.stderr[-4000:] for result in results)
    assert all(f"passed: {name}\n" in result.stdout for result in results), errors


@pytest.mark.slow
@pytest.mark.xdist_group("cases")
def test_a_process_ends_when_another_is_killed(results):
    survivor, killed = results
    assert (survivor.returncode, killed.returncode) == (1, -signal.SIGKILL)
    assert "Process 0 has lost another process" in survivor.stderr


def test_init_does_nothing_in_a_lone_process():
    tpurec.init()
    assert processes.count() == 1
