"""The planner's figures. Each part is a subcommand."""

import argparse
import itertools
import resource
import subprocess
import sys
import time
from pathlib import Path

from rules_of_thumb import rules_of_thumb

from tpurec.planners.files.table_lists import read_table_list
from tpurec.planners.search import search
from tpurec.planners.spec.constraints import Constraint
from tpurec.planners.spec.tables import Table
from tpurec.planners.spec.topologies import slice_topology

BATCH_SIZE = 65_536
MLPERF = "mlperf_dlrm_dcnv2"
SLICES = {
    MLPERF: ("v5p-32", "v6e-16", "tpu7x-32"),
    "nvidia_tiny": ("v5p-16", "v6e-8", "tpu7x-16"),
    "nvidia_small": ("v5p-16", "v6e-8", "tpu7x-16"),
    "nvidia_medium": ("v5p-32", "v6e-16", "tpu7x-32"),
}


def tables_in(folder, name):
    return read_table_list(folder / f"{name}.json").with_optimizer("rowwise_adagrad").tables


def memory(folder):
    """The estimate for a device beside the TPU compiler's figure."""
    from tpurec.embeddings.diagnostics.verification import verify

    for name, slices in SLICES.items():
        for topology in slices:
            plan = verify(
                search(tables_in(folder, name), slice_topology(topology), None, BATCH_SIZE)
            )
            error = plan.hbm_bytes / plan.verified_bytes - 1
            print(
                f"{name:<20}{topology:<10}estimated {plan.hbm_bytes / 2**20:9,.0f} MiB, compiled "
                f"{plan.verified_bytes / 2**20:9,.0f}: {error:+.1%}",
                flush=True,
            )


def margins(folder):
    """How many times the plan's estimated step each rule of thumb takes."""
    for name, topology in itertools.product(SLICES, ("v5p-32", "v5e-64")):
        arguments = tables_in(folder, name), slice_topology(topology)
        plan = search(*arguments, None, BATCH_SIZE)
        ratios = (
            f"{rule} {f'{other.step_ms / plan.step_ms:.2f}x' if other else 'does not fit'}"
            for rule, other in rules_of_thumb(*arguments, BATCH_SIZE).items()
        )
        gap = plan.step_ms / plan.lower_bound_ms - 1
        print(f"{name:<20}{plan.topology.name:<8}{gap:6.1%} above the bound; {', '.join(ratios)}")


def speed(folder):
    """Planning time beside that of TorchRec's planner."""
    command = [sys.executable, "-m", "tpurec", "plan", folder / "nvidia_colossal.json", "--json"]
    flags = ["--topology", "v5p-2048", "--batch-size", str(BATCH_SIZE)]
    started = time.perf_counter()
    subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL)
    colossal = time.perf_counter() - started
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024

    import mlperf
    import torch
    from torchrec import EmbeddingBagCollection
    from torchrec.distributed import planner
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

    from tpurec import plan

    listed = mlperf.read_tables(folder / f"{MLPERF}.json")
    model = torch.nn.Sequential(
        EmbeddingBagCollection(mlperf.configs_of(listed), device=torch.device("meta"))
    )
    constraints = mlperf.constraints_of(listed)
    started = time.perf_counter()
    planner.EmbeddingShardingPlanner(
        planner.Topology(64, "cuda", local_world_size=8), BATCH_SIZE // 64, constraints=constraints
    ).plan(model, [EmbeddingBagCollectionSharder()])
    theirs = time.perf_counter() - started
    print(f"TorchRec, MLPerf on 64 devices: {theirs:.1f} s")
    for topology in ("v5p-128", "v5e-64"):
        started = time.perf_counter()
        plan(model, topology, constraints, batch_size=BATCH_SIZE)
        ours = time.perf_counter() - started
        print(f"tpurec, MLPerf on {topology}: {ours:.3f} s, {theirs / ours:.0f}x as fast")
    print(
        f"tpurec plan, colossal on 1,024 chips, whole command: {colossal:.1f} s, {peak_mib:.0f} MiB"
    )


def ranking(folder):
    """How well the time model orders 24 plans of one model on the devices present."""
    import random

    from scipy.stats import spearmanr

    from tpurec.embeddings.diagnostics.timing import step_milliseconds
    from tpurec.embeddings.runtime.mesh import make_mesh, topology_of

    shapes = zip((30, 20, 10, 5, 2, 1, 1, 1), itertools.cycle((200_000, 2000)))
    tables = [
        Table(f"t{n}", rows, 64, (float(factor),), optimizer="rowwise_adagrad")
        for n, (factor, rows) in enumerate(shapes)
    ]
    draw, plans = random.Random(1), []
    for _ in range(24):
        allowed = draw.sample(["row_wise", "table_wise", "column_wise", "data_parallel"], 2)
        constraints = {table.path: Constraint((draw.choice(allowed),)) for table in tables}
        plans.append(search(tables, topology_of(make_mesh()), constraints, 2048))
    predicted, measured = [plan.step_ms for plan in plans], list(map(step_milliseconds, plans))
    best = measured[predicted.index(min(predicted))]
    print(
        f"Calibrated: {plans[0].calibrated}. Spearman {spearmanr(predicted, measured)[0]:.2f} over "
        f"{len(plans)} plans of {min(measured):.1f} to {max(measured):.1f} ms; the one predicted "
        f"fastest took {best:.1f} ms."
    )


def main() -> None:
    parts = {part.__name__: part for part in (memory, margins, speed, ranking)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path, nargs="?", help="with the MLPerf and NVIDIA lists")
    arguments = parser.parse_args()
    parts[arguments.part](arguments.folder)


if __name__ == "__main__":
    main()
