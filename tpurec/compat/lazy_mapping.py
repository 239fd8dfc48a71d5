"""Lets an index change a mapping's buffers in place, and has them sorted before they are read.

TorchRec keeps a mapping's ids, rows and metadata sorted by id. A position in them is a slot.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torchrec.modules import mc_modules
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from tpurec.compat.pytree import tree_leaves

_COLUMNS = (
    "_mch_sorted_raw_ids",
    "_mch_remapped_ids_mapping",
    "_mch_counts",
    "_mch_last_access_iter",
)
_POLICIES = (
    mc_modules.LFU_EvictionPolicy,
    mc_modules.LRU_EvictionPolicy,
    mc_modules.DistanceLFU_EvictionPolicy,
)


class Columns(NamedTuple):
    """A mapping's buffers, as arrays that share their memory. Its policy may lack the last two."""

    ids: np.ndarray
    rows: np.ndarray
    counts: np.ndarray | None
    last_access: np.ndarray | None


class Index(Protocol):
    """What may leave a mapping's buffers out of order."""

    def sort(self) -> None:
        """It also stops watching the columns."""

    def open_slots(self) -> int | None:
        """None if the buffers are in order."""


class _Watched(torch.Tensor):
    """A column that may be out of order. Any use of it but a look at its identity sorts first."""

    mapping_index: Index

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        for x in tree_leaves((args, kwargs)):
            if isinstance(x, _Watched):
                x.mapping_index.sort()
        return func(*args, **(kwargs or {}))


def watch(tensors: Iterable[Any], index: Index | None) -> None:
    """Have `index` sort before these tensors are used. With None they are plain tensors again."""
    for tensor in tensors:
        tensor.__class__ = torch.Tensor
        vars(tensor).pop("mapping_index", None)
        if index:
            tensor.mapping_index, tensor.__class__ = index, _Watched


class LazyMapping(MCHManagedCollisionModule):
    """A mapping with an index. Its copies are TorchRec's own."""

    index: Index | None = None

    def open_slots(self) -> torch.Tensor:
        count = self.index.open_slots() if self.index else None
        return super().open_slots() if count is None else torch.tensor([count], device="cpu")

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return object.__new__, (MCHManagedCollisionModule,), plain_twin(self).__getstate__()


def plain_twin(module: MCHManagedCollisionModule) -> MCHManagedCollisionModule:
    """A module of TorchRec's class with the same attributes."""
    twin = object.__new__(MCHManagedCollisionModule)
    vars(twin).update((name, x) for name, x in vars(module).items() if name != "index")
    return twin


def buffers_of(module: MCHManagedCollisionModule) -> dict[str, torch.Tensor]:
    """The dict itself, which shows any buffer that replaces another."""
    return module._buffers


def tensors(buffers: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    return [buffers[name] for name in _COLUMNS if name in buffers]


def columns(buffers: dict[str, torch.Tensor]) -> Columns:
    arrays: list[Any] = [buffers[name].numpy() if name in buffers else None for name in _COLUMNS]
    return Columns(*arrays)


def writes(buffers: dict[str, torch.Tensor]) -> Hashable:
    """Differs once torch has changed or replaced a column. NumPy's changes do not count."""
    with torch._C.DisableTorchFunctionSubclass():
        return tuple((x.data_ptr(), x.is_inference() or x._version) for x in tensors(buffers))


def decay_exponent(module: MCHManagedCollisionModule) -> float | None:
    """That of LRU or DistanceLFU, and 1 for LFU. None for any policy that may score otherwise."""
    policy = module._eviction_policy
    exponent = getattr(policy, "_decay_exponent", 1.0)
    return exponent if type(policy) in _POLICIES and exponent > 0 else None


class History(NamedTuple):
    """An interval's distinct ids that pass the filter, ascending, and its last batch's number."""

    ids: np.ndarray
    counts: np.ndarray
    last_access: np.ndarray | None
    now: int


def end_interval(clone: MCHManagedCollisionModule, features: object) -> History:
    """Give a fork its interval's last batch. What it would evict by is returned instead."""
    ended = []

    def keep(ids: torch.Tensor, counts: torch.Tensor, metadata: dict[str, torch.Tensor]) -> None:
        last_access = metadata["last_access_iter"].numpy() if metadata else None
        ended.append(History(ids.numpy(), counts.numpy(), last_access, clone._current_iter))

    clone._update_and_evict = keep
    clone.profile(features)
    del clone._update_and_evict
    return ended[0]
