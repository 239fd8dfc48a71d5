"""Table contents that are described rather than held, so devices can make their own rows."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p
from jax.scipy.special import ndtri

from tpurec.embeddings.runtime.messages import sendable


@sendable
class Fill(NamedTuple):
    """A table whose elements are `shift + scale * x`, for x uniform on (0, 1) or normal."""

    shift: float = 0.0
    scale: float = 0.0
    distribution: Literal["uniform", "normal"] = "uniform"
    seed: int = 0


def wide_ids(rows: jax.Array, owners: jax.Array, rank: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The high and low 32 bits of `rows * owners + rank`, for up to 2^16 owners."""
    rows, owners, rank = (x.astype(jnp.uint32) for x in (rows, owners, rank))
    carry = ((rows & 0xFFFF) * owners + rank) >> 16
    return ((rows >> 16) * owners + carry) >> 16, rows * owners + rank


def draw(
    distribution: str, seeds: jax.Array, ids: tuple[jax.Array, jax.Array], columns: jax.Array
) -> jax.Array:
    """Samples that depend on seed, id and column alone, and so not on the plan."""
    counters = (x.astype(jnp.uint32) for x in (seeds, *ids, columns))
    bits, _ = threefry2x32_p.bind(*jnp.broadcast_arrays(*counters))
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23
    return ndtri(uniform) if distribution == "normal" else uniform
