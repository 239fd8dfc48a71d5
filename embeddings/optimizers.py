"""Every optimizer, written once for all kernels and for the dense tower.

A formula speaks of one element. Numba compiles it for scalars and JAX traces it for arrays, so
it may use arithmetic and the helpers below, and its constants must be float32.

Legend: w weight, g gradient, m first moment, v second moment, s settings.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

Value = Any
"""A float32 in a Numba kernel, and an array [..., columns] in a program."""

Sums = tuple[Value, Value, Value, Value]

ZERO, ONE = np.float32(0), np.float32(1)


class Settings(NamedTuple):
    """One table's settings for one step. They are data, so a change recompiles nothing."""

    active: Value = 0.0
    every_row: Value = 0.0  # 1 if rows without a gradient move too
    lr: Value = 0.0
    sign: Value = 1.0  # -1 to maximize
    max_gradient: Value = np.inf
    l2: Value = 0.0  # weight decay that is added to the gradient
    decay: Value = 0.0  # weight decay that bypasses the moments
    eps: Value = 0.0
    m_keep: Value = 0.0
    m_gain: Value = 1.0
    v_keep: Value = 1.0
    v_gain: Value = 1.0
    m_correction: Value = 1.0
    v_correction: Value = 1.0
    nesterov: Value = 0.0
    width: Value = 1.0  # of the whole row, across column shards
    rounding_seed: Value = 0.0  # below 2^24; 0 rounds to nearest


def sqrt(x: Value) -> Value:
    return jnp.sqrt(x)


def where(condition: Value, x: Value, y: Value) -> Value:
    return jnp.where(condition, x, y)


def effective_gradient(w: Value, g: Value, s: Settings) -> Value:
    limit = s.max_gradient
    return s.sign * where(g > limit, limit, where(g < -limit, -limit, g)) + s.l2 * w


def _next_m(g: Value, m: Value, s: Settings) -> Value:
    return s.m_keep * m + s.m_gain * g


def _next_v(square: Value, v: Value, s: Settings) -> Value:
    return s.v_keep * v + s.v_gain * square


def _scale(v: Value, s: Settings) -> Value:
    return ONE / (s.m_correction * (sqrt(v / s.v_correction) + s.eps))


def _trust_ratio(w_squares: Value, update_squares: Value) -> Value:
    defined = (w_squares > ZERO) & (update_squares > ZERO)
    return where(defined, sqrt(w_squares / update_squares), ONE)


def _no_terms(w: Value, g: Value, m: Value, v: Value, s: Settings) -> Sums:
    return ZERO, ZERO, ZERO, ZERO


def _squared_gradient(w: Value, g: Value, m: Value, v: Value, s: Settings) -> Sums:
    return g * g, ZERO, ZERO, ZERO


def _sgd(w: Value, g: Value, m: Value, v: Value, sums: Sums, s: Settings) -> Value:
    """w -= lr g."""
    return w - s.lr * g, m, v


def _momentum(w: Value, g: Value, m: Value, v: Value, sums: Sums, s: Settings) -> Value:
    """m = m_keep m + m_gain g;  w -= lr m, or with Nesterov lr (g + m_keep m)."""
    m = _next_m(g, m, s)
    return w - s.lr * where(s.nesterov > ZERO, g + s.m_keep * m, m), m, v


def _adagrad(w: Value, g: Value, m: Value, v: Value, sums: Sums, s: Settings) -> Value:
    """v += g^2;  w -= lr g / (sqrt(v) + eps)."""
    v = v + g * g
    return w - s.lr * g / (sqrt(v) + s.eps), m, v


def _rowwise_adagrad(w: Value, g: Value, m: Value, v: Value, sums: Sums, s: Settings) -> Value:
    """v += mean(g^2) over the row;  w -= lr g / (sqrt(v) + eps)."""
    v = v + sums[0] / s.width
    return w - g * (s.lr / (sqrt(v) + s.eps)), m, v


def _rmsprop(w: Value, g: Value, m: Value, v: Value, sums: Sums, s: Settings) -> Value:
    """v = v_keep v + v_gain g^2;  w -= lr g / (sqrt(v) + eps)."""
    v = _next_v(g * g, v, s)
    return w - s.lr * g * _scale(v, s), m, v


