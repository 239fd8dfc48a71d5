"""An eager lookup, as one node of torch's autograd graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tpurec.compat.autograd import will_run
from tpurec.compat.fields import has_hooks
from tpurec.embeddings.batches import IdBatch, Query, terms_of
from tpurec.embeddings.kernels.operands import aligned_array
from tpurec.embeddings.lookup import inline
from tpurec.embeddings.lookup.router import PackedBatch
from tpurec.embeddings.runtime import global_arrays, processes
from tpurec.embeddings.runtime.mesh import make_mesh
from tpurec.embeddings.store import TableStore
from tpurec.optim.binding import Binding
from tpurec.optim.fused import fused_binding, update_after_backward
from tpurec.tensors.conversion import to_torch
from tpurec.tensors.gradient import RowGradient
from tpurec.tensors.handle import TableTensor
from tpurec.tensors.memory import array_of, from_array
from tpurec.tensors.parameter import TableParameter


@dataclass(frozen=True)
class _Call:
    """One lookup, with what its backward needs.

    The tables in `fused` are updated by it, and those in `in_graph` get a `.grad`.
    """

    store: TableStore
    batch: IdBatch
    packed: PackedBatch
    tables: Mapping[str, TableParameter]
    fused: dict[str, Binding]
    in_graph: list[TableParameter]


def look_up(
    store: TableStore,
    tables: Mapping[str, TableParameter],
    query: Query,
    batch: IdBatch,
    ids: Tensor,
    weights: Tensor | None,
) -> Tensor:
    """The result of `query`. `ids` and `weights` are the tensors that `batch` was read from."""
    fused, in_graph = {}, []
    for name, parameter in tables.items():
        binding = fused_binding(parameter)
        if binding is not None and not binding.is_on_shards:
            binding.prepare()  # before the layout, to stack the tables once
        if parameter.requires_grad:
            # A tensor hook must see the gradient, so that table's goes through autograd.
            if binding is None or has_hooks(parameter):
                in_graph.append(parameter)
            else:
                fused[name] = binding
    learns_weights = weights is not None and weights.requires_grad and torch.is_grad_enabled()
    sizes = (processes.count() * n for n in (batch.num_results(query), batch.num_samples))
    router = store.layout(*sizes).router(query)
    call = _Call(store, batch, router.pack(batch, learns_weights), tables, fused, in_graph)
    device = next(iter(tables.values())).device
    anchor = torch.empty(0, device=device, requires_grad=bool(fused))  # stands for the fused tables
    return _Lookup.apply(call, ids, anchor, weights, *in_graph)


class _Lookup(torch.autograd.Function):
    """The node of a lookup in autograd's graph."""

    @staticmethod
    def forward(
        ctx: Any, call: _Call, ids: Tensor, anchor: Tensor, weights: Tensor | None, *_: Tensor
    ) -> Tensor:
        ctx.call = call
        # Saved so that autograd objects if they change before backward.
        read_again = call.tables.values() if ctx.needs_input_grad[3] else ()
        ctx.save_for_backward(ids, weights, *read_again)
        layout, arrays = call.store.layout(), call.store.materialize()
        if layout.runs_inline and anchor.is_cpu:
            return torch.from_numpy(inline.look_up(layout.engines, arrays, call.packed))
        result = layout.lookup(arrays, call.packed)
        if processes.count() > 1:
            local_rows = global_arrays.local_part(result)[: call.packed.size]
            return torch.from_numpy(local_rows).to(anchor.device)
        if anchor.device.type == "tpu":
            return from_array(result[: call.packed.size], torch.float32)
        return to_torch(result)[: call.packed.size].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        _, weights, *_ = ctx.saved_tensors
        values: Any
        is_alone = processes.count() == 1
        if is_alone and gradient.device.type == "tpu" and call.store.layout().mesh == make_mesh():
            values = array_of(gradient)
        else:
            values = gradient.cpu().float().contiguous().numpy()
        weight_gradient = None
        if ctx.needs_input_grad[3]:
            layout, arrays = call.store.layout(), call.store.materialize()
            by_id = layout.weight_gradients(arrays, call.batch, call.packed, values)
            weight_gradient = torch.from_numpy(by_id).to(weights)
        if not is_alone:
            # Tables take the mean, as in TorchRec.
            values = np.divide(values, processes.count(), aligned_array(values.shape, np.float32))
        # `autograd.grad`, or `backward(inputs=...)`, may ask for other gradients only.
        if call.fused and will_run(ctx.next_functions[1][0]):
            update = update_after_backward(call.store)
            update.bindings.update(call.fused)
            update.lookups.append((call.batch, call.packed, values))
        rows = [
            TableTensor(_row_gradient(call, table, np.asarray(values)), device=table.device)
            for table in call.in_graph
        ]
        return None, None, None, weight_gradient, *rows


def _row_gradient(call: _Call, table: TableParameter, gradient: np.ndarray) -> RowGradient:
    """Sum a table's gradient by row on the host, over all processes."""
    query, parts = call.packed.router.query, []
    for index in query.features_by_table[table.table]:
        results, ids, per_sample_weights = terms_of(query, call.batch, index)
        first = query.first_columns[index]
        values = gradient[results, first : first + table.shape[1]]
        if per_sample_weights is not None:
            values = values * per_sample_weights[:, None]
        parts.append((ids, values))
    local = _summed(table, parts)
    if processes.count() == 1:
        return local
    purpose = f"sum the gradient of table {table.table!r}"
    return _summed(table, processes.gather(purpose, (local.ids.numpy(), local.values.numpy())))


def _summed(table: TableParameter, parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> RowGradient:
    ids, values = (torch.from_numpy(np.concatenate(field)) for field in zip(*parts, strict=True))
    return RowGradient.summed(table, ids, values)
