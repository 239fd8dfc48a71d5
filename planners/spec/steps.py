"""What a step has besides its tables: the dense tower, and the host's work."""

from dataclasses import dataclass
from typing import NamedTuple


class Amount(NamedTuple):
    """Bytes or operations at an example batch, by how they change with the batch and the devices.

    Args:
        replicated: the same on every device at any batch, as the weights' gradients are.
        sharded: the same at any batch and shared by the devices, as a tied table's gradient is.
        by_sample: grows with the batch, and is shared by the devices.
        by_pair: grows with the square of the batch, as the scores of in-batch negatives do.
        gathered: grows with the batch, and each of several devices gets all of it.
    """

    replicated: float = 0
    sharded: float = 0
    by_sample: float = 0
    by_pair: float = 0
    gathered: float = 0

    def on_device(self, growth: float, num_devices: int) -> float:
        """For a batch `growth` times the example."""
        shared = self.sharded + self.by_sample * growth + self.by_pair * growth**2
        return self.replicated + shared / num_devices + self.gathered * growth * (num_devices > 1)


@dataclass(frozen=True)
class TowerMemory:
    """Bytes on one device. `activations` are all that forward and backward hold at their peak."""

    weights: int = 0
    optimizer_state: int = 0
    gradients: int = 0
    activations: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.optimizer_state + self.gradients + self.activations


@dataclass(frozen=True)
class TowerCost:
    """A dense tower's forward and backward, counted for an example batch of so many `samples`.

    Args:
        peaks: the bytes that are live at each moment that is the fullest for some batch size.
        flops: of matrix products and convolutions.
        passes: the mean number of bfloat16 products that a TPU makes of each.
        elements: what all other operators compute.
        memory_bytes: what the `kernels` read and write.
        wire_bytes: what devices gather of each other's samples.
        input_bytes: what the host uploads, apart from the lookups' ids.
        needs_whole_batch: whether every host must read the samples of all.
        is_measured: whether a second, larger batch has shown how the amounts grow.
    """

    samples: int
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    peaks: tuple[Amount, ...]
    flops: Amount
    passes: float
    elements: Amount
    memory_bytes: Amount
    kernels: int
    wire_bytes: Amount
    input_bytes: Amount
    needs_whole_batch: bool
    is_measured: bool = False

    def on_device(self, amount: Amount, batch_size: int, num_devices: int) -> float:
        return amount.on_device(max(batch_size, num_devices) / self.samples, num_devices)

    def memory(self, batch_size: int, num_devices: int) -> TowerMemory:
        peak = max(self.on_device(own, batch_size, num_devices) for own in self.peaks)
        peak += self.on_device(self.input_bytes, batch_size, num_devices)
        return TowerMemory(self.weight_bytes, self.optimizer_bytes, self.gradient_bytes, int(peak))


@dataclass(frozen=True)
class TowerEstimate:
    """The tower on one device. `all_reduce_ms` and `gather_ms` are parts of `ms`."""

    ms: float
    all_reduce_ms: float
    gather_ms: float
    flops: float
    example_samples: int
    memory: TowerMemory


@dataclass(frozen=True)
class StepEstimate:
    """A whole step, of `whole_step_ms`. Without an example batch, it has no tower.

    Args:
        exchange_ms: the part of the tables' time in which ids, rows and gradients travel.
        passes: the most calls that SparseCore splits a lookup into.
        passes_ms: the part of the tables' time that its further calls add.
        bound_by: "tables", "tower", "exchange" or "host".
    """

    whole_step_ms: float
    samples_per_second: float
    host_ms: float
    exchange_ms: float
    passes: int
    passes_ms: float
    bound_by: str
    advice: str
    tower: TowerEstimate | None = None


def device_parts(
    tables_ms: float, exchange_ms: float, tower: TowerEstimate | None
) -> dict[str, float]:
    """Milliseconds that add up to the devices' time. All that travels counts as exchange."""
    parts = {"tables": tables_ms - exchange_ms, "exchange": exchange_ms}
    if tower is not None:
        parts["exchange"] += tower.all_reduce_ms + tower.gather_ms
        parts["tower"] = tower.ms - tower.all_reduce_ms - tower.gather_ms
    return parts
