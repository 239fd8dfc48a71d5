"""The table of lowerings.

A lowering takes its operator's arguments, with JAX arrays for tensors. Its result is cast to
the dtype that torch would return.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import torch

aten = torch.ops.aten

Array = Any
Lowering = TypeVar("Lowering", bound=Callable[..., Any])

LOWERINGS: dict[Any, Callable[..., Any]] = {}

_checks: ContextVar[list[jax.Array]] = ContextVar("checks")


def lowers(*operators: Any) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(operators, lowering))
        return lowering

    return register


def require_in_range(indices: Array, low: int, high: int) -> None:
    """XLA clamps a bad index where torch raises, so the step checks, and then raises itself."""
    _checks.get().append(((indices >= low) & (indices < high)).all())


@contextlib.contextmanager
def collecting_checks() -> Iterator[list[jax.Array]]:
    checks: list[jax.Array] = []
    token = _checks.set(checks)
    try:
        yield checks
    finally:
        _checks.reset(token)
