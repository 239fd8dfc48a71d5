"""Seeds a graph's random operators from torch's generator, so that `manual_seed` repeats them."""

import jax
import numpy as np
import torch

from tpurec.dense.graph import Graph


def draw_seed(graph: Graph) -> np.ndarray:
    """Torch's generator is left alone unless the graph draws."""
    if not graph.is_random:
        return np.zeros(2, np.uint32)
    return torch.randint(2**32, (2,), device="cpu").numpy().astype(np.uint32)


def key_of(seed: jax.Array | np.ndarray) -> jax.Array:
    return jax.random.wrap_key_data(jax.numpy.asarray(seed), impl="threefry2x32")
