"""Keeps a service on the highest version in a folder that loads."""

import contextlib
import gc
import os
import re
import threading
import weakref
from collections.abc import Callable, Hashable

from tpurec.buckets import AnyPath, BucketPath, as_path, files_in, names_in
from tpurec.serving.batching import Model
from tpurec.serving.service import Service
from tpurec.training.notes import say

_OF_A_MODEL = {"run.json", "config.json"}


class Watcher:
    """Loads `path`, which is one model or a folder of numbered versions, into a service.

    A version is tried once its files have stayed the same from one look to the next. One that fails
    is tried again only after they change.
    """

    def __init__(
        self, service: Service, path: str, load: Callable[[str], Model], poll_seconds: float = 1
    ) -> None:
        self._service, self._load, self._poll_seconds = service, load, poll_seconds
        self._path = as_path(path, "MODEL")
        names = names_in(self._path)
        self.has_versions = not _OF_A_MODEL.intersection(names)
        if self.has_versions and not _numbers(names):
            problem = "holds no model" if self._path.exists() else "does not exist"
            raise ValueError(
                f"{self._path} {problem}. Give the --out folder of tpurec train, its export, or a "
                "folder of those that are named 1, 2 and so on."
            )
        self.is_loading = False
        self._served = ""
        self._seen: dict[str, Hashable] = {}
        self._tried: dict[str, Hashable] = {}
        self._models: weakref.WeakSet[Model] = weakref.WeakSet()
        self._has_garbage = False
        self._trouble = ""

    def run(self, stopped: threading.Event) -> None:
        """Raises if there is nothing to serve at the start. Later trouble is only reported."""
        self.load_first()
        while self.has_versions and not stopped.wait(self._poll_seconds):
            self.poll()

    def load_first(self) -> None:
        if not self.has_versions:
            self._swap("1", self._path, self._loaded(self._path))
            return
        for number in _numbers(names_in(self._path)):
            if self._try(number, _stamp(self._path / number)):
                return
        raise ValueError(f"No version in {self._path} can be loaded. Mend one, or add another.")

    def poll(self) -> None:
        if self._has_garbage:  # cycles may hold parts of a version that has gone
            gc.collect()
            self._has_garbage = len(self._models) > 1
        try:
            self._look()
            self._trouble = ""
        except OSError as error:
            if str(error) != self._trouble:
                say(f"Cannot read {self._path}, so version {self._served} goes on: {error}")
            self._trouble = str(error)

    def _look(self) -> None:
        numbers = _numbers([entry.name for entry in self._path.iterdir()])
        self._tried = {number: self._tried[number] for number in numbers if number in self._tried}
        before, self._seen = self._seen, {}
        for number in numbers:
            stamp = self._seen[number] = _stamp(self._path / number)
            is_due = stamp == before.get(number) and stamp != self._tried.get(number)
            if (is_due and self._try(number, stamp)) or number == self._served:
                return

    def _try(self, number: str, stamp: Hashable) -> bool:
        folder = self._path / number
        self._tried[number] = stamp
        try:
            model = self._loaded(folder)
            if _stamp(folder) != stamp:
                raise ValueError("Its files changed while they were read.")
        except Exception as error:  # a model's own code may raise anything
            self._service.metrics.loads.labels("failed").inc()
            reason = str(error) if isinstance(error, ValueError | OSError) else repr(error)
            going_on = f", so version {self._served} goes on" if self._served else ""
            say(f"Cannot load version {number} from {folder}{going_on}: {reason}")
            return False
        if self._served != number:
            self._tried.pop(self._served, None)  # it may be wanted again, for a rollback
        self._swap(number, folder, model)
        return True

    def _loaded(self, folder: AnyPath) -> Model:
        self.is_loading = self._has_garbage = True
        try:
            return self._load(str(folder))
        finally:
            self.is_loading = False

    def _swap(self, number: str, folder: AnyPath, model: Model) -> None:
        self._models.add(model)
        self._service.swap(model, number)
        self._served = number
        self._service.metrics.loads.labels("served").inc()
        say(f"Serving version {number} of {self._service.name}, from {folder}.")


def _numbers(names: list[str]) -> list[str]:
    """The names that are versions, highest first."""
    return sorted(filter(re.compile("[0-9]+").fullmatch, names), key=int, reverse=True)


def _stamp(folder: AnyPath) -> Hashable:
    """What changes whenever a file below the folder does."""
    if isinstance(folder, BucketPath):
        with folder.naming_errors():
            files = files_in(folder)
            reads = {key: files.read(key, byte_range=slice(0, 0)) for key in files.list().result()}
            return frozenset((key, read.result().stamp.generation) for key, read in reads.items())
    found = set()
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                stat = os.stat(os.path.join(parent, name))
                found.add((parent, name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return frozenset(found)
