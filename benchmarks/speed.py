"""Times forward, backward and update in eager mode, taking turns with TorchRec's fastest paths."""

import functools

from contenders import CONTENDERS, OPTIMIZERS, Tables, build_all
from floors import bandwidth, table_floor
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
    for optimizer in OPTIMIZERS:
        seconds = time_training(build_all(workload, optimizer), workload, steps)
        print_comparison(f"Tables, {optimizer}", seconds, table_floor(workload, optimizer))


if __name__ == "__main__":
    main()
