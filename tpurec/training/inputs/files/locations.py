"""Finds the files that paths, globs, folders and URIs name."""

import contextlib
import fnmatch
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple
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
    """A file on a disk or in a bucket. `name` is for messages."""

    filesystem: fs.FileSystem
    path: str
    name: str
    size: int

    @property
    def is_remote(self) -> bool:
        return self.filesystem.type_name != "local"


class Found(NamedTuple):
    """The files of a pattern, sorted by name, and its `path` on their file system.

    `names` gives those in a folder's subfolder, which may be hidden or absent.
    """

    files: list[Location]
    path: str
    names: Callable[[str, str], list[str]]


def is_uri(text: str) -> bool:
    return bool(_URI.match(text))


def locate(patterns: Iterable[str | os.PathLike[str]]) -> list[Location]:
    """In the order given; the files of one folder or glob are sorted by name."""
    return [found for pattern in patterns for found in expand(os.fspath(pattern)).files]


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


def expand(pattern: str) -> Found:
    with reading(pattern):
        filesystem, path = _split(pattern)
        # The name of the working folder is no pattern, whatever is in it.
        before = _WILDCARD.split(pattern, maxsplit=1)[0]
        plain = 0 if is_uri(pattern) else len(os.path.commonpath([_split(before)[1], path]))
        tree = _Tree(filesystem)
        sizes, problem = _find(tree, path, plain), "No such file or directory."
        if not sizes and is_uri(pattern) and unquote(path) != path:  # as Spark's, names may have %
            sizes = _find(tree, path := unquote(path), plain)
        if not sizes and filesystem.get_file_info(path).type == fs.FileType.Directory:
            problem = "Is a directory without files."
        if not sizes:
            raise OSError(problem)
    if list(sizes) == [path]:
        return Found([Location(filesystem, path, pattern, sizes[path])], path, tree.names)
    scheme = found[0] if (found := _URI.match(pattern)) else ""
    files = [Location(filesystem, file, f"{scheme}{file}", size) for file, size in sizes.items()]
    return Found(files, path, tree.names)


def _split(pattern: str) -> tuple[fs.FileSystem, str]:
    """Arrow is shown only a URI's bucket and options, since ?, # and [ mean other things to it."""
    if not (parts := _URI_PARTS.fullmatch(pattern)):
        return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(pattern))
    filesystem, root = fs.FileSystem.from_uri(f"{parts['root']}/{parts['options'] or ''}")
    return filesystem, posixpath.normpath(f"{root.rstrip('/')}/{(parts['path'] or '').lstrip('/')}")


def _find(tree: "_Tree", path: str, plain: int) -> dict[str, int]:
    """The sizes of a file, of all files below a folder, or of those that a glob matches.

    The first `plain` characters of `path` hold no wildcard.
    """
    info = tree.filesystem.get_file_info(path)
    if info.type == fs.FileType.Unknown:
        raise OSError("It is a pipe or a device, and the data is read more than once.")
    if info.type == fs.FileType.File and not tree.has_objects_below(info):
        return {path: info.size}
    if info.type != fs.FileType.NotFound:
        return dict(tree.match([fs.FileInfo(path, fs.FileType.Directory)], []))
    if not (wildcard := _WILDCARD.search(path, plain)):
        return {}
    cut = path.rfind("/", 0, wildcard.start())
    top = fs.FileInfo(path[:cut] or "/", fs.FileType.Directory)
    return dict(sorted(tree.match([top], path[cut + 1 :].split("/"))))


class _Tree:
    """A file system's folders, as they are visited.

    A bucket has no folders, and Arrow shows only those that someone has marked with an object. So
    all its objects below the first folder are listed at once, and folders follow from their names.
    """

    def __init__(self, filesystem: fs.FileSystem) -> None:
        self.filesystem, self._is_local = filesystem, filesystem.type_name == "local"
        self._listed: dict[str, dict[str, fs.FileInfo]] = {}

    def match(self, infos: list[fs.FileInfo], parts: list[str]) -> list[tuple[str, int]]:
        """The files, with their sizes, that the `parts` of a glob lead to from each of `infos`."""
        paths = []
        for info in infos:
            if info.type == fs.FileType.Directory:
                children = self._children(info.path)
                if parts[:1] == ["**"]:
                    paths += self.match([info], parts[1:]) + self.match(children, parts)
                else:
                    name = parts[0] if parts else "*"
                    chosen = [
                        child for child in children if fnmatch.fnmatchcase(child.base_name, name)
                    ]
                    paths += self.match(chosen, parts[1:])
            elif info.type == fs.FileType.File and not parts:
                paths.append((info.path, info.size))
            elif not parts or info.type == fs.FileType.NotFound:  # it may have led to a folder
                raise OSError(f"{info.path} is a broken link, a pipe or a device. Remove it.")
        return paths

    def has_objects_below(self, file: fs.FileInfo) -> bool:
        """Some tools mark a folder with an empty object of its very name."""
        try:
            if self._is_local or not self._children(file.path):
                return False
        except OSError:
            if file.size:  # whoever names one object needs no right to list the bucket
                return False
            raise
        if file.size:
            raise OSError(f"{file.path} is both a file and a folder. Rename one of them.")
        return True

    def names(self, folder: str, subfolder: str) -> list[str]:
        path = f"{folder}/{subfolder}"
        if self._is_local:
            return os.listdir(path) if os.path.isdir(path) else []
        if folder not in self._listed and path not in self._listed:
            with contextlib.suppress(OSError):  # the right to list may end above what was named
                self._list(path)
        return [info.base_name for info in self._listed.get(path, {}).values()]

    def _children(self, folder: str) -> list[fs.FileInfo]:
        """Writers such as Spark keep their bookkeeping under names that start with . or _."""
        if self._is_local:
            is_folder = os.path.isdir(folder)
            names = os.listdir(folder) if is_folder else []  # Arrow would leave broken links out
            infos = self.filesystem.get_file_info([os.path.join(folder, name) for name in names])
        else:
            if folder not in self._listed:
                self._list(folder)
            listed = self._listed[folder]
            infos = [
                entry for key, entry in listed.items() if entry.size or f"{key}/" not in listed
            ]
        shown = (info for info in infos if not info.base_name.startswith((".", "_")))
        return sorted(shown, key=lambda info: info.path)

    def _list(self, top: str) -> None:
        self._listed[top] = {}
        selector = fs.FileSelector(top, allow_not_found=True, recursive=True)
        for info in self.filesystem.get_file_info(selector):
            path = info.path
            if info.type == fs.FileType.File and path.startswith(f"{top}/"):
                self._listed.setdefault(parent := path.rpartition("/")[0], {})[path] = info
                while parent != top:  # under a key of its own, since a file may have its name
                    path, parent = parent, parent.rpartition("/")[0]
                    folder = fs.FileInfo(path, fs.FileType.Directory)
                    self._listed.setdefault(parent, {})[f"{path}/"] = folder
