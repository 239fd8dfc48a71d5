"""What a column is taken for, by its cells, and the cells that are refused."""

import contextlib
import dataclasses
import datetime
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from logs import write_csv
from twins import plan_as, table

from tpurec.training.inputs.columns.choices import Choices
from tpurec.training.inputs.columns.encodings import parsed, warn_of_absent
from tpurec.training.inputs.columns.fitting import fit
from tpurec.training.inputs.columns.inference import infer_columns
from tpurec.training.inputs.files.datasets import open_dataset
from tpurec.training.inputs.rows import Rows
from tpurec.training.inputs.shuffling import ShuffledBatches
from tpurec.training.settings import JobSettings
from tpurec.training.splits import learn_encoding, open_splits

RANDOM = np.random.default_rng(0)
BASE = {"label": [0, 1] * 30, "site": ["a", "b", "c"] * 20}


@pytest.fixture
def saved(tmp_path):
    def save(columns, name="log.csv", **dialect):
        if name.endswith(".parquet"):
            pq.write_table(pa.table(columns), tmp_path / name)
            return open_dataset([tmp_path / name])
        return open_dataset([write_csv(tmp_path / name, columns, **dialect)])

    return save


def read(data, **choices):
    return Rows.join(list(parsed(data, infer_columns(data, Choices(**choices)))))


def role_of(name, columns):
    roles = [
        "dense" + f"[{own.length}]" * bool(own.length) for own in columns.dense if own.name == name
    ]
    roles += ["sparse" + (own.separator or "") for own in columns.sparse if own.name == name]
    return "+".join(roles) or columns.ignored[name]


@pytest.mark.parametrize(
    ("cells", "role"),
    [
        ([196, 22, 244], "dense+sparse"),
        (["3.0", "", "7.0"], "dense+sparse"),
        ([0, 1, ""], "dense"),
        ([1.5, 2, 3], "dense"),
        (["00501", "02134", "90210"], "sparse"),
        ([2**60, 2**61, 2**62 + 1], "sparse"),
        (["1.2.10", "4.0.1", "10.3.2"], "sparse"),
        (["192.168.100.200", "10.0.0.1", "8.8.8.8"], "sparse"),
        (["17^5", "6", "8^9^10"], "sparse^"),
        (["17,5,3", "6", "8,9,10"], "sparse,"),
        (["17 5 3", "6", "8 9"], "sparse "),
        (["new york", "la paz", "rome"], "sparse"),
        (["[0.5, 1.0]", "", "[1e-3, -2]"], "dense[2]"),
        (["0.5 1 2", "3 4.5 5", "1 1 1.25"], "dense[3]"),
        (["[0.5, 1]", "[3.5, 4, 5]", "[1.5]"], "lists of fractions that differ in length"),
        (["[0.5, None]", "[]", "[]"], "dense[2]"),
        (["[0.1 0.2 ... 0.9]"] * 3, "lists that were cut short with ... when they were saved"),
        (["[512.0, 33.0]", "[7.0, 0.0]", ""], "sparse|"),
        (["1.2|3.4", "1.2", "5.1|1.2|3.4"], "sparse|"),
        (["101 202 303 404 505 606", "707", "101 808"], "sparse "),
        (["08:00", "20:00", "3:45"], "sparse"),
        (["2009-10", "2010-11", "2023-01"], "sparse"),
        ([1, 1, 1], "dense+sparse"),
        (["[1.0, 2.0]", "[3.0]", "[]"], "sparse|"),
    ],
)
def test_the_cells_decide_where_the_name_does_not(saved, cells, role):
    data = saved(BASE | {"x": cells * 20})
    assert role_of("x", infer_columns(data, Choices())) == role
    assert len(read(data)) == 60


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%d.%m.%Y", "%-d.%-m.%Y", "%d.%m.%y", "%m/%d/%Y", "%-m/%-d/%y", "%d-%m-%Y"),
        *("%Y/%m/%d", "%Y%m%d", "%Y%m%d%H%M%S", "%d %b %Y", "%d-%b-%y", "%B %-d, %Y", "%d%b%Y"),
        *("%Y-%m-%d %-H:%M", "%Y-%m-%dT%H:%M:%S.%fZ", "%Y-%m-%d %H:%M:%S+01:00", "%c", "%s"),
        *("%a, %d %b %Y %H:%M:%S GMT", "%m/%d/%Y %I:%M %p", "%Y年%-m月%-d日", "%s000"),
    ],
)
def test_a_date_is_a_time_in_any_spelling(saved, form):
    start = datetime.datetime(2024, 3, 1, 9, 5)
    cells = [(start + datetime.timedelta(hours=49 * n)).strftime(form) for n in range(60)]
    assert role_of("x", infer_columns(saved(BASE | {"x": cells}), Choices())) == "a time"


