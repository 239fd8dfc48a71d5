import copy
import pickle

import pytest
import torch
import torchrec
from torchrec.modules.feature_processor_ import (
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad
from twins import (
    assert_close,
    assert_same_weights,
    bags,
    dlrm,
    dlrm_batch,
    eager_step,
    fuse,
    loss_of,
    random_bags,
    sharded_copy,
    table,
    tables_of,
)

import tpurec


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, dampening=0.1, weight_decay=0.01)


def adagrad(parameters):
    return torch.optim.Adagrad(parameters, lr=0.05, eps=1e-4)


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01, eps=1e-4)


def dlrm_twins(make_optimizer=adam, fused=RowWiseAdagrad, cross=False):
    stock = dlrm(cross)
    ours = sharded_copy(stock, ["row_wise", "table_wise", "row_wise"])
    if fused:
        fuse(fused, tables_of(stock), tables_of(ours), lr=0.05)
    return stock, make_optimizer(stock.parameters()), ours, make_optimizer(ours.parameters())


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("devices", "cross", "dense", "fused"),
    [
        (1, False, momentum, RowWiseAdagrad),
        (2, True, adagrad, torch.optim.SGD),
        (4, False, adam, RowWiseAdagrad),
        (4, True, sgd, None),
    ],
)
def test_dlrm_trains_and_evaluates_like_torchrec(devices, cross, dense, fused, compiled):
    with tpurec.use_devices(devices):
        stock, theirs, ours, optimizer = dlrm_twins(dense, fused, cross)
    step = tpurec.compile(ours, optimizer) if compiled else lambda b: eager_step(ours, optimizer, b)
    for size in (8, 8, 7, 8):
        batch = dlrm_batch(size)
        assert_close(step(batch), eager_step(stock, theirs, batch))
    ours.eval()
    assert_close(step(batch) if compiled else ours(batch), stock(batch))
    assert_same_weights(ours, stock)
    for index, state in theirs.state_dict()["state"].items():
        assert_close(optimizer.state_dict()["state"][index], state)


def test_a_model_without_a_loss_predicts_or_takes_a_loss_fn():
    stock, theirs, ours, optimizer = dlrm_twins()
    batch = dlrm_batch()
    arguments = (batch.dense_features, batch.sparse_features)
    step = tpurec.compile(ours.model, optimizer)
    with pytest.raises(ValueError, match="loss_fn"):
        step(*arguments)
    with torch.inference_mode():
        logits = step(*arguments)
    assert_close(logits, stock.model(*arguments))

    def loss_fn(model, *arguments):
        return model(*arguments).square().mean()

    tpurec.compile(ours.model, optimizer, loss_fn=loss_fn)(*arguments)
    eager_step(lambda: loss_fn(stock.model, *arguments), theirs)
    assert_same_weights(ours, stock)


@pytest.mark.parametrize("as_accelerator", [False, True])
def test_torch_sees_and_changes_the_state_between_steps(as_accelerator, monkeypatch):
    if as_accelerator:
        monkeypatch.setattr("tpurec.dense.residence.HOST_PLATFORMS", set())
    stock, theirs, ours, optimizer = dlrm_twins()
    step = tpurec.compile(ours, optimizer)
    start = copy.deepcopy(stock.state_dict())
    held = {}
    interruptions = [
        lambda model, _: None,
        lambda model, _: [p.data.mul_(0.9) for p in model.parameters()],
        lambda model, own: eager_step(model, own, batch),
        lambda model, _: model.load_state_dict(start),
        lambda _, own: own.load_state_dict(copy.deepcopy(own.state_dict())),
        lambda _, own: own.param_groups[0].update(lr=0.003),
        lambda model, _: model.model.dense_arch.requires_grad_(False),
        lambda model, _: held.update({model: model.state_dict()}),
        lambda model, _: [value.mul_(2) for value in held[model].values() if value.dim() == 1],
    ]
    for interrupt in interruptions:
        batch = dlrm_batch()
        assert_close(step(batch), eager_step(stock, theirs, batch))
        interrupt(stock, theirs)
        interrupt(ours, optimizer)
    step(batch)
    eager_step(stock, theirs, batch)
    assert_close(held.pop(ours), held.pop(stock))
    for copier in (copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))):
        step(batch)
        eager_step(stock, theirs, batch)
        assert_same_weights(copier(ours), stock)


def test_run_yields_each_result_before_an_error_and_follows_changes():
    stock, theirs, ours, optimizer = dlrm_twins()
    batches = [dlrm_batch(size) for size in (7, 7, 7, 7, 7)]
    batches[-1].sparse_features.values()[0] = 999
    results = tpurec.compile(ours, optimizer).run(batches)
    for index, batch in enumerate(batches[:-1]):
        assert_close(next(results), eager_step(stock, theirs, batch) if index < 3 else stock(batch))
        assert_same_weights(ours, stock)
        ours.train(index < 2)
    with pytest.raises(IndexError, match="999"):
        next(results)


@pytest.mark.slow
def test_varying_lengths_compile_a_few_times(compilations):
    ours = tpurec.EmbeddingBagCollection([table(rows=100)])
    fuse(torch.optim.SGD, ours, lr=1e-6)
    step = tpurec.compile(ours, loss_fn=loss_of)
    batches = (
        random_bags("f", 32, 100, int(torch.randint(1, min(2 + n, 60), ()))) for n in range(1000)
    )
    assert all(loss.isfinite() for loss in step.run(batches))
    assert 1 <= len(compilations) <= 8


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "processors",
    [
        lambda: PositionWeightedModuleCollection({"g": 3}),
        lambda: {"f": PositionWeightedModule(4), "g": PositionWeightedModule(3)},
    ],
)
def test_position_weights_are_learned(processors, compiled):
    tables = torchrec.EmbeddingBagCollection([table(features="fg"), table("u", features="g")], True)
    stock = FeatureProcessedEmbeddingBagCollection(tables, processors())
    ours = sharded_copy(stock, ["row_wise", "column_wise"])
    fuse(RowWiseAdagrad, tables, ours._embedding_bag_collection, lr=0.1)
    theirs, optimizer = adam(stock.parameters()), adam(ours.parameters())
    step = tpurec.compile(ours, optimizer, loss_fn=loss_of)
    for _ in range(3):
        features = random_bags("fg")
        loss = step(features) if compiled else eager_step(loss_of, optimizer, ours, features)
        assert_close(loss, eager_step(loss_of, theirs, stock, features))
    assert_same_weights(ours, stock)
    if compiled:
        with pytest.raises(IndexError, match="max_feature_length"):
            step(bags(f=[[1]] * 5, g=[[1, 2, 3, 4]] * 5))


def test_results_keep_their_types():
    configs = [table(config=torchrec.EmbeddingConfig)]
    stock = torch.nn.ModuleList(
        [
            torchrec.EmbeddingBagCollection([table()]),
            torchrec.EmbeddingCollection(configs, None, True),
        ]
    )

    def both(model, features):
        return {"pooled": model[0](features), "each": model[1](features)["f"], "none": None}

    step = tpurec.compile(sharded_copy(stock).eval(), loss_fn=both)
    for features in (bags(f=[[1, 2], [3]]), bags(f=[[4], [5, 6]]), bags(f=[[7], []])):
        result, expected = step(features), both(stock, features)
        assert result["none"] is None
        assert_close(result["pooled"].to_dict(), expected["pooled"].to_dict())
        for part in ("values", "lengths", "weights"):
            assert_close(getattr(result["each"], part)(), getattr(expected["each"], part)())
