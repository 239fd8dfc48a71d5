"""Separators, headers and quotes: each row is read once, with the right cells."""

import csv
import io
import random
import time
from dataclasses import fields
from pathlib import Path

import pytest

from tpurec.planners.files.delimited import read_delimited
from tpurec.planners.files.dialects import NO_HINTS, read_dialect
from tpurec.training.inputs.columns.choices import Choices
from tpurec.training.inputs.files.datasets import open_dataset
from tpurec.training.inputs.files.readings import Reading
from tpurec.training.job import JobSettings
from tpurec.training.notes import say
from tpurec.training.splits import learn_encoding, open_splits

NAMES = ["label", "user", "title", "price"]
ROWS = [[str(n % 2), str(7 * n), f"t{n % 5}", f"{n}.5"] for n in range(60)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tpurec.training.inputs.files.records.CHUNK_BYTES", 90)
    monkeypatch.setattr("tpurec.training.inputs.files.records.PART_CHUNKS", 2)


def joined(rows, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def opened(text, *expected, separator=None, header=None):
    Path("a").write_bytes(text.encode())
    return open_dataset(["a"], expected, Reading.of(separator, header))


def read(text, *expected, **flags):
    """The names, and then the rows."""
    data = opened(text, *expected, **flags)
    names = list(filter(None, data.sources[0].names))
    pieces = [piece() for piece in data.pieces(names)]
    columns = [[cell or "" for own in pieces for cell in own[name].to_pylist()] for name in names]
    return [names, *map(list, zip(*columns, strict=True))]


def read_as_the_planner(text):
    names, rows = read_delimited(io.BytesIO(text.encode()), Path("a"), NAMES, NO_HINTS, 2**20)
    names = list(filter(None, names))
    return [names, *([cells.get(name, "") for name in names] for _, cells in rows if cells)]


def as_r_writes(separator):
    rows = ([f'"{n}"', *row[:2], f'"{row[2]}"', row[3]] for n, row in enumerate(ROWS, 1))
    return joined([[f'"{name}"' for name in NAMES], *rows], separator)


SAVED = {
    **{repr(own): joined([NAMES, *ROWS], own) for own in (" ", "   ", "::", "\x01", "\t", ";")},
    "aligned": joined(([f"{cell:>7}" for cell in row] for row in [NAMES, *ROWS]), "", "  \r\n"),
    "R": as_r_writes(" "),
    "R with commas": as_r_writes(","),
    "R without quotes": as_r_writes("\t").replace('"', ""),
    "RecBole": joined([["label:float", "user:token", "title:token_seq", "price"], *ROWS], "\t"),
    "joined files": "".join("\ufeff" + joined([NAMES, *ROWS[n : n + 20]]) for n in (0, 20, 40)),
    "joined, with ::": joined([NAMES, *ROWS[:9], NAMES, *ROWS[9:], NAMES], "::", "\r\n")[:-2],
}


@pytest.mark.parametrize("form", SAVED)
def test_the_job_and_the_planner_read_the_same_cells(form):
    assert read(SAVED[form]) == read_as_the_planner(SAVED[form]) == [NAMES, *ROWS]


@pytest.mark.parametrize("separator", [" ", "::", "\x01"])
def test_other_separators_without_a_header_and_inside_cells(separator):
    rows = [[*row[:2], "a|b:c" if n % 2 else "a", row[3]] for n, row in enumerate(ROWS)]
    text = joined(rows, separator).replace("a|b:c", f'"x{separator * 2}""y"', 1)
    rows[1][2] = f'x{separator * 2}"y'
    assert read(text) == [[f"column_{n}" for n in (1, 2, 3, 4)], *rows]
    assert opened(text).sources[0].separator == separator


def test_two_spaces_may_hold_an_empty_cell():
    rows = [[row[0], row[1] * (n % 3 > 0), *row[2:]] for n, row in enumerate(ROWS)]
    assert read(joined([NAMES, *rows], " ")) == [NAMES, *rows]


def test_spaces_in_cells_separate_nothing():
    rows = [[row[0], "2024-01-05 9:30"] for row in ROWS]
    for separator in ",\t;":
        assert read("Clicks\n" + joined(rows, separator))[1:] == rows
    for text in ("a big click here", "view|click|buy"):
        rows = [[row[0], row[1], text] for row in ROWS]
        assert read(joined(rows))[1:] == rows
    assert read("city\n" + "New York\nSan Jose\n" * 9, "city")[:2] == [["city"], ["New York"]]


@pytest.mark.parametrize("top", ["", "label;a;b\n", "Clicks, by day, 2024\n"])
def test_decimal_commas_stand_between_semicolons(top):
    rows = [[row[0], f"{row[1]},5", "0,25"] for row in ROWS]
    assert read(top + joined(rows, ";"))[1:] == rows


def test_a_wide_row_that_ends_in_a_time_is_judged_quickly():
    start = time.process_time()
    head = ("0.25," * 20_000 + "2024-01-01 9:30\n") * 3
    dialect, _ = read_dialect(head.encode(), "a", (), NO_HINTS)
    assert (dialect.separator, len(dialect.titles)) == (",", 20_001)
    assert time.process_time() - start < 5


def test_types_in_the_header():
    text = "user_id:token\ttags:token_seq\tRating:float\tv:float_seq\tx\n1\ta b\t3\t0.5 1\t7\n"
    (source,) = opened(text).sources
    assert source.names == ["user_id", "tags", "rating", "v", "x"]
    kinds = ["sparse", "sparse_list", "dense", "dense_list", None]
    assert list(map(source.declared, source.names)) == kinds
    assert (source.place("rating:float"), source.declared("rating:float")) == (2, "dense")


@pytest.mark.parametrize(
    ("names", "expected"),
    [("click,101,121,205", ()), ("bought,sold,121,205", ()), ("100,101,121,205", ("101",))],
)
def test_names_may_be_numbers(names, expected):
    rows = [[row[0], row[1], row[1], row[3]] for row in ROWS]
    assert read(f"{names}\n{joined(rows)}", *expected) == [names.split(","), *rows]


@pytest.mark.parametrize(
    "first",
    [[["1", "unknown", "missing", "2.5"]], [["7", "", "", ""]] * 55, [["", "", "", "0.5"]]],
)
def test_first_rows_with_gaps_are_data(first):
    rows = [*first, *([row[0], row[1], row[1], row[3]] for row in ROWS)]
    assert read(joined(rows))[1:] == rows


def test_a_first_row_that_numbers_the_columns_is_told(capsys):
    assert read("0,1,2,3\n" + joined(ROWS))[1:] == ROWS
    assert "if it is data, give --no-header" in capsys.readouterr().err


def test_empty_columns_after_the_last_hide_no_header():
    text = joined([NAMES, *ROWS], end=",,,,,,\n")
    assert read(text) == read_as_the_planner(text) == [NAMES, *ROWS]


@pytest.mark.parametrize("title", ["Ads, v2, 2024, 3", "1,Tables", "user,4096,8,8", '"big model'])
def test_the_planner_finds_its_names_below_any_title(title):
    assert read_as_the_planner(f"{title}\n" + joined([NAMES, *ROWS])) == [NAMES, *ROWS]


def test_quoted_names_before_a_cell_too_many_are_no_row_index():
    with pytest.raises(ValueError, match="line 2 has 4 cells"):
        read_as_the_planner('user,price,label\n"a",1,500,0\n"b",2,500,1\n')


@pytest.mark.parametrize(("separator", "joint"), [(";", ","), (",", ";")])
def test_a_label_tells_the_separator_from_that_of_a_list(separator, joint):
    rows = [[*row[:2], joint.join([row[1]] * 4)] for row in ROWS]
    assert read(joined(rows, separator))[1:] == rows


def test_times_of_day_are_no_libsvm_pairs():
    rows = [[row[0], f"{n % 24}:{n:02}"] for n, row in enumerate(ROWS)]
    assert read(joined(rows, "\t"))[1:] == rows


def test_the_flag_lets_single_spaces_hold_a_late_empty_cell():
    rows = [*ROWS * 40, ["1", "", "t", "2"]]
    assert read(joined(rows, " "), separator="space")[1:] == rows


def test_flags_override_what_is_inferred():
    assert read(joined([NAMES, *ROWS], "<é>"), separator="<é>") == [NAMES, *ROWS]
    assert read("a\x02b,c\n1\x022,3\n", separator=r"\x02") == [["a", "b,c"], ["1", "2,3"]]
    assert read("5,7\n1,2\n", header=True) == [["5", "7"], ["1", "2"]]
    assert read("a,b\nc,d\n", header=False)[1:] == [["a", "b"], ["c", "d"]]
    assert read("1 2:1\n0 3:1\n", separator="space")[1:] == [["1", "2:1"], ["0", "3:1"]]


@pytest.mark.parametrize(
    ("text", "label", "message"),
    [
        (joined(ROWS, "~"), "column_1", "only one column.*give --separator"),
        (joined([NAMES, *ROWS], "~"), None, "only one column.*give --separator"),
        ("5,7\n1,2\n0,3\n", None, "no header.*give --header"),
        ("buy,7\n1,2\n0,3\n", "column_1", "found 'buy'.*give --header"),
        ("a,b\nc,d\ne,f\n", "column_1", "give --no-header"),
        ("1 2,5\n0 3,5\n" * 3, "column_1", "separator is not ','"),
        ("label,a\n1,2,3\n1,2,3\n", None, "separator is ','.*header must have a name for each"),
        ("label,a,b\n1,2,3\nb,label,a\n3,1,2\n", None, "line 3: the header comes again"),
    ],
)
def test_the_message_names_the_separator_or_the_header(text, label, message):
    Path("a").write_text(text)
    settings = JobSettings(data=("a",), columns=Choices(label=label))
    with pytest.raises(ValueError, match=message):
        learn_encoding(open_splits(settings), settings)


@pytest.mark.parametrize("separator", ["\t", ",", "::"])
@pytest.mark.parametrize("place", [2, 3])
@pytest.mark.parametrize("rows", [(0, 1), (3, 5), (10, 50), (50, 10), (59, 2)])
def test_a_stray_quote_is_text(separator, place, rows, capsys):
    table = [[*row[:2], row[3]] for row in [NAMES, *ROWS]]
    for row in table:
        row.insert(place, "title" if row[0] == "label" else "plain")
    table[1 + rows[0]][place], table[1 + rows[1]][place] = '"Live at last', 'Single 7"'
    assert read(joined(table, separator)) == table
    assert f"is read as text. The first is in a, line {rows[0] + 2}." in capsys.readouterr().err
    if rows[0] < 59:
        assert read_as_the_planner(joined(table, separator)) == table


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('label\ta\tb\tc\n1\tx\ty\t2\n0\t"Live\t7"\t3\n', 3),
        ('label,a,b\n1,x,2\n1,"Live, at last,2\n0,x,3\n0,x,3\n1,7",4\n', 3),
        ('label,a\nyes,x\nyes,"Live\nno,7"\n', 3),
    ],
)
def test_a_quote_that_may_be_stray_is_refused(text, line):
    with pytest.raises(ValueError, match=f"line {line}: a quote opens a cell that would swallow"):
        read(text)


