"""`tpurec.from_pretrained`."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torchrec
from safetensors import SafetensorError, safe_open
from torch import nn

from tpurec.checkpoints.contents import Contents, SavedArray, materialise, unwrapped
from tpurec.checkpoints.loading import restore
from tpurec.checkpoints.optimizers import Optimizers
from tpurec.embeddings import processes
from tpurec.export import runs, tables
from tpurec.export.outputs import CONFIG, FORMAT_VERSION, INDEX, WEIGHTS, local_path
from tpurec.export.writing import DTYPE_CODES
from tpurec.modules.bags import EmbeddingBagCollection
from tpurec.modules.sequences import EmbeddingCollection
from tpurec.training.runs import build_from_config

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


def from_pretrained(
    path: str | os.PathLike[str], model: nn.Module | None = None, *, trust_code: bool = False
) -> Any:
    """The model in a folder that `save_pretrained` or `tpurec export` wrote, in eval mode.

    Tables in int8 are widened again. All processes call this together.

    Args:
        model: the module to load into. Without it, a lone collection or a model of `tpurec train`
            is rebuilt on the devices present, with all of config.json as its `config`.
        trust_code: allow importing the `module:function` that a run's config names.
    """
    with processes.together("read an export"):
        folder = local_path(path)
        config = _read_config(folder)
        weights = _open_weights(folder, set(config["tpurec"]["int8_tables"]))
        if model is None:
            model = _build(folder, config, trust_code)
            vars(model)["config"] = config
        inner = unwrapped(model)
        materialise(inner)
    restore(folder, Contents(weights), inner, Optimizers(inner, None))
    return model.eval()


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing, so {file.parent} is not a whole export.")
    try:
        yield
    except (SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{file} is damaged, or is not from tpurec ({error!r}).") from None


def _read_config(folder: Path) -> dict[str, Any]:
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
    return config


class _Exported(SavedArray):
    def __init__(self, file: Any, key: str, is_int8: bool) -> None:
        self._file, self._key, self._is_int8 = file, key, is_int8
        saved = file.get_slice(key)
        self.shape, self.dtype = tuple(saved.get_shape()), _DTYPES[saved.get_dtype()]
        if is_int8:
            self.shape = self.shape[0], self.shape[1] - tables.SCALE_BYTES
            self.dtype = torch.float32

    def __getitem__(self, rows: Any) -> torch.Tensor:
        file, key = self._file, self._key
        values = file.get_tensor(key) if rows is ... else file.get_slice(key)[rows]
        return tables.from_int8(*tables.split_int8(values)) if self._is_int8 else values


def _open_weights(folder: Path, int8_tables: set[str]) -> dict[str, SavedArray]:
    names = {WEIGHTS}
    if (folder / INDEX).exists():
        with _reading(folder / INDEX):
            places = json.loads((folder / INDEX).read_bytes())["weight_map"]
            names = {Path(name).name for name in places.values()}
    weights: dict[str, SavedArray] = {}
    for name in sorted(names):
        with _reading(folder / name):
            file = safe_open(folder / name, "pt")
            weights |= {key: _Exported(file, key, key in int8_tables) for key in file.offset_keys()}
    return weights


def _build(folder: Path, config: dict[str, Any], trust_code: bool) -> nn.Module:
    if config.get("model_type") == runs.MODEL_TYPE:
        with _reading(folder / CONFIG):
            names_code = config["model"] not in runs.BUILT_IN_MODELS
        if names_code and not trust_code:
            raise ValueError(
                f"{folder / CONFIG} builds its model by importing {config['model']!r}. If you "
                "trust that, pass trust_code=True. Or build the model yourself, and pass it."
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
