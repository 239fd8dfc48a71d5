"""Operators that the eager device builds from others.

Most have a result whose size depends on data. They read that one number from the device.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tpurec.compat.fields import OpOverload
from tpurec.device.execution import run

aten = torch.ops.aten

_Kernel = TypeVar("_Kernel", bound=Callable[..., object])

COMPOSITES: dict[OpOverload, Callable[..., object]] = {}


def _composite(*operators: OpOverload) -> Callable[[_Kernel], _Kernel]:
    def register(function: _Kernel) -> _Kernel:
        COMPOSITES.update(dict.fromkeys(operators, function))
        return function

    return register


@_composite(aten._local_scalar_dense.default)
def item(x: Tensor) -> float:
    return x.cpu().item()


@_composite(aten.equal.default)
def equal(x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and not (x != y).any()


@_composite(aten._assert_async.default, aten._assert_async.msg)
def assert_true(x: Tensor, message: str = "Expected a tensor with one nonzero value.") -> None:
    if not x:
        raise RuntimeError(message)


@_composite(aten.nonzero.default)
def nonzero(x: Tensor) -> Tensor:
    return x.nonzero_static(size=int((x != 0).sum()))


@_composite(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x[mask]


def _without_masks(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    plain: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            plain.append(index)
        elif index.shape != x.shape[len(plain) : len(plain) + index.dim()]:
            raise IndexError(
                f"A mask of shape {tuple(index.shape)} does not fit a tensor of shape "
                f"{tuple(x.shape)} at axis {len(plain)}."
            )
        else:
            plain += index.nonzero().unbind(1)
    return plain


@_composite(aten.index.Tensor)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return run(aten.index.Tensor, (x, _without_masks(x, indices)), {})


@_composite(aten._index_put_impl_.default)
def index_put_(
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Tensor:
    arguments = (x, _without_masks(x, indices), values, accumulate)
    return x.copy_(run(aten.index_put.default, arguments, {}))


@_composite(aten.index_put.default)
def index_put(x: Tensor, *args: Any) -> Tensor:
    return index_put_(x.clone(), *args)


@_composite(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Tensor, output_size: int | None = None) -> Tensor:
    size = int(repeats.sum()) if output_size is None else output_size
    return run(aten.repeat_interleave.Tensor, (repeats,), {"output_size": size})


@_composite(torch.ops.fbgemm.dense_to_jagged_forward.default)
def to_jagged(dense: Tensor, offsets: Sequence[Tensor], total: int | None = None) -> Tensor:
    total = int(offsets[-1][-1]) if total is None else total
    return run(torch.ops.fbgemm.dense_to_jagged_forward.default, (dense, offsets, total), {})


@_composite(aten.bincount.default)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    weights = torch.ones_like(x, dtype=torch.int64) if weights is None else weights
    size = max(int(x.max()) + 1 if len(x) else 0, minlength)
    return weights.new_zeros(size).scatter_add(0, x.long(), weights)


@_composite(aten._unique2.default)
def unique(x: Tensor, *_: bool, **__: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct values in order, each element's place among them, and their counts."""
    ordered = x.flatten().sort().values
    is_first = torch.ones_like(ordered, dtype=torch.bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    distinct = ordered[is_first]
    places = torch.searchsorted(distinct, x.contiguous())
    return distinct, places, places.flatten().bincount(minlength=len(distinct))


_composite(aten._unique.default)(lambda x, *_: unique(x)[:2])
_composite(aten._efficientzerotensor.default)(torch.zeros)


@_composite(aten._embedding_bag_backward.default)
def embedding_bag_backward(gradient: Tensor, ids: Tensor, offsets: Tensor, *rest: object) -> Tensor:
    """The device has no sparse tensors."""
    *before, is_sparse = rest[:7]
    if is_sparse:
        raise NotImplementedError('On "tpu", an EmbeddingBag needs sparse=False.')
    return aten._embedding_bag_dense_backward(gradient, ids, *before, *rest[7:])


@_composite(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def batch_norm(
    x: Tensor,
    weight: object,
    bias: object,
    mean: Tensor | None,
    variance: Tensor,
    training: bool,
    *settings: float,
) -> tuple[Tensor, ...]:
    """It updates the running statistics, though its schema does not say so."""
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, training, *settings)
    *results, next_mean, next_variance = aten._native_batch_norm_legit_functional(
        x, weight, bias, mean, variance, training, *settings
    )
    if training:
        mean.data.copy_(next_mean)
        variance.data.copy_(next_variance)
    return tuple(results)
