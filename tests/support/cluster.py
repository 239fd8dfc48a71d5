"""Real processes on loopback, with the environment that torchrun would give them."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch.distributed as dist


class Cluster:
    """Starts `python *arguments` in each process. Use it in a `with` block, which kills them.

    A pod has fixed ports, so it is for the tests in tests/isolated alone.
    """

    def __init__(self, *arguments, processes=2, devices=2, as_pod=False, env=()):
        common = _environment({"JAX_NUM_CPU_DEVICES": str(devices), **dict(env)})
        if not as_pod:  # the store is served from here, as by torchrun
            listener = socket.create_server(("127.0.0.1", 0))
            port = listener.getsockname()[1]
            self._store = dist.TCPStore(
                "127.0.0.1",
                port,
                None,
                True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
            common |= {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}

        def identity(rank):
            if as_pod:
                hosts = ",".join(["127.0.0.1"] * processes)
                return {"TPU_WORKER_HOSTNAMES": hosts, "TPU_WORKER_ID": str(rank)}
            ranks = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(processes)}
            return ranks | {"MASTER_ADDR": "127.0.0.1"}

        self._logs = [[tempfile.TemporaryFile("w+") for _ in "oe"] for _ in range(processes)]  # noqa: SIM115
        self.processes = [
            subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=common | identity(rank),
                stdout=out,
                stderr=errors,
            )
            for rank, (out, errors) in enumerate(self._logs)
        ]

    def wait(self, timeout=400):
        """A `CompletedProcess` for each rank. One that hangs is aborted, and shows where."""
        results, deadline = [], time.monotonic() + timeout
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in self.processes:
                process.wait(deadline - time.monotonic())
        for process in self.processes:
            process.send_signal(signal.SIGABRT)
        for process, logs in zip(self.processes, self._logs, strict=True):
            code = process.wait()
            texts = [(log.seek(0), log.read())[1] for log in logs]
            results.append(subprocess.CompletedProcess(process.args, code, *texts))
        return results

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes:
            process.kill()
            process.wait()


# Brings the loopback device up (SIOCSIFFLAGS), then becomes the command.
_WITH_LOOPBACK = """import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"""


def run_isolated(*arguments, env=(), timeout=400):
    """Run `python *arguments` with no network but a loopback of its own, and return its output.

    Ray and Google's clients ask cloud metadata servers, and torchrun listens on every interface.
    """
    # With process ids of its own too, so that nothing that it starts outlives it.
    unshare = ["unshare", "-rnp", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs a network namespace of its own, from `unshare`")
    command = [*unshare, sys.executable, "-c", _WITH_LOOPBACK, *map(str, arguments)]
    done = subprocess.run(
        command, env=_environment(env), capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stdout[-12000:] + done.stderr[-6000:]
    return done.stdout


def _environment(given):
    paths = os.pathsep.join(
        filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    )
    quiet = {"OMP_NUM_THREADS": "1", "PYTHONFAULTHANDLER": "1"}
    return os.environ | quiet | {"PYTHONPATH": paths} | dict(given)


def run_cluster(*arguments, **options):
    """Run a program that must succeed in all processes, and return what each printed."""
    with Cluster(*arguments, **options) as cluster:
        results = cluster.wait()
    errors = "\n".join(result.stderr[-4000:] for result in results)
    assert not any(result.returncode for result in results), errors
    return [result.stdout for result in results]
