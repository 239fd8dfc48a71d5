"""Run by two processes of two devices each. The oracle is TorchRec on the global batch."""

import copy
import os
import signal
import sys
from unittest import mock

import jax
import pytest
import torch
import torch.distributed as dist
import torchrec
from parity import ADAPTIVE, placement
from torch import nn
from torchrec import EmbeddingConfig
from torchrec.datasets.utils import Batch
from twins import (
    DLRM_FEATURES,
    assert_close,
    assert_same_weights,
    bags,
    dlrm,
    dlrm_batch,
    eager_step,
    fuse,
    joined_bags,
    plan_as,
    random_bags,
    table,
    tables_of,
    twins,
    weight_of,
)

import tpurec
from tpurec.embeddings.diagnostics import selftest
from tpurec.embeddings.lookup.router import Router
from tpurec.embeddings.runtime.mesh import make_mesh, topology_of
from tpurec.step.call import agreement

CASES = []


def case(function):
    CASES.append(function)
    return function


def own(by_rank):
    return by_rank[dist.get_rank()]


def joined(batches):
    dense, features, labels = zip(*(vars(batch).values() for batch in batches), strict=True)
    return Batch(torch.cat(dense), joined_bags(features), torch.cat(labels))


def own_rows(tensor, sizes):
    return own(tensor.split(list(sizes)))


def mixed_tables():
    """A table for each engine, and for each way in which rows reach their samples."""
    configs = [table(name, 40, 6, [name]) for name in "abcd"]
    stock = torchrec.EmbeddingBagCollection(configs, is_weighted=True)
    placed = (
        placement(configs[0], "grid_shard", 3, [range(4), range(1, 3)]),
        placement(configs[1], "data_parallel", 6, [range(4)]),
        placement(configs[2], "row_wise", 6, [range(4)], "sparsecore"),
        placement(configs[3], "table_wise", 6, [range(3, 4)], "host"),
    )
    plan = tpurec.Plan(tpurec.Topology("test", 4, 2**30, sparsecores=2), placed)
    return stock, tpurec.shard(copy.deepcopy(stock), plan)


@case
def eager_tables_take_the_mean_gradient_of_unequal_shares():
    stock, ours = mixed_tables()
    fuse(torchrec.optim.RowWiseAdagrad, stock, ours, **ADAPTIVE)
    # In the last round, one process alone outgrows the buffers.
    for sizes, longest in [((8, 3), (3, 3)), ((0, 7), (3, 3)), ((8, 8), (2, 300))]:
        shares = [random_bags("abcd", n, 40, m, True) for n, m in zip(sizes, longest, strict=True)]
        whole, mine = joined_bags(shares), own(shares)
        for features in (whole, mine):
            features.weights().requires_grad_()
        expected, result = stock(whole).values(), ours(mine).values()
        assert_close(result, own_rows(expected, sizes), atol=1e-4)
        (expected.sin().sum() / 2).backward()
        result.sin().sum().backward()
        # Like any input's gradient, it is that of this process's own loss.
        counts = [share[key].values().numel() for key in "abcd" for share in shares]
        parts = whole.weights().grad.split(counts)[dist.get_rank() :: 2]
        assert_close(mine.weights().grad, 2 * torch.cat(parts), atol=1e-4)
    assert_same_weights(tpurec.unshard(ours), stock, atol=1e-4)


