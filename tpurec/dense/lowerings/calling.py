"""Calls a node's lowering, with the casts and checks that every one needs."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import torch
from torch.fx import Node

from tpurec.dense.lowerings.overflow import (
    has_large_number,
    require_no_overflow,
    with_large_numbers_as_floats,
)
from tpurec.dense.lowerings.registry import LOWERINGS, aten, cast_like, require, source_line
from tpurec.dense.markers import stop_gradient

ASSERTIONS = {aten._assert_async.default, aten._assert_async.msg}

BUILT_IN: dict[object, Any] = {
    operator.getitem: operator.getitem,
    stop_gradient: jax.lax.stop_gradient,
}
BUILT_IN |= dict.fromkeys(ASSERTIONS, lambda x, text="an assertion failed.": require(x != 0, text))


def fix_lowering(node: Node) -> bool:
    """Keep the one that is registered now, and return whether there is one."""
    lowering = node.meta.get("lowering") or BUILT_IN.get(node.target) or LOWERINGS.get(node.target)
    node.meta["lowering"] = lowering
    return lowering is not None


def call_lowering(node: Node, args: Sequence[Any], kwargs: Any) -> Any:
    args, like = with_large_numbers_as_floats(node.target, args), node.meta.get("val")
    if has_large_number(node.target, args, kwargs):
        raise OverflowError(
            f"The model computes with an integer beyond 32 bits{line_of(node)}. That is exact only "
            "in what follows from the step's arguments and buffers. Use a number that fits "
            "torch.int32, or compute this before the weights come in."
        )
    result = cast_like(node.meta["lowering"](*args, **kwargs), like)
    if getattr(like, "dtype", None) == torch.int64:
        require_no_overflow(node.target, args, kwargs, result)
    return result


def line_of(node: Node) -> str:
    return source_line(node.meta.get("caller", ()))
