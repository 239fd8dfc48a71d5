"""What the processes of one job tell each other on the host.

Every process must make the same exchanges in the same order. In a lone process they do nothing.
"""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

Value = TypeVar("Value")

_KINDS = (
    *(IndexError, KeyError, ValueError, TypeError, NotImplementedError),
    *(FloatingPointError, OverflowError, FileNotFoundError, FileExistsError, OSError),
)


class Group(NamedTuple):
    """`all_gather` sends one message and returns every process's, in order.

    `all_come` waits a short while for the others to call it too, and says whether they did.
    `jax_indices` has each process's `jax.process_index()`, which on TPU follows the slice's wiring.
    """

    rank: int
    size: int
    all_gather: Callable[[bytes], list[bytes]]
    all_come: Callable[[], bool] = lambda: True
    jax_indices: tuple[int, ...] = (0,)
    size_on_this_host: int = 1


class _Failure(NamedTuple):
    kind: type[Exception]
    text: str


ALONE = Group(0, 1, lambda message: [message])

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


def gather(purpose: str, value: Value) -> list[Value]:
    """Every process's `value`. `purpose` ends the sentence "This process is about to ...".

    Raises in all processes if one has failed, or has come for another purpose.
    """
    if count() == 1:
        return [value]
    messages = _exchange(purpose, value)
    for other, (_, sent) in enumerate(messages):
        if isinstance(sent, _Failure):
            raise _known_to_all(sent.kind(f"In process {other}: {sent.text}"))
    for other, (theirs, _) in enumerate(messages):
        if theirs != purpose:
            raise _known_to_all(
                RuntimeError(
                    f"Process {rank()} is about to {purpose}, but process {other} is about to "
                    f"{theirs}. All processes must make the same calls. If their data differ in "
                    "length, iterate with step.run(batches), which goes on until all have ended."
                )
            )
    return [sent for _, sent in messages]


def from_first(purpose: str, value: Value) -> Value:
    """Process 0's `value`."""
    return gather(purpose, None if rank() else value)[0]  # type: ignore[return-value]


def all_come() -> bool:
    """For a call that the others may not make. Unlike an exchange, it leaves them undisturbed."""
    return _group.all_come()


def check_equal(purpose: str, value: object, what: str) -> None:
    refuse_unequal(gather(purpose, value), what)


def refuse_unequal(values: Sequence[object], what: str) -> None:
    """`values` are gathered ones, so all processes raise or none does."""
    for other, value in enumerate(values):
        if value != values[0]:
            message = f"Processes 0 and {other} differ in {what}. Make that the same in all."
            raise _known_to_all(ValueError(message))


@contextlib.contextmanager
def before_exchange() -> Iterator[None]:
    """An error in this block is raised in the other processes too, by their next `gather`."""
    try:
        yield
    except Exception as error:
        if count() > 1 and not hasattr(error, "known_to_all"):
            text = error.args[0] if isinstance(error, KeyError) and error.args else error
            _exchange("fail", _Failure(_plain_kind(error), str(text)))
            _known_to_all(error)
        raise


@contextlib.contextmanager
def together(purpose: str) -> Iterator[None]:
    """All processes leave this block at once, and if it raises in one, it raises in all."""
    with before_exchange():
        yield
    gather(purpose, None)


def _exchange(purpose: str, value: Any) -> list[tuple[str, Any]]:
    try:
        messages = _group.all_gather(pickle.dumps((purpose, value)))
    except ConnectionError as error:
        raise _known_to_all(error) from None
    return list(map(pickle.loads, messages))


def _known_to_all(error: Exception) -> Exception:
    error.known_to_all = True  # type: ignore[attr-defined]
    return error


def _plain_kind(error: Exception) -> type[Exception]:
    """The nearest built-in class that takes a message alone."""
    return next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
