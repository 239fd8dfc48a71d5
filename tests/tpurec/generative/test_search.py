"""The decoder's loss and the compiled beam search, against transformers' own."""

import jax
import numpy as np
import pytest
import torch
from semantic_ids import TransformersSearch

import tpurec
from tpurec.embeddings.runtime.mesh import make_mesh
from tpurec.generative.decoder import build_decoder, decoder_loss
from tpurec.generative.search import BeamSearch
from tpurec.generative.trie import Trie

SIZE, ITEMS, LENGTH, BEAMS = 6, 70, 7, 4
KEYS = np.random.default_rng(0).choice(SIZE**3, ITEMS, replace=False)
TRIE = Trie(np.stack(np.unravel_index(KEYS, (SIZE,) * 3), 1), SIZE)

pytestmark = pytest.mark.usefixtures("quick_xla_throughout")


@pytest.fixture(scope="module")
def decoder():
    torch.manual_seed(0)
    decoder = build_decoder(SIZE, 16, LENGTH, 2, 0.5).eval()
    for weight in decoder.parameters():
        torch.nn.init.normal_(weight, std=0.7)
    return decoder


@pytest.fixture(scope="module")
def search(decoder):
    search = BeamSearch(decoder, TRIE, LENGTH, BEAMS, make_mesh(jax.devices()[:2]), 4, "highest")
    search.load(decoder.state_dict())
    return search


def best(search, histories, ks):
    lengths = np.array(list(map(len, histories)))
    return search.best(lengths, np.concatenate(histories), np.array(ks), max(ks))


def test_it_finds_the_items_of_transformers_search_whatever_its_neighbours_ask(decoder, search):
    random = np.random.default_rng(1)
    lengths = [1, 1, 2, 6, 7, 9, 30, 60, 66, 69] * 2
    histories = [random.permutation(ITEMS)[:length] for length in lengths]
    ks = [2] * 10 + [7, 5] * 5
    theirs = TransformersSearch(decoder, TRIE.item_tokens.tolist(), LENGTH)
    for history, k, scores, items in zip(histories, ks, *best(search, histories, ks), strict=True):
        expected = np.array(theirs([history], max(k, BEAMS))[0][:k])
        left = min(k, ITEMS - len(history))
        assert items[:k].tolist() == expected[:, 0].tolist() + [-1] * (k - left)
        np.testing.assert_allclose(scores[:left], expected[:, 1], atol=1e-4)


def test_a_search_as_wide_as_the_items_gives_all_that_are_left(search):
    items = best(search, [np.arange(5), np.arange(ITEMS)], [ITEMS, ITEMS])[1]
    assert sorted(items[0]) == [-1] * 5 + list(range(5, ITEMS))
    assert (items[1] == -1).all()


def test_weights_that_are_not_finite_are_noticed(decoder, search):
    search.load({name: own * torch.nan for name, own in decoder.state_dict().items()})
    with pytest.raises(FloatingPointError, match="not finite"):
        best(search, [np.arange(2)], [2])
    search.load(decoder.state_dict())


def test_the_loss_of_packed_histories_is_that_of_each_alone(decoder):
    tokens = torch.from_numpy(TRIE.item_tokens[[[4, 9, 2, 7, 1, 0]]]).long()
    total = 0
    for history in (tokens[:, :3].flatten(1), tokens[:, 3:5].flatten(1)):
        labels = history.index_fill(1, torch.arange(3), -100)
        total += decoder(history, labels=labels).loss * (history.numel() - 3)
    (loss,) = decoder_loss(decoder, tokens, torch.tensor([[0, 1, 2, 0, 1, 0]]))
    torch.testing.assert_close(loss, total / 3)


def test_items_with_one_id_are_refused():
    with pytest.raises(ValueError, match="the same semantic id"):
        Trie(np.array([[0, 1, 2], [0, 1, 2]]), 3)


@pytest.mark.lowered
def test_the_search_and_the_step_lower_for_v6e(decoder):
    devices = tpurec.describe_tpu("v6e-4", lower_only=True)
    search = BeamSearch(decoder, TRIE, LENGTH, BEAMS, make_mesh(devices), 8, "medium")
    assert search.lower(search.shapes[0]).as_text().count("chlo.top_k") >= 3
    model = build_decoder(SIZE, 16, LENGTH, 1, 0.5)
    with tpurec.use_devices(devices):
        step = tpurec.compile(model, torch.optim.AdamW(model.parameters()), loss_fn=decoder_loss)
        batch = torch.zeros(8, 4, 3, dtype=torch.int32), torch.zeros(8, 4, dtype=torch.int32)
        assert "num_partitions = 4" in step.lower(*batch).as_text()
