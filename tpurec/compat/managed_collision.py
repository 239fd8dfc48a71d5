"""TorchRec's managed collision: the parts of its wrappers, and the state of its mappings.

A mapping is an `MCHManagedCollisionModule`, which gives each raw id a row of one table. TorchRec
keeps part of its state in plain attributes, which `state_dict` leaves out.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection as Wrapper
from torchrec.modules.mc_modules import ManagedCollisionCollection, MCHManagedCollisionModule

from tpurec.compat import lazy_mapping

_COUNTERS = (
    "_current_iter",
    "_last_eviction_iter",
    "_input_history_buffer_size",
    "_current_history_buffer_offset",
)
_CLOCK = "_current_iter_tensor"
_HISTORY = "_history_accumulator"

FREE = torch.iinfo(torch.int64).max
"""The id of a row that no id holds."""

TABLES = "_embedding_module"
"""The name of a wrapper's submodule that holds the tables."""


def collisions_of(wrapper: Wrapper) -> ManagedCollisionCollection:
    return wrapper._managed_collision_collection


def allows_in_place_update(wrapper: Wrapper) -> bool:
    return wrapper._allow_in_place_embed_weight_update


def mappings_of(collisions: ManagedCollisionCollection) -> dict[str, MCHManagedCollisionModule]:
    return dict(collisions._managed_collision_modules.items())


class MappingKeys(NamedTuple):
    """Where a mapping is: its collection's path, its table's name, and how its keys begin."""

    collisions: str
    table: str
    prefix: str


def state_keys(model: torch.nn.Module) -> Iterator[tuple[str, MappingKeys]]:
    """The key of each table that has a mapping, sharded or not, with the mapping's keys."""
    for path, wrapper in model.named_modules(remove_duplicate=False):
        if isinstance(wrapper, Wrapper):
            start = f"{path}." if path else ""
            is_pooled = hasattr(getattr(wrapper, TABLES), "embedding_bags")
            kind = "embedding_bags" if is_pooled else "embeddings"
            collisions = f"{start}_managed_collision_collection"
            for name in mappings_of(collisions_of(wrapper)):
                prefix = f"{collisions}._managed_collision_modules.{name}."
                yield f"{start}{TABLES}.{kind}.{name}.weight", MappingKeys(collisions, name, prefix)


