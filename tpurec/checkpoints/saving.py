"""`tpurec.save`: gathers a model's contents, and hands their arrays to a `Writer`."""

import contextlib
import functools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import nn

from tpurec.buckets import AnyPath, files_in
from tpurec.checkpoints.arrays import ChunkedArray, create_tree
from tpurec.checkpoints.contents import (
    Contents,
    as_numpy,
    id_mappings,
    materialise,
    numpy_dtype,
    unwrapped,
)
from tpurec.checkpoints.encoding import Encoder
from tpurec.checkpoints.folders import TREE, Draft, locate, naming_write_errors
from tpurec.checkpoints.optimizers import OptimizerOrList, Optimizers, stored_rows
from tpurec.checkpoints.writing import PendingSave, Writer, finish_pending
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.store import TableStore
from tpurec.embeddings.transfer import Block, Part, read_blocks
from tpurec.modules.sharding.discovery import our_collections


def save(
    path: str | os.PathLike[str] | AnyPath,
    model: nn.Module,
    optimizer: OptimizerOrList = None,
    *,
    extra: Mapping[str, object] | None = None,
    wait: bool = True,
) -> PendingSave:
    """Write the model's weights and buffers, and all optimizer state and settings, to a folder.

    An earlier checkpoint there is replaced atomically. All processes call this together.

    Args:
        path: a local path that all processes see, or a gs:// URI.
        optimizer: an optimizer or a list of them. Those attached in backward are always saved.
        extra: a dict that JSON can hold, which `load` returns. Process 0's is kept.
        wait: if False, return once a copy is in host memory, and write it while training goes on.

    Example:
        >>> import torchrec, tpurec
        >>> config = torchrec.EmbeddingBagConfig(10, 4, name="ads", feature_names=["ad"])
        >>> tables = tpurec.EmbeddingBagCollection([config])
        >>> pending = tpurec.save("saved", tables, extra={"step": 7}, wait=False)
        >>> pending.wait()  # training may go on until here
        >>> tpurec.load("saved", tables)
        {'step': 7}
    """
    return save_unless(lambda: None, path, model, optimizer, extra, wait)


def save_unless(
    veto: Callable[[], None],
    path: str | os.PathLike[str] | AnyPath,
    model: nn.Module,
    optimizer: OptimizerOrList,
    extra: Mapping[str, object] | None,
    wait: bool,
) -> PendingSave:
    """`save`, which is given up if `veto` raises in process 0 just before the commit."""
    finish_pending()
    encoder = Encoder()
    with processes.together("save a checkpoint"):
        where = locate(path)
        document = encoder.encode(_contents(unwrapped(model), optimizer, extra))
    root = name = ""
    with processes.before_exchange(), naming_write_errors(where):
        if not processes.rank():
            draft = Draft.begin(where)
            root, name = str(draft.root), draft.name
    root, name = processes.from_first("begin a checkpoint", (root, name))
    writer = Writer(Draft(where, locate(root), name), document, not wait, veto)
    with _discarded_on_error(writer):
        _hand_over(encoder.arrays, writer)
    pending = PendingSave(writer)
    if wait:
        pending.wait()
    return pending


def _contents(
    model: nn.Module, optimizer: OptimizerOrList, extra: Mapping[str, object] | None
) -> Contents:
    if extra is not None and not isinstance(extra, Mapping):
        raise TypeError(f"extra must be a dict, not a {type(extra).__name__}.")
    try:
        plain_extra = None if extra is None else json.loads(json.dumps(dict(extra)))
    except (TypeError, ValueError) as error:
        raise TypeError(f"extra must be a dict that JSON can hold. {error}.") from None
    stores = {path: collection.store for path, collection in our_collections(model).items()}
    materialise(model)
    optimizers = Optimizers(model, optimizer)
    return Contents(
        model.state_dict(),
        optimizers.trained(),
        optimizers.warmup_states(),
        {path: module.checkpoint_state() for path, module in id_mappings(model).items()},
        {
            path: store.model_plan.batch_size(store.collection)
            for path, store in stores.items()
            if not store.is_small
        },
        plain_extra,
    )


def _hand_over(tensors: Mapping[str, torch.Tensor], writer: Writer) -> None:
    """Give the writer this process's part: blocks of tables and, in process 0, all else."""
    folder = writer.draft.arrays
    arrays = {n: ChunkedArray(folder / n, tuple(t.shape), t.dtype) for n, t in tensors.items()}
    with processes.together("create a checkpoint"), naming_write_errors(writer.draft.path):
        if not processes.rank():
            create_tree(folder, arrays)
    tables: dict[TableStore, dict[Part, list[ChunkedArray]]] = defaultdict(dict)
    with processes.together("write a checkpoint"):
        if processes.rank() and TREE not in files_in(folder):
            raise FileNotFoundError(
                f"This process does not see what process 0 wrote to {folder}. Save to a file "
                "system that all processes share, or to a gs:// URI."
            )
        for name, tensor in tensors.items():
            if rows := stored_rows(tensor):
                tables[rows.store].setdefault((rows.table, rows.slot), []).append(arrays[name])
            elif not processes.rank():
                values = as_numpy(tensor)
                for block in arrays[name].blocks():
                    writer.add(arrays[name], block, values[block].copy())

    for store, parts in tables.items():
        read_blocks(store, parts, functools.partial(_add_block, writer, parts))


def _add_block(
    writer: Writer, parts: Mapping[Part, list[ChunkedArray]], block: Block, values: np.ndarray
) -> None:
    for array in parts[block.table, block.slot]:
        converted = values.astype(numpy_dtype(array.dtype), copy=False)
        writer.add(array, slice(block.rows.start, block.rows.stop), converted)


@contextlib.contextmanager
def _discarded_on_error(writer: Writer) -> Iterator[None]:
    try:
        yield
    except Exception:
        writer.abandon()
        writer.draft.discard()  # by every process, since the last to stop must have the last word
        raise
