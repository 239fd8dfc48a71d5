"""Calls jax-tpu-embedding's preprocessor, which sorts ids into the format of `calls`."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec

from tpurec.planners.sizing.stacks import MAX_ROWS, Stack
from tpurec.planners.spec.sparsecore import ALIGNMENT


class Sorted(NamedTuple):
    """An array [device, position] for each pass, and the counts of the fullest partitions."""

    pointers: list[np.ndarray]
    rows: list[np.ndarray]
    bags: list[np.ndarray]
    weights: list[np.ndarray]
    most_ids: int
    most_distinct: int


def preprocess(
    stack: Stack,
    own_devices: int,
    passes: Sequence[tuple[np.ndarray, np.ndarray]],
    bags_per_core: int,
    size: int,
    most_ids: int,
) -> Sorted:
    """`passes` are pairs of ids and their ascending bags. `size` is that of one core's buffer.

    The library ends the process if a partition has more than `most_ids`, or if the buffer could
    hold more than all partitions at that limit. It drops what does not fit the buffer.
    """
    partitions = stack.num_devices * stack.cores
    num_bags, limit = partitions * bags_per_core, max(most_ids, -(-size // partitions))
    limit = 1 << limit.bit_length()  # so that the specs can be used again
    names = [str(number) for number in range(len(passes))]
    result, stats = embedding.preprocess_sparse_dense_matmul_input_from_sparse_tensor(
        [np.broadcast_to(bags[:, None], (len(bags), 2)) for _, bags in passes],
        [ids for ids, _ in passes],
        [np.array([own_devices * stack.cores * bags_per_core, limit])] * len(passes),
        [_spec(name, num_bags, limit, size * stack.cores) for name in names],
        own_devices,
        stack.num_devices,
        num_sc_per_device=stack.cores,
        has_leading_dimension=True,
        batch_number=1,  # at 0 it logs advice on limits that the user does not set
    )
    if dropped := sum(stats.id_drop_counters.values()):
        raise RuntimeError(
            f"SparseCore's preprocessor had no room for {dropped} ids, so the batch was not used. "
            "This is a bug in tpurec; please report it."
        )

    def by_pass(arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return [arrays[name] for name in names]

    def most(counts: Mapping[str, np.ndarray]) -> int:
        return max(int(own.max()) for own in counts.values())

    pointers, rows, bags, weights = map(by_pass, result.sparse_dense_matmul_input)
    observed = most(stats.max_ids_per_partition), most(stats.max_unique_ids_per_partition)
    return Sorted(pointers, rows, bags, weights, *observed)


@functools.lru_cache(maxsize=1024)
def _spec(name: str, num_bags: int, limit: int, buffer_size: int) -> embedding_spec.FeatureSpec:
    """A stack as one table with one feature. Only the sizes matter to the preprocessor."""
    common = {"optimizer": embedding_spec.SGDOptimizerSpec(), "combiner": "sum"}
    table = embedding_spec.TableSpec(
        name=name, vocabulary_size=MAX_ROWS, embedding_dim=ALIGNMENT, initializer=None, **common
    )
    table.stacked_table_spec = embedding_spec.StackedTableSpec(
        stack_name=name,
        stack_vocab_size=MAX_ROWS,
        stack_embedding_dim=ALIGNMENT,
        total_sample_count=num_bags,
        max_ids_per_partition=limit,
        max_unique_ids_per_partition=limit,
        suggested_coo_buffer_size_per_device=buffer_size,
        **common,
    )
    feature = embedding_spec.FeatureSpec(
        name=name, table_spec=table, input_shape=[num_bags, 1], output_shape=[num_bags, ALIGNMENT]
    )
    feature.id_transformation = embedding_spec.FeatureIdTransformation()
    return feature