def grown_state(
    keys: MappingKeys, saved: Mapping[str, Any], current: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The entries that let a longer mapping take a saved one. Its further rows are free."""
    ids, rows = f"{keys.prefix}_mch_sorted_raw_ids", f"{keys.prefix}_mch_remapped_ids_mapping"
    segments = f"{keys.prefix}_output_segments_tensor"
    old_rows = saved[rows][...]
    known, size = len(old_rows), len(current[rows])
    state = {
        segments: current[segments].clone(),
        rows: torch.cat([old_rows, torch.arange(known, size, device="cpu")]),
        ids: torch.nn.functional.pad(saved[ids][...], (0, size - known)),
    }
    state[ids][known:] = FREE
    for key in current.keys() - state.keys():
        if key.startswith(f"{keys.prefix}_mch_"):
            # The last row has a score that keeps it from being given out, and is last no more.
            metadata = saved[key][...].masked_fill(old_rows == known - 1, 0)
            state[key] = torch.nn.functional.pad(metadata, (0, size - known))
    return state


def check_mappings(collisions: ManagedCollisionCollection, holder: str) -> None:
    """Refuse mappings that tpurec cannot run, or that TorchRec would pair with the wrong ids."""
    modules, tables = mappings_of(collisions), collisions._table_to_features
    for name, module in modules.items():
        is_plain = type(module) in (MCHManagedCollisionModule, lazy_mapping.LazyMapping)
        if not is_plain or module._output_global_offset:
            raise NotImplementedError(
                f"{holder} maps the ids of table {name!r} with a {type(module).__name__} that "
                "tpurec cannot run. Use a plain MCHManagedCollisionModule, with no "
                "output_global_offset. (HashZch modules insert ids on CUDA only.)"
            )
    if list(modules) != list(tables) or len(set(modules.values())) < len(modules):
        raise ValueError(
            f"{holder} has managed-collision modules for {list(modules)}, which TorchRec pairs by "
            f"position with the tables {list(tables)}. Give each table its own, in that order."
        )
    readers = Counter(feature for features in tables.values() for feature in features)
    if shared := [feature for feature, count in readers.items() if count > 1]:
        raise ValueError(
            f"{holder} looks up feature {shared[0]!r} in several tables, and TorchRec would give "
            "them all the rows of one mapping. Give each table a copy under another name."
        )
    if not all(tables.values()):
        raise ValueError(f"{holder} has a table without feature_names. Name its features.")


def bring_to_host(module: MCHManagedCollisionModule) -> None:
    """Give a mapping that was built on another device, such as meta, its buffers on the CPU."""
    if module.device.type != "cpu":
        size, cpu = module.output_size(), torch.device("cpu")
        with torch.inference_mode(False):
            fresh = module.rebuild_with_output_id_range((0, size), [0, size], cpu)
            rows = module._mch_remapped_ids_mapping
            # After `to_empty` the buffers hold anything, unless a state dict was loaded since.
            if not rows.is_meta and rows.cpu().sort().values.equal(fresh._mch_remapped_ids_mapping):
                for name, tensor in module.state_dict().items():
                    fresh._buffers[name].copy_(tensor)
        module._buffers.update(fresh._buffers)
        module._device, module._evicted_emb_indices = cpu, fresh._evicted_emb_indices
        module._init_output_segments_tensor = fresh._output_segments_tensor
    _link_metadata(module)


def _link_metadata(module: MCHManagedCollisionModule) -> None:
    """TorchRec reaches these buffers through dicts, which go stale when a buffer is replaced."""
    buffers = module._buffers
    module._mch_metadata = {name: buffers[f"_mch_{name}"] for name in module._mch_metadata}
    module._history_metadata = {n: buffers[f"_history_{n}"] for n in module._history_metadata}


def batches_seen(module: MCHManagedCollisionModule) -> int:
    return int(module._current_iter_tensor) if module._current_iter < 0 else module._current_iter


def evicts_next(module: MCHManagedCollisionModule) -> bool:
    """Whether the next training batch ends an eviction interval."""
    return module._current_iter - module._last_eviction_iter + 1 == module._eviction_interval


def room_in_history(module: MCHManagedCollisionModule) -> float:
    if module._input_history_buffer_size < 0:  # the first batch will size it
        return float("inf")
    return module._input_history_buffer_size - module._current_history_buffer_offset


def version(module: MCHManagedCollisionModule) -> Hashable:
    """Differs once the module would treat a batch differently."""
    counters = (getattr(module, name) for name in _COUNTERS)
    return module.training, lazy_mapping.writes(module._buffers), *counters


def fork(module: MCHManagedCollisionModule, shares_rows: bool = False) -> MCHManagedCollisionModule:
    """A copy that keeps its state while the other takes one batch.

    A batch that does not evict only appends to the history, so the two then share their buffers.
    With `shares_rows` they always share ids, rows and metadata, which are left to an index.
    """
    clone, deep = lazy_mapping.plain_twin(module), evicts_next(module)
    clone._buffers = {
        n: x.clone() if n == _CLOCK or (deep and not (shares_rows and n.startswith("_mch_"))) else x
        for n, x in module._buffers.items()
    }
    clone._non_persistent_buffers_set = set(module._non_persistent_buffers_set)
    if deep and hasattr(module, _HISTORY):
        clone._history_accumulator = module._history_accumulator.clone()
    _link_metadata(clone)
    return clone


def take_state(module: MCHManagedCollisionModule, clone: MCHManagedCollisionModule) -> None:
    """Make `module` what its fork `clone` is. What `state_dict` holds is changed in place."""
    for name, tensor in clone._buffers.items():
        if name in clone._non_persistent_buffers_set:
            module.register_buffer(name, tensor, persistent=False)
        elif tensor is not module._buffers[name]:
            module._buffers[name].copy_(tensor)
    for name in (*_COUNTERS, _HISTORY, "_history_metadata"):
        if hasattr(clone, name):
            setattr(module, name, getattr(clone, name))


def hidden_state(module: MCHManagedCollisionModule) -> dict[str, torch.Tensor]:
    """What decides later evictions and is not in `state_dict`."""
    state = {"counters": torch.tensor([getattr(module, name) for name in _COUNTERS])}
    if used := module._current_history_buffer_offset:
        columns = (module._history_accumulator, *module._history_metadata.values())
        state["history"] = torch.stack([column[:used] for column in columns])
    return state


def load_hidden_state(module: MCHManagedCollisionModule, state: Mapping[str, torch.Tensor]) -> None:
    for name, value in zip(_COUNTERS, state["counters"].tolist(), strict=True):
        setattr(module, name, value)
    # An interval that was shortened since would otherwise never end.
    overdue = module._current_iter - module._eviction_interval + 1
    module._last_eviction_iter = max(module._last_eviction_iter, overdue)
    policy = module._eviction_policy
    names = [info.metadata_name for info in policy.metadata_info if info.is_history_metadata]
    shape = (1 + len(names), max(0, module._input_history_buffer_size))
    history = torch.zeros(shape, dtype=torch.int64, device="cpu")
    if "history" in state:
        history[:, : module._current_history_buffer_offset] = state["history"]
    module._history_accumulator, *columns = (column.clone() for column in history)
    module._history_metadata = dict(zip(names, columns, strict=True))
    for name, column in module._history_metadata.items():
        module.register_buffer(f"_history_{name}", column, persistent=False)
