"""Reads TorchRec's optimizer wrappers, for a step that does their work itself."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.fused import EmptyFusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper, OptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer

from tpurec.optim.fused import FusedTableOptimizer
from tpurec.optim.rules import FBGEMM_DEFAULTS, UnsupportedOptimizerError, check_supported

_WRAPPERS = (GradientClippingOptimizer, KeyedOptimizerWrapper, OptimizerWrapper, WarmupOptimizer)
_NOT_STEPPED = (CombinedOptimizer, *_WRAPPERS, FusedTableOptimizer, EmptyFusedOptimizer)


@dataclass(frozen=True)
class Clipper:
    """Limits the gradients of `parameters`. Without an `order`, their norm is not taken."""

    parameters: frozenset[torch.Tensor]
    order: float | None
    max_norm: float = float("inf")
    max_value: float = float("inf")
    wrapper: Any = None

    def report(self, norm: torch.Tensor) -> None:
        if self.wrapper is not None:
            self.wrapper._last_total_grad_norm = norm


def _unwrapped(optimizer: Any) -> Iterator[Any]:
    """`optimizer`, and all the optimizers inside it."""
    if optimizer is not None:
        yield optimizer
    if type(optimizer) is CombinedOptimizer:
        for _, inner in optimizer.optimizers:
            yield from _unwrapped(inner)
    elif type(optimizer) in _WRAPPERS:
        yield from _unwrapped(optimizer._optimizer)


def plain_optimizers(optimizer: Any) -> Iterator[torch.optim.Optimizer]:
    """The torch optimizers inside TorchRec's wrappers."""
    for one in _unwrapped(optimizer):
        if type(one) not in _NOT_STEPPED:
            check_supported(type(one))
            if type(one) in FBGEMM_DEFAULTS or one._optimizer_step_pre_hooks:
                raise UnsupportedOptimizerError(
                    f"This {type(one).__name__} has a step pre-hook, which would see no gradients "
                    "in a compiled step, or it works only in backward. Pass a plain torch "
                    "optimizer; to clip, pass max_grad_norm= too."
                )
            yield one


def clippers(optimizer: Any, max_grad_norm: float | None) -> list[Clipper]:
    found = []
    if max_grad_norm is not None:
        groups = (group for one in plain_optimizers(optimizer) for group in one.param_groups)
        found.append(Clipper(frozenset(p for g in groups for p in g["params"]), 2, max_grad_norm))
    for one in _unwrapped(optimizer):
        if type(one) is GradientClippingOptimizer:
            parameters = frozenset(one._replicate_params).union(*one._sharded_params.values())
            limits = {
                GradientClipping.NORM: {"max_norm": one._max_gradient},
                GradientClipping.VALUE: {"max_value": one._max_gradient},
            }.get(one._clipping, {})
            order = one._norm_type if "max_norm" in limits or one._track_grad_norm else None
            found.append(Clipper(parameters, order, wrapper=one, **limits))
    for position, clipper in enumerate(found):
        later = found[position + 1 :]
        if clipper.max_value < float("inf") and any(
            other.order is not None and other.parameters & clipper.parameters for other in later
        ):
            raise UnsupportedOptimizerError(
                "A compiled step cannot take the norm of gradients that were clipped by value. "
                "Put the wrapper that clips by norm outermost."
            )
    return found


def step_without_gradients(optimizer: Any) -> None:
    """Advance warm-up and counters, and run post-hooks, for an update that is already done."""
    with contextlib.ExitStack() as patches:
        for one in _unwrapped(optimizer):
            if type(one) is GradientClippingOptimizer:  # torch cannot clip an empty list
                patches.enter_context(mock.patch.object(one, "_clipping", GradientClipping.NONE))
        if optimizer is not None:
            optimizer.step()
