"""A next-item model in Python and behind the server, against `tpurec recommend` and PyTorch."""

import datetime
import decimal
import json
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import jax
import numpy as np
import plays
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import tritonclient.grpc
import tritonclient.http
from plays import SONGS, START
from safetensors.torch import load_file, save_file
from served import infer, metrics, on_a_thread, tensor
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import tpurec
from tpurec.embeddings.runtime.mesh import make_mesh
from tpurec.export.runs import export_safetensors
from tpurec.serving.events import HistoryColumns
from tpurec.serving.models import load_model
from tpurec.serving.programs import Size
from tpurec.serving.requests import BadRequest, Extent
from tpurec.serving.retrieval import RetrievalPrograms
from tpurec.serving.saved import open_saved
from tpurec.serving.service import Service
from tpurec.serving.versions import Watcher
from tpurec.training.next_item.configs import catalogue_of

pytestmark = [pytest.mark.usefixtures("quick_xla"), pytest.mark.xdist_group("recommender")]

MAX_IDS = 400
HISTORIES = plays.drawn(12, 25, 2) | {
    "partly_new": [("new", START), ("101", START + 9), ("a", START), (" 7", START), ("A", START)],
    "all_new": [("new", START)],
    "nearly_all": [(song, START + n) for n, song in enumerate(SONGS[3:] * 4)],
    "all": [(song, START) for song in SONGS],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recommender")
    jax.config.update("jax_disable_most_optimizations", True)
    export_safetensors(plays.trained(folder, "hstu"), folder / "export", None, False)
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    return plays.recommended(folder / "hstu", HISTORIES, len(SONGS))


@pytest.fixture(scope="module")
def recommender(folder):
    """On devices that do not divide the items, each of which ranks several blocks."""
    with tpurec.use_devices(2), pytest.MonkeyPatch.context() as patch:
        patch.setattr("tpurec.embeddings.lookup.ranking.BLOCK_SCORES", 16)
        return load_model(folder / "hstu", max_rows=16, max_ids=MAX_IDS)


@pytest.fixture
def ports(recommender):
    service = Service()
    service.swap(recommender)
    with on_a_thread(service) as ports:
        yield ports


def columns(history):
    songs, times = zip(*history, strict=True) if history else ((), ())
    return {"song": np.array(songs, object), "played": np.array(times, np.int64)}


def assert_found(found, expected, k):
    assert list(found["item"]) == expected[0][:k]
    np.testing.assert_allclose(found["score"], expected[1][:k], atol=1e-5)


def test_any_batch_gives_recommend_s_items_and_compiles_nothing(
    recommender, expected, compilations
):
    for ks in ([1], [10, 3], [1000, 2, 11]):
        asked = [(user, ks[n % len(ks)]) for n, user in enumerate(HISTORIES)]
        requests = [recommender.admit(columns(HISTORIES[user]) | {"k": [k]}) for user, k in asked]
        alone = [recommender.score_batch([request])[0] for request in requests]
        for results in (alone, recommender.score_batch(requests)):
            for (user, k), found in zip(asked, results, strict=True):
                assert_found(found, expected[user], k)
                assert found["popular"].tolist() == [user == "all_new"]
    assert [len(expected[user][0]) for user in ("nearly_all", "all")] == [3, 0]
    assert not compilations


def test_it_is_the_eager_model_on_a_sharded_table(folder, recommender):
    model = tpurec.from_pretrained(folder / "export")
    ids = pq.read_table(folder / "export/model.items.parquet")["item"].to_pylist()
    for history in plays.drawn(6, 25, 3).values():
        query, had = plays.query(model, ids, history)
        scores = (model.items.weight.detach() @ query[0]).index_fill(0, torch.tensor(had), -99)
        scores, rows = scores.topk(10)
        assert_found(recommender.recommend(columns(history)), ([ids[n] for n in rows], scores), 10)
    (table,) = recommender._programs._stacks
    assert [shard.data.shape for shard in table.addressable_shards] == [(21, 8)] * 2


def test_every_form_of_ids_and_times_is_read_alike(recommender):
    times = [START + 86400, START, START + 60]
    found = recommender.recommend({"song": ["100", "101", "102"], "played": times, "user": [7] * 3})
    dates = [datetime.datetime.fromtimestamp(time, datetime.UTC) for time in times]
    for songs, played in [
        ([100, np.int64(101), b"102"], list(map(str, times))),
        (np.array([100, 101, 102], np.uint8), np.array(times, np.float64)),
        (torch.tensor([100, 101, 102]), np.array(times, "M8[s]").astype("M8[ns]")),
        (["100", "101", "102"], pa.array(map(decimal.Decimal, times))),
        (pa.array([" 100", "101.0", "102"]), dates),
    ]:
        own = recommender.recommend({"Song": songs, "played": played, "user": [None], "k": ["10"]})
        assert_found(own, (list(found["item"]), found["score"]), 10)
    own = uuid.UUID(int=7)  # as a Parquet column of UUIDs gives it
    requests = (recommender.admit({"song": [song], "played": [START]}) for song in (own, str(own)))
    assert len({recommender._columns.read(request)[0].item() for request in requests}) == 1
    hurried = recommender.recommend({"song": [101, 102, 100], "played": [START] * 3})
    assert not np.array_equal(hurried["score"], found["score"])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"song": None}, "'song' is missing"),
        ({"played": None}, "'played' is missing"),
        ({"rating": [1]}, "no input 'rating'. It has song, played, k"),
        ({"User": ["me", "you"]}, "'User' has 2 different users.*one for each"),
        ({"song": "AA"}, "'song' must be a list"),
        ({"played": [START]}, "'played' has 1 value.*a time for each"),
        ({"song": ["A"] * (MAX_IDS + 1)}, "'song' has 401 events.*--max-ids"),
        ({"song": ["A", None]}, "'song', at index 1: expected an id"),
        ({"song": ["A", "1.23E+15"]}, "'song', at index 1: expected an id with all"),
        ({"song": ["A", 1.5]}, "'song' has 1.5 at index 1"),
        ({"song": [["A"], ["A"]]}, "'song' has .* at index 0"),
        ({"song": ["A", "\ud800"]}, "'song' has text that is not valid"),
        ({"played": [START, float("nan")]}, "'played', at index 1: expected a number"),
        ({"played": [START, 1e30]}, "'played', at index 1: expected a number"),
        ({"played": np.float32([START, START])}, "'played' has times that have lost digits"),
        ({"played": [1000 * START] * 2}, "'played' is in another unit"),
        *[({"k": k}, "'k' is .*1 to 1,000") for k in ([0], [1001], [2.5], [True], [1, 2], [])],
    ],
)
def test_a_bad_request_is_named_and_spares_its_neighbours(recommender, expected, change, words):
    given = {"song": ["A", "100"], "played": [START, START]} | change
    good = recommender.admit(columns(HISTORIES["u0"]))
    with pytest.raises(BadRequest, match=words):
        bad = recommender.admit({name: own for name, own in given.items() if own is not None})
        error, found = recommender.score_batch([bad, good])
        assert_found(found, expected["u0"], 10)
        raise error