@case
def tables_that_lie_in_one_process_each_need_no_program():
    mean = {"pooling": torchrec.PoolingType.MEAN}
    apart, in_one = (range(3, 4), range(2), range(2, 4)), (range(2), range(1), range(1, 2))
    for is_weighted, devices in [(True, apart), (False, apart), (False, in_one)]:
        configs = [
            table("a", 40, 6, "ab"),
            table("b", 40, 3, "c", **({} if is_weighted else mean)),
            table("c", 40, 6, "ca"),
        ]
        stock = torchrec.EmbeddingBagCollection(configs, is_weighted)
        placed = tuple(
            placement(config, "table_row_wise", config.embedding_dim, [held])
            for config, held in zip(configs, devices, strict=True)
        )
        plan = tpurec.Plan(tpurec.Topology("test", 4, 2**30), placed)
        ours = tpurec.shard(copy.deepcopy(stock), plan)
        fuse(torchrec.optim.RowWiseAdagrad, stock, ours, **ADAPTIVE)
        with mock.patch.object(Router, "pack", side_effect=AssertionError):
            for sizes in [(8, 3), (0, 7), (0, 0), (20, 20)]:
                shares = [random_bags("cab", size, 40, 12, is_weighted) for size in sizes]
                result = ours(own(shares)).values()
                result.sin().sum().backward()
                if any(sizes):
                    expected = stock(joined_bags(shares)).values()
                    assert_close(result, own_rows(expected, sizes), atol=1e-4)
                    (expected.sin().sum() / 2).backward()
        # Two lookups in one backward are updated by a program.
        shares = [random_bags("abc", size, 40, 3, is_weighted) for size in (4, 2)]
        for module, features, scale in [(stock, joined_bags(shares), 2), (ours, own(shares), 1)]:
            (sum(module(features).values().mul(n).sin().sum() for n in (1, 2)) / scale).backward()
        assert_same_weights(tpurec.unshard(ours), stock, atol=1e-4)


@case
def a_gradient_never_meets_the_ids_of_another_lookup():
    for sharding in ("table_wise", "row_wise"):
        stock, ours = twins(sharding=sharding)
        fuse(torch.optim.SGD, ours, lr=1.0)
        results = [ours(bags(f=[[row]])).values() for row in (1, 2)]
        with pytest.raises(ValueError, match="the lookups that they train on"):
            own(results).sum().backward()
        assert_same_weights(tpurec.unshard(ours), stock)


@case
def selftest_checks_the_exchange_of_eager_steps():
    inline = [own for own in selftest._subjects(topology_of(make_mesh())) if own.is_inline]
    with mock.patch.object(selftest, "_subjects", return_value=inline):
        results = selftest.run_checks(lambda items, *_: items)
    assert [own.status for own in results] == ["ok"] * 3, results


@case
def an_ordinary_optimizer_sees_one_gradient_everywhere():
    stock = torchrec.EmbeddingCollection([table(rows=30, features="fg", config=EmbeddingConfig)])
    ours = tpurec.shard(copy.deepcopy(stock), plan_as(stock, "row_wise"))
    shares, norms = [random_bags("fg", size, 30) for size in (6, 2)], []
    for module, features, scale in [
        (stock, joined_bags(shares), 2),
        (ours, own(shares), 1),
    ]:
        optimizer = torch.optim.Adam(module.parameters(), **ADAPTIVE)
        (sum(one.values().sin().sum() for one in module(features).values()) / scale).backward()
        norms.append(nn.utils.clip_grad_norm_(module.parameters(), 0.5))
        optimizer.step()
    assert_close(*norms)
    assert_same_weights(tpurec.unshard(ours), stock)


@case
def unseeded_copies_are_equal_before_and_after_a_step():
    for limit in (2**24, 0):  # drawn by TorchRec, and on the devices
        with mock.patch("tpurec.embeddings.store.SMALL_ELEMENTS", limit):
            torch.manual_seed(dist.get_rank())
            ours = tpurec.EmbeddingBagCollection(
                [table()], plan=plan_as([table()], "data_parallel")
            )
            fuse(torch.optim.SGD, ours, lr=1.0)
            for _ in range(2):
                rows = ours(bags(f=[[row] for row in range(8)])).values()
                copies = [torch.empty_like(rows) for _ in range(2)]
                dist.all_gather(copies, rows.detach())
                assert torch.equal(*copies)
                (rows * torch.rand(8, 4)).sum().backward()


def compiled_twins(fused=True):
    stock = dlrm()
    stock.model.over_arch = nn.Sequential(nn.BatchNorm1d(14), stock.model.over_arch)
    ours = tpurec.shard(copy.deepcopy(stock), plan_as(stock, ["row_wise", "table_wise"]))
    if not fused:
        return stock, ours, *(torch.optim.SGD(m.parameters(), lr=0.1) for m in (stock, ours))
    fuse(torch.optim.Adagrad, tables_of(stock), tables_of(ours), **ADAPTIVE)
    dense = [[p for n, p in m.named_parameters() if "embedding" not in n] for m in (stock, ours)]
    if dist.get_rank():
        with torch.no_grad():
            dense[1][0].zero_()  # process 0's weights count
    return stock, ours, *(torch.optim.SGD(own, lr=0.1, momentum=0.5) for own in dense)


