"""`tpurec.top_k`."""

import operator
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.overrides import handle_torch_function
from torchrec import JaggedTensor

from tpurec.compat.tracing import is_functionalizing
from tpurec.dense.lowerings.registry import lowers
from tpurec.dense.precision import matmul_precision
from tpurec.embeddings.engines.base import Engine
from tpurec.embeddings.lookup import ranking
from tpurec.embeddings.runtime import global_arrays, processes
from tpurec.embeddings.runtime.mesh import replicated
from tpurec.embeddings.runtime.turns import one_at_a_time
from tpurec.modules.lookup import indices
from tpurec.modules.lookup.autograd import look_up
from tpurec.planners.spec.buffers import power_of_two
from tpurec.tensors.handle import TableTensor
from tpurec.tensors.parameter import TableParameter
from tpurec.tensors.stored import StoredRows

MAX_ROWS = 2**30
"""Ids are ranked in int32, with room above them for a block."""

_programs = weakref.WeakKeyDictionary[Engine, Any]()


@torch.compiler.disable
def top_k(
    queries: Tensor, weight: Tensor, k: int, *, exclude: JaggedTensor | None = None
) -> tuple[Tensor, Tensor]:
    """The scores and ids of `(queries @ weight.T).topk(k)`, found where the table's rows live.

    It works eagerly and in a compiled step, where the scores have no gradient. With several
    processes, all call it, each with its own queries.

    Args:
        weight: a table's, or any other matrix.
        exclude: for each query, a bag of ids to leave out. If fewer than `k` remain, the rest of
            its ids are -1, with scores of minus infinity.

    Example:
        >>> import torch, torchrec, tpurec
        >>> items = tpurec.shard(torch.nn.Embedding.from_pretrained(torch.eye(4)))
        >>> seen = torchrec.JaggedTensor(torch.tensor([3]), lengths=torch.tensor([1]))
        >>> tpurec.top_k(torch.tensor([[0.0, 1, 2, 3]]), items.weight, 2, exclude=seen)
        (tensor([[2., 1.]]), tensor([[2, 1]]))
    """
    with processes.before_exchange():
        k = operator.index(k)
        _check(queries, weight, k, exclude)
    bags = (None, None) if exclude is None else (exclude.values(), exclude.lengths())
    source = weight.source if isinstance(weight, TableTensor) else None
    if (
        not isinstance(source, StoredRows)
        or len(weight) < source.store.shape(source.table, "weight")[0]
    ):
        return _of_matrix(queries, weight, k, *bags)
    if is_functionalizing():
        return handle_torch_function(top_k, (queries,), queries, weight, k, *bags)
    scores, ids = _on_shards(queries, source, k, *bags)
    if torch.is_grad_enabled() and (queries.requires_grad or weight.requires_grad):
        rescored = (_rows(weight, ids.clamp(min=0)).to(queries) * queries[:, None]).sum(2)
        scores = scores + torch.where(scores.isfinite(), rescored - rescored.detach(), 0)
    return scores, ids


def _check(queries: Tensor, weight: Tensor, k: int, exclude: JaggedTensor | None) -> None:
    if queries.dim() != 2 or weight.dim() != 2 or queries.shape[1] != weight.shape[1]:
        raise ValueError(
            f"top_k takes two matrices of one width, but the queries have shape "
            f"{tuple(queries.shape)}, and the weight {tuple(weight.shape)}."
        )
    if not queries.is_floating_point():
        raise TypeError(f"top_k takes queries of floats, not {queries.dtype}.")
    if not 1 <= k <= weight.shape[0]:
        raise ValueError(f"k is {k!r}; give a number from 1 to the {weight.shape[0]:,} rows.")
    if weight.shape[0] > MAX_ROWS:
        raise ValueError(f"top_k ranks up to {MAX_ROWS:,} rows. Split the table into several.")
    if exclude is not None and not isinstance(exclude, JaggedTensor):
        raise TypeError(f"exclude must be a JaggedTensor, not a {type(exclude).__name__}.")
    if exclude is not None and exclude.lengths().shape[0] != queries.shape[0]:
        raise ValueError(
            f"exclude has {exclude.lengths().shape[0]} bags for {queries.shape[0]} queries. Give "
            "one for each, which may be empty."
        )


