"""Which files are read, and in what order."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tpurec.training.inputs.files.datasets import open_dataset
from tpurec.training.inputs.files.readings import Reading
from tpurec.training.job import JobSettings
from tpurec.training.run_folder.folder import check_same_job
from tpurec.training.splits import open_splits

DAYS = [f"logs/day_{n}.csv" for n in (1, 2, 9, 10, 11)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith(".parquet"):
        pq.write_table(pa.table(text or {"label": [0, 1], "x": [path, path]}), path)
    else:
        Path(path).write_text(f"label,x\n0,{path}\n1,{path}\n" if text is None else text)


def names(data):
    return [source.name.removeprefix(f"{Path.cwd()}/") for source in data.sources]


def found(*patterns):
    return names(open_dataset(patterns))


def trained_on(*patterns, resumed=None):
    return names(open_splits(JobSettings(data=patterns), resumed).train)


def test_numbers_go_in_their_order(capsys):
    for path in DAYS:
        write(path)
    assert found("logs") == found("l*/day_*") == trained_on(*sorted(DAYS)) == DAYS
    said = capsys.readouterr().err
    assert "Reading logs/day_2.csv before logs/day_11.csv" in said
    assert "Read 10 rows from 5 file(s)" in said
    assert trained_on(*DAYS[::-1]) == DAYS[::-1]
    assert trained_on(DAYS[3], DAYS[1]) == [DAYS[3], DAYS[1]]


def test_a_file_is_read_once(capsys):
    for path in DAYS:
        write(path)
    Path("latest").symlink_to(DAYS[-1])
    assert found("logs/day_?.csv", "logs/day_1*", "latest") == DAYS
    assert "2 file(s) are named twice" in capsys.readouterr().err
    open_splits(JobSettings(data=("logs",), test=("latest",)))
    assert "latest has the same rows as" in capsys.readouterr().err


def commit(version, *actions):
    write(f"lake/t/_delta_log/{version:020}.json", "\n".join(map(json.dumps, actions)))


def add(path, **fields):
    return {"add": {"path": path, **fields}}


@pytest.fixture
def delta():
    for name in ("d=a b/old", "d=a b/z", "d=a b/new", "uncommitted"):
        write(f"lake/t/{name}.parquet")
    commit(0, add("d=a%20b/old.parquet"), add("d=a%20b/z.parquet", modificationTime=1))
    removal = {"remove": {"path": "d=a%20b/old.parquet"}}
    commit(1, add("d=a%20b/new.parquet", modificationTime=2), removal)
    return ["lake/t/d=a b/z.parquet", "lake/t/d=a b/new.parquet"]


def test_a_delta_table_gives_its_live_files_however_it_is_reached(delta):
    for pattern in ("lake", "lake/t", "lake/t/d=a b", "lake/**/*.parquet", "lake/*/*/*"):
        assert found(pattern) == delta
    assert sorted(found(*Path("lake/t").iterdir())) == sorted(delta)
    assert sorted(found(*Path("lake/t/d=a b").iterdir())) == sorted(delta)
    Path("latest").symlink_to("lake/t/d=a b")
    assert found("latest") == ["latest/z.parquet", "latest/new.parquet"]
    with pytest.raises(ValueError, match="not live in the Delta table"):
        found("lake/t/d=a b/old.parquet")
    Path(delta[0]).unlink()
    for pattern in ("lake", "lake/*/*/*"):
        with pytest.raises(ValueError, match=r"lists .*z\.parquet, which is missing"):
            found(pattern)


def test_a_delta_log_is_read_from_its_last_whole_checkpoint(delta):
    log = "lake/t/_delta_log"
    Path(f"{log}/{0:020}.json").unlink()
    with pytest.raises(ValueError, match="lacks version 0"):
        found("lake")
    for part, name in enumerate(["old", "z"], 1):
        added = [{"path": f"d=a%20b/{name}.parquet", "modificationTime": 1}, None]
        write(f"{log}/{0:020}.checkpoint.{part:010}.{2:010}.parquet", {"add": added})
    write(f"{log}/{1:020}.checkpoint.{1:010}.{2:010}.parquet", {"add": [{"path": "half"}]})
    assert found("lake") == delta


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (add("d=a%20b/z.parquet", deletionVector={"cardinality": 1}), "deletion vectors"),
        ({"metaData": {"configuration": {"delta.columnMapping.mode": "id"}}}, "column mapping"),
        ({"protocol": {"readerFeatures": ["catalogManaged"]}}, "catalogManaged"),
        (add("s3://other/a.parquet"), "outside its folder"),
        ({"add": 3}, "is damaged"),
    ],
)
def test_what_a_delta_table_has_beyond_files_is_refused(delta, action, message):
    commit(2, action)
    with pytest.raises(ValueError, match=message):
        found("lake")


@pytest.mark.parametrize(
    ("marker", "kind"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/1.commit", "Hudi")]
)
def test_other_table_formats_are_refused(marker, kind):
    write("lake/a.parquet")
    write("lake/t/data/b.parquet")
    write(f"lake/t/{marker}", "{}")
    for pattern in ("lake", "lake/t/data", "lake/t/*/*.parquet", "lake/t/data/b.parquet"):
        with pytest.raises(ValueError, match=f"{kind} table.*Export"):
            found(pattern)
    assert found("lake/a.parquet")


def test_a_streaming_querys_failed_batches_are_left_out():
    write("out/d=1/a.csv")
    write("out/d=1/b.csv")
    write("out/_spark_metadata/0", 'v1\n{"path": "hdfs://x/out/d=1/b.csv", "action": "add"}')
    assert found("out") == ["out/d=1/b.csv"]


def test_a_run_of_the_first_release_keeps_its_order_names_and_rows():
    for path in DAYS:
        write(path)
    assert trained_on("logs", resumed={}) == trained_on(*sorted(DAYS), resumed={}) == sorted(DAYS)
    assert names(open_dataset(["logs"], (), Reading.of(None, None, {}))) == sorted(DAYS)
    write("a", "click,101,121\n1,2,3\n0,2,3\n")
    assert open_dataset(["a"], (), Reading.of(None, None, {})).sources[0].has("column_3")
    write("b", 'label:float,x\n1,"a\n0,b\n0,c"\nlabel:float,x\n')
    (source,) = open_dataset(["b"], (), Reading.of(None, None, {}, resumes=True)).sources
    assert (source.rows, source.fingerprint) == (2, 1521558562)


def test_a_run_keeps_its_flags():
    write("a", "5~7\n1~2\n0~3\n")
    first = open_splits(JobSettings(data=("a",), separator="~", header=True)).train
    run = json.loads(json.dumps({"reading": first.reading.to_json()}))
    assert open_splits(JobSettings(data=("a",)), run).train.sources[0].names == ["5", "7"]
    jobs = (
        {"settings": own.flags(), "data": {}} for own in (first.reading, Reading.of(",", None, run))
    )
    with pytest.raises(ValueError, match='--separator was "~" and is now ","'):
        check_same_job("Cannot resume", *jobs)
    with pytest.raises(ValueError, match="are for text files"):
        open_splits(JobSettings(separator="~"))
