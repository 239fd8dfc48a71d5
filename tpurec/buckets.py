"""Paths that are local or in a Google Cloud Storage bucket.

A bucket has no folders, renames or locks. But an object appears whole or not at all, and can be
replaced on the condition that it has not changed.
"""

import contextlib
import errno
import functools
import os
import posixpath
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import psutil
import tensorstore as ts

from tpurec.compat.gcs import is_zonal

if TYPE_CHECKING:
    from google.cloud.storage import Client

REQUESTS_AT_ONCE = 64
"""One stream carries about 100 MB/s, and a host's network far more."""

_CODES = {
    "NotFound": errno.ENOENT,
    "NOT_FOUND": errno.ENOENT,
    **dict.fromkeys(["Forbidden", "PERMISSION_DENIED"], errno.EACCES),
    **dict.fromkeys(["Unauthorized", "UNAUTHENTICATED", "DefaultCredentialsError"], errno.EACCES),
}
_ACCESS = (
    " Check the credentials. To write, they need the role Storage Object User, and a VM needs the "
    "storage-rw scope."
)


@dataclass(frozen=True)
class BucketPath:
    """A path in a bucket, with the part of `Path` that tpurec uses.

    A folder exists while there is an object below it.
    """

    bucket: str
    key: str = ""

    def __str__(self) -> str:
        return f"gs://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(self.bucket, f"{self.prefix}{name}")

    @property
    def prefix(self) -> str:
        """What the keys of the objects below it begin with."""
        return self.key and f"{self.key}/"

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.bucket, posixpath.dirname(self.key))

    def resolve(self) -> "BucketPath":
        return self

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        return bool(self.key) and self.size() is not None

    def size(self) -> int | None:
        with self.naming_errors():
            blob = _client().bucket(self.bucket).get_blob(self.key)
        return None if blob is None else blob.size

    def is_dir(self) -> bool:
        with self.naming_errors():
            first = list(_client().list_blobs(self.bucket, max_results=1, prefix=self.prefix))
        return bool(first) or not self.key

    def iterdir(self) -> list["BucketPath"]:
        """The console marks a folder by an object of its name, which is no entry of it."""
        with self.naming_errors():
            listing = _client().list_blobs(self.bucket, prefix=self.prefix, delimiter="/")
            keys = {blob.name for blob in listing} | listing.prefixes  # known once it is read
        keys -= {self.prefix}
        return [BucketPath(self.bucket, key.removesuffix("/")) for key in sorted(keys)]

    def read_bytes(self) -> bytes:
        with self.naming_errors():
            found = files_in(self.parent).read(self.name).result()
        if found.state == "missing":
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return found.value

    def read_range(self, start: int, size: int) -> bytes:
        with self.naming_errors():
            blob = _client().bucket(self.bucket).blob(self.key)
            return blob.download_as_bytes(start=start, end=start + size - 1) if size else b""

    def generation(self) -> bytes:
        """A stamp that changes whenever the object is written. Its absence has one too."""
        with self.naming_errors():
            return files_in(self.parent).read(self.name).result().stamp.generation

    def write_bytes(self, content: bytes, if_generation: bytes | None = None) -> bytes:
        """Returns the new stamp, which is empty if `if_generation` was out of date."""
        with self.naming_errors():
            files = files_in(self.parent)
            return files.write(self.name, content, if_equal=if_generation).result().generation

    @contextlib.contextmanager
    def uploading(self) -> Iterator[BinaryIO]:
        """What is written takes the object's place if the block ends well."""
        with self.naming_errors(of_tensorstore=False):
            blob = _client().bucket(self.bucket).blob(self.key)
            with blob.open("wb", chunk_size=2**25, ignore_flush=True) as stream:
                yield stream

    def unlink(self, missing_ok: bool = True) -> None:
        with self.naming_errors():
            files_in(self.parent).write(self.name, None).result()

    @contextlib.contextmanager
    def naming_errors(self, of_tensorstore: bool = True) -> Iterator[None]:
        """The clients' errors become `OSError`s that name this path."""
        from google.api_core.exceptions import GoogleAPIError
        from google.auth.exceptions import GoogleAuthError
        from google.cloud.storage.exceptions import DataCorruption, InvalidResponse

        try:
            yield
        except (GoogleAPIError, GoogleAuthError, DataCorruption, InvalidResponse) as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            kind = {401: "Unauthorized", 403: "Forbidden", 404: "NotFound"}.get(status or 0)
            raise self._failure(kind or type(error).__name__, str(error)) from None
        except ValueError as error:
            if not (of_tensorstore and (found := re.match(r"([A-Z_]{7,}): ", str(error)))):
                raise
            raise self._failure(found[1], tensorstore_reason(error)) from None

    def _failure(self, kind: str, reason: str) -> OSError:
        code = _CODES.get(kind, errno.EIO)
        advice = _ACCESS if code == errno.EACCES else ""
        return OSError(code, f"{self}: {reason[:400].rstrip('. ')}.{advice}")


