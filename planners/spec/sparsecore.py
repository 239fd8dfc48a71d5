"""What SparseCore can hold, and how much one call of it may take."""

import math
import os

from tpurec.planners.spec.buffers import power_of_two
from tpurec.planners.spec.tables import SUMS_OVER_ROW, Table

SHARDINGS = ("row_wise", "grid_shard")

ALIGNMENT = 8
"""Rows are stored, and each partition of the ids starts, at multiples of this."""

EMULATED_CORES = 2
"""For each CPU device, unless the plan was made for a TPU with another number."""

MAX_ROWS = 2**31 - 2**24
"""The ids of a whole stack are numbered in int32, and the stack is padded."""

MAX_CALL_ROWS = 2**26
"""The preprocessor numbers a device's pooled rows, and its weighted ids, in 26 bits."""

MAX_DISTINCT_IDS = 4096
"""From one core to another in one call. v6e has the least core memory, and fails near 5,400."""

_MAX_RECEIVED_BYTES = 2**29
"""The rows that a device receives in one call. Its scratch is five to eight times as large."""


def is_switched_off() -> bool:
    value = os.environ.get("TPUREC_SPARSECORE") or "1"
    if value not in ("0", "1"):
        raise ValueError(f"TPUREC_SPARSECORE is {value!r}; set it to '0' or '1'.")
    return value == "0"


def obstacle(table: Table, num_shards: int, num_devices: int) -> str | None:
    """Why `table` cannot be on SparseCore in so many column shards, or None."""
    if num_devices != power_of_two(num_devices):
        return f"needs a power of two of devices, not {num_devices}"
    if table.dtype != "float32":
        return f"holds float32 only, not {table.dtype}"
    if table.num_embeddings * num_shards > MAX_ROWS:
        return f"holds at most {MAX_ROWS:,} rows in all of a table's shards"
    if num_shards > 1 and table.optimizer in SUMS_OVER_ROW:
        return f"cannot run {table.optimizer} on a row that is split by columns"
    return None


def distinct_ids_limit(width: int, num_devices: int, cores: int) -> int:
    """Past this many distinct ids from one core to another, a batch is split into passes."""
    by_scratch = _MAX_RECEIVED_BYTES // power_of_two(4 * width * num_devices * cores * cores)
    return max(4 * ALIGNMENT, min(MAX_DISTINCT_IDS, by_scratch))


def passes_for(distinct_ids: float, limit: int) -> int:
    """The calls that so many distinct ids in a partition are split over, with an eighth spare."""
    return 1 if distinct_ids <= limit else math.ceil(1.125 * distinct_ids / limit)
