"""Writes files so that they are whole or absent."""

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO

from tpurec.buckets import AnyPath, BucketPath

PARTIAL = ".partial"


@contextlib.contextmanager
def writing(path: AnyPath) -> Iterator[None]:
    """The error of a full disk names no file."""
    try:
        yield
    except OSError as error:
        if error.errno is None or isinstance(path, BucketPath):
            raise
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror}.") from None


@contextlib.contextmanager
def replacing(path: AnyPath) -> Iterator[BinaryIO]:
    """What is written takes the place of `path` if the block ends well."""
    if isinstance(path, BucketPath):
        with path.uploading() as stream:
            yield stream
        return
    draft = path.with_name(f".{path.name}{PARTIAL}")
    try:
        with writing(path):
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_whole(path: AnyPath, content: bytes) -> None:
    """The folder that it goes in is made if need be."""
    if isinstance(path, BucketPath):
        path.write_bytes(content)
        return
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(content)
