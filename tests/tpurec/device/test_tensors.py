"""Programs on the "tpu" device against the same programs on the CPU."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchrec import KeyedTensor
from torchrec.modules.regroup import KTRegroupAsDict
from twins import assert_close, assert_close_on_tpu, bags

import tpurec

pytestmark = pytest.mark.usefixtures("emulated_tpu")


def writes_through_views(x):
    row, corner, turned, held = x[1], x[1:, ::2], x.t(), x.clone()
    corner += 100
    turned[3].zero_()
    x.view(-1)[::5] = torch.tensor(-1.0)
    x.diagonal().mul_(2)
    x.detach().chunk(2, 1)[1].add_(row[:2])
    return x, row, corner, turned, held, x[:, None].expand(3, 2, 4) + 0, x.unfold(1, 2, 1)


def writes_by_index(x):
    x[x > 8] = 0
    x[[0, 2], 1:3] += 1
    x.index_add_(0, torch.tensor([1, 1], device=x.device), x[1:].clone())
    x.masked_fill_(x == 5, -5).clamp_(max=20)
    return x, x[x > 3], x.nonzero(), *x.long().unique(return_inverse=True, return_counts=True)


def outs_and_storages(x):
    out = x.new_empty(0)
    torch.mul(x, 2, out=out)
    shared = x.new_empty(0).set_(x[1])
    shared.neg_()
    x.view(torch.int32)[0, 1] = 0
    return out, x, x.clone().resize_(2, 3), x.t().cos().t().view(-1), x.t().contiguous()


def factories(x):
    on = {"device": x.device}
    made = [torch.zeros(2, **on), torch.full((2,), 7, **on), torch.eye(2, **on), x.new_ones(3)]
    return *made, torch.arange(1, 7, 2, **on), torch.linspace(0, 1, 3, **on)


def wide_numbers(x):
    ids = x.long() * 2**33 + 5
    return (
        ids,
        x / 2**32 * 2**32,
        ids[1] % 1_000_003,
        ids.sum(),
        (x.double() + 1e-12 - x) * 1e12,
        x.bfloat16() / 3,
    )


def gradients(x):
    x.requires_grad_()
    y = x * 2
    y[1:, :2].sigmoid_()
    loss = F.cross_entropy(y, torch.arange(3, device=x.device)) + y.t()[0].square().sum()
    (first,) = torch.autograd.grad(loss, x, create_graph=True)
    first.square().sum().backward()
    return loss, first, x.grad


def layers(x):
    torch.manual_seed(0)
    modules = [nn.GRU(4, 2), nn.LSTM(4, 2), nn.BatchNorm1d(4), nn.EmbeddingBag(12, 2)]
    gru, lstm, norm, bag = (module.to(x.device) for module in modules)
    x = x / 12
    results = [gru(x[:2])[0], lstm(x[:2])[0], norm(x), bag((x * 5).long())]
    sum(y.square().sum() for y in results).backward()
    return results, norm.running_var, [next(module.parameters()).grad for module in modules]


def jagged_features(x):
    features = bags(a=[[1, 2**40], []], b=[[3], [4, 5]]).to(x.device)
    turned = features.permute([1, 0])
    pooled = [KeyedTensor(["a", "b"], [1, 3], x), KeyedTensor(["c"], [4], -x)]
    groups = [["c", "a"], ["b"]]
    regrouped = KeyedTensor.regroup(pooled, groups), KTRegroupAsDict(groups, ["u", "v"])(pooled)
    rows = torch.ops.fbgemm.dense_to_jagged(x[:2, :, None], [features["b"].offsets()])[0]
    return turned.values(), turned.offsets(), features["b"].to_padded_dense(3), regrouped, rows


@pytest.mark.parametrize(
    "program",
    [
        *(writes_through_views, writes_by_index, outs_and_storages),
        *(factories, wide_numbers, gradients, layers, jagged_features),
    ],
)
def test_a_program_gives_what_it_gives_on_the_cpu(program):
    x = torch.arange(12.0).view(3, 4)
    assert_close_on_tpu(program(x.to("tpu")), program(x))


def test_a_copy_to_or_from_the_device_shares_nothing():
    home = torch.zeros(3)
    away = home.to("tpu")
    home += 1
    away.cpu().add_(2)
    assert away.tolist() == [0, 0, 0]


def test_printing():
    x = torch.tensor([[1.5, -2]], device="tpu", requires_grad=True)
    assert repr(x) == "tensor([[ 1.5000, -2.0000]], device='tpu:0', requires_grad=True)"
    assert f"{x[0, 0]:.2f}" == "1.50"


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [saved_and_loaded, copy.deepcopy, pickled])
def test_a_duplicate_is_independent(duplicate):
    x = torch.arange(6).view(2, 3).to("tpu")
    whole, row = duplicate([x, x[1]])
    x.zero_()
    row += 10
    assert whole.device == x.device
    # As on the CPU, only plain pickle separates a view from its base.
    assert whole.tolist() == [[0, 1, 2], [3, 4, 5] if duplicate is pickled else [13, 14, 15]]


def test_a_file_loads_on_either_device():
    x = torch.randn(2, 3)
    assert_close(saved_and_loaded(x.to("tpu").t(), map_location="cpu"), x.t())
    assert_close_on_tpu(saved_and_loaded(x, map_location="tpu"), x)


def test_moving_a_module_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    before = weight.detach().clone()
    assert model.to("tpu")[1].weight is weight
    assert_close_on_tpu(weight, before)
    assert model.cpu()[0].weight is weight
    assert_close(weight, before)


def test_random_numbers_follow_the_seed():
    def draw(seed):
        torch.manual_seed(seed)
        return [torch.rand(3, device="tpu").tolist() for _ in range(2)]

    assert draw(1) == draw(1) != draw(2)
    assert draw(1)[0] != draw(1)[1]


def test_activation_checkpointing_replays_dropout():
    x = torch.ones(64, device="tpu", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=False)
    y.sum().backward()
    assert x.grad.tolist() == y.tolist()


def test_tensors_follow_the_chosen_devices():
    x = torch.arange(4).to("tpu")
    with tpurec.use_devices(4):
        assert (x + torch.ones(4, device="tpu")).tolist() == [1, 2, 3, 4]


def test_autocast_multiplies_in_bfloat16():
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    with torch.autocast("cpu"):
        expected = layer(x)
    with torch.autocast("tpu", torch.bfloat16):
        result = layer.to("tpu")(x.to("tpu"))
        assert result.softmax(1).dtype == torch.float32
    torch.testing.assert_close(result.cpu(), expected, rtol=0.02, atol=0.01)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x: x + torch.ones(3), RuntimeError, "same device"),
        (lambda x: x[torch.tensor([3])], IndexError, "out of range"),
        (lambda x: x.long().add_(0.5), RuntimeError, "cast|cannot write"),
        (lambda x: x[:1].expand(3).add_(1), RuntimeError, "memory"),
        (lambda x: x.to("tpu:1"), ValueError, "spans all devices"),
        (lambda x: torch.special.i0e(x), NotImplementedError, r"special_i0e.*test_tensors.py:\d+"),
    ],
    ids=["devices", "index", "dtype", "overlap", "second device", "no lowering"],
)
def test_misuse_raises(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(torch.ones(3, device="tpu"))