@case
def a_compiled_step_is_that_of_the_global_batch():
    stock, ours, stock_optimizer, optimizer = compiled_twins()
    step, rounds = tpurec.compile(ours, optimizer), [(4, 4), (4, 4), (5, 3), (4, 4), (8, 0)]
    shares = [[dlrm_batch(size) for size in sizes] for sizes in rounds]
    with mock.patch.object(agreement, "gather_batch", wraps=agreement.gather_batch) as gathers:
        results = list(step.run(mine for mine in map(own, shares) if len(mine.labels)))
    assert gathers.call_count == 3  # the first step, and those with unequal shares
    for sizes, batches, (loss, (_, logits, _)) in zip(rounds, shares, results, strict=True):
        expected, (_, all_logits, _) = eager_step(stock, stock_optimizer, joined(batches))
        assert_close(loss, expected)
        assert_close(logits, own_rows(all_logits, sizes), atol=1e-5)
    assert_same_weights(tpurec.unshard(ours), stock, atol=1e-5)

    ours.eval(), stock.eval()
    pairs = [dlrm_batch(2), dlrm_batch(2), dlrm_batch(1)]
    logits = [result[1][1] for result in step.run(own([pairs[::2], pairs[1:2]]))]
    assert list(map(len, logits)) == own([[2, 1], [2, 0]])
    assert_close(logits[0], stock(own(pairs))[1][1], atol=1e-5)

    features = bags(**{name: [[0], [own([0, 99])]] for name in DLRM_FEATURES})
    with pytest.raises(IndexError, match="Feature 'a' has id 99"):
        step(Batch(torch.zeros(2, 5), features, torch.zeros(2).long()))


@case
def accumulated_batches_make_one_update():
    stock, ours, stock_optimizer, optimizer = compiled_twins(fused=False)
    shares = [[dlrm_batch(size) for size in sizes] for sizes in [(4, 4), (5, 3), (4, 4), (4, 4)]]
    results = list(tpurec.compile(ours, optimizer, accumulate=2).run(map(own, shares)))
    for first in (0, 2):
        losses = [stock(joined(batches))[0] for batches in shares[first : first + 2]]
        assert_close([loss for loss, _ in results[first : first + 2]], losses)
        (sum(losses) / 2).backward()
        stock_optimizer.step(), stock_optimizer.zero_grad()
    assert_same_weights(tpurec.unshard(ours), stock, atol=1e-5)


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = torchrec.EmbeddingCollection([table(rows=30, config=EmbeddingConfig)])
        self.head = nn.Linear(4, 1)

    def forward(self, features, scale):
        scores = self.head(self.tables(features)["f"].to_padded_dense(3)).sum((1, 2))
        return (scores * scale.sum()).square().mean(), scores


@case
def a_tower_that_reads_lengths_is_clipped_with_its_tables():
    stock = History()
    ours = tpurec.shard(copy.deepcopy(stock), plan_as(stock, "row_wise"))
    stock_optimizer, optimizer = (torch.optim.SGD(m.parameters(), lr=0.1) for m in (stock, ours))
    step, scale = tpurec.compile(ours, optimizer, max_grad_norm=0.1), torch.ones(3)
    for _ in range(2):
        shares = [random_bags("f", 4, 30) for _ in range(2)]
        loss, scores = stock(joined_bags(shares), scale)
        loss.backward()
        nn.utils.clip_grad_norm_(stock.parameters(), 0.1)
        stock_optimizer.step(), stock_optimizer.zero_grad()
        assert_close(step(own(shares), scale), (loss, own_rows(scores, (4, 4))))
    assert_same_weights(tpurec.unshard(ours), stock)

    with pytest.raises(ValueError, match=r"shape \(3,\) differs between processes"):
        step(own(shares), scale * dist.get_rank())
    optimizer.param_groups[0]["lr"] = own([0.1, 0.2])
    with pytest.raises(ValueError, match="differ in their learning rates"):
        list(step.run([(own(shares), scale)] * 3))


