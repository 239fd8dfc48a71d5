"""Times the tables in two processes, against TorchRec's `DistributedModelParallel` on gloo.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/two_processes.py

Each process has half of the batch. Each library makes its own plan, told the ids a bag.
"""

import functools
from dataclasses import replace

import torch
import torch.distributed as dist
import torchrec
from contenders import OPTIMIZERS, SETTINGS, Tables
from kernel_times import noting_kernel_times
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, planner
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from turns import print_comparison, print_header, take_turns
from workload import Workload, parse_workload

import tpurec

LIBRARIES = {
    "tpurec": (tpurec.EmbeddingShardingPlanner, tpurec.DistributedModelParallel),
    "TorchRec": (planner.EmbeddingShardingPlanner, DistributedModelParallel),
}


def build(library: str, share: Workload, optimizer: str) -> Tables:
    make_planner, wrap = LIBRARIES[library]
    configs, sharders = share.configs(), [EmbeddingBagCollectionSharder()]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(OPTIMIZERS[optimizer], tables.parameters(), {**SETTINGS})
    constraints = {
        config.name: planner.ParameterConstraints(pooling_factors=[ids])
        for config, ids in zip(configs, share.bags, strict=True)
    }
    topology = planner.Topology(dist.get_world_size(), "cpu")
    plan = make_planner(topology, share.batch_size, constraints=constraints).collective_plan(
        tables, sharders, dist.group.WORLD
    )
    return Tables(wrap(tables, device=torch.device("cpu"), plan=plan, sharders=sharders))


def main() -> None:
    workload, steps = parse_workload(__doc__)
    tpurec.init()
    rank, count = dist.get_rank(), dist.get_world_size()
    share = replace(workload, batch_size=workload.batch_size // count)

    def make_batch(seed: int) -> torchrec.KeyedJaggedTensor:
        features = share.features(count * seed + rank)
        dist.barrier()
        return features

    def train(tables: Tables, gradient: torch.Tensor, features: torchrec.KeyedJaggedTensor) -> None:
        tables.train(gradient, features)
        dist.barrier()

    if not rank:
        print_header("Workload", *LIBRARIES, "Ratio")
    notes: list[str] = []
    for optimizer in OPTIMIZERS:
        training = {
            name: functools.partial(train, build(name, share, optimizer), share.gradient())
            for name in LIBRARIES
        }
        with noting_kernel_times(optimizer, notes):
            seconds = take_turns(training, make_batch, steps)
        del training
        if not rank:
            print_comparison(f"Two processes, {optimizer}", seconds)
    if not rank:
        print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
