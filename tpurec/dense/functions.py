"""Captures a `torch.autograd.Function` with its own backward, which JAX then calls."""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import CheckpointFunction

from tpurec.compat.pytree import tree_flatten, tree_unflatten
from tpurec.compat.tracing import is_setup_context_defined
from tpurec.dense.graph import Graph
from tpurec.dense.lowerings.registry import lowers
from tpurec.dense.markers import has_gradient, outside_capture, stop_gradient, tracer

_Arrays = Sequence[jax.Array]
_Capture = Callable[..., torch.fx.GraphModule]

_backwards: weakref.WeakValueDictionary[int, Graph] = weakref.WeakValueDictionary()


@torch.library.custom_op("tpurec::with_gradient", mutates_args=())
def _with_gradient(
    outputs: list[torch.Tensor], inputs: list[torch.Tensor], saved: list[torch.Tensor], number: int
) -> list[torch.Tensor]:
    """`outputs`, whose gradients graph `number` takes, after `saved`, to those of `inputs`."""
    return [output.clone() for output in outputs]


_with_gradient.register_fake(lambda outputs, *_: [torch.empty_like(x) for x in outputs])


@lowers(torch.ops.tpurec.with_gradient.default)
def _lower(outputs: _Arrays, inputs: _Arrays, saved: _Arrays, number: int) -> _Arrays:
    backward = _backwards[number]

    def pull_back(saved: _Arrays, gradients: _Arrays) -> tuple[None, _Arrays, None]:
        return None, _conjugates(backward([*saved, *_conjugates(gradients)], {})[0]), None

    function: Any = jax.custom_vjp(lambda outputs, inputs, saved: outputs)
    function.defvjp(lambda outputs, inputs, saved: (outputs, saved), pull_back)
    return function(list(outputs), list(inputs), list(saved))


def _conjugates(gradients: _Arrays) -> _Arrays:
    """JAX's gradient of a complex number is the conjugate of torch's."""
    return [x.conj() if x.dtype.kind == "c" else x for x in gradients]


class _Context(FunctionCtx):
    """The `ctx` that a Function's forward and backward get."""

    def __init__(self, args: Sequence[object]) -> None:
        self.needs_input_grad = tuple(map(_is_differentiable, args))
        self.to_save = self.non_differentiable = self.dirty_tensors = ()

    @property
    def saved_tensors(self) -> Sequence[torch.Tensor]:
        return self.to_save


def apply_function(capture: _Capture, function: Any, *args: Any) -> object:
    """Stands for `function.apply(*args)` while `capture` runs."""
    if function is CheckpointFunction:  # `Graph` computes it again for the gradient
        return args[0](*args[2:])
    context = _Context(args)
    with torch.no_grad():
        if is_setup_context_defined(function.setup_context):
            result = function.forward(*args)
            function.setup_context(context, args, result)
        else:
            result = function.forward(context, *args)
    if context.dirty_tensors:
        raise NotImplementedError(
            f"{function.__name__} changes an input in place, which tpurec.compile cannot "
            "differentiate. Return a new tensor from it."
        )
    results = list(result) if isinstance(result, tuple) else [result]
    outputs = [
        at
        for at, x in enumerate(results)
        if _is_differentiable(x) and not any(x is other for other in context.non_differentiable)
    ]
    results = [stop_gradient(x) if _is_differentiable(x) else x for x in results]
    if torch.is_grad_enabled() and outputs:
        graph, inputs, saved = _capture_backward(capture, function, context, args, results, outputs)
        _backwards[id(graph)] = graph
        vars(tracer().graph).setdefault("backwards", []).append(graph)  # which keeps it alive
        marked = _with_gradient([results[at] for at in outputs], inputs, saved, id(graph))
        for at, output in zip(outputs, marked, strict=True):
            results[at] = output
    return tuple(results) if isinstance(result, tuple) else results[0]


def _capture_backward(
    capture: _Capture, function: Any, context: _Context, args: Any, results: Any, outputs: list[int]
) -> tuple[Graph, list[torch.Tensor], list[torch.Tensor]]:
    """The graph, the arguments that it gives a gradient, and the saved tensors that it takes."""
    fields, structure = tree_flatten(vars(context) | {"non_differentiable": ()})
    saved = [stop_gradient(x) for x in fields if isinstance(x, torch.Tensor)]
    inputs: list[torch.Tensor] = []
    likes = {x: _like(x) for x in (*args, *results, *saved) if isinstance(x, torch.Tensor)}

    def backward(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given, own = iter(tensors), copy.copy(context)
        values = [next(given) if isinstance(x, torch.Tensor) else x for x in fields]
        vars(own).update(tree_unflatten(values, structure))
        gradients = [torch.zeros(**likes[x]) if torch.is_tensor(x) else None for x in results]
        for at in outputs:
            gradients[at] = next(given).clone()
        returned = function.backward(own, *gradients)
        returned = returned if isinstance(returned, tuple) else (returned,)
        pairs = [(x, g) for x, g in zip(args, returned, strict=False) if g is not None]
        inputs.extend(x for x, _ in pairs if _is_differentiable(x))
        return [
            g.sum_to_size(likes[x]["size"]).to(likes[x]["dtype"])
            for x, g in pairs
            if _is_differentiable(x)
        ]

    def trace() -> Graph:
        examples = [*saved, *(results[at] for at in outputs)]
        return Graph(capture(backward, [torch.empty(**likes[x], device="meta") for x in examples]))

    return outside_capture(trace), inputs, saved


def _like(x: torch.Tensor) -> dict[str, Any]:
    return {"size": [int(size) for size in x.shape], "dtype": x.dtype}


def _is_differentiable(value: object) -> bool:
    return isinstance(value, torch.Tensor) and has_gradient(value.dtype)
