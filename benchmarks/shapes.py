"""Times the tables over widths, skews and kinds of bag, and lookups alone over batch sizes."""

import itertools
from dataclasses import replace

from contenders import CONTENDERS, build_all
from floors import ScatteredRows
from speed import time_training
from turns import milliseconds, print_comparison, print_header, print_row, take_turns
from workload import Workload, parse_workload

WIDTHS = (8, 16, 32, 64, 128, 256)
BATCH_SIZES = (1, 64, 256, 512, 1024, 4096)


def over_widths(base: Workload, optimizer: str, steps: int) -> None:
    one_hot = {"bags": (1,) * len(base.bags)}
    bags = {
        "16,384 one-hot": one_hot,
        "102,400 one-hot": one_hot | {"batch_size": 12_800},
        "102,400 in bags": {"ragged": True, "batch_size": 640},
        "327,680 in bags": {"ragged": True},
    }
    skews = {"uniform": {"zipf": 0}, "skewed": {}}
    kinds = {f"{a}, {b}": bags[a] | skews[b] for a, b in itertools.product(bags, skews)}
    print_header(f"Width, {optimizer}", *kinds)
    for width in WIDTHS:
        sized, cells = replace(base, width=width), []
        everyone = build_all(sized, optimizer), ScatteredRows(sized, optimizer)
        for changes in kinds.values():
            ours, *peers, floor = time_training(
                *everyone, replace(sized, **changes), steps
            ).values()
            cells.append(f"**{min(peers) / ours:.1f}x**, {milliseconds(ours)} ({floor * 1e3:.2f})")
        print_row(width, *cells)
        del everyone  # before the next are made


def lookups(base: Workload, steps: int) -> None:
    calls = {name: tables.look_up for name, tables in build_all(base, "SGD").items()}
    calls["Floor"] = ScatteredRows(base, None)
    print_header("Lookup", *CONTENDERS, "Floor", "Ratio")
    for size in BATCH_SIZES:
        workload = replace(base, batch_size=size)
        seconds = take_turns(calls, workload.features, 3 * steps)
        print_comparison(f"Batch {size:,}", seconds)


def main() -> None:
    base, steps = parse_workload(__doc__)
    lookups(base, steps)
    over_widths(base, "SGD", steps)


if __name__ == "__main__":
    main()
