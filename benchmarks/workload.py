"""The workload that the benchmarks share, and one training step of each contender."""

import argparse
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad

import tpurec

Step = Callable[[KeyedJaggedTensor, torch.Tensor], None]

OPTIMIZERS = {"sgd": torch.optim.SGD, "rowwise_adagrad": RowWiseAdagrad}
LEARNING_RATE = 0.01


def argument_parser(description: str) -> argparse.ArgumentParser:
    warnings.simplefilter("ignore", DeprecationWarning)
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tables", type=int, default=8)
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=2048)
    parser.add_argument("--ids-per-bag", type=int, default=20)
    parser.add_argument("--zipf", type=float, default=1.05)
    parser.add_argument("--steps", type=int, default=30)
    return parser


def configs(size: argparse.Namespace) -> list[EmbeddingBagConfig]:
    return [
        EmbeddingBagConfig(size.rows, size.width, name=f"t{index}", feature_names=[f"f{index}"])
        for index in range(size.tables)
    ]


def make_batch(size: argparse.Namespace, seed: int) -> KeyedJaggedTensor:
    """Zipf over each table's rows, with the popular ones scattered as hashing would leave them."""
    popularity = np.arange(1, size.rows + 1) ** -size.zipf
    bags = size.tables * size.batch_size
    ranks = np.random.default_rng(seed).choice(
        size.rows, bags * size.ids_per_bag, p=popularity / popularity.sum()
    )
    ids = np.random.default_rng(0).permutation(size.rows)[ranks]
    return KeyedJaggedTensor(
        [f"f{index}" for index in range(size.tables)],
        torch.from_numpy(ids),
        lengths=torch.full((bags,), size.ids_per_bag, dtype=torch.int32),
    )


def make_gradient(size: argparse.Namespace) -> torch.Tensor:
    return torch.randn(size.batch_size, size.tables * size.width) / size.batch_size


def tpurec_step(size: argparse.Namespace, optimizer: str) -> Step:
    with tpurec.use_devices(1):
        tables = tpurec.EmbeddingBagCollection(configs(size))
    _apply_optimizer_in_backward(OPTIMIZERS[optimizer], tables.parameters(), {"lr": LEARNING_RATE})
    # backward() returns only once the weights are written.
    return lambda features, gradient: tables(features).values().backward(gradient)


def fbgemm_step(size: argparse.Namespace, optimizer: str) -> Step:
    tables = FusedEmbeddingBagCollection(
        configs(size), OPTIMIZERS[optimizer], {"lr": LEARNING_RATE}
    )
    return lambda features, gradient: tables(features).values().backward(gradient)


def sparse_bag_step(size: argparse.Namespace, optimizer: str) -> Step:
    """TorchRec's RowWiseAdagrad refuses sparse gradients, so its formula is applied by hand."""
    bags = [
        torch.nn.EmbeddingBag(
            size.rows, size.width, mode="sum", sparse=True, include_last_offset=True
        )
        for _ in range(size.tables)
    ]
    sgd = torch.optim.SGD([bag.weight for bag in bags], lr=LEARNING_RATE)
    sums = torch.zeros(size.tables, size.rows)

    @torch.no_grad()
    def rowwise_adagrad() -> None:
        for bag, squares in zip(bags, sums, strict=True):
            gradient = bag.weight.grad.coalesce()
            rows, values = gradient.indices()[0], gradient.values()
            squares[rows] += values.square().mean(1)
            scaled = values / (squares[rows, None].sqrt() + 1e-10)
            bag.weight.index_add_(0, rows, scaled, alpha=-LEARNING_RATE)

    def step(features: KeyedJaggedTensor, gradient: torch.Tensor) -> None:
        pairs = zip(bags, features.to_dict().values(), strict=True)
        torch.cat([bag(ids.values(), ids.offsets().long()) for bag, ids in pairs], 1).backward(
            gradient
        )
        (sgd.step if optimizer == "sgd" else rowwise_adagrad)()
        sgd.zero_grad()

    return step
