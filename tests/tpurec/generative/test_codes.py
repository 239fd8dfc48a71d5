"""Semantic ids by residual k-means."""

import numpy as np
import pytest

from tpurec.generative.codes import are_alike, choose_codebook_size, semantic_ids

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    "vectors",
    [
        RANDOM.normal(size=(125, 6)),  # every id is needed
        np.ones((125, 6)),
        np.zeros((30, 2)),
        RANDOM.normal(size=(3, 1)),
        RANDOM.normal(size=(1, 8)),
        np.repeat(RANDOM.normal(size=(3, 8)), [100, 10, 1], 0),
    ],
)
def test_no_two_items_have_the_same_id(vectors):
    codes = semantic_ids(vectors.astype(np.float32), 5, 0)
    assert len(np.unique(codes, axis=0)) == len(vectors)
    assert codes.shape[1] == 3 and codes.min() >= 0 and codes.max() < 5


def test_each_code_tells_apart_what_the_earlier_ones_do_not():
    vectors = np.random.default_rng(1).normal(size=(2000, 8)).astype(np.float32)
    codes = semantic_ids(vectors, 32, 0)
    left = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    for own in codes.T:
        means = np.array([left[own == code].mean(0) for code in range(32)])
        before, left = (left**2).sum(), left - means[own]
        assert (left**2).sum() < 0.55 * before


def test_only_the_seed_and_the_directions_count():
    vectors = RANDOM.normal(size=(200, 8)).astype(np.float32)
    scales = np.exp2(RANDOM.integers(-100, 100, (200, 1))).astype(np.float32)
    codes = semantic_ids(vectors, 8, 0)
    np.testing.assert_array_equal(semantic_ids(vectors * scales, 8, 0), codes)
    assert (semantic_ids(vectors, 8, 1) != codes).any()


def test_the_codebooks_grow_with_the_items():
    sizes = [choose_codebook_size(items, None) for items in (1, 12_000, 50_000_000)]
    assert sizes == [2, 128, 1024]
    with pytest.raises(ValueError, match="--codebook-size of 6 or more"):
        choose_codebook_size(126, 5)


def test_vectors_that_one_number_dwarfs_are_noticed():
    vectors = RANDOM.normal(size=(1000, 8)) / 3
    assert are_alike(np.c_[np.arange(1000), vectors]) and are_alike(0 * vectors)
    assert not are_alike(vectors + 2)  # a text encoder's have much in common too