@pytest.mark.parametrize("separator", ["\t", ",", ";", " "])
def test_quoted_cells_of_several_lines_stay_whole(separator):
    draw = random.Random(0)
    for place in range(4):
        words = ["Main St", "\n", "\r\n", '"', ", ", "; ", "Ohio"]
        table = [["label", "user", "price"], *([*row[:2], row[3]] for row in ROWS * 5)]
        for row in table:
            text = "".join(["a", *draw.choices(words, k=draw.randint(0, 12))])
            row.insert(place, "text" if row[0] == "label" else text)
        assert read(as_csv(table, delimiter=separator)) == table


def as_csv(rows, **options):
    csv.writer(file := io.StringIO(newline=""), **options).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize(
    "cell", ["7 Main St\n12, 3, Ohio", "Main St\nSalem, OH, USA", "[0.1, 0.2,\n 0.3, 0.4,\n 0.5]"]
)
def test_cells_that_look_like_rows_stay_whole_where_the_writer_quotes(cell):
    every = [[*row[:2], cell] for row in ROWS]
    one = [[*row[:2], cell if n == 40 else "a, b"] for n, row in enumerate(ROWS)]
    for rows in (every, one):
        table = [NAMES[:3], *rows]
        assert read(as_csv(table)) == read_as_the_planner(as_csv(table)) == table
        assert read(as_csv(rows))[1:] == rows


