"""A run's folder. With several processes all read it, and only the first changes it."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tpurec.embeddings import processes
from tpurec.training.files import PARTIAL, replacing, writing

FORMAT_VERSION = 1

_RUN, _RESULT, _LOCK = "run.json", "result.json", ".lock"
_STEP = re.compile(r"step-(\d+)")


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.logs = self.path / "tensorboard"
        self.curves = self.path / "curves.png"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process ends, however it ends."""
        with contextlib.ExitStack() as held:
            with processes.together("lock the run's folder"):
                if not processes.rank():
                    self._lock(held)
            with processes.together("find the run's folder"):
                if not (self.path / _LOCK).exists():
                    raise ValueError(f"--out must be shared by all processes; {self.path} is not.")
            yield

    def _lock(self, held: contextlib.ExitStack) -> None:
        if self.path.exists() and not self.has_run():
            names = os.listdir(self.path) if self.path.is_dir() else [self.path.name]
            if others := set(names) - {_LOCK, f".{_RUN}{PARTIAL}", "lost+found"}:
                raise FileExistsError(
                    f"{self.path} holds {min(others)}, and no run of tpurec. Choose a new or empty "
                    "folder for --out."
                )
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            file = held.enter_context((self.path / _LOCK).open("a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(
                f"Another job is running in {self.path}. Stop it, or choose another --out."
            ) from None

    def has_run(self) -> bool:
        return (self.path / _RUN).exists()

    def read_run(self) -> dict[str, Any]:
        """`config`, which rebuilds the model, and the `settings` and `data` of its training."""
        path = self.path / _RUN
        if not self.has_run():
            raise ValueError(f"{self.path} has no {_RUN}. Give the --out folder of tpurec train.")
        run = _read(path, "format_version")
        if run["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {run['format_version']}, and this tpurec reads version "
                f"{FORMAT_VERSION}. Upgrade tpurec."
            )
        if run.get("checksum") != _checksum(run.get("config", {}).get("encoding")):
            raise ValueError(f"{path} is damaged. Restore it, or train again.")
        return run

    def begin(self, run: dict[str, Any]) -> None:
        """In place of any earlier run."""
        if self.has_run():
            self.read_run()  # another program's run.json is no licence to delete
            self.forget_result()
            self.curves.unlink(missing_ok=True)
            self._remove(self.checkpoints)
            self._remove(self.logs)
        head = {"format_version": FORMAT_VERSION, "checksum": _checksum(run["config"]["encoding"])}
        _write(self.path / _RUN, head | run)

    def read_result(self) -> dict[str, Any] | None:
        """That of a finished run. `model_step` is the checkpoint that it scored."""
        path = self.path / _RESULT
        return _read(path, "model_step") if path.exists() else None

    def write_result(self, result: dict[str, Any]) -> None:
        _write(self.path / _RESULT, result)

    def forget_result(self) -> None:
        (self.path / _RESULT).unlink(missing_ok=True)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def saved_steps(self) -> list[int]:
        """In ascending order."""
        names = os.listdir(self.checkpoints) if self.checkpoints.is_dir() else []
        return sorted(int(found[1]) for found in map(_STEP.fullmatch, names) if found)

    def remove_checkpoint(self, step: int) -> None:
        self._remove(self.checkpoint(step))

    def set_aside(self, step: int) -> None:
        """Keep a damaged checkpoint for a look, out of the way of the one that replaces it."""
        aside = self.checkpoint(step).with_suffix(".damaged")
        self._remove(aside)
        self.checkpoint(step).rename(aside)

    def clear_leftovers(self) -> None:
        """What a killed job was writing or removing."""
        for folder in [*self.checkpoints.glob(f".*{PARTIAL}"), *self.path.glob(f".*{PARTIAL}/")]:
            shutil.rmtree(folder, ignore_errors=True)

    def _remove(self, folder: Path) -> None:
        """Renaming comes first, so that a kill leaves no half of a checkpoint under its name."""
        if folder.exists():
            doomed = folder.with_name(f".{folder.name}{PARTIAL}")
            shutil.rmtree(doomed, ignore_errors=True)
            shutil.rmtree(folder.rename(doomed))


def _checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value).encode())


def _read(path: Path, key: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        document = json.loads(path.read_bytes())
        if isinstance(document, dict) and key in document:
            return document
    raise ValueError(f"{path} is damaged, or was not written by tpurec train.")


def _write(path: Path, document: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(document, indent=1).encode())
