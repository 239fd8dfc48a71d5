"""The client, against stand-ins for the engines that answer from a real model."""

import socket
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from engine_servers import serving, sglang, vllm
from transformers import Qwen3Config, Qwen3ForCausalLM

from tpurec.generative.client import Client, EngineError
from tpurec.generative.pretrained import item_table

HISTORY = ["7", "3", "21", "12", "5"]


class Export:
    def __init__(self, folder, size, items, beams=4, max_history=3, seed=0):
        self.folder, self.beams, self.max_history = folder, beams, max_history
        random = np.random.default_rng(seed)
        codes = np.unravel_index(random.choice(size**3, items, replace=False), [size] * 3)
        tokens = (np.stack(codes, 1) + size * np.arange(3)).tolist()
        self.ids = ["caf\u00e9", *map(str, range(1, items))]
        self.tokens = dict(zip(self.ids, map(tuple, tokens), strict=True))
        self.counts = random.integers(0, 4, items)
        config = Qwen3Config(
            vocab_size=3 * size + 1,
            hidden_size=16,
            intermediate_size=16,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=4,
            initializer_range=0.3,
            semantic_ids={"codebook_size": size, "max_history": max_history, "beams": beams},
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.model = Qwen3ForCausalLM(config).eval().requires_grad_(False)
            for name, weight in self.model.named_parameters():
                if "norm" in name:
                    weight.uniform_(0.5, 1.5)
        self.model.save_pretrained(folder)
        table = item_table(self.model, pa.array(self.ids), np.array(tokens), self.counts)
        pq.write_table(table, folder / "model.items.parquet")
        (folder / "trie_output_head.safetensors").touch()

    def logprobs(self, prompts):
        return self.model(torch.tensor(prompts)).logits[:, -1].log_softmax(-1)

    def prompt(self, history):
        return [token for item in history[-self.max_history :] for token in self.tokens[item]]

    def generate(self, prompt, width, without=()):
        """The tokens and the scores that Transformers' own beam search finds."""
        children = {}
        for item, path in self.tokens.items():
            for depth in range(3 * (item not in without)):
                children.setdefault(path[:depth], set()).add(path[depth])
        end = self.model.config.vocab_size - 1
        found = self.model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt)),
            prefix_allowed_tokens_fn=lambda _, ids: list(
                children.get(tuple(ids[len(prompt) :].tolist()), [end])
            ),
            num_beams=width,
            num_return_sequences=width,
            max_new_tokens=3,
            length_penalty=0.0,
            output_scores=True,
            return_dict_in_generate=True,
        )
        return found.sequences[:, len(prompt) :].tolist(), found.sequences_scores.tolist()


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return Export(tmp_path_factory.mktemp("small"), size=8, items=40)


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return Export(tmp_path_factory.mktemp("retrained"), size=8, items=40, seed=1)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return Export(tmp_path_factory.mktemp("wide"), size=150, items=1200, beams=20)


def ask(export, answer, history=HISTORY, k=10, **options):
    with serving(answer) as server:
        return Client(export.folder, server.url, **options).recommend(history, k)


def assert_found(result, export, paths, scores):
    assert [list(export.tokens[item]) for item in result["item"]] == paths
    np.testing.assert_allclose(result["score"], scores, atol=1e-4)


def rank_all(export, history):
    prompt = export.prompt(history)
    paths = torch.tensor([path for item, path in export.tokens.items() if item not in history])
    logits = export.model(torch.tensor([prompt + path for path in paths.tolist()])).logits
    scores = logits[:, -4:-1].log_softmax(-1).gather(2, paths[..., None]).sum((1, 2))
    order = scores.argsort(descending=True)
    return paths[order].tolist(), scores[order].tolist()


@pytest.mark.parametrize("k", [1, 4, 9])
@pytest.mark.parametrize("length", [1, 5, 25])  # the last empties nodes, outside the window too
def test_vllm_gives_the_items_of_transformers(small, length, k):
    history = small.ids[:length]
    result = ask(small, vllm(small), history, k)
    paths, scores = small.generate(small.prompt(history), max(small.beams, k), without=history)
    assert_found(result, small, paths[:k], scores[:k])
    assert result["score"].dtype == np.float32
    assert (result["popular"].tolist(), result["unseen"].tolist()) == ([False], [0])


