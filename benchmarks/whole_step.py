"""Times whole training steps of DLRM and of MLPerf's DLRM-DCNv2, with row-wise Adagrad.

Ours is the compiled step. The peers are eager loops. All step the dense layers with Adagrad. The
floor is the tower's matrix products alone, in torch or in XLA, whichever is faster.
"""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path

import jax
import torch
from contenders import CONTENDERS, SETTINGS, Tables, build_all
from torch.utils._python_dispatch import TorchDispatchMode
from torchrec.datasets.utils import Batch
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRMTrain
from turns import milliseconds, print_comparison, print_header, take_turns
from workload import MLPERF_TOWER, NUM_DENSE, Workload

import tpurec

aten = torch.ops.aten


def read_workload(path: Path, most_rows: int, batch_size: int) -> Workload:
    tables = json.loads(path.read_text())["tables"]
    rows = tuple(min(most_rows, table["num_embeddings"]) for table in tables)
    bags = tuple(table.get("pooling_factors", [1])[0] for table in tables)
    return Workload(rows, bags, tables[0]["embedding_dim"], batch_size)


def training_step(tables: Tables, tower: Callable[..., torch.nn.Module]) -> Callable[..., object]:
    model = DLRMTrain(tower(tables.module))
    dense = [p for name, p in model.named_parameters() if "sparse_arch" not in name]
    if isinstance(tables.module, tpurec.EmbeddingBagCollection):
        return tpurec.compile(model, torch.optim.Adagrad(dense, **SETTINGS))
    optimizer = torch.optim.Adagrad(dense, fused=True, **SETTINGS)

    def step(batch: Batch) -> None:
        optimizer.zero_grad()
        model(batch)[0].backward()
        optimizer.step()
        tables.finish()

    return step


class MatrixProducts(TorchDispatchMode):
    """Records those of a step, to run them alone on operands of the same shapes."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: list[list[torch.Tensor]] = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (aten.mm, aten.addmm, aten.bmm):
            self.operands.append([torch.randn(operand.shape) for operand in args[-2:]])
        return operator(*args, **(kwargs or {}))

    def contenders(self) -> dict[str, Callable[..., object]]:
        arrays = jax.tree.map(lambda tensor: jax.numpy.array(tensor.numpy()), self.operands)
        in_xla = jax.jit(lambda pairs: [a @ b for a, b in pairs])
        return {
            "torch": lambda _: [a @ b for a, b in self.operands],
            "XLA": lambda _: jax.block_until_ready(in_xla(arrays)),
        }


def compare(title: str, workload: Workload, tower: Callable[..., torch.nn.Module], steps: int):
    def make_batch(seed: int) -> Batch:
        size = workload.batch_size
        return Batch(
            torch.randn(size, NUM_DENSE), workload.features(seed), torch.randint(2, [size])
        )

    everyone = build_all(workload, "row-wise Adagrad")
    training = {name: training_step(tables, tower) for name, tables in everyone.items()}
    with MatrixProducts() as products:
        training["FBGEMM"](make_batch(0))
    seconds = take_turns(training | products.contenders(), make_batch, steps)
    in_torch, in_xla = seconds.pop("torch"), seconds.pop("XLA")
    print_comparison(title, seconds | {"Floor": min(in_torch, in_xla)})
    gradient = workload.gradient()
    alone = {"tables": functools.partial(everyone["tpurec"].train, gradient)}
    parts = map(milliseconds, (in_torch, in_xla, *take_turns(alone, workload.features, 5).values()))
    return "{}: products take {} in torch and {} in XLA, and our tables {}.".format(title, *parts)


def dlrm(tables: torch.nn.Module) -> DLRM:
    return DLRM(tables, NUM_DENSE, [512, 256, 64, 16], [512, 256, 1])


def dcn(tables: torch.nn.Module) -> DLRM:
    return DLRM_DCN(tables, NUM_DENSE, *MLPERF_TOWER)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with the table lists of Criteo and MLPerf")
    parser.add_argument("--steps", type=int, default=11)
    given = parser.parse_args()
    print_header("Workload", *CONTENDERS, "Floor", "Ratio")
    kaggle = read_workload(given.folder / "criteo_kaggle.json", 1_000_000, 2048)
    notes = [compare("Whole step, DLRM", kaggle, dlrm, 3 * given.steps)]
    mlperf = read_workload(given.folder / "mlperf_dlrm_dcnv2.json", 200_000, 1024)
    notes.append(compare("Whole step, DLRM-DCNv2", mlperf, dcn, given.steps))
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()