def test_flags_settle_whole_numbers(saved):
    data = saved(BASE | {"x": [196, 22, 244] * 20})
    choices = [Choices(dense=("x",)), Choices(sparse=("x",)), Choices(sparse=("site",))]
    assert [role_of("x", infer_columns(data, own)) for own in choices] == [
        "dense",
        "sparse",
        "dense",
    ]
    options = {"x": {"transform": "none", "buckets": 9}}
    columns = infer_columns(data, Choices(options=options))
    assert (columns.dense[0].transform, columns.sparse[1].buckets) == ("none", 9)


@pytest.mark.parametrize(
    ("file", "cells"),
    [
        ("a.parquet", pa.array([2.0**60, 2.0**61] * 30)),
        ("a.parquet", pa.array([2.0**24, 2.0**25] * 30, pa.float32())),
        ("a.csv", ["1.2345678901234568e+18", "1.5e+18"] * 30),
        ("a.csv", ["1.2345678901234568E18", "1.5E18"] * 30),
        ("a.csv", ["1234567890123456768.0", "2234567890123456768.0"] * 30),
        ("a.csv", ["1.23E+11", "4.56E+11"] * 30),
    ],
)
def test_ids_that_have_lost_digits_are_refused(saved, file, cells, capsys):
    with contextlib.suppress(ValueError):  # under another name they may be quantities
        read(saved(BASE | {"x": cells}, file))
        assert "x have lost digits" in capsys.readouterr().err
    data = saved(BASE | {(name := "user_id"): cells}, file)
    with pytest.raises(ValueError, match=r"(row 1|line 2), column 3: expected an id with all its"):
        read(data)
    assert read(data, dense=(name,)).dense.min() >= 2**24


def test_rounded_ids_in_lists_are_refused_and_exact_floats_are_not(saved):
    with pytest.raises(ValueError, match="row 2, column 3: expected an id with all its digits"):
        read(saved(BASE | {"ids": [[1.0], [2.0, 2.0**53]] * 30}, "a.parquet"))
    ids = [2**53 - 1, 5] * 30
    found = [read(saved(BASE | {"ad_id": own}, "a.parquet")).ids for own in (ids, np.float64(ids))]
    np.testing.assert_array_equal(*found)


def test_decimal_commas_between_semicolons(saved):
    cells = ["3,5", "1.234,25", "4,382", "4.382", "", "-2"]
    data = saved(BASE | {"price": cells * 10, "v": ["0,5 1,25"] * 60}, delimiter=";")
    expected = np.float32([3.5, 1234.25, 4.382, 4382, np.nan, -2] * 10)
    np.testing.assert_array_equal(read(data).dense, np.c_[expected, [[0.5, 1.25]] * 60])
    columns = infer_columns(data, Choices(ignore=("v",)))
    for later, value in {"4,382": 4.382, "4.382": 4382, "4.5": 4.5}.items():
        (rows,) = parsed(saved(BASE | {"price": [later] * 60}, "b.csv", delimiter=";"), columns)
        assert rows.dense[0, 0] == np.float32(value)