@pytest.mark.parametrize(("flags", "requests"), [({}, 4), ({"max_logprobs": 451}, 3)])
def test_vllm_is_asked_as_seldom_as_its_limits_allow(wide, flags, requests):
    paths, scores = wide.generate(wide.prompt(HISTORY), 20, without=HISTORY)
    with serving(vllm(wide, on_tpu=bool(flags), **flags)) as server:
        client = Client(wide.folder, server.url)
        client.recommend(HISTORY)
        server.bodies.clear()
        assert_found(client.recommend(HISTORY), wide, paths[:10], scores[:10])
    assert len(server.bodies) == requests


def test_vllm_gives_all_that_are_left_even_past_its_limit_of_prompts(wide):
    result = ask(wide, vllm(wide), ["1"], k=10**30)
    paths, scores = rank_all(wide, ["1"])
    found = dict(zip(map(wide.tokens.get, result["item"]), result["score"], strict=True))
    np.testing.assert_allclose(result["score"], scores, atol=1e-4)
    np.testing.assert_allclose([found[tuple(path)] for path in paths], scores, atol=1e-4)


def test_sglang_searches_wider_and_the_history_is_dropped(small):
    history = small.ids[:20]
    paths, scores = small.generate(small.prompt(history), small.beams + len(history))
    new = [i for i, path in enumerate(paths) if tuple(path) not in map(small.tokens.get, history)]
    del new[3:]
    assert new != [0, 1, 2]
    result = ask(small, sglang(small), history, k=3, engine="sglang")
    assert_found(result, small, [paths[i] for i in new], [scores[i] for i in new])


def test_sglang_has_no_more_beams_than_pairs_of_codes(small):
    paths, scores = rank_all(small, small.ids[:25])
    result = ask(small, sglang(small), small.ids[:25], k=5, engine="sglang")
    assert_found(result, small, paths[:5], scores[:5])
    with pytest.raises(EngineError, match=r"allows this trie \d+ beams.*use vLLM"):
        ask(small, sglang(small), k=35, engine="sglang")


def test_ids_are_read_as_in_training_and_unknown_ones_counted(small):
    expected = ask(small, vllm(small), ["7", "caf\u00e9", "3"])
    result = ask(small, vllm(small), [7, "new", "cafe\u0301", np.int64(3), " 7", "new", "", "~"])
    assert result["item"].tolist() == expected["item"].tolist()
    assert result["score"].tolist() == expected["score"].tolist()
    assert (expected["unseen"].tolist(), result["unseen"].tolist()) == ([0], [3])


@pytest.mark.parametrize("history", [[], ["new"]])
def test_a_history_with_no_known_item_gets_the_most_popular(small, history):
    result = ask(small, None, history, k=15)
    rows = sorted(range(40), key=lambda row: -small.counts[row])[:15]
    assert result["item"].tolist() == [small.ids[row] for row in rows]
    shares = (small.counts[rows] + 1) / (small.counts.sum() + 40)
    np.testing.assert_allclose(result["score"], np.log(shares), rtol=1e-6)
    assert (result["popular"].tolist(), result["unseen"].tolist()) == ([True], [len(history)])


def test_a_history_of_all_items_gets_none(small):
    result = ask(small, None, small.ids)
    assert (len(result["item"]), len(result["score"]), result["popular"][0]) == (0, 0, False)


@pytest.mark.parametrize("history", ["12", b"12", 12, {"item": [1]}, {1, 2}, [1.0], [True], [None]])
def test_a_bad_history_is_refused(small, history):
    with pytest.raises(TypeError, match=r"a list of ids|text or an integer"):
        ask(small, None, history)


@pytest.mark.parametrize("k", [0, -1, 2.0, "3", True, None])
def test_a_bad_k_is_refused(small, k):
    with pytest.raises(ValueError, match="k must be a whole number"):
        ask(small, None, k=k)