@case
def a_change_by_one_process_alone_is_an_error_or_harmless():
    stock, ours, stock_optimizer, optimizer = compiled_twins()
    step, first = tpurec.compile(ours, optimizer), dist.get_rank() == 0
    *_, bias = ours.parameters()
    changes = {
        "whether they train": lambda on: ours.train(not on),
        "what they train": lambda on: bias.requires_grad_(not on),
        "learning rates": lambda on: optimizer.param_groups[0].update(lr=0.2 if on else 0.1),
    }
    for ahead in (False, True):
        for message, change in changes.items():
            shares = [dlrm_batch(4), dlrm_batch(4)]
            with pytest.raises(ValueError, match=message):
                for loss, _ in step.run([own(shares)] * 4, ahead=ahead):
                    assert_close(loss, eager_step(stock, stock_optimizer, joined(shares))[0])
                    change(first)
            change(False)
    for loss, _ in step.run([own(shares)] * 3):
        assert_close(loss, eager_step(stock, stock_optimizer, joined(shares))[0])
        if first:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_same_weights(tpurec.unshard(ours), stock, atol=1e-5)


@case
def whether_an_argument_has_rows_is_decided_once_or_stated():
    def loss_fn(model, x, class_weights):
        return (x * class_weights.sum()).sum(), x, class_weights.repeat(2)

    model, weights = nn.Identity().eval(), torch.tensor([1.0, 2.0, 4.0])
    decided = tpurec.compile(model, loss_fn=loss_fn)
    stated = tpurec.compile(model, loss_fn=loss_fn, replicated=["class_weights"])
    for size in (4, 3, 4):
        x = torch.full((size,), float(dist.get_rank()))
        assert_close(decided(x, weights), (torch.tensor(7.0 * size), x, weights.repeat(2)))
    assert stated(torch.ones(3), weights)[0] == 42
    misled = tpurec.compile(model, loss_fn=loss_fn)
    misled(torch.ones(3), weights)
    with pytest.raises(ValueError, match=r"replicated=\['class_weights'\]"):
        misled(torch.ones(4), weights)


@case
def a_large_integer_in_one_process_is_exact_in_all():
    step = tpurec.compile(nn.Identity().eval(), loss_fn=lambda _, ids: ids * 1000 % 7)
    other = tpurec.compile(nn.Identity().eval(), loss_fn=lambda _, ids: ids % 7)
    for each, large in ((step, 2**30), (other, 2**40)):
        shares = [own([torch.arange(4), torch.arange(4) + n]) for n in (0, 0, large, large, 0)]
        assert_close(
            list(each.run(shares)), [x * (1000 if each is step else 1) % 7 for x in shares]
        )


@case
def embeddings_are_trained_and_ranked_for_each_process_s_own_rows():
    def loss_fn(model, ids):
        queries = model(ids)
        return queries.square().mean(), tpurec.top_k(queries, model.weight, 2)[1]

    stock = nn.Embedding(9, 4)
    ours = tpurec.shard(copy.deepcopy(stock), plan_as(stock, "row_wise"))
    theirs, optimizer = (torch.optim.SGD(model.parameters(), 0.1) for model in (stock, ours))
    step, ids = tpurec.compile(ours, optimizer, loss_fn=loss_fn), torch.arange(4)
    for sizes in ((2, 2), (2, 2), (3, 1)):
        with torch.no_grad():
            best = own_rows(loss_fn(stock, ids)[1], sizes)
            assert_close(loss_fn(ours, own_rows(ids, sizes))[1], best)
        loss, _ = eager_step(lambda: loss_fn(stock, ids), theirs)
        assert_close(step(own_rows(ids, sizes)), (loss, best))


@case
def a_tied_table_trains_on_negatives_that_all_draw_alike():
    def loss_fn(model, ids):
        negatives = torch.randint(9, [3])
        logits = model(ids) @ model.weight.T
        return logits.logsumexp(1).mean() + model(negatives).square().sum(), negatives

    stock = nn.Embedding(9, 4)
    ours = tpurec.shard(copy.deepcopy(stock), plan_as(stock, "row_wise"))
    theirs, optimizer = (torch.optim.SGD(model.parameters(), 0.1) for model in (stock, ours))
    step, ids, drawn = tpurec.compile(ours, optimizer, loss_fn=loss_fn), torch.arange(4), set()
    torch.manual_seed(own([1, 2]))
    for sizes in ((2, 2), (2, 2), (3, 1)):
        loss, negatives = step(own_rows(ids, sizes))
        with mock.patch("torch.randint", return_value=negatives):
            assert_close(loss, eager_step(lambda: loss_fn(stock, ids), theirs)[0])
        drawn.add(tuple(negatives.tolist()))
    assert len(drawn) == 3


