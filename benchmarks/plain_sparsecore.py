"""A plain use of jax-tpu-embedding: its tables stacked, and its limits set from a first batch."""

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec
from jax_tpu_embedding.sparsecore.utils.utils import embedding_table_format


def as_matrices(tables, features, field, dtype):
    """The preprocessor's fastest input."""
    parts = (getattr(features[table["feature_names"][0]], field)() for table in tables)
    return [part.reshape(features.stride(), -1).to(dtype).numpy() for part in parts]


class PlainSparseCore:
    """With Adagrad. Every limit has an eighth spare, as ours do."""

    def __init__(self, tables, topology, first_ids):
        self.sizes = {
            "global_device_count": topology.num_devices,
            "num_sc_per_device": topology.sparsecores,
        }
        optimizer, self.specs = embedding_spec.AdagradOptimizerSpec(), []
        for table, ids in zip(tables, first_ids, strict=True):
            name, rows, width = table["name"], table["num_embeddings"], table["embedding_dim"]
            spec = embedding_spec.TableSpec(
                name=name,
                vocabulary_size=rows,
                embedding_dim=width,
                initializer=None,
                optimizer=optimizer,
                combiner="sum",
            )
            shapes = {"input_shape": ids.shape, "output_shape": (len(ids), width)}
            self.specs.append(embedding_spec.FeatureSpec(name=name, table_spec=spec, **shapes))
        embedding.auto_stack_tables(self.specs, **self.sizes, activation_mem_bytes_limit=2**40)
        embedding.prepare_feature_specs_for_training(self.specs, **self.sizes)
        stats = self.preprocess(first_ids, allow_id_dropping=True)[1]
        for by_stack in (
            stats.max_ids_per_partition,
            stats.max_unique_ids_per_partition,
            stats.required_buffer_size_per_sc,
        ):
            by_stack.update({name: counts * 9 // 8 for name, counts in by_stack.items()})
        embedding.update_preprocessing_parameters(self.specs, stats, topology.sparsecores)

    def preprocess(self, ids, weights=None, **options):
        devices = self.sizes["global_device_count"]
        return embedding.preprocess_sparse_dense_matmul_input(
            ids, weights, self.specs, devices, **self.sizes, batch_number=1, **options
        )

    def lower(self, mesh, ids):
        """As `lower_tables`: all lookups side by side, then all updates from a given gradient."""
        split = PartitionSpec(mesh.axis_names[0])
        widths = [spec.output_shape[1] for spec in self.specs]

        def on_device(variables, inputs, gradient):
            pooled = embedding.tpu_sparse_dense_matmul(inputs, variables, self.specs, **self.sizes)
            result = jax.numpy.concatenate(pooled, axis=1)
            result, gradient = jax.lax.optimization_barrier((result, gradient))
            gradients = jax.numpy.split(gradient, np.cumsum(widths)[:-1], axis=1)
            stepped = embedding.tpu_sparse_dense_matmul_grad(
                gradients, inputs, variables, self.specs, **self.sizes
            )
            return stepped, result

        variables = {}
        for name, stack in embedding.get_stacked_table_specs(self.specs).items():
            like = jax.ShapeDtypeStruct((stack.stack_vocab_size, stack.stack_embedding_dim), "f4")
            variables[name] = embedding.EmbeddingVariables(
                like, embedding_spec.AdagradSlotVariables(like)
            )
        tables, by_device = embedding_table_format(mesh, split), NamedSharding(mesh, split)
        program = jax.jit(
            jax.shard_map(on_device, mesh=mesh, in_specs=split, out_specs=split, check_vma=False),
            in_shardings=(tables, by_device, by_device),
            out_shardings=(tables, by_device),
            donate_argnums=0,
        )
        gradient = jax.ShapeDtypeStruct((len(ids[0]), sum(widths)), "f4")
        return program.lower(variables, self.preprocess(ids)[0], gradient)
