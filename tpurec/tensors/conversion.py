"""Hands arrays between torch and JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import torch


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """XLA programs compute in 32 bits, unless JAX is told to keep 64."""
    return jax.dtypes.canonicalize_dtype(jnp.dtype(str(dtype).removeprefix("torch.")))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy for JAX, which on its own would cut 64-bit integers short without a word."""
    values, dtype = tensor.detach().cpu(), jax_dtype(tensor.dtype)
    if values.dtype == torch.int64 and dtype != np.int64 and values.numel():
        low, high = values.aminmax()
        if low < -(2**31) or high >= 2**31:
            raise OverflowError(
                f"A dense input holds {int(high if high >= 2**31 else low)}, but the compiled "
                "tower computes with 32-bit integers. Scale it or convert it to float first."
            )
    values = values.float() if values.dtype == torch.bfloat16 else values
    return np.array(values.numpy(), dtype, order="C")


def to_torch(array: jax.Array) -> torch.Tensor:
    """A CPU tensor, which shares memory with an array on a lone CPU device."""
    device, *others = array.sharding.device_set
    if not others and device.platform == "cpu":  # type: ignore[attr-defined]
        return torch.from_dlpack(array.block_until_ready())
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(np.array(array).view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(array))
