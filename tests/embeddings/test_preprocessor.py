"""Our buffers for SparseCore are those that jax-tpu-embedding's preprocessor makes."""

import numpy as np
import pytest

pytest.importorskip("jax_tpu_embedding")

from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec

from tpurec.embeddings.engines.sparsecore.calls import aligned
from tpurec.embeddings.engines.sparsecore.preprocessor import SortedEntries
from tpurec.embeddings.kernels.operands import PADDING, Entries
from tpurec.embeddings.packing.flattening import Flat
from tpurec.planners.spec.sparsecore import MAX_ROWS

BAGS, LENGTH, LIMIT = 6, 200, 4096
MESHES = pytest.mark.parametrize(("devices", "cores"), [(1, 2), (2, 2), (2, 4), (16, 2)])


def draw(sources, seed):
    """Bags with repeated ids and the largest ones, beside a full source and an empty one."""
    random = np.random.default_rng(seed)
    pool = np.r_[0, MAX_ROWS - 1, random.integers(MAX_ROWS, size=random.choice([1, 8, 500]))]
    ids = random.choice(pool, (sources, LENGTH)).astype(np.int32)
    bags = np.sort(random.integers(BAGS, size=ids.shape, dtype=np.int32))
    used = random.permutation(np.r_[0, LENGTH, random.integers(LENGTH, size=sources - 2)])
    return Flat(Entries(ids, bags), np.empty((0, 0)), None, used)


def by_the_library(flat, chosen, devices, cores, size):
    shared = {"optimizer": embedding_spec.SGDOptimizerSpec(), "combiner": "sum"}
    table = embedding_spec.TableSpec(
        name="t", vocabulary_size=MAX_ROWS, embedding_dim=8, initializer=None, **shared
    )
    total = devices * cores * BAGS
    table.stacked_table_spec = embedding_spec.StackedTableSpec(
        stack_name="t",
        stack_vocab_size=MAX_ROWS,
        stack_embedding_dim=8,
        total_sample_count=total,
        max_ids_per_partition=LIMIT,
        max_unique_ids_per_partition=LIMIT,
        suggested_coo_buffer_size_per_device=cores * size,
        **shared,
    )
    feature = embedding_spec.FeatureSpec(
        name="t", table_spec=table, input_shape=[total, 1], output_shape=[total, 8]
    )
    feature.id_transformation = embedding_spec.FeatureIdTransformation()
    chosen = chosen & (np.arange(LENGTH) < flat.used[:, None])
    bags = (flat.entries.bags + BAGS * np.arange(devices * cores)[:, None])[chosen]
    result, stats = embedding.preprocess_sparse_dense_matmul_input_from_sparse_tensor(
        [np.c_[bags, bags]],
        [flat.entries.rows[chosen]],
        [np.array([total, LIMIT])],
        [feature],
        devices,
        devices,
        num_sc_per_device=cores,
        has_leading_dimension=True,
        batch_number=1,
    )
    assert not any(stats.id_drop_counters.values())
    return [field["t"] for field in result.sparse_dense_matmul_input], stats


def sort(flat, cores, passes):
    ordered = SortedEntries(flat, len(flat.used))
    counts = ordered.count(passes)
    size = int(aligned(counts.entries).sum(1).max()) + 8
    ours = ordered.write(counts, cores, size)
    ends = ours.pointers.reshape(passes, len(flat.used), -1)[..., -1:]
    is_defined = (np.arange(size) < aligned(ends)).reshape(ours.rows.shape)
    return ours, counts, is_defined


@MESHES
@pytest.mark.parametrize("passes", [1, 3])
def test_each_pass_is_what_the_library_makes_of_its_ids(devices, cores, passes):
    for seed in range(6):
        flat, partitions = draw(devices * cores, seed), devices * cores
        ours, counts, is_defined = sort(flat, cores, passes)
        size, times_chosen = ours.rows.shape[2] // cores, 0
        for own, defined in enumerate(is_defined):
            rows = ours.rows[own][defined & (ours.rows[own] != PADDING)].astype(np.int64)
            owners = np.repeat(np.tile(range(partitions), partitions), counts.merged[..., own].flat)
            chosen = np.isin(flat.entries.rows, rows * partitions + owners)
            (pointers, *fields), stats = by_the_library(flat, chosen, devices, cores, size)
            np.testing.assert_array_equal(ours.pointers[own], pointers, strict=True)
            for mine, theirs in zip(ours[1:4], fields, strict=True):
                np.testing.assert_array_equal(mine[own][defined], theirs[defined], strict=True)
            assert counts.merged[..., own].max() == stats.max_ids_per_partition["t"].max()
            assert counts.distinct[..., own].max() == stats.max_unique_ids_per_partition["t"].max()
            times_chosen += chosen
        assert (times_chosen[np.arange(LENGTH) < flat.used[:, None]] == 1).all()


@MESHES
def test_a_weighted_id_keeps_its_own_entry(devices, cores):
    flat, partitions = draw(devices * cores, 0), devices * cores
    ids, bags, *_ = flat.entries
    positions = np.arange(ids.size, dtype=np.int32).reshape(ids.shape)
    weights = positions.astype(np.float32) + 0.5
    flat = flat._replace(entries=Entries(ids, bags, weights), id_positions=positions)
    ours, *_ = sort(flat, cores, passes=3)
    is_entry = ours.id_positions != PADDING
    found = ours.id_positions[is_entry]
    assert sorted(found) == positions[np.arange(LENGTH) < flat.used[:, None]].tolist()
    assert (ours.rows[is_entry] == ids.flat[found] // partitions).all()
    assert (ours.bags[is_entry] == bags.flat[found]).all()
    assert (ours.weights == np.where(is_entry, ours.id_positions + 0.5, 0)).all()