def test_a_comma_that_may_mark_thousands_is_named(saved):
    data = saved(BASE | {"price": ["7", "4,382"] * 30}, delimiter=";")
    with pytest.raises(ValueError, match=r"line 3, column 3: .* `decimals: true`"):
        read(data)
    assert read(data, decimals=True).dense[1, 0] == np.float32(4.382)


def test_a_stray_decimal_comma_changes_no_other_number(saved):
    with pytest.raises(ValueError, match=r"line 61, column 3: .* found '3,5'"):
        read(saved(BASE | {"x": ["2.5", *["5.448"] * 58, "3,5"]}, delimiter=";"))
    data = saved(BASE | {"lat": ["53.95", "47.736"] * 30, "price": ["3,5"] * 60}, delimiter=";")
    np.testing.assert_array_equal(read(data).dense[1], np.float32([47.736, 3.5]))


@pytest.mark.parametrize(
    ("name", "cells"),
    [("history", ["12,907,1500", "3,4", "5"]), ("tag_ids", ["36,17", "2", "3,4"])],
)
def test_lists_with_commas_are_the_same_between_semicolons(saved, name, cells):
    found = [read(saved(BASE | {name: cells * 20}, delimiter=own)).bags[0] for own in ",;"]
    assert found[0] == found[1]
    assert found[0].value_lengths().to_pylist()[:3] == [own.count(",") + 1 for own in cells]


def test_large_quantities_and_runs_of_format_1_may_have_floats(saved):
    data = saved(BASE | {"budget": np.float32([2e7, 1.26e8] * 30)}, "a.parquet")
    assert read(data).dense[1] == 1.26e8
    columns = infer_columns(data, Choices(sparse=("budget",)))
    (rows,) = parsed(data, dataclasses.replace(columns, refuses_floats=False))
    assert len(np.unique(rows.ids)) == 2


def test_a_plan_says_which_whole_numbers_get_a_table(saved, tmp_path):
    saved(BASE | {"age": [30, 41] * 30, "shop": [7, 9] * 30})
    plan = plan_as([table("t_site"), table("t_shop")], "row_wise")
    settings = JobSettings(data=(tmp_path / "log.csv",), plan=plan)
    assert learn_encoding(open_splits(settings), settings).encoding.features == ["shop", "site"]


def test_labels_of_minus_one_and_one(saved):
    labels = [1] * 50 + [-1, 1] * 5
    assert read(saved(BASE | {"label": labels})).labels.tolist() == [1] * 50 + [0, 1] * 5
    with pytest.raises(ValueError, match=r"line 2, column 1: expected a label, 0 or 1"):
        read(saved(BASE | {"label": [-1, 0, 1] * 20}))


def test_the_first_bad_cell_of_the_file_is_the_one_named(tmp_path):
    random = np.random.default_rng(0)
    faults = {0: ["x", "inf"], 1: ["1.23E+11"], 2: ["", "2", "x"], 3: ["-1", "x", ""]}
    for _ in range(30):
        rows = [["0.5", "7", str(n % 2), "1"] for n in range(60)]
        places = sorted({(int(random.integers(1, 60, 2).max()), n % 4) for n in range(6)})
        for row, column in places:
            rows[row][column] = random.choice(faults[column])
        lines = ["price,ad_id,label,sample_weight", *map(",".join, rows)]
        (tmp_path / "a.csv").write_text("\n".join(lines))
        settings = JobSettings(data=(tmp_path / "a.csv",))
        with pytest.raises(
            ValueError, match=f"line {places[0][0] + 2}, column {places[0][1] + 1}:"
        ):
            learn_encoding(open_splits(settings), settings)


