"""`tpurec.from_pretrained`."""

import contextlib
import json
import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
import torchrec
from safetensors import SafetensorError, safe_open
from torch import nn

from tpurec.buckets import REQUESTS_AT_ONCE, AnyPath, BucketPath
from tpurec.checkpoints.contents import Contents, SavedArray, materialise, unwrapped
from tpurec.checkpoints.loading import restore
from tpurec.checkpoints.optimizers import Optimizers
from tpurec.embeddings.runtime import processes
from tpurec.export import runs, tables
from tpurec.export.outputs import CONFIG, FORMAT_VERSION, INDEX, RUN_CONFIG, WEIGHTS, locate
from tpurec.export.writing import DTYPE_CODES
from tpurec.modules.bags import EmbeddingBagCollection
from tpurec.modules.sequences import EmbeddingCollection
from tpurec.training.next_item.configs import is_semantic
from tpurec.training.runs import build_from_config
from tpurec.training.settings import NEXT_ITEM, task_of

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
_LONGEST_HEADER = 10**8  # the format's own limit


def from_pretrained(
    path: str | os.PathLike[str], model: nn.Module | None = None, *, trust_code: bool = False
) -> nn.Module:
    """The model in a folder that `save_pretrained` or `tpurec export` wrote, in eval mode.

    Tables in int8 are widened again. All processes call this together.

    Args:
        path: a local path, or a gs:// URI.
        model: the module to load into. Without it, a lone collection or a model of `tpurec train`
            is rebuilt on the devices present, with all of config.json as its `config`. A decoder
            of semantic ids is Hugging Face's, and keeps its own.
        trust_code: allow importing the `module:function` that a run's config names.

    Example:
        >>> import tempfile, torchrec, tpurec
        >>> table = torchrec.EmbeddingBagConfig(100, 4, name="t", feature_names=["item"])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     tpurec.save_pretrained(torchrec.EmbeddingBagCollection([table]), folder)
        ...     model = tpurec.from_pretrained(folder)
        >>> model.embedding_bags["t"].weight.shape, model.training
        (torch.Size([100, 4]), False)
    """
    with processes.together("read an export"):
        folder = locate(path)
        config, weights = open_export(folder)
        in_int8 = weights.keys() & config["tpurec"]["int8_tables"]
        weights |= {key: _Int8(weights[key]) for key in in_int8}
        if model is None:
            model = _build(folder, config, trust_code)
            if not is_semantic(config):  # Hugging Face's model needs its own
                vars(model)["config"] = config
        inner = unwrapped(model)
        materialise(inner)
    at_once = REQUESTS_AT_ONCE if isinstance(folder, BucketPath) else 1
    restore(folder, Contents(weights, reads_at_once=at_once), inner, Optimizers(inner, None))
    return model.eval()


def open_export(folder: AnyPath) -> tuple[dict[str, Any], dict[str, SavedArray]]:
    """Its config.json, and its weights as they are stored."""
    return _read_config(folder), _open_weights(folder)


@contextlib.contextmanager
def _reading(file: AnyPath) -> Iterator[None]:
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing, so {file.parent} is not a whole export.")
    try:
        yield
    except (SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} is damaged, or is not from tpurec ({error!r}).") from None


def _read_config(folder: AnyPath) -> dict[str, Any]:
    with _reading(folder / CONFIG):
        config = json.loads((folder / CONFIG).read_bytes())
        version = config["tpurec"]["format_version"]
        if version <= FORMAT_VERSION and {"collections", "int8_tables"} - config["tpurec"].keys():
            raise KeyError("tpurec")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{folder / CONFIG} has format version {version}, and this tpurec reads up to "
            f"{FORMAT_VERSION}. Upgrade tpurec."
        )
    if (checksum := config.get("tpurec_run_checksum")) is not None:
        with _reading(folder / RUN_CONFIG):
            if zlib.crc32(content := (folder / RUN_CONFIG).read_bytes()) != checksum:
                raise ValueError(f"it does not belong to its {CONFIG}")
            return json.loads(content) | {"tpurec": config["tpurec"]}
    return config


class _Mapped(SavedArray):
    """A tensor in a local file, which the safetensors library maps."""

    def __init__(self, file: safe_open, key: str) -> None:
        self._file, self._key = file, key
        saved = file.get_slice(key)
        self.shape, self.dtype = tuple(saved.get_shape()), _DTYPES[saved.get_dtype()]

    def __getitem__(self, rows: slice | EllipsisType) -> torch.Tensor:
        file, key = self._file, self._key
        return file.get_tensor(key) if rows is ... else file.get_slice(key)[rows]


