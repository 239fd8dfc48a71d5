"""Replaces attributes for a while."""

import contextlib
from collections.abc import Iterator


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
