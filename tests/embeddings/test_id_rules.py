"""Ids out of range and mean pooling have one rule, for NumPy, torch and the packer's kernel."""

import numpy as np
import pytest
import torch

from tpurec.embeddings.batches import (
    FeatureSpec,
    IdBatch,
    Query,
    mean_weight,
    offsets_of,
    rows_of_ids,
    terms_of,
)
from tpurec.embeddings.engines.tensorcore.bucketize import Bucketizer
from tpurec.planners.sizing.stacks import Piece, Stack, StackKind

ROWS, SAMPLES, FEATURES = 7, 9, 3


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_the_rules_take_arrays_and_tensors(array):
    ids = array([-8, -1, 0, 6, 7])
    assert rows_of_ids(ids, ROWS, False)[1].tolist() == [False, False, True, True, False]
    assert [x.tolist() for x in rows_of_ids(ids, ROWS, True)] == [[6, 6, 0, 6, 0], [True] * 5]
    assert mean_weight(array([0, 1, 4])).tolist() == [1, 1, 0.25]


@pytest.mark.parametrize("rule", ["raise", "wrap", "skip"])
def test_the_packer_lists_the_terms_of_random_batches(rule):
    kind = StackKind("c", "tensorcore", 4, "float32", "sgd", False, False)
    stack = Stack(kind, 1, ROWS, (Piece("t", range(4), range(1), ROWS, (0,)),))
    random, beyond = np.random.default_rng(0), 0 if rule == "raise" else 2 * ROWS
    spans = SAMPLES * (np.arange(FEATURES)[:, None] + np.arange(2))
    for _ in range(100):
        pooled, is_weighted = random.random(2) < (0.7, 0.5)
        means = pooled & (random.random(FEATURES) < 0.4)
        query = Query(tuple(FeatureSpec("f", "t", ROWS, 4, mean) for mean in means), pooled, rule)
        offsets = offsets_of(random.integers(5, size=FEATURES * SAMPLES))
        ids = random.integers(-beyond, ROWS + beyond, offsets[-1])
        weights = random.random(len(ids), np.float32) if is_weighted else None
        batch = IdBatch(ids, offsets, spans, weights)

        expected = []
        for index in range(FEATURES):
            results, rows, scales = terms_of(query, batch, index)
            bags = results * FEATURES + index if pooled else results
            expected += zip(rows, bags, scales, strict=True)

        flat = Bucketizer(query, stack).flatten(batch, batch.num_results(query), False)
        rows, bags, scales = (
            np.ones(flat.used[0]) if field is None else field[0, : flat.used[0]]
            for field in flat.entries[:3]
        )
        assert list(zip(rows, bags, scales, strict=True)) == expected
