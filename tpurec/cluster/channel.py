"""Carries what the hosts tell each other, on a gloo group of its own.

Between the processes of one host, digests and arrays bypass gloo (`neighbours`).

In a steady step all say the same. So each first sends process 0 a digest, and hears back whether
all were equal: two hops, and 64 bytes a host. Only messages that differ go to everyone.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tpurec.cluster.neighbours import Neighbour, Segment, meet_neighbours
from tpurec.compat.interrupts import uninterrupted
from tpurec.embeddings.kernels.cpu.threads import thread_scratch
from tpurec.embeddings.runtime import messages

MEETING_SECONDS = 30

_HEADS_TAG, _ARRAYS_TAG, _UNUSED_TAG = 0, 1, 2
_LONGEST_PADDED = 4096
"""Messages up to so many bytes are gathered at once. Each longer one is broadcast by itself."""


class GlooChannel:
    """A `processes.Channel` on a gloo group of its own.

    So the program may use or destroy torch's default process group as it likes.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._store, self._rank, self._size, self.timeout = store, rank, size, timeout
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.exchanges = self.sent_bytes = 0
        self._process_id = os.getpid()
        self.neighbours: dict[int, Neighbour] = {}
        self._segments: list[Segment] = []
        self._turn = 0
        """Segments take turns, since neighbours may still be reading the one that was sent last."""

    def link_neighbours(self, hosts: Sequence[str]) -> None:
        """All processes call this together, with the name of each one's host."""

        def gather(value: object) -> list[Any]:
            return list(map(messages.decode, self.all_gather(messages.encode(value), 0)[0]))

        if len(set(hosts)) < len(hosts):
            met = meet_neighbours(self._rank, hosts, gather, self.timeout)
            self._segments, self.neighbours = met

    def all_gather(self, message: bytes, notices: int) -> tuple[list[bytes], int]:
        """Every process's message, and the union of their notices."""
        self.exchanges += 1
        # After half an exchange, the next one would read this one's answer.
        with uninterrupted(), self._noticing_losses():
            digest = np.frombuffer(hashlib.sha256(message).digest(), np.int64, 2)
            head = np.array([notices, len(message), *digest], np.int64)
            notices, padded_size, are_equal, _ = self._compare(head).tolist()
            if are_equal:
                return [message] * self._size, notices
            return self._gather_unequal(message, padded_size), notices

    def _compare(self, head: np.ndarray) -> np.ndarray:
        """Gloo's own collectives would take a hop for each process, and wake a thread at each."""
        if self._rank:
            verdict = np.empty_like(head)
            self._swap_heads({0: head}, {0: verdict})
            return verdict
        heads, others = np.tile(head, (self._size, 1)), range(1, self._size)
        self._swap_heads({}, {other: heads[other] for other in others})
        sizes, are_equal = heads[:, 1], (heads[:, 1:] == head[1:]).all()
        padded_size = sizes[sizes <= _LONGEST_PADDED].max(initial=0)
        verdict = np.array([np.bitwise_or.reduce(heads[:, 0]), padded_size, are_equal, 0])
        self._swap_heads(dict.fromkeys(others, verdict), {})
        return verdict

    def _swap_heads(self, sent: dict[int, np.ndarray], received: dict[int, np.ndarray]) -> None:
        self.sent_bytes += sum(head.nbytes for head in sent.values())
        works = self._start_on_gloo(sent, received, _HEADS_TAG)
        for other in sent.keys() & self.neighbours:
            self.neighbours[other].tell(_HEADS_TAG, sent[other])
        for other in received.keys() & self.neighbours:
            received[other][:] = self.neighbours[other].hear(_HEADS_TAG, self.timeout)
        self._wait(*works)

    def _start_on_gloo(
        self, sent: dict[int, np.ndarray], received: dict[int, np.ndarray], tag: int
    ) -> list[dist.Work]:
        """For all but the neighbours."""
        return [
            move([torch.from_numpy(array)], other, tag)
            for move, arrays in ((self._group.recv, received), (self._group.send, sent))
            for other, array in arrays.items()
            if array.size and other not in self.neighbours
        ]

    def _gather_unequal(self, message: bytes, padded_size: int) -> list[bytes]:
        row = len(message).to_bytes(8, "little") + message[:padded_size].ljust(padded_size)
        sent = torch.frombuffer(bytearray(row), dtype=torch.uint8)
        everyone = torch.empty((self._size, len(sent)), dtype=torch.uint8, device="cpu")
        self._wait(self._group.allgather([list(everyone)], [sent]))
        self.sent_bytes += (self._size - 1) * max(len(sent), len(message))
        messages = []
        for rank, received in enumerate(everyone.numpy()):
            size, text = int.from_bytes(received[:8], "little"), received[8:]
            if size > padded_size:
                text = np.frombuffer(bytearray(message if rank == self._rank else size), np.uint8)
                self._wait(self._group.broadcast(torch.from_numpy(text), rank))
            messages.append(text[:size].tobytes())
        return messages

    def outbox(self, size: int, dtype: type) -> np.ndarray:
        """Memory for all that the next `all_to_all` sends."""
        if not self.neighbours:
            return thread_scratch(size, dtype, "outbox")
        return self._segments[self._turn].reserve(size * np.dtype(dtype).itemsize).view(dtype)

    def all_to_all(
        self, sent: Sequence[np.ndarray], rooms: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """As `processes.Channel` describes it. A neighbour's array is read where it lies."""
        others = [(self._rank + step) % self._size for step in range(1, self._size)]
        received, turn = list(rooms), self._turn
        with uninterrupted(), self._noticing_losses():
            self._turn = 1 - turn
            works = self._start_on_gloo(
                {n: sent[n] for n in others}, {n: rooms[n] for n in others}, _ARRAYS_TAG
            )
            for other, neighbour in self.neighbours.items():
                start = self._segments[turn].start_of(sent[other])
                neighbour.tell(_ARRAYS_TAG, (start, sent[other].nbytes))
            for other, neighbour in self.neighbours.items():
                theirs = neighbour.segments[turn].view(*neighbour.hear(_ARRAYS_TAG, self.timeout))
                received[other] = theirs.view(rooms[other].dtype).reshape(rooms[other].shape)
            self._wait(*works)
        return received

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sum a tensor on the CPU in place. The program's own group may have NCCL alone."""
        with self._noticing_losses():
            self._wait(self._group.allreduce([tensor]))

    def _wait(self, *works: dist.Work) -> None:
        for work in works:
            work.wait(self.timeout)

    @contextlib.contextmanager
    def _noticing_losses(self) -> Iterator[None]:
        if os.getpid() != self._process_id:
            raise RuntimeError(
                f"A fork of process {self._rank}, such as a DataLoader's worker, cannot use "
                "sharded tables or talk to the other processes. Do that in the process itself."
            )
        try:
            yield
        except (RuntimeError, OSError) as error:
            self._hang_up()
            raise ConnectionError(
                f"Process {self._rank} has lost another process of the job, which has stopped or "
                f"does not answer. Restart the job from its last checkpoint. ({error!s:.200})"
            ) from None

    def _hang_up(self) -> None:
        """Close all connections, so that whoever waits for this process learns of the loss."""
        for neighbour in self.neighbours.values():
            neighbour.hang_up()
        # Gloo's `abort` closes nothing, but a wait that times out closes everything.
        for other in set(range(self._size)) - {self._rank}:
            with contextlib.suppress(RuntimeError):
                nothing = torch.from_numpy(np.empty(1))
                self._group.recv([nothing], other, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def all_come(self) -> bool:
        """Whether all processes call this within `MEETING_SECONDS`. All get the same answer."""
        key, deadline = f"meeting {self.exchanges}", time.monotonic() + MEETING_SECONDS
        self._store.add(key, 1)
        while (
            not (is_full := self._store.add(key, 0) >= self._size) and time.monotonic() < deadline
        ):
            time.sleep(0.002)
        # The first to decide does so for all.
        return self._store.compare_set(f"{key} held", "", str(is_full)) == b"True"
