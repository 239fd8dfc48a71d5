"""FBGEMM's operators behind `KeyedJaggedTensor.permute` and `KeyedTensor.regroup`."""

from collections import defaultdict
from typing import Any

import torch
import torchrec  # noqa: F401 (loads FBGEMM)
from torch import Tensor

fbgemm = torch.ops.fbgemm


def permute_bags(
    order: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    total: int | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Reorder the rows of `lengths`, each with its run of values."""
    sizes = lengths.long() if lengths.dim() == 1 else lengths.sum(1)
    old_ends, sizes = sizes.cumsum(0)[order], sizes[order]
    shifts = (old_ends - sizes.cumsum(0)).repeat_interleave(sizes, output_size=total)
    places = shifts + torch.arange(len(shifts), device=values.device)
    return lengths[order], values[places], None if weights is None else weights[places]


def permute_flat_bags(
    order: Tensor, lengths: Tensor, values: Tensor, stride: int, *rest: Any
) -> tuple[Tensor | None, ...]:
    new_lengths, *others = permute_bags(order, lengths.view(-1, stride), values, *rest)
    return new_lengths.flatten(), *others


def permute_columns(x: Tensor, offsets: Tensor, order: Tensor, *_: Tensor) -> Tensor:
    parts = x.tensor_split(offsets.tolist()[1:-1], 1)
    return torch.cat([parts[at] for at in order.tolist()], 1)


def plan_regrouping(like: Tensor, *names_and_widths: object) -> Any:
    """Column numbers only, which the host works out and keeps."""
    return fbgemm.kt_regroup_arguments(torch.empty(0, device="cpu"), *names_and_widths)


def move_columns(tensors: list[Tensor], moves: Tensor, *_: object) -> list[Tensor]:
    parts: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for source, target, start, new_start, width, _next in moves.tolist():
        parts[target][new_start] = tensors[source][:, start : start + width]
    return [torch.cat([own[at] for at in sorted(own)], 1) for _, own in sorted(parts.items())]


def regroup(tensors: list[Tensor], *names_and_widths: object) -> list[Tensor]:
    return move_columns(tensors, *plan_regrouping(tensors[0], *names_and_widths))


FBGEMM = {
    fbgemm.permute_1D_sparse_data.default: permute_bags,
    fbgemm.permute_2D_sparse_data.default: permute_bags,
    fbgemm.permute_2D_sparse_data_input1D.default: permute_flat_bags,
    fbgemm.permute_pooled_embs.default: permute_columns,
    fbgemm.kt_regroup_arguments.default: plan_regrouping,
    fbgemm.permute_multi_embedding.default: move_columns,
    fbgemm.regroup_keyed_tensor.default: regroup,
}
