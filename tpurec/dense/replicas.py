"""Keeps the processes' copies of dense tensors equal."""

from collections.abc import Iterable

import torch
from torch.nn.parameter import is_lazy

from tpurec.embeddings.runtime import processes


def copy_from_first_process(tensors: Iterable[torch.Tensor]) -> None:
    own = [tensor for tensor in tensors if not tensor.is_meta and not is_lazy(tensor)]
    shapes = [tuple(tensor.shape) for tensor in own]
    processes.check_equal("share dense weights", shapes, "the shapes of their dense weights")
    with torch.no_grad():
        for tensor in own:
            values = None if processes.rank() else tensor.detach().cpu()
            first = processes.from_first("share dense weights", values)
            if first is not None and processes.rank():
                tensor.copy_(first)
