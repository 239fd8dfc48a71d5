"""tpurec's tables and TorchRec's two fastest kinds, each with its optimizer."""

import ctypes
import logging
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad
from workload import Workload

import tpurec

OPTIMIZERS = {
    "SGD": torch.optim.SGD,
    "Adagrad": torch.optim.Adagrad,
    "row-wise Adagrad": RowWiseAdagrad,
}
SETTINGS = {"lr": 0.01}

warnings.filterwarnings("ignore", module="torch|fbgemm")
logging.disable(logging.WARNING)

# Left alone, glibc returns one contender's freed memory in the next one's turn, and at its cost.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, 2**29)
ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**25)


class Tables(NamedTuple):
    """The weights are written once `backward()` and then `finish()` have returned."""

    module: Any
    finish: Callable[[], None] = lambda: None

    def train(self, gradient: torch.Tensor, features: torchrec.KeyedJaggedTensor) -> None:
        self.module(features).values().backward(gradient)
        self.finish()

    @torch.no_grad()
    def look_up(self, features: torchrec.KeyedJaggedTensor) -> None:
        self.module(features).values()


def ours(workload: Workload, optimizer: str) -> Tables:
    with tpurec.use_devices(1):
        tables = tpurec.EmbeddingBagCollection(workload.configs())
    _apply_optimizer_in_backward(OPTIMIZERS[optimizer], tables.parameters(), SETTINGS)
    return Tables(tables)


def fbgemm(workload: Workload, optimizer: str) -> Tables:
    return Tables(
        FusedEmbeddingBagCollection(workload.configs(), OPTIMIZERS[optimizer], {**SETTINGS})
    )


def sparse_bags(workload: Workload, optimizer: str) -> Tables:
    tables = torchrec.EmbeddingBagCollection(workload.configs())
    for bag in tables.embedding_bags.values():
        bag.sparse = True
    kind = SparseRowWiseAdagrad if optimizer == "row-wise Adagrad" else OPTIMIZERS[optimizer]
    ordinary = kind(tables.parameters(), **SETTINGS)

    def finish() -> None:
        ordinary.step()
        ordinary.zero_grad()

    return Tables(tables, finish)


class SparseRowWiseAdagrad(RowWiseAdagrad):
    """TorchRec's own refuses sparse gradients."""

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for weight in group["params"]:
            gradient, squares = weight.grad.coalesce(), self.state[weight]["sum"]
            rows, values = gradient.indices()[0], gradient.values()
            squares[rows] += values.square().mean(1, keepdim=True)
            scaled = values / (squares[rows].sqrt() + group["eps"])
            weight.index_add_(0, rows, scaled, alpha=-group["lr"])


CONTENDERS = {"tpurec": ours, "FBGEMM": fbgemm, "Sparse bags": sparse_bags}


def build_all(workload: Workload, optimizer: str) -> dict[str, Tables]:
    return {name: build(workload, optimizer) for name, build in CONTENDERS.items()}
