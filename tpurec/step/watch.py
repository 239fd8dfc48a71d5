"""Notices changes to Python objects, in loops that run in C."""

from collections.abc import Callable, Collection, Iterable
from itertools import chain, compress
from operator import call, is_, ne
from typing import Any

from tpurec.compat.fields import dict_version, without_torch_function


class Watch:
    """Things as they were when they were added. `holds` is false once one may have changed."""

    def __init__(self) -> None:
        self._containers: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._items: list[object] = []
        self._dicts: list[dict[Any, Any]] = []
        self._versions: list[int] = []
        self._same: dict[Callable[[Any], object], tuple[list[Any], list[object]]] = {}
        self._reads: list[Callable[[], object]] = []
        self._values: list[object] = []
        self._inner: dict[int, Watch] = {}
        self._spaces: list[dict[Any, Any]] = []
        self._space_versions: list[int] = []

    def within(self, space: object) -> "Watch":
        """A watch for what cannot change unless `space` is written to, if that is a dict."""
        if not isinstance(space, dict):
            return self
        if id(space) not in self._inner:
            self._inner[id(space)] = Watch()
            self._spaces.append(space)
            self._space_versions.append(dict_version(space))
        return self._inner[id(space)]

    def items(self, *containers: Collection[Any]) -> None:
        """Each must go on holding the same objects, in the same order."""
        self._containers += containers
        self._lengths += map(len, containers)
        self._items += chain(*containers)

    def dicts(self, dicts: Iterable[dict[Any, Any]]) -> None:
        """None may be written to. That costs the same at any size."""
        for own in dicts:
            self._dicts.append(own)
            self._versions.append(dict_version(own))

    def each(self, read: Callable[[Any], object], owners: Iterable[object]) -> None:
        """`read` must go on giving the same object for each of `owners`."""
        known, values = self._same.setdefault(read, ([], []))
        with without_torch_function():
            for owner in owners:
                known.append(owner)
                values.append(read(owner))

    def same(self, read: Callable[[], object]) -> None:
        self.each(call, [read])

    def equal(self, read: Callable[[], object], value: object) -> None:
        self._reads.append(read)
        self._values.append(value)

    def holds(self) -> bool:
        # Containers come first, since the reads below may index them.
        if list(map(len, self._containers)) != self._lengths:
            return False
        if not all(map(is_, chain.from_iterable(self._containers), self._items)):
            return False
        if list(map(dict_version, self._dicts)) != self._versions:
            return False
        if (versions := list(map(dict_version, self._spaces))) != self._space_versions:
            written = compress(self._inner.values(), map(ne, versions, self._space_versions))
            if not all(map(Watch.holds, written)):
                return False
            self._space_versions = versions
        with without_torch_function():
            for read, (owners, values) in self._same.items():
                if not all(map(is_, map(read, owners), values)):
                    return False
        return list(map(call, self._reads)) == self._values
