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


READER = """
import json, sys, tpurec
from tpurec.training.inputs.files.datasets import open_dataset

tpurec.init()
for pattern in sys.argv[1:]:
    try:
        data = open_dataset([pattern])
        pieces = [piece() for piece in data.local_rows().pieces(["field_2"])]
        ids = [own for cells in pieces for own in cells["field_2"].to_pylist()]
        print(json.dumps([data.sources[0].names, ids]))
    except ValueError as error:
        print(json.dumps(str(error)))
"""


@pytest.mark.slow
def test_processes_learn_one_layout_from_their_own_libsvm_files(tmp_path):
    texts = ["1 0:1 10:1 20:1\n", "0 1:1 11:1 20:0.5\n", "1 2:1 12:1\n0 3:1 13:1\n"]
    for name, text in zip(["a1", "a2", "a3"], texts, strict=True):
        (tmp_path / name).write_text(text)
    (tmp_path / "b1").write_text(texts[2])
    (tmp_path / "b2").write_text(texts[2] + "1 x\n")
    with Cluster("-c", READER, *(tmp_path / own for own in ("a*", "a3", "b*"))) as cluster:
        results = cluster.wait()
    first, second = ([*map(json.loads, own.stdout.splitlines())] for own in results)
    names = ["label", "feature_20", "field_1", "field_2"]
    assert (first[0], second[0]) == ([names, [10, 11]], [names, [12, 13]])
    assert (first[1][1], second[1][1]) == ([12], [13])
    assert all("b2, line 3: expected libsvm's" in own[2] for own in (first, second))
