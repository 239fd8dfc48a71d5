"""How processes find each other, on pods and lone hosts that are imitated on loopback."""

import contextlib
import json
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cluster import Cluster
from logs import impressions, write_csv

import tpurec
from tpurec.cluster import hosts, network
from tpurec.embeddings.runtime import processes

FOUR_HOSTS = Path(__file__).with_name("four_hosts.py")


def test_four_hosts_work_together_until_one_is_killed(cloud, tmp_path):
    data, strays = write_csv(tmp_path / "a.csv", impressions()), []
    env = {"XDG_CACHE_HOME": str(tmp_path)}
    with Cluster(
        FOUR_HOSTS, data, tmp_path / "run", processes=4, devices=1, as_pod=True, env=env
    ) as pod:
        while len(strays) < 2 and pod.processes[0].poll() is None:  # while they join
            with contextlib.suppress(ConnectionRefusedError):
                strays.append(socket.create_connection(("127.0.0.1", 8476)))
            time.sleep(0.01)
        strays[0].sendall(b"123456789")
        results = pod.wait(timeout=900)
    errors = "\n".join(result.stderr[-3000:] for result in results)
    for result in results:
        assert result.stdout.count("passed:") == FOUR_HOSTS.read_text().count("@case"), errors
    assert [result.returncode for result in results] == [1, 1, -signal.SIGKILL, 1]
    assert errors.count("has lost another process") >= 3
    assert not cloud.requests("metadata")


COMMANDS = """
import sys, jax
from tpurec.cli import main
from tpurec.embeddings.diagnostics import calibrate, selftest

jax.config.update("jax_disable_most_optimizations", True)
subjects, selftest._CHECKS, calibrate.NUM_PLANS = selftest._subjects, selftest._CHECKS[:1], 1
selftest._subjects = lambda topology: subjects(topology)[-1:]
for command in (["selftest"], ["calibrate"], ["plan", sys.argv[1]]):
    sys.argv[1:] = [*command, "--json"]
    try:
        main.main()
    except SystemExit as stop:
        assert not stop.code, stop.code
"""


def test_selftest_calibrate_and_plan_join_the_hosts_and_report_once(tmp_path):
    tables = tmp_path / "tables.json"
    tables.write_text('[{"name": "t", "num_embeddings": 100, "embedding_dim": 8}]')
    env = {"TPUREC_CALIBRATION": str(tmp_path / "calibration.json"), "JAX_COORDINATOR_PORT": "8471"}
    with Cluster("-c", COMMANDS, tables, devices=1, env=env) as pod:
        first, second = pod.wait()
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.stderr
    report, fit, plan = map(json.loads, first.stdout.splitlines())
    assert report["passed"] and report["environment"]["processes"] == "2"
    assert (fit["plans"], plan["topology"]["num_devices"]) == (1, 2)
    assert plan["estimate"]["calibrated"]


@pytest.fixture
def tpu_vm():
    """A host with chips, as far as anything can see before JAX starts."""
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(hosts, "has_tpu", lambda: True),
        mock.patch.object(hosts, "may_use", lambda *platforms: True),
        mock.patch("jax._src.clusters.cloud_tpu_cluster.running_in_cloud_tpu_vm", True),
    ):
        del os.environ["TPU_SKIP_MDS_QUERY"]
        yield


