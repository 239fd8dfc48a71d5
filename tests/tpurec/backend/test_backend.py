"""`torch.compile(backend="tpurec")`, against eager PyTorch on TorchRec's own collections."""

import copy
import importlib.util
import re

import jax
import numpy as np
import pytest
import torch
import torchrec
from torch import nn
from towers import assert_trained_alike, dlrm, follow, transformer, two_tower
from twins import assert_close, eager_step, fuse, random_bags, sharded_copy, table, twins

import tpurec
from tpurec.backend import segment
from tpurec.embeddings.runtime.mesh import lower, make_mesh
from tpurec.tensors.conversion import to_numpy


@pytest.fixture(autouse=True)
def fresh_dynamo(quick_xla):
    torch.compiler.reset()


def compiled(model):
    return torch.compile(model, backend="tpurec", fullgraph=True)


@pytest.mark.parametrize("make", [dlrm, transformer, two_tower])
@pytest.mark.slow
def test_a_tower_trains_like_eager_pytorch_and_compiles_for_v5p(make, monkeypatch):
    programs, jit_graph = [], segment.jit_graph
    monkeypatch.setattr(segment, "jit_graph", lambda *own: programs.append(own) or jit_graph(*own))
    stock, draw = make()
    ours = sharded_copy(stock)
    theirs, optimizer = (torch.optim.SGD(m.parameters(), 0.1, 0.5) for m in (stock, ours))
    model, counts = compiled(ours), []

    def step(*batch):
        # Spares most models Dynamo's second compilation, when it sees the number of ids vary.
        features = getattr(batch[0], "sparse_features", batch[0])
        torch._dynamo.maybe_mark_dynamic(features.values(), 0)
        result = eager_step(model, optimizer, *batch)
        counts.append(len(programs))
        return result

    follow(step, stock, theirs, draw, steps=4)
    assert_trained_alike(ours, stock)
    assert 2 <= counts[1] == counts[-1] <= 8

    compiles = importlib.util.find_spec("libtpu") is not None
    mesh, texts = make_mesh(tpurec.describe_tpu("v5p-8", lower_only=not compiles)), []
    for graph, examples, precision, _ in programs[: counts[0]]:
        shapes = [to_numpy(torch.zeros_like(x, device="cpu")) for x in examples]
        seed = jax.ShapeDtypeStruct((2,), np.uint32)
        lowered = lower(jit_graph(graph, examples, precision, mesh), mesh, shapes, seed)
        if compiles:
            lowered.compile()
        texts.append(lowered.as_text())
    assert set(re.findall(r"dot_general.*precision = \[(\w+)", "".join(texts))) == {"HIGHEST"}


class Twice(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, first, second):
        return (self.tables(first).values() - self.tables(second).values() - 1).square().sum()


def test_a_fused_table_is_stepped_once_and_each_model_has_its_own():
    pairs = [twins(is_weighted=True) for _ in range(2)]
    for stock, ours in pairs:
        fuse(torch.optim.Adagrad, stock, ours, lr=0.1)
        batches = [random_bags(weighted=True) for _ in range(3)]
        gradients = []
        for tables, model in ((stock, Twice(stock)), (ours, compiled(Twice(ours)))):
            first, second, third = copy.deepcopy(batches)
            first.weights().requires_grad_()
            torch.autograd.grad(model(first, second), first.weights())  # which updates nothing
            (model(first, second) + tables(third).values().sum()).backward()
            gradients.append(first.weights().grad)
        assert_close(*gradients)
    for stock, ours in pairs:
        assert_trained_alike(ours, stock)


def test_a_fused_table_with_a_hook_gets_the_gradients_of_both_its_lookups():
    stock, ours = twins(is_weighted=True)
    fuse(torch.optim.SGD, stock, ours, lr=0.1)
    batches = [random_bags(weighted=True) for _ in range(2)]
    for tables, model in ((stock, Twice(stock)), (ours, compiled(Twice(ours)))):
        tables.embedding_bags["t"].weight.register_hook(lambda gradient: 2 * gradient)
        model(*batches).backward()
    assert_trained_alike(ours, stock)


def test_tables_train_under_inductor_too(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    stock, ours = twins()
    fuse(torch.optim.SGD, stock, ours, lr=0.1)
    features, gradient = random_bags(), torch.randn(5, 4)
    for tables in (stock, torch.compile(ours, fullgraph=True)):
        tables(features).values().backward(gradient)
    assert_trained_alike(ours, stock)


def test_a_model_on_the_device_stays_there(emulated_tpu):
    stock = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    ours, x = copy.deepcopy(stock).to("tpu"), torch.randn(6, 3)
    result, expected = compiled(ours)(x.to("tpu")), stock(x)
    assert result.device.type == "tpu"
    for output in (result, expected):
        output[0].sum().backward()
    assert_close(result.cpu(), expected)
    assert_close(ours[0].weight.grad.cpu(), stock[0].weight.grad)
    assert_trained_alike(ours.cpu(), stock)


def test_bad_ids_and_missing_lowerings_are_named():
    _, ours = twins()
    with pytest.raises(IndexError, match="Feature 'f' has id"):
        compiled(ours)(random_bags(rows=1000))
    with pytest.raises(RuntimeError, match=r"no lowering for aten.special_airy_ai.*test_backend"):
        compiled(lambda x: torch.special.airy_ai(x))(torch.ones(2))


class HashesItsIds(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torchrec.EmbeddingBagCollection([table("a", 50, features="f")])
        self.second = torchrec.EmbeddingBagCollection([table("b", 37, features="f")])

    def forward(self, raw, lengths):
        def pooled(tables, ids):
            return tables(
                torchrec.KeyedJaggedTensor(["f"], ids, lengths=lengths, stride=8)
            ).values()

        x = pooled(self.first, raw % 50)
        return (x * pooled(self.second, (raw * 31 + x.argmax()) % 37)).sum()


@pytest.mark.slow
def test_inductor_may_reuse_the_memory_of_ids_before_backward(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    stock = HashesItsIds()
    ours = tpurec.shard(copy.deepcopy(stock))
    fuse(torch.optim.SGD, stock, ours, lr=0.1)
    batch = torch.randint(10**6, (32,)), torch.full((8,), 4)
    stock(*batch).backward()
    torch.compile(ours)(*batch).backward()
    assert_trained_alike(ours, stock)