@pytest.mark.parametrize(
    "spell", [json.dumps, lambda x: str(np.array(x)), lambda x: list(map(str, x))]
)
def test_lists_of_floats_are_dense_in_every_format(saved, spell):
    vectors = RANDOM.normal(size=(60, 12)).round(3).tolist()
    typed = saved(BASE | {"v": [None, *vectors[1:]], "z": [0.5] * 60}, "a.parquet")
    written = saved(BASE | {"v": ["", *map(spell, vectors[1:])], "z": [0.5] * 60})
    expected = np.c_[[0.5] * 60, [[np.nan] * 12, *vectors[1:]]]
    for data in (typed, written):
        np.testing.assert_array_equal(read(data).dense, np.float32(expected))
    encoding = fit(typed, infer_columns(typed, Choices())).encoding
    scaled = (expected - np.nanmean(expected, 0))[:, 1:] / np.nanstd(expected[:, 1:], 0)
    (rows,) = encoding.read(typed)
    np.testing.assert_allclose(rows.dense[:, 1:], np.nan_to_num(scaled), atol=1e-5)
    with pytest.raises(ValueError, match=r"line (61|120), column 3: expected a list of 12 numbers"):
        read(saved(BASE | {"v": list(map(spell, [*vectors[1:], vectors[0][1:]]))}), dense=("v",))


def test_a_column_that_later_files_add_is_used_and_named(saved, tmp_path, capsys):
    saved(BASE, "1.csv"), saved(BASE | {"price": [0.5] * 60, "tags": ["a|b"] * 60}, "2.csv")
    data = open_dataset([tmp_path / "1.csv", tmp_path / "2.csv"])
    warn_of_absent(data, infer_columns(data, Choices()))
    rows = read(data)
    np.testing.assert_array_equal(rows.dense.ravel(), [np.nan] * 60 + [0.5] * 60)
    assert rows.bags[0].value_lengths().to_pylist() == [0] * 60 + [2] * 60
    assert "the column price is missing from 1 file(s), such as" in capsys.readouterr().err
    assert role_of("price", infer_columns(data[:60], Choices())) == "in no file of training rows"


def test_columns_that_give_the_label_away_are_named_and_no_others(saved):
    rows, random = 20_000, np.random.default_rng(0)
    users = random.integers(300, size=rows)
    clicked = random.random(rows) < np.where(users % 10 == 0, 0.3, 0.01)
    honest = {"user_id": users, "price": random.normal(size=rows) + clicked}
    honest |= {"session_id": random.integers(10**6, size=rows), "flat": np.zeros(rows)}
    leaks = {
        "dwell": np.where(clicked, random.uniform(5, 9, rows), random.uniform(0, 5, rows)),
        "order_id": [f"o{n}" if own else None for n, own in enumerate(clicked)],
        "bought": clicked & (random.random(rows) < 0.1),
        "paid": np.where(clicked & (users % 3 == 0), 9.5, random.choice([0, np.nan], rows)),
        "vector": np.c_[random.normal(size=rows), clicked].tolist(),
        "events": [["view", "click" if own else "skip"] for own in clicked],
    }
    data = saved({"label": clicked} | honest | leaks, "a.parquet")
    warnings = fit(data, infer_columns(data, Choices())).warnings
    assert {warning.split(" gives the label label away")[0] for warning in warnings} == set(leaks)


def test_training_rows_of_one_class_are_named(saved):
    data = saved(BASE | {"label": [1] * 60})
    (warning,) = fit(data, infer_columns(data, Choices())).warnings
    assert "is 1 in all training rows" in warning


def test_training_shows_the_model_some_values_as_unseen(saved):
    log = {name: cells * 500 for name, cells in BASE.items()}
    data = saved(log | {"tags": [["p", "q"]] * 30_000, "ad_id": [7] * 30_000}, "a.parquet")
    options = {"ad_id": {"buckets": 1000}, "tags": {"dropout": 0.1}}
    encoding = fit(data, infer_columns(data, Choices(options=options))).encoding
    (rows,) = ShuffledBatches(data, encoding, 30_000, 0).read(range(1))
    ads, sites, tags = rows.values()
    shares = [(ads == 0).mean(), (sites == 0).mean(), (tags == 0).mean()]
    assert shares == pytest.approx([0.01, 0.01, 0.1], rel=0.15)
    assert all(own.all() for own in Rows.join(list(encoding.read(data))).values())
