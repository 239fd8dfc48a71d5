"""Two real processes of two devices, against one of four."""

import json
import signal

import pytest
from cluster import Cluster
from logs import impressions, write_csv

# Each process runs the command three times: to its end, to a SIGTERM that only process 1 gets, and
# on from there until process 1 is killed in the middle of a save.
PROGRAM = """
import os, signal, sys, jax
from tpurec.checkpoints import saving
from tpurec.cli import main, train

jax.config.update("jax_disable_most_optimizations", True)
folder, flags, is_second = sys.argv[1], sys.argv[2:], os.environ["RANK"] == "1"

def run(out, *more):
    sys.argv[1:] = [*flags, "--out", f"{folder}/{out}", *more]
    try:
        main.main()
    except SystemExit as stop:
        print(f"exit {stop.code}", flush=True)

def terminated(items, total, title):
    for done, item in enumerate(items, 1):
        if done == 2 and is_second:
            os.kill(os.getpid(), signal.SIGTERM)
        yield item

run("whole")
train.track, track = terminated, train.track
run("broken")
train.track = track
if is_second:
    saving.Writer.finish = lambda self: os.kill(os.getpid(), signal.SIGKILL)
run("broken", "--resume", "--checkpoint-every", "4")
"""


@pytest.mark.slow
def test_two_processes_match_one_and_stop_together(cli, tmp_path, quick_xla):
    """The last batch of an epoch has 3 rows, and 5 rows are tested, 4 to a batch."""
    log = impressions(24)
    for part, rows in enumerate([slice(3), slice(3, 10), slice(10, 24)]):
        write_csv(tmp_path / f"{part}.csv", {name: own[rows] for name, own in log.items()})
    flags = ["train", "--json", "--data", tmp_path / "*.csv", "--batch-size", 4, "--epochs", 2]
    flags += ["--model", "logs:WithDropout", "--min-count", 3]
    with Cluster("-c", PROGRAM, tmp_path, *flags, "--devices", 2) as cluster:
        expected = cli(*flags, "--devices", 4)
        first, second = cluster.wait()
    assert (first.returncode, second.returncode) == (1, -signal.SIGKILL), first.stderr
    result, *exits = first.stdout.splitlines()
    assert exits == second.stdout.splitlines() == ["exit 0", "exit 143"]
    assert "Stopped by SIGTERM after step 4" in first.stderr
    assert "Columns:" not in second.stderr
    assert first.stderr.count("has lost another process") == 1
    assert "Traceback" not in first.stderr

    resumed = cli(*flags, "--devices", 4, "--out", "broken", "--resume")
    assert "Resuming after step 4" in cli.stderr
    assert (expected["test_rows"], expected["devices"]) == (5, 4)
    del expected["samples_per_second"]
    for own in (json.loads(result), resumed):
        assert {name: own[name] for name in expected} == pytest.approx(expected, abs=1e-5)
