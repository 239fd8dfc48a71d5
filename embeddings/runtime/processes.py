"""What the processes of one job tell each other on the host.

Every process must make the same exchanges in the same order. In a lone process they do nothing.
"""

import contextlib
import enum
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from tpurec.embeddings.runtime import messages

Value = TypeVar("Value")

_KINDS = {
    kind.__name__: kind
    for kind in (
        *(IndexError, KeyError, ValueError, TypeError, NotImplementedError, ImportError),
        *(FloatingPointError, OverflowError, FileNotFoundError, FileExistsError, OSError),
    )
}


class Channel(Protocol):
    """A connection among all processes of a job."""

    exchanges: int
    """How often `all_gather` has been called, which is the same in all."""

    def all_gather(self, message: bytes, notices: int) -> tuple[list[bytes], int]:
        """Send one message. Returns every process's, in order, and the union of their notices."""

    def all_come(self) -> bool:
        """Wait a short while for the others to call this too, and say whether they did."""

    def outbox(self, size: int, dtype: type) -> Any:
        """An array for all that the next `all_to_all` sends."""

    def all_to_all(self, sent: Sequence[Any], rooms: Sequence[Any]) -> list[Any]:
        """Send `sent[n]`, a contiguous part of the `outbox`, to each other process n.

        Returns what each sent here: `rooms[n]` once it is filled, or an array of that shape which
        may be read until the next `all_to_all`. This process's own room is returned as it is.
        """

    def all_reduce(self, tensor: Any) -> None:
        """Sum a tensor over the processes, in place."""


class Group(NamedTuple):
    """The processes of a job. A lone one has no channel.

    `jax_indices` has each process's `jax.process_index()`, which on TPU follows the slice's wiring.
    """

    rank: int
    size: int
    channel: Channel | None = None
    jax_indices: tuple[int, ...] = (0,)
    size_on_this_host: int = 1


class Notice(enum.IntFlag):
    """What one process may ask of all, without an exchange of its own."""

    STOP = enum.auto()
    SAVE = enum.auto()
    POLL = enum.auto()


@messages.sendable
class _Failure(NamedTuple):
    """An error that one process tells the others of."""

    kind: str
    text: str


ALONE = Group(0, 1)

_announced: deque[int] = deque()
_heard = 0

_group = ALONE


def join(group: Group) -> None:
    global _group
    _group = group


def group() -> Group:
    return _group


def rank() -> int:
    return _group.rank


def count() -> int:
    return _group.size


def channel() -> Channel:
    assert _group.channel is not None
    return _group.channel


def announce(notice: Notice) -> None:
    """It travels with the next exchange. A signal handler may call this."""
    _announced.append(notice)


def has_heard(notice: Notice) -> bool:
    """Whether any process has announced it since the last call. All get the same answer."""
    global _heard
    if count() == 1:
        _heard |= _take_announced()
    answer, _heard = bool(_heard & notice), _heard & ~int(notice)
    return answer


def forget_notices() -> None:
    global _heard
    _announced.clear()
    _heard = 0


def _take_announced() -> int:
    notices = 0
    while _announced:
        notices |= int(_announced.popleft())
    return notices


def gather(purpose: str, value: Value) -> list[Value]:
    """Every process's `value`. `purpose` ends the sentence "This process is about to ...".

    Raises in all processes if one has failed, or has come for another purpose. Equal values cost
    a few bytes a process, and may be returned as one object. Others go from all to all.
    """
    if count() == 1:
        return [value]
    with before_exchange():
        message = messages.encode((purpose, value))
    received = _exchange(message)
    for other, (_, sent) in enumerate(received):
        if isinstance(sent, _Failure):
            kind = _KINDS.get(sent.kind, RuntimeError)
            raise _known_to_all(kind(f"In process {other}: {sent.text}"))
    for other, (theirs, _) in enumerate(received):
        if theirs != purpose:
            raise _known_to_all(
                RuntimeError(
                    f"Process {rank()} is about to {purpose}, but process {other} is about to "
                    f"{theirs}. All processes must make the same calls. If their data differ in "
                    "length, iterate with step.run(batches), which goes on until all have ended."
                )
            )
    return [sent for _, sent in received]


def from_first(purpose: str, value: Value) -> Value:
    """Process 0's `value`."""
    return gather(purpose, None if rank() else value)[0]  # type: ignore[return-value]


def all_come() -> bool:
    """For a call that the others may not make. Unlike an exchange, it leaves them undisturbed."""
    return count() == 1 or channel().all_come()


def check_equal(purpose: str, value: object, what: str) -> None:
    refuse_unequal(gather(purpose, value), what)


def refuse_unequal(values: Sequence[object], what: str) -> None:
    """`values` are gathered ones, so all processes raise or none does."""
    for other, value in enumerate(values):
        if value != values[0]:
            message = f"Processes 0 and {other} differ in {what}. Make that the same in all."
            raise _known_to_all(ValueError(message))


def before_exchange() -> contextlib.AbstractContextManager[None]:
    """An error in this block is raised in the other processes too, by their next `gather`."""
    return contextlib.nullcontext() if count() == 1 else _telling_of_errors()


@contextlib.contextmanager
def _telling_of_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not hasattr(error, "known_to_all"):
            text = error.args[0] if isinstance(error, KeyError) and error.args else error
            _exchange(messages.encode(("fail", _Failure(_plain_kind(error), str(text)))))
            _known_to_all(error)
        raise


@contextlib.contextmanager
def together(purpose: str) -> Iterator[None]:
    """All processes leave this block at once, and if it raises in one, it raises in all."""
    with before_exchange():
        yield
    gather(purpose, None)


def _exchange(message: bytes) -> list[tuple[str, Any]]:
    global _heard
    try:
        received, notices = channel().all_gather(message, _take_announced())
        _heard |= notices
        if all(own is message for own in received):
            return [messages.decode(message)] * count()
        return list(map(messages.decode, received))
    except (ConnectionError, RuntimeError) as error:
        raise _known_to_all(error) from None


def _known_to_all(error: Exception) -> Exception:
    error.known_to_all = True  # type: ignore[attr-defined]
    return error


def _plain_kind(error: Exception) -> str:
    """The nearest built-in class that takes a message alone."""
    return next((name for name, kind in _KINDS.items() if isinstance(error, kind)), "")
