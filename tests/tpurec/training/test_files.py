"""Whichever way rows are saved, they are read alike."""

import csv
import gzip
import io
import json
import random
import uuid
import zlib
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from logs import impressions, write_csv

from tpurec.training.inputs.columns.choices import Choices
from tpurec.training.inputs.columns.encodings import parsed
from tpurec.training.inputs.columns.inference import infer_columns
from tpurec.training.inputs.files.datasets import open_dataset
from tpurec.training.inputs.files.records import Grid, read_records
from tpurec.training.inputs.rows import Rows

LOG = impressions(40)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tpurec.training.inputs.files.records.CHUNK_BYTES", 700)
    monkeypatch.setattr("tpurec.training.inputs.files.records.PART_CHUNKS", 1)
    monkeypatch.setattr("tpurec.training.inputs.files.sources.BATCH_ROWS", 7)


@pytest.fixture
def clean(tmp_path):
    return write_csv(tmp_path / "clean.csv", LOG)


def read(*patterns, rows=slice(None)):
    data = open_dataset(patterns)
    found = Rows.join(
        list(parsed(data[rows], infer_columns(data, Choices(ignore=("request_id",)))))
    )
    arrays = [found.labels, found.weights, np.nan_to_num(found.dense, nan=-7), found.ids]
    return [own.tolist() for own in arrays] + [bag.to_pylist() for bag in found.bags]


def test_the_rows_are_those_written(clean):
    labels, weights, dense, ids, genres = read(clean)
    assert (labels, weights) == (LOG["clicked"], LOG["sample_weight"])
    assert np.ravel(dense) == pytest.approx([-7 if x is None else x for x in LOG["price"]])
    for keys, values in zip(zip(*ids, strict=True), (LOG["country"], LOG["user_id"]), strict=True):
        assert len(set(keys)) == len(set(values)) == len(set(zip(keys, values, strict=True)))
    assert list(map(len, genres)) == list(map(len, LOG["genres"]))


RETYPED = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs and CRLF": lambda text: text.replace(",", "\t").replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "byte order mark": lambda text: "\ufeff" + text,
    "upper case": str.upper,
    "decomposed accents": lambda text: text.replace("ô", "o\u0302"),
    "spaces": lambda text: text.replace(",", " , "),
    "empty rows": lambda text: text.replace("\n", "\n\n,,,,,,\n  \n"),
    "no last line end": lambda text: text[:-1],
    "titles": lambda text: "Ads; week 3\nExported:,2024-01-05,,,,,\nRows,40\n\n" + text,
    "names of groups": lambda text: (
        "ids,ids,what,what,what,how,how\n".replace("how,how", ",") + text
    ),
    "closing separators": lambda text: text.replace("\n", ",\n"),
    "closing separators below the header": lambda text: text.replace("\n", ",\n").replace(
        "clicked,", "clicked"
    ),
    "ids as floats": lambda text: text.replace(",260,", ",260.0,").replace(",1300,", ",1.3e+03,"),
    "words": lambda text: text.replace(",1\n", ",True\n").replace(",0\n", ",no\n"),
}


@pytest.mark.parametrize("form", RETYPED)
def test_text_as_users_save_it(clean, tmp_path, form):
    (tmp_path / "saved.csv").write_bytes(RETYPED[form](clean.read_text("utf-8")).encode())
    assert read("saved.csv") == read(clean)


@pytest.mark.parametrize("spell", [str, json.dumps, lambda items: str(np.array(items))])
def test_lists_as_programs_print_them(clean, tmp_path, spell):
    columns = dict(reversed((LOG | {"genres": list(map(spell, LOG["genres"]))}).items()))
    assert read(write_csv(tmp_path / "s.csv", columns, quoting=csv.QUOTE_ALL)) == read(clean)


def test_any_range_of_rows_in_any_format(clean, tmp_path):
    (tmp_path / "a.CSV.GZ").write_bytes(gzip.compress(clean.read_bytes()))
    typed = {
        "user_id": pa.array(LOG["user_id"], pa.float32()),
        "country": pa.array(LOG["country"]).dictionary_encode(),
        "genres": pa.array([own or None for own in LOG["genres"]], pa.large_list(pa.string())),
        "clicked": pa.array(LOG["clicked"]).cast(pa.bool_()),
    }
    pq.write_table(pa.table(LOG | typed), "b", row_group_size=16)
    whole = [own * 3 for own in read(clean)]
    for rows in (slice(None), slice(17, 99), slice(39, 41), slice(72, 73), slice(111, 120)):
        assert read("b", "a.CSV.GZ", clean, rows=rows) == [own[rows] for own in whole]


def test_a_needless_column_may_be_absent_and_skipped_rows_are_noted(clean, tmp_path, capsys):
    other = write_csv(tmp_path / "b.csv", {name: LOG[name] for name in list(LOG)[1:]})
    other.write_bytes(other.read_bytes() + b"\n,,,,,\n\n")
    data = open_dataset([clean, other])
    assert sum(map(len, parsed(data, infer_columns(data, Choices())))) == 80
    assert "Skipping 1 row(s) whose cells are all empty" in capsys.readouterr().err


