"""A run's folder, and the check that a job is the one which the folder was begun by.

With several processes all read the folder, and only the first changes it.

On a disk a lock keeps a second job out, and folders are renamed into and out of place. A bucket has
neither. There a checkpoint counts while it has its manifest, and the job that wrote run.json last
owns the folder: an earlier one stops before it next saves.
"""

import contextlib
import fcntl
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tpurec.buckets import AnyPath, BucketPath, as_path, can_rename, names_in, remove_tree
from tpurec.embeddings.runtime import processes
from tpurec.files import draft_name, draft_of, is_draft, write_whole, writing

FORMAT_VERSION = 2
"""Version 1 lacks fields that have defaults."""

_RUN, _RESULT, _LOCK = "run.json", "result.json", ".lock"
_MANIFEST, _DAMAGED = "checkpoint.json", ".damaged"
_STEP = re.compile(r"step-(\d+)")


class RunFolder:
    """The `--out` folder of a run: run.json, result.json, checkpoints, logs and curves."""

    def __init__(self, path: str | os.PathLike[str] | AnyPath) -> None:
        self.path = as_path(path, "A run's folder")
        self.checkpoints = self.path / "checkpoints"
        self.logs = self.path / "tensorboard"
        self.curves = self.path / "curves.png"
        self.item_vectors_run = self.path / "item-vectors-run"
        self._can_rename = can_rename(self.path)
        self._generation = b""  # of run.json in a bucket, as this job has last seen it

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process ends, however it ends."""
        with contextlib.ExitStack() as held:
            with processes.together("lock the run's folder"):
                if not processes.rank():
                    self._lock(held)
            with processes.together("find the run's folder"):
                if isinstance(self.path, Path) and not (self.path / _LOCK).exists():
                    raise ValueError(
                        f"--out must be shared by all processes; {self.path} is not. On a pod, "
                        "give a gs:// URI."
                    )
            yield

    def _lock(self, held: contextlib.ExitStack) -> None:
        if self.path.exists() and not self.has_run():
            names = names_in(self.path) if self.path.is_dir() else [self.path.name]
            own = {_LOCK, draft_name(_RUN), self.item_vectors_run.name, "lost+found"}
            if others := set(names) - own:
                raise FileExistsError(
                    f"{self.path} holds {min(others)}, and no run of tpurec. Choose a new or empty "
                    "folder for --out."
                )
        if isinstance(self.path, BucketPath):
            self._generation = (self.path / _RUN).generation()
            return
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            file = held.enter_context((self.path / _LOCK).open("a"))
            os.fsync(file.fileno())  # until then, a mounted bucket hides it from other hosts
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(
                f"Another job is running in {self.path}. Stop it, or choose another --out."
            ) from None

    def take_over(self) -> None:
        """Become the owner of any run that is there, and clear what a killed job has left."""
        if isinstance(self.path, BucketPath) and self.has_run():
            self.read_run()  # another program's run.json is not ours to write
            self._write_run((self.path / _RUN).read_bytes())
        if self._can_rename:
            entries = [at / name for at in (self.checkpoints, self.path) for name in names_in(at)]
            left = list(filter(is_draft, entries))
        else:
            steps = map(self.checkpoint, self._listed_steps())
            left = [saved for saved in steps if not any(_MANIFEST in n for n in names_in(saved))]
        for folder in left:
            with contextlib.suppress(OSError):
                remove_tree(folder)

    def check_ownership(self) -> None:
        run = self.path / _RUN
        if isinstance(run, BucketPath) and run.generation() != self._generation:
            raise self._taken_over()

    def _write_run(self, content: bytes) -> None:
        if not isinstance(self.path, BucketPath):
            write_whole(self.path / _RUN, content)
        elif generation := (self.path / _RUN).write_bytes(content, self._generation):
            self._generation = generation
        else:
            raise self._taken_over()

    def _taken_over(self) -> FileExistsError:
        return FileExistsError(
            f"Another job has started in {self.path}, so this one stops without saving. Give each "
            "job its own --out."
        )

    def has_run(self) -> bool:
        return (self.path / _RUN).exists()

    def read_run(self) -> dict[str, Any]:
        """`config`, which rebuilds the model, and the `settings` and `data` of its training."""
        path = self.path / _RUN
        if not self.has_run():
            raise ValueError(f"{self.path} has no {_RUN}. Give the --out folder of tpurec train.")
        run = _read(path, "format_version")
        if run["format_version"] not in (1, FORMAT_VERSION):
            raise ValueError(
                f"{path} has format version {run['format_version']}, and this tpurec reads up to "
                f"version {FORMAT_VERSION}. Upgrade tpurec."
            )
        if run.get("checksum") != _checksum(run):
            raise ValueError(f"{path} is damaged. Restore it, or train again.")
        return run

    def begin(self, run: dict[str, Any]) -> None:
        """In place of any earlier run."""
        self._clear()
        head = {"format_version": FORMAT_VERSION, "checksum": _checksum(run)}
        self._write_run(_as_json(head | run))

    def retire(self) -> None:
        """Remove any earlier run, so that `--resume` goes on with its successor's first stage."""
        if self.has_run():
            self.check_ownership()
            self._clear()
            (self.path / _RUN).unlink()
        if isinstance(self.path, BucketPath):
            self._generation = (self.path / _RUN).generation()

    def _clear(self) -> None:
        if self.has_run():
            self.read_run()  # another program's run.json is no licence to delete
            self.forget_result()
            self.curves.unlink(missing_ok=True)
            for step in () if self._can_rename else self.saved_steps():
                (self.checkpoint(step) / _MANIFEST).unlink()
            self._remove(self.checkpoints)
            self._remove(self.logs)

    def has_item_vectors_run(self) -> bool:
        return (self.item_vectors_run / _RUN).exists()

    def remove_item_vectors_run(self) -> None:
        if self.has_item_vectors_run():
            self._remove(self.item_vectors_run)

    def read_result(self) -> dict[str, Any] | None:
        """That of a finished run. `model_step` is the checkpoint that it scored."""
        path = self.path / _RESULT
        return _read(path, "model_step") if path.exists() else None

    def model_step(self) -> int:
        """The checkpoint that was scored or, if the run has not finished, the newest."""
        if not (steps := self.saved_steps()):
            raise ValueError(f"The run in {self.path} has saved no checkpoint yet; resume it.")
        result = self.read_result()
        return result["model_step"] if result else steps[-1]

    def write_result(self, result: Mapping[str, object]) -> None:
        self.check_ownership()
        write_whole(self.path / _RESULT, _as_json(result))

    def forget_result(self) -> None:
        (self.path / _RESULT).unlink(missing_ok=True)

    def checkpoint(self, step: int) -> AnyPath:
        return self.checkpoints / f"step-{step:08d}"

    def saved_steps(self) -> list[int]:
        """In ascending order."""
        steps = self._listed_steps()
        return [n for n in steps if self._can_rename or (self.checkpoint(n) / _MANIFEST).is_file()]

    def _listed_steps(self) -> list[int]:
        found = map(_STEP.fullmatch, names_in(self.checkpoints))
        return sorted(int(match[1]) for match in found if match)

    def remove_checkpoint(self, step: int) -> None:
        if not self._can_rename:
            (self.checkpoint(step) / _MANIFEST).unlink(missing_ok=True)
        self._remove(self.checkpoint(step))

    def set_aside(self, step: int) -> None:
        """Keep a damaged checkpoint for a look, out of the way of the one that replaces it."""
        folder = self.checkpoint(step)
        if self._can_rename and isinstance(folder, Path):
            self._remove(folder.with_suffix(_DAMAGED))
            folder.rename(folder.with_suffix(_DAMAGED))
        else:  # it stays until that step is saved again
            write_whole(folder / f"{_MANIFEST}{_DAMAGED}", (folder / _MANIFEST).read_bytes())
            (folder / _MANIFEST).unlink()

    def _remove(self, folder: AnyPath) -> None:
        """Renaming comes first, so that a kill leaves no half of a checkpoint under its name."""
        if self._can_rename and isinstance(folder, Path) and folder.exists():
            doomed = draft_of(folder)
            remove_tree(doomed)
            folder = folder.rename(doomed)
        remove_tree(folder)


