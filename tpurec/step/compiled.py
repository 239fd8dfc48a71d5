"""`tpurec.compile`."""

import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import torch
from torch import nn

from tpurec.dense.graph import source_line
from tpurec.modules.discovery import our_collections
from tpurec.optim.wrappers import clippers, plain_optimizers
from tpurec.step import snapshot
from tpurec.step.accumulation import Accumulation
from tpurec.step.arguments import flatten
from tpurec.step.invocation import Invocation
from tpurec.step.prelude import Lengths, Prelude
from tpurec.step.programs import MAX_PROGRAMS, Programs
from tpurec.step.request import Request
from tpurec.step.table_update import DelayedUpdate
from tpurec.step.tower import Tower
from tpurec.step.trainees import Trainees, find_trainees
from tpurec.tensors.staging import autocast_dtype, to_host


def compile(
    model: nn.Module,
    optimizer: Any = None,
    *,
    loss_fn: Callable[..., Any] | None = None,
    max_grad_norm: float | None = None,
    accumulate: int = 1,
) -> "CompiledStep":
    """The whole training step of `model` as one XLA program.

    Calling the result runs forward, backward from the loss (the output, or its first element),
    `optimizer` and the tables' fused optimizers, and returns what the model returns. After
    `model.eval()`, or under `torch.no_grad()`, it only predicts.

    Args:
        loss_fn: captured as `loss_fn(model, *args)`, in place of `model(*args)`.
        max_grad_norm: clips as `clip_grad_norm_` over the parameters of `optimizer` does.
        accumulate: every so many calls make one update, with the mean of their gradients.
    """
    return CompiledStep(model, optimizer, loss_fn, max_grad_norm, accumulate)


class _Forward(nn.Module):
    def __init__(self, model: nn.Module, loss_fn: Callable[..., Any] | None) -> None:
        super().__init__()
        self.model, self.loss_fn = model, loss_fn

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.loss_fn is None:
            return self.model(*args, **kwargs)
        return self.loss_fn(self.model, *args, **kwargs)


class _Signature(NamedTuple):
    """What a tower is captured for, apart from its guards and its conditions."""

    state: Hashable
    autocast: Hashable
    structure: Hashable
    shapes: tuple[Hashable, ...]

    def difference(self, old: "_Signature") -> str:
        if self.state != old.state:
            return "a parameter or a buffer was added, replaced or converted"
        if self.autocast != old.autocast:
            return f"autocast changed from {old.autocast} to {self.autocast}"
        if self.structure != old.structure:
            return "the arguments' nesting changed, or a Python value among them"
        was, now = next(
            pair for pair in zip(old.shapes, self.shapes, strict=True) if len({*pair}) > 1
        )
        return f"an argument changed from {was} to {now}"


