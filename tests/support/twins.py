"""Builds a TorchRec module and its sharded twin, and compares them."""

import copy

import torch
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.utils._pytree import tree_leaves, tree_map
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed.planner.types import ParameterConstraints
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRMTrain

import tpurec


def table(name="t", rows=8, width=4, features=("f",), config=EmbeddingBagConfig, **options):
    return config(rows, width, name=name, feature_names=list(features), **options)


def numbered(weight):
    """An `init_fn` that fills row i with i."""
    with torch.no_grad():
        weight.copy_(torch.arange(len(weight))[:, None].expand(weight.shape))


def plan_as(tables, sharding, **options):
    """A plan with one sharding for all tables, or with a list of them in the tables' order."""
    names = [placement.table.path for placement in tpurec.plan(tables).tables]
    shardings = [sharding] * len(names) if isinstance(sharding, str) else sharding
    constraints = {
        name: ParameterConstraints(sharding_types=[own], **options)
        for name, own in zip(names, shardings, strict=False)
    }
    return tpurec.plan(tables, constraints=constraints)


def sharded_copy(stock, sharding="row_wise", **options):
    return tpurec.shard(copy.deepcopy(stock), plan_as(stock, sharding), **options)


def twins(configs=None, sharding="row_wise", **options):
    stock = torchrec.EmbeddingBagCollection(configs or [table()], **options)
    return stock, sharded_copy(stock, sharding)


def fuse(optimizer_class, *modules, **options):
    for module in modules:
        _apply_optimizer_in_backward(optimizer_class, module.parameters(), options)


def bags(weights=None, **by_feature):
    all_bags = [bag for own in by_feature.values() for bag in own]
    return KeyedJaggedTensor(
        list(by_feature),
        torch.tensor([id for bag in all_bags for id in bag], dtype=torch.int64),
        weights=weights,
        lengths=torch.tensor([len(bag) for bag in all_bags], dtype=torch.int32),
    )


def random_bags(features=("f",), size=5, rows=8, longest=3, weighted=False):
    lengths = torch.randint(longest + 1, (len(features) * size,))
    count = int(lengths.sum())
    weights = torch.rand(count) + 0.5 if weighted else None
    return KeyedJaggedTensor(list(features), torch.randint(rows, (count,)), weights, lengths)


def joined_bags(shares):
    """The samples of all `shares`, in order. TorchRec's own `concat` takes equal sizes only."""
    keys = shares[0].keys()
    parts = [share[key] for key in keys for share in shares]
    values, lengths = (
        torch.cat([getattr(x, name)() for x in parts]) for name in ("values", "lengths")
    )
    is_weighted = shares[0].weights_or_none() is not None
    weights = torch.cat([part.weights() for part in parts]) if is_weighted else None
    return KeyedJaggedTensor(keys, values, weights, lengths)


def loss_of(module, features):
    return (module(features).values() - 1).square().sum()


def first_buffers(collection, features):
    """What the packer makes of `features` for the collection's first stack."""
    batch = collection.read_batch(features)[0]
    return collection.store.layout().router(collection.query).pack(batch).buffers[0]


def weight_of(collection, name="t"):
    return collection.embedding_bags[name].weight


def assert_close(ours, theirs, atol=2e-6):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=atol)


def assert_close_on_tpu(ours, theirs):
    assert {x.device.type for x in tree_leaves(ours)} == {"tpu"}
    torch.testing.assert_close(tree_map(torch.Tensor.cpu, ours), theirs, rtol=1e-3, atol=1e-5)


def assert_same_weights(ours, stock, atol=2e-6):
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_close(ours.state_dict(), stock.state_dict(), atol)


DLRM_FEATURES = ("a", "b", "c")


def dlrm(cross=False, rows=(11, 40, 23), width=8, collection=torchrec.EmbeddingBagCollection):
    configs = [table(f"t_{f}", n, width, [f]) for f, n in zip(DLRM_FEATURES, rows, strict=True)]
    layers = (collection(configs), 5, [16, width], [16, 1])
    return DLRMTrain(DLRM_DCN(*layers, 2, 4) if cross else DLRM(*layers))


def tables_of(model):
    return model.model.sparse_arch.embedding_bag_collection


def dlrm_batch(size=7):
    return Batch(
        torch.randn(size, 5), random_bags(DLRM_FEATURES, size, 11), torch.randint(2, (size,))
    )


def eager_step(model, optimizer, *args):
    optimizer.zero_grad()
    result = model(*args)
    (result if isinstance(result, torch.Tensor) else result[0]).backward()
    optimizer.step()
    return result
