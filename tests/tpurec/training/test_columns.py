"""Inferred and chosen columns, and what is learned about them."""

import json
import random
import re

import numpy as np
import pyarrow as pa
import pytest
from logs import impressions, write_csv

from tpurec.training.inputs.columns.choices import Choices, read_choices
from tpurec.training.inputs.columns.digits import read_integers
from tpurec.training.inputs.columns.encodings import Encoding, check_sources
from tpurec.training.inputs.columns.fitting import fit
from tpurec.training.inputs.columns.inference import infer_columns
from tpurec.training.inputs.columns.keys import MISSING, NOT_HEXADECIMAL, keys_of, table_rows
from tpurec.training.inputs.files.datasets import Dataset, open_dataset
from tpurec.training.inputs.files.sources import TableSource
from tpurec.training.inputs.files.spans import Spans
from tpurec.training.inputs.rows import Rows
from tpurec.training.settings import JobSettings
from tpurec.training.splits import learn_encoding, open_splits

LOG = impressions(120)


def in_memory(columns):
    return Dataset.of(TableSource("log", pa.table(columns)))


def spans(values):
    return Spans.of(pa.array(values, pa.string()))


def buckets_of(keys, buckets):
    return table_rows(keys[None], [buckets], [[]]).ravel()


def encode(columns, **choices):
    data = in_memory(columns)
    encoding = fit(data, infer_columns(data, Choices(**choices))).encoding
    stored = Encoding.from_json(json.loads(json.dumps(encoding.to_json())))
    return stored, Rows.join(list(stored.read(data)))


def test_inferred_columns_are_printed_with_the_reasons():
    more = {
        "": list(range(120)),
        "Unnamed: 0": [0, 1] * 60,
        "seq": list(range(5, 125)),
        "Timestamp": [964982703] * 120,
        "url": [f"/page/{n}" for n in range(120)],
        "notes": pa.nulls(120, pa.string()),
        "vector": [[0.5, 0.25]] * 120,
        "bid": [3, 4] * 60,
        "movieId": [n * n for n in range(120)],
    }
    assert " ".join(str(infer_columns(in_memory(LOG | more), Choices())).split()) == (
        "Columns: label clicked weight sample_weight dense bid, price, "
        "vector (list of 2, standard) sparse bid, country, movieid, user_id, genres (list) "
        "ignored request_id (a row id), unnamed:_0 (a row id), seq (a row id), timestamp (a time), "
        "url (different in every row), notes (empty in the first 120 rows), "
        "column 8 (no name)"
    )


def test_flags_go_over_the_file_and_the_file_over_inference(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "label: clicked\nDense: [User ID]\nmin-count: 2\nweight: ''\n"
        "options: {country: {buckets: '1,000'}, user_id: {transform: None}}"
    )
    choices = read_choices(tmp_path / "c.yaml", label="Request_ID >= 1007", ignore="genres")
    encoding, rows = encode(LOG, **vars(choices))
    assert rows.labels.tolist() == [0] + [1] * 119
    assert rows.dense.ravel().tolist() == LOG["user_id"]
    assert (encoding.features, encoding.table_sizes) == (["country"], [1000])
    assert encoding.columns.ignored["price"] == "not in --dense"
    assert rows.weights.tolist() == [1] * 120


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"label": "click"}, "no column 'click'. Its columns are request_id, user_id"),
        ({"ignore": "clicked"}, "Cannot tell which column of log is the label"),
        ({"label": "user_id"}, r'expected a label, 0 or 1, .* --label "user_id>=4"'),
        ({"dense": "price", "sparse": "PRICE"}, "'price' is given two roles"),
        ({"dense": "country"}, "expected a plain number"),
        ({"dense": "genres"}, "row 1, column 4: expected a plain number"),
        ({"dense": "", "sparse": ""}, "no column to learn from"),
        ({"options": {"price": {"buckets": 5}}}, "'price' is a dense column, which has no buckets"),
        ({"options": {"request_id": {"buckets": 5}}}, "'request_id', which is not a feature"),
        ({"options": {"price": {"scale": 5}}}, "'scale' is no setting"),
        ({"transform": "sqrt"}, "choose one of log, standard, none"),
        ({"hash_buckets": 0}, "give a number from 1"),
    ],
)
def test_choices_that_cannot_be_followed(choices, message):
    with pytest.raises(ValueError, match=message):
        encode(LOG, **vars(read_choices(None, **choices)))


def test_keys_are_fnv_1a_of_the_plain_spelling():
    def keys(*values, spelling="loose"):
        return keys_of(spans(values), spelling).tolist()

    assert keys("foobar", ' "FooBar" ') == [0x85944171F73967E8 - 2**64] * 2  # a published vector
    assert len({*keys("260", "260.0", "0260.", "260.000")}) == 1
    distinct = ["260", "26", "2600", "-260", "260.5", "0", "-", ".", "1.2.0", "1.2", "a0", "a"]
    assert len({*keys(*distinct), MISSING}) == len(distinct) + 1
    assert keys("", None, "  ") == [MISSING] * 3
    assert len({*keys("aB", "Ab", "007", "7", spelling="exact")}) == 4
    first_of_splitmix = 0xE220A8397B1DCDAF
    assert buckets_of(np.array([0x9E3779B97F4A7C15 - 2**64]), 1000) == first_of_splitmix % 1000
    assert np.bincount(buckets_of(np.arange(0, 160_000, 16), 16)).min() > 550


def test_a_bucket_is_the_remainder_of_the_mixed_key():
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, 1000)
    mixed = keys.view(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ mixed >> shift) * factor
    for buckets in (1, 2, 3, 1024, 1_000_003, 2**40 + 1, 2**63 - 1):
        assert buckets_of(keys, buckets).tolist() == (mixed % buckets).tolist()


