"""The two SparseCore calls, as the TPU compiler takes them. Each runs on every device."""

import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax_tpu_embedding.sparsecore.lib.core.primitives.sparse_dense_matmul_csr import (
    tpu_sparse_dense_matmul_csr_primitive,
)

from tpurec.embeddings.engines.sparsecore.calls import Call, Limits
from tpurec.embeddings.engines.sparsecore.optimizer import RowStep
from tpurec.embeddings.kernels.operands import PADDING

_ROUND_ROBIN = 1
_FIRST_ARRAY = 5  # after the pointers, rows, bags, weights and gradients


def lookup(call: Call, weight: jax.Array) -> jax.Array:
    limits = call.limits
    return tpu_sparse_dense_matmul_csr_primitive.bind(
        call.pointers,
        *call.entries[:3],
        np.int32(1),
        weight,
        device_batch_size=limits.cores * limits.bags_per_core,
        max_ids_per_partition=limits.ids,
        max_unique_ids_per_partition=limits.distinct_ids,
    )


def update(
    call: Call,
    arrays: Sequence[jax.Array],
    gradients: jax.Array,
    step: RowStep,
    settings: jax.Array,
) -> list[jax.Array]:
    """Sum the gradients of each touched row, and apply `step` to that row of all `arrays`."""
    rows = [jax.ShapeDtypeStruct((1, *array.shape[1:]), np.float32) for array in arrays]
    body = jax.jit(step, keep_unused=True).lower(rows[0], *rows, *[rows[0]] * len(settings))
    return _update_p.bind(
        call.pointers,
        *call.entries[:3],
        gradients,
        *arrays,
        *settings,
        num_arrays=len(arrays),
        limits=call.limits,
        body=body.as_text(),
    )


# The library has a primitive for this custom call too, but it gives every array the table's
# shape, which would cost row-wise optimizers a whole row of state for each row.
_update_p = Primitive("tpurec_sparsecore_update")
_update_p.multiple_results = True
_update_p.def_abstract_eval(lambda *operands, num_arrays, **_: operands[_FIRST_ARRAY:][:num_arrays])


def _lower_update(
    context: mlir.LoweringRuleContext, *operands: Any, num_arrays: int, limits: Limits, body: str
) -> list[ir.Value]:
    module = context.module_context
    name = mlir.merge_mlir_modules(
        module.module,
        "tpurec_row_step",
        ir.Module.parse(body, context=module.context),
        dst_symtab=module.symbol_table,
    )
    options = {
        "max_ids_per_partition": limits.ids,
        "max_unique_ids_per_partition": limits.distinct_ids,
        "pad_value": int(PADDING),
        "sharding_strategy": _ROUND_ROBIN,
        "num_slot_variables": num_arrays - 1,
        "num_hyperparameters": len(operands) - _FIRST_ARRAY - num_arrays,
    }
    config = {"sparse_dense_matmul_config": options, "device_type": "DEVICE_TYPE_SPARSECORE"}
    types = [array.type for array in operands[_FIRST_ARRAY:][:num_arrays]]
    (updated,) = jax.ffi.ffi_lowering(
        "SparseDenseMatmulGradOpWithOptimizerUpdate",
        result_types=[ir.TupleType.get_tuple(types)],
        backend_config=json.dumps(config),
        called_computations=[name],
        skip_ffi_layout_processing=True,
        api_version=1,
    )(context, *operands)
    on_sparsecore = ir.DictAttr.get({"_xla_compute_type": ir.StringAttr.get("sparse")})
    elements = [stablehlo.GetTupleElementOp(updated, index) for index in range(num_arrays)]
    for element in elements:
        element.attributes["mhlo.frontend_attributes"] = on_sparsecore
    return [element.result for element in elements]


mlir.register_lowering(_update_p, _lower_update, platform="tpu")
