"""The example inside TorchTitan's trainer."""

import os
from pathlib import Path

import pytest
from cluster import run_isolated


@pytest.mark.slow
def test_the_example_trains_as_stock_and_resumes_exactly(tmp_path):
    if not (folder := os.environ.get("TORCHTITAN_PATH")):
        pytest.skip("needs TorchTitan 0.3.0 in $TORCHTITAN_PATH, as docs/trainers.md installs it")
    paths = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 1, "--master-addr", "127.0.0.1"]
    script = Path(__file__).with_name("in_torchtitan.py")
    env = {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "WANDB_MODE": "disabled"}
    assert "passed" in run_isolated(*torchrun, script, tmp_path, env=env)
