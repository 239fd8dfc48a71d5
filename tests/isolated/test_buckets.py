"""Data, checkpoints, runs and exports at gs:// URIs, against the emulator."""

import copy
import io
import json
from collections import Counter
from dataclasses import replace

import plays
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torchrec
from checkpointed import Ranker, assert_equal_weights, batches
from logs import impressions, write_csv
from safetensors.torch import load as load_safetensors
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from twins import eager_step, fuse, table

import tpurec
from tpurec import buckets
from tpurec.checkpoints import DamagedCheckpoint
from tpurec.checkpoints.saving import Writer
from tpurec.training.inputs.files.datasets import open_dataset
from tpurec.training.inputs.files.locations import locate
from tpurec.training.job import JobSettings, run_job
from tpurec.training.run_folder.folder import RunFolder

pytestmark = pytest.mark.usefixtures("quick_xla")

LOGS = ["a.csv", "day=1/b.csv", "day=1/hour=1%3A00/c #1.csv", "day=2/d.csv"]


def found(pattern):
    return [own.name.removeprefix("gs://bkt/logs/") for own in locate([pattern])]


@pytest.mark.parametrize("markers", [[], ["", "/", "/day=1/", "/day=2", "/empty/"]])
def test_every_file_below_a_folder_is_found(cloud, markers):
    others = ["logs/_SUCCESS", "logs/_temporary/0/e.csv", "logs/.f.csv", "logs2/g.csv"]
    cloud.put({f"bkt/logs{marker}": b"" for marker in markers})
    cloud.put({f"bkt/{name}": b"x" for name in [*others, *(f"logs/{own}" for own in LOGS)]})
    for pattern, expected in {
        "": LOGS,
        "/": LOGS,
        "/*": LOGS,
        "/**/*.csv": LOGS,
        "/*/*.csv": LOGS[1::2],
        "/day=?": LOGS[1:],
        "/day=[2]/?.csv": LOGS[3:],
        "/day=1/hour=1%3A00": LOGS[2:3],
        "/day=1/hour=1%3A00/c #1.csv": LOGS[2:3],
        "/day%3D2/": LOGS[3:],
    }.items():
        assert found(f"gs://bkt/logs{pattern}") == expected, pattern
    assert len(found("gs://bkt")) == len(LOGS) + 1
    for missing in ("gs://bkt/log", "gs://bkt/logs/*.tsv", "gs://other/logs"):
        with pytest.raises(ValueError, match=f"Cannot read {missing[:10]}"):
            found(missing)


def test_a_folder_of_many_pages_is_read_whole_or_refused(cloud):
    cloud.put({f"bkt/logs/{n % 7}/{n}.csv": b"label,x\n1,2\n" for n in range(130)})
    assert len(open_dataset(["gs://bkt/logs"])) == 130
    cloud.set(refused=("read", "/77.csv"))
    with pytest.raises(ValueError, match=r"Cannot read gs://bkt/logs/0/77\.csv"):
        open_dataset(["gs://bkt/logs"])
    cloud.put({"bkt/logs": b"label,x\n1,2\n"})
    with pytest.raises(ValueError, match="both a file and a folder"):
        open_dataset(["gs://bkt/logs"])


def test_a_delta_table_gives_its_live_files(cloud):
    for name in ("old", "new"):
        pq.write_table(pa.table({"label": [0, 1]}), file := io.BytesIO())
        cloud.put({f"bkt/lake/t/d=1/{name}.parquet": file.getvalue()})
    cloud.put({f"bkt/lake/t/_delta_log/{0:020}.json": b'{"add": {"path": "d=1/new.parquet"}}'})
    for pattern in ("", "/t", "/t/d=1", "/t/*/*.parquet"):
        (source,) = open_dataset([f"gs://bkt/lake{pattern}"]).sources
        assert source.name.endswith("new.parquet")


def test_one_object_needs_no_right_to_list(cloud):
    cloud.put({"bkt/logs/a.csv": b"label,x\n1,2\n"})
    cloud.set(refused=("list", ""))
    assert len(open_dataset(["gs://bkt/logs/a.csv"])) == 1
    with pytest.raises(ValueError, match="Cannot read gs://bkt/logs"):
        open_dataset(["gs://bkt/logs"])


