"""`tpurec.keep_fused_state`, without a trainer."""

import io

import clicks
import pytest
import torch
from torchrec import optim
from twins import assert_same_weights, fuse

import tpurec

pytestmark = pytest.mark.usefixtures("quick_xla")


def plain(model):
    return torch.optim.SGD(model.parameters())


def job(kind, carrier, seed):
    torch.manual_seed(seed)
    model = tpurec.shard(clicks.Clicks(), embeddings="all")
    fuse(kind, model.ads, model.users, lr=0.1)
    if carrier is plain:
        fuse(torch.optim.Adam, model.head, lr=0.1)
    else:
        model.head.requires_grad_(False)
    return model, tpurec.keep_fused_state(model, carrier(model))


@pytest.mark.parametrize(
    ("kind", "carrier"), [(optim.LAMB, plain), (optim.RowWiseAdagrad, tpurec.fused_optimizer)]
)
def test_state_and_settings_come_back(kind, carrier):
    jobs, batch, file = (
        [job(kind, carrier, seed) for seed in (0, 1)],
        next(iter(clicks.loader())),
        io.BytesIO(),
    )
    jobs[0][0](**batch)[0].backward()
    jobs[0][0].ads.fused_optimizer.param_groups[0]["lr"] = 0.03
    torch.save([part.state_dict() for part in jobs[0]], file)
    file.seek(0)
    for part, state in zip(jobs[1], torch.load(file), strict=True):
        part.load_state_dict(state)
    for model, _ in jobs:
        model(**batch)[0].backward()
    torch.testing.assert_close(*(model.state_dict() for model, _ in jobs), rtol=0, atol=0)


def test_another_optimizers_state_is_refused():
    (model, optimizer), other = job(optim.Adam, plain, 0), job(torch.optim.Adam, plain, 1)[1]
    with pytest.raises(ValueError, match=r"'users.weight': 'torch.Adam'.*'torchrec.Adam'"):
        optimizer.load_state_dict(other.state_dict())
    assert_same_weights(model, job(optim.Adam, plain, 0)[0], atol=0)


def test_an_optimizer_that_cannot_keep_it_is_refused():
    model = clicks.build("eager")
    keyed = optim.KeyedOptimizerWrapper(dict(model.named_parameters()), torch.optim.SGD)
    with pytest.raises(ValueError, match="lacks the fused optimizer of ads"):
        tpurec.keep_fused_state(model, keyed)
    with pytest.raises(ValueError, match="apply_optimizer_in_backward first"):
        tpurec.keep_fused_state(model.head, clicks.adam(model))