def test_k_gives_way_to_a_column_of_that_name(folder, recommender):
    config = open_saved(folder / "export", False).config
    config["encoding"]["columns"]["user"] = "k"
    given = columns([]) | {"k": [7], "k1": [3]}
    assert HistoryColumns(config, Extent(9, True)).admit(given).columns[0] == [3]
    with pytest.raises(BadRequest, match="'k' is also given"):
        recommender.recommend(columns([]) | {"k": [2]}, 3)


@pytest.mark.parametrize("module", [tritonclient.http, tritonclient.grpc], ids=["http", "grpc"])
def test_tritonclient_gets_recommend_s_items(ports, expected, module):
    address = f"127.0.0.1:{ports[module is tritonclient.grpc]}"

    def ask(arrays):
        inputs = [
            module.InferInput(name, own.shape, np_to_triton_dtype(own.dtype))
            for name, own in arrays.items()
        ]
        for own, array in zip(inputs, arrays.values(), strict=True):
            own.set_data_from_numpy(array)
        with module.InferenceServerClient(address) as client:
            answer = client.infer("model", inputs)
        found = {name: answer.as_numpy(name) for name in ("score", "popular")}
        return found | {"item": [item.decode() for item in answer.as_numpy("item")]}

    more = {"k": np.int32([12]), "user": np.array(["me"], object)}
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda own: ask(columns(own) | more), HISTORIES.values()))
    for user, found in zip(HISTORIES, answers, strict=True):
        assert_found(found, expected[user], 12)
    assert_found(cold := ask(columns([])), expected["all_new"], 10)
    assert cold["popular"].tolist() == [True]
    for songs, words in [([[1, 2]], "'song'.*one history"), ([1] * 401, "'song' has 401 events")]:
        with pytest.raises(InferenceServerException, match=words):
            ask({"song": np.array(songs), "played": np.array([START])})


