"""Trains a model on a log of clicks or events, and scores it on what is held out.

Torch and jax load only once the data has been checked, so that bad input is refused at once.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from tpurec.compat.loggers import quiet_torchrec
from tpurec.embeddings.runtime import processes
from tpurec.files import write_whole
from tpurec.training.next_item.data import EventData
from tpurec.training.notes import Track, say, untracked
from tpurec.training.ranking import ClickData
from tpurec.training.run_folder.folder import RunFolder, check_same_job
from tpurec.training.settings import RANKING, SEMANTIC, JobSettings, check_task
from tpurec.training.warm_start import EarlierRun

__all__ = ["JobSettings", "Track", "run_job"]


def run_job(settings: JobSettings, track: Track = untracked) -> dict[str, Any]:
    """What `tpurec train` does. With several processes, each calls this after `tpurec.init()`.

    All get the fields of `tpurec train --json`, and also `idle_share`, `model_step`, the step
    whose weights were scored, and for ranking `calibration`.

    Raises:
        Stopped: SIGTERM came, and a checkpoint has been saved.
        ConnectionError: another process has died.

    Example:
        >>> from pathlib import Path
        >>> from tpurec.training.job import JobSettings, run_job
        >>> _ = Path("ads.csv").write_text("clicked,country\\n" + "1,Peru\\n0,Chad\\n" * 10)
        >>> result = run_job(JobSettings(data=("ads.csv",), batch_size=8, devices=2))
        >>> result["train_rows"], result["test_rows"], result["steps"]
        (16, 4, 2)
    """
    return _run(settings, track, None)


def _run(settings: JobSettings, track: Track, outer: RunFolder | None) -> dict[str, Any]:
    """`outer` is the folder of the job that this one learns item vectors for."""
    # Where a step fails because a peer has died, telling the peers of it gives the real cause.
    with processes.before_exchange(), _folder_of(settings) as folder:
        found = (folder.has_run(), folder.has_item_vectors_run()) if folder else (False, False)
        is_taken, is_begun = processes.from_first("look for a run", found)
        if (is_taken or is_begun) and not (settings.resume or settings.overwrite):
            raise FileExistsError(
                f"{settings.out} holds a run already. Go on with it by --resume, replace it by "
                "--overwrite, or choose another --out."
            )
        is_new = not (is_taken and settings.resume)
        with processes.together("read the runs"):
            saved = None if is_new or folder is None else folder.read_run()
            has_model = folder is not None and not is_new and bool(folder.saved_steps())
            earlier = EarlierRun.open(settings) if settings.init_from and not has_model else None
            if saved:
                check_task(saved["config"], settings.task, settings.out, "Give that --task.")
        data: ClickData | EventData
        if settings.model == SEMANTIC and folder:  # its patience has called for a folder
            from tpurec.training.semantic.data import SemanticData  # SciPy's k-means loads slowly

            data = SemanticData(settings, saved, folder, lambda first: _run(first, track, folder))
        else:
            data = (ClickData if settings.task == RANKING else EventData)(settings, saved, earlier)
        job: dict[str, Any] = {"settings": settings.steering() | data.reading.flags()}
        job |= {"data": data.identity(), "reading": data.reading.to_json()}
        check_same_job("Cannot join process 0", processes.from_first("compare jobs", job), job)
        if earlier:
            processes.check_equal("find a model", earlier.identity, "the run in --init-from")
        if saved is None:
            job |= {"started_from": earlier.identity if earlier else None} | data.begin()
        else:
            with processes.together("check the run"):
                check_same_job(f"Cannot resume the run in {settings.out}", saved, job)
                if earlier and earlier.identity != saved["started_from"]:
                    raise ValueError(
                        f"{settings.init_from} is not the run that {settings.out} started from. "
                        "Give that one, or start again with --overwrite."
                    )
            job = saved
            data.resume(saved)
        for warning in job.get("warnings", ()):
            say(f"Warning: {warning}")
        return _train(job, is_new, data, settings, folder, outer, track)


def _train(
    job: dict[str, Any],
    is_new: bool,
    data: ClickData | EventData,
    settings: JobSettings,
    folder: RunFolder | None,
    outer: RunFolder | None,
    track: Track,
) -> dict[str, Any]:
    quiet_torchrec()
    import torch

    from tpurec.dense.precision import commands_precision
    from tpurec.embeddings.runtime.mesh import devices_present, use_devices
    from tpurec.training.loop.trainer import Trainer

    devices = settings.devices * processes.count() if settings.devices else len(devices_present())
    processes.check_equal("choose a precision", settings.precision, "--precision")
    with use_devices(devices), commands_precision(settings.precision):
        torch.manual_seed(settings.seed)
        trainer = Trainer(task := data.task(job["config"]), settings, folder)
        with processes.together("begin the run"):
            if folder is not None and not processes.rank():
                folder.take_over()
                if is_new:  # only now, so that a job that cannot start replaces nothing
                    _begin(job, settings, folder, outer)
        model_step, progress = trainer.train(track), trainer.progress
        tested = task.test(progress, model_step, track)
    trainer.board.add(progress.step, "test", tested.scalars)
    trainer.board.flush()
    result = {
        **tested.sizes,
        "steps": progress.step,
        **tested.metrics,
        "samples_per_second": progress.rate,
        "devices": devices,
        "model_step": model_step,
        "idle_share": task.step.idle_share,
    }
    with processes.together("write the result"):
        if folder is not None and settings.out and not processes.rank():
            folder.write_result(result)
            write_whole(folder.curves, tested.draw())
    return processes.from_first("share the result", result)


def _begin(
    job: dict[str, Any], settings: JobSettings, folder: RunFolder, outer: RunFolder | None
) -> None:
    if outer:
        outer.retire()
    folder.begin(job)
    read = [
        RunFolder(own).path.resolve() for own in (settings.item_vectors, settings.init_from) if own
    ]
    is_own = settings.model == SEMANTIC and not settings.item_vectors
    if settings.overwrite and not is_own and folder.item_vectors_run.resolve() not in read:
        folder.remove_item_vectors_run()


@contextlib.contextmanager
def _folder_of(settings: JobSettings) -> Iterator[RunFolder | None]:
    if settings.out is None and not settings.patience:
        yield None
        return
    with contextlib.ExitStack() as stack:
        folder = RunFolder(settings.out or _shared_scratch(stack))
        stack.enter_context(folder.locked())
        yield folder


def _shared_scratch(stack: contextlib.ExitStack) -> str:
    """A folder for the best model, which the processes of one host can share."""
    own = None if processes.rank() else stack.enter_context(tempfile.TemporaryDirectory())
    path = processes.from_first("make a folder", own) or ""
    if not all(processes.gather("find the folder", os.path.isdir(path))):
        raise ValueError("On several hosts early stopping needs --out, to keep the best model.")
    return path
