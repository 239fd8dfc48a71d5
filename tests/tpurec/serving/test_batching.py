"""Which requests share a batch, and when it starts."""

import asyncio

import pytest
from served import BAD_CELL, CRASH, Fake

from tpurec.serving.limits import Limits
from tpurec.serving.refusals import Refusal
from tpurec.serving.requests import BadRequest
from tpurec.serving.service import Service


@pytest.fixture
def endless_wait(monkeypatch):
    monkeypatch.setattr("tpurec.serving.batching._QUIET_TICKS", float("inf"))
    return Limits(max_wait_ms=float("inf"))


def run(*rounds, limits=None):
    """Each round's requests come at once: the first starts a batch, unless it waits for others."""

    async def send():
        batcher, results = Service(limits=limits).batcher, []
        for requests in rounds:
            answers = [batcher.submit(model, model.admit(columns)) for model, columns in requests]
            results += await asyncio.gather(*answers, return_exceptions=True)
        batcher.close()
        return results

    return asyncio.run(asyncio.wait_for(send(), 60))


def rows(model, *values, count=1, ids=0):
    return [(model, {"x": [value] * count, "ids": [""] * ids}) for value in values]


@pytest.mark.parametrize(
    ("size", "limits", "batches"),
    [
        ({}, Limits(), [[0], [1, 2, 3, 4]]),
        ({"count": 4}, Limits(), [[0], [1, 2], [3, 4]]),
        ({"ids": 6}, Limits(), [[0], [1, 2, 3], [4]]),
        ({}, Limits(batching=False), [[0], [1], [2], [3], [4]]),
    ],
)
def test_a_batch_keeps_to_the_rows_and_ids(size, limits, batches):
    model = Fake()
    results = run(rows(model, *range(5), **size), limits=limits)
    assert model.batches == batches
    assert [own["probability"][0] for own in results] == list(range(5))


def test_a_request_is_scored_by_the_model_that_admitted_it():
    old, new = Fake(1), Fake(10)
    results = run(rows(old, 1, 2, 3) + rows(new, 4, 5))
    assert [own["probability"][0] for own in results] == [1, 2, 3, 40, 50]


def test_a_bad_request_fails_no_neighbour():
    results = run(rows(Fake(), 0, 1, BAD_CELL, 3, CRASH, 5))
    assert list(map(type, results)) == [dict, dict, BadRequest, dict, Refusal, dict]


def test_a_lone_client_never_waits(endless_wait):
    model = Fake()
    run(*(rows(model, n) for n in range(3)), limits=endless_wait)
    assert model.batches == [[0], [1], [2]]


def test_clients_fall_into_step_and_a_large_request_does_not_wait(endless_wait):
    async def send():
        service = Service(limits=endless_wait)

        async def client(number):
            for _ in range(3 + (number == 0)):
                await service.infer(model, {"x": [number]}, [])

        await asyncio.gather(*map(client, range(3)))
        await service.infer(model, {"x": [9] * 500}, [])

    model = Fake()
    model.max_rows = 4096
    asyncio.run(asyncio.wait_for(send(), 60))
    assert model.batches == [[0], [1, 2, 0], [1, 2, 0], [1, 2, 0], [9]]


def test_a_wait_ends_when_no_more_requests_come():
    assert len(run(rows(Fake(), 1, 2, 3), limits=Limits(max_wait_ms=float("inf")))) == 3


def test_a_wait_ends_at_its_limit(endless_wait):
    assert len(run(rows(Fake(), 1, 2, 3), limits=Limits(max_wait_ms=5))) == 3


def test_the_queue_is_also_bounded_by_rows():
    with pytest.raises(Refusal, match=r"full, with 2 request.* 8 row"):
        run(rows(Fake(), 0, 1, 2, 3, count=4), limits=Limits(max_queue_rows=8))