def test_a_header_in_quotes_has_them_trusted(capsys):
    rows = [[*row[:2], "a\n1,2,b" if n == 40 else "a"] for n, row in enumerate(ROWS)]
    assert len(read("label,user,title\n" + as_csv(rows))) == 62
    assert "put quotes around each name of the header" in capsys.readouterr().err
    text = '"label","user","title"\n' + as_csv(rows)
    assert read(text)[1:] == read_as_the_planner(text)[1:] == rows


def test_the_planner_keeps_a_note_of_several_lines_whole():
    table = [NAMES[:3], ["1", "7", "see\nthis, that, and more"], ["0", "8", "x"]]
    assert read_as_the_planner(as_csv(table)) == table


def test_the_planner_refuses_a_quote_that_only_a_later_cell_closes():
    with pytest.raises(ValueError, match="line 2: a quote is not closed"):
        read_as_the_planner('user,title\na,"Live\nb,x\nc,"Best" of\n')


def test_a_cell_of_several_lines_counts_for_no_other_separator():
    rows = [["x\ny" if n == 2 else "x", row[0], "3;4"] for n, row in enumerate(ROWS)]
    assert read(as_csv(rows, delimiter="|"))[1:] == rows


def test_stray_quotes_swallow_no_run_of_rows_where_the_writer_quotes_commas():
    marks = {1: "a, b", 2: "a, b", 3: "a, b", 10: '"Live', 50: '7"'}
    rows = [[*row[:2], marks.get(n, "a")] for n, row in enumerate(ROWS)]
    assert read(joined([NAMES[:3], *rows]).replace("a, b", '"a, b"'))[1:] == rows


