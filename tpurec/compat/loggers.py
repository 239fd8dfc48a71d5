"""The loggers of torch's private modules. Torch itself is not imported."""

import contextlib
import logging
import threading
from collections.abc import Iterator

_TRACING = (
    "torch._subclasses.fake_tensor",
    "torch.fx._symbolic_trace",
    "torch.fx.experimental.recording",
    "torch.fx.experimental.symbolic_shapes",
)


def quiet_torchrec() -> None:
    """Drop the notice about its own use of torch.fx that importing TorchRec sets off."""
    logging.getLogger("torch.fx._symbolic_trace").addFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno > logging.WARNING


@contextlib.contextmanager
def quiet_tracing() -> Iterator[None]:
    """Drop what torch logs in this thread about errors that it raises too, and about torch.fx."""
    thread = threading.get_ident()

    def is_kept(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno < logging.WARNING

    for name in _TRACING:
        logging.getLogger(name).addFilter(is_kept)
    try:
        yield
    finally:
        for name in _TRACING:
            logging.getLogger(name).removeFilter(is_kept)
