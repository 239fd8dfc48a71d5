"""One batch's way through a collection's mappings, worked out before anything changes."""

import contextlib
import functools
import warnings
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from tpurec.compat import managed_collision as mch
from tpurec.compat.jagged import stride_per_key_per_rank
from tpurec.embeddings.runtime import processes
from tpurec.modules.lookup.features import read_features
from tpurec.modules.managed_collision import eviction
from tpurec.tensors.staging import to_host


@contextlib.contextmanager
def _on_host() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        yield


@contextlib.contextmanager
def _seeded(*keys: object) -> Iterator[None]:
    """Draws in this block are the same in every process, however often they are repeated."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(zlib.crc32(repr(keys).encode()))
        yield


def _as_input(table: str, ids: torch.Tensor) -> dict[str, JaggedTensor]:
    return {table: JaggedTensor(ids, offsets=torch.tensor([0, len(ids)]))}


@dataclass
class _MappingUpdate:
    """The change that a training batch's `ids` make to one table's mapping.

    If they evict, `after` is the mapping that results, and `rows` are to become `values`.
    """

    ids: torch.Tensor
    after: MCHManagedCollisionModule | None = None
    rows: np.ndarray | None = None
    values: Any = None


class Remapping:
    """One batch with its raw ids mapped to rows, in `features`, and the changes that it causes.

    Until `apply`, no mapping and no table has changed.

    Args:
        collisions: the `ManagedCollisions` that maps the ids.
        is_share: whether the other processes hold further samples of the batch.
    """

    def __init__(self, collisions: Any, features: KeyedJaggedTensor, is_share: bool) -> None:
        self._collisions, self._mappings = collisions, collisions.mappings()
        self._versions = list(map(mch.version, self._mappings.values()))
        with processes.before_exchange() if is_share else contextlib.nullcontext():
            given = self._checked(features)
            features = self._in_order(given)
            with _on_host():
                hashed = self._hashed(features)
        with _on_host():
            trained = {name: hashed[name] for name, m in self._mappings.items() if m.training}
            shares = collisions.exchange(trained) if is_share and trained else [trained]
            self._updates = {n: self._update(n, [share[n] for share in shares]) for n in trained}
            rows = torch.cat([self._rows(name, torch.cat(ids)) for name, ids in hashed.items()])
        self.features = KeyedJaggedTensor(
            features.keys(),
            rows,
            features.weights_or_none(),
            features.lengths(),
            stride=features.stride(),
            stride_per_key_per_rank=stride_per_key_per_rank(features),
            inverse_indices=given.inverse_indices_or_none(),  # which `permute` drops
        )

    def _checked(self, features: object) -> KeyedJaggedTensor:
        """`features` on the host. Raises whatever their lookup would."""
        if not isinstance(features, KeyedJaggedTensor):
            raise TypeError(f"Expected a KeyedJaggedTensor, got {type(features).__name__}.")
        collection = self._collisions.collection
        read_features(features, collection.query, collection.is_weighted())
        if collection.is_weighted() and any(spec.mean for spec in collection.query.features):
            collection.read_batch(features)  # which refuses the two together
        return to_host(features)

    def _in_order(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        keys = features.keys()
        wanted = [spec.name for spec in self._collisions.collection.query.features]
        return features if keys == wanted else features.permute(list(map(keys.index, wanted)))

    def _hashed(self, features: KeyedJaggedTensor) -> dict[str, list[torch.Tensor]]:
        """The ids of each table, by feature, after its `input_hash_func`."""
        raw = features.values().long().split(features.length_per_key())
        hashed = {}
        for name, indices in self._collisions.collection.query.features_by_table.items():
            joined = _as_input(name, torch.cat([raw[at] for at in indices]))
            ids = self._mappings[name].preprocess(joined)[name].values().long()
            hashed[name] = list(ids.split([len(raw[at]) for at in indices]))
        return hashed

    def _update(self, name: str, shares: list[list[torch.Tensor]]) -> _MappingUpdate:
        # The order of the global batch, which decides what a full history leaves out.
        by_feature = zip(*shares, strict=True)
        update = _MappingUpdate(torch.cat([ids for feature in by_feature for ids in feature]))
        module, collisions = self._mappings[name], self._collisions
        if len(update.ids) > mch.room_in_history(module):
            warnings.warn(
                f"The history of table {name!r} is full, so some ids of this eviction interval do "
                "not count towards getting or keeping a row. TorchRec sizes it for 1.25 times the "
                "first batch's ids; start with a batch of typical size.",
                stacklevel=2,
            )
        if mch.evicts_next(module):
            with _seeded(collisions.seed, name, mch.batches_seen(module)):
                update.after = mch.fork(module)
                update.after.profile(_as_input(name, update.ids))
                rows = update.after.evict()
                if len(rows) and collisions.on_eviction == "reset":
                    config = next(c for c in collisions.embedding_configs() if c.name == name)
                    dtype = collisions.collection.table_parameters()[name].dtype
                    update.rows = rows.numpy()
                    update.values = eviction.draw_rows(config, len(rows), dtype)
        return update

    def _rows(self, name: str, ids: torch.Tensor) -> torch.Tensor:
        after = self._updates[name].after if name in self._updates else None
        return (after or self._mappings[name]).remap(_as_input(name, ids))[name].values()

    @property
    def learns(self) -> bool:
        return bool(self._updates)

    @property
    def resets_rows(self) -> bool:
        return any(update.rows is not None for update in self._updates.values())

    def is_stale(self) -> bool:
        return self._versions != list(map(mch.version, self._mappings.values()))

    def undoers(self) -> list[Callable[[], None]]:
        """Call before `apply`, for the functions that take it back."""
        tables = self._collisions.collection.table_parameters()
        steps: list[Callable[[], None]] = []
        with _on_host():
            for name, update in self._updates.items():
                module = self._mappings[name]
                steps.append(functools.partial(mch.take_state, module, mch.fork(module)))
                if update.rows is not None:
                    steps.append(eviction.keep_rows(tables[name], update.rows))
        return steps

    def apply(self) -> None:
        tables, silently = self._collisions.collection.table_parameters(), self._collisions.silent
        with _on_host():
            for name, update in self._updates.items():
                if update.rows is not None:
                    eviction.reset_rows(tables[name], update.rows, update.values, silently)
                if update.after is None:
                    self._mappings[name].profile(_as_input(name, update.ids))
                else:
                    mch.take_state(self._mappings[name], update.after)
