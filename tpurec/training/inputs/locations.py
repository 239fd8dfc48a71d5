"""Finds the files that paths, globs, folders and URIs name."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import fs

_URI = re.compile(r"[a-z][a-z0-9+]*://", re.IGNORECASE)
_WILDCARD = re.compile(r"[*?[]")


class Location(NamedTuple):
    """`name` is for messages."""

    filesystem: Any
    path: str
    name: str


def is_uri(text: str) -> bool:
    return bool(_URI.match(text))


def locate(patterns: Iterable[str | os.PathLike[str]]) -> list[Location]:
    """In the order given; the files of one folder or glob are sorted by name."""
    return [found for pattern in patterns for found in _expand(os.fspath(pattern))]


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Arrow's errors seldom say which file they are about."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise ValueError(f"Cannot read {name}: {error}") from None


def _expand(pattern: str) -> list[Location]:
    with reading(pattern):
        filesystem, path = _split(pattern)
        info = filesystem.get_file_info(path)
        if info.type == fs.FileType.File:
            return [Location(filesystem, path, pattern)]
        if info.type == fs.FileType.Unknown:
            raise OSError("It is a pipe or a device, and the data is read more than once.")
        if info.type == fs.FileType.Directory:
            paths, problem = _below(filesystem, path), "Is a directory without files."
        else:
            paths, problem = _glob(filesystem, pattern), "No such file or directory."
        if not paths:
            raise OSError(problem)
    scheme = _URI.match(pattern)
    return [Location(filesystem, own, f"{scheme[0] if scheme else ''}{own}") for own in paths]


def _split(pattern: str) -> tuple[Any, str]:
    if not is_uri(pattern):
        return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(pattern))
    return fs.FileSystem.from_uri(
        pattern.replace(" ", "%20").replace("[", "%5B").replace("]", "%5D")
    )


def _children(filesystem: Any, folder: str) -> list[Any]:
    """Writers such as Spark keep their bookkeeping under names that start with . or _."""
    infos = filesystem.get_file_info(fs.FileSelector(folder))
    shown = (info for info in infos if not info.base_name.startswith((".", "_")))
    return sorted(shown, key=lambda info: info.path)


def _below(filesystem: Any, folder: str) -> list[str]:
    return _match(filesystem, _children(filesystem, folder), [])


def _glob(filesystem: Any, pattern: str) -> list[str]:
    wildcard = _WILDCARD.search(pattern)
    if wildcard is None:
        return []
    cut = pattern.rfind("/", 0, wildcard.start()) + 1
    info = filesystem.get_file_info(_split(pattern[:cut])[1])
    return sorted(set(_match(filesystem, [info], pattern[cut:].rstrip("/").split("/"))))


def _match(filesystem: Any, infos: list[Any], parts: list[str]) -> list[str]:
    """The files that `parts` lead to from each of `infos`."""
    paths = []
    for info in infos:
        if info.type == fs.FileType.File and not parts:
            paths.append(info.path)
        elif info.type == fs.FileType.Directory:
            children = _children(filesystem, info.path)
            if parts[:1] == ["**"]:
                paths += _match(filesystem, [info], parts[1:]) + _match(filesystem, children, parts)
            else:
                name = parts[0] if parts else "*"
                chosen = [own for own in children if fnmatch.fnmatchcase(own.base_name, name)]
                paths += _match(filesystem, chosen, parts[1:])
    return paths
