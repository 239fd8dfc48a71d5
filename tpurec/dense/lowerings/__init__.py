"""ATen operators as JAX functions, by family. JAX differentiates them."""

from tpurec.dense.lowerings import elementwise, indexing, layers, reductions, shapes
from tpurec.dense.lowerings.registry import LOWERINGS

__all__ = ["LOWERINGS", "elementwise", "indexing", "layers", "reductions", "shapes"]
