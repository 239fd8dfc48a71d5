"""Tells the live files of a table format from the dead ones that lie beside them.

Delta's log and Spark's streaming log are read here. The deltalake package would add a second
engine and its own clients for buckets, to give one list of paths.
"""

import json
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow.parquet as pq
from pyarrow import fs

_COLUMNAR = (".parquet", ".orc", ".avro")
_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "v2Checkpoint"),  # refused where they are in use
    *("timestampNtz", "typeWidening", "typeWidening-preview", "vacuumProtocolCheck", "variantType"),
}
_WAY_OUT = "Export its rows as plain Parquet, and give that folder."

Names = Callable[[str, str], list[str]]
"""Gives the names in a folder's subfolder, or none if there is no such subfolder."""


class Lake(NamedTuple):
    """A table's folder. `live` has the path of each live file, and the time it was written."""

    root: str
    kind: str
    live: dict[str, int]
    partitions: list[str]

    def is_dead(self, path: str) -> bool:
        """A user's own files may lie in a Delta table's folder too."""
        is_own = path.endswith((*_COLUMNAR, ".bin")) or path.startswith(f"{self.root}/_")
        return path not in self.live and (is_own or self.kind != "Delta")


def find_lake(filesystem: fs.FileSystem, folder: str, file: str, names: Names) -> Lake | None:
    """The table that `folder` is, which has `file` somewhere below it."""
    if log := names(folder, "_delta_log"):
        return _delta(filesystem, folder, log)
    if log := names(folder, "_spark_metadata"):
        return _stream(filesystem, folder, log)
    if not file.endswith((*_COLUMNAR, ".metadata.json")):
        return None
    is_iceberg = file.startswith((f"{folder}/data/", f"{folder}/metadata/")) and any(
        ".metadata.json" in name for name in names(folder, "metadata")
    )
    if is_iceberg or names(folder, ".hoodie"):
        raise OSError(
            f"{folder} is {'an Iceberg' if is_iceberg else 'a Hudi'} table, whose files also hold "
            f"deleted and replaced rows. {_WAY_OUT}"
        )
    return None


def _delta(filesystem: fs.FileSystem, root: str, log: list[str]) -> Lake:
    live: dict[str, dict[str, Any]] = {}
    latest: dict[str, Any] = {"metaData": {}, "protocol": {}}
    try:
        for actions in _versions(filesystem, root, log):
            # A commit may add a file anew and remove its earlier entry, in any order.
            for action in actions:
                if action.get("remove"):
                    live.pop(unquote(action["remove"]["path"]), None)
                latest |= {key: action[key] for key in (*latest, "sidecar") if action.get(key)}
            live |= {unquote(own["add"]["path"]): own["add"] for own in actions if own.get("add")}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise OSError(f"The log of the Delta table {root} is damaged: {error}") from None
    options = dict(latest["metaData"].get("configuration") or {})
    unknown = set(latest["protocol"].get("readerFeatures") or ()) - _READER_FEATURES
    obstacles = {
        "deletion vectors": any(added.get("deletionVector") for added in live.values()),
        "column mapping": options.get("delta.columnMapping.mode", "none") != "none",
        "V2 checkpoints": "sidecar" in latest,
        "files outside its folder": any(re.match(r"\w+:/|/|\.\./", path) for path in live),
        "a newer protocol": (latest["protocol"].get("minReaderVersion") or 1) > 3,
    }
    if used := [*(name for name, is_used in obstacles.items() if is_used), *sorted(unknown)]:
        raise OSError(f"The Delta table {root} has {used[0]}, which tpurec cannot read. {_WAY_OUT}")
    times = {f"{root}/{path}": added.get("modificationTime") or 0 for path, added in live.items()}
    return Lake(root, "Delta", times, latest["metaData"].get("partitionColumns") or [])


def _versions(filesystem: fs.FileSystem, root: str, log: list[str]) -> Iterator[list[Any]]:
    """The actions of the newest whole checkpoint, and then those of each later commit."""
    checkpoints: dict[tuple[int, int], list[str]] = {}
    for found in filter(None, map(_CHECKPOINT.fullmatch, log)):
        checkpoints.setdefault((int(found[1]), int(found[2] or 1)), []).append(found[0])
    whole = [key for key, parts in checkpoints.items() if len(parts) == key[1]]
    start = max(whole, default=(-1, 0))
    for name in checkpoints.get(start, ()):
        with filesystem.open_input_file(f"{root}/_delta_log/{name}") as stream:
            file = pq.ParquetFile(stream)
            wanted = ("add.path", "add.modificationTime", "add.deletionVector", "metaData")
            yield file.read([*wanted, "protocol", "sidecar"]).to_pylist()
    commits = {int(found[1]): found[0] for found in map(_COMMIT.fullmatch, log) if found}
    for version in range(start[0] + 1, max([0, *commits, start[0]]) + 1):
        if version not in commits:
            raise OSError(
                f"The log of the Delta table {root} lacks version {version}, or has it only in a "
                f"V2 checkpoint. Copy all of _delta_log. Or: {_WAY_OUT}"
            )
        yield list(map(json.loads, _lines(filesystem, f"{root}/_delta_log/{commits[version]}")))


def _stream(filesystem: fs.FileSystem, root: str, log: list[str]) -> Lake:
    """A streaming query lists its files by URI, and leaves those of failed batches behind."""
    live = {}
    for name in filter(re.compile(r"\d+(\.compact)?").fullmatch, log):
        try:
            for entry in map(json.loads, _lines(filesystem, f"{root}/_spark_metadata/{name}")[1:]):
                *folders, file = unquote(entry["path"]).split("/")
                while folders and "=" in folders[-1] and folders[-1] != posixpath.basename(root):
                    file = f"{folders.pop()}/{file}"
                live[f"{root}/{file}"] = entry.get("modificationTime", 0)
        except (ValueError, LookupError, TypeError) as error:
            raise OSError(f"{root}/_spark_metadata/{name} is damaged: {error}") from None
    return Lake(root, "Spark streaming", live, [])


def _lines(filesystem: fs.FileSystem, path: str) -> list[bytes]:
    with filesystem.open_input_file(path) as stream:
        return [line for line in stream.read().splitlines() if line.strip()]
