"""The planner's figures. Each part is a subcommand."""

import argparse
import functools
import itertools
import random
import resource
import statistics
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


def _ranked(name, timings):
    from scipy.stats import spearmanr

    from tpurec.planners.estimates import make_problem
    from tpurec.planners.estimates.whole_step import with_whole_step

    predicted, measured = [], [own.whole_ms for own in timings]
    for plan, tower, *_ in timings:
        problem = make_problem(plan.topology, plan.batch_size)
        predicted.append(with_whole_step(plan, tower, problem).whole_step.whole_step_ms)
    error = statistics.median(abs(p / m - 1) for p, m in zip(predicted, measured, strict=True))
    print(
        f"{len(timings)} {name}, of {min(measured):.1f} to {max(measured):.1f} ms. Calibrated: "
        f"{plan.calibrated}. Median error {error:.0%}, Spearman "
        f"{spearmanr(predicted, measured)[0]:.2f}; the one predicted fastest took "
        f"{measured[predicted.index(min(predicted))]:.1f} ms."
    )


def ranking(folder):
    """Predicted and measured whole steps of 24 plans of one model, on the devices present."""
    from tpurec.embeddings.runtime.mesh import make_mesh, topology_of
    from tpurec.step.planning.timing import time_steps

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
    _ranked("plans of one model", time_steps([(plan, [256, 1]) for plan in plans], 6))


def models(folder):
    """The same for the automatic plans of DLRMs and HSTUs, of which calibration times none."""
    import planned_models
    import torch

    import tpurec
    from tpurec.embeddings.diagnostics.calibrate import Timing
    from tpurec.step.planning import list_step
    from tpurec.step.planning.timing import in_turns

    cases = [
        functools.partial(planned_models.dlrm, *sizes)
        for sizes in itertools.product((256, 1024), (16, 64), (False, True), (1, 10))
    ]
    cases += [
        functools.partial(planned_models.hstu, *own)
        for own in itertools.product((4, 16), (64, 256), (64,))
    ]
    counted, steps = [], []
    for case in cases:
        model, batch = case()
        plan = tpurec.plan(model, example_batch=batch, dense_optimizer="sgd")
        tower = list_step(model, batch, plan.topology, dense_optimizer="sgd").tower
        step = tpurec.compile(tpurec.shard(model, plan), torch.optim.SGD(model.parameters()))
        counted.append((plan, tower, 0))
        steps.append(functools.partial(step, *batch))
    _ranked(
        "models", [Timing(*own, ms) for own, ms in zip(counted, in_turns(steps, 2), strict=True)]
    )


def activations(folder):
    """A tower's estimated activations beside XLA's temporaries, and so for the whole step."""
    import jax
    import planned_models
    import torch

    import tpurec
    from tpurec.embeddings.diagnostics.verification import device_bytes
    from tpurec.step.planning.examples import Example
    from tpurec.step.program.cost import gradient_of

    cases = {
        "DLRM": (functools.partial(planned_models.dlrm, width=16, crosses=False), 8192),
        "DLRM-DCNv2": (functools.partial(planned_models.dlrm, width=128, crosses=True), 4096),
        "HSTU": (functools.partial(planned_models.hstu, positions=1024, width=512), 16),
    }
    for name, (case, size) in cases.items():
        model, batch = case(size)
        example = Example(model, batch)
        function, *operands = gradient_of(example.tower, example.host, "cpu")
        theirs = jax.jit(function).lower(*operands).compile().memory_analysis().temp_size_in_bytes
        with tpurec.use_devices(1):
            plan = tpurec.plan(model, batch_size=size, optimizer="adam", example_batch=case(4)[1])
            tpurec.shard(model, plan)
        step = tpurec.compile(model, torch.optim.Adam(model.parameters()))
        ours, whole = (
            plan.whole_step.tower.memory.activations,
            device_bytes(step.lower(*batch).compile()),
        )
        print(
            f"{name:<12}batch {size:<6}activations {ours >> 20:,} MiB, XLA {theirs >> 20:,}: "
            f"{ours / theirs - 1:+.0%}. Whole step {plan.hbm_bytes >> 20:,} MiB, "
            f"XLA {whole >> 20:,}: {plan.hbm_bytes / whole - 1:+.0%}",
            flush=True,
        )


def published(folder):
    """Our estimate of each step whose time on TPUs is published, or that libtpu compiled."""
    import mlperf
    import torch
    from torchrec import EmbeddingBagCollection
    from torchrec.datasets.utils import Batch
    from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRMTrain
    from workload import MLPERF_TOWER, NUM_DENSE

    import tpurec
    from tpurec.planners.spec.report import step_parts

    torch.set_float32_matmul_precision("medium")
    listed = mlperf.read_tables(folder / f"{MLPERF}.json")
    capped = [t | {"num_embeddings": min(t["num_embeddings"], 4_000_000)} for t in listed]
    one_hot = [t | {"pooling_factors": [1]} for t in listed]

    def planned(kind, tables, topology, size, optimizer, dense_optimizer):
        collection = EmbeddingBagCollection(mlperf.configs_of(tables), device=torch.device("meta"))
        model = DLRMTrain(kind(collection, NUM_DENSE, *MLPERF_TOWER[: 2 if kind is DLRM else 4]))
        batch = Batch(torch.randn(8, NUM_DENSE), mlperf.make_features(tables, 8), torch.ones(8))
        options = {"optimizer": optimizer, "dense_optimizer": dense_optimizer}
        return tpurec.plan(model, topology, batch_size=size, example_batch=batch, **options)

    for kind, tables, topology, size, optimizer in (
        (DLRM_DCN, capped, "tpu7x-32", 65_536, "adagrad"),
        (DLRM_DCN, capped, "tpu7x-32", 131_072, "adagrad"),
        (DLRM_DCN, capped, "tpu7x-8", 32_768, "adagrad"),
        (DLRM, one_hot, "v4-256", 55_296, "sgd"),
    ):
        plan = planned(kind, tables, topology, size, optimizer, optimizer)
        parts = ", ".join(f"{name} {ms:.3g}" for name, ms in step_parts(plan).items())
        whole_ms = plan.whole_step.whole_step_ms
        print(f"{kind.__name__:<9}{topology:<9}batch {size:<8,}{whole_ms:.3g} ms: {parts}")
    for topology in ("v5p-32", "v6e-16", "tpu7x-32", "v5e-16", "v4-32"):
        plan = planned(DLRM_DCN, listed, topology, BATCH_SIZE, "rowwise_adagrad", "adagrad")
        engines = {placement.engine for placement in plan.tables}
        print(f"The step of mlperf.py on {topology}: {plan.hbm_bytes / 2**30:.2f} GiB, {engines}")


def main() -> None:
    parts = {
        part.__name__: part
        for part in (memory, margins, speed, ranking, models, activations, published)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path, nargs="?", help="with the MLPerf and NVIDIA lists")
    arguments = parser.parse_args()
    parts[arguments.part](arguments.folder)


if __name__ == "__main__":
    main()
