"""What a job tells its user on the way. Only process 0 speaks."""

import sys
from collections.abc import Iterable
from typing import Protocol, TypeVar

from tpurec.embeddings.runtime import processes

_Item = TypeVar("_Item")


class Track(Protocol):
    """A function that passes items on, and shows the progress through them."""

    def __call__(
        self, items: Iterable[_Item], total: int, description: str, /
    ) -> Iterable[_Item]: ...


class Stopped(InterruptedError):
    """The error of a job that was asked to stop, and has saved a checkpoint."""


def untracked(items: Iterable[_Item], total: int, description: str) -> Iterable[_Item]:
    return items


def say(text: str) -> None:
    if processes.rank() == 0:
        print(text, file=sys.stderr, flush=True)