def test_many_stray_quotes_prove_nothing():
    marks = {0: '"Live', 5: '7"'}
    rows = [[*row[:2], marks.get(n % 10, "a")] for n, row in enumerate(ROWS)]
    assert read(joined([NAMES[:3], *rows]))[1:] == rows


def test_names_are_said_escaped(capsys):
    say("a\x1b[8m\x9b\u202e\r\né")
    assert capsys.readouterr().err == "a\\x1b[8m\\x9b\\u202e\\r\né\n"


def test_every_count_has_a_limit():
    counts = [own.name for own in fields(JobSettings) if own.type in (int, int | None)]
    semantic = {"task": "next-item", "model": "semantic", "data": ("events.csv",)}
    for name in set(counts) - {"seed"}:
        task = {} if name in ("streams", "shuffle_rows", "evict_after") else semantic
        with pytest.raises(ValueError, match="and the limit is"):
            JobSettings(decay="linear", out="run", **task, **{name: 10**20})


def test_any_text_is_read_within_its_bounds_or_refused():
    draw = random.Random(0)
    for separator in [",", "\t", "::", " "] * 150:
        parts = [separator, separator, "1", "1", '"', '""', "\n", "\r", ":", " ", "a"]
        rows = ("".join(draw.choices(parts, k=draw.randint(3, 7))) for _ in range(2))
        text = joined([NAMES[:2], ["1", "2"]], separator) + "\n".join(rows)
        try:
            found = read(text, separator=separator)
        except ValueError as error:
            assert str(error).startswith("a, line")
        else:
            ones = sum(cell.count("1") for row in found[1:] for cell in row)
            assert found[0] != NAMES[:2] or ones == text.count("1")
