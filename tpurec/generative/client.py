"""The best next items from a vLLM or SGLang server that holds an export of a semantic model."""

import bisect
import http.client
import json
import os
import re
import unicodedata
import urllib.error
import urllib.request
import warnings
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tpurec.buckets import AnyPath, as_path
from tpurec.generative import DEPTH, ITEM_IDS, PROBE, TRIE

_TOKENS_AT_ONCE, _PROMPTS_AT_ONCE = 128, 1023  # vLLM's limits, less one prompt for the probe
_PROBE_TOLERANCE = 0.25  # the mean error of log-probabilities, well above that of bfloat16
_FLOAT32_TOLERANCE = 1e-3
_SESSION = "x-session-token"
_ZERO_DECIMALS = re.compile(r"^(?!-?[1-9]\d{0,2}\.000$)(-?\d+)\.0+$")  # 1.000 may be a thousand
_SAME_EXPORT = "Give the server and the client the same export"
_Prompts = list[list[int]]


class EngineError(OSError):
    """The server gave no answer, refused the request, or holds another model."""


class Client:
    """Recommends with a server that holds the folder which `tpurec export` wrote.

    With vLLM the client walks the trie itself, and finds the items of `tpurec recommend`, but for
    rounding. A depth takes a request for each 128 codes, or only one if `--max-logprobs` is the
    size of the vocabulary. vLLM on TPU needs that flag. Each request also checks the model.

    SGLang searches in one request, but cannot leave out the history. The beam is widened by the
    history's known items, which are then dropped. An item's score is the same as ours, but a wider
    beam can find items that ours misses, and now and then lose one that ours finds. It has at most
    as many beams as there are pairs of first codes; if those leave too few items, that is an error.

    Args:
        export_path: a local path, or a gs:// URI.
        url: of the server or its router, such as `http://localhost:8000`.
        engine: the kind of server.
        model: vLLM's `--served-model-name`, which llm-d's router needs. SGLang is not sent it.
        api_key: the server's `--api-key`.
        timeout: the seconds to wait for each answer.
    """

    def __init__(
        self,
        export_path: str | os.PathLike[str],
        url: str,
        engine: Literal["vllm", "sglang"] = "vllm",
        model: str | None = None,
        api_key: str | None = None,
        timeout: float = 60.0,
    ) -> None:
        if engine not in ("vllm", "sglang"):
            raise ValueError(f"The engine must be 'vllm' or 'sglang', not {engine!r}.")
        if not re.fullmatch(r"https?://[^\s@?#]+", url, re.IGNORECASE):
            raise ValueError("The URL must be like http://host:8000, with no password or query.")
        if api_key and not re.fullmatch(r"[ -~]+", api_key):
            raise ValueError("The API key must be one line of ASCII. Strip any line break from it.")
        self._url, self._engine = url.rstrip("/").removesuffix("/v1"), engine
        self._model, self._api_key, self._timeout = model, api_key, timeout
        folder = as_path(export_path, "The export")
        if not all((folder / name).is_file() for name in ("config.json", ITEM_IDS, TRIE)):
            raise ValueError(f"{folder} is not the export of a `--model semantic` run. Give that.")
        try:
            self._load(folder)
        except (ValueError, LookupError, TypeError) as error:
            raise ValueError(
                f"config.json or {ITEM_IDS} in {folder} is damaged or changed ({error!r}). Export "
                "the run again."
            ) from None
        self._asks_for_all = True  # until vLLM refuses; on TPU it has no `logprob_token_ids`

    def _load(self, folder: AnyPath) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        items = pq.read_table(pa.BufferReader((folder / ITEM_IDS).read_bytes()))
        sizes = config["semantic_ids"]
        self._size, self._window = sizes["codebook_size"], sizes["max_history"]
        self._beams, self._vocabulary = sizes["beams"], config["vocab_size"]
        self._ids = items["item"].cast(pa.large_string()).combine_chunks()
        self._names = pc.utf8_normalize(self._ids, "NFD")
        self._by_name = pc.sort_indices(self._names).to_numpy()
        self._tokens = pc.list_flatten(items["tokens"]).to_numpy().reshape(-1, DEPTH)
        self._counts = items["count"].to_numpy().astype(np.int64)
        self._by_count = np.argsort(-self._counts, kind="stable")
        self._log_total = np.log(self._counts.sum() + len(items))
        # Sorted keys are a trie: the items below a node are one run of them.
        self._by_key = np.argsort(keys := self._keys_of(self._tokens))
        self._keys = keys[self._by_key]
        self._pairs = len(np.unique(self._keys // self._size))
        self._probe = np.array(json.loads(items.schema.metadata[PROBE]))

    def recommend(self, history: Sequence[str | int], k: int = 10) -> dict[str, np.ndarray]:
        """The best `item`s, their `score`s, and whether they are only the most `popular` ones.

        Args:
            history: the ids of a user's items, oldest first. Those that the model does not know are
                passed over, and counted in the result's `unseen`.
            k: the number of items. There are fewer only if no more are left.
        """
        if not _is_integer(k) or k < 1:
            raise ValueError(f"k must be a whole number of at least 1, not {k!r}.")
        found = [self._row_of(name) for name in _names_in(history)]
        had = np.array([row for row in found if row is not None], np.int64)
        k = min(int(k), len(self._ids) - len(had))
        if len(had) and k:
            search = self._walk_trie if self._engine == "vllm" else self._ask_for_beams
            rows, scores = search(self._tokens[had[-self._window :]].ravel().tolist(), had, k)
        else:
            rows = self._by_count[:k]
            scores = np.log(self._counts[rows] + 1.0) - self._log_total
        return {
            "item": self._ids.take(rows[:k]).to_numpy(zero_copy_only=False),
            "score": scores[:k].astype(np.float32),
            "popular": np.array([len(had) == 0]),
            "unseen": np.array([len(found) - len(had)]),
        }

    def _row_of(self, name: str) -> int | None:
        place = bisect.bisect_left(self._by_name, name, key=lambda row: self._names[row].as_py())
        rows = self._by_name[place : place + 1]
        return rows[0] if len(rows) and self._names[rows[0]].as_py() == name else None

    def _keys_of(self, tokens: np.ndarray) -> np.ndarray:
        return (tokens % self._size) @ self._size ** np.arange(tokens.shape[1])[::-1]

    def _rows_of(self, tokens: np.ndarray) -> np.ndarray:
        return self._by_key.take(np.searchsorted(self._keys, self._keys_of(tokens)), mode="clip")

    def _walk_trie(self, prompt: list[int], had: np.ndarray, k: int) -> tuple[np.ndarray, ...]:
        size, had_keys = self._size, np.sort(self._keys_of(self._tokens[had]))
        paths, scores, session = np.zeros((1, 0), np.int64), np.zeros(1), dict[str, str]()
        for depth in range(DEPTH):
            nodes = self._keys_of(paths)[:, None] * size + np.arange(size + 1)
            edges = nodes * size ** (DEPTH - 1 - depth)
            left = np.diff(np.searchsorted(self._keys, edges) - np.searchsorted(had_keys, edges))
            beams, codes = np.nonzero(left)
            prompts, tokens = [prompt + path for path in paths.tolist()], depth * size + codes
            scores = scores[beams] + self._logprobs(prompts, beams, tokens, session)
            best = np.argsort(-scores, kind="stable")[: max(self._beams, k)]
            paths, scores = np.column_stack([paths[beams[best]], tokens[best]]), scores[best]
        return self._rows_of(paths), scores

    def _logprobs(
        self, prompts: _Prompts, beams: np.ndarray, tokens: np.ndarray, session: dict
    ) -> np.ndarray:
        """Of each token after the prompt of its beam."""
        found, asks_for_all = np.empty(len(tokens)), self._asks_for_all
        places = np.unique(tokens, return_inverse=True)[1]
        batches = places // (self._vocabulary if asks_for_all else _TOKENS_AT_ONCE)
        batches = batches * len(prompts) + beams // _PROMPTS_AT_ONCE
        for batch in np.unique(batches):
            own = np.flatnonzero(batches == batch)
            asked, rows = np.unique(beams[own], return_inverse=True)
            wanted, columns = np.unique(tokens[own], return_inverse=True)
            try:
                chosen = [prompts[beam] for beam in asked]
                table = self._complete(chosen, wanted.tolist(), asks_for_all, session)
            except EngineError as error:
                if not (asks_for_all and "greater than max allowed" in str(error)):
                    raise
                self._asks_for_all = False
                return self._logprobs(prompts, beams, tokens, session)
            found[own] = table[rows, columns]
        return found

    def _complete(
        self, prompts: _Prompts, tokens: list[int], asks_for_all: bool, session: dict
    ) -> np.ndarray:
        # The same size and the same tokens do not show the same model, so each request has a probe.
        body: dict[str, Any] = {"prompt": [[0], *prompts], "max_tokens": 1, "temperature": 0}
        body |= {"logprobs": self._vocabulary, "return_tokens_as_token_ids": True}
        body |= {} if asks_for_all else {"logprobs": 1, "logprob_token_ids": tokens}
        body |= {"model": self._model} if self._model else {}
        flag = f"On TPU, start vLLM with --max-logprobs {self._vocabulary}."
        advice = f"{_SAME_EXPORT}, and check `model`. {flag}"
        reply = self._post("/v1/completions", body, advice, session)
        try:
            tops = {each["index"]: each["logprobs"]["top_logprobs"][0] for each in reply["choices"]}
            keys = [f"token_id:{token}" for token in tokens]
            table = np.array([[float(tops[i][n]) for n in keys] for i in range(len(prompts) + 1)])
        except (LookupError, TypeError, ValueError):
            cause = f"{self._url} left out log-probabilities that were asked for"
            raise EngineError(f"{cause}. {_SAME_EXPORT}. {flag}") from None
        error = np.abs(table[0] - self._probe[tokens]).mean()
        if not (error < _PROBE_TOLERANCE and np.isfinite(table).all()):
            raise EngineError(
                f"{self._url} holds another model: its log-probabilities are off by {error:.2f}. "
                f"{_SAME_EXPORT}, with --dtype float32 and the default --logprobs-mode."
            )
        if error > _FLOAT32_TOLERANCE:
            warnings.warn(
                f"{self._url} has another checkpoint than the export, or computes with less than "
                "float32, so its items may differ from those of tpurec recommend.",
                stacklevel=1,
            )
        return table[1:]

    def _ask_for_beams(self, prompt: list[int], had: np.ndarray, k: int) -> tuple[np.ndarray, ...]:
        width = min(max(self._beams, k) + len(had), self._pairs)
        options = {"beam_width": width, "n": width, "max_new_tokens": DEPTH}
        advice = f"{_SAME_EXPORT}, with --page-size 1 and --max-running-requests {width} or more."
        body = {"input_ids": prompt, "sampling_params": options}
        reply = self._post("/generate", body, advice, {})
        try:
            beams = reply["meta_info"]["beam_results"]
            paths = np.array([beam["output_ids"] for beam in beams], int).reshape(width, DEPTH)
            means = np.array([float(beam["meta_info"]["sequence_score"]) for beam in beams])
        except (LookupError, TypeError, ValueError, OverflowError):
            cause = f"{self._url} did not give {width} beams of {DEPTH} tokens with scores"
            raise EngineError(f"{cause}. {_SAME_EXPORT}, and use SGLang 1.0.1 or later.") from None
        rows = self._rows_of(paths)
        if not np.array_equal(self._tokens[rows], paths):
            cause = f"{self._url} gave tokens that are no item, so it has another trie or none"
            raise EngineError(f"{cause}. {_SAME_EXPORT}.")
        if (is_new := ~np.isin(rows, had)).sum() < k:
            cause = f"SGLang allows this trie {width} beams, of which {is_new.sum()} are new items"
            raise EngineError(f"{cause}. Ask for no more than that, or use vLLM.")
        return rows[is_new], means[is_new] * DEPTH  # SGLang divides a score by its length

    def _post(self, route: str, body: dict[str, Any], advice: str, session: dict) -> Any:
        """`session` keeps the header by which llm-d finds the replica that has read the history."""
        url, headers = self._url + route, {"Content-Type": "application/json", **session}
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        try:
            try:
                with urllib.request.urlopen(request, timeout=self._timeout) as response:
                    if replica := response.headers[_SESSION]:
                        session[_SESSION] = replica
                    return json.load(response)
            except urllib.error.HTTPError as error:
                cause = f"answered {error.code}, {error.read(400).decode(errors='replace')!r}"
                lost = "Check `url`, `engine` and `model`."
                advice = {401: "Check `api_key`.", 404: lost, 405: lost}.get(error.code, advice)
        except (OSError, http.client.HTTPException) as error:
            cause = f"gave no answer, {str(getattr(error, 'reason', error))[:400]!r}"
            advice = "Check `url` and that the server is up, or raise `timeout`."
        except ValueError:
            cause, advice = "did not answer in JSON", "Check `url` and `engine`."
        raise EngineError(f"{url} {cause}. {advice}")


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _names_in(history: Iterable[str | int]) -> list[str]:
    """Without repeats. As in training, 12.0 is 12, and an accent may follow its letter."""
    if isinstance(history, str | bytes | Mapping | Set) or not isinstance(history, Iterable):
        kind = type(history).__name__
        raise TypeError(f"A history must be a list of ids, such as ['a', 'b'], not a {kind}.")
    ids = list(history)
    for each in ids:
        if not (isinstance(each, str) or _is_integer(each)):
            raise TypeError(f"An id must be text or an integer, not {each!r}.")
    names = (_ZERO_DECIMALS.sub(r"\1", str(each).strip()) for each in ids)
    return list(dict.fromkeys(unicodedata.normalize("NFD", name) for name in names))
