"""Gradients that wait on the devices: for an accumulated step's last batch, or for one step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from torch import nn

from tpurec.compat.interrupts import uninterrupted
from tpurec.embeddings.batches import IdBatch
from tpurec.embeddings.lookup.router import ByStack
from tpurec.embeddings.runtime import background
from tpurec.embeddings.runtime.turns import one_at_a_time
from tpurec.embeddings.store import TableStore
from tpurec.optim.held import HeldGradients
from tpurec.step.program.clipping import Learned
from tpurec.step.program.table_update import Lookup, TableUpdate


class Accumulated(NamedTuple):
    """The gradients so far. Dense ones and tied tables' are summed; a lookup's keep their ids.

    `subject` is what those batches trained, and how that was laid out.
    """

    batches: int = 0
    subject: object = None
    dense: dict[int, jax.Array] | None = None
    lookups: tuple[Lookup, ...] = ()
    ids: tuple[IdBatch, ...] = ()
    learned: tuple[Learned, ...] = ()
    tied: dict[str, jax.Array] | None = None


class Accumulation(HeldGradients):
    """The gradients of the batches before an accumulated step's last."""

    def __init__(self, model: nn.Module, batches_per_step: int) -> None:
        super().__init__(model)
        self.batches_per_step, self.so_far = batches_per_step, Accumulated()
        self.drops = 0

    @property
    def is_last(self) -> bool:
        return self.so_far.batches + 1 == self.batches_per_step

    def check(self, subject: object) -> None:
        if self.so_far.batches and subject != self.so_far.subject:
            raise RuntimeError(
                f"Batch {self.so_far.batches + 1} of {self.batches_per_step} trains other "
                "parameters than those before it, or computes with other whole tables, or its "
                "tables were replanned. Make such changes between accumulated steps. The earlier "
                "batches' gradients are still held."
            )

    def hold(self, so_far: Accumulated) -> None:
        self.so_far = so_far
        self._set_holding(so_far.batches > 0)

    def drop(self) -> None:
        self.drops += 1
        self.hold(Accumulated())

    def go_back(self, so_far: Accumulated, drops: int) -> None:
        """Hold what was held earlier, unless there has been a drop since."""
        if drops == self.drops:
            self.hold(so_far)


class DelayedUpdate(HeldGradients):
    """One batch's table update, which waits to run beside the next one's tower."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._programs: dict[TableUpdate, jax.stages.Wrapped] = {}
        self.drop()

    def hold(
        self,
        stores: Sequence[TableStore],
        update: TableUpdate,
        learned: list[Learned],
        settings: Sequence[ByStack[Any]],
    ) -> None:
        self._stores, self.update, self.learned, self.settings = stores, update, learned, settings
        self._set_holding(bool(stores))

    def drop(self) -> None:
        self.hold((), TableUpdate(), [], ())

    @one_at_a_time
    @uninterrupted()
    def apply_now(self) -> None:
        background.wait()
        stores, update, operands = self._stores, self.update, (self.learned, self.settings)
        if not stores:
            return
        self.drop()
        if update.layouts != tuple(store.layout() for store in stores):
            raise RuntimeError(
                "The tables were planned or stacked anew inside run(stale_rows=True), so the last "
                "batch's update of them could not be applied. Make such changes between runs."
            )
        if update not in self._programs:
            placements = [layout.placements() for layout in update.layouts]
            program = jax.jit(update.trace, out_shardings=placements, donate_argnums=0)
            self._programs[update] = program
        tables = self._programs[update]([store.materialize() for store in stores], *operands)
        for store, arrays in zip(stores, tables, strict=True):
            store.replace_arrays(arrays)
