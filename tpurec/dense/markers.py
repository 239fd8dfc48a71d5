"""Operators that exist only in captured graphs, and access to the capture in progress."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from tpurec.compat.tracing import unwrapped

Result = TypeVar("Result")

ANY_LENGTH = -1
"""In the shape of an external value: a size that differs from call to call."""

_LIBRARY = torch.library.Library("tpurec", "FRAGMENT")
_LIBRARY.define("stop_gradient(Tensor x) -> Tensor")
_LIBRARY.define("external(Tensor anchor, str name, SymInt[] shape, ScalarType dtype) -> Tensor")
_LIBRARY.impl("stop_gradient", torch.clone, "CPU")

stop_gradient = torch.ops.tpurec.stop_gradient.default
external = torch.ops.tpurec.external.default
"""A value that the graph's caller supplies by name. `anchor` is any input of the graph."""

torch.library.register_fake(stop_gradient)(lambda x: torch.empty_like(x))


@torch.library.register_fake(external)
def _external(
    anchor: torch.Tensor, name: str, shape: list[int], dtype: torch.dtype
) -> torch.Tensor:
    new_size = torch.library.get_ctx().new_dynamic_size
    sizes = [new_size() if isinstance(n, int) and n == ANY_LENGTH else n for n in shape]
    return anchor.new_empty(sizes, dtype=dtype)


def has_gradient(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def tracer() -> Any:
    mode = get_proxy_mode()
    assert mode is not None
    return mode.tracer


def node_of(tensor: torch.Tensor) -> Node:
    """The node that computes the present value of `tensor`."""
    tensor = unwrapped(tensor)
    slot: Any = get_proxy_slot(tensor, tracer(), None)
    return tracer().create_arg(tensor) if slot is None else slot.proxy.node


def outside_capture(function: Callable[[], Result]) -> Result:
    """Run `function` on real tensors. Torch keeps its tracing modes and autocast by thread."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
