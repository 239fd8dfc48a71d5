"""Sizes of the buffers that carry a batch. Few sizes mean few compilations."""

LANES = 128
"""The width of a TPU's vectors. Packed tables are stored as lines of this many 32-bit words."""

MIN_CAPACITY = 256

EXCHANGE_UNIT = 32
"""The ragged exchange moves entries in groups of this many. Every capacity is a multiple."""

MAX_BUFFER_ENTRIES = 2**30
"""Ids, and pooled rows, that one device handles for one stack and batch. Indices are int32."""


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def capacity_for(needed: int, current: int = 0) -> int:
    """The size of a buffer that must hold `needed`. It never shrinks.

    The first size leaves an eighth spare, which covers the noise between like batches. A buffer
    that is outgrown shows that batches are not alike, so it grows fourfold at least.
    """
    if current and needed <= current:
        return current
    wanted = max(MIN_CAPACITY, needed + needed // 8, 4 * current)
    return round_up(wanted, max(2 * EXCHANGE_UNIT, power_of_two(wanted) // 128))


def samples_per_device(batch_size: int, num_devices: int) -> int:
    return max(1, -(-batch_size // num_devices))
