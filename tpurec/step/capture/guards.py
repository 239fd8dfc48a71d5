"""Guards: the Python values that a graph bakes in, each with a way to read it again."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tpurec.dense.residence import watch as watch_tensor
from tpurec.step.arguments import CONSTANTS
from tpurec.step.capture.python_values import containers_in, content_of, frozen, is_plain
from tpurec.step.watch import Watch


@dataclass
class Guard:
    """`read` must give something equal to `value`. It reads from `space` alone, if given."""

    path: str
    read: Callable[[], object]
    value: object
    space: object = None

    def holds(self) -> bool:
        return self.read() == self.value

    def arm(self, watch: Watch) -> None:
        """Add to `watch` all that would have to change for this guard to break."""
        watch.equal(self.read, self.value)

    def explain(self) -> str:
        return f"{self.path} changed"


class SameObject(Guard):
    """`read` must give `value` itself."""

    def holds(self) -> bool:
        return self.read() is self.value

    def arm(self, watch: Watch) -> None:
        watch.within(self.space).same(self.read)


class SameValue(Guard):
    """`read` gives a plain value, which an equal one may replace."""

    def __init__(self, path: str, read: Callable[[], object], value: object, space: object) -> None:
        super().__init__(path, read, value, space)
        self._frozen = frozen(value)

    def holds(self) -> bool:
        return is_plain(now := self.read()) and frozen(now) == self._frozen

    def arm(self, watch: Watch) -> None:
        watch.within(self.space).same(self.read)
        if is_plain(now := self.read()):
            watch.items(*containers_in(now))

    def explain(self) -> str:
        now = self.read()
        shown = isinstance(now, CONSTANTS) and isinstance(self.value, CONSTANTS)
        return super().explain() + (f" from {self.value!r} to {now!r}" if shown else "")


class OfKeys(Guard):
    """What `read` gives follows from the keys of `space`, and their order."""

    def arm(self, watch: Watch) -> None:
        keys: Any = self.space
        can_be_reordered = isinstance(keys, OrderedDict) and len(keys) > 1  # with no write
        (watch if can_be_reordered else watch.within(keys)).items(keys)


class Members(Guard):
    """Which parameters, buffers or submodules a module has."""

    def __init__(self, path: str, members: dict[str, object], before: dict[str, object]) -> None:
        super().__init__(path, lambda: _identities(members), _identities(before))
        self._members, self._before = members, before

    def arm(self, watch: Watch) -> None:
        watch.dicts([self._members])

    def explain(self) -> str:
        now, before = self._members, self._before
        changed = (name for name in now | before if now.get(name) is not before.get(name))
        return f"{self.path}.{next(changed, '*')} was added, replaced or removed"


def _identities(members: dict[str, object]) -> list[tuple[str, int]]:
    return list(zip(members, map(id, members.values()), strict=True))


class LargeTensor(Guard):
    """A tensor's content, which is compared only after torch has touched it."""

    def __init__(self, path: str, tensor: torch.Tensor, content: object) -> None:
        super().__init__(path, self._is_as_it_was, True)
        self._tensor, self._content, self._is_untouched = tensor, content, lambda: False

    def _is_as_it_was(self) -> bool:
        if not self._is_untouched():
            if content_of(self._tensor) != self._content:
                return False
            self._is_untouched = watch_tensor(self._tensor)
        return True


class Guards:
    """The guards of one graph. Each is asked only when a `Watch` over all has seen a change."""

    def __init__(self, guards: list[Guard]) -> None:
        self._guards = guards
        self._watch: Watch | None = None
        self._last_broken: Guard | None = None

    def broken(self) -> Guard | None:
        if self._watch and self._watch.holds():
            return None
        self._watch = None
        if self._last_broken and _is_broken(self._last_broken):
            return self._last_broken
        self._last_broken = next(filter(_is_broken, self._guards), None)
        if self._last_broken is None:
            watch = Watch()
            for guard in self._guards:
                guard.arm(watch)
            # Another thread may have changed a value in between.
            self._last_broken = next(filter(_is_broken, self._guards), None)
            self._watch = None if self._last_broken else watch
        return self._last_broken


def _is_broken(guard: Guard) -> bool:
    try:
        return not guard.holds()
    except LookupError:  # its container has lost the item
        return True