def test_bad_arguments_are_refused(small, tmp_path):
    with serving(None) as server:
        for arguments, message in [
            ((tmp_path, server.url), "is not the export of"),
            ((small.folder, server.url.removeprefix("http://")), "must be like http://"),
            ((small.folder, server.url, "tgi"), "'vllm' or 'sglang'"),
            ((small.folder, server.url, "vllm", None, "secret\n"), "line break"),
        ]:
            with pytest.raises(ValueError, match=message):
                Client(*arguments)


def test_the_key_and_the_name_are_sent(small):
    with serving(vllm(small), api_key="secret") as server:
        Client(small.folder, f"{server.url}/v1/", model="items", api_key="secret").recommend([1])
        assert {body["model"] for body in server.bodies} == {"items"}
        with pytest.raises(EngineError, match=r"401.*Check `api_key`"):
            Client(small.folder, server.url).recommend([1])
        with pytest.raises(EngineError, match=r"404.*does not exist.*`model`"):
            Client(small.folder, server.url, model="other", api_key="secret").recommend([1])


def test_a_server_that_changes_its_model_is_found_out(small, retrained):
    with serving(vllm(small)) as server:
        client = Client(small.folder, server.url)
        client.recommend(HISTORY)
        server.answer = vllm(retrained)
        with pytest.raises(EngineError, match=r"holds another model.*same export"):
            client.recommend(HISTORY)


def test_a_wrong_server_is_named_with_the_fix(small, retrained, wide):
    for export, answer, engine, message in [
        (wide, vllm(small), "vllm", "out of vocabulary.*same export"),
        (small, vllm(wide), "vllm", "holds another model"),
        (small, vllm(wide, max_logprobs=451), "vllm", "left out.*same export"),
        (small, vllm(small, on_tpu=True), "vllm", "--max-logprobs 25"),
        (small, vllm(small), "sglang", "404.*`engine`"),
        (small, sglang(retrained), "sglang", "no item.*same export"),
        (small, sglang(small, max_running_requests=8), "sglang", "--max-running-requests 15"),
        (small, lambda *_: (200, {"meta_info": {}}), "sglang", "did not give 15 beams"),
        (small, lambda *_: (200, b"<html>"), "vllm", "did not answer in JSON"),
    ]:
        with pytest.raises(EngineError, match=message):
            ask(export, answer, engine=engine)


def test_the_servers_text_is_inert_and_short(small):
    with pytest.raises(EngineError, match=r"503.*busy") as caught:
        ask(small, lambda *_: (503, b"\x1b[2Jbusy\n\xff" + b"x" * 10_000))
    assert str(caught.value).isprintable() and len(str(caught.value)) < 700


@pytest.mark.parametrize(("listens", "cause"), [(False, "refused"), (True, "timed out")])
def test_a_server_that_does_not_answer(small, listens, cause):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        client = Client(small.folder, f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.05)
        with pytest.raises(EngineError, match=f"no answer.*{cause}.*server is up"):
            client.recommend(HISTORY)


def test_the_client_imports_no_framework():
    code = "import sys, tpurec.generative.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "jax", "transformers", "tpurec.training"} & set(loaded)


def test_a_walk_returns_to_the_replica_that_llm_d_chose_and_the_next_starts_afresh(small):
    with serving(vllm(small, max_logprobs=25)) as server:
        client = Client(small.folder, server.url)
        first, second = client.recommend(["12"]), client.recommend(["12.0", "12.000"])
    assert server.sessions == [None, "replica 2", "replica 2"] * 2
    assert first["item"].tolist() == second["item"].tolist() and second["unseen"] == 1


def test_a_nearby_checkpoint_gets_a_warning_and_a_changed_export_an_error(tmp_path):
    export = Export(tmp_path, size=8, items=40)
    export.model.lm_head.weight *= 1.02
    with serving(vllm(export)) as server, pytest.warns(UserWarning, match="another checkpoint"):
        Client(tmp_path, server.url).recommend(HISTORY)
    file = tmp_path / "model.items.parquet"
    pq.write_table(pq.read_table(file).replace_schema_metadata(), file)
    with pytest.raises(ValueError, match="damaged or changed"):
        Client(tmp_path, server.url)
