"""Times DLRM-DCNv2's first training step, against torch.compile with Inductor.

Each contender runs twice, in a new process. Cold, every cache is empty: XLA's, Numba's and
Inductor's. Warm, it has what the cold run left. The clock runs from the call to compile until the
weights are written; imports and building the model are left out.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time

CONTENDERS = ("tpurec.compile", "Inductor")


def build(contender: str, size: argparse.Namespace):
    """A function that takes MLPerf's model, with smaller tables, through its first step."""
    import torch
    import torchrec
    from torchrec.datasets.utils import Batch
    from torchrec.models.dlrm import DLRM_DCN, DLRMTrain
    from workload import MLPERF_BAGS, MLPERF_TOWER, NUM_DENSE, Workload

    import tpurec

    workload = Workload((size.rows,) * len(MLPERF_BAGS), MLPERF_BAGS, 128, size.batch_size, zipf=0)
    library = torchrec if contender == "Inductor" else tpurec
    torch.manual_seed(0)
    tables = library.EmbeddingBagCollection(workload.configs())
    model = DLRMTrain(DLRM_DCN(tables, NUM_DENSE, *MLPERF_TOWER))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.004)
    dense, labels = torch.randn(size.batch_size, NUM_DENSE), torch.randint(2, (size.batch_size,))
    drawn = workload.features(0)
    lengths = drawn.lengths().long()  # Inductor fails on int32
    features = torchrec.KeyedJaggedTensor.from_lengths_sync(drawn.keys(), drawn.values(), lengths)
    batch = Batch(dense, features, labels)

    def with_tpurec() -> float:
        return tpurec.compile(model, optimizer)(batch)[0].item()

    def with_inductor() -> float:
        loss, _ = torch.compile(model)(batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    return with_inductor if contender == "Inductor" else with_tpurec


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure(contender: str, size: argparse.Namespace) -> None:
    first_step = build(contender, size)
    started, cpu_started = time.perf_counter(), cpu_seconds()
    loss = first_step()
    print(json.dumps([time.perf_counter() - started, cpu_seconds() - cpu_started, loss]))


def run(contender: str, caches: str) -> list[float]:
    environment = {name: value for name, value in os.environ.items() if "_CACHE" not in name}
    for name in ("XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"):
        environment[name] = caches  # Inductor keeps its compiled headers in TMPDIR
    command = [sys.executable, *sys.argv, "--measure", contender]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4000)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--measure", choices=CONTENDERS, help=argparse.SUPPRESS)
    size = parser.parse_args()
    if size.measure:
        return measure(size.measure, size)
    with tempfile.TemporaryDirectory() as caches:
        for state in ("cold", "warm"):
            print(state)
            results = [run(contender, caches) for contender in CONTENDERS]
            for contender, (seconds, cpu, loss) in zip(CONTENDERS, results, strict=True):
                print(f"  {contender:<16}{seconds:6.1f} s {cpu:6.1f} CPU s   loss {loss:.5f}")
            print(
                f"  tpurec takes {results[0][0] / results[1][0]:.2f}x Inductor's time", flush=True
            )


if __name__ == "__main__":
    main()
