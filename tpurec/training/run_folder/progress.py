"""Where a run stands. With the model and its optimizers, this is all that a checkpoint needs.

The place in the data, the shuffling and the learning rates follow from the step.
"""

import base64
import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch


@dataclass
class Progress:
    """`losses` and `validations` have pairs of a step and a log loss.

    Args:
        recent: the losses since the last of `losses`.
        rate: samples a second.
    """

    step: int = 0
    recent: list[float] = field(default_factory=list)
    losses: list[tuple[int, float]] = field(default_factory=list)
    validations: list[tuple[int, float]] = field(default_factory=list)
    rate: float = 0.0

    @property
    def best(self) -> tuple[int, float]:
        return min(self.validations, key=lambda pair: pair[1], default=(0, math.inf))

    def is_stalled(self, patience: int | None) -> bool:
        since_best = sum(step > self.best[0] for step, _ in self.validations[-(patience or 1) :])
        return since_best == patience

    def saved(self) -> dict[str, Any]:
        random = base64.b64encode(torch.get_rng_state().numpy().tobytes()).decode()
        return asdict(self) | {"random_state": random}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "Progress":
        """Also sets torch's generator, from which dropout draws."""
        own = dict(saved)
        random = bytearray(base64.b64decode(own.pop("random_state")))
        torch.set_rng_state(torch.frombuffer(random, dtype=torch.uint8))
        return cls(**own)
