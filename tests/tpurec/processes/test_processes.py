import signal
from pathlib import Path

from cluster import Cluster

import tpurec
from tpurec.embeddings.runtime import processes

CASES = Path(__file__).with_name("cases.py")


def test_two_processes_match_torchrec_until_one_is_killed():
    """One test for all cases, since starting the processes is much of its time."""
    with Cluster(CASES, env={"TPUREC_EMULATE": "1"}) as cluster:
        survivor, killed = cluster.wait()
    errors = survivor.stderr[-4000:] + killed.stderr[-4000:]
    for result in (survivor, killed):
        assert result.stdout.count("passed:") == CASES.read_text().count("@case"), errors
    assert killed.returncode == -signal.SIGKILL
    assert survivor.returncode == 1
    assert "Process 0 has lost another process" in survivor.stderr


def test_init_does_nothing_in_a_lone_process():
    tpurec.init()
    assert processes.count() == 1
