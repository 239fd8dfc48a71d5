"""Writes an export so that it appears whole or not at all.

On a disk it is written under a hidden name. In a bucket its uploads stay open until all is sent.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import BinaryIO

from tpurec.buckets import AnyPath, BucketPath, as_path, can_rename
from tpurec.files import draft_of, sync, writing
from tpurec.generative import ITEM_IDS, TOKENIZER, TOKENIZER_CONFIG, TRIE

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ITEM_VECTORS = "model.items.faiss"
RUN_CONFIG = "model.run.json"
FORMAT_VERSION = 1

_DRAFT = ".tpurec.partial"
_ITEM_FILES = ITEM_VECTORS, ITEM_IDS, RUN_CONFIG, TRIE
_WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def locate(path: str | os.PathLike[str]) -> AnyPath:
    return as_path(path, "An export's path").resolve()


def check_free(path: AnyPath, is_folder: bool, overwrite: bool) -> None:
    if not path.exists():
        return
    if path.is_dir() != is_folder:
        kinds = ("file", "folder") if is_folder else ("folder", "file")
        raise FileExistsError("{} is a {}, and this export is a {}.".format(path, *kinds))
    if not overwrite and (not is_folder or _is_in_use(path)):
        raise FileExistsError(
            f"{path} already exists. Choose another path, or pass --overwrite (overwrite=True)."
        )


def _is_in_use(folder: AnyPath) -> bool:
    """Weights beside a draft, with no config, are what a killed export has left."""
    names = {entry.name for entry in folder.iterdir()}
    if _DRAFT in names:
        others = names - {_DRAFT, *_ITEM_FILES, TOKENIZER, TOKENIZER_CONFIG}
        return not all(map(_WEIGHT_FILES.fullmatch, others))
    return bool(names)


@contextlib.contextmanager
def drafting_folder(path: AnyPath) -> Iterator[Callable[[str], BinaryIO]]:
    """Yields a function that opens a file of the export by name."""
    if not isinstance(path, BucketPath):
        with _drafting(path) as draft, contextlib.ExitStack() as files:
            yield lambda name: files.enter_context((draft / name).open("wb"))
        return
    (path / _DRAFT).write_bytes(b"")  # a refusal must come before the old export is touched
    with contextlib.ExitStack() as cancelled_on_error:
        cancelled_on_error.callback((path / _DRAFT).unlink)
        uploads: dict[str, contextlib.ExitStack] = {}

        def begin(name: str) -> BinaryIO:
            uploads[name] = cancelled_on_error.enter_context(contextlib.ExitStack())
            return uploads[name].enter_context((path / name).uploading())

        yield begin
        _replace_files(path, {name: upload.close for name, upload in uploads.items()})


@contextlib.contextmanager
def _drafting(path: Path) -> Iterator[Path]:
    """Yields the empty folder to write, and then gives it the name `path`."""
    if not can_rename(path):
        path.mkdir(parents=True, exist_ok=True)  # so that files are renamed, and no folder
    draft = path / _DRAFT if path.is_dir() else draft_of(path)  # `path` may be a mount point
    try:
        with writing(path, "export to"):
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            yield draft
            for file in draft.iterdir():
                sync(file)
            if draft.parent == path:
                moves = {new.name: partial(new.replace, path / new.name) for new in draft.iterdir()}
                _replace_files(path, moves)
            else:
                draft.replace(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _replace_files(folder: AnyPath, put_in_place: Mapping[str, Callable[[], object]]) -> None:
    """Other files stay. The config goes first and comes last, so no mixture can be loaded."""
    tokenizer = [TOKENIZER, TOKENIZER_CONFIG] * (folder / RUN_CONFIG).exists()  # or it is not ours
    for name in (CONFIG, *tokenizer, *_ITEM_FILES):  # the item files are read without the config
        (folder / name).unlink(missing_ok=True)
    for name in sorted(set(put_in_place) - {CONFIG}):
        put_in_place[name]()
    for old in folder.iterdir():
        if _WEIGHT_FILES.fullmatch(old.name) and old.name not in put_in_place:
            old.unlink()
    put_in_place[CONFIG]()
