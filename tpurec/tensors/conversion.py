"""Hands arrays between torch and JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch

_SMALL_BYTES = 2**16
"""Copying so few is quicker than sharing them."""

_BFLOAT16 = np.dtype(jnp.bfloat16)  # NumPy would swallow a Ctrl-C while it converts the class


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """XLA programs compute in 32 bits, unless JAX is told to keep 64."""
    return _canonical(dtype, jax.config.jax_enable_x64)


@functools.cache
def _canonical(dtype: torch.dtype, has_64_bits: bool) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(jnp.dtype(str(dtype).removeprefix("torch.")))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy for JAX, which on its own would cut 64-bit integers short without a word."""
    dtype = tensor.dtype
    values = (tensor.float() if dtype == torch.bfloat16 else tensor).numpy(force=True)
    copy = np.array(values, jax_dtype(dtype), order="C")
    if dtype == torch.int64 and (is_cut := copy != values).any():
        raise OverflowError(
            f"The integer {values[is_cut][0]} must go to the devices, which compute with 32 "
            "bits. Bring it into range before it meets the weights, as by subtracting an origin. "
            "To choose among large ids, return their positions, and index them after the step."
        )
    return copy


def to_torch(array: jax.Array, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A CPU tensor, which shares memory with a large array on a lone CPU device."""
    values = np.asarray(array)
    if values.nbytes > _SMALL_BYTES and _is_on_lone_cpu(array):
        tensor = torch.from_dlpack(array)
    elif values.dtype == _BFLOAT16:
        tensor = torch.from_numpy(values.view(np.int16).copy()).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(values.astype(np.int64 if dtype == torch.int64 else values.dtype))
    return tensor if dtype in (None, tensor.dtype) else tensor.to(dtype)


def _is_on_lone_cpu(array: jax.Array) -> bool:
    device, *others = array.sharding.device_set
    return not others and device.platform == "cpu"  # type: ignore[attr-defined]
