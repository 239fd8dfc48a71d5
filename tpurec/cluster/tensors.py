"""Lets the hosts' messages hold tensors, which `tpurec.embeddings` knows nothing of."""

from typing import Any

import torch

from tpurec.embeddings.runtime import messages


def _fields_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """A sparse tensor's indices and values, or a dense one's bytes."""
    tensor = tensor.detach().cpu()
    if tensor.layout != torch.strided:
        listed = tensor.to_sparse_coo().coalesce()
        return tensor.shape, tensor.layout, listed.indices(), listed.values()
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.reshape(-1))
    return tensor.shape, tensor.dtype, flat.view(torch.uint8).numpy()


def _tensor_of(
    shape: tuple[int, ...], kind: torch.dtype | torch.layout, *parts: Any
) -> torch.Tensor:
    if isinstance(kind, torch.layout):
        indices, values = parts
        listed = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
        return listed.to_sparse(layout=kind)
    tensor = torch.empty(shape, dtype=kind, device="cpu")
    tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(parts[0]))
    return tensor


def _constant_named(name: str) -> torch.dtype | torch.layout:
    if not isinstance(found := vars(torch)[name], torch.dtype | torch.layout):
        raise KeyError(name)
    return found


def register_tensors() -> None:
    messages.register(torch.Tensor, _fields_of, _tensor_of)
    for kind in (torch.dtype, torch.layout):
        messages.register(kind, lambda value: [str(value).removeprefix("torch.")], _constant_named)