def test_parquets_other_types_give_the_keys_of_their_text(tmp_path):
    ids = [uuid.UUID(int=2**127 + 255 * n) for n in range(3)]
    typed = {
        "a_id": pa.array(ids, pa.uuid()),
        "b_id": pa.array([Decimal("260.00"), None, Decimal(7)]),
        "c_id": pa.array([2**64 - 1, 2**63, 5], pa.uint64()),
        "d_id": pa.array([b"x", b"y", None], pa.large_binary()),
        "e_ids": pa.array([[1, None], [2, 3], [4, 5]], pa.list_(pa.int16(), 2)),
    }
    rest = {"request_id": [1, 2, 3], "label": [0, 1, 0]}
    pq.write_table(pa.table(typed | rest), "a.parquet")
    text = {name: column.to_pylist() for name, column in typed.items()}
    text |= {"d_id": ["x", "y", ""], "e_ids": ["1", "2|3", "4|5"]}
    assert read("a.parquet") == read(write_csv(tmp_path / "a.csv", text | rest))


def test_folders_globs_and_uris(clean, tmp_path, capsys):
    root = tmp_path / "logs (copy) é"
    for day in range(4):
        (root / f"day={day // 2}").mkdir(parents=True, exist_ok=True)
        part = {name: own[10 * day : 10 * day + 10] for name, own in LOG.items()}
        write_csv(root / f"day={day // 2}" / f"part-{day}.csv", part)
    (root / "_SUCCESS").write_text("done")
    (root / "day=1" / "part-4.csv").write_text(",".join(LOG))
    for pattern in (root, f"{root}/*/part-?.csv", "logs*/**/*.csv", root.as_uri()):
        assert read(pattern) == read(clean)
    assert read(f"file://{tmp_path}/l*/day=[01]/*") == read(clean)
    assert "part-4.csv" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"Cannot read logs\*/\*.tsv: No such file"):
        read("logs*/*.tsv")
    (root / "day=1" / "part-5.csv").symlink_to("gone.csv")
    with pytest.raises(ValueError, match=r"part-5\.csv is a broken link"):
        read(root)
    (root / "day=1" / "part-5.csv").rename(root / "day=2")
    for pattern in (f"{root}/*/*.csv", f"{root}/**/*.csv"):
        with pytest.raises(ValueError, match="day=2 is a broken link"):
            read(pattern)


def test_the_working_folder_is_no_pattern(clean, tmp_path, monkeypatch):
    for name, columns in {"exp[1]": LOG, "exp1": {k: v[:5] for k, v in LOG.items()}}.items():
        (tmp_path / name / "logs").mkdir(parents=True)
        write_csv(tmp_path / name / "logs" / "a.csv", columns)
    expected = read(clean)
    monkeypatch.chdir(tmp_path / "exp[1]")
    for pattern in ("logs/*.csv", "*/a.csv", "./l?gs", "logs/../logs/[a].csv"):
        assert read(pattern) == expected
    (tmp_path / "exp[1]" / "logs" / "a.csv").unlink()
    with pytest.raises(ValueError, match="No such file"):
        read("logs/a.csv")


@pytest.mark.parametrize(
    ("name", "cell", "message"),
    [
        ("price", "12,5", "line 33, column 5: expected a plain .* '12,5' under price. .* point"),
        ("price", "1e99", "line 33, column 5: expected a plain number"),
        ("clicked", "2", "line 33, column 7: expected a label, 0 or 1"),
        ("clicked", None, "line 33, column 7: .* found nothing"),
        ("sample_weight", "-1", "line 33, column 6: expected a weight"),
        ("user_id", "1.23E+15", "line 33, column 2: expected an id with all its digits"),
    ],
)
def test_a_bad_cell_is_named_with_file_line_and_column(tmp_path, name, cell, message):
    columns = {name: list(own) for name, own in LOG.items()}
    columns["country"][3], columns[name][30] = "two\nlines", cell
    with pytest.raises(ValueError, match=f"bad.csv, {message}"):
        read(write_csv(tmp_path / "bad.csv", columns))


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (b"1,2,3\n", "line 42: 3 columns, not 7"),
        (b'1,2,"Peru,war,3,1,0', "line 42: a quote is not closed"),
        (b'1,2,"Peru, Lima,war,3,1,0\n1,2,"Peru",war,3,1,0\n', "line 42: a quote is not closed"),
        (b"1,2,Per\xfa,war,3,1,0\n", "line 42 is not UTF-8"),
        (b"Total,,,,800,50,1\n", "line 42 holds totals"),
    ],
)
def test_a_bad_row_is_named(clean, ending, message):
    clean.write_bytes(clean.read_bytes() + ending)
    with pytest.raises(ValueError, match=f"clean.csv, {message}"):
        read(clean)


