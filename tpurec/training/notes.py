"""What a job tells its user on the way. Only process 0 speaks."""

import re
import sys
from collections.abc import Iterable
from typing import Protocol, TypeVar

from tpurec.embeddings.runtime import processes

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""What moves a terminal's cursor, hides its text or turns it round."""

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


def escaped(text: str) -> str:
    """Names come from files, and a terminal would obey the control characters in them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str) -> None:
    if processes.rank() == 0:
        print(escaped(text), file=sys.stderr, flush=True)