def _rmsprop_momentum(w: Value, g: Value, m: Value, v: Value, sums: Sums, s: Settings) -> Value:
    """v as in RMSprop;  m = m_keep m + g / (sqrt(v) + eps);  w -= lr m."""
    v = _next_v(g * g, v, s)
    m = _next_m(g * _scale(v, s), m, s)
    return w - s.lr * m, m, v


def _adam(w: Value, g: Value, m: Value, v: Value, sums: Sums, s: Settings) -> Value:
    """m and v are running means of g and g^2, and u = m / (sqrt(v) + eps) + decay w;  w -= lr u.

    In u, m and v are divided by their corrections.
    """
    m, v = _next_m(g, m, s), _next_v(g * g, v, s)
    return w - s.lr * (m * _scale(v, s) + s.decay * w), m, v


def _partial_rowwise_adam(w: Value, g: Value, m: Value, v: Value, sums: Sums, s: Settings) -> Value:
    """Adam, with one v for the row, from mean(g^2)."""
    m, v = _next_m(g, m, s), _next_v(sums[0] / s.width, v, s)
    return w - s.lr * (m * _scale(v, s) + s.decay * w), m, v


def _lamb_terms(w: Value, g: Value, m: Value, v: Value, s: Settings) -> Sums:
    update = _next_m(g, m, s) * _scale(_next_v(g * g, v, s), s) + s.decay * w
    return w * w, update * update, ZERO, ZERO


def _lamb(w: Value, g: Value, m: Value, v: Value, sums: Sums, s: Settings) -> Value:
    """w -= lr u |w| / |u|, with Adam's u and the norms of the row."""
    m, v = _next_m(g, m, s), _next_v(g * g, v, s)
    return w - s.lr * _trust_ratio(sums[0], sums[1]) * (m * _scale(v, s) + s.decay * w), m, v


def _partial_rowwise_lamb_terms(w: Value, g: Value, m: Value, v: Value, s: Settings) -> Sums:
    m = _next_m(g, m, s)
    return g * g, w * w, m * m, m * w


def _partial_rowwise_lamb(w: Value, g: Value, m: Value, v: Value, sums: Sums, s: Settings) -> Value:
    """LAMB, with one v for the row, from mean(g^2)."""
    gg, ww, mm, mw = sums
    m, v = _next_m(g, m, s), _next_v(gg / s.width, v, s)
    scale = _scale(v, s)
    # The update's norm, multiplied out so that one pass over the row is enough.
    update_squares = scale * scale * mm + (scale + scale) * s.decay * mw + s.decay * s.decay * ww
    return w - s.lr * _trust_ratio(ww, update_squares) * (m * scale + s.decay * w), m, v


class Formula(NamedTuple):
    """An optimizer. `step` returns the next (w, m, v), given the row's sums of `terms`.

    Only the first `num_terms` of those mean anything.
    """

    step: Callable[..., Value]
    terms: Callable[..., Sums] = _no_terms
    num_terms: int = 0


FORMULAS = {
    "sgd": Formula(_sgd),
    "momentum": Formula(_momentum),
    "adagrad": Formula(_adagrad),
    "rowwise_adagrad": Formula(_rowwise_adagrad, _squared_gradient, 1),
    "rmsprop": Formula(_rmsprop),
    "rmsprop_momentum": Formula(_rmsprop_momentum),
    "adam": Formula(_adam),
    "partial_rowwise_adam": Formula(_partial_rowwise_adam, _squared_gradient, 1),
    "lamb": Formula(_lamb, _lamb_terms, 2),
    "partial_rowwise_lamb": Formula(_partial_rowwise_lamb, _partial_rowwise_lamb_terms, 4),
}


def apply_formula(
    optimizer: str,
    w: Value,
    g: Value,
    m: Value,
    v: Value,
    s: Settings,
    whole_row: Callable[[Value], Value] = lambda sums: sums,
) -> tuple[Value, Value, Value]:
    """Step arrays whose last axis is the row. `whole_row` adds the other column shards' sums."""
    formula = FORMULAS[optimizer]
    g = effective_gradient(w, g, s)
    sums = []
    if formula.num_terms:
        terms = formula.terms(w, g, m, v, s)[: formula.num_terms]
        stacked = whole_row(jnp.stack([term.sum(-1) for term in terms], axis=-1))
        sums = jnp.split(stacked, formula.num_terms, axis=-1)
    return formula.step(w, g, m, v, sums, s)
