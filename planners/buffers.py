"""Sizes of the buffers that carry a batch. Few sizes mean few compilations."""

MIN_CAPACITY = 256

MAX_BUFFER_ENTRIES = 2**30
"""Ids, and pooled rows, that one device handles for one stack and batch. Indices are int32."""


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
    rung = power_of_two(wanted) // 8
    return -(-wanted // rung) * rung


def samples_per_device(batch_size: int, num_devices: int) -> int:
    return max(1, -(-batch_size // num_devices))


def partial_sums_per_peer(id_capacity: int, pooled_rows: int) -> int:
    """An owner returns one sum for each bag in which it holds an id."""
    return min(id_capacity, pooled_rows)


def buffer_bytes(id_capacity: int, pooled_rows: int, width: int, peers: int) -> int:
    """One device's ids (row, bag, gain), pooled rows and partial sums, and their gradients."""
    partial_sums = peers * partial_sums_per_peer(id_capacity, pooled_rows) if peers > 1 else 0
    return 4 * (3 * peers * id_capacity + 2 * width * (pooled_rows + partial_sums))
