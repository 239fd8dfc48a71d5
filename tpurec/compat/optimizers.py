"""Private parts of torch's optimizers, and of TorchRec's wrappers around them.

A wrapper is a `torch.optim.Optimizer` too, so TorchRec need not be imported.
"""

from typing import TYPE_CHECKING

import torch
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torch.optim import Optimizer

if TYPE_CHECKING:
    from torchrec.optim.warmup import WarmupOptimizer

__all__ = ["apply_optimizer_in_backward"]


def wrapped(optimizer: object) -> Optimizer | None:
    """The optimizer inside one of TorchRec's wrappers. Any other has none."""
    return getattr(optimizer, "_optimizer", None)


def warmup_parameter(optimizer: "WarmupOptimizer") -> torch.Tensor:
    """The dummy parameter under which a warm-up keeps its state."""
    return optimizer._warmup_param
