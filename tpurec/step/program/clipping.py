"""Clips gradients inside the compiled program, those of ordinarily optimized tables included.

A table's gradient is the sum, for each row, of the gradients of its lookups. The host works out
which ids share a row, and the program adds them up to take the norm.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tpurec.embeddings.batches import IdBatch, Query, terms_of
from tpurec.embeddings.engines.base import Buffers
from tpurec.embeddings.lookup.router import ByStack
from tpurec.embeddings.packing.capacities import Capacities


class Norm(NamedTuple):
    """One norm over some dense parameters and tied tables, and some features of each lookup."""

    order: float
    dense: tuple[int | str, ...]
    reads: tuple[tuple[int, ...], ...]


class Terms(NamedTuple):
    """The terms of rows' gradients: `weights[i]` times `sources[i]` goes to sum `targets[i]`."""

    sources: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


class NormInputs(NamedTuple):
    """A norm's operands: `terms` by width and lookup, and where each lookup's features end."""

    limit: np.float32
    terms: dict[int, dict[int, Terms]]
    ends: list[np.ndarray]


class Learned(NamedTuple):
    """A lookup's ids at their owners, its result's gradient, and its position weights if any."""

    dist_input: ByStack[Buffers]
    gradient: jax.Array
    position_weights: jax.Array | None


def norm_inputs(
    norm: Norm,
    limit: float,
    lookups: Sequence[tuple[int, Query, IdBatch]],
    capacities: Capacities,
    compile_key: Hashable,
) -> NormInputs:
    """`lookups` give the number of their collection, their query and their ids."""
    found: dict[tuple[int, int], list[Terms]] = defaultdict(list)
    first_rows: dict[tuple[int, str], int] = {}
    num_rows = 0
    for number, ((collection, query, batch), own) in enumerate(
        zip(lookups, norm.reads, strict=True)
    ):
        for width, reads in _by_width(query, own).items():
            for place, index in enumerate(reads):
                read = query.features[index]
                first = first_rows.setdefault((collection, read.table), num_rows)
                num_rows = max(num_rows, first + read.num_embeddings)
                sources, ids, weights = terms_of(query, batch, index)
                weights = np.ones(len(ids)) if weights is None else weights
                sources = sources * len(reads) + place if query.pooled else sources
                found[width, number].append(Terms(sources, first + ids, weights))
    joined = {
        key: Terms(*map(np.concatenate, zip(*own, strict=True))) for key, own in found.items()
    }
    sizes = capacities.fit_all(
        {(norm, *key): len(own.weights) for key, own in joined.items()}, compile_key
    )
    terms: dict[int, dict[int, Terms]] = {}
    for width in {width for width, _ in joined}:
        group = {number: own for (other, number), own in joined.items() if other == width}
        rows = np.unique(np.concatenate([own.targets for own in group.values()]))
        terms[width] = {
            number: pad_terms(own, np.searchsorted(rows, own.targets), sizes[norm, width, number])
            for number, own in group.items()
        }
    ends = [np.cumsum(batch.id_counts, dtype=np.int32) for _, _, batch in lookups]
    return NormInputs(np.float32(limit), terms, ends)


def clip(
    norm: Norm,
    inputs: NormInputs,
    queries: Sequence[Query],
    dense: dict[Any, jax.Array],
    learned: Sequence[Learned],
) -> tuple[jax.Array, dict[Any, jax.Array], list[Learned]]:
    """The norm, and the gradients after `clip_grad_norm_`."""
    parts = [dense[position] for position in norm.dense]
    for width, by_lookup in inputs.terms.items():
        sums = jnp.zeros((sum(len(terms.weights) for terms in by_lookup.values()), width))
        for number, (sources, targets, weights) in by_lookup.items():
            query, (_, gradient, position_weights) = queries[number], learned[number]
            if query.pooled:
                firsts = query.first_columns[_by_width(query, norm.reads[number])[width]]
                gradient = gradient[:, firsts[:, None] + np.arange(width)].reshape(-1, width)
            if position_weights is not None:
                weights = position_weights[weights.astype(jnp.int32)]  # type: ignore[assignment]
            sums = sums.at[targets].add(gradient[sources] * weights[:, None], mode="drop")
        parts.append(sums)
    norms = [jnp.linalg.norm(x.astype(jnp.float32).ravel(), norm.order) for x in parts if x.size]
    total = jnp.linalg.norm(jnp.array(norms), norm.order)
    factor = jnp.where(inputs.limit < jnp.inf, jnp.minimum(inputs.limit / (total + 1e-6), 1), 1)

    scaled = []
    for query, reads, ends, one in zip(queries, norm.reads, inputs.ends, learned, strict=True):
        is_clipped = np.isin(np.arange(len(query.features)), reads)
        if query.pooled:
            mask: ArrayLike = np.repeat(is_clipped, [read.embedding_dim for read in query.features])
        else:
            read_of_row = jnp.searchsorted(ends, jnp.arange(len(one.gradient)), side="right")
            mask = jnp.asarray(is_clipped)[read_of_row, None]
        scaled.append(one._replace(gradient=one.gradient * jnp.where(mask, factor, 1)))
    return total, dense | {at: dense[at] * factor for at in norm.dense}, scaled


def _by_width(query: Query, reads: Sequence[int]) -> dict[int, list[int]]:
    groups = defaultdict(list)
    for index in reads:
        groups[query.features[index].embedding_dim].append(index)
    return groups


def pad_terms(terms: Terms, targets: np.ndarray, size: int) -> Terms:
    spare = (0, size - len(targets))
    return Terms(
        np.pad(terms.sources, spare).astype(np.int32),
        np.pad(targets, spare, constant_values=np.iinfo(np.int32).max).astype(np.int32),
        np.pad(terms.weights, spare).astype(np.float32),
    )
