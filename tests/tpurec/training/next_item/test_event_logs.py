"""From files of events to histories, a catalogue and packed batches."""

import datetime
import itertools
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from events import browsing, by_user, write_events

from tpurec.training.inputs.files.datasets import open_dataset
from tpurec.training.next_item.catalogue import Catalogue, learn_catalogue
from tpurec.training.next_item.events import EventColumns
from tpurec.training.next_item.histories import EventLog
from tpurec.training.next_item.packing import PackedBatches, pack_latest


def log_of(path, time="at"):
    return EventLog(open_dataset([path]), EventColumns("user", "item", time))


def listed(log):
    """Each user's items with their times."""
    ids = dict(zip(log.item_keys.tolist(), log.item_ids.to_pylist(), strict=True))
    rows = (
        (part.users[owner].as_py(), ids[key], time)
        for part in log
        for owner, key, time in zip(part.owners, part.items.tolist(), part.times, strict=True)
    )
    return by_user(rows)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.csv"


def test_a_shuffled_log_is_sorted_in_parts_that_are_far_smaller_than_it(tmp_path, monkeypatch):
    monkeypatch.setattr("tpurec.training.next_item.histories.PART_EVENTS", 100)
    rows = browsing(users=300)
    shuffled = random.Random(0).sample(rows, len(rows))
    for number in range(9):
        write_events(tmp_path / f"{number}.csv", shuffled[number::9])
    log = log_of(tmp_path)
    assert listed(log) == by_user(rows)
    assert max(len(part.items) for part in log) < 250 < len(rows) / 5
    assert (log.users, len(log.item_keys)) == (300, 40)


def test_equal_times_keep_their_order_and_an_item_counts_where_it_first_comes(path):
    write_events(path, [(1, "c", 9), (1, "b", 5), (2, "c", 1), (1, "a", 5), (1, "b", 7)])
    log = log_of(path)
    assert listed(log) == {"1": [["b", 5], ["a", 5], ["c", 9]], "2": [["c", 1]]}
    assert (log.repeats, log.ties, log.scored_users) == (1, 1, 1)
    assert [item for item, _ in listed(log_of(path, None))["1"]] == ["c", "b", "a"]


def test_ids_keep_their_case_and_zeros_but_not_what_floats_add(path):
    items = ["aB", "Ab", "007", "7", " 12.0", "1e+05", "1.50", "é"]
    write_events(path, [("u", item, at) for at, item in enumerate(items)])
    expected = ["aB", "Ab", "007", "7", "12", "100000", "1.50", "é"]
    assert [item for item, _ in listed(log_of(path))["u"]] == expected


def test_a_point_that_may_mark_thousands_joins_no_ids_and_quotes_part_none(path):
    path.write_text('user,item,at\nu,1,1\nu,1.000,2\nu, "a b",3\nu,"a b",4\nu,2.00,5\n')
    assert [item for item, _ in listed(log_of(path))["u"]] == ["1", "1.000", "a b", "2"]


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        (pa.array([b" \xff", b"\xff ", b"ab"], pa.binary(2)), ["20ff", "ff20", "6162"]),
        (pa.array([b" \xff", b"\xff ", b"ab"]), ["20ff", "ff20", "ab"]),
        (pa.array(["1", "2", "3"]).cast(pa.decimal128(9, 3)), ["1", "2", "3"]),
    ],
)
def test_parquet_s_bytes_and_decimals_as_ids(path, items, expected):
    pq.write_table(pa.table({"user": [1, 1, 1], "item": items, "at": [1, 2, 3]}), path)
    assert [item for item, _ in listed(log_of(path))["1"]] == expected


NOON = 1709294400


@pytest.mark.parametrize(
    ("first", "second", "gap"),
    [
        ("2024-03-01 12:00:00", "2024-03-01T12:00:00.5", 0.5),
        ("2024-03-01T13:00:00+01:00", "2024-03-01 12:01:00 UTC", 60),
        ("01.03.2024 12:00", "2.3.2024", 12 * 3600),
        ("2024/3/1 12:00", "2024/03/02 9:00:00", 21 * 3600),
        (f"{NOON}.0", f"{NOON}.25", 0.25),
        (f"{NOON}", f"{NOON},25", 0.25),
        ("2024-03-01T12:00:00Z", "2024-03-01 13:00:01+01", 1),
        ("2024-03-01 12:00:00 PM", "2024-03-02 12:30 am", 12.5 * 3600),
        ("2024/3/1 11:00 AM -0100", "2024/3/1 2:30:00\u202fPM", 2.5 * 3600),
        ("1 Mar 2024 12:00", "December 1, 2024, 1:00 PM", (275 * 24 + 1) * 3600),
        ("01-MAR-2024 12:00:00", "2024-03-01 12:00:00,125", 0.125),
    ],
)
def test_times_in_their_usual_spellings(path, first, second, gap):
    write_events(path, [(1, "b", second), (1, "a", first)])
    assert listed(log_of(path)) == {"1": [["a", NOON], ["b", NOON + gap]]}


@pytest.mark.parametrize("kind", [pa.int64(), pa.timestamp("ns", "Asia/Tokyo"), pa.string()])
def test_nanoseconds_are_told_apart(path, kind):
    times = pa.array([NOON * 10**9 + 1, NOON * 10**9]).cast(kind)
    pq.write_table(pa.table({"user": [1, 1], "item": [5.0, 6.0], "at": times}), path)
    assert [item for item, _ in listed(log_of(path))["1"]] == ["6", "5"]


