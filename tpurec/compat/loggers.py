"""The loggers of torch's private modules. Torch itself is not imported."""

import logging


def quiet_torchrec() -> None:
    """Drop the notice about its own use of torch.fx that importing TorchRec sets off."""
    logging.getLogger("torch.fx._symbolic_trace").addFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno > logging.WARNING
