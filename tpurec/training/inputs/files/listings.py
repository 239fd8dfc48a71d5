"""Decides which of the files that were named are data, and in what order."""

import itertools
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from pyarrow import fs

from tpurec.training.inputs.files.lakes import Lake, find_lake
from tpurec.training.inputs.files.locations import Found, Location, expand, is_uri, reading
from tpurec.training.inputs.files.readings import Reading
from tpurec.training.inputs.names import natural_order
from tpurec.training.notes import say


class _Lakes:
    """The tables that files lie in. Each log is read once, and so is each folder's ancestry."""

    def __init__(self) -> None:
        self.by_root: dict[tuple[str, str], Lake] = {}
        self._by_folder: dict[tuple[str, ...], Lake | None] = {}

    def of(self, file: Location, found: Found) -> tuple[Lake | None, str]:
        """With the file's path in that table, which a link may lead into."""
        if lake := self._above(file, found):
            return lake, file.path
        real = file._replace(path=_identity(file)[1])
        return (lake, real.path) if (lake := self._above(real, found)) else (None, file.path)

    def _above(self, file: Location, found: Found) -> Lake | None:
        folder, suffix = posixpath.dirname(file.path), posixpath.splitext(file.path)[1]
        if (key := (file.filesystem.type_name, folder, suffix)) not in self._by_folder:
            self._by_folder[key] = self._nearest(file, found)
        return self._by_folder[key]

    def _nearest(self, file: Location, found: Found) -> Lake | None:
        folder = file.path
        while (folder := posixpath.dirname(folder)).strip("/"):
            known = self.by_root.get(key := (file.filesystem.type_name, folder))
            if lake := known or find_lake(file.filesystem, folder, file.path, found.names):
                return self.by_root.setdefault(key, lake)
        return None


def list_files(patterns: Sequence[str | os.PathLike[str]], how: Reading) -> list[Location]:
    """In the order given, with live files only. Those of a folder or glob are sorted."""
    lakes = _Lakes()
    files, dead = [], []
    for pattern in (os.fspath(own) for own in patterns):
        found = expand(pattern)
        with reading(pattern):
            owners = [
                (None, at.path) if how.is_unchecked else lakes.of(at, found) for at in found.files
            ]
            for lake in {lake.root: lake for lake, _ in owners if lake}.values():
                _check_whole(lake, found)
        live = []
        for file, (owner, path) in zip(found.files, owners, strict=True):
            if owner and owner.is_dead(path):
                dead.append((file, owner))
            else:
                live.append((_order(file.path, owner.live.get(path, 0) if owner else 0), file))
        files += [
            file for _, file in (live if how.is_lexical else sorted(live, key=lambda o: o[0]))
        ]
    if dead:
        file, lake = dead[0]
        problem = f"{len(dead):,} file(s) that are not live in the {lake.kind} table {lake.root}"
        if not files:
            raise ValueError(f"The data is {problem}. To read one anyway, copy it elsewhere.")
        say(f"Skipping {problem}, such as {posixpath.basename(file.path)}.")
    for lake in lakes.by_root.values():
        if lake.partitions:
            say(f"{lake.root} is partitioned by {', '.join(lake.partitions)}, which is not read.")
    return files if how.is_unchecked else _once(files, [os.fspath(own) for own in patterns])


def _identity(file: Location) -> tuple[str, str]:
    return file.filesystem.type_name, file.path if file.is_remote else os.path.realpath(file.path)


def _once(files: list[Location], patterns: Sequence[str]) -> list[Location]:
    """A file whose very path is given again is wanted again."""
    first: dict[tuple[str, str], str] = {}
    kept: list[Location] = []
    again: list[Location] = []
    times = Counter(patterns)
    for file in files:
        is_new = (key := _identity(file)) not in first
        is_wanted = first.setdefault(key, file.name) == file.name and times[file.name] > 0
        times[file.name] -= 1
        (kept if is_new or is_wanted else again).append(file)
    if again:
        say(f"{len(again):,} file(s) are named twice and read once, such as {again[0].name}.")
    return kept


def _order(path: str, time: int = 0) -> list[object]:
    """A table's files have random names, so within a folder they go by their `time`."""
    *folders, name = path.split("/")
    return [*((0, natural_order(own), own) for own in folders), (time, natural_order(name), name)]


def _check_whole(lake: Lake, found: Found) -> None:
    """A folder must have all of its live files. Of a glob, that is known only on a disk."""
    if found.files[0].path == found.path:
        return
    unseen = sorted(lake.live.keys() - {file.path for file in found.files})
    missing = [path for path in unseen if path.startswith(f"{found.path}/")]
    if not found.files[0].is_remote:
        folders = {posixpath.dirname(file.path) for file in found.files}
        beside = [path for path in unseen if posixpath.dirname(path) in folders]
        infos = found.files[0].filesystem.get_file_info(beside)
        missing += [info.path for info in infos if info.type != fs.FileType.File]
    if missing:
        raise OSError(
            f"The {lake.kind} table {lake.root} lists {missing[0]}, which is missing or hidden. "
            "Copy the whole table."
        )


def undo_shell_order(given: Iterable[str | os.PathLike[str]]) -> list[str]:
    """A shell's glob gives day_10 before day_2, so that the last rows would not be the latest.

    Paths count as a glob's if they are sorted as shells sort, and leave out none that is like them.
    """
    paths = [os.fspath(path) for path in given]
    if any(is_uri(path) or not os.path.exists(path) for path in paths):
        return paths
    # By bytes, or as most locales do, without regard to punctuation and letter case.
    keys = (paths, [re.sub(r"[\W_]", "", path).lower() for path in paths])
    cuts = min(([n for n in range(1, len(own)) if own[n] < own[n - 1]] for own in keys), key=len)
    ordered = []
    for start, stop in itertools.pairwise([0, *cuts, len(paths)]):
        run = paths[start:stop]
        natural = sorted(run, key=lambda path: _order(os.path.normpath(path)))
        swapped = (pair for pair in itertools.pairwise(run) if _is_swapped(*pair))
        if pair := next(swapped, None):
            if _has_all_alike(run):
                say(f"Reading {pair[1]} before {pair[0]}, though a shell's glob lists it after.")
                run = natural
            else:
                say(f"Reading {pair[0]} before {pair[1]}, as given. A quoted glob sorts them.")
        ordered += run
    return ordered


def _is_swapped(first: str, second: str) -> bool:
    """Whether the two first differ in a number, which is larger in the first."""
    pairs = zip(natural_order(first), natural_order(second), strict=False)
    one, other = next((pair for pair in pairs if pair[0] != pair[1]), ("", ""))
    return isinstance(one, int) and isinstance(other, int) and one > other


def _has_all_alike(paths: list[str]) -> bool:
    whole = list(map(os.path.abspath, paths))
    top = os.path.commonpath(list(map(os.path.dirname, whole)))
    named = {os.path.relpath(path, top).split(os.sep)[0] for path in whole}
    shapes = {tuple(natural_order(name)[::2]) for name in named}
    return {name for name in os.listdir(top) if tuple(natural_order(name)[::2]) in shapes} <= named
