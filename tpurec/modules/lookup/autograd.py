"""An eager lookup, as one node of torch's autograd graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tpurec.compat.autograd import will_run
from tpurec.compat.fields import has_hooks
from tpurec.embeddings.batches import IdBatch, Query, check_ids, terms_of
from tpurec.embeddings.lookup.layout import Lookup
from tpurec.embeddings.runtime import global_arrays, processes
from tpurec.embeddings.runtime.mesh import make_mesh
from tpurec.embeddings.runtime.turns import one_at_a_time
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
    lookup: Lookup
    tables: Mapping[str, TableParameter]
    fused: dict[str, Binding]
    in_graph: list[TableParameter]


@one_at_a_time
def look_up(
    store: TableStore,
    tables: Mapping[str, TableParameter],
    query: Query,
    batch: IdBatch,
    ids: Tensor,
    weights: Tensor | None,
    is_checked: bool = True,
) -> Tensor:
    """The result of `query`. `ids` and `weights` are the tensors that `batch` was read from.

    Unless `is_checked`, this refuses ids out of range.
    """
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
    is_recorded = torch.is_grad_enabled()
    learns_weights = is_recorded and weights is not None and weights.requires_grad
    layout = store.current_layout or store.layout(
        *(processes.count() * n for n in (batch.num_results(query), batch.num_samples))
    )
    device = next(iter(tables.values())).device
    if is_recorded and (fused or in_graph or learns_weights):
        # Backward reads it again, by when a loader or Inductor may have reused its memory.
        batch = batch.owning()
    lookup = layout.prepare_inline(query, batch) if device.type == "cpu" else None
    if lookup is None:
        if not is_checked:
            check_ids(query, batch)
        lookup = Lookup(query, batch, layout.router(query).pack(batch, learns_weights))
    if processes.count() > 1:
        lookup = lookup._replace(number=processes.channel().exchanges)
    if not is_recorded and weights is None:
        return _result(store, lookup, device)
    anchor = torch.empty(0, device=device, requires_grad=bool(fused))  # stands for the fused tables
    call = _Call(store, lookup, tables, fused, in_graph)
    return _Lookup.apply(call, ids, anchor, weights, *in_graph)


def _result(store: TableStore, lookup: Lookup, device: torch.device) -> Tensor:
    layout, arrays, packed = store.layout(), store.materialize(), lookup.packed
    if packed is None:
        return torch.from_numpy(layout.look_up_inline(arrays, lookup))
    result = layout.lookup(arrays, packed)
    if processes.count() > 1:
        return torch.from_numpy(global_arrays.local_part(result)[: packed.size]).to(device)
    if device.type == "tpu":
        return from_array(result[: packed.size], torch.float32)
    return to_torch(result)[: packed.size].detach()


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
        return _result(call.store, call.lookup, anchor.device)

    @staticmethod
    @once_differentiable
    @one_at_a_time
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
            by_id = layout.weight_gradients(arrays, call.lookup, values)
            weight_gradient = torch.from_numpy(by_id).to(weights)
        # `autograd.grad`, or `backward(inputs=...)`, may ask for other gradients only.
        if call.fused and will_run(ctx.next_functions[1][0]):
            update = update_after_backward(call.store)
            update.bindings.update(call.fused)
            update.lookups.append((call.lookup, values))
        rows = [
            TableTensor(_row_gradient(call, table, np.asarray(values)), device=table.device)
            for table in call.in_graph
        ]
        return None, None, None, weight_gradient, *rows


def _row_gradient(call: _Call, table: TableParameter, gradient: np.ndarray) -> RowGradient:
    """Sum a table's gradient by row on the host, over all processes."""
    query, batch, blocks, terms, used = call.lookup.query, call.lookup.batch, [], [], 0
    for index in query.features_by_table[table.table]:
        results, ids, weights = terms_of(query, batch, index)
        start, stop = (results[0], results[-1] + 1) if len(results) else (0, 0)
        first = query.first_columns[index]
        blocks.append(gradient[start:stop, first : first + table.shape[1]])
        terms.append((results + (used - start), ids, weights))
        used += stop - start
    sources, ids, weights = map(np.concatenate, zip(*terms, strict=True))
    weights /= processes.count()  # tables take the mean, as in TorchRec
    local = RowGradient.summed(table, ids, np.concatenate(blocks), (sources, weights))
    if processes.count() == 1:
        return local
    purpose = f"sum the gradient of table {table.table!r}"
    parts = processes.gather(purpose, (local.ids.numpy(), local.values.numpy()))
    ids, values = map(np.concatenate, zip(*parts, strict=True))
    return RowGradient.summed(table, ids, values)
