"""A model's changes to the lists, dicts and dataclasses among its arguments.

They are made on copies during capture. Each step repeats them on the caller's own.
"""

import warnings
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple, get_args

from tpurec.step.arguments import CONSTANTS, Leaf, flatten, items_of


class Edit(NamedTuple):
    """Container `number` comes to have `keys`. Those in `moved` get the item of an earlier key."""

    number: int
    keys: tuple[object, ...]
    moved: dict[object, object]


def contents(value: object) -> Iterator[tuple[object, dict[object, object]]]:
    """Each container in the arguments, with its present items."""
    if not isinstance(value, (*CONSTANTS, *get_args(Leaf))):
        items = dict(items_of(value))
        yield value, items
        for item in items.values():
            yield from contents(item)


def find_edits(before: list[tuple[Any, dict[object, object]]]) -> tuple[list[Edit], list[object]]:
    """What has changed since `contents` gave `before`, and the items that are new."""
    edits, new = [], []
    for number, (container, old) in enumerate(before):
        if type(container).__module__.startswith("torchrec.sparse"):
            continue  # it may only have cached something
        now = dict(items_of(container, with_added=True))
        now = {key: item for key, item in now.items() if item is old.get(key) or _fits(key, item)}
        if list(now) != list(old) or any(now[key] is not old[key] for key in now):
            keys = {id(item): key for key, item in old.items()}
            moved = {key: keys[id(item)] for key, item in now.items() if id(item) in keys}
            edits.append(Edit(number, tuple(now), moved))
            new += [item for key, item in now.items() if key not in moved]
    return edits, new


def _fits(key: object, item: object) -> bool:
    try:
        flatten(item, [])
    except TypeError:
        warnings.warn(
            f"The model stores a {type(item).__name__} as {key!r} in an argument, and a compiled "
            "step cannot hand that back to its caller.",
            stacklevel=2,
        )
        return False
    return True


def repeat_edits(edits: list[Edit], new: Iterator[object], before: list[Any]) -> None:
    for number, keys, moved in edits:
        container, old = before[number]
        items = {key: old[moved[key]] if key in moved else next(new) for key in keys}
        if isinstance(container, list):
            container[:] = items.values()
        elif isinstance(container, MutableMapping):
            container.clear()
            container.update(items)
        else:
            for name, item in items.items():
                object.__setattr__(container, str(name), item)
