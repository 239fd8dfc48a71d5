"""Semantic ids by residual k-means. Each code quantises what the earlier ones leave of a vector."""

import math
import warnings

import numpy as np
from scipy.cluster.vq import kmeans2, vq

from tpurec.generative import DEPTH, MAX_CODEBOOK_SIZE

_ITERATIONS, _SAMPLES_A_CODE, _BLOCK = 20, 256, 2**14
_LEAST_SPREAD = 1e-3


def choose_codebook_size(items: int, asked: int | None) -> int:
    """By default two codes nearly tell the items apart, so the third is seldom displaced far."""
    size = asked or min(2 ** math.ceil(math.log2(max(items, 4)) / 2), MAX_CODEBOOK_SIZE)
    if size**DEPTH < items:
        raise ValueError(
            f"Three codes of {size} values cannot tell {items:,} items apart. Give a "
            f"--codebook-size of {math.ceil(items ** (1 / DEPTH))} or more."
        )
    return size


def semantic_ids(vectors: np.ndarray, size: int, seed: int) -> np.ndarray:
    """[items, 3] codes below `size`, of which no two rows are equal. Only directions count."""
    random = np.random.default_rng(seed)
    residuals = _unit_length(vectors)
    codes = np.zeros((len(vectors), DEPTH), np.int64)
    prefixes = np.zeros(len(vectors), np.int64)
    for depth in range(DEPTH):
        centres = _fit(residuals, size, random)
        codes[:, depth] = _assign(residuals, centres, prefixes, size ** (DEPTH - 1 - depth))
        residuals -= centres[codes[:, depth]]
        prefixes = prefixes * size + codes[:, depth]
    return codes


def are_alike(vectors: np.ndarray) -> bool:
    """Whether they have next to one direction, as when one of their numbers dwarfs the others."""
    sample = _unit_length(vectors[:: math.ceil(len(vectors) / _BLOCK)])
    return bool(np.median(((sample - np.median(sample, 0)) ** 2).sum(1)) < _LEAST_SPREAD)


def _unit_length(vectors: np.ndarray) -> np.ndarray:
    """Scaled first, as squares may overflow."""
    largest = np.maximum(vectors.max(1), -vectors.min(1))[:, None]
    scaled = np.divide(vectors, np.where(largest, largest, 1), dtype=np.float32)
    scaled /= np.sqrt(np.einsum("ij,ij->i", scaled, scaled)).clip(min=1)[:, None]
    return scaled


def _fit(points: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    sample = points[random.permutation(len(points))[: size * _SAMPLES_A_CODE]]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        return kmeans2(sample, sample[:size], _ITERATIONS, minit="matrix")[0]


def _assign(points: np.ndarray, centres: np.ndarray, prefixes: np.ndarray, room: int) -> np.ndarray:
    """The nearest centres. Of the points with one prefix, at most `room` share a centre: the
    nearest ones stay, and the others take the nearest centre that is not full."""
    blocks = [vq(points[at : at + _BLOCK], centres) for at in range(0, len(points), _BLOCK)]
    codes, distances = map(np.concatenate, zip(*blocks, strict=True))
    order = np.lexsort((distances, codes, prefixes))
    slots = (prefixes * len(centres) + codes)[order]
    stays = np.arange(len(slots)) - np.searchsorted(slots, slots) < room
    slots, half_squares, prefix = slots[stays], (centres**2).sum(1) / 2, -1
    for point in order[~stays]:
        if prefixes[point] != prefix:
            prefix = prefixes[point]
            bounds = prefix * len(centres) + np.arange(len(centres) + 1)
            used = np.diff(np.searchsorted(slots, bounds))
        costs = np.where(used < room, half_squares - centres @ points[point], np.inf)
        codes[point] = costs.argmin()
        used[codes[point]] += 1
    return codes
