"""Managed collision in a compiled step.

The host maps raw ids to rows while it prepares a batch, which may happen early, twice or in vain.
So mappings and evicted rows change only when the batch's program is launched.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.optim import Optimizer

from tpurec.modules.managed_collision.collection import ManagedCollisions
from tpurec.modules.managed_collision.eviction import note_optimizer
from tpurec.modules.managed_collision.remap import Remapping
from tpurec.optim.wrappers import plain_optimizers
from tpurec.step.capture.features import Features
from tpurec.step.capture.host import Host, HostFn
from tpurec.step.capture.prelude import Prelude


@dataclass(frozen=True, eq=False)
class RemapSite:
    """A place where the model maps the raw ids that `features` gives."""

    collisions: ManagedCollisions
    features: HostFn

    def read(self, host: Host) -> Remapping:
        return Remapping(self.collisions, host.get(self.features), is_share=False)


def capture_remap(
    prelude: Prelude,
    sites: list[RemapSite],
    collisions: ManagedCollisions,
    features: object,
    mutate_miss_lengths: bool = True,
) -> Features:
    """Stands for `ManagedCollisions.forward` during capture."""
    site = RemapSite(collisions, Features.of(prelude, features).read)
    sites.append(site)
    prelude.reads_samples = True  # every process's mapping learns from the whole batch
    return Features(prelude, lambda host: host.get(site.read).features)


def refuse_open_slots() -> None:
    raise NotImplementedError(
        "The model calls open_slots(), which a compiled step would do only once. Call it between "
        "steps."
    )


class Remaps:
    """The remappings of one call."""

    def __init__(self, sites: Sequence[RemapSite], host: Host) -> None:
        self._remappings: list[Remapping] = [host.get(site.read) for site in sites]
        learners = [site.collisions for site in sites if host.get(site.read).learns]
        if len(set(learners)) < len(learners):
            raise NotImplementedError(
                "The model calls one managed-collision collection several times, and a compiled "
                "step cannot evict rows in between. Look up all features in one call, or train "
                "eagerly."
            )

    @property
    def reset_rows(self) -> bool:
        return any(remapping.resets_rows for remapping in self._remappings)

    def are_stale(self) -> bool:
        return any(remapping.is_stale() for remapping in self._remappings)

    def apply(self, optimizer: Optimizer | None, undoers: list[Callable[[], None]]) -> None:
        """Change mappings and rows. The functions that take that back are added to `undoers`."""
        for plain in plain_optimizers(optimizer) if self.reset_rows else ():
            note_optimizer(plain)
        for remapping in self._remappings:
            undoers += remapping.undoers()
            remapping.apply()
