"""What `compat.jagged` takes for granted."""

import torch
import torchrec
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict
from twins import assert_close, bags, table

from tpurec.compat import jagged
from tpurec.compat.jagged import stride_per_key_per_rank


def test_variable_batch_sizes_are_kept_as_a_tensor():
    ids, lengths = torch.arange(3), torch.ones(3, dtype=torch.int64)
    uneven = KeyedJaggedTensor(["a", "b"], ids, lengths=lengths, stride_per_key_per_rank=[[1], [2]])
    assert stride_per_key_per_rank(uneven).tolist() == [[1], [2]]
    assert stride_per_key_per_rank(KeyedJaggedTensor(["a"], ids, lengths=lengths)) is None


def test_features_are_rebuilt_without_computing_what_they_lack():
    features = bags(a=[[1, 2], []], b=[[3], [4]])
    arguments = jagged.constructor_arguments(features)
    assert arguments["offsets"] is None
    assert str(KeyedJaggedTensor(features.keys(), **arguments)) == str(features)


def test_a_copy_takes_weights():
    features = bags(a=[[1, 2]], b=[[3]])
    weighted = jagged.with_weights(features, torch.tensor([0.5, 1.5, 2.5]))
    assert weighted["b"].weights().tolist() == [2.5] and features.weights_or_none() is None


def test_the_fields_of_computed_features_are_their_methods():
    real = bags(torch.ones(3), a=[[1, 2]], b=[[3]])
    computed = jagged.ComputedFeatures(real.keys())
    for name in ("values", "lengths", "offsets", "weights_or_none", "inverse_indices_or_none"):
        setattr(computed, name, getattr(real, name))
    for name in ("_keys", "_values", "_lengths", "_offsets", "_weights", "_inverse_indices"):
        assert getattr(computed, name) is getattr(real, name)
    assert all(
        name in vars(real) for name in ("_length_per_key", "_offset_per_key", "_index_per_key")
    )


def test_regrouping_gives_the_module_s_result_and_leaves_it_alone():
    module = KTRegroupAsDict([["b", "a"], ["c"]], ["x", "y"], emb_dtype=torchrec.DataType.FP16)
    tensors = [KeyedTensor(["a", "b"], [1, 2], torch.randn(2, 3))]
    tensors.append(KeyedTensor(["c"], [2], torch.randn(2, 2)))
    result = jagged.regroup(module, tensors)
    assert not module._is_inited
    assert_close(result, module(tensors))


def test_a_processed_collection_tells_its_parts():
    tables = torchrec.EmbeddingBagCollection([table()], is_weighted=True)
    processors = PositionWeightedModuleCollection({"f": 3})
    module = FeatureProcessedEmbeddingBagCollection(tables, processors)
    assert jagged.bags_and_processors(module) == (tables, processors)
