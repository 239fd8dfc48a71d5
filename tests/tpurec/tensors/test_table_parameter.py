"""An operation on a table's weight acts on the real table, or raises."""

import copy
import io
import pickle

import pytest
import torch
import torchrec
from torch import nn
from twins import assert_close, assert_same_weights, bags, fuse, loss_of, table, twins, weight_of

import tpurec

EVERY_ROW = bags(f=[[row] for row in range(8)])
VALUES = torch.linspace(-1, 1, 32).view(8, 4)

EDITS = [
    "w.copy_(VALUES)",
    "w.copy_(VALUES[0])",
    "w.data.copy_(VALUES)",
    "w.data = VALUES.clone()",
    "w[3] = 7",
    "w[-1, 1:3] = VALUES[0, :2]",
    "w[2:5] = VALUES[:3]",
    "w[2:][1:3].mul_(2)",
    "w[::2].zero_()",
    "w[:, 1] = 5",
    "w[torch.tensor([1, -2])] = VALUES[:2]",
    "w[VALUES > 0] = 0",
    "w.index_put_((torch.tensor([1, 1]),), VALUES[:2], accumulate=True)",
    "w.index_add_(0, torch.tensor([1, 1]), VALUES[:2])",
    "w.data[3].zero_()",
    "w.t()[0].fill_(2)",
    "w.view(-1)[5:9] += 1",
    "w.chunk(2)[1].neg_()",
    "w.clamp_(-0.1, 0.1)",
    "w /= w.norm(dim=1, keepdim=True)",
    "w.add_(w)",
    "torch.mul(VALUES, 2, out=w)",
    "torch._foreach_add_([w], 1.0)",
    "nn.init.constant_(w, 3)",
    "nn.init.eye_(w)",
    "m.weight = nn.Parameter(VALUES.clone())",
    "m.load_state_dict({'weight': VALUES.clone()}, assign=True)",
    "m.state_dict()['weight'].mul_(3)",
    "c.embedding_bags['t'] = nn.EmbeddingBag.from_pretrained("
    "VALUES.clone(), mode='sum', include_last_offset=True)",
]
RANDOM_EDITS = [
    "nn.init.xavier_uniform_(w)",
    "nn.init.kaiming_normal_(w)",
    "nn.init.trunc_normal_(w, std=0.1)",
    "nn.init.orthogonal_(w)",
    "c.reset_parameters()",
    "m.reset_parameters()",
]


def check_edits(edits):
    stock, ours = twins(sharding="grid_shard")
    for edit in edits:
        for collection in (stock, ours):
            module = collection.embedding_bags["t"]
            torch.manual_seed(1)
            with torch.no_grad():
                module.weight.copy_(VALUES.flip(0))
                collection(EVERY_ROW)
                exec(edit, globals() | {"c": collection, "m": module, "w": module.weight})
        torch.testing.assert_close(ours(EVERY_ROW).values(), stock(EVERY_ROW).values(), msg=edit)


def test_edits_reach_the_table():
    check_edits(RANDOM_EDITS + EDITS)


@pytest.mark.usefixtures("large_tables")
def test_edits_reach_a_large_table():
    check_edits(EDITS)


