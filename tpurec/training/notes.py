"""What a job tells its user on the way. Only process 0 speaks."""

import logging
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tpurec.embeddings.runtime import processes

Track = Callable[[Iterable[Any], int, str], Iterable[Any]]
"""Shows progress through items, given their number and a description."""


class Stopped(InterruptedError):
    """The job was asked to stop, and has saved a checkpoint."""


def untracked(items: Iterable[Any], total: int, description: str) -> Iterable[Any]:
    return items


def say(text: str) -> None:
    if processes.rank() == 0:
        print(text, file=sys.stderr, flush=True)


def quiet_torchrec() -> None:
    """Importing it sets off a notice about its own use of torch.fx."""
    logging.getLogger("torch.fx._symbolic_trace").addFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno > logging.WARNING