def test_a_row_group_comes_in_one_request(cloud):
    columns = {f"c{n}": torch.rand(200_000).numpy() for n in range(10)}
    pq.write_table(pa.table(columns), file := io.BytesIO(), row_group_size=100_000)
    cloud.put({"bkt/a.parquet": file.getvalue()})
    data = open_dataset(["gs://bkt/a.parquet"])
    cloud.requests("read")
    assert len(list(data.pieces(columns))) == 50
    assert len(cloud.requests("read")) <= 4  # to open it, its footer, and two groups


def trained(configs=None):
    model = tpurec.shard(Ranker(configs))
    fuse(torchrec.optim.RowWiseAdagrad, model.tables, lr=0.1)
    optimizer = torch.optim.Adam(model.head.parameters())
    eager_step(model, optimizer, *batches(1))
    return model, optimizer


def test_checkpoints_replace_each_other_and_write_each_object_once(cloud):
    cloud.put({"bkt/made/": b""})  # as the console makes a folder
    (model, optimizer), (other, theirs) = trained(), trained()
    tpurec.save("gs://bkt/made", other, theirs)
    assert max(Counter(cloud.requests("write")).values()) == 1
    tpurec.save("gs://bkt/made/", model, optimizer, extra={"step": 1}, wait=False).wait()
    assert len({name.split("/")[0] for name in cloud.names("bkt/made/arrays-")}) == 1

    cloud.set(refused=("write", "/c/"))
    before = cloud.get()
    with pytest.raises(OSError, match=r"Cannot save to gs://bkt/made.*Any earlier checkpoint"):
        tpurec.save("gs://bkt/made", other, theirs)
    assert cloud.get() == before

    assert tpurec.load("gs://bkt/made", other, theirs) == {"step": 1}
    for own in ((model, optimizer), (other, theirs)):
        eager_step(*own, *batches(1))
    assert_equal_weights(other, model)


def test_what_is_wrong_in_a_bucket_is_named(cloud):
    model, _ = trained()
    cloud.put({"bkt/mine/notes.txt": b"mine"})
    with pytest.raises(FileExistsError, match=r"gs://bkt/mine holds notes\.txt"):
        tpurec.save("gs://bkt/mine", model)
    with pytest.raises(FileNotFoundError, match="no checkpoint at gs://bkt/none"):
        tpurec.load("gs://bkt/none", model)
    with pytest.raises(FileNotFoundError, match="gs://other/c"):
        tpurec.save("gs://other/c", model)
    tpurec.save("gs://bkt/c", model)
    for name in ("checkpoint.json", "_METADATA"):
        cloud.set(refused=("read", name))
        with pytest.raises(PermissionError, match=f"{name}: .* Check the credentials"):
            tpurec.load("gs://bkt/c", model)
    cloud.set(refused=None)
    cloud.put({next(name for name in cloud.get() if name.endswith("t.weight/c/0/0")): None})
    with pytest.raises(DamagedCheckpoint, match="missing or damaged"):
        tpurec.load("gs://bkt/c", model)
    cloud.set(refused=("write", ""))
    with pytest.raises(PermissionError, match="storage-rw scope"):
        tpurec.save("gs://bkt/d", model)


def test_a_zonal_bucket_is_written_over_grpc():
    drivers = [buckets.kvstore_of(buckets.BucketPath(name))["driver"] for name in ("bkt", "rapid")]
    assert drivers == ["gcs", "gcs_grpc"]


def test_large_tables_travel_in_many_requests_at_once(cloud, large_tables):
    configs = [table("t", 640), table("u", 11, features="g")]
    (model, _), (other, _) = trained(configs), trained(configs)
    cloud.set(delay=0.1)
    tpurec.save("gs://bkt/c", model)
    tpurec.save_pretrained(model, "gs://bkt/export")
    for load in (tpurec.load, tpurec.from_pretrained):
        cloud.most_requests_at_once("read")
        torch.nn.init.zeros_(other.tables.embedding_bags["t"].weight)
        load("gs://bkt/c" if load is tpurec.load else "gs://bkt/export", other)
        assert_equal_weights(other, model)
        assert cloud.most_requests_at_once("read") > 8