@pytest.mark.parametrize(
    "read",
    [
        "w[3]",
        "w[2:4, 1]",
        "w[torch.tensor([[1, -1], [0, 1]])]",
        "w.index_select(0, torch.tensor([7, 0]))",
        "w @ w.t()",
        "torch.cat([w, w])",
        "torch.tensor(w.tolist())",
        "torch.tensor(w.detach().numpy())",
        "torch.stack(list(w))",
        "w.double()",
        "torch.tensor(float(f'{w[1, 2]:.2f}'))",
        "torch.tensor(w[1, 2].item())",
        "torch.zeros_like(w) + 1",
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reads_see_the_table(read, mode):
    stock, ours = twins()
    with mode():
        assert_close(*(eval(read, {"torch": torch, "w": weight_of(c)}) for c in (ours, stock)))


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        ("w.detach().numpy()[0] = 1", ValueError, "read-only"),
        ("w.data = VALUES[:4]", ValueError, "keeps its shape"),
        ("w.data.t_()", TypeError, "reshape"),
        ("w[8]", IndexError, "index 8"),
        ("w.data_ptr()", TypeError, "clone"),
        ("w.mul_(2)", RuntimeError, "leaf"),
        ("c.double()", TypeError, "float64"),
        ("c.to('meta')", RuntimeError, "unshard"),
        ("c.share_memory()", RuntimeError, "unshard"),
        (
            "torch.func.functional_call(c, {'embedding_bags.t.weight': VALUES}, EVERY_ROW)",
            TypeError,
            "load_state_dict",
        ),
        ("m.max_norm = 1.0", NotImplementedError, "max_norm"),
        ("m.weight = c.embedding_bags['u'].weight", ValueError, "feature_names"),
    ],
)
def test_what_cannot_reach_the_table_raises(edit, error, message):
    stock, ours = twins([table(), table("u")])
    with pytest.raises(error, match=message):
        exec(edit, globals() | {"c": ours, "m": ours.embedding_bags["t"], "w": weight_of(ours)})
    assert_same_weights(ours, stock)


def test_half_and_float_convert_the_table_under_its_optimizer():
    stock, ours = twins()
    optimizers = [torch.optim.SGD(module.parameters(), lr=0.1) for module in (stock, ours)]
    for module, optimizer in zip((stock, ours), optimizers, strict=True):
        assert weight_of(module.half()).dtype == torch.float16
        loss_of(module.float().to("cpu"), EVERY_ROW).backward()
        optimizer.step()
    assert_same_weights(ours, stock)


def test_a_state_dict_saves_as_plain_tensors_that_torchrec_loads():
    stock, ours = twins([table(rows=7)])
    file = io.BytesIO()
    torch.save(ours.state_dict(), file)
    file.seek(0)
    for state in (torch.load(file), copy.deepcopy(ours.state_dict()), ours.state_dict()):
        fresh = torchrec.EmbeddingBagCollection([table(rows=7)])
        fresh.load_state_dict(state)
        assert_same_weights(fresh, stock, atol=0)
    assert isinstance(weight_of(ours), nn.Parameter)
    assert_close(ours.state_dict(), dict(stock.named_parameters()))


COPIERS = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.mark.parametrize("copier", COPIERS, ids=["deepcopy", "pickle"])
def test_copies_train_on_alone_with_their_optimizers(copier):
    stock, ours = twins([table(), table("u")])
    fuse(torch.optim.Adagrad, stock.embedding_bags["t"], ours.embedding_bags["t"], lr=0.1)

    def train(module, optimizer):
        optimizer.zero_grad()
        loss_of(module, bags(f=[[1, 2], [2]])).backward()
        optimizer.step()

    pairs = [(module, torch.optim.Adam(module.parameters(), lr=0.1)) for module in (stock, ours)]
    for pair in pairs:
        train(*pair)
    twin = copier(pairs[1])
    train(*twin)
    assert_same_weights(ours, stock)
    train(*pairs[0])
    assert_same_weights(twin[0], stock)


def test_a_new_optimizer_on_a_copy_replaces_the_copied_one():
    stock, ours = twins()
    fuse(torchrec.optim.LAMB, ours)
    ours = copy.deepcopy(ours)
    fuse(torch.optim.SGD, stock, ours, lr=0.1)
    for module in (stock, ours):
        loss_of(module, EVERY_ROW).backward()
    assert_same_weights(ours, stock)


@pytest.mark.usefixtures("large_tables")
def test_loading_between_plans_goes_block_by_block():
    stock, ours = twins([table(rows=99)], "data_parallel")
    with tpurec.use_devices(3):
        other = tpurec.EmbeddingBagCollection([table(rows=99)])
    other.load_state_dict(ours.state_dict())
    assert_same_weights(other, stock, atol=0)
