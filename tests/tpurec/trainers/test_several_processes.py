"""Under a trainer's DDP, training is right or refused, with `tpurec.init` and without."""

from pathlib import Path

import pytest
from cluster import Cluster


@pytest.mark.slow
@pytest.mark.parametrize("shares_tables", ["0", "1"])
def test_a_trainer_with_two_processes(shares_tables):
    script = Path(__file__).with_name("in_two_processes.py")
    with Cluster(script, devices=1, env={"SHARES_TABLES": shares_tables}) as cluster:
        for result in cluster.wait(200):
            assert result.returncode == 0, result.stderr[-4000:]