class _Remote(SavedArray):
    """A tensor in a file in a bucket, of which only the rows asked for are fetched."""

    def __init__(self, file: BucketPath, start: int, entry: dict[str, Any]) -> None:
        self._file, self._start = file, start + entry["data_offsets"][0]
        self.shape, self.dtype = tuple(entry["shape"]), _DTYPES[entry["dtype"]]

    def __getitem__(self, rows: slice | EllipsisType) -> torch.Tensor:
        shape = self.shape if rows is ... else (rows.stop - rows.start, *self.shape[1:])
        skipped = 0 if rows is ... else rows.start * math.prod(shape[1:]) * self.dtype.itemsize
        tensor = torch.empty(shape, dtype=self.dtype, device="cpu")
        content = self._file.read_range(self._start + skipped, tensor.nbytes)
        tensor.view(-1).view(torch.uint8).numpy()[:] = memoryview(content)
        return tensor


class _Int8(SavedArray):
    """A quantised table, whose rows are widened as they are read."""

    def __init__(self, stored: SavedArray) -> None:
        self._stored, self.dtype = stored, torch.float32
        self.shape = stored.shape[0], stored.shape[1] - tables.SCALE_BYTES

    def __getitem__(self, rows: slice | EllipsisType) -> torch.Tensor:
        return tables.from_int8(*tables.split_int8(self._stored[rows]))


def _on_disk(path: Path) -> list[tuple[str, SavedArray]]:
    file = safe_open(path, "pt")
    return [(key, _Mapped(file, key)) for key in file.offset_keys()]


def _in_bucket(path: BucketPath) -> list[tuple[str, SavedArray]]:
    size = path.size() or 0
    start = 8 + int.from_bytes(path.read_range(0, min(8, size)), "little")
    if start > min(size, _LONGEST_HEADER):
        raise ValueError("it has no header")
    header = json.loads(path.read_range(8, start - 8))
    header.pop("__metadata__", None)
    if start + max((own["data_offsets"][1] for own in header.values()), default=0) != size:
        raise ValueError("its size is not what its header says")
    return [(key, _Remote(path, start, entry)) for key, entry in header.items()]


def _open_weights(folder: AnyPath) -> dict[str, SavedArray]:
    names = {WEIGHTS}
    if (folder / INDEX).exists():
        with _reading(folder / INDEX):
            places = json.loads((folder / INDEX).read_bytes())["weight_map"]
            names = {Path(name).name for name in places.values()}
    weights: dict[str, SavedArray] = {}
    for name in sorted(names):
        with _reading(folder / name):
            path = folder / name
            arrays = _in_bucket(path) if isinstance(path, BucketPath) else _on_disk(path)
            weights.update(arrays)
    return weights


def _build(folder: AnyPath, config: dict[str, Any], trust_code: bool) -> nn.Module:
    if config.get("model_type") == runs.MODEL_TYPE:
        task = task_of(config)
        with _reading(folder / CONFIG):
            name = config["model"]
            if task == NEXT_ITEM:  # only its config can make this fail
                return build_from_config(config)
        if runs.names_code(config) and not trust_code:
            raise ValueError(
                f"{folder / CONFIG} builds its model by importing {name!r}. If you trust that, "
                "pass trust_code=True. Or build the model yourself, and pass it."
            )
        return build_from_config(config)
    if "" in config["tpurec"]["collections"]:
        with _reading(folder / CONFIG):
            return _build_collection(config["tpurec"]["collections"][""])
    raise ValueError(
        f"{folder} does not say how to build its model. Build it yourself, and pass it: "
        "tpurec.from_pretrained(path, model)."
    )


def _build_collection(described: dict[str, Any]) -> nn.Module:
    is_pooled = described["class"] == "EmbeddingBagCollection"
    configs = []
    for table in described["tables"]:
        fields = table | {"data_type": torchrec.DataType[table["data_type"]]}
        if is_pooled:
            fields["pooling"] = torchrec.PoolingType[table["pooling"]]
        kind = torchrec.EmbeddingBagConfig if is_pooled else torchrec.EmbeddingConfig
        configs.append(kind(**fields))
    if is_pooled:
        return EmbeddingBagCollection(configs, described["is_weighted"])
    return EmbeddingCollection(configs, need_indices=described["need_indices"])
