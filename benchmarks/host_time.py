"""Times what a compiled step costs the host: DLRM-DCN at batch 8, with tables of width 8.

Then it shows that `run(ahead=True)` hides the host's work behind the devices'. Two cores cannot
run both at full speed, so there packing and the program are each padded by a wait.
"""

import argparse
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import torch
from contenders import SETTINGS, fbgemm, ours
from jax.experimental.buffer_callback import buffer_callback
from torchrec.datasets.utils import Batch
from torchrec.models.dlrm import DLRM_DCN, DLRMTrain
from turns import milliseconds, print_header, print_row, take_turns
from whole_step import training_step
from workload import NUM_DENSE, Workload

import tpurec
from tpurec.embeddings.lookup.router import Router
from tpurec.step.call.launch import Launch

SIZE, WIDTH, WAIT_SECONDS = 8, 8, 0.02


def workload_of(tables: int) -> Workload:
    return Workload((1000,) * tables, (1,) * tables, WIDTH, SIZE)


def batch_of(workload: Workload, seed: int) -> Batch:
    return Batch(torch.randn(SIZE, NUM_DENSE), workload.features(seed), torch.randint(2, [SIZE]))


def dcn(tables: torch.nn.Module, idle: int = 0) -> DLRM_DCN:
    model = DLRM_DCN(tables, NUM_DENSE, [32, WIDTH], [32, 16, 1], 2, 8)
    model.idle = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(idle))
    return model


def step_of(build: Callable, tables: int, idle: int = 0) -> Callable[[dict[int, Batch]], object]:
    step = training_step(build(workload_of(tables), "row-wise Adagrad"), lambda own: dcn(own, idle))
    return lambda batches: step(batches[tables])


def compare_steps(steps: int) -> None:
    contenders = {
        "26 tables": step_of(ours, 26),
        "TorchRec, 26 tables": step_of(fbgemm, 26),
        "260 tables": step_of(ours, 260),
        "26 tables and 2,000 idle modules": step_of(ours, 26, 2000),
    }
    workloads = {tables: workload_of(tables) for tables in (26, 260)}
    with durations(Launch, "_dispatch") as programs:
        seconds = take_turns(
            contenders, lambda seed: {n: batch_of(own, seed) for n, own in workloads.items()}, steps
        )
    print_header("Step", "Time", "Relative to ours with 26 tables")
    for name, own in seconds.items():
        print_row(name, milliseconds(own), f"{own / seconds['26 tables']:.2f}x")
    in_xla = np.median(programs[:: len(contenders) - 1])
    print(f"\nOf our time with 26 tables, the call of XLA's program takes {milliseconds(in_xla)}.")


@torch.library.custom_op("benchmark::wait", mutates_args=())
def wait(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


wait.register_fake(torch.empty_like)


@tpurec.register_lowering(wait)
def wait_in_the_program(x: jax.Array) -> jax.Array:
    def sleep(_: object, out: object, __: object) -> None:
        time.sleep(WAIT_SECONDS)
        np.asarray(out).fill(0)

    return x + buffer_callback(sleep, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


def compare_overlap(steps: int) -> None:
    workload = workload_of(26)
    model = DLRMTrain(dcn(ours(workload, "row-wise Adagrad").module))
    dense = [p for name, p in model.named_parameters() if "sparse_arch" not in name]

    def loss_fn(model: DLRMTrain, batch: Batch) -> torch.Tensor:
        return model(replace(batch, dense_features=wait(batch.dense_features)))[0]

    step = tpurec.compile(model, torch.optim.Adagrad(dense, **SETTINGS), loss_fn=loss_fn)
    batches = [batch_of(workload, seed) for seed in range(steps)]

    def time_of(loop: Callable[[], object]) -> float:
        started = time.perf_counter()
        loop()
        return (time.perf_counter() - started) / steps

    step(batches[0])
    pack = Router._pack_at
    Router._pack_at = lambda *args, **kwargs: time.sleep(WAIT_SECONDS) or pack(*args, **kwargs)
    with durations(Router, "_pack_at") as packing, durations(Launch, "_dispatch") as program:
        times = {"One step after another": time_of(lambda: list(map(step, batches)))}
    times["`run`"] = time_of(lambda: list(step.run(batches)))
    times["`run(ahead=True)`"] = time_of(lambda: list(step.run(batches, ahead=True)))
    packing, program = np.median(packing), np.median(program)
    print(f"\nPacking takes {milliseconds(packing)}, and the program {milliseconds(program)}.")
    print_header("Loop", "Time of a step", "Relative to the longer of the two")
    for name, seconds in times.items():
        print_row(name, milliseconds(seconds), f"{seconds / max(packing, program):.2f}x")


@contextlib.contextmanager
def durations(owner: type, name: str) -> Iterator[list[float]]:
    """The seconds of each call of a method."""
    method, seconds = getattr(owner, name), []

    def timed(*args: object, **kwargs: object) -> object:
        started = time.perf_counter()
        result = method(*args, **kwargs)
        seconds.append(time.perf_counter() - started)
        return result

    with mock.patch.object(owner, name, timed):
        yield seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    compare_steps(steps)
    compare_overlap(steps // 2)


if __name__ == "__main__":
    main()
