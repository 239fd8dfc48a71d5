"""Run as a program, this file starts two nodes of Ray, runs the example on them, and asks it."""

import json
import os
import re
import runpy
import shutil
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "ray_serving.py"
ADDRESS = "127.0.0.1:8000"
SONGS = ["100", "A", "007"]
ROWS = 200
COLUMNS = {
    "price": [str(n % 11) for n in range(ROWS)],
    "user": [f"u{n % 7}" for n in range(ROWS)],
}


@pytest.mark.slow
def test_a_replica_on_each_node_batches_refuses_and_swaps(cli, tmp_path, quick_xla):
    pytest.importorskip("ray.serve")
    from cluster import run_isolated
    from logs import write_csv

    labels = [int(n * n % 7 < 3) for n in range(ROWS)]
    data = write_csv(tmp_path / "clicks.csv", {"label": labels, **COLUMNS})
    cli("train", "--data", data, "--dense", "price", "--out", "next")
    cli("predict", "next", "--data", data, "-o", "scores.csv")
    shutil.copytree("next", "versions/1")
    with tempfile.TemporaryDirectory() as short:  # a socket's path has at most 107 bytes
        run_isolated(__file__, tmp_path / "versions", 2, env=environment(tmp_path, short))
    seen = json.loads((tmp_path / "seen.json").read_text())

    assert len(set(seen["nodes"])) == len(seen["nodes"]) == 2
    assert seen["inputs"] == list(COLUMNS)
    expected = np.loadtxt("scores.csv", skiprows=1)
    assert expected.std() > 1e-3
    assert {version for _, version, _ in seen["scores"]} == {"1", "2"}
    for row, _, score in seen["scores"]:
        assert score == pytest.approx(expected[row], abs=1e-5)
    assert seen["batch_requests_sum"] > seen["batch_requests_count"] > 0
    assert seen["bad"][0] == "400" and "'price'" in seen["bad"][1]
    assert seen["large"][0] == "413" and "body" in seen["large"][1]


@pytest.mark.slow
def test_a_replica_recommends_the_next_items(tmp_path, quick_xla):
    pytest.importorskip("ray.serve")
    import plays
    from cluster import run_isolated

    run = plays.trained(tmp_path, "sasrec")
    expected = plays.recommended(run, {"u": [(song, 0) for song in SONGS]}, 3)["u"][0]
    with tempfile.TemporaryDirectory() as short:
        run_isolated(__file__, run, 1, "next-item", env=environment(tmp_path, short))
    assert json.loads((tmp_path / "seen.json").read_text()) == expected


def environment(home, short):
    return {
        "HOME": str(home),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_NUM_CPU_DEVICES": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps it on 127.0.0.1
        "RAY_TMPDIR": short,
        "RAY_worker_niceness": "0",  # or the other tests would starve its workers
    }


def infer(columns):
    import tritonclient.http as triton

    inputs = [
        triton.InferInput(name, [len(own)], "BYTES").set_data_from_numpy(np.array(own, object))
        for name, own in columns.items()
    ]
    with triton.InferenceServerClient(ADDRESS) as client:
        return client.infer("model", inputs)


def score(row):
    reply = infer({name: own[row : row + 1] for name, own in COLUMNS.items()})
    return row, reply.get_response()["model_version"], reply.as_numpy("probability").item()


def refusal(columns):
    from tritonclient.utils import InferenceServerException

    with pytest.raises(InferenceServerException) as caught:
        infer(columns)
    return caught.value.status(), caught.value.message()


def get(path):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{ADDRESS}{path}"
    ) as reply:
        return reply.read().decode()


def ask(folder):
    [app] = serve.context._get_global_client().get_serve_details()["applications"].values()
    seen = {
        "nodes": [own["node_id"] for own in app["deployments"]["tpurec"]["replicas"]],
        "inputs": [own["name"] for own in json.loads(get("/v2/models/model"))["inputs"]],
        "bad": refusal({"price": ["cheap"], "user": ["u1"]}),
        "large": refusal({"price": ["1"], "user": ["u" * 2**24]}),
    }
    with ThreadPoolExecutor(32) as clients:
        seen["scores"] = list(clients.map(score, range(ROWS)))
        (folder / "next").rename(folder / "versions" / "2")
        while {version for _, version, _ in seen["scores"][-32:]} != {"2"}:
            seen["scores"] += clients.map(score, range(0, ROWS, 6))
            time.sleep(0.5)
    totals = re.findall(r"^tpurec_(batch_requests_\w+) (\S+)", get("/metrics"), re.MULTILINE)
    return seen | {name: float(value) for name, value in totals}


def next_items():
    return [item.decode() for item in infer({"song": SONGS, "k": ["3"]}).as_numpy("item")]


if __name__ == "__main__":
    import ray
    from ray import serve
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 2, "object_store_memory": 2**27}  # with room for both replicas
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    cluster.add_node(**node)
    ray.init(cluster.address)
    serve.start(proxy_location="HeadOnly")  # since the nodes share their ports
    example = threading.Thread(target=runpy.run_path, args=[str(EXAMPLE)], daemon=True)
    example.start()
    while [own.status for own in serve.status().applications.values()] != ["RUNNING"]:
        assert example.is_alive()
        time.sleep(0.2)
    folder = Path(sys.argv[1]).parent
    (folder / "seen.json").write_text(
        json.dumps(next_items() if "next-item" in sys.argv else ask(folder))
    )
    os._exit(0)  # which ends the namespace's other processes too
