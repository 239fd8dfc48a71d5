"""The bounds on what a server accepts and holds. Those on a batch are the scorer's."""

from dataclasses import dataclass

MAX_ROWS = 4096
MAX_IDS = 2**18
MAX_HISTORIES = 128
"""A next-item model's rows in a batch. Each is scored against all items."""
DEFAULT_K, MAX_K = 10, 1000


@dataclass(frozen=True)
class Limits:
    """The queue is full at `max_queue` requests or at `max_queue_rows` rows, whichever is first.

    Without `batching`, requests are scored one at a time.
    """

    max_body_bytes: int = 2**24
    max_queue: int = 512
    max_queue_rows: int = 2**15
    max_wait_ms: float = 10
    drain_seconds: float = 25  # Kubernetes kills a pod 30 s after SIGTERM
    batching: bool = True
