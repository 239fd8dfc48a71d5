"""Averages dense gradients over processes in eager mode, as `DistributedDataParallel` does.

That class would hide the model from a compiled step, and its buckets cannot be on "tpu".
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torchrec.modules.mc_modules import ManagedCollisionCollection

from tpurec.compat.autograd import after_backward, backward_pass_id
from tpurec.compat.fields import is_fused
from tpurec.dense.replicas import copy_from_first_process
from tpurec.embeddings.runtime import processes
from tpurec.tensors.parameter import TableParameter


class GradientAverager:
    """The hooks that keep a model's dense parameters and its buffers equal in all processes."""

    def __init__(self, model: nn.Module) -> None:
        self._dense = [p for p in model.parameters() if not isinstance(p, TableParameter)]
        self._model, self._is_paused, self._queued_for = model, False, -1
        copy_from_first_process([*self._dense, *self._copied_buffers()])
        for parameter in filter(torch.is_floating_point, self._dense):
            was_trained = parameter.requires_grad  # a frozen one may be thawed later
            parameter.requires_grad_().register_post_accumulate_grad_hook(self._on_gradient)
            parameter.requires_grad_(was_trained)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        task = backward_pass_id()
        if is_fused(parameter):  # which steps before backward ends
            _average([parameter])
        elif not self._is_paused and task != self._queued_for:
            self._queued_for = task
            after_backward(self._after_backward)

    def _after_backward(self) -> None:
        _average([p for p in self._dense if not is_fused(p)])
        if buffers := self._copied_buffers():
            copy_from_first_process(buffers)

    def _copied_buffers(self) -> list[torch.Tensor]:
        """All but the mappings of ids, which are large, and equal already."""
        mappings = (m for m in self._model.modules() if isinstance(m, ManagedCollisionCollection))
        skipped = {id(buffer) for mapping in mappings for buffer in mapping.buffers()}
        return [buffer for buffer in self._model.buffers() if id(buffer) not in skipped]


@torch.no_grad()
def _average(parameters: Sequence[torch.Tensor]) -> None:
    """A parameter that only some processes used counts as zero in the others."""
    used = processes.gather("average gradients", bytes(p.grad is not None for p in parameters))
    reached = [p for p, *flags in zip(parameters, *used, strict=True) if any(flags)]
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in reached]
    flat = torch.cat([gradient.cpu().ravel() for gradient in gradients]) / processes.count()
    processes.channel().all_reduce(flat)
    for parameter, mean in zip(reached, flat.split([p.numel() for p in reached]), strict=True):
        was_sparse = parameter.grad is not None and parameter.grad.is_sparse
        mean = mean.view(parameter.shape).to(parameter)
        parameter.grad = mean.to_sparse(1) if was_sparse else mean
