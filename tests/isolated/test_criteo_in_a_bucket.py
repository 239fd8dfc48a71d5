"""Two hosts of a pod train on real clicks in a bucket, lose one, and resume."""

import csv
import io
import json
import signal
import time

import pytest
import torch
from cluster import Cluster, run_cluster
from torchmetrics.functional.classification import binary_auroc


def test_a_pod_is_killed_resumes_and_predicts(cloud, shared_data):
    lines = (shared_data / "criteo" / "criteo.tsv").read_bytes().splitlines(keepends=True)
    for day, start in enumerate(range(0, len(lines), 10_000)):
        cloud.put({f"bkt/logs/day={day}/part.tsv": b"".join(lines[start : start + 10_000])})
    command = ["-m", "tpurec", "train", "--data", "gs://bkt/logs", "--out", "gs://bkt/run"]
    command += ["--checkpoint-every", 100, "--json"]

    with Cluster(*command, devices=1, as_pod=True) as cluster:
        # In the middle of the second save, when the first is whole.
        while not cloud.names("bkt/run/checkpoints/step-00000200"):
            assert cluster.processes[0].poll() is None, cluster.wait()[0].stderr
            time.sleep(0.002)
        cluster.processes[1].kill()
        survivor, killed = cluster.wait()
    assert (survivor.returncode, killed.returncode) == (1, -signal.SIGKILL)
    assert "lost another process" in survivor.stderr

    with Cluster(*command, "--resume", devices=1, as_pod=True) as cluster:
        first, second = cluster.wait()
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.stderr
    assert "Resuming after step 100" in first.stderr
    result = json.loads(first.stdout)
    assert result["train_rows"] + result["test_rows"] == len(lines)
    assert result["auc"] >= 0.76

    held_out = lines[-result["test_rows"] :]
    cloud.put({"bkt/new.tsv": b"".join(held_out)})
    command = ["predict", "gs://bkt/run", "--data", "gs://bkt/new.tsv", "-o", "gs://bkt/p.csv"]
    run_cluster("-m", "tpurec", *command, devices=1)
    _, *rows = csv.reader(io.StringIO(cloud.get("bkt/p.csv").decode()))
    labels = torch.tensor([int(line[:1]) for line in held_out])
    auc = binary_auroc(torch.tensor([float(own) for (own,) in rows]), labels)
    assert auc.item() == pytest.approx(result["auc"], abs=1e-4)