def test_an_export_is_whole_or_the_old_one_stays(cloud):
    (model, _), (other, _) = trained(), trained()
    tpurec.save_pretrained(model, "gs://bkt/m", max_shard_bytes=150)
    assert_equal_weights(tpurec.from_pretrained("gs://bkt/m", copy.deepcopy(other)), model)
    with pytest.raises(FileExistsError, match="gs://bkt/m already exists"):
        tpurec.save_pretrained(other, "gs://bkt/m")

    before = cloud.get()
    torch.nn.init.constant_(model.tables.embedding_bags["u"].weight, float("inf"))
    with pytest.raises(ValueError, match="not finite"):  # in its last file
        tpurec.save_pretrained(
            model, "gs://bkt/m", overwrite=True, quantize="int8", max_shard_bytes=1
        )
    cloud.set(refused=("write", ""))
    with pytest.raises(PermissionError):
        tpurec.save_pretrained(other, "gs://bkt/m", overwrite=True)
    assert cloud.get() == before

    cloud.set(refused=None)
    cloud.put({"bkt/m/config.json": None, "bkt/m/.tpurec.partial": b""})  # as a kill leaves it
    tpurec.save_pretrained(other, "gs://bkt/m")
    assert cloud.names("bkt/m/") == ["config.json", "model.safetensors"]
    stock = Ranker()
    stock.load_state_dict(load_safetensors(cloud.get("bkt/m/model.safetensors")))
    assert_equal_weights(other, stock)

    tpurec.save_pretrained(other.tables, "gs://bkt/int8", quantize="int8")
    widened = tpurec.from_pretrained("gs://bkt/int8").state_dict()
    torch.testing.assert_close(widened, stock.tables.state_dict(), atol=0.01, rtol=0)
    cloud.put({"bkt/m/model.safetensors": cloud.get("bkt/m/model.safetensors")[:-1]})
    with pytest.raises(ValueError, match=r"gs://bkt/m/model\.safetensors is damaged"):
        tpurec.from_pretrained("gs://bkt/m", other)


def test_item_files_come_and_go_with_their_export(cloud, cli, tmp_path):
    run = plays.trained(tmp_path, "sasrec")
    cli("export", run, "-o", "model")
    cli("export", run, "-o", "gs://bkt/m")
    files = {file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()}
    assert {name: cloud.get(f"bkt/m/{name}") for name in cloud.names("bkt/m/")} == files
    assert len(files) == 4
    tpurec.save_pretrained(trained()[0], "gs://bkt/m", overwrite=True)
    assert cloud.names("bkt/m/") == ["config.json", "model.safetensors"]


@pytest.fixture
def settings(cloud, tmp_path):
    cloud.put({"bkt/logs/day=1/a.csv": write_csv(tmp_path / "a.csv", impressions()).read_bytes()})
    return JobSettings(
        "logs:WithDropout", data=("gs://bkt/logs",), batch_size=16, out="gs://bkt/run", devices=1
    )


