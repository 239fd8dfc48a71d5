"""Models on the "tpu" device train as TorchRec's do on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchrec
from torch import nn
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad
from twins import (
    assert_close_on_tpu,
    bags,
    dlrm,
    dlrm_batch,
    eager_step,
    fuse,
    random_bags,
    sharded_copy,
    table,
    tables_of,
    weight_of,
)

import tpurec
from tpurec.tensors.memory import array_of

pytestmark = pytest.mark.usefixtures("emulated_tpu")


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = torchrec.EmbeddingCollection([table(config=torchrec.EmbeddingConfig)])
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)

    def forward(self, features):
        history = self.tables(features)["f"]
        x = torch.ops.fbgemm.jagged_to_padded_dense(history.values(), [history.offsets()], [3])
        is_padding = torch.arange(3, device=self.tables.device) >= history.lengths()[:, None]
        return self.layer(x, src_key_padding_mask=is_padding)[:, 0, 0].square().mean()


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        names = ("user", "item")
        self.tables = torchrec.EmbeddingBagCollection([table(n, features=[n]) for n in names])
        self.towers = nn.ModuleDict({name: nn.Linear(4, 4) for name in names})

    def forward(self, features):
        pooled = self.tables(features)
        users, items = (F.normalize(tower(pooled[name])) for name, tower in self.towers.items())
        return F.cross_entropy(users @ items.T / 0.2, torch.arange(len(users), device=users.device))


def fused_dlrm():
    stock = dlrm()
    ours = sharded_copy(stock)
    fuse(RowWiseAdagrad, tables_of(stock), tables_of(ours), lr=0.1)
    return stock, ours


def with_twin(stock):
    return stock, sharded_copy(stock)


def histories():
    return bags(
        f=[torch.randint(8, (n,)).tolist() for n in torch.tensor([1, 3, 2, 2])[torch.randperm(4)]]
    )


CASES = {
    "dlrm": (fused_dlrm, lambda: dlrm_batch(8), torch.optim.Adagrad),
    "transformer": (lambda: with_twin(Transformer()), histories, torch.optim.SGD),
    "two towers": (
        lambda: with_twin(TwoTowers()),
        lambda: random_bags(("user", "item"), 5),
        torch.optim.Adam,
    ),
}


def loss_in(result):
    return result if isinstance(result, torch.Tensor) else result[0]


def in_turns(model, optimizer):
    """Eager steps between compiled ones, which consume the arrays that they are lent."""
    compiled, calls = tpurec.compile(model, optimizer), iter([True, False, True, True])
    return lambda batch: compiled(batch) if next(calls) else eager_step(model, optimizer, batch)


def by_torch_compile(model, optimizer):
    return eagerly(torch.compile(model, backend="tpurec", fullgraph=True), optimizer)


def eagerly(model, optimizer):
    return lambda batch: eager_step(model, optimizer, batch)


@pytest.mark.parametrize(
    ("case", "make_step"),
    [
        *((case, eagerly) for case in CASES),
        ("transformer", in_turns),
        ("two towers", by_torch_compile),
    ],
)
@pytest.mark.slow
def test_loss_and_weights_match_torchrec(case, make_step):
    make_models, make_batch, optimizer_class = CASES[case]
    stock, ours = make_models()
    ours.to("tpu")
    stock_optimizer, optimizer = (optimizer_class(m.parameters(), lr=0.05) for m in (stock, ours))
    step = make_step(ours, optimizer)
    for _ in range(4):
        batch = make_batch()
        held, expected = (list(m.parameters())[-1].detach().clone() for m in (ours, stock))
        loss = loss_in(eager_step(stock, stock_optimizer, batch))
        assert_close_on_tpu(loss_in(step(batch.to("tpu"))), loss)
        assert_close_on_tpu(held, expected)
    assert_close_on_tpu(ours.state_dict(), stock.state_dict())


def test_a_step_with_new_numbers_compiles_nothing(compilations):
    layer, x = nn.Linear(4, 1).to("tpu"), torch.randn(1, 4).to("tpu")
    optimizer = torch.optim.Adam(layer.parameters())
    for step in range(4):
        compilations.clear()
        optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
        eager_step(layer, optimizer, x)
    assert not compilations


def test_a_collection_stays_sharded_and_its_result_on_the_devices():
    tables = tpurec.EmbeddingBagCollection([table()], device="tpu")
    stock = tpurec.unshard(tables).cpu()
    features = random_bags(size=4)
    result = tables(features.to("tpu")).values()
    assert_close_on_tpu(result, stock(features).values())
    assert [shard.data.shape for shard in array_of(result).addressable_shards] == [(2, 4)] * 2
    assert (
        tables.device == copy.deepcopy(tables).device == weight_of(tables).device == result.device
    )
    assert tables.cpu()(features).values().device.type == "cpu"


def test_a_tables_handle_works_with_tensors_on_the_device():
    stock, ours = with_twin(torchrec.EmbeddingBagCollection([table()], is_weighted=True))
    ours.to("tpu")
    features, results = random_bags(weighted=True), []
    for module, device in ((ours, "tpu"), (stock, "cpu")):
        weight, own = weight_of(module), copy.deepcopy(features).to(device)
        own.weights().requires_grad_()
        with torch.no_grad():
            weight[2:4] = torch.ones(2, 4, device=device)
            held = torch.zeros(8, 4, device=device).copy_(weight)
        (module(own).values().sum() + weight[1].square().sum()).backward()
        norm = nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        results.append([held, norm, weight.grad.clone(), own.weights().grad])
    assert_close_on_tpu(*results)
