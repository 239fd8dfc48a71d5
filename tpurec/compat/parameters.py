"""Changes a parameter while it keeps its identity, and so its place in modules and optimizers."""

import torch


def swap_contents(a: torch.Tensor, b: torch.Tensor) -> None:
    """Exchange all that C++ holds of two tensors. Their classes and Python attributes stay."""
    torch._C._swap_tensor_impl(a, b)
