"""Imports the `module:function` of a user's model, as its files are now.

Python keeps one module of a name. A process that loads several versions of a model would otherwise
build them all with the code of the first.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_imported: dict[str, tuple[Path, Path, bytes | None]] = {}
"""The folder, the file and the text of each module that a model has brought from its folder."""


@contextmanager
def own_function(name: str) -> Iterator[Callable[..., Any]]:
    """Call it within the block, since it may import more."""
    module, function = name.rsplit(":", 1)
    file = Path(module).resolve(strict=True) if module.endswith(".py") else None
    folder, module = (file.parent, Path(module).stem) if file else (Path.cwd(), module)
    if any(own != folder or _text(path) != text for own, path, text in _imported.values()):
        _forget()
    if str(folder) in sys.path and file:
        sys.path.remove(str(folder))  # another version's folder may be ahead of it
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    before = set(sys.modules)
    try:
        found = importlib.import_module(module)
        if file and Path(getattr(found, "__file__", None) or "").resolve() != file:
            raise ImportError(f"another module is named {module}; rename {file}")
        yield getattr(found, function)
    finally:
        for new in set(sys.modules) - before:
            top = folder / new.partition(".")[0]
            path = Path(getattr(sys.modules.get(new), "__dict__", {}).get("__file__") or "")
            is_own = path.suffix == ".py" and (path.with_suffix("") == top or top in path.parents)
            if is_own and top.name != "tpurec":
                _imported[new] = folder, path, _text(path)


def _forget() -> None:
    while _imported:
        name = _imported.popitem()[0]
        sys.modules.pop(name, None)
        package, _, last = name.rpartition(".")
        getattr(sys.modules.get(package), "__dict__", {}).pop(last, None)


def _text(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None
