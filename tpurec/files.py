"""Writes a file, on a disk or in a bucket, so that it is whole or absent.

On a disk it is written as a draft under a hidden name, synced and renamed. In a bucket an upload
shows only once it is complete.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tpurec.buckets import AnyPath, BucketPath

_DRAFT_SUFFIX = ".partial"


def draft_name(name: str) -> str:
    """The hidden name that a file or folder has while it is not whole."""
    return f".{name}{_DRAFT_SUFFIX}"


def draft_of(path: Path) -> Path:
    """The draft lies beside `path`, since renaming is atomic only within one file system."""
    return path.parent / draft_name(path.name)


def is_draft(path: AnyPath) -> bool:
    return path.name.startswith(".") and path.name.endswith(_DRAFT_SUFFIX)


def sync(file: Path) -> None:
    """Wait until the file's content is on the disk."""
    with file.open("rb") as written:
        os.fsync(written.fileno())


@contextlib.contextmanager
def writing(path: AnyPath, action: str = "write") -> Iterator[None]:
    """Word a local error as "Cannot `action` `path`", since that of a full disk names no file."""
    try:
        yield
    except OSError as error:
        if not error.errno or isinstance(path, BucketPath):
            raise
        raise OSError(error.errno, f"Cannot {action} {path}: {error.strerror}.") from None


@contextlib.contextmanager
def drafting_file(path: AnyPath, action: str = "write") -> Iterator[Path]:
    """Yield a local path for a library to write. It replaces `path` if the block ends well.

    The folder that `path` lies in is made if need be. `action` is as in `writing`.
    """
    if isinstance(path, BucketPath):
        with tempfile.TemporaryDirectory() as scratch:
            yield (draft := Path(scratch, path.name))
            with draft.open("rb") as file, path.uploading() as stream:
                shutil.copyfileobj(file, stream)
        return
    draft = draft_of(path)
    try:
        with writing(path, action):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.rmtree(draft, ignore_errors=True)  # a killed export may have left a folder
            yield draft
            sync(draft)
            draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def replacing(path: AnyPath) -> Iterator[BinaryIO]:
    """Yield a stream to write. Its content replaces `path` if the block ends well."""
    if isinstance(path, BucketPath):
        with path.uploading() as stream:
            yield stream
    else:
        with drafting_file(path) as draft, draft.open("wb") as file:
            yield file


def write_whole(path: AnyPath, content: bytes) -> None:
    if isinstance(path, BucketPath):
        path.write_bytes(content)  # one request, where a stream takes several
    else:
        with drafting_file(path) as draft:
            draft.write_bytes(content)
