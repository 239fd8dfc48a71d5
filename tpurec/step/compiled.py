"""`tpurec.compile`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import torch
from torch import nn

from tpurec.embeddings.runtime import processes
from tpurec.embeddings.runtime.mesh import lower
from tpurec.embeddings.runtime.targets import check_attached
from tpurec.modules.sharding.discovery import our_collections
from tpurec.modules.sharding.planning import plan_together
from tpurec.optim.wrappers import clippers, plain_optimizers
from tpurec.step.accumulation import Accumulation
from tpurec.step.agreement import Agreement
from tpurec.step.arguments import Leaf, flatten
from tpurec.step.invocation import Invocation
from tpurec.step.programs import Programs
from tpurec.step.request import Request
from tpurec.step.shares import Share
from tpurec.step.table_update import DelayedUpdate
from tpurec.step.towers import Towers
from tpurec.step.trainees import Trainees, clips_tables, find_trainees
from tpurec.tensors.staging import to_host

_ENDED = object()


def compile(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    loss_fn: Callable[..., object] | None = None,
    max_grad_norm: float | None = None,
    accumulate: int = 1,
) -> "CompiledStep":
    """The whole training step of `model` as one XLA program.

    Calling the result runs forward, backward from the loss (the output, or its first element),
    `optimizer` and the tables' fused optimizers, and returns what the model returns. After
    `model.eval()`, or under `torch.no_grad()`, it only predicts.

    With several processes, each passes its own rows and gets its own rows back. The step is that
    of the global batch, and so is the loss.

    Args:
        loss_fn: captured as `loss_fn(model, *args)`, in place of `model(*args)`.
        max_grad_norm: clips as `clip_grad_norm_` over the parameters of `optimizer` does.
        accumulate: every so many calls make one update, with the mean of their gradients.

    Example:
        >>> import tpurec
        >>> model = nn.Linear(1, 1, bias=False)
        >>> _ = nn.init.ones_(model.weight)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
        >>> step = tpurec.compile(model, optimizer, loss_fn=lambda m, x: m(x).square().sum())
        >>> [step(torch.ones(1)).item() for _ in range(3)]
        [1.0, 0.25, 0.0625]
    """
    return CompiledStep(model, optimizer, loss_fn, max_grad_norm, accumulate)


class CompiledStep:
    """A training step that `tpurec.compile` has made. Call it with the model's arguments."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        loss_fn: Callable[..., object] | None,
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
        if our_collections(model):
            plan_together(model)  # collections that were built as ours have met no `shard`
        self.model, self.optimizer, self.max_grad_norm = model, optimizer, max_grad_norm
        self._towers = Towers(model, loss_fn)
        self._agreement = Agreement(self._towers)
        self._programs, self._accumulation = Programs(), Accumulation(accumulate)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._launch(self._request(args, kwargs)).finish()

    def run(self, batches: Iterable[object], *, stale_rows: bool = False) -> Iterator[Any]:
        """Yield `step(batch)` for each batch, checking and packing the next while one runs.

        A plain tuple is taken as the step's arguments. With several processes, it goes on until
        the batches of all have ended; one that has none left gets results with no rows.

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

    def _run_with_stale_rows(self, batches: Iterable[object]) -> Iterator[Any]:
        delayed = DelayedUpdate()
        try:
            yield from self._run(batches, delayed)
        finally:
            delayed.apply_now()

    def _run(self, batches: Iterable[object], delayed: DelayedUpdate | None) -> Iterator[Any]:
        running: Invocation | None = None
        source = iter(batches)
        while True:
            try:
                with processes.before_exchange():
                    batch = next(source, _ENDED)
                args = None if batch is _ENDED else batch if type(batch) is tuple else (batch,)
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
                if request is None or self._towers.is_stale(request):
                    request = self._request(args, {})
            running = self._launch(request, delayed)

    def lower(self, *args: object, **kwargs: object) -> jax.stages.Lowered:
        """The program for these arguments, from shapes alone. No table is allocated.

        With devices from `tpurec.describe_tpu`, its `compile()` runs the TPU compiler. It is the
        program of a whole step, without accumulation.
        """
        invocation = self._invocation(self._request(args, kwargs), Accumulation(1))
        program = invocation.program
        return lower(program.jit(), program.mesh, *invocation.shapes())

    def _request(
        self, args: Iterable[object] | None, kwargs: object, may_capture: bool = True
    ) -> Any:
        """Check a call's arguments and find its tower. `args` is None where the data has ended."""
        share = None
        if args is not None:
            with processes.before_exchange():
                leaves: list[Leaf] = []
                structure = flatten((tuple(args), kwargs), leaves)
                share = Share(structure, list(map(to_host, leaves)))
        if processes.count() > 1:
            needs_all_ids = clips_tables(clippers(self.optimizer, self.max_grad_norm))
            return self._agreement.request(share, may_capture, self._is_training, needs_all_ids)
        if share is None:
            raise StopIteration
        return self._towers.request(share, may_capture)

    @property
    def _is_training(self) -> bool:
        return self.model.training and torch.is_grad_enabled()

    def _invocation(
        self, request: Request, accumulation: Accumulation, delayed: DelayedUpdate | None = None
    ) -> Invocation:
        state, trainees = self._towers.state(), Trainees()
        if self._is_training:
            limits = clippers(self.optimizer, self.max_grad_norm)
            trainees = find_trainees(request.tower, state, self.optimizer, limits)
        held = accumulation if trainees else Accumulation(1)
        return Invocation(request, list(state.values()), trainees, held, delayed)

    def _launch(self, request: Request, delayed: DelayedUpdate | None = None) -> Invocation:
        if delayed and request.remaps.reset_rows:
            delayed.apply_now()  # its gradients are for the rows' old ids
        with request.remaps.applied(self.optimizer):
            invocation = self._invocation(request, self._accumulation, delayed)
            check_attached(invocation.program.mesh)
            program = self._programs.get(
                invocation.program, invocation.buffer_shapes, request.reason
            )
            if processes.count() > 1:
                self._agreement.last_settings = invocation.settings_digest()
            invocation.launch(program)
        return invocation
