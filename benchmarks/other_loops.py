"""Times the tables in other training loops than the fused one, taking turns with TorchRec.

The peer has sparse bags, or for Adam dense ones and torch's fused optimizer. For a fused loop, it
is FBGEMM if that is faster.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import torch
from contenders import SETTINGS, SparseRowWiseAdagrad
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection
from torchrec.distributed.planner import ParameterConstraints
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad
from turns import milliseconds, print_header, print_row, take_turns
from two_devices import Product
from workload import Workload

import tpurec

WORKLOAD = Workload(rows=(200_000,) * 4, bags=(10,) * 4, width=64)
STEPS = 11
MODES = {"Eager": (1, False), "Compiled": (1, True), "Compiled on two devices": (2, True)}


class Loop(NamedTuple):
    """`sharding` is that on two devices. Position weights always have an ordinary optimizer."""

    optimizer: type = torch.optim.Adagrad
    is_fused: bool = False
    max_grad_norm: float | None = None
    accumulate: int = 1
    has_position_weights: bool = False
    sharding: str = "row_wise"


LOOPS = {
    "Adagrad": Loop(),
    "Adagrad, clipped by norm": Loop(max_grad_norm=1.0),
    "Adagrad, over 4 batches": Loop(accumulate=4),
    "Adam": Loop(torch.optim.Adam),
    "Fused Adagrad, position weights": Loop(is_fused=True, has_position_weights=True),
    "Fused row-wise Adagrad": Loop(RowWiseAdagrad, True, sharding="column_wise"),
}


def build(loop: Loop, tables: Any = None) -> torch.nn.Module:
    tables = tables or EmbeddingBagCollection(WORKLOAD.configs(), loop.has_position_weights)
    if loop.has_position_weights:
        lengths = dict(zip(WORKLOAD.keys, WORKLOAD.bags, strict=True))
        positions = PositionWeightedModuleCollection(lengths)
        tables = FeatureProcessedEmbeddingBagCollection(tables, positions)
    return Product(tables, WORKLOAD.gradient())


def eager(loop: Loop, model: torch.nn.Module, optimizer: Any, clip: Any = None) -> Any:
    def step(batches: list[object]) -> None:
        for features in batches:
            model(features).backward()
        if loop.max_grad_norm:
            clip(list(model.parameters()), loop.max_grad_norm)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return step


def clip_sparse(weights: list[torch.Tensor], limit: float) -> None:
    """Torch's own refuses sparse gradients."""
    for weight in weights:
        weight.grad = weight.grad.coalesce()
    norm = torch.nn.utils.get_total_norm([weight.grad.values() for weight in weights])
    for weight in weights:
        weight.grad.values().mul_((limit / norm).clamp(max=1))


def fbgemm(loop: Loop) -> Callable[..., object]:
    given = WORKLOAD.configs(), loop.optimizer, {**SETTINGS}, loop.has_position_weights
    model = build(loop, FusedEmbeddingBagCollection(*given))
    positions = [own for own in model.parameters() if own.dim() == 1]
    return eager(loop, model, loop.optimizer(positions, **SETTINGS) if positions else None)


def bags(loop: Loop) -> Callable[..., object]:
    model, is_dense = build(loop), loop.optimizer is torch.optim.Adam
    for module in model.modules():
        if isinstance(module, torch.nn.EmbeddingBag):
            module.sparse = not is_dense
    kind = SparseRowWiseAdagrad if loop.optimizer is RowWiseAdagrad else loop.optimizer
    optimizer = kind(model.parameters(), **SETTINGS, **{"fused": True} if is_dense else {})
    return eager(loop, model, optimizer, clip_sparse)


def ours(loop: Loop, devices: int, compiled: bool) -> Callable[..., object]:
    model = build(loop)
    sharding = ParameterConstraints([loop.sharding if devices > 1 else "table_wise"])
    with tpurec.use_devices(devices):
        constraints = {placement.table.path: sharding for placement in tpurec.plan(model).tables}
        plan = tpurec.plan(model, constraints=constraints, batch_size=WORKLOAD.batch_size)
        tpurec.shard(model, plan)
    fused = [own for own in model.parameters() if loop.is_fused and own.dim() == 2]
    _apply_optimizer_in_backward(loop.optimizer, fused, SETTINGS)
    others = [own for own in model.parameters() if not loop.is_fused or own.dim() < 2]
    optimizer = loop.optimizer(others, **SETTINGS) if others else None
    if not compiled:
        return eager(loop, model, optimizer, torch.nn.utils.clip_grad_norm_)
    options = {"max_grad_norm": loop.max_grad_norm, "accumulate": loop.accumulate}
    step = tpurec.compile(model, optimizer, **options)
    return lambda batches: list(map(step, batches))


def compare(title: str, loop: Loop) -> None:
    def make_batches(seed: int) -> list[object]:
        return [WORKLOAD.features(seed * loop.accumulate + n) for n in range(loop.accumulate)]

    training = {name: ours(loop, *mode) for name, mode in MODES.items()} | {"bags": bags(loop)}
    if loop.is_fused:
        training["FBGEMM"] = fbgemm(loop)
    seconds = take_turns(training, make_batches, STEPS)
    own = [seconds.pop(name) for name in MODES]
    peer = min(seconds.values())
    print_row(title, milliseconds(peer), *(f"{peer / one:.1f}x" for one in own))


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    print_header("Loop", "TorchRec", *MODES)
    for title, loop in LOOPS.items():
        compare(title, loop)


if __name__ == "__main__":
    main()
