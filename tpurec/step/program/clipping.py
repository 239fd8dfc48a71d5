"""Clips gradients inside the compiled program, those of ordinarily optimized tables included.

A table's gradient is the sum, for each row, of the gradients of its lookups. The host works out
which ids share a row, and each device adds up its share of the rows to take their norm.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from tpurec.embeddings.batches import IdBatch, Query, sort_by_row, terms_of
from tpurec.embeddings.engines.base import Buffers, local_block
from tpurec.embeddings.kernels.operands import PADDING, Entries
from tpurec.embeddings.lookup.router import ByStack, ColumnSelection
from tpurec.embeddings.packing.capacities import Capacities
from tpurec.embeddings.runtime.mesh import REPLICATED, SHARDED, on_each_device
from tpurec.embeddings.runtime.targets import choose_backend
from tpurec.embeddings.storage import NativeStorage, Storage

_Gradients = dict[int, tuple[jax.Array, jax.Array | None]]
"""For some lookups, the rows of their gradients, and their position weights if any."""


class Norm(NamedTuple):
    """One norm over some dense parameters and tied tables, and some features of each lookup."""

    order: float
    dense: tuple[int | str, ...]
    reads: tuple[tuple[int, ...], ...]


class NormTerms(NamedTuple):
    """The terms of rows' gradients, as [device, place]. Those of one sum are adjacent.

    `weights[i]` times row `sources[i]` of the gradient of `lookups[i]` goes to sum `targets[i]`.
    """

    lookups: np.ndarray
    sources: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


class NormInputs(NamedTuple):
    """A norm's operands: `terms` by width, and where each lookup's features end."""

    limit: np.float32
    terms: dict[int, NormTerms]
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
    devices: int,
    capacities: Capacities,
    compile_key: Hashable,
) -> NormInputs:
    """`lookups` give the number of their collection, their query and their ids."""
    if norm.order <= 0 and any(norm.reads):
        raise NotImplementedError(
            f"A compiled step cannot clip tables by a norm_type of {norm.order:g}. Use one above 0."
        )
    found: dict[int, list[NormTerms]] = defaultdict(list)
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
                sources = sources * len(reads) + place if query.pooled else sources
                numbers = np.full(len(ids), number, np.int32)
                found[width].append(NormTerms(numbers, sources, first + ids, weights))
    shares = {
        width: _shares(NormTerms(*map(np.concatenate, zip(*own, strict=True))), devices)
        for width, own in found.items()
    }
    needs = {(norm, width): int(counts.max()) for width, (_, counts) in shares.items()}
    sizes = capacities.fit_all(needs, compile_key)
    terms = {width: _spread(*own, sizes[norm, width]) for width, own in shares.items()}
    ends = [np.cumsum(batch.id_counts, dtype=np.int32) for _, _, batch in lookups]
    return NormInputs(np.float32(limit), terms, ends)


def clip(
    norm: Norm,
    inputs: NormInputs,
    queries: Sequence[Query],
    dense: dict[Any, jax.Array],
    learned: Sequence[Learned],
    mesh: Mesh,
) -> tuple[jax.Array, dict[Any, jax.Array], list[Learned]]:
    """The norm, and the gradients after `clip_grad_norm_`."""
    parts = [dense[position] for position in norm.dense]
    for width, terms in inputs.terms.items():
        by_lookup = {}
        for number, (query, reads) in enumerate(zip(queries, norm.reads, strict=True)):
            _, gradient, position_weights = learned[number]
            if own := _by_width(query, reads).get(width):
                if query.pooled:
                    columns = query.first_columns[own][:, None] + np.arange(width)
                    gradient = ColumnSelection(columns.ravel()).of(gradient).reshape(-1, width)
                by_lookup[number] = gradient, position_weights
        parts.append(_norms_by_device(terms, by_lookup, norm.order, mesh))
    total = _norm(jnp.array([_norm(x, norm.order) for x in parts if x.size]), norm.order)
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


def _norm(values: jax.Array, order: float) -> jax.Array:
    total = jnp.linalg.norm(values.astype(jnp.float32).ravel(), order)
    # A maximum across devices passes over NaN.
    return jnp.where(jnp.isnan(values).any(), jnp.nan, total) if np.isinf(order) else total


def _by_width(query: Query, reads: Sequence[int]) -> dict[int, list[int]]:
    groups = defaultdict(list)
    for index in reads:
        groups[query.features[index].embedding_dim].append(index)
    return groups


def _shares(terms: NormTerms, devices: int) -> tuple[NormTerms, np.ndarray]:
    """The terms in order of their targets, and how many each device takes, about equally.

    Each device numbers its own sums from 0.
    """
    order, offsets = sort_by_row(terms.targets)
    first_sums = np.searchsorted(offsets, np.arange(devices + 1) * len(order) // devices)
    sums = np.arange(len(offsets) - 1) - np.repeat(first_sums[:-1], np.diff(first_sums))
    targets = np.repeat(sums, np.diff(offsets))
    in_order = NormTerms(terms.lookups[order], terms.sources[order], targets, terms.weights[order])
    return in_order, np.diff(offsets[first_sums])


def _spread(terms: NormTerms, counts: np.ndarray, size: int) -> NormTerms:
    is_used, zero = np.arange(size) < counts[:, None], np.int32(0)
    spread = NormTerms(
        *(np.full(is_used.shape, own) for own in (zero, zero, PADDING, np.float32(0)))
    )
    for field, values in zip(spread, terms, strict=True):
        field[is_used] = values
    return spread


def _norms_by_device(
    terms: NormTerms, by_lookup: _Gradients, order: float, mesh: Mesh
) -> jax.Array:
    """The norm of each device's sums, for which it gathers the whole gradients."""
    kind = NativeStorage if choose_backend(mesh).kernels == "numba" else Storage

    def on_device(terms: Any, by_lookup: _Gradients) -> jax.Array:
        lookups, sources, targets, given = local_block(terms)
        first_rows, weights, num_rows = np.zeros(max(by_lookup) + 1, np.int32), given, 0
        for number, (gradient, vector) in by_lookup.items():
            first_rows[number], num_rows = num_rows, num_rows + len(gradient)
            if vector is not None:
                weights = jnp.where(lookups == number, vector[given.astype(jnp.int32)], weights)
        gradients = jnp.concatenate([gradient for gradient, _ in by_lookup.values()])
        entries = Entries(sources + jnp.asarray(first_rows)[lookups], targets, weights)
        storage = kind(mesh, num_rows, gradients.shape[1:], "float32")
        return _norm(storage.pool(gradients, entries, len(targets)), order)[None]

    return on_each_device(on_device, mesh, (SHARDED, REPLICATED))(terms, by_lookup)
