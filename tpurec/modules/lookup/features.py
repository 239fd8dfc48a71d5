"""Checks a `KeyedJaggedTensor` and reads it as an `IdBatch`."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torchrec import KeyedJaggedTensor

from tpurec.embeddings.batches import IdBatch, Query, has_impossible_bag, offsets_of
from tpurec.planners.spec.buffers import MAX_BUFFER_ENTRIES


def read_features(
    features: KeyedJaggedTensor, query: Query, weighted: bool = False
) -> tuple[IdBatch, np.ndarray | slice]:
    """The batch, and the index that picks its ids (and so their weights) from `features`."""
    ids = _integers(features.values(), "values")
    offsets = _offsets(features, len(ids))
    spans = _spans(features, query, len(offsets) - 1)
    picked: np.ndarray | slice = slice(None)
    if query.pooled and features.inverse_indices_or_none() is not None:
        picked, offsets, spans = _expand(features.inverse_indices(), query, offsets, spans)
    elif features.inverse_indices_or_none() is not None:
        _check_not_repeated(features.inverse_indices(), query)
    sizes = (spans[:, 1] - spans[:, 0]).tolist()
    if query.pooled and len(set(sizes)) > 1:
        other = next(index for index, size in enumerate(sizes) if size != sizes[0])
        raise ValueError(
            f"Feature {query.features[0].name!r} has {sizes[0]} samples, but "
            f"{query.features[other].name!r} has {sizes[other]}. Give the KeyedJaggedTensor "
            "inverse_indices that map the full batch to each feature's own."
        )
    weights = _weights(features, len(ids))[picked] if weighted else None
    return IdBatch(ids[picked], offsets, spans, weights), picked


def check_features(features: KeyedJaggedTensor) -> None:
    """Refuse one whose parts do not fit together, whatever is looked up in it."""
    num_ids = len(features.values())
    _check_count(num_ids, "values")
    _bags_by_key(features, len(_offsets(features, num_ids)) - 1)
    if features.weights_or_none() is not None:
        _weights(features, num_ids)


def _check_count(count: int, name: str) -> None:
    if count > MAX_BUFFER_ENTRIES:
        raise ValueError(
            f"The KeyedJaggedTensor has {count:,} {name}, and the limit is {MAX_BUFFER_ENTRIES:,} "
            "in one process. Use a smaller batch, or more hosts."
        )


def _integers(
    tensor: torch.Tensor, name: str, dimensions: int = 1, dtype: type = np.int64
) -> np.ndarray:
    is_integer = not tensor.is_floating_point() and tensor.dtype != torch.bool
    if tensor.dim() != dimensions or (tensor.numel() and not is_integer):
        raise TypeError(
            f"The KeyedJaggedTensor's {name} must be a {dimensions}-D tensor of integers, not "
            f"{tensor.dtype} of shape {tuple(tensor.shape)}."
        )
    _check_count(tensor.numel(), name)
    if not tensor.is_cpu and tensor.device.type != "tpu":
        raise ValueError(
            f"The KeyedJaggedTensor is on {tensor.device}. Leave it on the CPU: tpurec checks ids "
            "there and sends them to their devices itself."
        )
    return np.ascontiguousarray(tensor.numpy(force=True), dtype)


def _offsets(features: KeyedJaggedTensor, num_ids: int) -> np.ndarray:
    given = features.offsets_or_none()
    offsets = None if given is None else _integers(given, "offsets")
    if (own := features.lengths_or_none()) is not None:
        dtype = np.int32 if own.dtype == torch.int32 else np.int64  # to spare a copy
        summed = offsets_of(_integers(own, "lengths", dtype=dtype))
        if offsets is not None and not np.array_equal(offsets, summed):
            raise ValueError("The KeyedJaggedTensor's lengths and offsets disagree; give only one.")
        offsets = summed
    if offsets is None or not len(offsets):
        raise ValueError("The KeyedJaggedTensor has neither lengths nor offsets; give one of them.")
    if has_impossible_bag(offsets, num_ids):  # so that no sum can have overflowed
        lengths = np.diff(offsets)
        bag = int(np.argmax((lengths < 0) | (lengths > num_ids)))
        raise ValueError(
            f"Bag {bag} of the KeyedJaggedTensor has length {lengths[bag]}. Lengths must lie "
            f"between 0 and the {num_ids} values that it has."
        )
    if offsets[0] != 0 or offsets[-1] != num_ids:
        raise ValueError(
            f"The KeyedJaggedTensor's lengths cover values {offsets[0]} to {offsets[-1]}, but it "
            f"has {num_ids} values. The lengths must add up to that."
        )
    return offsets


def _spans(features: KeyedJaggedTensor, query: Query, num_bags: int) -> np.ndarray:
    return _spans_of(tuple(features.keys()), query, tuple(_bags_by_key(features, num_bags)))


@functools.lru_cache(maxsize=64)
def _spans_of(keys: tuple[str, ...], query: Query, bags_by_key: tuple[int, ...]) -> np.ndarray:
    ends = [0, *itertools.accumulate(bags_by_key)]
    positions = _positions(keys, query, "The KeyedJaggedTensor")
    return np.array([ends[position : position + 2] for position in positions])


def _bags_by_key(features: KeyedJaggedTensor, num_bags: int) -> list[int]:
    keys = features.keys()
    if features.variable_stride_per_key():
        sizes = features.stride_per_key()
    else:
        sizes = [features.stride()] * len(keys)
    if sum(sizes) != num_bags or len(sizes) != len(keys) or min(sizes) < 0:
        raise ValueError(
            f"The KeyedJaggedTensor has {num_bags} lengths, but its {len(keys)} features with "
            f"batch sizes {sizes[:8]} need {sum(sizes)}. Give one length for each feature and "
            "sample."
        )
    return sizes


def _positions(keys: Sequence[str], query: Query, holder: str) -> list[int]:
    position = {key: index for index, key in enumerate(keys)}
    for spec in query.features:
        if spec.name not in position:
            raise KeyError(
                f"{holder} lacks feature {spec.name!r}, which table {spec.table!r} reads; "
                f"it has {list(keys)[:30]}. Add the feature, with empty bags if it has no ids."
            )
        if len(position) < len(keys) and keys.count(spec.name) > 1:
            raise ValueError(f"{holder} has feature {spec.name!r} twice; merge or rename them.")
    return [position[spec.name] for spec in query.features]


def _expand(
    inverse: tuple[list[str], torch.Tensor], query: Query, offsets: np.ndarray, spans: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Repeat each feature's own bags for the full batch."""
    indices = _integers(inverse[1], "inverse_indices", 2)
    indices = indices[_positions(inverse[0], query, "The inverse_indices")]
    invalid = (indices < 0) | (indices >= np.diff(spans))
    if invalid.any():
        at, sample = np.argwhere(invalid)[0]
        raise IndexError(
            f"The inverse_indices of feature {query.features[at].name!r} name sample "
            f"{indices[at, sample]}, but it has {np.diff(spans[at])[0]} samples."
        )
    bags = (spans[:, :1] + indices).ravel()
    lengths = offsets[bags + 1] - offsets[bags]
    expanded = offsets_of(lengths)
    _check_count(int(expanded[-1]), "values once its bags are repeated")
    picked = np.repeat(offsets[bags] - expanded[:-1], lengths) + np.arange(expanded[-1])
    return picked, expanded, (np.arange(len(spans))[:, None] + [0, 1]) * indices.shape[1]


def _check_not_repeated(inverse: tuple[list[str], torch.Tensor], query: Query) -> None:
    """Sharded TorchRec would repeat the sequences, and unsharded TorchRec would not."""
    names = {feature.name for feature in query.features}
    for key, indices in zip(inverse[0], _integers(inverse[1], "inverse_indices", 2), strict=True):
        if key in names and not np.array_equal(indices, np.arange(len(indices))):
            raise NotImplementedError(
                f"Feature {key!r} has inverse_indices, which an EmbeddingCollection does not "
                "apply. Give it a KeyedJaggedTensor without them, and repeat the sequences before "
                "or after the lookup."
            )


def _weights(features: KeyedJaggedTensor, num_ids: int) -> np.ndarray:
    weights = features.weights_or_none()
    if weights is None or weights.shape != (num_ids,):
        found = "none" if weights is None else f"shape {tuple(weights.shape)}"
        raise ValueError(
            f"A collection with is_weighted=True needs a weight for each of the {num_ids} ids, but "
            f"the KeyedJaggedTensor's weights have {found}."
        )
    return weights.detach().cpu().float().contiguous().numpy()
