"""SASRec and HSTU, against torch's transformer and the paper's formulas, one history at a time."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import tpurec
from tpurec.models import HSTU, SASRec

ITEMS = torch.tensor([[3, 7, 1, 9, 4, 0], [5, 2, 8, 6, 1, 3]])
POSITIONS = torch.tensor([[0, 1, 2, 0, 1, 0], [0, 1, 2, 3, 4, 5]])
TARGETS = torch.tensor([[7, 1, 2, 4, 3, -1], [2, 8, 6, 1, 3, 0]])
TIMES = torch.tensor([[0, 5, 900, 7, 7, 0], [0, 1, 60, 3600, 10**6, 10**8]]) + 1_700_000_000
HISTORIES = [(0, slice(3)), (0, slice(3, 5)), (1, slice(6))]


def build(kind):
    model = kind(10, 8, max_history=6, dropout=0)
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    return model


def embedded(model, items):
    return model.items.weight[items] * math.sqrt(8) + model.positions.weight[: len(items)]


def test_packed_sasrec_is_torch_s_causal_transformer():
    model = build(SASRec)
    packed = model(ITEMS, POSITIONS)
    for row, span in HISTORIES:
        states = embedded(model, ITEMS[row, span])
        for block in model.blocks:
            layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, norm_first=True)
            layer.norm1, projection = block.project
            layer.self_attn.in_proj_weight = projection.weight
            layer.self_attn.in_proj_bias, layer.self_attn.out_proj = projection.bias, block.output
            layer.norm2, layer.linear1, _, layer.linear2 = block.feed_forward
            states = layer(states, nn.Transformer.generate_square_subsequent_mask(len(states)))
        torch.testing.assert_close(packed[row, span], model.norm(states))


def test_packed_hstu_follows_the_paper_s_formulas():
    model = build(HSTU)
    packed = model(ITEMS, POSITIONS, TIMES)
    assert not torch.allclose(packed, model(ITEMS, POSITIONS), atol=1e-3)
    for row, span in HISTORIES:
        states, times = embedded(model, ITEMS[row, span]), TIMES[row, span].tolist()
        for block in model.blocks:
            u, q, k, v = block.project(states).split(8, 1)
            mixed = torch.zeros_like(states)
            for head in (slice(4), slice(4, 8)):
                for i in range(len(states)):
                    for j in range(i + 1):
                        bucket = int(1.5 * math.log1p(256 * (times[i] - times[j])))
                        bias = block.position_bias[i - j] + block.time_bias[bucket]
                        score = functional.silu(q[i, head] @ k[j, head] + bias)
                        mixed[i, head] += score * v[j, head] / 6
            states = states + block.output(block.norm(mixed) * u)
        torch.testing.assert_close(packed[row, span], model.norm(states), atol=1e-4, rtol=1e-4)


def test_the_sampled_loss_nears_the_full_one_however_unevenly_it_draws():
    model, queries = build(SASRec), 3 * torch.randn(2, 6, 8)
    logits = queries.flatten(0, 1) @ model.items.weight.T
    full = functional.cross_entropy(logits, TARGETS.flatten(), ignore_index=-1)
    torch.testing.assert_close(model.loss(queries, TARGETS), full)
    chances = torch.arange(1.0, 11).square() / 385
    drawn = torch.multinomial(chances, 200_000, replacement=True)
    assert abs(model.loss(queries, TARGETS, drawn, chances[drawn].log()) - full) < 0.01
    uncorrected = torch.full((200_000,), math.log(0.1))
    assert abs(model.loss(queries, TARGETS, drawn, uncorrected) - full) > 0.1


@pytest.mark.parametrize(("kind", "is_sampled"), [(SASRec, True), (HSTU, False)])
def test_compiled_on_a_sharded_table_it_trains_as_in_eager_torch(kind, is_sampled, quick_xla):
    def loss_fn(model, items, positions, times, targets, *sample):
        return model.loss(model(items, positions, times), targets, *sample)

    sample = (torch.tensor([1, 7, 7, 0]), torch.tensor([-2.0, -1, -1, -3])) * is_sampled
    batch = ITEMS, POSITIONS, TIMES if kind is HSTU else None, TARGETS, *sample
    eager = build(kind)
    ours = tpurec.shard(copy.deepcopy(eager), embeddings=["items"])
    step = tpurec.compile(ours, torch.optim.SGD(ours.parameters(), 0.1), loss_fn=loss_fn)
    optimizer = torch.optim.SGD(eager.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := loss_fn(eager, *batch)).backward()
        optimizer.step()
        torch.testing.assert_close(step(*batch), loss, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-4)


def test_what_a_model_cannot_use_is_refused():
    with pytest.raises(ValueError, match="SASRec takes no times"):
        build(SASRec)(ITEMS, POSITIONS, TIMES)
    with pytest.raises(ValueError, match="num_heads must divide"):
        HSTU(10, 9)
    with pytest.raises(ValueError, match="both negatives and their log_q"):
        build(HSTU).loss(torch.ones(2, 6, 8), TARGETS, torch.tensor([1]))
    with pytest.raises(ValueError, match="one log_q for each"):
        build(HSTU).loss(torch.ones(2, 6, 8), TARGETS, torch.tensor([1, 2]), torch.zeros(1))
    with pytest.raises(ValueError, match=r"a target for each query: \(2, 6\), not \(6, 2\)"):
        build(HSTU).loss(torch.ones(2, 6, 8), TARGETS.T)
    for inputs in [(ITEMS[0],), (ITEMS, POSITIONS[:, :1]), (ITEMS, POSITIONS, TIMES[:1])]:
        with pytest.raises(ValueError, match="one shape"):
            build(HSTU)(*inputs)


@pytest.mark.parametrize("kind", [SASRec, HSTU])
def test_a_row_may_be_longer_than_max_history_if_it_has_positions(kind):
    model, row = build(kind), ITEMS.view(1, 12)
    expected = model(ITEMS, POSITIONS).view(1, 12, 8)
    torch.testing.assert_close(model(row, POSITIONS.view(1, 12)), expected)
    with pytest.raises(ValueError, match="have 12 items, and max_history is 6"):
        model(row)