class CompiledStep:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        loss_fn: Any,
        max_grad_norm: float | None = None,
        accumulate: int = 1,
    ) -> None:
        if not isinstance(accumulate, int) or accumulate < 1:
            raise ValueError(f"accumulate is {accumulate!r}; give a number of batches, 1 or more.")
        if max_grad_norm is not None and (optimizer is None or not max_grad_norm > 0):
            raise ValueError(
                "max_grad_norm must be positive, and needs an optimizer whose gradients it clips. "
                "A fused optimizer takes max_gradient instead."
            )
        list(plain_optimizers(optimizer))  # refuses now what it could not run
        self.model, self.optimizer, self.max_grad_norm = model, optimizer, max_grad_norm
        self._forward = _Forward(model, loss_fn)
        self._towers: dict[Tower, _Signature] = {}
        self._programs, self._accumulation = Programs(), Accumulation(accumulate)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._launch(self._request(args, kwargs)).finish()

    def run(self, batches: Iterable[Any], *, stale_rows: bool = False) -> Iterator[Any]:
        """Yield `step(batch)` for each batch, checking and packing the next while one runs.

        A plain tuple is taken as the step's arguments.

        Args:
            stale_rows: update the tables one step late, so that SparseCore can do it while the
                next batch's tower runs. That batch's lookups then miss the update. The last one
                is made when the iterator ends or is closed.
        """
        if not stale_rows:
            return self._run(batches, None)
        if self._accumulation.batches_per_step > 1:
            raise ValueError("stale_rows=True does not go with accumulate; choose one of them.")
        return self._run_with_stale_rows(batches)

    def _run_with_stale_rows(self, batches: Iterable[Any]) -> Iterator[Any]:
        delayed = DelayedUpdate()
        try:
            yield from self._run(batches, delayed)
        finally:
            delayed.apply_now()

    def _run(self, batches: Iterable[Any], delayed: DelayedUpdate | None) -> Iterator[Any]:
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
                if request is None or self._is_stale(request):
                    request = self._request(args, {})
            running = self._launch(request, delayed)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program for these arguments, from shapes alone. No table is allocated.

        With devices from `tpurec.describe_tpu`, its `compile()` runs the TPU compiler. It is the
        program of a whole step, without accumulation.
        """
        invocation = self._invocation(self._request(args, kwargs), Accumulation(1))
        return invocation.program.jit().lower(*invocation.shapes())

    def _assumptions(self) -> tuple[Hashable, Hashable]:
        for collection in our_collections(self.model).values():
            collection.table_parameters()  # shards any that are still on meta
        snapshot.check_no_backward_hooks(self._forward)
        state = snapshot.dense_state(self._forward)
        layout = tuple((name, id(x), x.shape, x.dtype) for name, x in state.items())
        return layout, autocast_dtype() or False

    def _is_stale(self, request: Request) -> bool:
        if request.reads_buffers or request.tower.guards.broken():
            return True
        return request.assumptions != self._assumptions()

    def _request(self, args: Any, kwargs: Any, may_capture: bool = True) -> Any:
        """Check a call's arguments and find its tower. Nothing changes here."""
        leaves: list[Any] = []
        structure = flatten((tuple(args), kwargs), leaves)
        leaves = list(map(to_host, leaves))
        assumptions, state = self._assumptions(), snapshot.dense_state(self._forward)
        signature = _Signature(*assumptions, structure, tuple(map(_describe, leaves)))
        misses = []
        for tower, known in reversed(self._towers.items()):
            if known != signature:
                misses.append((2, signature.difference(known)))
            elif guard := tower.guards.broken():
                misses.append((1, guard.explain()))
            elif failure := tower.prelude.failure(host := tower.host(state, leaves)):
                misses.append((0, failure))
            else:
                self._towers[tower] = self._towers.pop(tower)
                return Request(assumptions, tower, host, None)
        if not may_capture:
            return None
        tower = self._capture(state, structure, leaves)
        self._towers[tower] = signature
        if len(self._towers) > MAX_PROGRAMS:
            del self._towers[next(iter(self._towers))]
        _, nearest = min(misses, key=lambda miss: miss[0], default=(0, None))
        return Request(assumptions, tower, tower.host(state, leaves), nearest)

    def _capture(self, state: dict[str, Any], structure: Hashable, leaves: list[Any]) -> Tower:
        for name, tensor in state.items():
            if tensor.dtype == torch.float64 or tensor.is_meta:
                raise TypeError(
                    f"{name.removeprefix('model.')} is {tensor.dtype} on {tensor.device}. A "
                    "compiled step needs dense weights with values, in float32 or less."
                )
        for prelude in map(Prelude, (Lengths.FREE, Lengths.LINKED)):
            try:
                return Tower(self._forward, state, structure, leaves, prelude)
            except Exception as error:
                if not prelude.lengths:
                    raise
                frames = traceback.walk_tb(error.__traceback__)
                line = source_line([(frame.f_code.co_filename, at) for frame, at in frames])
        # The model needs to know how many ids there are, or it fails whatever their number.
        return Tower(self._forward, state, structure, leaves, Prelude(Lengths.FIXED, line))

    def _invocation(
        self, request: Request, accumulation: Accumulation, delayed: DelayedUpdate | None = None
    ) -> Invocation:
        state, trainees = snapshot.dense_state(self._forward), Trainees()
        if self.model.training and torch.is_grad_enabled():
            limits = clippers(self.optimizer, self.max_grad_norm)
            trainees = find_trainees(request.tower, state, self.optimizer, limits)
        held = accumulation if trainees else Accumulation(1)
        return Invocation(request, list(state.values()), trainees, held, delayed)

    def _launch(self, request: Request, delayed: DelayedUpdate | None = None) -> Invocation:
        invocation = self._invocation(request, self._accumulation, delayed)
        program = self._programs.get(invocation.program, invocation.buffer_shapes, request.reason)
        invocation.launch(program)
        return invocation


def _describe(leaf: Any) -> Hashable:
    is_tensor = isinstance(leaf, torch.Tensor)
    tensor = leaf if is_tensor else leaf.weights_or_none()
    if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            "An argument requires a gradient, which a compiled step does not hand back. Detach "
            "it, or move what computes it into the model."
        )
    return (tuple(leaf.shape), leaf.dtype) if is_tensor else (tuple(leaf.keys()), leaf.stride())
