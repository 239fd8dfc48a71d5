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

from tpurec.embeddings.batches import IdBatch, Query, terms_of
from tpurec.step.capacities import Capacities


class Norm(NamedTuple):
    """One norm over some dense parameters, and over some reads of each lookup that learns."""

    order: float
    dense: tuple[int, ...]
    reads: tuple[tuple[int, ...], ...]


class Terms(NamedTuple):
    """Term i adds `per_sample_weights[i]` times row `sources[i]` of a lookup's gradient to sum `targets[i]`."""

    sources: Any
    targets: Any
    per_sample_weights: Any


class NormInputs(NamedTuple):
    """`terms` is keyed by width and lookup. `ends` holds where each lookup's reads end."""

    limit: Any
    terms: dict[int, dict[int, Terms]]
    ends: list[Any]


class Learned(NamedTuple):
    """A lookup's ids at their owners, its result's gradient, and its position weights if any."""

    dist_input: Any
    gradient: jax.Array
    position_weights: jax.Array | None


def norm_inputs(
    norm: Norm,
    limit: float,
    lookups: Sequence[tuple[int, Query, IdBatch]],
    capacities: Capacities,
    occasion: Hashable,
) -> NormInputs:
    """`lookups` give the number of their collection, their query and their ids."""
    found: dict[tuple[int, int], list[Terms]] = defaultdict(list)
    first_rows: dict[tuple[int, str], int] = {}
    num_rows = 0
    for number, ((collection, query, batch), own) in enumerate(
        zip(lookups, norm.reads, strict=True)
    ):
        for width, reads in _by_width(query, own).items():
            for lane, index in enumerate(reads):
                read = query.features[index]
                first = first_rows.setdefault((collection, read.table), num_rows)
                num_rows = max(num_rows, first + read.num_embeddings)
                sources, ids, per_sample_weights = terms_of(query, batch, index)
                per_sample_weights = (
                    np.ones(len(ids)) if per_sample_weights is None else per_sample_weights
                )
                sources = sources * len(reads) + lane if query.pooled else sources
                found[width, number].append(Terms(sources, first + ids, per_sample_weights))
    joined = {
        key: Terms(*map(np.concatenate, zip(*own, strict=True))) for key, own in found.items()
    }
    sizes = capacities.fit(
        {(norm, *key): len(own.per_sample_weights) for key, own in joined.items()}, occasion
    )
    terms: dict[int, dict[int, Terms]] = {}
    for width in {width for width, _ in joined}:
        group = {number: own for (other, number), own in joined.items() if other == width}
        rows = np.unique(np.concatenate([own.targets for own in group.values()]))
        terms[width] = {
            number: _pad(own, np.searchsorted(rows, own.targets), sizes[norm, width, number])
            for number, own in group.items()
        }
    ends = [np.cumsum(batch.id_counts, dtype=np.int32) for _, _, batch in lookups]
    return NormInputs(np.float32(limit), terms, ends)


def clip(
    norm: Norm,
    inputs: NormInputs,
    queries: Sequence[Query],
    dense: dict[int, jax.Array],
    learned: Sequence[Learned],
) -> tuple[jax.Array, dict[int, jax.Array], list[Learned]]:
    """The norm, and the gradients after `clip_grad_norm_`."""
    parts = [dense[position] for position in norm.dense]
    for width, by_lookup in inputs.terms.items():
        sums = jnp.zeros(
            (sum(len(terms.per_sample_weights) for terms in by_lookup.values()), width)
        )
        for number, (sources, targets, per_sample_weights) in by_lookup.items():
            query, (_, gradient, position_weights) = queries[number], learned[number]
            if query.pooled:
                firsts = query.first_columns[_by_width(query, norm.reads[number])[width]]
                gradient = gradient[:, firsts[:, None] + np.arange(width)].reshape(-1, width)
            if position_weights is not None:
                per_sample_weights = position_weights[per_sample_weights.astype(jnp.int32)]
            sums = sums.at[targets].add(
                gradient[sources] * per_sample_weights[:, None], mode="drop"
            )
        parts.append(sums)
    norms = [jnp.linalg.norm(x.astype(jnp.float32).ravel(), norm.order) for x in parts if x.size]
    total = jnp.linalg.norm(jnp.array(norms), norm.order)
    factor = jnp.where(inputs.limit < jnp.inf, jnp.minimum(inputs.limit / (total + 1e-6), 1), 1)

    scaled = []
    for query, reads, ends, one in zip(queries, norm.reads, inputs.ends, learned, strict=True):
        is_clipped = np.isin(np.arange(len(query.features)), reads)
        if query.pooled:
            mask: Any = np.repeat(is_clipped, [read.embedding_dim for read in query.features])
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


def _pad(terms: Terms, targets: np.ndarray, size: int) -> Terms:
    spare = (0, size - len(targets))
    return Terms(
        np.pad(terms.sources, spare).astype(np.int32),
        np.pad(targets, spare, constant_values=np.iinfo(np.int32).max).astype(np.int32),
        np.pad(terms.per_sample_weights, spare).astype(np.float32),
    )
