"""Finds the files that paths, globs, folders and URIs name."""

import contextlib
import fnmatch
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

_OPTION = r"(?:region|scheme|\w+_\w+)=[^&]*"
"""Arrow's, such as endpoint_override."""

_URI = re.compile(r"[a-z][a-z0-9+]*://", re.IGNORECASE)
_URI_PARTS = re.compile(
    rf"(?P<root>{_URI.pattern}[^/?]*)(?P<path>/.*?)?(?P<options>\?{_OPTION}(&{_OPTION})*)?",
    re.IGNORECASE | re.DOTALL,
)
_WILDCARD = re.compile(r"[*?[]")


class Location(NamedTuple):
    """`name` is for messages."""

    filesystem: Any
    path: str
    name: str

    @property
    def is_remote(self) -> bool:
        return self.filesystem.type_name != "local"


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
    except ValueError as error:
        if str(error) != "I/O operation on closed file":  # Arrow's word for a failed request
            raise
        raise ValueError(f"Cannot read {name}: it has gone, or the bucket refuses.") from None


def _expand(pattern: str) -> list[Location]:
    with reading(pattern):
        filesystem, path = _split(pattern)
        paths, problem = _find(filesystem, path), "No such file or directory."
        if not paths and is_uri(pattern) and unquote(path) != path:  # as Spark's, names may have %
            paths = _find(filesystem, path := unquote(path))
        if not paths and filesystem.get_file_info(path).type == fs.FileType.Directory:
            problem = "Is a directory without files."
        if not paths:
            raise OSError(problem)
    if paths == [path]:
        return [Location(filesystem, path, pattern)]
    scheme = _URI.match(pattern)
    return [Location(filesystem, own, f"{scheme[0] if scheme else ''}{own}") for own in paths]


def _split(pattern: str) -> tuple[Any, str]:
    """Arrow is shown only a URI's bucket and options, since ?, # and [ mean other things to it."""
    if not (parts := _URI_PARTS.fullmatch(pattern)):
        return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(pattern))
    filesystem, root = fs.FileSystem.from_uri(f"{parts['root']}/{parts['options'] or ''}")
    return filesystem, posixpath.normpath(f"{root.rstrip('/')}/{(parts['path'] or '').lstrip('/')}")


def _find(filesystem: Any, path: str) -> list[str]:
    """A file, all files below a folder, or those that a glob matches."""
    info, tree = filesystem.get_file_info(path), _Tree(filesystem)
    if info.type == fs.FileType.Unknown:
        raise OSError("It is a pipe or a device, and the data is read more than once.")
    if info.type == fs.FileType.File and not tree.has_objects_below(info):
        return [path]
    if info.type != fs.FileType.NotFound:
        return tree.match([fs.FileInfo(path, fs.FileType.Directory)], [])
    if not (wildcard := _WILDCARD.search(path)):
        return []
    cut = path.rfind("/", 0, wildcard.start())
    top = fs.FileInfo(path[:cut] or "/", fs.FileType.Directory)
    return sorted(set(tree.match([top], path[cut + 1 :].split("/"))))


class _Tree:
    """A file system's folders, as they are visited.

    A bucket has no folders, and Arrow shows only those that someone has marked with an object. So
    all its objects below the first folder are listed at once, and folders follow from their names.
    """

    def __init__(self, filesystem: Any) -> None:
        self._filesystem, self._is_local = filesystem, filesystem.type_name == "local"
        self._listed: dict[str, dict[str, Any]] = {}

    def match(self, infos: list[Any], parts: list[str]) -> list[str]:
        """The files that the `parts` of a glob lead to from each of `infos`."""
        paths = []
        for info in infos:
            if info.type == fs.FileType.Directory:
                children = self._children(info.path)
                if parts[:1] == ["**"]:
                    paths += self.match([info], parts[1:]) + self.match(children, parts)
                else:
                    name = parts[0] if parts else "*"
                    chosen = [own for own in children if fnmatch.fnmatchcase(own.base_name, name)]
                    paths += self.match(chosen, parts[1:])
            elif info.type == fs.FileType.File and not parts:
                paths.append(info.path)
            elif not parts:
                raise OSError(f"{info.path} is a broken link, a pipe or a device. Remove it.")
        return paths

    def has_objects_below(self, file: Any) -> bool:
        """Some tools mark a folder with an empty object of its very name."""
        if self._is_local or not self._children(file.path):
            return False
        if file.size:
            raise OSError(f"{file.path} is both a file and a folder. Rename one of them.")
        return True

    def _children(self, folder: str) -> list[Any]:
        """Writers such as Spark keep their bookkeeping under names that start with . or _."""
        if self._is_local:
            is_folder = os.path.isdir(folder)
            names = os.listdir(folder) if is_folder else []  # Arrow would leave broken links out
            infos = self._filesystem.get_file_info([os.path.join(folder, name) for name in names])
        else:
            if folder not in self._listed:
                self._list(folder)
            listed = self._listed[folder]
            infos = [own for key, own in listed.items() if own.size or f"{key}/" not in listed]
        shown = (info for info in infos if not info.base_name.startswith((".", "_")))
        return sorted(shown, key=lambda info: info.path)

    def _list(self, top: str) -> None:
        self._listed[top] = {}
        selector = fs.FileSelector(top, allow_not_found=True, recursive=True)
        for info in self._filesystem.get_file_info(selector):
            path = info.path
            if info.type == fs.FileType.File and path.startswith(f"{top}/"):
                self._listed.setdefault(parent := path.rpartition("/")[0], {})[path] = info
                while parent != top:  # under a key of its own, since a file may have its name
                    path, parent = parent, parent.rpartition("/")[0]
                    folder = fs.FileInfo(path, fs.FileType.Directory)
                    self._listed.setdefault(parent, {})[f"{path}/"] = folder
