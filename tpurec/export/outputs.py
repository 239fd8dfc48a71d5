"""Writes an export under a hidden name, so that it appears whole or not at all."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
FORMAT_VERSION = 1

_WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def local_path(path: str | os.PathLike[str]) -> Path:
    if not os.fspath(path) or re.match(r"\w+://|(gs|s3):/", os.fspath(path)):
        raise ValueError(f"An export is on a local disk, not at {os.fspath(path)!r}. Copy it.")
    return Path(path).expanduser().resolve()


def check_free(path: Path, is_folder: bool, overwrite: bool) -> None:
    if not path.exists():
        return
    if path.is_dir() != is_folder:
        kinds = ("file", "folder") if is_folder else ("folder", "file")
        raise FileExistsError("{} is a {}, and this export is a {}.".format(path, *kinds))
    if not overwrite and (not is_folder or any(one != _draft(path) for one in path.iterdir())):
        raise FileExistsError(
            f"{path} already exists. Choose another path, or pass --overwrite (overwrite=True)."
        )


def _draft(path: Path) -> Path:
    """Inside a folder that exists, which may be a file system of its own."""
    return path / ".tpurec.partial" if path.is_dir() else path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def drafting(path: Path, is_folder: bool) -> Iterator[Path]:
    """Yields the file or the empty folder to write, and then gives it the name `path`."""
    draft = _draft(path)
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft if is_folder else draft / path.name
        for file in draft.iterdir():
            with file.open("rb") as written:
                os.fsync(written.fileno())
        if draft.parent == path:
            _replace_files(draft, path)
        else:
            (draft if is_folder else draft / path.name).replace(path)
    except OSError as error:
        if not error.errno:
            raise
        raise OSError(error.errno, f"Cannot export to {path}: {error.strerror}.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _replace_files(draft: Path, folder: Path) -> None:
    """Other files stay. The config goes first and comes last, so no mixture can be loaded."""
    (folder / CONFIG).unlink(missing_ok=True)
    for old in folder.iterdir():
        if _WEIGHT_FILES.fullmatch(old.name) and not (draft / old.name).exists():
            old.unlink()
    for new in sorted(draft.iterdir(), key=lambda file: file.name == CONFIG):
        new.replace(folder / new.name)
