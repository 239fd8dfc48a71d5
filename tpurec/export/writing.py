"""`tpurec.save_pretrained`.

The safetensors library writes a file from tensors that are all in memory, so this writes the
format itself: a header with each tensor's place, and then their bytes.
"""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO, NamedTuple

import torch
from torch import nn

from tpurec.checkpoints.contents import as_numpy, materialise, unwrapped
from tpurec.embeddings.runtime import processes
from tpurec.export import outputs, tables
from tpurec.export.outputs import CONFIG, FORMAT_VERSION, INDEX, WEIGHTS
from tpurec.tensors.handle import TableTensor

MAX_SHARD_BYTES = 50 * 10**9

Pieces = Iterator[bytes | memoryview]

DTYPE_CODES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


class _Entry(NamedTuple):
    """A tensor of the state dict, with the type and shape that it has in the file."""

    key: str
    tensor: torch.Tensor
    is_table: bool
    is_int8: bool

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.is_int8 else self.tensor.dtype

    @property
    def shape(self) -> list[int]:
        shape = list(self.tensor.shape)
        return [shape[0], shape[1] + tables.SCALE_BYTES] if self.is_int8 else shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def save_pretrained(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    config: Mapping[str, object] | None = None,
    quantize: str | None = None,
    overwrite: bool = False,
    max_shard_bytes: int = MAX_SHARD_BYTES,
) -> None:
    """Write a folder with model.safetensors, which has TorchRec's keys, and config.json.

    Tables pass through the host in blocks. All processes call this together, and the first writes.

    Args:
        path: a local path, or a gs:// URI.
        config: anything that JSON can hold, to be kept in config.json.
        quantize: "int8" for tables in the row-wise layout of TorchRec's quantised collections.
        overwrite: replace the export in a folder that is not empty. Its other files stay.
        max_shard_bytes: past this size there are several files and an index. No tensor is split.

    Example:
        >>> import tempfile, torchrec, tpurec
        >>> table = torchrec.EmbeddingBagConfig(100, 4, name="t", feature_names=["item"])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     tpurec.save_pretrained(tpurec.EmbeddingBagCollection([table]), folder)
        ...     sorted(os.listdir(folder))
        ['config.json', 'model.safetensors']
    """
    write_folder(model, path, config or {}, quantize, overwrite, {}, max_shard_bytes)


def write_folder(
    model: nn.Module,
    path: str | os.PathLike[str],
    config: Mapping[str, object],
    quantize: str | None,
    overwrite: bool,
    beside: Mapping[str, Pieces],
    max_shard_bytes: int = MAX_SHARD_BYTES,
) -> None:
    """As `save_pretrained`. The files `beside` the weights appear with them, or not at all."""
    with contextlib.ExitStack() as stack:
        with processes.together("export a model"):
            tables.check_quantize(quantize)
            model, where, open_file = unwrapped(model), outputs.locate(path), None
            entries = _entries(model, quantize is not None)
            text = _config(model, entries, config)
            files = _shards(entries, max_shard_bytes)
            if not processes.rank():
                outputs.check_free(where, True, overwrite)
                open_file = stack.enter_context(outputs.drafting_folder(where))
        for name, own in files.items():
            _write(open_file, name, _pieces(own))
        for name, pieces in beside.items():
            _write(open_file, name, pieces)
        with processes.together("finish an export"), stack:
            if open_file:
                open_file(CONFIG).write(f"{text}\n".encode())
            # Without an index, engines take every safetensors file for weights.
            if open_file and sum(name.endswith(".safetensors") for name in (*files, *beside)) > 1:
                places = {entry.key: name for name, own in files.items() for entry in own}
                sizes = {"total_size": sum(entry.nbytes for entry in entries)}
                index = {"metadata": sizes, "weight_map": places}
                open_file(INDEX).write(f"{json.dumps(index, indent=2)}\n".encode())


def _entries(model: nn.Module, in_int8: bool) -> list[_Entry]:
    materialise(model)
    weights, entries = tables.table_weights(model, in_int8), []
    for key, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, torch.Tensor) or value.dtype not in DTYPE_CODES or value.is_meta:
            raise ValueError(
                f"Cannot export {key}: safetensors holds only plain tensors that have values."
            )
        is_table = value in weights or (isinstance(value, TableTensor) and value.dim() == 2)
        entries.append(_Entry(key, value, is_table, in_int8 and value in weights))
    return entries


def _config(model: nn.Module, entries: list[_Entry], given: Mapping[str, object]) -> str:
    if "tpurec" in given:
        raise ValueError("The key 'tpurec' of config.json is taken. Leave it out of config=.")
    collections = tables.collections_of(model)
    own = {
        "format_version": FORMAT_VERSION,
        "collections": {path: tables.describe(one) for path, one in collections.items()},
        "int8_tables": [entry.key for entry in entries if entry.is_int8],
    }
    return json.dumps({"architectures": [type(model).__name__], **given, "tpurec": own}, indent=2)


def _shards(entries: list[_Entry], most_bytes: int) -> dict[str, list[_Entry]]:
    shards: list[list[_Entry]] = [[]]
    used = 0
    for entry in entries:
        if shards[-1] and used + entry.nbytes > most_bytes:
            shards.append([])
            used = 0
        shards[-1].append(entry)
        used += entry.nbytes
    if len(shards) == 1:
        return {WEIGHTS: entries}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": s for n, s in enumerate(shards, 1)}


def _pieces(entries: list[_Entry]) -> Pieces:
    """A file's bytes. Wider dtypes come first, so that every tensor is aligned."""
    entries = sorted(entries, key=lambda entry: -entry.dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for entry in entries:
        place = {"shape": entry.shape, "data_offsets": [start, start + entry.nbytes]}
        header[entry.key] = {"dtype": DTYPE_CODES[entry.dtype], **place}
        start += entry.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for entry in entries:
        for block in tables.blocks_of(entry.tensor) if entry.is_table else [entry.tensor]:
            values = tables.to_int8(block, entry.key) if entry.is_int8 else block
            yield as_numpy(values).reshape(-1).view("uint8").data


def _write(open_file: Callable[[str], BinaryIO] | None, name: str, pieces: Pieces) -> None:
    """Every process takes part in reading the pieces, so all stop if writing one fails."""
    file = None
    for piece in pieces:
        with processes.together("write an export"):
            if open_file:
                file = file or open_file(name)
                file.write(piece)