AnyPath = Path | BucketPath


def as_path(path: "str | os.PathLike[str] | BucketPath", what: str) -> AnyPath:
    """`what` begins the message that refuses a URI of another kind."""
    text = str(path) if isinstance(path, BucketPath) else os.fspath(path)
    if found := re.fullmatch(r"gs://([^/]+)(.*)", text, re.DOTALL | re.IGNORECASE):
        return BucketPath(found[1], posixpath.normpath(f"/{found[2].lstrip('/')}")[1:])
    if not text or re.match(r"\w+://|(gs|s3):/", text):  # `Path` makes "gs:/" of "gs://"
        raise ValueError(f"{what} must be a local path, or a gs:// URI as text, not {text!r}.")
    return Path(text).expanduser()


def can_rename(path: AnyPath) -> bool:
    """Whether a folder there can be renamed at once. In a bucket it cannot, even if mounted."""
    if isinstance(path, BucketPath):
        return False
    mounts = psutil.disk_partitions(all=True)
    return not any(
        mount.fstype.startswith("fuse.gcsfuse") and path.resolve().is_relative_to(mount.mountpoint)
        for mount in mounts
    )


def names_in(folder: AnyPath) -> list[str]:
    """Those of its entries. What is no folder has none."""
    return [entry.name for entry in folder.iterdir()] if folder.is_dir() else []


def remove_tree(folder: AnyPath) -> None:
    """Remove a folder with all that it holds. It need not exist."""
    if isinstance(folder, BucketPath):
        with folder.naming_errors():
            files_in(folder).delete_range(ts.KvStore.KeyRange()).result()
    elif folder.exists():
        shutil.rmtree(folder)


def kvstore_of(folder: AnyPath) -> dict[str, str]:
    """Where TensorStore finds the folder's files."""
    if not isinstance(folder, BucketPath):
        return {"driver": "file", "path": f"{folder}/"}
    return {"driver": _driver(folder.bucket), "bucket": folder.bucket, "path": folder.prefix}


def files_in(folder: AnyPath) -> ts.KvStore:
    """The folder's files. Writes are atomic and synced to the disk, and reads are never cached."""
    return ts.KvStore.open(kvstore_of(folder), context=tensorstore_context()).result()


def tensorstore_reason(error: Exception) -> str:
    """Its message, without the places in TensorStore's source and the spec that follow it."""
    return re.split(r" \[(?:source locations|tensorstore_spec)", str(error))[0]


@functools.cache
def tensorstore_context() -> ts.Context:
    limits = {"file_io_concurrency": 16, "gcs_request_concurrency": REQUESTS_AT_ONCE}
    return ts.Context({name: {"limit": limit} for name, limit in limits.items()})


@functools.cache
def _driver(bucket: str) -> str:
    """As Orbax chooses: a zonal bucket is written over gRPC alone."""
    if chosen := os.environ.get("TENSORSTORE_GCS_BACKEND"):
        return chosen
    with contextlib.suppress(OSError), BucketPath(bucket).naming_errors():
        if is_zonal(_client(), bucket):
            return "gcs_grpc"
    return "gcs"


@functools.cache
def _client() -> "Client":
    from google.cloud import storage

    return storage.Client(project=None)
