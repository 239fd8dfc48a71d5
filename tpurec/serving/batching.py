"""Joins concurrent requests into batches, which one thread scores while the event loop goes on."""

import asyncio
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import NamedTuple, Protocol

import numpy as np

from tpurec.serving.limits import Limits
from tpurec.serving.metrics import Metrics
from tpurec.serving.refusals import Refusal, as_refusal
from tpurec.serving.requests import BadRequest, Extent, Input, Request, Values

Scores = dict[str, np.ndarray]

_ENOUGH_ROWS = 256
"""From here a batch's fixed cost is a small part of it, so waiting for more gains little."""
_TICK_SECONDS, _QUIET_TICKS = 0.001, 2
"""A wait ends early once requests stop coming. Between two ticks, the sockets have been read."""


class Model(Protocol):
    """What a server needs of a `Scorer` or a `Recommender`. `datatypes` are its outputs'."""

    inputs: list[Input]
    outputs: list[str]
    datatypes: dict[str, str]
    extent: Extent
    max_rows: int
    max_ids: int

    def admit(self, columns: Mapping[str, Values]) -> Request: ...

    def score_batch(self, requests: Sequence[Request]) -> list[Scores | BadRequest]: ...

    def counts(self) -> dict[str, tuple[int, int]]: ...


class _Waiting(NamedTuple):
    """A request in the queue, with the model that admitted it."""

    model: Model
    request: Request
    since: float
    answer: asyncio.Future[Scores]


class Batcher:
    """A bounded queue in front of a model. Use it from one event loop.

    A batch waits only for as many requests as were in the server when the last batch ended, and
    only while they keep coming. So a lone client never waits, and many clients fall into step.
    """

    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        self._limits, self._metrics = limits, metrics
        self._queue: deque[_Waiting] = deque()
        self._rows = 0
        self._expected = 1
        self._quiet_ticks = 0
        self._is_scoring = False
        self._timer: asyncio.TimerHandle | None = None
        self._thread = ThreadPoolExecutor(1, "tpurec-scoring")
        metrics.queue_requests.set_function(lambda: len(self._queue))
        metrics.queue_rows.set_function(lambda: self._rows)

    def check_room(self) -> None:
        if len(self._queue) >= self._limits.max_queue or self._rows >= self._limits.max_queue_rows:
            raise Refusal(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"The queue is full, with {len(self._queue):,} request(s) of {self._rows:,} "
                "row(s). Try again later, or add servers.",
            )

    def submit(self, model: Model, request: Request) -> asyncio.Future[Scores]:
        """Cancelling the result before its batch starts spares the model that request."""
        self.check_room()
        answer = asyncio.get_running_loop().create_future()
        self._queue.append(_Waiting(model, request, time.perf_counter(), answer))
        self._rows += request.rows
        self._quiet_ticks = 0
        self._schedule()
        return answer

    def close(self) -> None:
        self._thread.shutdown()

    def _schedule(self) -> None:
        if self._is_scoring or not self._queue:
            return
        first = self._queue[0]
        if (
            time.perf_counter() - first.since >= self._limits.max_wait_ms / 1e3
            or self._quiet_ticks >= _QUIET_TICKS
            or not self._limits.batching
            or len(self._queue) >= min(self._expected, self._limits.max_queue)
            or self._rows >= min(_ENOUGH_ROWS, first.model.max_rows, self._limits.max_queue_rows)
        ):
            self._start()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self._quiet_ticks += 1
        self._schedule()

    def _start(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if batch := self._take():
            self._is_scoring = True
            self._thread.submit(self._work, asyncio.get_running_loop(), batch)

    def _take(self) -> list[_Waiting]:
        """The first requests that fit in a batch and were admitted by the same model."""
        batch: list[_Waiting] = []
        rows = ids = 0
        while self._queue:
            model, request, _, answer = self._queue[0]
            if not answer.cancelled():
                rows, ids = rows + request.rows, ids + request.ids
                fits = self._limits.batching and rows <= model.max_rows and ids <= model.max_ids
                if batch and not (fits and model is batch[0].model):
                    break
                batch.append(self._queue[0])
            self._queue.popleft()
            self._rows -= request.rows
        return batch

    def _work(self, loop: asyncio.AbstractEventLoop, batch: list[_Waiting]) -> None:
        requests, start = [one.request for one in batch], time.perf_counter()
        results = _score(batch[0].model, requests)
        self._metrics.count_batch(requests, start - batch[0].since, time.perf_counter() - start)
        loop.call_soon_threadsafe(self._finish, batch, results)

    def _finish(self, batch: list[_Waiting], results: list[Scores | Exception]) -> None:
        for one, result in zip(batch, results, strict=True):
            if one.answer.cancelled():
                continue
            if isinstance(result, Exception):
                one.answer.set_exception(result)
            else:
                one.answer.set_result(result)
        self._is_scoring, self._quiet_ticks = False, 0
        self._expected = len(batch) + len(self._queue)
        self._schedule()


def _score(model: Model, requests: list[Request]) -> list[Scores | Exception]:
    """A batch that fails as a whole is halved until the request that is to blame is alone."""
    try:
        return list(model.score_batch(requests))
    except Exception as error:
        if len(requests) == 1:
            return [as_refusal(error)]
    half = len(requests) // 2
    return _score(model, requests[:half]) + _score(model, requests[half:])
