"""Convolutions and Fourier transforms."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tpurec.dense.lowerings.registry import Array, aten, lowers


def per_axis(values: Sequence[int] | int, count: int) -> tuple[int, ...]:
    """Torch lets one number stand for all spatial axes."""
    values = [values] if isinstance(values, int) else values
    return tuple(values) * (count // len(values))


@lowers(aten.convolution.default)
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    count, kernel = weight.ndim - 2, weight.shape[2:]
    stride, padding, dilation, output_padding = (
        per_axis(values, count) for values in (stride, padding, dilation, output_padding)
    )
    edges, spread = [(width, width) for width in padding], (1,) * count
    if transposed:
        by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(by_group.reshape(-1, *by_group.shape[2:]), range(2, weight.ndim))
        reach = [d * (k - 1) - p for d, k, p in zip(dilation, kernel, padding, strict=True)]
        edges = [(r, r + extra) for r, extra in zip(reach, output_padding, strict=True)]
        stride, spread = spread, stride
    y = jax.lax.conv_general_dilated(
        x, weight, stride, edges, spread, dilation, feature_group_count=groups
    )
    return y if bias is None else y + bias.reshape(-1, *[1] * count)


@lowers(aten.convolution_backward.default)
def convolution_backward(
    gradient: Array, x: Array, weight: Array, bias_sizes: object, *settings: Any
) -> tuple[Array | None, ...]:
    *settings, wanted = settings  # type: ignore[assignment]
    bias = jnp.zeros(gradient.shape[1], gradient.dtype)
    _, backward = jax.vjp(lambda *operands: convolution(*operands, *settings), x, weight, bias)
    return tuple(g if used else None for g, used in zip(backward(gradient), wanted, strict=True))


# Torch's codes scale by 1, 1/sqrt(n) and 1/n, whichever way the transform goes.
_FORWARD_NORMS = ("backward", "ortho", "forward")
_INVERSE_NORMS = _FORWARD_NORMS[::-1]


@lowers(aten._fft_r2c.default)
def real_to_spectrum(x: Array, dims: Sequence[int], normalization: int, onesided: bool) -> Array:
    transform = jnp.fft.rfftn if onesided else jnp.fft.fftn
    return transform(x, axes=dims, norm=_FORWARD_NORMS[normalization])


@lowers(aten._fft_c2r.default)
def spectrum_to_real(x: Array, dims: Sequence[int], normalization: int, last_size: int) -> Array:
    sizes = [*(x.shape[dim] for dim in dims[:-1]), last_size]
    return jnp.fft.irfftn(x, sizes, dims, _INVERSE_NORMS[normalization])


@lowers(aten._fft_c2c.default)
def complex_transform(x: Array, dims: Sequence[int], normalization: int, forward: bool) -> Array:
    if forward:
        return jnp.fft.fftn(x, axes=dims, norm=_FORWARD_NORMS[normalization])
    return jnp.fft.ifftn(x, axes=dims, norm=_INVERSE_NORMS[normalization])


lowers(aten.complex.default)(lambda real, imaginary: real + 1j * imaginary)
lowers(aten.view_as_real.default)(lambda x: jnp.stack([x.real, x.imag], -1))
lowers(aten.polar.default)(lambda length, angle: length * jnp.exp(1j * angle))
lowers(aten.view_as_complex.default)(lambda x: jax.lax.complex(x[..., 0], x[..., 1]))
