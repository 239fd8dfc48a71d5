"""Links the processes of one host, by Unix sockets and shared memory.

Neither has a file, so a killed process leaves nothing behind, and /dev/shm may have any size.
"""

import contextlib
import ctypes
import mmap
import os
import secrets
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np

_NOTE_BYTES = 64
_MFD_CLOEXEC = 1

_links = weakref.WeakSet[socket.socket]()


def _close_links() -> None:
    """In a fork, whose copies would hide its parent's death from the neighbours."""
    for link in _links:
        link.close()


os.register_at_fork(after_in_child=_close_links)


class Segment:
    """Memory that one process writes and grows, and its neighbours read."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._bytes = descriptor, np.empty(0, np.uint8)

    def reserve(self, size: int) -> np.ndarray:
        """The first `size` bytes. Allocating them now gives an error where use would crash."""
        if size > len(self._bytes):
            try:
                os.posix_fallocate(self.descriptor, 0, size + size // 4)
            except OSError as error:
                raise OSError(
                    f"Could not get {size:,} bytes of memory to share with this host's other "
                    f"processes ({error.strerror}). Use a smaller batch, or raise `ulimit -f`."
                ) from None
        return self.view(0, size)

    def view(self, start: int, size: int) -> np.ndarray:
        if start + size > len(self._bytes):
            self._bytes = np.frombuffer(mmap.mmap(self.descriptor, 0), np.uint8)
        return self._bytes[start : start + size]

    def start_of(self, array: np.ndarray) -> int:
        start = array.ctypes.data - self._bytes.ctypes.data if array.size else 0
        assert array.flags.c_contiguous and 0 <= start <= len(self._bytes) - array.nbytes
        return start


class Neighbour:
    """Another process of this host. The system closes its end of the socket when it dies."""

    def __init__(self, link: socket.socket, descriptors: Sequence[int]) -> None:
        self._link, self.segments = link, [Segment(own) for own in descriptors]
        _links.add(link)

    def tell(self, tag: int, numbers: Sequence[int] | np.ndarray) -> None:
        self._link.send(np.array([tag, *numbers], np.int64).data, socket.MSG_NOSIGNAL)

    def hear(self, tag: int, timeout: timedelta) -> np.ndarray:
        """The numbers of its next `tell`, which must have this tag."""
        if self._link.gettimeout() != timeout.total_seconds():
            self._link.settimeout(timeout.total_seconds())
        note = np.frombuffer(self._link.recv(_NOTE_BYTES), np.int64)
        if not len(note) or note[0] != tag:
            raise ConnectionError("It has left the exchange." if len(note) else "It has ended.")
        return note[1:]

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)


def meet_neighbours(
    rank: int, hosts: Sequence[str], gather: Callable[[Any], list[Any]], timeout: timedelta
) -> tuple[list[Segment], dict[int, Neighbour]]:
    """This process's two segments, and its neighbours by rank. All processes call this together.

    A container that has the same name but a network of its own counts as another host.
    """
    descriptors = [_memory_file() for _ in range(2)]
    # Every user of the host can list the name, so only the secret admits a caller.
    name, secret = f"\0tpurec {secrets.token_hex(16)}", secrets.token_hex(16)
    neighbours, called = {}, {}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(name)
        listener.listen(socket.SOMAXCONN)
        for other, (their_name, their_secret) in enumerate(gather((name, secret))[:rank]):
            link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            link.settimeout(timeout.total_seconds())
            if hosts[other] != hosts[rank] or link.connect_ex(their_name):
                link.close()
                continue
            socket.send_fds(link, [f"{their_secret} {rank}".encode()], descriptors)
            called[other] = link
        gather(None)  # so that every call is waiting
        for other, link, theirs in _callers(listener, secret):
            socket.send_fds(link, [b"welcome"], descriptors)
            neighbours[other] = Neighbour(link, theirs)
    for other, link in called.items():
        if not (theirs := _receive(link)[1]):
            raise ConnectionError(f"Process {rank} has lost process {other} while they joined.")
        neighbours[other] = Neighbour(link, theirs)
    return list(map(Segment, descriptors)), neighbours


def _memory_file() -> int:
    """Pythons that were built on an old glibc, as by uv and conda, lack `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"tpurec", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return descriptor


def _callers(
    listener: socket.socket, secret: str
) -> Iterator[tuple[int, socket.socket, list[int]]]:
    """The rank, socket and segments of each caller that is waiting, and knows the secret."""
    listener.setblocking(False)
    while True:
        try:
            link, _ = listener.accept()
        except BlockingIOError:
            return
        link.setblocking(False)
        greeting, descriptors = _receive(link)
        if greeting.startswith(secret.encode()):
            yield int(greeting.split()[1]), link, descriptors
        else:
            for descriptor in (link.detach(), *descriptors):
                os.close(descriptor)


def _receive(link: socket.socket) -> tuple[bytes, list[int]]:
    """A greeting and its descriptors, or nothing."""
    try:
        greeting, descriptors, *_ = socket.recv_fds(link, _NOTE_BYTES, 2)
    except OSError:
        return b"", []
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return greeting, descriptors
