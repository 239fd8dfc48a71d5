"""FBGEMM's arithmetic on jagged tensors, in terms of its conversions to and from padded ones."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpurec.compat import tracing
from tpurec.compat.fields import schema
from tpurec.dense.lowerings.jagged import fbgemm


def _padded(values: Tensor, offsets: Sequence[Tensor], *lengths: Any, filler: float = 0) -> Tensor:
    return fbgemm.jagged_to_padded_dense(values, offsets, lengths, filler)


def _jagged(dense: Tensor, offsets: Sequence[Tensor], like: Tensor) -> Tensor:
    return fbgemm.dense_to_jagged(dense, offsets, like.shape[0])[0]


def _add(x: Tensor, offsets: Sequence[Tensor], y: Tensor) -> Tensor:
    return _padded(x, offsets, *y.shape[1:-1]) + y


def _add_to_rows(x: Tensor, offsets: Sequence[Tensor], *dense: Tensor) -> Any:
    return sum((_jagged(y, offsets, x) for y in dense), x), offsets


def _multiply(x: Tensor, offsets: Sequence[Tensor], y: Tensor) -> Any:
    return x * _jagged(y, offsets, x), offsets


def _softmax(x: Tensor, offsets: Tensor, longest: int) -> Any:
    padded = _padded(x, [offsets], longest, filler=-math.inf)
    return _jagged(torch.ops.aten._safe_softmax(padded, 1), [offsets], x), offsets


def _rows_by_rows(x: Tensor, y: Tensor, offsets: Tensor, longest: int) -> Tensor:
    return _padded(x, [offsets], longest).mT @ _padded(y, [offsets], longest)


def _rows_by_matrices(x: Tensor, offsets: Tensor, y: Tensor, longest: int) -> Any:
    return _jagged(_padded(x, [offsets], longest) @ y, [offsets], x), offsets


def _vectors_by_rows(vectors: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    """Each sample has a vector, and a run of columns, for each head."""
    samples, longest = offsets.shape[0] - 1, vectors.shape[1]
    heads = vectors.shape[0] // samples
    rows = _padded(x, [offsets], longest).view(samples, longest, heads, x.shape[1] // heads)
    return (vectors.reshape(samples, heads, 1, longest) @ rows.transpose(1, 2)).flatten(0, 2)


def _select_bags(x: Tensor, lengths: Tensor, bags: Tensor, rows: int | None = None) -> list[Tensor]:
    starts, own = (lengths.cumsum(0) - lengths)[bags], lengths[bags]
    shifts = (starts - own.cumsum(0) + own).repeat_interleave(own, output_size=rows)
    return [x.index_select(0, shifts + torch.arange(shifts.shape[0])), own]


_DECOMPOSITIONS: tracing.Decompositions = {
    fbgemm.jagged_dense_elementwise_add: _add,
    fbgemm.jagged_dense_elementwise_add_jagged_output: _add_to_rows,
    fbgemm.jagged_dense_dense_elementwise_add_jagged_output: _add_to_rows,
    fbgemm.jagged_dense_elementwise_mul: _multiply,
    fbgemm.jagged_softmax: _softmax,
    fbgemm.jagged_jagged_bmm: _rows_by_rows,
    fbgemm.jagged_dense_bmm: _rows_by_matrices,
    fbgemm.batched_dense_vec_jagged_2d_mul: _vectors_by_rows,
    fbgemm.jagged_index_select: _select_bags,
}


def decomposed(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """The call to make in place of one of torch's functions.

    It is replaced before torch dispatches it, since some of these operators read their tensors'
    memory on the way.
    """
    packet = getattr(function, "overloadpacket", function)
    if packet not in _DECOMPOSITIONS:
        return function, args, kwargs
    names = [own.name for own in schema(packet.default).arguments[len(args) :]]
    return _DECOMPOSITIONS[packet], (*args, *(kwargs[n] for n in names if n in kwargs)), {}
