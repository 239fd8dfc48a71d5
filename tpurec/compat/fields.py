"""Private fields of tensors and operators that many modules read."""

from collections.abc import Sequence

import torch
from torch._C import FunctionSchema
from torch._ops import OpOverload

__all__ = ["OpOverload", "has_hooks", "in_backward_optimizers", "is_fused", "schema", "version"]


def schema(op: OpOverload) -> FunctionSchema:
    return op._schema


def version(tensor: torch.Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version


def has_hooks(tensor: torch.Tensor) -> bool:
    """Whether `register_hook` has attached any that are still there."""
    return bool(tensor._backward_hooks)


def in_backward_optimizers(parameter: torch.Tensor) -> Sequence[torch.optim.Optimizer]:
    """Those that `apply_optimizer_in_backward` has attached."""
    return getattr(parameter, "_in_backward_optimizers", ())


def is_fused(parameter: torch.Tensor) -> bool:
    """Whether it is stepped in backward, and so has no gradient afterwards."""
    return bool(in_backward_optimizers(parameter))
