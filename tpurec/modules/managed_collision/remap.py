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

from tpurec.embeddings.runtime import processes
from tpurec.modules.lookup.features import read_features
from tpurec.modules.managed_collision import eviction, mappings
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
    """What a training batch teaches one table's mapping.

    If it evicts, `after` is the mapping that results, and `rows` are to become `values`.
    """

    ids: torch.Tensor
    after: Any = None
    rows: np.ndarray | None = None
    values: Any = None


class Remapping:
    """`features` holds the batch's rows. Until `apply`, no mapping and no table has changed.

    Args:
        is_share: whether the other processes hold further samples of the batch.
    """

    def __init__(self, collisions: Any, features: Any, is_share: bool) -> None:
        self._collisions, self._modules = collisions, collisions.mappings()
        self._versions = list(map(mappings.version, self._modules.values()))
        with processes.before_exchange() if is_share else contextlib.nullcontext():
            given = self._checked(features)
            features = self._in_order(given)
            with _on_host():
                own = self._hashed(features)
        with _on_host():
            taught = {name: own[name] for name, module in self._modules.items() if module.training}
            shares = collisions.exchange(taught) if is_share and taught else [taught]
            self._lessons = {name: self._lesson(name, [s[name] for s in shares]) for name in taught}
            rows = torch.cat([self._rows(name, torch.cat(ids)) for name, ids in own.items()])
        self.features = KeyedJaggedTensor(
            features.keys(),
            rows,
            features.weights_or_none(),
            features.lengths(),
            stride=features.stride(),
            stride_per_key_per_rank=features._stride_per_key_per_rank,
            inverse_indices=given.inverse_indices_or_none(),  # which `permute` drops
        )

    def _checked(self, features: Any) -> KeyedJaggedTensor:
        """`features` on the host. Raises whatever their lookup would."""
        if not isinstance(features, KeyedJaggedTensor):
            raise TypeError(f"Expected a KeyedJaggedTensor, got {type(features).__name__}.")
        collection = self._collisions.collection
        read_features(features, collection.query, collection.is_weighted())
        if collection.is_weighted() and any(read.mean for read in collection.query.features):
            collection.read_batch(features)  # which refuses the two together
        return to_host(features)

    def _in_order(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        keys, wanted = features.keys(), self._collisions._feature_names
        return features if keys == wanted else features.permute(list(map(keys.index, wanted)))

    def _hashed(self, features: KeyedJaggedTensor) -> dict[str, list[torch.Tensor]]:
        """The ids of each table, by feature, after its `input_hash_func`."""
        raw = features.values().long().split(features.length_per_key())
        hashed = {}
        for name, reads in self._collisions.collection.query.features_by_table.items():
            joined = _as_input(name, torch.cat([raw[at] for at in reads]))
            ids = self._modules[name].preprocess(joined)[name].values().long()
            hashed[name] = list(ids.split([len(raw[at]) for at in reads]))
        return hashed

    def _lesson(self, name: str, shares: list[list[Any]]) -> _MappingUpdate:
        # The order of the global batch, which decides what a full history leaves out.
        by_feature = zip(*shares, strict=True)
        lesson = _MappingUpdate(torch.cat([ids for feature in by_feature for ids in feature]))
        module, collisions = self._modules[name], self._collisions
        if len(lesson.ids) > mappings.room_in_history(module):
            warnings.warn(
                f"The history of table {name!r} is full, so some ids of this eviction interval do "
                "not count towards getting or keeping a row. TorchRec sizes it for 1.25 times the "
                "first batch's ids; start with a batch of typical size.",
                stacklevel=2,
            )
        if mappings.evicts_next(module):
            with _seeded(collisions.seed, name, mappings.batches_seen(module)):
                lesson.after = mappings.fork(module)
                lesson.after.profile(_as_input(name, lesson.ids))
                rows = lesson.after.evict()
                if len(rows) and collisions.on_eviction == "reset":
                    config = collisions._table_name_to_config[name]
                    dtype = collisions.collection.table_parameters()[name].dtype
                    lesson.rows = rows.numpy()
                    lesson.values = eviction.draw_rows(config, len(rows), dtype)
        return lesson

    def _rows(self, name: str, ids: torch.Tensor) -> torch.Tensor:
        after = self._lessons[name].after if name in self._lessons else None
        return (after or self._modules[name]).remap(_as_input(name, ids))[name].values()

    @property
    def learns(self) -> bool:
        return bool(self._lessons)

    @property
    def resets_rows(self) -> bool:
        return any(lesson.rows is not None for lesson in self._lessons.values())

    def is_stale(self) -> bool:
        return self._versions != list(map(mappings.version, self._modules.values()))

    def undoers(self) -> list[Callable[[], None]]:
        """Call before `apply`, for the functions that take it back."""
        tables = self._collisions.collection.table_parameters()
        steps: list[Callable[[], None]] = []
        with _on_host():
            for name, lesson in self._lessons.items():
                module = self._modules[name]
                steps.append(functools.partial(mappings.take_state, module, mappings.fork(module)))
                if lesson.rows is not None:
                    steps.append(eviction.keep_rows(tables[name], lesson.rows))
        return steps

    def apply(self) -> None:
        tables, silently = self._collisions.collection.table_parameters(), self._collisions.silent
        with _on_host():
            for name, lesson in self._lessons.items():
                if lesson.rows is not None:
                    eviction.reset_rows(tables[name], lesson.rows, lesson.values, silently)
                if lesson.after is None:
                    self._modules[name].profile(_as_input(name, lesson.ids))
                else:
                    mappings.take_state(self._modules[name], lesson.after)
