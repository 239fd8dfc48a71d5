"""Table contents that are described rather than held, so devices can make their own rows."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p
from jax.scipy.special import ndtri

from tpurec.embeddings.runtime.messages import sendable


@sendable
class Fill(NamedTuple):
    """Each element is `shift + scale * x`, with x uniform on (0, 1) or standard normal."""

    shift: float = 0.0
    scale: float = 0.0
    distribution: Literal["uniform", "normal"] = "uniform"
    seed: int = 0


def draw(distribution: str, seeds: jax.Array, ids: jax.Array, columns: jax.Array) -> jax.Array:
    """Samples that depend on seed, id and column alone, and so not on the plan."""
    counters = (x.astype(jnp.uint32) for x in (seeds, jnp.zeros(()), ids, columns))
    bits, _ = threefry2x32_p.bind(*jnp.broadcast_arrays(*counters))
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23
    return ndtri(uniform) if distribution == "normal" else uniform