def test_a_key_gets_its_place_in_a_vocabulary_of_any_size():
    keys = np.tile(np.arange(-9, 12), (9, 1))
    vocabularies = [[2 * n - 7 for n in range(size)] for size in range(9)]
    rows = table_rows(keys, [None] * 9, [np.array(own, np.int64) for own in vocabularies])
    expected = [
        [own.index(key) + 1 if key in own else 0 for own in vocabularies] for key in keys[0]
    ]
    assert rows.tolist() == expected


def test_integers_are_read_as_python_reads_them():
    draw = random.Random(0)
    alphabets = ["0123456789"] * 6 + ["abcdefABCDEF"] * 2 + ["-- /:@G`g\x10\x19°"]
    cells = ["7", "-0", "-", "16777217", "-999999999999999", "9" * 16] + [
        "".join(draw.choice(draw.choice(alphabets)) for _ in range(draw.randint(0, 10)))
        for _ in range(3000)
    ]
    for cell, key in zip(cells, keys_of(spans(cells), "hexadecimal"), strict=True):
        bare = cell.strip(" \x10\x19")
        is_valid = re.fullmatch("[0-9a-fA-F]{1,8}", bare)
        assert key == (int(bare, 16) if is_valid else NOT_HEXADECIMAL if bare else MISSING)
    whole = [cell for cell in cells if re.fullmatch("[0-9]{0,15}|-[0-9]{1,15}", cell)]
    expected = np.array([float(cell or "nan") for cell in whole], np.float32)
    assert read_integers(*spans(whole)).tobytes() == expected.tobytes()
    assert all(read_integers(*spans(["12345678", cell])) is None for cell in {*cells} - {*whole})


def test_rare_values_share_a_row_and_numbers_are_standardised():
    values, counts = ["a", "b", None] * 2 + ["c", "d"], [0, 3, -8, None, 100, 1, 1, 2]
    columns = {"label": [0, 1] * 4, "w": [1, 3] * 4, "v": values, "log": counts, "plain": counts}
    options = {"plain": {"transform": "standard"}}
    encoding, rows = encode(columns, weight="w", sparse=("v",), min_count=2, options=options)
    ids = rows.ids.ravel().tolist()
    assert (encoding.table_sizes, sorted(ids[:3]), ids[3:]) == ([4], [1, 2, 3], [*ids[:3], 0, 0])
    raw = np.array(counts, float)
    logged = np.nan_to_num(np.sign(raw) * np.log1p(np.abs(raw)), nan=-1)
    expected = [np.nan_to_num((x - np.nanmean(x)) / np.nanstd(x)) for x in (logged, raw)]
    np.testing.assert_allclose(rows.dense.T, expected, atol=1e-6)
    assert rows.weights.tolist() == [0.5, 1.5] * 4


def test_a_column_with_too_many_values_is_hashed_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr("tpurec.training.inputs.columns.vocabularies.MAX_DISTINCT", 5)
    monkeypatch.setattr("tpurec.training.inputs.columns.tallies._MIN_PENDING", 1)
    monkeypatch.setattr("tpurec.training.inputs.files.sources.BATCH_ROWS", 7)
    encoding, _ = encode(LOG)
    assert [own.buckets for own in encoding.columns.sparse] == [None, 5, None]
    assert encoding.table_sizes == [4, 5, 5]
    assert "user_id has over 5 values, so it is hashed" in capsys.readouterr().err


def test_held_out_rows_steer_nothing_but_are_checked(tmp_path):
    def learn(**tail):
        columns = LOG | {name: LOG[name][:86] + [cell] * 34 for name, cell in tail.items()}
        settings = JobSettings(data=(write_csv(tmp_path / "log.csv", columns),), patience=1)
        splits = open_splits(settings)
        assert (splits.train_rows, *map(len, splits[:3])) == (96, 86, 10, 24)
        return learn_encoding(splits, settings).encoding.to_json()

    assert learn() == learn(country="Chad|Mali", price=9e9, user_id=1, sample_weight=100)
    with pytest.raises(ValueError, match="line 88, column 5"):
        learn(price="free")


def test_columns_without_a_header_keep_their_places(tmp_path):
    (tmp_path / "a.csv").write_text("1,x,0.5\n0,y,2\n")
    (tmp_path / "b.csv").write_text("x,0.5\ny,2\n")
    data = open_dataset([tmp_path / "a.csv"])
    with pytest.raises(ValueError, match="no header, so its columns are column_1 to column_3"):
        infer_columns(data, Choices())
    columns = infer_columns(data, Choices(label="column_1"))
    assert (len(data), columns.names) == (2, ["column_1", "column_3", "column_2"])
    with pytest.raises(ValueError, match="Keep every column in its place"):
        check_sources(open_dataset([tmp_path / "b.csv"]), columns)


def test_criteo_as_found_needs_no_flags(shared_data, tmp_path):
    def learn(path):
        settings = JobSettings(data=(path,))
        return learn_encoding(open_splits(settings), settings).encoding

    for path in (shared_data / "criteo" / "as-found").iterdir():
        encoding = learn(path)
        assert (encoding.num_dense, encoding.features) == (13, [f"cat_{n}" for n in range(26)])
    labelled = shared_data / "criteo" / "as-found" / "no_header.csv"
    lines = labelled.read_text().splitlines(keepends=True)
    (tmp_path / "test.txt").write_text("".join(line[2:] for line in lines))
    found = [
        Rows.join(list(encoding.without_labels().read(open_dataset([path]))))
        for path in (labelled, tmp_path / "test.txt")
    ]
    np.testing.assert_array_equal(*(np.c_[rows.dense, rows.ids] for rows in found))
