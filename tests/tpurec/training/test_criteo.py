import gzip

import numpy as np
import pytest

from tpurec.training.inputs.columns.keys import MISSING
from tpurec.training.inputs.samples import read_criteo_head

ROWS = [
    ["1", "5", "-1", "", *["7"] * 10, "abc01e23", "", "00000e12", *["ffffffff"] * 23],
    ["0", "", "260", "0", *["1"] * 10, *["0123beef"] * 24, "", ""],
]
HEADER = ["Label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]


def text(rows=ROWS, separator="\t", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def read(tmp_path, content):
    path = tmp_path / "clicks.tsv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_criteo_head(path)


SAVED_FORMS = {
    "clean": text(),
    "commas": text(separator=","),
    "semicolons and CRLF": text(separator=";", end="\r\n"),
    "byte order mark": "\ufeff" + text(),
    "upper case": text().upper(),
    "no last line end": text()[:-1],
    "empty rows": "\n" + text([ROWS[0], [""] * 40, [" "], ROWS[1]]) + "\n",
    "title and header": "Clicks, day 1, 2014\n\n" + text([HEADER, *ROWS]),
    "numbered header": text([list(map(str, range(40))), *ROWS], ","),
    "id columns": text([["", "Id", *HEADER], *(["3", "17", *row] for row in ROWS)], ","),
    "columns reversed": text([row[::-1] for row in (HEADER, *ROWS)], ";"),
    "dated title": text([["Exported", "24.12.2014", "3", *[""] * 37], *ROWS]),
    "closing separators": text(end="\t\n"),
    "quoted": text([[f'"{cell}"' for cell in row] for row in ROWS], ", "),
    "floats": text().replace("260", "260.0"),
    "trailing tabs stripped": text().replace("\t\t\n", "\n"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_files_as_users_save_them(tmp_path, form):
    log = read(tmp_path, SAVED_FORMS[form])
    assert log.labels.tolist() == [1, 0]
    np.testing.assert_array_equal(log.dense[:, :4], [[5, -1, np.nan, 7], [np.nan, 260, 0, 1]])
    assert log.ids[0, :4].tolist() == [0xABC01E23, MISSING, 0xE12, 0xFFFFFFFF]
    assert log.ids[1, -3:].tolist() == [0x0123BEEF, MISSING, MISSING]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("1 3:1 7:1\n", "line 1: 3 columns, not 40"),
        (text([HEADER]), "no rows"),
        (gzip.compress(text().encode(), mtime=0), "not UTF-8"),
        ("user,movie,rating\n1,2,4.0\n", "line 2: 3 columns, not 40"),
        (text() + "\n1\t2\t3\n", "line 4: 3 columns"),
        (text() + text()[:120], "line 3: 2[0-9] columns"),
        (text([[*row, "x"] for row in ROWS]), "line 1: 41 columns"),
        (text([["2", *ROWS[0][1:]]]), "line 1, column 1: expected a label"),
        (text([["label", *ROWS[0][1:]], ROWS[1]]), "line 1, column 1: expected a label"),
        (text().replace("260", "2,6"), "line 2, column 3: .* '2,6'"),
        (text().replace("260", "4.382"), "line 2: the point in 4.382 may mark"),
        (text().replace("260", "inf"), "line 2, column 3"),
        (text().replace("abc01e23", "6.80E+65"), "line 1, column 15: .*hexadecimal"),
        (text([[*HEADER[1:], "click", "day"], *ROWS]), "line 2: 40 columns, not 41"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_named_with_line_and_column(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"clicks.tsv.*{message}"):
        read(tmp_path, content)


def test_line_numbers_carry_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("tpurec.training.inputs.files.records.CHUNK_BYTES", 100)
    assert len(read(tmp_path, text() * 5)) == 10
    with pytest.raises(ValueError, match="line 11"):
        read(tmp_path, text() * 5 + "oops\n")


def test_real_files_give_rows_of_the_clean_one(shared_data):
    def rows(path):
        log = read_criteo_head(path)
        return [row.tobytes() for row in np.c_[log.labels, np.nan_to_num(log.dense), log.ids]]

    clean = rows(shared_data / "criteo" / "criteo.tsv")
    assert len(clean) == 42_032
    for path in (shared_data / "criteo" / "as-found").iterdir():
        found = rows(path)
        assert len(found) in (200, 300)
        assert set(found) <= set(clean), path.name
