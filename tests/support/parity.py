"""One case of tables, plan, batches and optimizers, compared with unsharded TorchRec."""

import copy
import math
import os
from dataclasses import dataclass, replace
from unittest import mock

import torch
import torchrec
from oracles import OnTouchedRows
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import DataType, EmbeddingBagConfig, KeyedJaggedTensor, optim
from twins import assert_close

import tpurec
from tpurec.planners.spec.placements import Placement, Shard, cut_columns
from tpurec.planners.spec.tables import Table
from tpurec.planners.spec.topologies import Topology

# A large eps keeps Adagrad and Adam from magnifying the rounding of gradients near zero.
ADAPTIVE = {"lr": 0.05, "eps": 1e-3}
ORDINARY = [
    (torch.optim.SGD, {"lr": 0.05}),
    (torch.optim.SGD, {"lr": 0.05, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    (torch.optim.SGD, {"lr": 0.05, "momentum": 0.5, "nesterov": True, "maximize": True}),
    (torch.optim.Adagrad, ADAPTIVE | {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
    (torch.optim.Adam, ADAPTIVE | {"weight_decay": 0.1}),
    (torch.optim.AdamW, ADAPTIVE | {"betas": (0.8, 0.9)}),
    (optim.RowWiseAdagrad, ADAPTIVE),
    (torch.optim.RMSprop, ADAPTIVE | {"alpha": 0.5, "weight_decay": 0.1}),
    (torch.optim.RMSprop, ADAPTIVE | {"alpha": 0.5, "momentum": 0.5}),
]
FUSED = [
    *ORDINARY,
    (optim.RowWiseAdagrad, ADAPTIVE | {"weight_decay": 0.1, "max_gradient": 0.5}),
    (optim.SGD, {"lr": 0.05, "max_gradient": 0.5}),
    (optim.Adagrad, ADAPTIVE | {"weight_decay": 0.1}),
    (optim.Adam, ADAPTIVE | {"weight_decay": 0.1}),
    (optim.PartialRowWiseAdam, ADAPTIVE | {"weight_decay": 0.1}),
    (optim.LAMB, ADAPTIVE | {"weight_decay": 0.1}),
    (optim.PartialRowWiseLAMB, ADAPTIVE | {"weight_decay": 0.1}),
]
FEATURES = ["a", "b", "c"]


@dataclass
class Case:
    devices: int
    configs: list
    placements: list
    optimizers: list  # for each table: ("fused" | "ordinary" | "frozen", class, options)
    weighted: bool = False
    kernels: str = "auto"
    batch_size: int = 5
    longest: int = 3
    lookups: int = 1
    seed: int = 0
    sparsecores: int = 0
    out_of_range: str = "raise"
    exchange: str = "auto"


def placement(config, sharding, shard_width, device_ranges, engine="tensorcore"):
    cuts = cut_columns(config.embedding_dim, shard_width)
    shards = tuple(Shard(cut, own) for cut, own in zip(cuts, device_ranges, strict=False))
    return Placement(
        Table(config.name, config.num_embeddings, config.embedding_dim), sharding, shards, engine
    )


class Model(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables
        self.gain = torch.nn.Parameter(torch.tensor(0.7))

    def forward(self, batches):
        outputs = []
        for features in batches:
            result = self.tables(features)
            parts = result if isinstance(result, dict) else {"all": result}
            outputs += [part.values() for part in parts.values()]
        return sum((self.gain * values + 0.3).tanh().sum() for values in outputs) / 4, outputs


def draw_features(case):
    limits = [
        min((c.num_embeddings for c in case.configs if feature in c.feature_names), default=5)
        for feature in FEATURES
    ]
    lengths = torch.randint(case.longest + 1, (len(FEATURES), case.batch_size))
    ids = torch.cat(
        [torch.randint(n, (int(own.sum()),)) for n, own in zip(limits, lengths, strict=True)]
    )
    weights = torch.randn(len(ids)) if case.weighted else None
    return KeyedJaggedTensor(FEATURES, ids, weights, lengths.ravel())


def with_ids_out_of_range(case, features):
    """A batch that the case's rule for such ids makes the same as `features`."""
    ids, weights, lengths = features.values(), features.weights_or_none(), features.lengths()
    period = math.lcm(*(config.num_embeddings for config in case.configs))
    if case.out_of_range == "wrap":
        ids = ids + period * torch.randint(-(2**20), 2**20, ids.shape)
    elif case.out_of_range == "skip":
        extra = torch.randint(2, lengths.shape)
        bag_of_id = torch.cat([torch.repeat_interleave(own) for own in (extra, lengths)])
        order, lengths = bag_of_id.argsort(stable=True), lengths + extra
        bad = torch.tensor([-1, period, 2**40])[torch.randint(3, (int(extra.sum()),))]
        ids = torch.cat([bad, ids])[order]
        weights = torch.cat([torch.ones(len(bad)), weights])[order] if case.weighted else None
    return KeyedJaggedTensor(FEATURES, ids, weights, lengths)


@torch.no_grad()
def adopt_rounding(ours, stock, check):
    """Half-precision rows are rounded at random, to a neighbour of the float32 oracle's."""
    for own, theirs in zip(ours.tables.parameters(), stock.tables.parameters(), strict=True):
        if own.dtype != torch.float32:
            if check:
                gap = torch.finfo(own.dtype).eps
                torch.testing.assert_close(own.float(), theirs, rtol=gap, atol=2e-5)
            theirs.copy_(own.float())


def attach_optimizers(case, model, is_stock):
    """The ordinary optimizers as one, and the oracle's stand-ins for the fused ones."""
    plain, oracles = [torch.optim.SGD([model.gain], lr=0.001)], {}
    for index, (weight, (mode, kind, options)) in enumerate(
        zip(model.tables.parameters(), case.optimizers, strict=True)
    ):
        if mode == "frozen":
            weight.requires_grad_(False)
        elif mode == "ordinary":
            plain.append(kind([weight], **options))
        elif is_stock:
            oracles[index] = OnTouchedRows(weight, kind, options)
        else:
            _apply_optimizer_in_backward(kind, [weight], options)
    keyed = [
        optim.KeyedOptimizerWrapper(
            {str(n): one.param_groups[0]["params"][0]}, lambda _, one=one: one
        )
        for n, one in enumerate(plain)
    ]
    return optim.CombinedOptimizer(keyed), oracles


def check(case, compiled):
    torch.manual_seed(case.seed)

    def build(configs):
        if isinstance(configs[0], EmbeddingBagConfig):
            return Model(torchrec.EmbeddingBagCollection(configs, case.weighted))
        return Model(torchrec.EmbeddingCollection(configs))

    stock = build([replace(config, data_type=DataType.FP32) for config in case.configs])
    ours = build(copy.deepcopy(case.configs))
    ours.load_state_dict(stock.state_dict())
    plan = tpurec.Plan(
        Topology("test", case.devices, 2**30, sparsecores=case.sparsecores), tuple(case.placements)
    )
    with tpurec.use_devices(case.devices):
        ours = tpurec.shard(ours, plan, out_of_range=case.out_of_range)
    adopt_rounding(ours, stock, check=False)
    stock_optimizer, oracles = attach_optimizers(case, stock, is_stock=True)
    our_optimizer, _ = attach_optimizers(case, ours, is_stock=False)
    step = tpurec.compile(ours, our_optimizer)

    for _ in range(3):
        batches = [draw_features(case) for _ in range(case.lookups)]
        given = [with_ids_out_of_range(case, features) for features in batches]
        with mock.patch.dict(
            os.environ, TPUREC_KERNELS=case.kernels, TPUREC_EXCHANGE=case.exchange
        ):
            result = step(given) if compiled else ours(given)
            if not compiled:
                result[0].backward()
                our_optimizer.step()
                our_optimizer.zero_grad()
        expected = stock(batches)
        expected[0].backward()
        stock_optimizer.step()
        stock_optimizer.zero_grad()
        for index, oracle in oracles.items():
            features = case.configs[index].feature_names
            oracle.step(torch.cat([batch[f].values() for batch in batches for f in features]))
        assert_close(result[1], expected[1], atol=2e-5)
        adopt_rounding(ours, stock, check=True)
    weights = {name: value.float() for name, value in ours.state_dict().items()}
    assert_close(weights, dict(stock.state_dict()), atol=2e-5)
    return ours.tables
