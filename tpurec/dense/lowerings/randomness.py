"""Random operators. They follow torch's distributions, but not its streams of numbers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from tpurec.dense.lowerings.registry import Array, Scalar, aten, floating, lowers, next_key, require
from tpurec.tensors.conversion import jax_dtype


def _draws(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function that takes a key before the operator's arguments."""

    def register(draw: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(draw)
        def lowering(*args: Any, generator: object = None, **kwargs: Any) -> Any:
            if generator is not None:
                raise NotImplementedError(
                    "A compiled step cannot draw from a torch.Generator of the model's own. Leave "
                    "generator= out, and seed with torch.manual_seed."
                )
            return draw(next_key(), *args, **kwargs)

        lowers(*operators)(lowering)
        return draw

    return register


def _shape(size_or_like: Any) -> Sequence[int]:
    return getattr(size_or_like, "shape", size_or_like)


@_draws(aten.rand.default, aten.rand.generator, aten.rand_like.default)
def rand(
    key: Array, like: Array | Sequence[int], dtype: torch.dtype | None = None, **_: object
) -> Array:
    # Drawn in the result's own type, since rounding to it could give 1.
    own = jax_dtype(dtype) if dtype else getattr(like, "dtype", jnp.float32)
    return jax.random.uniform(key, _shape(like), own)


@_draws(aten.uniform.default)
def uniform(key: Array, like: Array, low: float = 0.0, high: float = 1.0) -> Array:
    return low + (high - low) * rand(key, like)


@_draws(aten.randn.default, aten.randn.generator, aten.randn_like.default)
def randn(key: Array, like: Array | Sequence[int], **_: object) -> Array:
    return jax.random.normal(key, _shape(like), jnp.float32)


@_draws(aten.normal_functional.default)
def normal_like(key: Array, like: Array, mean: float = 0.0, std: float = 1.0) -> Array:
    return mean + std * randn(key, like)


@_draws(
    aten.normal.Tensor_float,
    aten.normal.float_Tensor,
    aten.normal.Tensor_Tensor,
    aten.normal.float_float,
)
def normal(
    key: Array, mean: Scalar, std: Scalar = 1.0, size: Sequence[int] | None = None, **_: object
) -> Array:
    shape = jnp.broadcast_shapes(jnp.shape(mean), jnp.shape(std)) if size is None else size
    return jax.lax.stop_gradient(mean + std * randn(key, shape))


@_draws(aten.exponential.default)
def exponential(key: Array, like: Array, rate: float = 1.0) -> Array:
    positive = jax.random.uniform(key, like.shape, jnp.float32, 2.0**-24, 1)
    return -jnp.log(positive) / rate


@_draws(aten.randint.low, aten.randint.low_generator)
def randint(key: Array, low: int, high: int, size: Sequence[int], **_: object) -> Array:
    return jax.random.randint(key, size, low, high)


@_draws(aten.randint.default, aten.randint.generator)
def randint_below(key: Array, high: int, size: Sequence[int], **_: object) -> Array:
    return randint(key, 0, high, size)


@_draws(aten.randint_like.default, aten.randint_like.low_dtype, getattr(aten.random, "from"))
@_draws(aten.random.to)
def randint_like(key: Array, like: Array, *bounds: int, **_: object) -> Array:
    low, high = (0, *bounds)[-2:]
    return randint(key, low, high, like.shape)


@_draws(aten.random.default)
def any_whole_number(key: Array, like: Array) -> Array:
    if jnp.issubdtype(like.dtype, jnp.floating):
        return randint(key, 0, 2 ** (jnp.finfo(like.dtype).nmant + 1) + 1, like.shape)
    if like.dtype == bool:
        return randint(key, 0, 2, like.shape)
    bits = jax.random.bits(key, like.shape, f"uint{like.dtype.itemsize * 8}")
    return bits.astype(like.dtype) & jnp.iinfo(like.dtype).max


@_draws(aten.randperm.default, aten.randperm.generator)
def permutation(key: Array, n: int, **_: object) -> Array:
    return jax.random.permutation(key, n)


@_draws(aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli_like(key: Array, like: Array, p: Scalar = 0.5) -> Array:
    require((p >= 0) & (p <= 1), "a probability is outside [0, 1].")
    return rand(key, like.shape) < p


@_draws(aten.bernoulli.default)
def bernoulli(key: Array, p: Array) -> Array:
    return bernoulli_like(key, p, p)


@_draws(aten.multinomial.default)
def multinomial(key: Array, weights: Array, count: int, replacement: bool = False) -> Array:
    require((weights >= 0).all() & (weights.sum(-1) > 0).all(), "weights are negative or all 0.")
    logits = jnp.log(floating(jax.lax.stop_gradient(weights)))
    if replacement:
        return jax.random.categorical(key, logits[..., None, :], shape=(*logits.shape[:-1], count))
    return jax.lax.top_k(logits + jax.random.gumbel(key, logits.shape, logits.dtype), count)[1]


@lowers(aten.native_dropout.default)
def dropout(x: Array, p: float, train: bool | None) -> tuple[Array, Array]:
    if train is False:
        return x, jnp.ones(x.shape, bool)
    kept = rand(next_key(), x.shape) >= p
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept
