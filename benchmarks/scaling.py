"""How a step's time follows the tables' rows and the batch, and compiling their number."""

import os
import time
from dataclasses import replace

os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

import contenders
import jax.monitoring
from turns import milliseconds, print_header, print_row, take_turns
from workload import Workload, parse_workload

import tpurec

OPTIMIZER = "row-wise Adagrad"


def step_times(workloads: list[Workload], steps: int) -> list[float]:
    def step(index: int):
        tables, gradient = contenders.ours(workloads[index], OPTIMIZER), workloads[index].gradient()
        return lambda batches: tables.train(gradient, batches[index])

    training = {str(index): step(index) for index in range(len(workloads))}
    seconds = take_turns(training, lambda seed: [one.features(seed) for one in workloads], steps)
    return list(seconds.values())


def first_step_times(num_tables: int) -> tuple[float, float]:
    """Of a compiled step: all until the weights are written, and JAX's share of that."""
    workload = Workload((1000,) * num_tables, (2,) * num_tables, width=16, batch_size=256)
    tables, features = contenders.ours(workload, OPTIMIZER).module, workload.features(0)
    step = tpurec.compile(tables, loss_fn=lambda model, ids: model(ids).values().square().mean())
    durations = []

    def listen(event: str, seconds: float, **_: object) -> None:
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            durations.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    started = time.perf_counter()
    step(features)
    jax.monitoring.unregister_event_duration_listener(listen)
    return time.perf_counter() - started, sum(durations)


def print_growth(title: str, before: float, after: float) -> None:
    print_row(title, milliseconds(before), milliseconds(after), f"{after / before:.2f}x")


def main() -> None:
    base, steps = parse_workload(__doc__)
    base = replace(base, width=32)  # so that ten times the rows fit in memory
    print_header("Change", "Before", "After", "Time")
    more_rows = replace(base, rows=tuple(10 * rows for rows in base.rows))
    print_growth("10x the rows", *step_times([base, more_rows], steps))
    uniform = [replace(one, zipf=0, batch_size=base.batch_size // 4) for one in (base, more_rows)]
    print_growth("10x the rows, uniform ids", *step_times(uniform, steps))
    larger_batch = replace(base, batch_size=10 * base.batch_size)
    print_growth("10x the batch", *step_times([base, larger_batch], steps))
    first_step_times(2)  # loads the compilers and the kernels
    (few, few_xla), (many, many_xla) = first_step_times(26), first_step_times(1000)
    print_growth("26 to 1,000 tables: lowering and compiling", few_xla, many_xla)
    print_growth("26 to 1,000 tables: the whole first step", few, many)


if __name__ == "__main__":
    main()
