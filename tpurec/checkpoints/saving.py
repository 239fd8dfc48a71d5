"""`tpurec.save`: writes a checkpoint's chunks, and commits it once every process has finished."""

import atexit
import functools
import json
import logging
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping

import numpy as np
import tensorstore as ts
import torch
from torch import nn

from tpurec.buckets import AnyPath, BucketPath, files_in
from tpurec.checkpoints.arrays import ChunkedArray, create_tree
from tpurec.checkpoints.contents import (
    Contents,
    Encoder,
    RowIndex,
    as_numpy,
    id_mappings,
    materialise,
    numpy_dtype,
    unwrapped,
)
from tpurec.checkpoints.folders import TREE, Draft, locate, naming_write_errors
from tpurec.checkpoints.optimizers import OptimizerOrList, Optimizers, stored_rows
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.store import TableStore
from tpurec.embeddings.transfer import Block, Part, read_blocks
from tpurec.modules.sharding.discovery import our_collections

_BYTES_IN_FLIGHT = 2**26
_BYTES_IN_FLIGHT_TO_A_BUCKET = 2**30
_POLL_SECONDS = 0.2
_EXIT_GRACE_SECONDS = 10

_pending: list["PendingSave"] = []


def save(
    path: str | os.PathLike[str] | AnyPath,
    model: nn.Module,
    optimizer: OptimizerOrList = None,
    *,
    extra: Mapping[str, object] | None = None,
    wait: bool = True,
) -> "PendingSave":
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
) -> "PendingSave":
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
    try:
        _hand_over(encoder.arrays, writer)
    except Exception:
        writer.abandon()
        writer.draft.discard()  # by every process, since the last to stop must have the last word
        raise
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
    large = {path: store for path, store in stores.items() if not store.is_small}
    return Contents(
        model.state_dict(),
        optimizers.trained(),
        optimizers.warmup_states(),
        {path: module.checkpoint_state() for path, module in id_mappings(model).items()},
        {path: store.model_plan.batch_size(store.collection) for path, store in large.items()},
        plain_extra,
    )


def _hand_over(tensors: Mapping[str, torch.Tensor], writer: "Writer") -> None:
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
    writer: "Writer", parts: Mapping[Part, list[ChunkedArray]], block: Block, values: np.ndarray
) -> None:
    for array in parts[block.table, block.slot]:
        converted = values.astype(numpy_dtype(array.dtype), copy=False)
        writer.add(array, slice(block.rows.start, block.rows.stop), converted)


class Writer:
    """The writer of one process's chunks. They go as they come or, if `deferred`, at `finish`.

    `finish` may run in another thread, which cannot talk to the other processes. So each leaves a
    mark among the files, and the first commits when it sees them all.
    """

    def __init__(
        self, draft: Draft, document: dict[str, object], deferred: bool, veto: Callable[[], None]
    ) -> None:
        self.veto = veto
        self.draft, self._document, self._deferred = draft, document, deferred
        self._waiting: deque[tuple[ChunkedArray, RowIndex, np.ndarray]] = deque()
        self._in_flight: deque[tuple[ts.WriteFutures, int]] = deque()
        self._bytes = 0
        self.stop_polling = threading.Event()

    def add(self, array: ChunkedArray, rows: RowIndex, values: np.ndarray) -> None:
        """The caller gives up `values`."""
        if self._deferred:
            self._waiting.append((array, rows, values))
        else:
            self._write(array, rows, values)

    def _write(self, array: ChunkedArray, rows: RowIndex, values: np.ndarray) -> None:
        with naming_write_errors(self.draft.path):
            self._in_flight.append((array.write(rows, values), values.nbytes))
            self._bytes += values.nbytes
            is_remote = isinstance(self.draft.path, BucketPath)
            self._settle(_BYTES_IN_FLIGHT_TO_A_BUCKET if is_remote else _BYTES_IN_FLIGHT)

    def _settle(self, most_bytes: int) -> None:
        while self._bytes > most_bytes:
            write, size = self._in_flight.popleft()
            self._bytes -= size
            write.result()

    def finish(self) -> None:
        while self._waiting:
            self._write(*self._waiting.popleft())
        with naming_write_errors(self.draft.path):
            self._settle(0)
            if processes.rank():
                files_in(self.draft.arrays).write(f"written.{processes.rank()}", b"").result()

    def commit(self) -> bool:
        """False if polling was stopped before all processes had finished."""
        files = files_in(self.draft.arrays)
        with naming_write_errors(self.draft.path):
            for rank in range(1, processes.count()):
                is_last_try = False
                while files.read(f"written.{rank}").result().state == "missing":
                    if is_last_try:
                        return False
                    is_last_try = self.stop_polling.wait(_POLL_SECONDS)
            self.veto()
            self.draft.commit(self._document)
        return True

    def abandon(self) -> None:
        """Drop what waits, and let the writes in flight end, so that the draft can be removed."""
        self._waiting.clear()
        while self._in_flight:
            self._in_flight.popleft()[0].exception()


class PendingSave:
    """A checkpoint on its way to storage. It takes its place by itself once all is written."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._written = threading.Event()
        self._error: Exception | None = None
        self._outcome: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="tpurec-save", daemon=True)
        _pending.append(self)
        atexit.register(self._finish_alone)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._writer.finish()
            self._written.set()
            if not processes.rank() and not self._writer.commit():
                raise OSError(f"{self._writer.draft.path} was not saved: a process did not finish.")
        except Exception as error:
            self._writer.abandon()
            self._error = error
            try:
                if not processes.rank():
                    self._writer.veto()  # whoever has taken the folder over has removed the draft
            except Exception as cause:
                self._error = cause
        finally:
            self._written.set()

    def wait(self) -> None:
        """Return once the checkpoint is whole, or raise why it is not. All processes call this.

        The next `save` or `load` does so if nothing else has.
        """
        if self in _pending:
            self._written.wait()
            _pending.remove(self)
            atexit.unregister(self._finish_alone)
            try:
                self._conclude()
            except Exception as error:
                self._outcome = error
        if self._outcome:
            raise self._outcome

    def _conclude(self) -> None:
        try:
            with processes.together("finish a checkpoint"):
                self._raise_any_error()
        finally:
            self._writer.stop_polling.set()
            self._thread.join()
            if self._error and not processes.rank():
                self._writer.draft.discard()
        with processes.together("commit a checkpoint"):
            self._raise_any_error()

    def _finish_alone(self) -> None:
        """At the program's end other processes may be dead or out of step, so none is asked."""
        self._written.wait()
        if processes.count() > 1:
            self._thread.join(_EXIT_GRACE_SECONDS)
        self._writer.stop_polling.set()
        self._thread.join()
        if self._error:
            logging.getLogger("tpurec").error("%s", self._error)

    def _raise_any_error(self) -> None:
        if self._error:
            raise self._error


def finish_pending() -> None:
    for pending in list(_pending):
        pending.wait()
