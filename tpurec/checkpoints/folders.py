"""A checkpoint's folder: one manifest, and the folder of arrays that it names.

New arrays are written beside the old ones. Replacing the manifest, which is atomic on a disk and
in a bucket, switches from one whole checkpoint to the other.
"""

import contextlib
import errno
import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorstore as ts
from etils import epath

from tpurec.checkpoints.contents import DamagedCheckpoint

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
_TREE = "_METADATA"
_ARRAYS = re.compile(r"arrays-[0-9a-f]{12}")


def locate(path: str | os.PathLike[str]) -> epath.Path:
    text = os.fspath(path)
    if text.startswith("gs://"):
        return epath.Path(text)
    if not text or re.match(r"\w+://|gs:/", text):
        raise ValueError(f"A checkpoint's path is a local one or a gs:// URI, not {text!r}.")
    return epath.Path(Path(text).expanduser().resolve())


def is_remote(path: epath.Path) -> bool:
    return str(path).startswith("gs://")


def kvstore_of(folder: epath.Path) -> Any:
    """Where TensorStore finds the folder's files."""
    if not str(folder).startswith("gs://"):
        return {"driver": "file", "path": f"{folder}/"}
    bucket, _, path = f"{folder}/".removeprefix("gs://").partition("/")
    return {"driver": "gcs", "bucket": bucket, "path": path}


def files_in(folder: epath.Path) -> ts.KvStore:
    """Its writes are atomic and synced to the disk, and its reads are never cached."""
    return ts.KvStore.open(kvstore_of(folder)).result()


def _array_folders(path: epath.Path) -> list[epath.Path]:
    return [entry for entry in path.iterdir() if _ARRAYS.fullmatch(entry.name)]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_manifest(path: epath.Path) -> dict[str, Any]:
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {path}.")
    found, file = files_in(path).read(MANIFEST).result(), path / MANIFEST
    if found.state == "missing":
        raise DamagedCheckpoint(f"{file} is missing, so {path} is not a whole checkpoint.")
    damaged = DamagedCheckpoint(f"{file} is damaged; load an earlier checkpoint.")
    try:
        manifest = json.loads(found.value)
        is_newer = manifest["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    if is_newer:
        raise ValueError(
            f"{file} has format version {manifest['format_version']}, and this tpurec reads up to "
            f"{FORMAT_VERSION}. Upgrade tpurec."
        )
    if manifest.pop("checksum", None) != _digest(json.dumps(manifest).encode()):
        raise damaged
    return manifest


def check_tree(path: epath.Path, manifest: dict[str, Any]) -> None:
    folder = path / manifest["arrays"]
    if _digest(files_in(folder).read(_TREE).result().value) != manifest["tree_checksum"]:
        raise DamagedCheckpoint(
            f"{folder / _TREE} is missing or damaged; load an earlier checkpoint."
        )


@contextlib.contextmanager
def naming_write_errors(path: epath.Path) -> Iterator[None]:
    """Python's errors may name no file, and TensorStore's are `ValueError`s with a code."""
    try:
        yield
    except (OSError, ValueError) as error:
        from_tensorstore = re.match(r"[A-Z_]{7,}: ", str(error))
        code = getattr(error, "errno", None)
        if hasattr(error, "names_checkpoint") or not (code or from_tensorstore):
            raise
        if found := re.search(r"os_error_code='(\d+)'", str(error)):
            code = int(found[1])
        reason = os.strerror(code) if code else str(error).split(" [source locations")[0]
        message = f"Cannot save to {path}: {reason}. Any earlier checkpoint is as it was."
        named = OSError(code or errno.EIO, message)
        named.names_checkpoint = True  # type: ignore[attr-defined]
        raise named from error


@dataclass(frozen=True)
class Draft:
    """A checkpoint being written. On a disk a first one is built under another name, `root`."""

    path: epath.Path
    root: epath.Path
    name: str

    @classmethod
    def begin(cls, path: epath.Path) -> "Draft":
        """Check what is at `path`, and clear away what interrupted saves have left."""
        exists = path.exists()
        if exists:
            _check_replaceable(path)
            with contextlib.suppress(DamagedCheckpoint):
                has_manifest = (path / MANIFEST).exists()
                _remove_arrays(path, but=read_manifest(path)["arrays"] if has_manifest else None)
        root = path if exists or is_remote(path) else path.parent / f".{path.name}.partial"
        if root != path:
            root.rmtree(missing_ok=True)
        return cls(path, root, f"arrays-{secrets.token_hex(6)}")

    @property
    def arrays(self) -> epath.Path:
        return self.root / self.name

    def commit(self, document: dict[str, Any]) -> None:
        tree = files_in(self.arrays).read(_TREE).result().value
        files_in(self.arrays).write(_TREE, tree).result()  # which Orbax has not synced
        head = {"format_version": FORMAT_VERSION, "arrays": self.name}
        manifest = head | {"tree_checksum": _digest(tree)} | document
        manifest["checksum"] = _digest(json.dumps(manifest).encode())
        files_in(self.root).write(MANIFEST, json.dumps(manifest)).result()
        if self.root != self.path:
            self.root.rename(self.path)
        with contextlib.suppress(OSError):  # it is saved; the next save tries again
            _remove_arrays(self.path, but=self.name)

    def discard(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            # A commit can report an error although it took effect.
            if self.name.encode() not in files_in(self.path).read(MANIFEST).result().value:
                (self.arrays if self.root == self.path else self.root).rmtree()


def _check_replaceable(path: epath.Path) -> None:
    names = [entry.name for entry in path.iterdir()] if path.is_dir() else [path.name]
    names = [name for name in names if name != "lost+found"]  # which an empty disk has
    others = [n for n in names if not (_ARRAYS.fullmatch(n) or n.startswith(MANIFEST))]
    has_arrays = any(map(_ARRAYS.fullmatch, names))
    if not path.is_dir() or (names and not has_arrays) or (others and MANIFEST not in names):
        raise FileExistsError(
            f"{path} holds {min(others or names)}, which is no part of a tpurec checkpoint. Save "
            "to a new or empty folder, or over an earlier checkpoint."
        )


def _remove_arrays(path: epath.Path, but: str | None) -> None:
    for folder in _array_folders(path):
        if folder.name != but:
            folder.rmtree()
