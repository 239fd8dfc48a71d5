"""A checkpoint's arrays: an Orbax tree whose leaves are written and read chunk by chunk.

Orbax's own handlers take and return whole arrays. So ours only creates each leaf, and the chunks
go through TensorStore, which is Orbax's storage layer.
"""

import contextlib
import functools
import logging
import math
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
import torch

from tpurec import buckets
from tpurec.buckets import AnyPath, BucketPath
from tpurec.checkpoints.contents import (
    DamagedCheckpoint,
    RowIndex,
    SavedArray,
    as_tensor,
    dtype_name,
)
from tpurec.checkpoints.folders import TREE
from tpurec.compat.patching import replaced
from tpurec.embeddings.transfer import even_blocks

_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]


@dataclass(eq=False)
class ChunkedArray(SavedArray):
    """A Zarr 3 array in `folder`. Each run of rows is a file, which ends in its checksum."""

    folder: AnyPath
    shape: tuple[int, ...]
    dtype: torch.dtype

    def _open(self, metadata: dict[str, object], **mode: bool) -> ts.Future:
        known = {"shape": self.shape, "data_type": dtype_name(self.dtype), "codecs": _CODECS}
        spec = {
            "driver": "zarr3",
            "kvstore": buckets.kvstore_of(self.folder),
            "metadata": known | metadata,
            # Otherwise a chunk of zeros has no file, and a lost file reads as zeros.
            "store_data_equal_to_fill_value": True,
            "fill_missing_data_reads": False,
        }
        return ts.open(spec, context=buckets.tensorstore_context(), **mode)  # type: ignore[arg-type]

    def blocks(self) -> list[RowIndex]:
        """The index of each chunk of a new array."""
        if not self.shape:
            return [...]
        runs = even_blocks(self.shape[0], math.prod(self.shape[1:]))
        return [slice(run.start, run.stop) for run in runs]

    def create(self) -> ts.Future:
        first = self.blocks()[0]
        chunk = (first.stop, *self.shape[1:]) if isinstance(first, slice) else ()
        grid = {"name": "regular", "configuration": {"chunk_shape": chunk}}
        return self._open({"chunk_grid": grid}, create=True)

    @functools.cached_property
    def _stored(self) -> ts.TensorStore:
        return self._open({}, open=True).result()

    def write(self, rows: RowIndex, values: np.ndarray) -> ts.WriteFutures:
        """`values` must stay as they are until the write is done."""
        return self._stored[rows].write(values, can_reference_source_data_indefinitely=True)

    def __getitem__(self, rows: RowIndex) -> torch.Tensor:
        try:
            return as_tensor(self._stored[rows].read().result())
        except ValueError as error:
            raise self._failure(error) from None

    def checks(self) -> Iterator[Callable[[], object]]:
        """Together they read every chunk."""
        return (functools.partial(self._check, rows) for rows in self.blocks())

    def _check(self, rows: RowIndex) -> None:
        self[rows]  # and drop them, so that results which wait their turn take no memory

    def _failure(self, error: ValueError) -> Exception:
        reason = buckets.tensorstore_reason(error)
        if re.match("PERMISSION_DENIED|UNAVAILABLE|UNAUTHENTICATED|RESOURCE_EXHAUSTED", reason):
            return OSError(f"Cannot read {self.folder}: {reason}")
        return DamagedCheckpoint(
            f"A file in {self.folder} is missing or damaged; load an earlier checkpoint. {reason}"
        )


class _Creator(ocp.type_handlers.NumpyHandler):
    """The handler that creates a leaf. Orbax records a NumPy array, and can read it alone."""

    async def serialize(
        self, values: Sequence[ChunkedArray], infos: object, args: object = None
    ) -> list[object]:
        created = [array.create() for array in values]
        for error in filter(
            None, [future.exception() for future in created]
        ):  # once all have ended
            raise error
        return []


@replaced(logging.getLogger("absl"), disabled=True)  # Orbax warns of what we do not use
def create_tree(folder: AnyPath, arrays: Mapping[str, ChunkedArray]) -> None:
    """Write all of the tree but its chunks. One process does this, and waits for no other."""
    with contextlib.ExitStack() as stack:
        if isinstance(folder, BucketPath):  # which takes one write a second to an object
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        else:
            (scratch := folder).mkdir(parents=True)
        tree = _describe_tree(scratch, arrays) if arrays else b""
    buckets.files_in(folder).write(TREE, tree).result()  # which Orbax does not sync


def _describe_tree(folder: Path, arrays: Mapping[str, ChunkedArray]) -> bytes:
    """Orbax's description, which it writes to `folder`. Each array is created in its own."""
    me = ocp.multihost.process_index()
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,
        use_zarr3=True,
        multiprocessing_options=ocp.options.MultiprocessingOptions(me, {me}),
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(
            (ChunkedArray, _Creator())
        ),
    )
    with contextlib.closing(handler):
        handler.save(folder, args=ocp.args.PyTreeSave(dict(arrays)))
    return (folder / TREE).read_bytes()
