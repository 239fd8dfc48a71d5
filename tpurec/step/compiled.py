"""`tpurec.compile`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import torch
from torch import nn

from tpurec.compat.interrupts import keeping_ctrl_c, uninterrupted
from tpurec.embeddings.runtime import processes
from tpurec.modules.embeddings import TableGroup
from tpurec.modules.sharding.choosing import choose_sparse
from tpurec.modules.sharding.discovery import our_collections
from tpurec.modules.sharding.planning import plan_together
from tpurec.optim.wrappers import plain_optimizers
from tpurec.step.call.held import DelayedUpdate
from tpurec.step.call.launcher import Flight, Launcher
from tpurec.step.call.prepared import Call

_ENDED = object()


def compile(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    loss_fn: Callable[..., object] | None = None,
    max_grad_norm: float | None = None,
    accumulate: int = 1,
    replicated: Iterable[str] = (),
) -> "CompiledStep":
    """The whole training step of `model` as one XLA program.

    Calling the result runs forward, backward from the loss (the output, or its first element),
    `optimizer` and the tables' fused optimizers, and returns what the model returns. After
    `model.eval()`, or under `torch.no_grad()`, it only predicts, and threads may share it.

    With several processes, each passes its own rows and gets its own rows back. The step is that
    of the global batch, and so is the loss.

    Args:
        loss_fn: captured as `loss_fn(model, *args)`, in place of `model(*args)`.
        max_grad_norm: clips as `clip_grad_norm_` over the parameters of `optimizer` does.
        accumulate: every so many calls make one update, with the mean of their gradients.
        replicated: names the parameters of `loss_fn` or `forward`, or the fields or keys within
            them, that have no row for each sample and are the same in all processes. Of the
            others, the first batch decides that.

    Example:
        >>> import tpurec
        >>> model = nn.Linear(1, 1, bias=False)
        >>> _ = nn.init.ones_(model.weight)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
        >>> step = tpurec.compile(model, optimizer, loss_fn=lambda m, x: m(x).square().sum())
        >>> [step(torch.ones(1)).item() for _ in range(3)]
        [1.0, 0.25, 0.0625]
    """
    return CompiledStep(model, optimizer, loss_fn, max_grad_norm, accumulate, replicated)


class CompiledStep:
    """A training step that `tpurec.compile` has made. Call it with the model's arguments."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        loss_fn: Callable[..., object] | None,
        max_grad_norm: float | None = None,
        accumulate: int = 1,
        replicated: Iterable[str] = (),
    ) -> None:
        if not isinstance(accumulate, int) or accumulate < 1:
            raise ValueError(f"accumulate is {accumulate!r}; give a number of batches, 1 or more.")
        if max_grad_norm is not None and (optimizer is None or not max_grad_norm > 0):
            raise ValueError(
                "max_grad_norm must be positive, and needs an optimizer whose gradients it clips. "
                "A fused optimizer takes max_gradient instead."
            )
        list(plain_optimizers(optimizer))  # refuses now what it could not run
        for group in choose_sparse(model, optimizer):
            TableGroup(group)
        if our_collections(model):
            plan_together(model)  # collections that were built as ours have met no `shard`
        self.model, self.optimizer, self.max_grad_norm = model, optimizer, max_grad_norm
        self._launcher = Launcher(self, loss_fn, accumulate, replicated)

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The last update's gradient norm before clipping. It is None unless the step clips.

        For the norm alone, pass `max_grad_norm=math.inf`.
        """
        return self._launcher.grad_norm

    @property
    def idle_share(self) -> float | None:
        """The share of time that the devices have waited for the host, while `run` has trained.

        It leaves out each run's first step, and those that compiled.
        """
        idle, busy = self._launcher.idle_seconds, self._launcher.busy_seconds
        return idle / (idle + busy) if idle + busy else None

    @keeping_ctrl_c()
    def __call__(self, *args: object, **kwargs: object) -> Any:
        with processes.before_exchange():
            call = Call(args, kwargs)
        flight = Flight()
        try:
            self._launcher.launch(call, flight)
            return self._launcher.finish(flight)
        finally:
            self._launcher.land(flight)

    def run(
        self, batches: Iterable[object], *, stale_rows: bool = False, ahead: bool = False
    ) -> Iterator[Any]:
        """Yield `step(batch)` for each batch, packing and uploading the next while one runs.

        A plain tuple is taken as the step's arguments. With several processes, it goes on until
        the batches of all have ended; one that has none left gets results with no rows.

        Args:
            stale_rows: update the tables one step late, so that SparseCore can do it while the
                next batch's tower runs. That batch's lookups then miss the update. The last one
                is made when the iterator ends or is closed.
            ahead: start the next step before a result is yielded, so that the devices never wait
                for the loop's body. The model is then one step further than the result, and a
                change to it applies one step later. One that `batches` makes applies in time.
        """
        if stale_rows and self._launcher.accumulation.batches_per_step > 1:
            raise ValueError("stale_rows=True does not go with accumulate; choose one of them.")
        delayed = DelayedUpdate(self.model) if stale_rows else None
        return self._run(batches, Flight(overlapped=True, delayed=delayed), ahead)

    def _run(self, batches: Iterable[object], flight: Flight, ahead: bool) -> Iterator[Any]:
        launcher, source, has_launched = self._launcher, iter(batches), True
        hooks = contextlib.ExitStack()
        try:
            hooks.enter_context(keeping_ctrl_c())
            if ahead:
                hooks.enter_context(flight.settling_for(self))
            while has_launched:
                call, error = _next_call(source)
                early = None
                if flight.launches and not ahead:
                    early = launcher.prepare_early(call)
                    yield launcher.finish(flight)
                try:
                    with processes.before_exchange():
                        if error is not None:
                            raise error
                        call = Call(*call.given) if call and not ahead else call  # as it is now
                    has_launched = launcher.launch(call, flight, early)
                except Exception:
                    if flight.launches:
                        yield launcher.finish(flight)
                    raise
                if len(flight.launches) > has_launched:
                    yield launcher.finish(flight)
        finally:
            with uninterrupted():
                hooks.close()
                launcher.land(flight)
                if flight.delayed:
                    flight.delayed.apply_now()

    def lower(self, *args: object, **kwargs: object) -> jax.stages.Lowered:
        """The program for these arguments, from shapes alone. No table is allocated.

        With devices from `tpurec.describe_tpu`, its `compile()` runs the TPU compiler. It is the
        program of a whole step, without accumulation.
        """
        with processes.before_exchange():
            call = Call(args, kwargs)
        return self._launcher.lower(call)


def _next_call(source: Iterator[object]) -> tuple[Call | None, Exception | None]:
    """An error is kept for its turn, which comes after the result of the step before."""
    try:
        batch = next(source, _ENDED)
        if batch is _ENDED:
            return None, None
        return Call(batch if type(batch) is tuple else (batch,), {}), None
    except Exception as error:
        return None, error
