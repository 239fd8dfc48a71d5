"""A lookup as `torch.compile` sees it: one opaque operator, and one for its gradient.

Both run the eager lookup. Its autograd node waits on a ticket, a tensor that the compiled forward
saves for the compiled backward.
"""

import itertools
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from tpurec.compat.autograd import recording, will_run
from tpurec.compat.jagged import stride_per_key_per_rank
from tpurec.compat.subclasses import new_dynamic_size
from tpurec.embeddings.store import TableStore
from tpurec.optim.fused import joining_this_backward

_collections: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_waiting: dict[int, tuple[TableStore, Tensor, Any]] = {}
"""By ticket, a lookup's store, its result and its per-sample weights, if any."""
_ticket_numbers = itertools.count()

# The anchor stands for the tables, which Dynamo cannot take as a graph's inputs. Were it empty,
# Inductor would drop the operator that computes its gradient, and so the update.
with torch.inference_mode(False):
    _ANCHOR = torch.zeros(1, device="cpu", requires_grad=True)
    _ANCHOR_NODE = torch.autograd.graph.get_gradient_edge(_ANCHOR).node

_SEPARATOR = "\t"


def traced_look_up(collection: Any, features: KeyedJaggedTensor) -> object:
    """What the `Collection` returns for `features`, in code that Dynamo can trace."""
    number = id(collection)  # on which Dynamo then guards
    width, count = _register(collection)
    inverse_keys, inverse = features.inverse_indices_or_none() or ((), None)
    _, *results = _look_up(
        _ANCHOR,
        features.weights() if collection.is_weighted() else None,
        features.values(),
        features.lengths_or_none(),
        features.offsets_or_none(),
        stride_per_key_per_rank(features),
        inverse,
        _SEPARATOR.join(features.keys()),
        _SEPARATOR.join(inverse_keys),
        number,
        [features.stride(), width, count],
        torch.is_grad_enabled(),
    )
    if collection.pooled:
        return collection.wrap_result(results[0], features, [])
    return collection.wrap_sequences(results[:count], results[count:-count], results[-count:])


@torch.compiler.assume_constant_result
def _register(collection: Any) -> tuple[int, int]:
    """The width of the result, and its number of sequences."""
    _collections[id(collection)] = collection
    return collection.query.width, 0 if collection.pooled else len(collection.query.features)


def _ticket_for(store: TableStore, rows: Tensor, weights: Tensor | None) -> Tensor:
    """The lookup is kept for as long as the ticket's memory is."""
    number = next(_ticket_numbers)
    _waiting[number], memory = (store, rows, weights), np.array([number])
    weakref.finalize(memory, _waiting.pop, number)
    return torch.from_numpy(memory)


@torch.library.custom_op("tpurec::look_up", mutates_args=())
def _look_up(
    anchor: Tensor,
    weights: Tensor | None,
    ids: Tensor,
    lengths: Tensor | None,
    offsets: Tensor | None,
    strides: Tensor | None,
    inverse: Tensor | None,
    keys: str,
    inverse_keys: str,
    number: int,
    sizes: list[int],
    trains: bool,
) -> list[Tensor]:
    """The ticket, then the pooled rows or else each sequence's rows, ids and lengths."""
    collection = _collections[number]
    if weights is not None:
        weights = weights.detach().requires_grad_(trains and weights.requires_grad)
    features = KeyedJaggedTensor(
        keys.split(_SEPARATOR),
        *(ids, weights, lengths, offsets),
        stride=sizes[0],
        stride_per_key_per_rank=strides,
        inverse_indices=None if inverse is None else (inverse_keys.split(_SEPARATOR), inverse),
    )
    with recording(trains) if trains else torch.no_grad():
        rows, counts = collection.look_up_rows(features)
    ticket = _ticket_for(collection.store, rows, weights)
    if collection.pooled:
        return [ticket, rows.detach()]
    inputs = [features[feature.name] for feature in collection.query.features]
    parts = [*(x.values() for x in inputs), *(x.lengths() for x in inputs)]
    return [ticket, *(part.clone() for part in (*rows.detach().split(counts), *parts))]


@_look_up.register_fake
def _(anchor: Tensor, weights: object, ids: Tensor, *rest: Any) -> list[Tensor]:
    lengths, offsets, strides, *_, number, (batch_size, width, sequences), _ = rest
    device = _collections[number].device

    counts = [new_dynamic_size() for _ in range(sequences)]
    bags = [batch_size if strides is None else new_dynamic_size() for _ in range(sequences)]
    return [
        anchor.new_empty(1, dtype=torch.int64),
        *(anchor.new_empty(n, width, device=device) for n in counts or [batch_size]),
        *(ids.new_empty(n) for n in counts),
        *((offsets if lengths is None else lengths).new_empty(n) for n in bags),
    ]


@torch.library.custom_op("tpurec::look_up_backward", mutates_args=())
def _look_up_backward(
    ticket: Tensor, gradients: list[Tensor], weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradients of the anchor and of `weights`. The tables' take the eager path."""
    store, rows, eager_weights = _waiting[int(ticket)]
    # `autograd.grad`, or `backward(inputs=...)`, may ask for other gradients only.
    wanted = None if will_run(_ANCHOR_NODE) else [eager_weights]
    if rows.requires_grad and (wanted is None or weights is not None):
        with recording(False), joining_this_backward(store):
            torch.autograd.backward(rows, torch.cat(gradients), retain_graph=True, inputs=wanted)
    if weights is None:
        return _zero(), _zero()
    gradient, eager_weights.grad = eager_weights.grad, None
    return _zero(), gradient


@_look_up_backward.register_fake
def _(ticket: Tensor, gradients: list[Tensor], weights: Tensor | None) -> tuple[Tensor, Tensor]:
    return _zero(), _zero() if weights is None else torch.empty_like(weights)


def _zero() -> Tensor:
    return torch.zeros(1, device="cpu")


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.save_for_backward(output[0], inputs[1] if ctx.needs_input_grad[1] else None)
    ctx.num_rows = inputs[-2][2] or 1


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    ticket, weights = ctx.saved_tensors
    anchor, of_weights = _look_up_backward(ticket, gradients[1 : 1 + ctx.num_rows], weights)
    return anchor, None if weights is None else of_weights, *[None] * 10


_look_up.register_autograd(_backward, setup_context=_save)

OPERATORS = (torch.ops.tpurec.look_up.default, torch.ops.tpurec.look_up_backward.default)
