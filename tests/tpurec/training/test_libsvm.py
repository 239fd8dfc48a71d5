"""Lines of libsvm and libffm become the same columns in every file."""

import json
from pathlib import Path

import pytest

from tpurec.training.inputs.columns.choices import Choices
from tpurec.training.inputs.files.datasets import open_dataset
from tpurec.training.inputs.files.readings import Reading
from tpurec.training.job import JobSettings
from tpurec.training.splits import learn_encoding, open_splits

FIELDS = "+1 0:1 10:1 20:0.5\n-1 3:1 12:1\n1 2:1 11:1 20:1 # a note\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tpurec.training.inputs.files.libsvm.BATCH_ROWS", 2)


def read(text, trained_on=None):
    """Each column's type and cells."""
    Path("train").write_text(trained_on or text)
    Path("a").write_text(text)
    run = json.loads(json.dumps({"reading": open_dataset(["train"]).reading.to_json()}))
    data = open_dataset(["a"], (), Reading.of(None, None, run))
    (source,), pieces = data.sources, [piece() for piece in data.pieces(data.sources[0].names)]
    return {
        name: (source.declared(name), [cell for own in pieces for cell in own[name].to_pylist()])
        for name in source.names
    }


def test_fixed_fields_are_a_column_each_and_other_values_are_dense():
    assert read(FIELDS) == {
        "label": (None, ["1", "-1", "1"]),
        "feature_20": ("dense", [0.5, 0, 1]),
        "field_1": ("sparse", [0, 3, 2]),
        "field_2": ("sparse", [10, 12, 11]),
    }


def test_a_later_file_may_lack_labels_and_fields_and_have_new_ids():
    found = read("11:1 1:1\n12:1 20:3\n98:1 99:1\n", FIELDS)
    assert [cells for _, cells in found.values()] == [
        [None] * 3,
        [0, 3, 0],
        [1, None, 98],
        [11, 12, 99],
    ]


def test_lines_of_varying_length_are_a_list():
    assert read("# by sklearn\n1 qid:4 3:1 5:1\n0 qid:4\n0\tqid:9  7:1.0 \n") == {
        "label": (None, ["1", "0", "0"]),
        "qid": ("sparse", [4, 4, 9]),
        "features": ("sparse_list", [[3, 5], [], [7]]),
    }


def test_sorted_ids_that_share_their_places_are_a_list():
    assert read("1 1:1 5:1\n0 5:1 7:1\n1 1:1 7:1\n")["features"][1] == [[1, 5], [5, 7], [1, 7]]
    assert read("1 1:1 5:1\n0 5:1 7:1\n1 8:1 7:1\n")["field_1"][1] == [1, 5, 8]


def test_libffm_names_its_fields():
    assert read("1 0:5:1 1:7:1 1:8:1 2:9:2.5\n0 1:9:1\n0 2:9:1 0:6:1\n") == {
        "label": (None, ["1", "0", "0"]),
        "field_2_9": ("dense", [2.5, 0, 1]),
        "field_0": ("sparse", [5, None, 6]),
        "field_1": ("sparse_list", [[7, 8], [9], []]),
    }


def test_values_alone_are_all_dense():
    assert read("1 1:0.5 2:0\n0 2:1e-1\n")["feature_2"] == ("dense", [0, 0.1])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 0:2 10:1", "the index 0 has a value other than 1"),
        ("1 99:1", "the index 99 has no clear field"),
        ("1 0:1 1:1", "has several values for field_1"),
        ("1 7:0:1", "the index 0 is in no field"),
        ('1 0:1 # "Live\n0 0:1\n1 0:1 # 7"', "a quote is not closed"),
        ("1 0:1 x", "expected libsvm's index:value .* found 'x'"),
    ],
)
def test_nothing_is_dropped(line, message):
    with pytest.raises(ValueError, match=f"a, line 4:? {message}"):
        read(f"{FIELDS}{line}\n", FIELDS)


def test_weighted_ids_meet_a_limit():
    with pytest.raises(ValueError, match="over 2,048 columns"):
        read("1 " + " ".join(f"{n}:0.5" for n in range(3000)) + "\n")


def test_a_jobs_test_file_has_the_columns_of_its_data():
    Path("a").write_text(FIELDS.replace("-1", "0") * 5)
    Path("b").write_text("1 11:1\n")
    splits = open_splits(JobSettings(data=("a",), test=("b",)))
    assert splits.test.sources[0].names == splits.train.sources[0].names


@pytest.mark.parametrize("label", [None, "label", "column_1"])
def test_the_label_is_no_feature(label):
    Path("a").write_text(FIELDS * 5)
    settings = JobSettings(data=("a",), columns=Choices(label=label))
    columns = learn_encoding(open_splits(settings), settings).encoding.columns
    assert sorted(columns.names) == ["feature_20", "field_1", "field_2", "label"]
