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

from tpurec.compat import lazy_mapping
from tpurec.compat import managed_collision as mch
from tpurec.compat.interrupts import uninterrupted
from tpurec.compat.jagged import stride_per_key_per_rank
from tpurec.embeddings.runtime import processes
from tpurec.modules.lookup.features import read_features
from tpurec.modules.managed_collision import eviction
from tpurec.modules.managed_collision.index import Eviction, MappingIndex, index_of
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
    Where the mapping has an index, `after` still has the ids and rows from before `indexed`.
    """

    ids: torch.Tensor
    after: MCHManagedCollisionModule | None = None
    indexed: tuple[MappingIndex, Eviction] | None = None
    rows: np.ndarray | None = None
    values: Any = None

    def evict(self, name: str, module: MCHManagedCollisionModule) -> np.ndarray:
        """Work out `after`, and return the rows that change hands."""
        features, exponent = _as_input(name, self.ids), lazy_mapping.decay_exponent(module)
        if exponent and (index := index_of(module)):
            draws = torch.get_rng_state()
            self.after = mch.fork(module, shares_rows=True)
            if found := index.work_out(lazy_mapping.end_interval(self.after, features), exponent):
                self.indexed = index, found
                return found.rows
            torch.set_rng_state(draws)  # so that a random filter draws the same again
        self.after = mch.fork(module)
        self.after.profile(features)
        return self.after.evict().numpy()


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
                rows = update.evict(name, module)
                if len(rows) and collisions.on_eviction == "reset":
                    config = next(c for c in collisions.embedding_configs() if c.name == name)
                    dtype = collisions.collection.table_parameters()[name].dtype
                    update.rows = rows
                    update.values = eviction.draw_rows(config, len(rows), dtype)
        return update

    def _rows(self, name: str, ids: torch.Tensor) -> torch.Tensor:
        module, update = self._mappings[name], self._updates.get(name, _MappingUpdate(ids))
        index, change = update.indexed or (None if update.after else index_of(module), None)
        if index:
            return torch.from_numpy(index.rows_of(ids.numpy(), change))
        return (update.after or module).remap(_as_input(name, ids))[name].values()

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
                before = mch.fork(module, shares_rows=update.indexed is not None)
                steps.append(functools.partial(mch.take_state, module, before))
                if update.indexed:
                    steps.append(functools.partial(MappingIndex.take_back, *update.indexed))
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
                    continue
                with uninterrupted():
                    if update.indexed:
                        MappingIndex.apply(*update.indexed)
                    mch.take_state(self._mappings[name], update.after)
