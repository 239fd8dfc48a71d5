"""Exported LiteRT files, run on other inputs than the example and compared with TorchRec."""

import collections
import sys

import jax
import numpy as np
import pytest
import torch
import torchrec
from checkpointed import Ranker
from torchrec.datasets.utils import Batch
from twins import bags, sharded_copy, table

import tpurec
from tpurec.export.padded import PaddedModel

pytestmark = pytest.mark.usefixtures("quick_xla")
interpreter = pytest.importorskip("ai_edge_litert.interpreter", reason="needs the litert extra")


class TwoCollections(torch.nn.Module):
    def __init__(self):
        super().__init__()
        mean = table("m", 2000, 32, ["f", "user-id"], pooling=torchrec.PoolingType.MEAN)
        self.plain = torchrec.EmbeddingBagCollection([mean, table("s", 8, 3, ["f"])])
        self.weighted = torchrec.EmbeddingBagCollection([table("w", 8, 1, ["f"])], True)
        self.head = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(70, 1))

    def forward(self, dense, features):
        pooled = [collection(features).values() for collection in (self.plain, self.weighted)]
        return self.head(torch.cat([dense, *pooled], 1)), pooled[0], dense.sum()


def test_the_file_computes_what_torchrec_does_in_a_third_of_the_room(tmp_path):
    stock, path = TwoCollections(), tmp_path / "model.tflite"
    ours = sharded_copy(stock)
    example = torch.randn(2, 2), bags(torch.ones(3), f=[[1], [2]], **{"user-id": [[0], []]})
    shapes = tpurec.save_litert(ours, path, example, bag_size={"f": 3}, quantize="int8")
    assert ours.training and not jax.config.jax_enable_x64
    assert (shapes["f"], shapes["user-id"]) == ([2, 3], [2, 1])
    assert path.stat().st_size < 2000 * 32 * 4 / 3 + 30_000  # with the graph

    run = interpreter.Interpreter(str(path)).get_signature_runner()
    dense, weights = torch.randn(2, 2), torch.tensor([2.0, 3, 4, 1, 1])
    inputs = {
        "dense": dense.numpy(),
        "f": np.int32([[7, 7, 0], [-1, -1, -1]]),
        "f_weights": np.float32([[2, 3, 4], [9, 9, 9]]),
        "user-id": np.int32([[1999], [5]]),
        "user-id_weights": np.ones((2, 1), np.float32),
    }
    features = bags(weights, f=[[7, 7, 0], []], **{"user-id": [[1999], [5]]})
    tpurec.save_pretrained(stock, tmp_path / "rounded", quantize="int8")
    rounded = tpurec.from_pretrained(tmp_path / "rounded", TwoCollections())
    torch.testing.assert_close(rounded.state_dict(), stock.state_dict(), rtol=0, atol=2e-3)
    for at, expected in enumerate(rounded(dense, features)):
        np.testing.assert_allclose(run(**inputs)[f"output_{at}"], expected.detach(), atol=1e-6)
    with pytest.raises(RuntimeError, match="out of bounds"):
        run(**inputs | {"user-id": np.int32([[2000], [5]])})


class ReadsItsFeatures(Ranker):
    def forward(self, features):
        return super().forward(features) + features.values().sum()


class Random(Ranker):
    def forward(self, features):
        return super().forward(features) + torch.rand(())


def test_what_litert_cannot_hold_is_refused(tmp_path, monkeypatch):
    example, path = (bags(f=[[1, 2]], g=[[3]]),), tmp_path / "model.tflite"
    sequences = tpurec.EmbeddingCollection([table(config=torchrec.EmbeddingConfig)])
    huge = Ranker([table(rows=2**23, width=64)], torch.device("meta"))
    for model, options, message in [
        (huge, {}, "2.00 GiB.*or quantise"),
        (sequences, {}, "only plain EmbeddingBagCollections"),
        (ReadsItsFeatures(), {}, r"uses KeyedJaggedTensor\.values"),
        (Random(), {}, "not exported.*other results"),
        (Ranker(), {"bag_size": 1}, "the example needs 2"),
        (Ranker(), {"bag_size": {"h": 1}}, r"names \['h'\]"),
    ]:
        with pytest.raises((ValueError, NotImplementedError), match=message):
            tpurec.save_litert(model, path, example, **options)
    assert not list(tmp_path.iterdir())
    path.write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite"):
        tpurec.save_litert(Ranker(), path, example)
    monkeypatch.setitem(sys.modules, "litert_torch", None)
    with pytest.raises(ImportError, match=r"\[litert\] extra"):
        tpurec.save_litert(Ranker(), path, example)


class Nested(torch.nn.Module):
    def __init__(self):
        super().__init__()
        mean = table("m", 7, pooling=torchrec.PoolingType.MEAN)
        self.tables = torchrec.EmbeddingBagCollection([mean])

    def forward(self, batch, scales, activation):
        pooled = self.tables(batch.sparse_features).values() + batch.dense_features
        return {"y": activation(pooled * scales[0])}


def nested_arguments(ids):
    batch = Batch(torch.ones(2, 4), bags(f=ids), torch.zeros(2))
    return batch, [torch.tensor([3.0])], torch.neg


@pytest.mark.parametrize("policy", ["wrap", "skip"])
def test_the_file_treats_ids_out_of_range_as_the_model_does(policy, tmp_path, recwarn):
    model, path = sharded_copy(Nested(), out_of_range=policy), tmp_path / "model.tflite"
    shapes = tpurec.save_litert(model, path, nested_arguments([[1, 2], [3]]), bag_size=4)
    assert list(shapes) == ["dense_features", "f", "labels"]
    assert sum("-1 as padding" in str(one.message) for one in recwarn) == (policy == "wrap")

    ids = [[-2, 3, 2**31 - 1, -(2**31)], [-7, 9]]
    result = interpreter.Interpreter(str(path)).get_signature_runner()(
        dense_features=np.ones((2, 4), np.float32),
        f=np.int32([ids[0], [*ids[1], -1, -1]]),
        labels=np.zeros(2, np.float32),
    )
    expected = model(*nested_arguments(ids))["y"].detach()
    np.testing.assert_allclose(result["y"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("policy", "id", "fix"),
    [("wrap", -1, "id % num_embeddings"), ("wrap", 2**32, "id % num"), ("skip", 2**32, "-1")],
)
def test_an_example_id_that_the_file_cannot_take_is_refused(policy, id, fix, tmp_path):
    model = sharded_copy(Nested(), out_of_range=policy)
    with pytest.raises(ValueError, match=f"'f' has id {id}, .* Give {fix}"):
        tpurec.save_litert(model, tmp_path / "model.tflite", nested_arguments([[id], [3]]))


def test_only_tensors_and_dataclasses_become_inputs_and_dataclasses_no_outputs():
    class Scaled(torch.nn.Module):
        def forward(self, x, gains):
            return Batch(x, None, None), x * gains["a"]

    gains = collections.defaultdict(float, a=torch.tensor(2.0))
    padded = PaddedModel(Scaled(), (torch.ones(1), gains), None)
    assert list(padded.example) == ["x"] and padded(torch.ones(1)) == (2,)
