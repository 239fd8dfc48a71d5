"""`tpurec.compile`."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import torch
from torch import nn

from tpurec.dense.optimizers import plain_optimizers
from tpurec.modules.discovery import our_collections
from tpurec.step import snapshot
from tpurec.step.arguments import flatten
from tpurec.step.invocation import Invocation, Request
from tpurec.step.program import Program
from tpurec.step.tower import Tower, integer_dtypes
from tpurec.step.trainees import Trainees, find_trainees

MAX_TOWERS = 16
"""Captures kept. Beyond these the oldest is dropped, so that memory stays flat."""


def compile(
    model: nn.Module, optimizer: Any = None, *, loss_fn: Callable[..., Any] | None = None
) -> "CompiledStep":
    """The whole training step of `model` as one XLA program.

    Calling the result runs forward, backward from the loss (the output, or its first element),
    `optimizer` and the tables' fused optimizers, and returns what the model returns. After
    `model.eval()`, or under `torch.no_grad()`, it only predicts.

    Args:
        loss_fn: captured as `loss_fn(model, *args)`, in place of `model(*args)`.
    """
    return CompiledStep(model, optimizer, loss_fn)


class _Forward(nn.Module):
    def __init__(self, model: nn.Module, loss_fn: Callable[..., Any] | None) -> None:
        super().__init__()
        self.model, self.loss_fn = model, loss_fn

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.loss_fn is None:
            return self.model(*args, **kwargs)
        return self.loss_fn(self.model, *args, **kwargs)


@dataclass
class _Captured:
    tower: Tower
    programs: dict[Program, Any]


class CompiledStep:
    def __init__(self, model: nn.Module, optimizer: Any, loss_fn: Any) -> None:
        list(plain_optimizers(optimizer))  # refuses now what it could not run
        self.model, self.optimizer = model, optimizer
        self._forward = _Forward(model, loss_fn)
        self._captured: dict[tuple[Hashable, Hashable], _Captured] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._launch(self._request(args, kwargs)).finish()

    def run(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yield `step(batch)` for each batch, checking and packing the next while one runs.

        A plain tuple is taken as the step's arguments.
        """
        running: Invocation | None = None
        source = iter(batches)
        while True:
            try:
                batch = next(source)
                args = batch if type(batch) is tuple else (batch,)
                request = self._request(args, {}, may_capture=running is None)
                if running is not None and request is not None:
                    request.packed()
            except BaseException as stop:
                if running is not None:
                    result = running.finish()
                    if isinstance(stop, Exception):
                        yield result
                if isinstance(stop, StopIteration):
                    return
                raise
            if running is not None:
                yield running.finish()
                # The caller has had control, and may have changed the model.
                if request is None or request.assumptions != self._assumptions():
                    request = self._request(args, {})
            running = self._launch(request)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program for these arguments, from shapes alone. No table is allocated.

        With devices from `tpurec.describe_tpu`, its `compile()` runs the TPU compiler.
        """
        invocation = self._invocation(self._request(args, kwargs))
        return invocation.program.jit().lower(*invocation.shapes())

    def _assumptions(self) -> Hashable:
        for collection in our_collections(self.model).values():
            collection.table_parameters()  # shards any that are still on meta
        state = snapshot.dense_state(self._forward)
        layout = tuple((name, id(x), x.shape, x.dtype) for name, x in state.items())
        return layout, tuple(snapshot.attributes(self._forward).items())

    def _request(self, args: Any, kwargs: Any, may_capture: bool = True) -> Any:
        """Check a call's arguments and find its tower. Nothing changes here."""
        leaves: list[Any] = []
        structure = flatten((tuple(args), kwargs), leaves)
        assumptions = self._assumptions()
        signature = (assumptions, structure, tuple(map(_describe, leaves)))
        known = next((one for key, one in self._captured.items() if key[0] == signature), None)
        batches = [site.read(leaves) for site in known.tower.sites] if known else []
        key = (signature, known.tower.sizes(batches) if known else None)
        if key not in self._captured:
            if not may_capture:
                return None
            tower = self._capture(structure, leaves)
            batches = [site.read(leaves) for site in tower.sites]
            key = (signature, tower.sizes(batches))
            self._captured[key] = _Captured(tower, {})
        return Request(key, assumptions, self._captured[key].tower, leaves, batches)

    def _capture(self, structure: Hashable, leaves: list[Any]) -> Tower:
        if len(self._captured) >= MAX_TOWERS:
            del self._captured[next(iter(self._captured))]
            warnings.warn(
                f"This step has been compiled more than {MAX_TOWERS} times. Each batch size, each "
                "number of ids in an EmbeddingCollection's feature, and each new value of a "
                "module's attribute compiles it again; keep them fixed.",
                stacklevel=4,
            )
        state = snapshot.dense_state(self._forward)
        for name, tensor in state.items():
            if tensor.dtype == torch.float64 or tensor.is_meta:
                raise TypeError(
                    f"{name.removeprefix('model.')} is {tensor.dtype} on {tensor.device}. A "
                    "compiled step needs dense weights with values, in float32 or less."
                )
        with snapshot.unchanged(self._forward):
            return Tower(self._forward, state, structure, leaves)

    def _invocation(self, request: Request) -> Invocation:
        if torch.is_autocast_enabled("cpu"):
            raise NotImplementedError(
                "A compiled step does not follow an autocast block around it. Use "
                "torch.set_float32_matmul_precision('medium') for bfloat16 matrix products."
            )
        state, trainees = snapshot.dense_state(self._forward), Trainees()
        if self.model.training and torch.is_grad_enabled():
            trainees = find_trainees(request.tower, state, self.optimizer)
        return Invocation(request, list(state.values()), trainees, self.optimizer)

    def _launch(self, request: Request) -> Invocation:
        invocation = self._invocation(request)
        programs = self._captured[request.key].programs
        if invocation.program not in programs:
            programs[invocation.program] = invocation.program.jit()
        invocation.launch(programs[invocation.program])
        return invocation


def _describe(leaf: Any) -> Hashable:
    is_tensor = isinstance(leaf, torch.Tensor)
    tensor = leaf if is_tensor else leaf.weights_or_none()
    if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            "An argument requires a gradient, which a compiled step does not hand back. Detach "
            "it, or move what computes it into the model."
        )
    if is_tensor:
        return leaf.shape, leaf.dtype
    return tuple(leaf.keys()), leaf.stride(), *integer_dtypes(leaf).values()
