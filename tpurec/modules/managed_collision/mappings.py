"""The state of one `MCHManagedCollisionModule`: where it lives, and how it is copied and saved.

TorchRec keeps part of it in plain attributes, which `state_dict` leaves out.
"""

import copy
from collections.abc import Hashable, Mapping
from typing import Any

import torch

_COUNTERS = (
    "_current_iter",
    "_last_eviction_iter",
    "_input_history_buffer_size",
    "_current_history_buffer_offset",
)
_CLOCK = "_current_iter_tensor"
_HISTORY = "_history_accumulator"


def bring_to_host(module: Any) -> None:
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


def _link_metadata(module: Any) -> None:
    """TorchRec reaches these buffers through dicts, which go stale when a buffer is replaced."""
    module._mch_metadata = {n: module._buffers[f"_mch_{n}"] for n in module._mch_metadata}
    module._history_metadata = {
        n: module._buffers[f"_history_{n}"] for n in module._history_metadata
    }


def batches_seen(module: Any) -> int:
    return int(module._current_iter_tensor) if module._current_iter < 0 else module._current_iter


def evicts_next(module: Any) -> bool:
    """Whether the next training batch ends an eviction interval."""
    return module._current_iter - module._last_eviction_iter + 1 == module._eviction_interval


def room_in_history(module: Any) -> float:
    if module._input_history_buffer_size < 0:  # the first batch will size it
        return float("inf")
    return module._input_history_buffer_size - module._current_history_buffer_offset


def version(module: Any) -> Hashable:
    """Differs once the module would treat a batch differently."""
    ids = module._mch_sorted_raw_ids
    counters = (getattr(module, name) for name in _COUNTERS)
    return module.training, id(ids), ids.is_inference() or ids._version, *counters


def fork(module: Any) -> Any:
    """A copy that keeps its state while the other takes one batch.

    A batch that does not evict only appends to the history, so the two then share their buffers.
    """
    twin, deep = copy.copy(module), evicts_next(module)
    twin._buffers = {n: x.clone() if deep or n == _CLOCK else x for n, x in module._buffers.items()}
    twin._non_persistent_buffers_set = set(module._non_persistent_buffers_set)
    if deep and hasattr(module, _HISTORY):
        twin._history_accumulator = module._history_accumulator.clone()
    _link_metadata(twin)
    return twin


def take_state(module: Any, twin: Any) -> None:
    """Make `module` what its fork is. What `state_dict` holds is changed in place."""
    for name, tensor in twin._buffers.items():
        if name in twin._non_persistent_buffers_set:
            module.register_buffer(name, tensor, persistent=False)
        elif tensor is not module._buffers[name]:
            module._buffers[name].copy_(tensor)
    for name in (*_COUNTERS, _HISTORY, "_history_metadata"):
        if hasattr(twin, name):
            setattr(module, name, getattr(twin, name))


def hidden_state(module: Any) -> dict[str, torch.Tensor]:
    """What decides later evictions and is not in `state_dict`."""
    state = {"counters": torch.tensor([getattr(module, name) for name in _COUNTERS])}
    if used := module._current_history_buffer_offset:
        columns = (module._history_accumulator, *module._history_metadata.values())
        state["history"] = torch.stack([column[:used] for column in columns])
    return state


def load_hidden_state(module: Any, state: Mapping[str, torch.Tensor]) -> None:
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
