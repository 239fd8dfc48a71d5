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
from typing import Any

from tpurec.buckets import AnyPath, BucketPath, as_path, can_rename, files_in, remove_tree
from tpurec.checkpoints.contents import DamagedCheckpoint
from tpurec.files import draft_name

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
TREE = "_METADATA"
_ARRAYS = re.compile(r"arrays-[0-9a-f]{12}")


def locate(path: "str | os.PathLike[str] | AnyPath") -> AnyPath:
    return as_path(path, "A checkpoint's path").resolve()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _naming_errors(path: AnyPath) -> contextlib.AbstractContextManager[None]:
    return path.naming_errors() if isinstance(path, BucketPath) else contextlib.nullcontext()


def _read(folder: AnyPath, name: str) -> bytes | None:
    with _naming_errors(folder / name):
        found = files_in(folder).read(name).result()
    return None if found.state == "missing" else found.value


def read_manifest(path: AnyPath) -> dict[str, Any]:
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {path}.")
    file = path / MANIFEST
    if (content := _read(path, MANIFEST)) is None:
        raise DamagedCheckpoint(f"{file} is missing, so {path} is not a whole checkpoint.")
    damaged = DamagedCheckpoint(f"{file} is damaged; load an earlier checkpoint.")
    try:
        manifest = json.loads(content)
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


def check_tree(path: AnyPath, manifest: dict[str, Any]) -> None:
    folder = path / manifest["arrays"]
    if _digest(_read(folder, TREE) or b"") != manifest["tree_checksum"]:
        raise DamagedCheckpoint(
            f"{folder / TREE} is missing or damaged; load an earlier checkpoint."
        )


@contextlib.contextmanager
def naming_write_errors(path: AnyPath) -> Iterator[None]:
    """Python's errors may name no file, and TensorStore's are `ValueError`s with a code."""
    try:
        with _naming_errors(path):
            yield
    except (OSError, ValueError) as error:
        from_tensorstore = re.match(r"[A-Z_]{7,}: ", str(error))
        code = getattr(error, "errno", None)
        if hasattr(error, "names_checkpoint") or not (code or from_tensorstore):
            raise
        if found := re.search(r"os_error_code='(\d+)'", str(error)):
            code = int(found[1])
        reason = os.strerror(code) if code else str(error).split(" [source locations")[0]
        if isinstance(path, BucketPath) and isinstance(error, OSError):
            reason = str(error.strerror).removeprefix(f"{path}: ").rstrip(".")
        message = f"Cannot save to {path}: {reason}. Any earlier checkpoint is as it was."
        named = OSError(code or errno.EIO, message)
        named.names_checkpoint = True  # type: ignore[attr-defined]
        raise named from error


@dataclass(frozen=True)
class Draft:
    """A checkpoint being written. Where folders can be renamed, a first one is built in `root`."""

    path: AnyPath
    root: AnyPath
    name: str

    @classmethod
    def begin(cls, path: AnyPath) -> "Draft":
        """Check what is at `path`, and clear away what interrupted saves have left."""
        exists = path.exists()
        if exists:
            _check_replaceable(path)
            with contextlib.suppress(DamagedCheckpoint):
                has_manifest = (path / MANIFEST).exists()
                _remove_arrays(path, but=read_manifest(path)["arrays"] if has_manifest else None)
        root = path.parent / draft_name(path.name) if can_rename(path) and not exists else path
        if root != path:
            remove_tree(root)
        return cls(path, root, f"arrays-{secrets.token_hex(6)}")

    @property
    def arrays(self) -> AnyPath:
        return self.root / self.name

    def commit(self, document: dict[str, object]) -> None:
        tree = files_in(self.arrays).read(TREE).result().value
        head = {"format_version": FORMAT_VERSION, "arrays": self.name}
        manifest = head | {"tree_checksum": _digest(tree)} | document
        manifest["checksum"] = _digest(json.dumps(manifest).encode())
        files_in(self.root).write(MANIFEST, json.dumps(manifest)).result()
        if self.root != self.path:
            os.rename(str(self.root), str(self.path))
        with contextlib.suppress(OSError):  # it is saved; the next save tries again
            _remove_arrays(self.path, but=self.name)

    def discard(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            # A commit can report an error although it took effect.
            if self.name.encode() not in files_in(self.path).read(MANIFEST).result().value:
                remove_tree(self.arrays if self.root == self.path else self.root)


def _check_replaceable(path: AnyPath) -> None:
    names = [entry.name for entry in path.iterdir()] if path.is_dir() else [path.name]
    names = [name for name in names if name != "lost+found"]  # which an empty disk has
    others = [n for n in names if not (_ARRAYS.fullmatch(n) or n.startswith(MANIFEST))]
    has_arrays = any(map(_ARRAYS.fullmatch, names))
    if not path.is_dir() or (names and not has_arrays) or (others and MANIFEST not in names):
        raise FileExistsError(
            f"{path} holds {min(others or names)}, which is no part of a tpurec checkpoint. Save "
            "to a new or empty folder, or over an earlier checkpoint."
        )


def _remove_arrays(path: AnyPath, but: str | None) -> None:
    for folder in path.iterdir():
        if _ARRAYS.fullmatch(folder.name) and folder.name != but:
            remove_tree(folder)