def _checksum(run: dict[str, Any]) -> int:
    """Of the parts whose damage nothing else would show."""
    checksum = zlib.crc32(json.dumps(run.get("config", {}).get("encoding")).encode())
    for history in run.get("histories", ()):
        checksum = zlib.crc32(json.dumps(history).encode(), checksum)
    return checksum


def _read(path: AnyPath, key: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        document = json.loads(path.read_bytes()) if path.is_file() else None  # a device has no end
        if isinstance(document, dict) and key in document:
            return document
    raise ValueError(f"{path} is damaged, or was not written by tpurec train.")


def _as_json(document: Mapping[str, object]) -> bytes:
    return json.dumps(document, indent=1).encode()


def check_same_job(refusal: str, saved: dict[str, Any], now: dict[str, Any]) -> None:
    """Raise if `settings` or `data` differ. The message begins with `refusal`."""
    before, after = json.loads(json.dumps([saved["settings"], now["settings"]]))
    changes = [
        f"{flag} was {_shown(before.get(flag))} and is now {_shown(after.get(flag))}"
        for flag in before | after
        if after.get(flag) != before.get(flag)
    ]
    for role in saved["data"] | now["data"]:
        changes += _data_changes(role, saved["data"].get(role), now["data"].get(role))
    if changes:
        listed = "; ".join(list(dict.fromkeys(changes))[:5])
        raise ValueError(f"{refusal}: {listed}. Give the same flags and data.")


def _shown(value: object) -> str:
    return "not given" if value is None else json.dumps(value)[:200]


def _data_changes(role: str, was: dict[str, Any] | None, now: dict[str, Any] | None) -> list[str]:
    if was is None or now is None:
        return [f"it had {'no ' if was is None else ''}{role} rows"]
    for old, new in zip(was["files"], now["files"], strict=False):
        if old[1:] != new[1:]:
            return [f"the data in {new[0]} is not what it read from {old[0]}"]
    if len(was["files"]) != len(now["files"]):
        return [f"its {role} data had {len(was['files'])} file(s), not {len(now['files'])}"]
    if was["rows"] != now["rows"]:
        counts = [f"{stop - start:,}" for start, stop in (was["rows"], now["rows"])]
        return [f"it had {counts[0]} {role} rows, not {counts[1]}, so a --*-fraction differs"]
    return []
