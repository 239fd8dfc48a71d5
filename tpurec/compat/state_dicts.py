"""The private names in torch's state dicts, and in the files that torch saves them to."""

import io
import pathlib
import pickle

import torch
from torch import nn
from torch.distributed.checkpoint import filesystem, metadata

_WRAPPER_NAMES = {"module", "_orig_mod", "_dmp_wrapped_module"}

_METADATA_CLASSES = {
    metadata.__name__: [
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ],
    filesystem.__name__: ["_StorageInfo"],
    "torch": ["Size", *(name for name, x in vars(torch).items() if isinstance(x, torch.dtype))],
    "torch.serialization": ["_get_layout"],
}


def compiled_module(wrapper: nn.Module) -> nn.Module | None:
    """The module inside what `torch.compile` returns. Any other has none."""
    return wrapper._modules.get("_orig_mod")


def bare_key(key: str) -> str:
    """`key` without the parts that `torch.compile` and data or model parallelism add."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)


def is_extra_state(key: str) -> bool:
    """Whether its value comes from a module's `get_extra_state`, and so can be anything."""
    return key.endswith("_extra_state")


def has_load_hooks(module: nn.Module) -> bool:
    """Whether anything runs before the module loads its part of a state dict."""
    return bool(module._load_state_dict_pre_hooks)


def offset_in_file(storage: torch.UntypedStorage) -> int:
    """Where the bytes lie of a storage that `torch.load` has put on the meta device."""
    assert storage._checkpoint_offset is not None
    return storage._checkpoint_offset


class _MetadataUnpickler(pickle.Unpickler):
    """An unpickler that builds only the classes of a distributed checkpoint's index."""

    def find_class(self, module: str, name: str) -> object:
        if module.partition(".")[0] == "pathlib":  # where it was saved, which is not used
            return pathlib.PurePosixPath
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name} ")
        return super().find_class(module, name)


def load_metadata(content: bytes) -> metadata.Metadata:
    """The index of a distributed checkpoint. Torch itself would run whatever the file names."""
    return _MetadataUnpickler(io.BytesIO(content)).load()
