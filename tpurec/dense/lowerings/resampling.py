"""Resizing of images, and sampling between their pixels."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tpurec.dense.lowerings.elementwise import clamp
from tpurec.dense.lowerings.pooling import mix_axes
from tpurec.dense.lowerings.registry import Array, aten, lowers

_BILINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2


def _axes(
    x: Array, sizes: Sequence[int] | None, factors: Any
) -> Iterator[tuple[int, int, np.float32]]:
    """Each spatial axis's old size, new size, and step in the old for a step in the new."""
    for axis, old in enumerate(x.shape[2:]):
        new = sizes[axis] if sizes else int(old * factors[axis])
        yield old, new, np.float32(1 / factors[axis] if factors else old / new)


@lowers(aten.upsample_nearest2d.vec)
def resize_nearest(x: Array, sizes: Sequence[int] | None, factors: Sequence[float] | None) -> Array:
    for axis, (old, new, step) in enumerate(_axes(x, sizes, factors), 2):
        places = (np.arange(new, dtype=np.float32) * step).astype(np.int32)
        x = jnp.take(x, places.clip(max=old - 1), axis)
    return x


@lowers(aten.upsample_bilinear2d.vec)
def resize_linear(
    x: Array, sizes: Sequence[int] | None, align_corners: bool, factors: Sequence[float] | None
) -> Array:
    matrices = []
    for old, new, step in _axes(x, sizes, factors):
        if align_corners or old == new:
            places = np.linspace(0, old - 1, new)
        else:
            places = ((np.arange(new) + 0.5) * step - 0.5).clip(0, old - 1)
        matrices.append((1 - abs(places[:, None] - np.arange(old))).clip(0))
    return mix_axes(x, matrices)


@lowers(aten.grid_sampler_2d.default)
def sample_grid(
    x: Array, grid: Array, interpolation: int, padding: int, align_corners: bool
) -> Array:
    def confine(place: Array, size: int) -> Array:
        if padding == _REFLECTION:
            low, span = (0, size - 1) if align_corners else (-0.5, size)
            place = low + span - abs((place - low) % max(2 * span, 1) - span)
        return place if padding == _ZEROS else clamp(place, 0, size - 1)

    def taps(unit: Array, size: int) -> list[tuple[Array, Array]]:
        """The pixels along one axis that a point reads, and their weights."""
        place = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        if interpolation == _NEAREST:
            return [(jnp.round(confine(place, size)), jnp.ones_like(place))]
        place = confine(place, size) if interpolation == _BILINEAR else place
        below = jnp.floor(place)
        if interpolation == _BILINEAR:
            return [(below, below + 1 - place), (below + 1, place - below)]
        return [(confine(below + n, size), _cubic(abs(place - below - n))) for n in range(-1, 3)]

    height, width = x.shape[2:]
    samples, total = jnp.arange(len(x))[:, None, None], jnp.zeros(())
    for (row, row_weight), (column, column_weight) in itertools.product(
        taps(grid[..., 1], height), taps(grid[..., 0], width)
    ):
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        pixels = x[samples, :, row.astype(int), column.astype(int)]
        total += jnp.where(inside[..., None], pixels, 0) * (row_weight * column_weight)[..., None]
    return jnp.moveaxis(total, -1, 1)


def _cubic(distance: Array) -> Array:
    """Keys's kernel, with torch's a = -0.75."""
    near = (1.25 * distance - 2.25) * distance**2 + 1
    return jnp.where(distance <= 1, near, -0.75 * (((distance - 5) * distance + 8) * distance - 4))
