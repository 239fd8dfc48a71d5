"""Times contenders that take turns, and prints the result as a row of a Markdown table."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

WARM_UP_STEPS = 3


def take_turns(
    contenders: Mapping[str, Callable[[Any], Any]],
    make_batch: Callable[[int], Any],
    steps: int,
    warm_up: int = WARM_UP_STEPS,
) -> dict[str, float]:
    """Each one's median, in seconds. A contender's `prepare`, if it has one, is not timed."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for seed in range(warm_up + steps):
        for name, step in contenders.items():
            batch = make_batch(seed)  # its own, with nothing cached on it
            batch = step.prepare(batch) if hasattr(step, "prepare") else batch
            started = time.perf_counter()
            step(batch)
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(own[warm_up:]) for name, own in seconds.items()}


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f} ms"


def print_comparison(title: str, seconds: Mapping[str, float]) -> None:
    """The first is ours. The last cell is the fastest peer's time over ours."""
    ours, *peers = (own for name, own in seconds.items() if name != "Floor")
    print_row(title, *map(milliseconds, seconds.values()), f"**{min(peers) / ours:.1f}x**")
