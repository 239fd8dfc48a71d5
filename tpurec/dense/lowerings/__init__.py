"""ATen operators as JAX functions, by family. JAX differentiates them."""

from tpurec.dense.lowerings import (  # noqa: F401  # they register themselves
    activations,
    bags,
    convolution,
    elementwise,
    factories,
    indexing,
    jagged,
    layers,
    normalization,
    ordering,
    pooling,
    randomness,
    reductions,
    resampling,
    scattering,
    shapes,
)
from tpurec.dense.lowerings.registry import LOWERINGS, register_lowering

__all__ = ["LOWERINGS", "register_lowering"]
