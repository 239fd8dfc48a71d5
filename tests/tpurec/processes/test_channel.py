"""The channel between three threads that stand for processes, on one host or on several."""

import os
import resource
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch.distributed as dist

from tpurec.cluster.channel import GlooChannel
from tpurec.cluster.neighbours import meet_neighbours

RANKS, TIMEOUT = range(3), timedelta(seconds=120)


def in_all(function, ranks=RANKS):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(function, ranks))


@pytest.fixture
def join(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def join(hosts):
        store = dist.HashStore()
        channels = in_all(lambda rank: GlooChannel(store, rank, len(RANKS), TIMEOUT))
        in_all(lambda rank: channels[rank].link_neighbours(hosts))
        return channels

    return join


def block(source, target, size):
    return np.arange(size * ((source + 2 * target) % 3), dtype=np.float32) + 10 * source + target


def exchange(channel, rank, size):
    blocks = [block(rank, other, size) for other in RANKS]
    outbox = np.concatenate(blocks, out=channel.outbox(sum(map(len, blocks)), np.float32))
    sent = np.split(outbox, np.cumsum(list(map(len, blocks)))[:-1])
    return channel.all_to_all(sent, [np.zeros_like(block(other, rank, size)) for other in RANKS])


@pytest.mark.parametrize(
    ("hosts", "neighbours"),
    [("aaa", [{1, 2}, {0, 2}, {0, 1}]), ("aba", [{2}, set(), {0}]), ("abc", [set()] * 3)],
)
def test_arrays_and_messages_arrive_as_their_sizes_change(join, hosts, neighbours):
    files, channels = os.listdir("/dev/shm"), join(hosts)
    assert [set(channel.neighbours) for channel in channels] == neighbours

    def run(rank):
        channel, others = channels[rank], set(RANKS) - {rank}
        for size in (0, 3, 3, 100_000, 5, 300_000, 0, 7):
            received = exchange(channel, rank, size)
            assert channel.all_gather(b"same", 1 << rank) == ([b"same"] * 3, 7)
            # What a neighbour writes for the next exchange does not touch this one's.
            channel.outbox(3 * size, np.float32).fill(-1)
            assert channel.all_gather(bytes([rank]), 0)[0] == [b"\0", b"\1", b"\2"]
            for other in others:
                np.testing.assert_array_equal(received[other], block(other, rank, size))

    in_all(run)
    assert set(os.listdir("/dev/shm")) <= set(files)


def test_all_learn_that_a_neighbour_has_ended(join):
    channels = join("aaa")
    for neighbour in channels[1].neighbours.values():
        neighbour.hang_up()

    def run(rank):
        with pytest.raises(ConnectionError, match=f"Process {rank} has lost another process"):
            channels[rank].all_gather(b"", 0)

    in_all(run, [0, 2])


def test_a_process_that_has_lost_a_neighbour_tells_the_other_hosts(join):
    channels = join("aab")
    channels[1].neighbours[0].hang_up()
    channels[2].timeout = timedelta(seconds=10)

    def run(rank):
        with pytest.raises(ConnectionError) as caught:
            channels[rank].all_gather(b"", 0)
        assert "Timed out" not in str(caught.value)

    in_all(run, [0, 2])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_neither_exchanges_nor_hides_its_parents_death(join):
    channels, (reader, writer) = join("aaa"), os.pipe()
    if not (fork := os.fork()):
        try:
            channels[1].all_gather(b"", 0)
        except Exception as error:
            os.write(writer, str(error).encode())
            signal.pause()
        finally:
            os._exit(0)
    try:
        os.close(writer)
        assert os.read(reader, 200).startswith(b"A fork of process 1")
        channels[1].neighbours.clear()  # which closes the sockets, as its death would
        channels[0].timeout = timedelta(seconds=10)
        with pytest.raises(ConnectionError, match="It has ended"):
            channels[0].all_gather(b"", 0)
    finally:
        os.close(reader)
        os.kill(fork, signal.SIGKILL)
        os.waitpid(fork, 0)


def test_a_python_without_memfd_create_shares_memory_too(join, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert all(channel.neighbours for channel in join("aaa"))


def test_a_neighbour_that_does_not_answer_is_given_up(join):
    channel, *_silent = join("aaa")
    channel.timeout = timedelta(seconds=0.05)
    with pytest.raises(ConnectionError, match="does not answer"):
        exchange(channel, 0, 5)


def test_a_message_is_never_taken_for_an_array(join):
    channels = join("aaa")

    def run(rank):
        with pytest.raises(ConnectionError, match="has lost another process"):
            channels[rank].all_gather(b"", 0) if rank else exchange(channels[0], 0, 5)

    in_all(run)


def test_a_process_that_cannot_be_reached_is_no_neighbour():
    def gather(value):
        return [("\0tpurec in another container", "secret"), value]

    assert meet_neighbours(1, "aa", gather, TIMEOUT)[1] == {}


def test_callers_without_the_secret_get_no_memory():
    strays = [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(2)]

    def gather(value):
        for stray in strays if value else ():
            stray.connect(value[0])
        return [value, strays[0].send(b"guess 1")]

    assert meet_neighbours(0, "aa", gather, TIMEOUT)[1] == {}
    for stray in strays:
        stray.close()


def test_memory_that_cannot_be_had_is_an_error_before_its_use(join):
    channel, limits = join("aaa")[0], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        channel.outbox(100, np.float32).fill(1)
        with pytest.raises(OSError, match="Could not get 4,194,304 bytes"):
            channel.outbox(2**20, np.float32)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
