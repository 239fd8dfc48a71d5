"""The gradients that wait, on the devices, for the last batch of an accumulated step."""

from dataclasses import dataclass, field

import jax

from tpurec.embeddings.batches import IdBatch
from tpurec.step.clipping import Learned
from tpurec.step.table_update import Lookup


@dataclass
class Accumulation:
    """The gradients so far. Dense ones are summed; a lookup's are kept with its ids."""

    batches_per_step: int
    batches: int = 0
    subject: object = None
    dense: dict[int, jax.Array] | None = None
    lookups: list[Lookup] = field(default_factory=list)
    ids: list[IdBatch] = field(default_factory=list)
    learned: list[Learned] = field(default_factory=list)

    @property
    def is_last(self) -> bool:
        return self.batches + 1 == self.batches_per_step

    def check(self, subject: object) -> None:
        """`subject` is what this batch trains, and how that is laid out."""
        if self.batches and subject != self.subject:
            raise RuntimeError(
                f"Batch {self.batches + 1} of {self.batches_per_step} trains other parameters than "
                "those before it, or its tables were replanned. Make such changes between "
                "accumulated steps. The earlier batches' gradients are still held."
            )
        self.subject = subject

    def add(
        self,
        dense: dict[int, jax.Array],
        lookups: list[Lookup],
        ids: list[IdBatch],
        learned: list[Learned],
    ) -> None:
        """The lists include those of the earlier batches."""
        self.batches += 1
        self.dense, self.lookups, self.ids, self.learned = dense, lookups, ids, learned

    def clear(self) -> None:
        self.batches, self.dense, self.lookups, self.ids, self.learned = 0, None, [], [], []
