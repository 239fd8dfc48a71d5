"""Carries what the hosts tell each other, on a gloo group of its own.

In a steady step all say the same. So each first sends process 0 a digest, and hears back whether
all were equal: two hops, and 64 bytes a host. Only messages that differ go to everyone.
"""

import contextlib
import hashlib
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

MEETING_SECONDS = 30

_ARRAYS_TAG = 1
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

    def all_gather(self, message: bytes, notices: int) -> tuple[list[bytes], int]:
        """Every process's message, and the union of their notices."""
        self.exchanges += 1
        with self._noticing_losses():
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
            self._wait(self._group.recv([torch.from_numpy(verdict)], 0, 0), self._send(head, 0))
            return verdict
        heads, others = np.tile(head, (self._size, 1)), range(1, self._size)
        self._wait(*(self._group.recv([torch.from_numpy(heads[n])], n, 0) for n in others))
        sizes, are_equal = heads[:, 1], (heads[:, 1:] == head[1:]).all()
        padded_size = sizes[sizes <= _LONGEST_PADDED].max(initial=0)
        verdict = np.array([np.bitwise_or.reduce(heads[:, 0]), padded_size, are_equal, 0])
        self._wait(*(self._send(verdict, other) for other in others))
        return verdict

    def _send(self, values: np.ndarray, to: int) -> dist.Work:
        self.sent_bytes += values.nbytes
        return self._group.send([torch.from_numpy(values)], to, 0)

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

    def all_to_all(self, sent: Sequence[np.ndarray], received: Sequence[np.ndarray]) -> None:
        """Of contiguous arrays, whose sizes both ends know. This process's own are left alone."""
        others = [(self._rank + step) % self._size for step in range(1, self._size)]
        with self._noticing_losses():
            works = [
                move([torch.from_numpy(arrays[other])], other, _ARRAYS_TAG)
                for move, arrays in ((self._group.recv, received), (self._group.send, sent))
                for other in others
                if arrays[other].size
            ]
            self._wait(*works)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sum a tensor on the CPU in place. The program's own group may have NCCL alone."""
        with self._noticing_losses():
            self._wait(self._group.allreduce([tensor]))

    def _wait(self, *works: dist.Work) -> None:
        for work in works:
            work.wait(self.timeout)

    @contextlib.contextmanager
    def _noticing_losses(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._group.abort()  # which closes its connections, and so tells the others
            raise ConnectionError(
                f"Process {self._rank} has lost another process of the job, which has stopped or "
                f"does not answer. Restart the job from its last checkpoint. ({error!s:.200})"
            ) from None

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
