"""Replaces attributes for a while."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """In this block `owner` has these attributes, for every thread."""
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name in attributes.keys() & vars(owner).keys() - before.keys():
            delattr(owner, name)
        for name, value in before.items():
            setattr(owner, name, value)


class ByThread:
    """A class's method, or a flag, that is `own` in one thread and `other` in the rest."""

    def __init__(self, own: Any, other: Any) -> None:
        self.thread: int | None = threading.get_ident()
        self._own, self._other = own, other

    def _chosen(self) -> Any:
        return self._own if threading.get_ident() == self.thread else self._other

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self._chosen().__get__(instance, owner)

    def __bool__(self) -> bool:
        return bool(self._chosen())


@contextlib.contextmanager
def replaced_in_thread(owner: object, **attributes: object) -> Iterator[None]:
    """Like `replaced`, for a class's methods and a module's flags. Other threads see no change."""
    stand_ins = {name: ByThread(own, vars(owner)[name]) for name, own in attributes.items()}
    try:
        with replaced(owner, **stand_ins):
            yield
    finally:
        for stand_in in stand_ins.values():  # another thread's block may put it back
            stand_in.thread = None
