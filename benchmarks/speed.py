"""Times forward, backward and update in eager mode, taking turns with TorchRec's fastest paths."""

import functools

from contenders import CONTENDERS, OPTIMIZERS, Tables, build_all
from floors import bandwidth, table_floor
from kernel_times import noting_kernel_times
from turns import print_comparison, print_header, take_turns
from workload import Workload, parse_workload


def time_training(tables: dict[str, Tables], workload: Workload, steps: int) -> dict[str, float]:
    gradient = workload.gradient()
    training = {name: functools.partial(own.train, gradient) for name, own in tables.items()}
    return take_turns(training, workload.features, steps)


def main() -> None:
    workload, steps = parse_workload(__doc__)
    print(bandwidth())
    print_header("Workload", *CONTENDERS, "Floor", "Ratio")
    notes: list[str] = []
    for optimizer in OPTIMIZERS:
        with noting_kernel_times(optimizer, notes):
            seconds = time_training(build_all(workload, optimizer), workload, steps)
        print_comparison(f"Tables, {optimizer}", seconds, table_floor(workload, optimizer))
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
