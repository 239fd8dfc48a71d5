"""Warm-up and decay of the learning rates."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """The rates rise for `warmup_steps`, then fall so as to reach 0 after step `end`."""

    warmup_steps: int
    decay: str
    end: int

    def __post_init__(self) -> None:
        if self.decay != "none" and self.end <= self.warmup_steps:
            raise ValueError(
                f"The decay ends at step {self.end:,}, so --warmup-steps must be fewer than that."
            )

    def factor(self, done: int) -> float:
        """For the step that follows `done` others."""
        if done < self.warmup_steps:
            return (done + 1) / self.warmup_steps
        if self.decay == "none":
            return 1.0
        passed = min(1.0, (done - self.warmup_steps) / (self.end - self.warmup_steps))
        return 1 - passed if self.decay == "linear" else (1 + math.cos(math.pi * passed)) / 2
