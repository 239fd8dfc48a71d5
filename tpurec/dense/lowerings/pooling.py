"""Average and max pooling over the last axes."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpurec.dense.lowerings.convolution import per_axis
from tpurec.dense.lowerings.registry import LOWERINGS, Array, aten, floating, lowers

_Window = int | Sequence[int]
"""A setting of a window: one for all axes, or one for each."""


def _windows(
    sizes: Sequence[int],
    kernel: _Window,
    stride: _Window,
    padding: _Window,
    dilation: _Window,
    ceil_mode: bool,
) -> Iterator[np.ndarray]:
    """For each axis, the positions [window, tap] that are read, those in the padding included."""
    settings = (per_axis(v, len(sizes)) for v in (kernel, stride or kernel, padding, dilation))
    for size, taps, step, edge, gap in zip(sizes, *settings, strict=True):
        room = size + 2 * edge - gap * (taps - 1) - 1
        starts = np.arange((room + (step - 1) * ceil_mode) // step + 1) * step - edge
        yield starts[starts < size, None] + gap * np.arange(taps)


def mix_axes(x: Array, matrices: Sequence[np.ndarray]) -> Array:
    """Replace the last axes, each by the weighted sums that its matrix [new, old] gives."""
    x = floating(x)
    for axis, matrix in enumerate(matrices, x.ndim - len(matrices)):
        # Only the taps that count are read, so that an infinity does not spread as NaN.
        taps = np.argsort(matrix == 0, axis=1, stable=True)[:, : (matrix != 0).sum(1).max()]
        shares = np.take_along_axis(matrix, taps, 1).astype(x.dtype)
        read = jnp.moveaxis(x, axis, -1)[..., taps]
        x = jnp.moveaxis((jnp.where(shares != 0, read, 0) * shares).sum(-1), -1, axis)
    return x


def _average(
    count: int,
    x: Array,
    kernel: _Window,
    stride: _Window = (),
    padding: _Window = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    sizes, matrices = x.shape[-count:], []
    windows = _windows(sizes, kernel, stride, padding, 1, ceil_mode)
    for size, edge, taps in zip(sizes, per_axis(padding, count), windows, strict=True):
        inside = (taps[..., None] == np.arange(size)).sum(1)
        counted = (taps < size + edge).sum(1) if count_include_pad else inside.sum(1)
        matrices.append(inside if divisor_override else inside / counted[:, None])
    return mix_axes(x, matrices) / (divisor_override or 1)


@lowers(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_average(x: Array, output_size: Sequence[int]) -> Array:
    matrices = []
    for old, new in zip(x.shape[-len(output_size) :], output_size, strict=True):
        window, place = np.ogrid[:new, :old]
        inside = (place >= window * old // new) & (place * new < (window + 1) * old)
        matrices.append(inside / inside.sum(1, keepdims=True))
    return mix_axes(x, matrices)


def _maximum(
    count: int,
    x: Array,
    kernel: _Window,
    stride: _Window = (),
    padding: _Window = 0,
    dilation: _Window = 1,
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    sizes = x.shape[-count:]
    places = np.zeros([1] * 2 * count, np.int32)  # [*windows, *taps], into the flattened axes
    for axis, taps in enumerate(_windows(sizes, kernel, stride, padding, dilation, ceil_mode)):
        # A tap in the padding repeats its nearest real one, which cannot change a maximum.
        real = (taps >= 0) & (taps < sizes[axis])
        first = np.where(real, taps, sizes[axis] - 1).min(1, keepdims=True)
        taps = taps.clip(first, np.where(real, taps, 0).max(1, keepdims=True))
        others = tuple(other for other in range(2 * count) if other % count != axis)
        places = places * sizes[axis] + np.expand_dims(taps, others)
    places = places.reshape(*places.shape[:count], -1)
    read = x.reshape(*x.shape[:-count], math.prod(sizes))[..., places]
    best = read.argmax(-1, keepdims=True)
    values, indices = (
        jnp.take_along_axis(part, best, -1)[..., 0]
        for part in (read, jnp.broadcast_to(places, read.shape))
    )
    return values, indices


def _backward(forward: Any, gradient: Array, x: Array, *settings: Any) -> Array:
    return jax.vjp(lambda x: forward(x, *settings), floating(x))[1](floating(gradient))[0]


def _adaptive_backward(count: int, gradient: Array, x: Array) -> Array:
    return _backward(adaptive_average, gradient, x, gradient.shape[-count:])


def _maximum_backward(count: int, gradient: Array, x: Array, *settings: Any) -> Array:
    planes = math.prod(x.shape[:-count])
    indices, gradient = (part.reshape(planes, -1) for part in (settings[-1], gradient))
    zeros = jnp.zeros_like(x).reshape(planes, -1)
    return zeros.at[jnp.arange(planes)[:, None], indices].add(gradient).reshape(x.shape)


for _count in (2, 3):
    _averaging = functools.partial(_average, _count)
    _by_name: dict[str, Callable] = {
        "avg_pool{}d": _averaging,
        "avg_pool{}d_backward": functools.partial(_backward, _averaging),
        "_adaptive_avg_pool{}d_backward": functools.partial(_adaptive_backward, _count),
        "max_pool{}d_with_indices": functools.partial(_maximum, _count),
        "max_pool{}d_with_indices_backward": functools.partial(_maximum_backward, _count),
    }
    for _name, _lowering in _by_name.items():
        LOWERINGS[getattr(aten, _name.format(_count)).default] = _lowering
