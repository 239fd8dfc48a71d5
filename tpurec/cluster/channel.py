"""Carries what the hosts tell each other.

Every step has such an exchange, so short messages go through process 0 on plain sockets: two hops,
where gloo's ring takes one for each process and wakes three threads at each. Long ones go by gloo.
"""

import contextlib
import secrets
import socket
import struct
import time
from collections.abc import Iterator
from datetime import timedelta
from multiprocessing.connection import Client, Listener, wait
from typing import Any

import torch
import torch.distributed as dist

_HEAD = struct.Struct("<Q1016s")
"""A message's size, and as much of it as fits."""

MEETING_SECONDS = 30


class Channel:
    """Apart from the program's own process group, which it may use or destroy as it likes.

    Process 0 listens on `interface`, and is reached at `address`.
    """

    def __init__(self, address: str, interface: str, timeout: timedelta) -> None:
        self._store = store = dist.PrefixStore("tpurec", dist.distributed_c10d._get_default_store())
        self._exchanges = 0
        self.timeout, self._rank, self._size = timeout, dist.get_rank(), dist.get_world_size()
        self._group: Any = dist.ProcessGroupGloo(store, self._rank, self._size, timeout)
        self._links = self._connect(address) if self._rank else self._accept(interface)

    def _accept(self, interface: str) -> dict[Any, int]:
        key, links = secrets.token_hex(), {}
        with Listener((interface, 0), backlog=self._size, authkey=key.encode()) as listener:
            self._store.set("listener", f"{listener.address[1]} {key}")
            listener._listener._socket.settimeout(self.timeout.total_seconds())  # type: ignore[attr-defined]
            for _ in range(1, self._size):
                link = _without_delay(listener.accept())
                links[link] = int(link.recv_bytes())
        return links

    def _connect(self, address: str) -> dict[Any, int]:
        port, key = self._store.get("listener").split()
        link = _without_delay(Client((address, int(port)), authkey=key))
        link.send_bytes(b"%d" % self._rank)
        return {link: 0}

    def all_gather(self, message: bytes) -> list[bytes]:
        self._exchanges += 1
        with self._noticing_losses():
            heads, messages = self._share_heads(_HEAD.pack(len(message), message)), []
            for rank, (size, text) in enumerate(_HEAD.iter_unpack(heads)):
                if size > len(text):
                    whole = bytearray(message if rank == self._rank else size)
                    sending = self._group.broadcast(
                        torch.frombuffer(whole, dtype=torch.uint8), rank
                    )
                    sending.wait(self.timeout)
                    text = bytes(whole)
                messages.append(text[:size])
        return messages

    def _share_heads(self, own: bytes) -> bytes:
        if self._rank:
            self._send(own)
            return self._receive()[0]
        by_rank = self._receive() | {0: own}
        heads = b"".join(by_rank[rank] for rank in range(self._size))
        self._send(heads)
        return heads

    def _send(self, content: bytes) -> None:
        for link in self._links:
            link.send_bytes(content)

    def _receive(self) -> dict[int, bytes]:
        """From every link, in the order of arrival, so that one that closes is noticed at once."""
        waiting, received = dict(self._links), {}
        while waiting:
            ready: list[Any] = wait(waiting, self.timeout.total_seconds())
            if not ready:
                raise TimeoutError(f"nothing came in {self.timeout}")
            received.update({waiting.pop(link): link.recv_bytes() for link in ready})
        return received

    @contextlib.contextmanager
    def _noticing_losses(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError, RuntimeError) as error:
            for link in self._links:
                link.close()  # which tells the others
            raise ConnectionError(
                f"Process {self._rank} has lost another process of the job, which has stopped or "
                f"does not answer. Restart the job from its last checkpoint. ({error!r})"
            ) from None

    def all_come(self) -> bool:
        key, deadline = f"meeting {self._exchanges}", time.monotonic() + MEETING_SECONDS
        self._store.add(key, 1)
        while (
            not (is_full := self._store.add(key, 0) >= self._size) and time.monotonic() < deadline
        ):
            time.sleep(0.002)
        # The first to decide does so for all.
        return self._store.compare_set(f"{key} held", "", str(is_full)) == b"True"


def _without_delay(link: Any) -> Any:
    with socket.fromfd(link.fileno(), socket.AF_INET, socket.SOCK_STREAM) as duplicate:
        duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link