@case
def the_tpu_device_is_each_process_s_own():
    stock, ours = twins()
    heads = [nn.Linear(4, 1)]
    heads.append(copy.deepcopy(heads[0]).to("tpu"))
    ours.to("tpu")
    fuse(torch.optim.SGD, stock, ours, lr=0.1)
    shares = [random_bags(size=2) for _ in range(2)]
    whole = joined_bags(shares)
    assert_close(
        heads[1](ours(own(shares)).values()).cpu(),
        own_rows(heads[0](stock(whole).values()), (2, 2)),
    )

    def loss_fn(parts, features):
        return parts[1](parts[0](features).values()).square().mean()

    models = [nn.ModuleList(parts) for parts in zip((stock, ours), heads, strict=True)]
    optimizers = [torch.optim.SGD(head.parameters(), lr=0.1) for head in heads]
    step = tpurec.compile(models[1], optimizers[1], loss_fn=loss_fn)
    for _ in range(2):
        expected = eager_step(lambda x: loss_fn(models[0], x), optimizers[0], whole)
        assert_close(step(own(shares)).cpu(), expected)
        assert_close((heads[1].weight + 1).cpu(), heads[0].weight + 1)


@case
def a_pod_is_refused_a_part_of_each_hosts_chips():
    with (
        mock.patch.dict(os.environ, TPUREC_EMULATE="v5e"),
        pytest.raises(ValueError, match="all of its 4 devices, not 2"),
        tpurec.use_devices(2),
    ):
        pass


@case
def a_moving_average_needs_no_process_to_read_a_table():
    stock, ours = mixed_tables()
    averages = copy.deepcopy(stock), tpurec.shard(copy.deepcopy(stock), plan_as(stock, "row_wise"))
    ours.store.materialize()
    with torch.no_grad():
        for model, average in zip((stock, ours), averages, strict=True):
            for p, w in zip(average.parameters(), model.parameters(), strict=True):
                p.mul_(3).lerp_(w, 0.25)
                w.copy_(0.9 * w + 0.1 * p).sub_(0.5 * (w - p))
        kept = w * 2
        w.zero_(), weight_of(stock, "d").zero_()
        with pytest.raises(RuntimeError, match="spread over 2 processes"):
            kept.sum()
        with pytest.raises(ValueError, match="differ in their operations or numbers"):
            p.lerp_(w, own([0.1, 0.2]))
    assert_same_weights(tpurec.unshard(ours), stock)
    assert_same_weights(tpurec.unshard(averages[1]), averages[0])


@case
def a_result_that_all_may_gather_can_be_read_by_one():
    stock, ours = twins()
    with torch.no_grad():
        weight_of(ours).sub_(0.5 * weight_of(ours))  # while it still waits on the host
        ours.store.gathers_when_all_read = True  # as under DistributedModelParallel
        doubled = weight_of(ours) * 2
    if dist.get_rank():
        assert_close(doubled, weight_of(stock))


@case
def all_raise_together_and_go_on():
    stock, ours = twins()
    with pytest.raises(IndexError, match="Feature 'f' has id 8, but table 't'"):
        ours(bags(f=[[own([1, 8])]]))
    with pytest.raises(RuntimeError, match=r"tpurec\.save"):
        ours.state_dict()["embedding_bags.t.weight"].clone()
    assert_close(ours(bags(f=[[own([1, 2])]])).values()[0], weight_of(stock)[own([1, 2])])
    with pytest.raises(RuntimeError, match="All processes must make the same calls"):
        ours(bags(f=[[1]])) if dist.get_rank() else weight_of(ours)[torch.tensor([1])]
    nn.init.constant_(weight_of(ours), 3.0)
    assert weight_of(ours)[torch.tensor([5])].tolist() == [[3.0] * 4]


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    tpurec.init()
    for function in CASES:
        if len(sys.argv) == 1 or function.__name__ in sys.argv:
            torch.manual_seed(0)
            function()
            print("passed:", function.__name__, flush=True)
    _, tables = twins()
    if dist.get_rank():
        os.kill(os.getpid(), signal.SIGKILL)
    tables(bags(f=[[1]]))