def described():
    hosts.describe_pod(5)
    return [os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK")]


@pytest.mark.parametrize(
    "variables",
    [
        {"TPU_PROCESS_ADDRESSES": "local"},  # Kaggle
        {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"},
        {"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "1"},
        {"TPU_SKIP_MDS_QUERY": "1"},
    ],
)
def test_a_lone_host_asks_no_metadata_server(variables, tpu_vm, cloud):
    os.environ.update(variables)
    tpurec.init()
    assert (processes.count(), cloud.requests("metadata")) == (1, [])


def test_a_pod_is_found_from_its_variables_or_else_its_metadata(tpu_vm, cloud, tmp_path):
    endpoints = "a:1:127.0.0.1,b:2:127.0.0.2,c:3:127.0.0.3"
    attributes = {"agent-worker-number": "2", "worker-network-endpoints": endpoints, "tpu-env": ""}
    cloud.set(attributes=attributes)
    with mock.patch.dict(os.environ):
        assert described() == ["127.0.0.1", "8476", "3", "2"]
    assert cloud.requests("metadata")
    (tmp_path / "addresses").write_text("a:8471,b:8471\n")
    for variables in [
        {"TPU_WORKER_HOSTNAMES": "a,b"},
        {"TPU_PROCESS_ADDRESSES": "a:8471,b:8471"},
        {"TPU_PROCESS_ADDRESSES_PATH": str(tmp_path / "addresses")},
    ]:
        with mock.patch.dict(os.environ, variables):
            with pytest.raises(ValueError, match="TPU_WORKER_ID is not set"):
                described()
            os.environ.update(TPU_WORKER_ID="1", MASTER_PORT="8470")
            assert described() == ["a", "8470", "2", "1"]
    assert not cloud.requests("metadata")


def test_a_host_without_a_metadata_server_goes_on_alone(tpu_vm):
    os.environ["GCE_METADATA_IP"] = "127.0.0.1:1"
    with pytest.warns(UserWarning, match="taken to be alone"):
        assert described() == [None] * 4


def test_several_slices_are_refused(tpu_vm):
    os.environ.update(TPU_WORKER_HOSTNAMES="a,b", MEGASCALE_NUM_SLICES="2")
    with pytest.raises(NotImplementedError, match="spans 2 TPU slices"):
        tpurec.init()


def test_the_first_hosts_name_is_awaited(monkeypatch):
    answers = [socket.gaierror("unknown"), socket.gaierror("unknown"), "127.0.0.7"]
    monkeypatch.setattr(socket, "gethostbyname", mock.Mock(side_effect=answers))
    assert network.resolve("pod-0", timedelta(minutes=1)) == "127.0.0.7"
    monkeypatch.setattr(socket, "gethostbyname", mock.Mock(side_effect=answers))
    with pytest.raises(ConnectionError, match="'pod-0', has had no address"):
        network.resolve("pod-0", timedelta(0))


def test_a_host_that_waits_alone_says_what_for(tpu_vm, monkeypatch, capsys):
    monkeypatch.setattr(network, "PATIENCE_SECONDS", 0.1)
    os.environ.update(TPU_WORKER_HOSTNAMES="localhost,b", TPU_WORKER_ID="0", MASTER_PORT="8470")
    with pytest.raises(ConnectionError, match="--worker=all"):
        tpurec.init(timedelta(seconds=2))
    assert "Process 0 of 2 is waiting for the others at localhost:8470" in capsys.readouterr().err


def test_a_firewall_is_named_in_every_process(monkeypatch):
    store, connect = dist.HashStore(), socket.create_connection

    def blocked_for_one(*arguments):
        if threading.current_thread().name.endswith("_1"):
            raise TimeoutError
        return connect(*arguments)

    monkeypatch.setattr(socket, "create_connection", blocked_for_one)
    with ThreadPoolExecutor(3) as threads:
        probes = [threads.submit(network.probe_ports, store, n, 3, "127.0.0.1") for n in range(3)]
    for probe in probes:
        with pytest.raises(ConnectionError, match=r"Process 1 cannot reach .* must allow all TCP"):
            probe.result()


def test_a_restart_finds_none_of_the_keys_of_the_attempt_before():
    store = dist.HashStore()

    def join(rank):
        time.sleep(0.2 * (rank == 2))  # so that process 0 first sees its earlier request
        return network.unused_keys(store, rank, 3, timedelta(seconds=60))

    for attempt in ("first", "second"):
        with ThreadPoolExecutor(3) as threads:
            parts = list(threads.map(join, range(3)))
        assert not parts[2].check(["port"])
        parts[0].set("port", attempt)
        assert [part.get("port").decode() for part in parts] == [attempt] * 3


SHARING = """
import jax, tpurec
from tpurec.cluster import hosts

hosts.has_tpu, hosts.may_use = lambda: True, lambda *platforms: True
try:
    tpurec.init()
except ValueError as error:
    print(error)

# The same host with two GPUs, in a group that the program has made.
hosts.has_tpu, hosts._count_gpus = lambda: False, lambda: 2
tpurec.init()
print(jax.config.read("jax_cuda_visible_devices"))
"""


def test_processes_may_not_share_a_tpu_and_get_a_gpu_each():
    with Cluster("-c", SHARING, devices=1) as cluster:
        results = cluster.wait()
    for rank, result in enumerate(results):
        assert result.returncode == 0, result.stderr
        refusal, gpus = result.stdout.splitlines()
        assert "one process drives all of its chips" in refusal and gpus == str(rank)


def test_there_must_be_a_gpu_for_each_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert hosts.own_gpus(1, 3) is None  # JAX has no plugin for them
    monkeypatch.setattr(hosts, "_count_gpus", torch.cuda.device_count)
    assert (hosts.own_gpus(0, 1), hosts.own_gpus(1, 2)) == (None, [1])
    with pytest.raises(ValueError, match="--nproc-per-node 2"):
        hosts.own_gpus(0, 3)