def test_the_commands_give_in_a_bucket_what_they_give_on_a_disk(cloud, settings, cli, tmp_path):
    flags = ["train", "--json", "--model", settings.model, "--batch-size", 16, "--devices", 1]
    flags += ["--checkpoint-every", 2]
    expected = cli(*flags, "--data", "a.csv", "--out", "run")
    flags += ["--data", "gs://bkt/logs", "--out", "gs://bkt/run"]
    cli(*flags, "--max-steps", 6, "--profile")
    with pytest.raises(SystemExit, match="holds a run already"):
        cli(*flags)
    damaged = next(name for name in cloud.get() if "step-00000006" in name and "/c/" in name)
    cloud.put({damaged: b"junk"})
    cloud.put({"bkt/run/checkpoints/step-00000099/arrays-0123456789ab/x": b"left by a kill"})
    assert cli(*flags, "--resume")["logloss"] == expected["logloss"]
    assert "Trying the one before it" in cli.stderr and "Resuming after step 4" in cli.stderr
    steps = {name.split("/")[0] for name in cloud.names("bkt/run/checkpoints/")}
    assert steps == {"step-00000008", "step-00000010"}
    assert {"curves.png", "result.json", "run.json"} < set(cloud.names("bkt/run/"))
    assert any(name.endswith(".xplane.pb") for name in cloud.names("bkt/run/tensorboard/"))

    (tmp_path / "copied").mkdir()
    for name in cloud.names("bkt/run/tensorboard/events"):
        content = cloud.get(f"bkt/run/tensorboard/events{name}")
        (tmp_path / "copied" / f"events{name}").write_bytes(content)
    logs = [EventAccumulator(own).Reload() for own in ("copied", "run/tensorboard")]
    curves = [[(own.step, own.value) for own in log.Scalars("train/logloss")] for log in logs]
    assert curves[0] == curves[1] and len(curves[0]) == 10

    cli("predict", "run", "--data", "a.csv", "-o", "p.csv")
    cli("predict", "gs://bkt/run", "--data", "gs://bkt/logs", "-o", "gs://bkt/p.csv")
    assert cloud.get("bkt/p.csv") == (tmp_path / "p.csv").read_bytes()
    with pytest.raises(SystemExit, match="would overwrite"):
        cli("predict", "run", "--data", "gs://bkt/logs", "-o", "gs://bkt/logs/day=1/a.csv")
    cli("export", "run", "-o", "model")
    cli("export", "gs://bkt/run", "-o", "gs://bkt/model")
    assert (
        cloud.get("bkt/model/model.safetensors")
        == (tmp_path / "model/model.safetensors").read_bytes()
    )

    cli(*flags, "--overwrite", "--max-steps", 1)
    assert RunFolder("gs://bkt/run").saved_steps() == [1]
    assert json.loads(cloud.get("bkt/run/result.json"))["steps"] == 1


def test_a_job_stops_once_another_has_taken_its_folder(cloud, settings):
    def with_a_rival(items, total, title):
        for step, item in enumerate(items, 1):
            if step == 3:
                rival = RunFolder(settings.out)
                with rival.locked():
                    rival.take_over()
            yield item

    with pytest.raises(FileExistsError, match="Another job has started in gs://bkt/run"):
        run_job(replace(settings, checkpoint_every=2), with_a_rival)
    assert not [name for name in cloud.requests("write") if "step-00000004" in name]
    assert "result.json" not in cloud.names("bkt/run/")


@pytest.mark.parametrize("stage", ["finish", "commit"])
def test_a_save_under_way_stops_once_the_folder_is_taken(stage, cloud, settings, monkeypatch):
    go_on = getattr(Writer, stage)

    def with_a_rival(writer):
        rival = RunFolder(settings.out)
        with rival.locked():
            rival.take_over()
        return go_on(writer)

    monkeypatch.setattr(Writer, stage, with_a_rival)
    with pytest.raises(FileExistsError, match="Another job has started"):
        run_job(replace(settings, checkpoint_every=2))
    assert not cloud.names("bkt/run/checkpoints/")


def test_a_litert_file_is_uploaded(cloud):
    tpurec.save_litert(Ranker(), "gs://bkt/m.tflite", batches(1))
    assert cloud.get("bkt/m.tflite")[4:8] == b"TFL3"


def test_a_run_gives_way_to_the_first_stage_of_its_successor_and_then_to_that(cloud):
    folder = RunFolder("gs://bkt/run")
    first = RunFolder(folder.item_vectors_run)
    with folder.locked():
        folder.begin({"config": {"encoding": 1}})
        folder.retire()
        with first.locked():
            first.begin({"config": {}})
        assert folder.has_item_vectors_run() and not folder.has_run()
        folder.begin({"config": {"encoding": 2}})
        folder.remove_item_vectors_run()
    assert cloud.names("bkt/run/") == ["run.json"]
    assert folder.read_run()["config"] == {"encoding": 2}