def test_json_typed_tensors_metadata_and_metrics(ports, expected):
    songs, times = zip(*HISTORIES["partly_new"], strict=True)
    before = metrics(ports[0])
    _, answer = infer(ports[0], tensor("song", songs, "BYTES"), tensor("played", times, "INT64"))
    assert_found(
        {own["name"]: own["data"] for own in answer["outputs"]}, expected["partly_new"], 10
    )
    names = [(f"tpurec_{kind}_total", "song", "1") for kind in ("values", "unseen_values")]
    assert [metrics(ports[0])[name] - before[name] for name in names] == [5, 3]
    status, answer = infer(ports[0], tensor("song", songs, "BYTES"), tensor("played", times))
    assert status == 400 and "'played' has times that have lost digits" in answer["error"]

    empty = [{"name": name, "datatype": "INT64", "shape": [0]} for name in ("song", "played")]
    with grpc.insecure_channel(f"127.0.0.1:{ports[1]}") as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        request = service_pb2.ModelInferRequest(model_name="model", inputs=empty)
        items, scores, popular = (own.contents for own in stub.ModelInfer(request).outputs)
        model = stub.ModelMetadata(service_pb2.ModelMetadataRequest(name="model"))
    found = {"item": map(bytes.decode, items.bytes_contents), "score": scores.fp32_contents}
    assert_found(found, expected["all_new"], 10)
    assert popular.bool_contents == [True]
    assert [f"{own.name} {own.datatype}" for own in [*model.inputs, *model.outputs]] == [
        *["song BYTES", "played INT64", "k INT64", "item BYTES", "score FP32", "popular BOOL"]
    ]


def test_versions_swap_and_one_with_nan_is_refused(folder, tmp_path, expected, capsys):
    def publish(number, key, factor):
        version = shutil.copytree(folder / "export", tmp_path / str(number))
        weights = load_file(folder / "export/model.safetensors")
        save_file(weights | {key: weights[key] * factor}, version / "model.safetensors")

    def found():
        watcher.poll()
        watcher.poll()
        return service.find("model").model.recommend(columns(HISTORIES["u0"]))

    def load(path):
        with tpurec.use_devices(1):
            return load_model(path, max_rows=2)

    publish(1, "items.weight", 1)
    watcher = Watcher(service := Service(), str(tmp_path), load)
    watcher.load_first()
    for number, key in enumerate(["items.weight", "positions.weight"], 2):
        publish(number, key, torch.nan)
        assert_found(found(), expected["u0"], 10)
        name = key.removesuffix(".weight")
        assert f"{number}: {name}" in (said := capsys.readouterr().err) and "not finite" in said
    publish(4, "items.weight", -1)
    assert list(found()["item"]) != expected["u0"][0][:10]


@pytest.mark.parametrize(
    ("field", "change", "words"),
    [
        ("ids", lambda ids: ids[:-1], "differ in size"),
        ("counts", lambda counts: counts[:-1], "differ in size"),
        ("ids", lambda ids: ids[::-1], "ids and their keys differ"),
        ("keys", lambda keys: np.r_[keys[:-1], keys[-1] - 1], "ids and their keys differ"),
        ("latest_time", None, "damaged.*latest_time"),
    ],
)
def test_a_damaged_config_fails_the_load_and_no_request(folder, monkeypatch, field, change, words):
    monkeypatch.setattr("tpurec.serving.recommender._IDS_AT_ONCE", 16)
    saved = open_saved(folder / "export", False)
    items, encoding = catalogue_of(saved.config), saved.config["encoding"]
    if change:
        encoding["catalogue"] = replace(items, **{field: change(getattr(items, field))}).to_json()
    else:
        del encoding[field]
    with pytest.raises(ValueError, match=words):
        tpurec.Recommender(saved)


def test_each_class_names_the_other(folder, tmp_path):
    with pytest.raises(ValueError, match=r"next-item\. Use tpurec\.Recommender"):
        tpurec.Scorer(folder / "export")
    path = shutil.copytree(folder / "export", tmp_path / "ranking") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"task": "ranking"}))
    with pytest.raises(ValueError, match=r"ranking\. Use tpurec\.Scorer"):
        tpurec.Recommender(path.parent)


@pytest.mark.lowered
def test_it_lowers_for_tpu(folder):
    mesh = make_mesh(tpurec.describe_tpu("v5e-4", lower_only=True))
    programs = RetrievalPrograms(open_saved(folder / "hstu", False), mesh, Size(8, 64), "medium")
    assert "reduce_scatter" in programs.lower_tower(8).as_text()
    assert "all_gather" in programs.lower_ranker(Size(8, 64), 10).as_text()