def padded(num_rows: int, ids: Tensor, lengths: Tensor) -> Tensor:
    """The bags as a matrix, whose width is one of a few."""
    values, counts = ids.numpy(force=True), lengths.numpy(force=True)
    if counts.min(initial=0) < 0 or counts.sum() != len(values):
        raise ValueError(f"The lengths of exclude do not add up to its {len(values)} ids.")
    if len(bad := values[(values < 0) | (values >= num_rows) | (values % 1 != 0)]):
        raise IndexError(f"exclude has id {bad[0]}, but the rows are 0 to {num_rows - 1}.")
    matrix = np.full((len(counts), power_of_two(int(counts.max(initial=16)))), ranking.NO_ID, "i4")
    matrix[np.arange(matrix.shape[1]) < counts[:, None]] = values
    return torch.from_numpy(matrix)


def _of_matrix(
    queries: Tensor, weight: Tensor, k: int, ids: Tensor | None, lengths: Any
) -> tuple[Tensor, Tensor]:
    scores = queries @ weight.to(queries.dtype).T
    if ids is not None:
        places = torch.repeat_interleave(lengths), ids.long().where(ids >= 0, len(weight))
        counts = torch.zeros_like(scores).index_put(
            places, torch.ones_like(ids, dtype=scores.dtype), True
        )
        scores = scores.masked_fill(counts > 0, -torch.inf)
    scores, found = scores.topk(k)
    return scores, found.masked_fill(scores == -torch.inf, ranking.NO_ID)


@one_at_a_time
def _on_shards(
    queries: Tensor, source: StoredRows, k: int, ids: Tensor | None, lengths: Any
) -> tuple[Tensor, Tensor]:
    store, table, num_rows = source.store, source.table, source.shape[0]
    with processes.before_exchange():
        exclude = torch.empty(len(queries), 0) if ids is None else padded(num_rows, ids, lengths)
    own = queries.detach().cpu().float().numpy(), exclude.int().numpy(), k
    shares: list[Any] = processes.gather(f"rank table {table!r}", own)
    processes.refuse_unequal([share[2] for share in shares], "k")
    ends = np.cumsum([0, *(len(share[0]) for share in shares)])
    size, widest = power_of_two(max(1, int(ends[-1]))), max(share[1].shape[1] for share in shares)
    operands = np.zeros((size, source.shape[1]), "f4"), np.full((size, widest), ranking.NO_ID, "i4")
    for start, share in zip(ends, shares, strict=False):
        for whole, part in zip(operands, share, strict=False):
            whole[start : start + len(part), : part.shape[1]] = part
    arrays, layout = store.materialize(), store.layout()
    number, everywhere = layout.stack_of[table], replicated(layout.mesh)
    placed = (global_arrays.place(operand, everywhere) for operand in operands)
    with matmul_precision(torch.get_float32_matmul_precision()):
        best = _program(layout.engines[number])(
            table, num_rows, arrays[number]["weight"], k, *placed
        )
    rows = slice(ends[processes.rank()], ends[processes.rank() + 1])
    scores, found = (torch.tensor(np.asarray(array)[rows]) for array in best)
    return scores.to(queries), found.long().to(queries.device)


def _program(engine: Engine) -> Callable[..., Any]:
    """Jitted for each engine, so that its programs are freed with it."""
    if engine not in _programs:
        own = weakref.proxy(engine)
        _programs[engine] = jax.jit(
            lambda *args: ranking.top_k(own, *args), static_argnums=(0, 1, 3)
        )
    return _programs[engine]


def _rows(weight: Any, ids: Tensor) -> Tensor:
    """`weight[ids]`, with a sparse gradient."""
    if not isinstance(weight, TableParameter):
        return weight[ids]
    query = indices.query_for((indices.feature_of(weight),), False, "raise")
    batch = indices.read_sequences(ids)
    rows = look_up(weight.store, {weight.table: weight}, query, batch, ids.clone(), None)
    return rows.view(*ids.shape, weight.shape[1])


@torch.library.custom_op("tpurec::rank", mutates_args=())
def rank(table: Tensor, queries: Tensor, exclude: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`top_k` in a captured graph. `table` is an external value: the function that ranks it."""
    raise NotImplementedError("This operator exists only in captured graphs.")


@rank.register_fake
def _(table: Tensor, queries: Tensor, exclude: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = queries.shape[0], k
    return queries.new_empty(shape), queries.new_empty(shape, dtype=torch.int64)


lowers(torch.ops.tpurec.rank.default)(lambda table, queries, exclude, k: table(k, queries, exclude))
