"""The job with semantic ids on Beauty: its accuracy, and its beam search against transformers'.

DATA has amazon/beauty.csv. `accuracy` trains a model in RUN, and `speed` searches with it.
"""

import argparse
import collections
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from next_item import beauty
from transformers import AutoModelForCausalLM
from turns import milliseconds, print_header, print_row, take_turns

from tpurec.export.runs import export_safetensors
from tpurec.training.job import run_job
from tpurec.training.next_item.configs import catalogue_of
from tpurec.training.next_item.data import EventData
from tpurec.training.runs import open_run
from tpurec.training.semantic.task import BeamRetriever

BEAMS, USERS = 20, 256


class TransformersSearch:
    """Transformers' own constrained beam search, with a table of each prefix's next tokens."""

    def __init__(self, model, item_tokens: list[list[int]], max_history: int) -> None:
        self._model, self._tokens, self._length = model.eval(), item_tokens, max_history
        self._items = {tuple(tokens): item for item, tokens in enumerate(item_tokens)}
        self._sizes = _prefixes(item_tokens)
        self._children = collections.defaultdict(list)
        for prefix in self._sizes:
            self._children[prefix[:-1]].append(prefix[-1])

    def __call__(self, histories: list, beams: int) -> list[list[tuple[int, float]]]:
        """Each history's items and scores."""
        end = self._model.config.pad_token_id
        tokens = [[self._tokens[item] for item in history] for history in histories]
        prompts = [torch.tensor(own[-self._length :]).flatten() for own in tokens]
        padded = torch.nn.utils.rnn.pad_sequence(prompts, True, end, "left")
        start, spent = padded.shape[1], []
        for had in map(_prefixes, tokens):
            spent.append(collections.defaultdict(set))
            for prefix in (own for own in had if had[own] == self._sizes[own]):
                spent[-1][prefix[:-1]].add(prefix[-1])

        def allowed(user: int, written: torch.Tensor) -> list[int]:
            children = self._children[prefix := tuple(written[start:].tolist())]
            if prefix in spent[user]:
                children = [token for token in children if token not in spent[user][prefix]]
            return children or [0]  # it wants a token even for a dead beam

        result = self._model.generate(
            padded,
            attention_mask=padded != end,
            prefix_allowed_tokens_fn=allowed,
            **{"num_beams": beams, "num_return_sequences": beams, "max_new_tokens": 3},
            **{"length_penalty": 0.0, "return_dict_in_generate": True, "output_scores": True},
        )
        items = [self._items.get(tuple(own)) for own in result.sequences[:, start:].tolist()]
        found = list(zip(items, result.sequences_scores.tolist(), strict=True))
        lists = (found[at : at + beams] for at in range(0, len(found), beams))
        return [[pair for pair in own if pair[1] > -1e8] for own in lists]


def _prefixes(item_tokens: list[list[int]]) -> collections.Counter:
    return collections.Counter(tuple(own[:n]) for own in item_tokens for n in (1, 2, 3))


def speed(data: Path, run: str) -> None:
    """Transformers gets the users in order of length, and in batches of the size that suits it."""
    opened, events = open_run(run), EventData(beauty(data, "sasrec"), None, None)
    events.begin()
    items = catalogue_of(opened.config)
    histories = items.encode(next(iter(events.log)).without_last(1))
    histories = histories.take(np.flatnonzero(histories.lengths)[:USERS])
    histories = histories.take(np.argsort(histories.lengths))
    lists = [own.tolist() for own in np.split(histories.items, histories.ends[:-1])]
    with tempfile.TemporaryDirectory() as folder:
        export_safetensors(run, folder, None, False)
        model = AutoModelForCausalLM.from_pretrained(folder)
        tokens = pq.read_table(f"{folder}/model.items.parquet")["tokens"].to_pylist()
    search = TransformersSearch(model, tokens, model.config.semantic_ids["max_history"])
    retriever = BeamRetriever(opened.model, opened.config, items)

    def theirs(size: int) -> list:
        return [own for at in range(0, USERS, size) for own in search(lists[at : at + size], BEAMS)]

    scores, rows = retriever.recommend(histories, BEAMS)
    expected = np.array(theirs(16))
    print(f"{(expected[..., 0] == rows).all(1).sum()} of {USERS} users get the same {BEAMS} items.")
    print(f"Scores differ by {np.abs(expected[..., 1] - scores).max():.1e} at most.")
    contenders = {"tpurec": lambda _: retriever.recommend(histories, BEAMS)}
    contenders |= {f"transformers, {n} at once": lambda _, n=n: theirs(n) for n in (1, 4, 16, 64)}
    seconds = take_turns(contenders, int, steps=3, warm_up=1)
    print_header("Search", "Time for a user", "Relative")
    for name, own in seconds.items():
        print_row(name, milliseconds(own / USERS), f"{own / seconds['tpurec']:.1f}x")


def accuracy(data: Path, run: str) -> None:
    started = time.perf_counter()
    result = run_job(replace(beauty(data, "semantic"), out=run, overwrite=True))
    own = (f"{result[metric]:.4f}" for metric in result["popular"])
    print_header("HR@10", "NDCG@10", "MRR@10", "Steps", "Time")
    print_row(*own, result["steps"], f"{(time.perf_counter() - started) / 60:.0f} min")


def main() -> None:
    parts = {part.__name__: part for part in (accuracy, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("run")
    given = parser.parse_args()
    parts[given.part](given.data, given.run)


if __name__ == "__main__":
    main()
