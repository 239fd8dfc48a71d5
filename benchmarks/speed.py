"""Times forward, backward and update in eager mode, taking turns with TorchRec's fastest paths."""

import functools

from contenders import CONTENDERS, OPTIMIZERS, Tables, build_all
from floors import ScatteredRows
from kernel_times import noting_kernel_times
from turns import print_comparison, print_header, take_turns
from workload import Workload, parse_workload


def time_training(
    tables: dict[str, Tables], floor: ScatteredRows, workload: Workload, steps: int
) -> dict[str, float]:
    gradient = workload.gradient()
    training = {name: functools.partial(own.train, gradient) for name, own in tables.items()}
    return take_turns(training | {"Floor": floor}, workload.features, steps)


def main() -> None:
    workload, steps = parse_workload(__doc__)
    print_header("Workload", *CONTENDERS, "Floor", "Ratio")
    notes: list[str] = []
    for optimizer in OPTIMIZERS:
        with noting_kernel_times(optimizer, notes):
            everyone = build_all(workload, optimizer), ScatteredRows(workload, optimizer)
            seconds = time_training(*everyone, workload, steps)
        del everyone  # before the next are made
        print_comparison(f"Tables, {optimizer}", seconds)
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
