"""Checks the arguments of `nn.Embedding` and `nn.EmbeddingBag`, and reads them as an `IdBatch`."""

import functools
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tpurec.embeddings.batches import FeatureSpec, IdBatch, OutOfRange, Query, check_ids, offsets_of
from tpurec.planners.spec.buffers import MAX_BUFFER_ENTRIES
from tpurec.tensors.parameter import TableParameter


def feature_of(weight: TableParameter, mean: bool = False) -> FeatureSpec:
    rows, width = weight.shape
    return FeatureSpec(weight.table, weight.table, rows, width, mean)


@functools.lru_cache(maxsize=4096)
def query_for(features: tuple[FeatureSpec, ...], pooled: bool, out_of_range: OutOfRange) -> Query:
    """Queries are compared by identity, and an equal one must find the compiled program."""
    return Query(features, pooled, out_of_range)


def read_sequences(ids: Tensor) -> IdBatch:
    """Ids of any shape, with a bag for each of the first dimension."""
    values, samples = _integers(ids, "indices"), len(ids) if ids.dim() and ids.numel() else 1
    return _one_feature(values, np.arange(samples + 1) * (len(values) // samples))


def read_singly(ids: Tensor) -> IdBatch:
    """Ids of any shape, each as a bag of its own."""
    values = _integers(ids, "indices")
    return _one_feature(values, np.arange(len(values) + 1))


def check_bag_shapes(
    ids: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str
) -> None:
    """What torch refuses before it reads a value."""
    if (ids.dim(), None if offsets is None else offsets.dim()) not in ((1, 1), (2, None)):
        raise ValueError(
            "An EmbeddingBag takes 2-D indices without offsets, or 1-D indices with 1-D offsets, "
            f"but got {ids.dim()}-D indices {'without' if offsets is None else 'with'} offsets."
        )
    if weights is not None and mode != "sum":
        raise NotImplementedError(f"per_sample_weights go with mode='sum' only, not {mode!r}.")


def read_bags(
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> tuple[IdBatch, np.ndarray | slice]:
    """The bags without their padding, and the index that picks those ids from the flat ones."""
    values = _integers(ids, "indices")
    if offsets is None:
        bounds = np.arange(len(ids) + 1) * ids.shape[1]
    else:
        bounds = _integers(offsets, "offsets")
        bounds = bounds if include_last_offset else np.append(bounds, len(values))
    if not len(bounds) or bounds[0] or bounds[-1] != len(values) or (np.diff(bounds) < 0).any():
        limit = "exactly" if include_last_offset else "at most"
        raise ValueError(
            f"An EmbeddingBag's offsets must rise from 0 to {limit} the number of indices, "
            f"{len(values)}, but start with {bounds[:8].tolist()}."
        )
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(
            f"per_sample_weights have shape {tuple(weights.shape)}, and the indices "
            f"{tuple(ids.shape)}. Give one weight for each index."
        )
    picked: np.ndarray | slice = slice(None)
    if padding_idx is not None:
        picked = np.flatnonzero(values != padding_idx)
        bounds = np.searchsorted(picked, bounds)
    flat = None if weights is None else weights.detach().cpu().float().numpy().ravel()[picked]
    return _one_feature(values[picked], bounds, flat), picked


def joined(batches: Sequence[IdBatch]) -> IdBatch:
    """Batches of one feature each, as one of them all. All or none have weights."""
    if len(batches) == 1:
        return batches[0]
    lengths = [np.diff(batch.offsets) for batch in batches]
    ends = offsets_of(np.array(list(map(len, lengths))))
    weights = [batch.weights for batch in batches if batch.weights is not None]
    return IdBatch(
        np.concatenate([batch.ids for batch in batches]),
        offsets_of(np.concatenate(lengths)),
        np.stack([ends[:-1], ends[1:]], axis=1),
        np.concatenate(weights) if weights else None,
    )


def count_skipped(query: Query, batch: IdBatch) -> Counter[str]:
    """Refuse an id out of range, or count by table those that will be skipped."""
    found = check_ids(query, batch) if len(batch.ids) else {}
    is_skipping = query.out_of_range == "skip"
    return Counter({feature.name: count for feature, count in found.items() if is_skipping})


def _one_feature(
    ids: np.ndarray, offsets: np.ndarray, weights: np.ndarray | None = None
) -> IdBatch:
    return IdBatch(ids, offsets, np.array([[0, len(offsets) - 1]]), weights)


def _integers(tensor: Tensor, name: str) -> np.ndarray:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"An embedding's {name} must be int32 or int64, not {tensor.dtype}.")
    if tensor.numel() > MAX_BUFFER_ENTRIES:
        raise ValueError(
            f"An embedding got {tensor.numel():,} {name}, and the limit is {MAX_BUFFER_ENTRIES:,} "
            "in one process. Use a smaller batch, or more hosts."
        )
    return np.ascontiguousarray(tensor.numpy(force=True).ravel(), np.int64)
