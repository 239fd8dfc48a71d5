"""Run by the four hosts of a pod, of one device each. TorchRec gets the global batch."""

import contextlib
import copy
import os
import signal
import socket
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
import torchrec
from parity import ADAPTIVE
from torchrec.datasets.utils import Batch
from twins import (
    assert_close,
    assert_same_weights,
    dlrm,
    dlrm_batch,
    eager_step,
    fuse,
    joined_bags,
    tables_of,
)

import tpurec
from tpurec.embeddings.diagnostics import selftest
from tpurec.embeddings.runtime import processes
from tpurec.training.inputs.files.datasets import open_dataset
from tpurec.training.job import JobSettings, run_job

CASES = []


def case(function):
    CASES.append(function)
    return function


@case
def only_the_address_given_is_bound_and_strays_are_dropped():
    listeners = [own.laddr for own in psutil.Process().net_connections() if own.status == "LISTEN"]
    assert len(listeners) >= 3
    assert {own.ip.removeprefix("::ffff:") for own in listeners} == {"127.0.0.1"}
    for _, port in listeners:
        SILENT.append(socket.create_connection(("127.0.0.1", port)))
        for junk in (b"123456789", b"GET / HTTP/1.1\r\n\r\n", os.urandom(4096)):
            with socket.create_connection(("127.0.0.1", port)) as stray:
                stray.sendall(junk)
    dist.barrier()


SILENT = []


@case
def messages_of_any_length_arrive_in_order_with_no_pickle():
    def of(rank):
        return [None, "é" * 9, np.arange(100_000), {("a", 1): torch.ones(3000).bfloat16()}][rank]

    with mock.patch("pickle.loads", None), mock.patch("pickle.dumps", None):
        none, text, array, tensors = processes.gather("test", of(processes.rank()))
    assert (none, text, array.tolist()) == (None, of(1), of(2).tolist())
    assert_close(tensors, of(3))
    with pytest.raises(TypeError, match="A function cannot be sent"):
        processes.gather("test", of if processes.rank() == 2 else None)


@contextlib.contextmanager
def counting():
    """Gives a function that notes the exchanges and the bytes that this host has sent so far."""
    channel, counts = processes.channel(), []
    yield lambda: counts.append((channel.exchanges, channel.sent_bytes))
    steady = np.diff(counts, axis=0)[2:-1]  # after the first steps, which compile
    assert len(steady) >= 3
    assert {tuple(own) for own in steady.tolist()} == {(1, 32 if processes.rank() else 32 * 3)}


@case
def a_step_is_torchrecs_and_costs_one_exchange():
    stock = dlrm(rows=(11, 40_000, 23))
    ours = tpurec.shard(copy.deepcopy(stock))
    fuse(torchrec.optim.RowWiseAdagrad, tables_of(stock), tables_of(ours), **ADAPTIVE)
    dense = [[p for n, p in m.named_parameters() if "embedding" not in n] for m in (stock, ours)]
    theirs, optimizer = (torch.optim.SGD(own, lr=0.1) for own in dense)
    rounds = [[dlrm_batch(3) for _ in range(4)] for _ in range(8)]
    step = tpurec.compile(ours, optimizer)

    def follow(rounds, note=lambda: None):
        mine = (shares[processes.rank()] for shares in rounds if len(shares) > processes.rank())
        for shares, (loss, _) in zip(rounds, step.run(mine), strict=True):
            note()
            dense, features, labels = zip(*(vars(own).values() for own in shares), strict=True)
            whole = Batch(torch.cat(dense), joined_bags(features), torch.cat(labels))
            assert_close(loss, eager_step(stock, theirs, whole)[0])

    with counting() as note:
        follow(rounds, note)

    # One host alone outgrows its buffers, and then one has no batch at all.
    lengths = torch.tensor([200] * 9)
    crowded = torchrec.KeyedJaggedTensor(list("abc"), torch.randint(11, (1800,)), lengths=lengths)
    rounds[0][2].sparse_features = crowded
    follow(rounds[:2])
    follow([rounds[3][:3]])
    assert_same_weights(tpurec.unshard(ours), stock, atol=1e-4)


@case
def the_job_needs_no_more_with_dropout_logs_and_a_signal_handler():
    settings = JobSettings("logs:WithDropout", data=(sys.argv[1],), batch_size=16, out=sys.argv[2])
    with counting() as note:

        def track(items, total, title):
            for item in items:
                if title == "Training":
                    note()
                yield item

        run_job(settings, track)


@case
def files_of_one_name_must_be_of_one_size():
    path = Path(sys.argv[2], str(processes.rank()), "a.csv")
    path.parent.mkdir()
    path.write_text("label,x\n" + "1,2\n" * (2 + (processes.rank() == 3)))
    with pytest.raises(ValueError, match="differ in name or size"):
        open_dataset([path])


@case
def selftest_compares_each_hosts_rows():
    subjects = selftest._subjects
    with (
        mock.patch.object(selftest, "_CHECKS", selftest._CHECKS[1:2]),
        mock.patch.object(selftest, "_subjects", lambda topology: subjects(topology)[3:4]),
    ):
        results = selftest.run_checks(lambda items, *_: items)
        assert [own.status for own in results] == ["ok", "ok"], results
        share = selftest.global_arrays.local_part
        with mock.patch.object(
            selftest.global_arrays, "local_part", lambda x: share(x) + (processes.rank() == 2)
        ):
            assert selftest.run_checks(lambda items, *_: items)[0].status == "FAILED"


@case
def the_hosts_check_a_tpus_calls_together():
    with mock.patch.dict(os.environ, TPUREC_EMULATE="v5e"), tpurec.use_devices(4):
        tables = tpurec.EmbeddingBagCollection(
            tables_of(dlrm(rows=(11, 40_000, 23))).embedding_bag_configs()
        )
        assert {own.backend for own in tables.store.layout().engines} <= {("pallas", True)}


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    # Two share a machine, so that gloo and shared memory serve side by side.
    with mock.patch("socket.gethostname", return_value="aabc"[int(os.environ["TPU_WORKER_ID"])]):
        tpurec.init()
    for function in CASES:
        torch.manual_seed(0)
        function()
        print("passed:", function.__name__, flush=True)
    if processes.rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    processes.gather("test", None)
