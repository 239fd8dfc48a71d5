"""Times the tables on two CPU devices of one process, taking turns with the same tables on one."""

import functools

import jax
import torch
from contenders import OPTIMIZERS, SETTINGS, Tables
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed.planner import ParameterConstraints
from turns import milliseconds, print_header, print_row, take_turns
from workload import Workload, parse_workload

import tpurec

MESHES = {"one": (1, "table_wise"), "table-wise": (2, "table_wise"), "row-wise": (2, "row_wise")}


class Product(torch.nn.Module):
    """A loss whose gradient for the pooled rows is `gradient`."""

    def __init__(self, tables: torch.nn.Module, gradient: torch.Tensor) -> None:
        super().__init__()
        self.tables = tables
        self.register_buffer("gradient", gradient)

    def forward(self, features):
        return (self.tables(features).values() * self.gradient).sum()


def build(workload: Workload, optimizer: str, devices: int, sharding: str) -> torch.nn.Module:
    configs = workload.configs()
    constraints = {config.name: ParameterConstraints([sharding]) for config in configs}
    with tpurec.use_devices(devices):
        plan = tpurec.plan(configs, constraints=constraints, batch_size=workload.batch_size)
        tables = tpurec.EmbeddingBagCollection(configs, plan=plan)
    _apply_optimizer_in_backward(OPTIMIZERS[optimizer], tables.parameters(), SETTINGS)
    return tables


def main() -> None:
    workload, steps = parse_workload(__doc__)
    jax.config.update("jax_num_cpu_devices", 2)
    gradient = workload.gradient()
    print_header("Workload", "One device", "Two, table-wise", "Two, row-wise")
    for optimizer in OPTIMIZERS:
        tables = {name: build(workload, optimizer, *mesh) for name, mesh in MESHES.items()}
        modes = {
            "eager": lambda own: functools.partial(Tables(own).train, gradient),
            "compiled": lambda own: tpurec.compile(Product(own, gradient)),
        }
        for mode, make_step in modes.items():
            training = {name: make_step(own) for name, own in tables.items()}
            one, *two = take_turns(training, workload.features, steps).values()
            cells = (f"{milliseconds(own)}, {own / one:.2f}x" for own in two)
            print_row(f"{optimizer}, {mode}", milliseconds(one), *cells)
        del tables, training


if __name__ == "__main__":
    main()