def test_damaged_and_unlike_files_are_named(clean, tmp_path):
    pq.write_table(pa.table(LOG | {"clicked": [0] * 20 + [3] * 20}), "a.parquet")
    (tmp_path / "b.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-20])
    (tmp_path / "c.gz").write_bytes(gzip.compress(clean.read_bytes())[:-30])
    write_csv(tmp_path / "d.csv", {name: own for name, own in LOG.items() if name != "price"})
    messages = {
        "a.parquet": "a.parquet, row 21, column 7: expected a label",
        "b.parquet": "Cannot read b.parquet",
        "c.gz": "Cannot read c.gz",
        "d.csv": "d.csv has no column 'price'. Its columns are request_id, ",
    }
    for name, message in messages.items():
        with pytest.raises(ValueError, match=message):
            read(clean, name)


def test_rows_and_lines_are_found_as_pythons_csv_finds_them(monkeypatch):
    draw = random.Random(0)
    for _ in range(200):
        monkeypatch.setattr("tpurec.training.inputs.files.records.CHUNK_BYTES", draw.randint(1, 30))
        cells = ["x" + "".join(draw.choices('ab,"\r\n ', k=draw.randint(0, 5))) for _ in range(9)]
        text = io.StringIO(newline="")
        for _ in range(6):
            row = io.StringIO(newline="")
            csv.writer(row).writerow(draw.sample(cells, draw.randint(0, 3)))
            text.write(row.getvalue()[:-2] + draw.choice(["\n", "\r\n", "\r"]))
        expected, reader, line = [], csv.reader(io.StringIO(text.getvalue(), newline="")), 1
        for row in reader:
            expected += [(line, len(row))] * bool(row)
            line = reader.line_num + 1
        chunks = read_records(io.BytesIO(text.getvalue().encode()), "", ",", 0, 1)
        assert [
            pair for own in chunks for pair in zip(own.lines, own.widths, strict=True)
        ] == expected


def test_cells_are_those_that_pythons_csv_finds():
    draw = random.Random(0)
    forms = ["", "", "7", "é" * 40, 'a"b', ' "a"', '""', '"a"b"', '"a,b"', '"""a"",\r\n"""', '","']
    for _ in range(100):
        usual = forms[: draw.choice([4, len(forms)])]
        rows = [draw.choices(usual, k=draw.randint(0, 6)) for _ in range(draw.randint(2, 80))]
        for row in rows:
            row.insert(draw.randint(0, len(row)), "x")
        text = draw.choice(["\n", "\r\n", "\r"]).join(map(",".join, rows)) + "\n"
        found = []
        for records in read_records(io.BytesIO(text.encode()), "", ",", 0, 1):
            grid = Grid.of(records.text, records.widths, ",", 7)
            columns = [grid.columns([place]).to_arrow().to_pylist() for place in range(7)]
            found += map(list, zip(*columns, strict=True))
        expected = csv.reader(io.StringIO(text, newline=""))
        assert found == [
            [cell or None for cell in row] + [None] * (7 - len(row)) for row in expected
        ]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_file_is_counted_alike_in_any_parts(tmp_path, monkeypatch, ending):
    cells = ["a", f'"b{ending}0,c{ending}"', "d" * 70, '"e"""']
    rows = [f"{n % 2},{random.Random(n).choice(cells)}{ending}" for n in range(60)]
    text = f"label,city{ending}" + "".join(row + f",{ending}" * ("a" in row) for row in rows)
    (tmp_path / "a.csv").write_bytes(text.encode())
    checksum = zlib.crc32((repr(["label", "city"]) + "".join(rows)).encode())
    for chunk in (7, 32, 101):
        monkeypatch.setattr("tpurec.training.inputs.files.records.CHUNK_BYTES", chunk)
        found = []
        for chunks in (1000, 1, 3):
            monkeypatch.setattr("tpurec.training.inputs.files.records.PART_CHUNKS", chunks)
            (source,) = open_dataset(["a.csv"]).sources
            found.append((source._index.oddities, source._marks.tolist()))
            assert (source.rows, source.fingerprint) == (60, checksum)
        assert found[0] == found[1] == found[2]


def test_bytes_and_lines_are_counted_past_32_bits():
    records = next(read_records(io.BytesIO(b"a,b\nc,d\n"), "", ",", 2**33, 2**32))
    assert (records.starts[1], records.lines[1]) == (2**33 + 4, 2**32 + 1)


def test_a_row_that_changed_after_counting_is_named(clean):
    data = open_dataset([clean])
    columns = infer_columns(data, Choices())
    clean.write_bytes(clean.read_bytes().rstrip() + b",1,2\n")
    with pytest.raises(ValueError, match=r"clean\.csv, line 41: 9 columns, not 7"):
        list(parsed(data, columns))