def test_parquet_s_dates(path):
    days = [datetime.date(2024, 3, 2), datetime.date(2024, 3, 1)]
    pq.write_table(pa.table({"user": [1, 1], "item": ["b", "a"], "at": days}), path)
    assert listed(log_of(path)) == {"1": [["a", NOON - 43200], ["b", NOON + 43200]]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ((1, "", "2024-03-02"), "line 3, column 2: expected an id, but found nothing"),
        ((1, "1.23457E+15", "2024-03-02"), "line 3, column 2: expected an id with all its digits"),
        ((1, "b", ""), "line 3, column 3: expected a number, or a time"),
        ((1, "b", "3/1/2024"), "line 3.*its day or its month may come first"),
        ((1, "b", "01-03-2024"), "line 3.*its day or its month may come first"),
        ((1, "b", "2024-02-30"), "line 3.*2024-02-30"),
        ((1, "b", "2024-03-02 14:00 PM"), "line 3.*14:00 PM"),
        ((1, "b", NOON), "line 3.*Give numbers or dates alone"),
    ],
)
def test_a_bad_cell_is_named(path, row, message):
    write_events(path, [(1, "a", "2024-03-01"), row, (1, "c", "2024-03-03")])
    with pytest.raises(ValueError, match=message):
        log_of(path)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["999", "1.500"], "line 3.*may mark decimals or thousands"),
        (["1.70929E+12", "1.7093E+12"], "line 2.*A spreadsheet has cut it"),
        ([0, NOON + 1, 1000 * NOON], f"two units: .*line 3 has {NOON + 1}, and .*line 4 has"),
    ],
)
def test_times_that_would_sort_wrongly_are_refused(path, times, message):
    with pytest.raises(ValueError, match=message):
        log_of(write_events(path, [(1, item, at) for item, at in enumerate(times)]))


@pytest.mark.parametrize(
    "times", [["1.500", "12.000"], ["0.5", "1.500", "2"], [0, NOON, "1.8e+09"]]
)
def test_times_that_only_look_like_those_are_read(path, times):
    log = log_of(write_events(path, [(1, item, at) for item, at in enumerate(times)]))
    assert [at for _, at in listed(log)["1"]] == list(map(float, times))


@pytest.mark.parametrize("other", [1000 * NOON, 45352.5, 20240301])
def test_files_may_spell_times_in_their_own_ways_but_not_in_their_own_units(tmp_path, other):
    write_events(tmp_path / "a.csv", [(1, "a", "2024-03-01 12:00:01")])
    write_events(tmp_path / "b.csv", [(1, "b", NOON)])
    assert listed(log_of(tmp_path)) == {"1": [["b", NOON], ["a", NOON + 1]]}
    write_events(tmp_path / "c.csv", [(1, "c", other)])
    with pytest.raises(ValueError, match=f"two units.*c.csv, line 2 has {other}"):
        log_of(tmp_path)


@pytest.mark.parametrize(
    "column",
    [{"at": pa.array([1.7e9], pa.float32())}, {"item": pa.array(["1.2E+15"], pa.large_string())}],
)
def test_parquet_that_has_lost_digits_is_refused(path, column):
    pq.write_table(pa.table({"user": [1], "item": [1], "at": [1]} | column), path)
    with pytest.raises(ValueError, match="with all its digits"):
        log_of(path)


def test_an_accent_is_the_same_however_it_is_composed(path):
    write_events(path, [(1, "Caf\u00e9", 1), (2, "Cafe\u0301", 2), (2, "Cafe", 3)])
    assert listed(log_of(path)) == {"1": [["Café", 1]], "2": [["Café", 2], ["Cafe", 3]]}


def test_popularity_counts_training_events_and_leaves_out_a_user_s_own(path):
    log = log_of(write_events(path, rows := browsing(items=15)))
    items = Catalogue.from_json(learn_catalogue(log, 1, None, None)[0].to_json())
    trained = (own[:-2] if len(own) > 2 else own for own in _distinct(rows))
    ids, counts = items.ids.to_pylist(), Counter(item for own in trained for item in own)
    assert dict(zip(ids, items.counts, strict=True)) == counts
    histories = items.encode(next(iter(log)))
    order = sorted(range(len(ids)), key=lambda row: -counts[ids[row]])
    for user, found in enumerate(items.most_popular(histories, 8)[1].tolist()):
        left = [row for row in order if row not in histories.items[histories.owners == user]]
        assert found == [*left, *[-1] * 8][:8]


def _distinct(rows):
    return (list(dict.fromkeys(item for item, _ in own)) for own in by_user(rows).values())


def test_each_epoch_has_each_pair_once_and_little_padding(path):
    log = log_of(write_events(path, browsing(users=400)))
    histories = learn_catalogue(log, 1, None, None)[0].encode(next(iter(log)))
    each = np.split(histories.items, histories.ends[:-1])
    pairs = Counter(pair for own in each for pair in itertools.pairwise(own))
    batches = PackedBatches([histories], 8, 32, seed=0)
    steps = batches.steps_per_epoch
    first, second = (np.concatenate(list(batches.read(range(n, n + steps)))) for n in (0, steps))
    for epoch in (first, second):
        real = epoch[epoch["target"] >= 0]
        assert Counter(zip(real["item"], real["target"], strict=True)) == pairs
        follows = epoch["position"][:, 1:] > 0
        assert (epoch["item"][:, 1:] == epoch["target"][:, :-1])[follows].all()
    assert pairs.total() > 0.95 * 8 * batches.count
    assert (first != second).any()
    assert (next(batches.read(range(3, 4))) == first[3 * batches.rows :][: batches.rows]).all()

    rows, lasts = pack_latest(histories, 8)
    for own, last in zip(each, lasts, strict=True):
        window = rows.ravel()[last - rows.ravel()["position"][last] : last + 1]
        assert window["item"].tolist() == own[-8:].tolist()
